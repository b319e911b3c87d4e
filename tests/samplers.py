"""Plain samplers and losses that the Monte-Carlo tests share."""

import subprocess
import sys

import jax
import numpy as np

KEY = jax.random.key(0)


BENTO = np.array([[0.0, 3.0], [10.0, 1.0]])


FRESH = [True, False]


DAYS = np.arange(8.0)


EAT = [0.3445, 0.6497, 1.1920, 2.0861, 3.3924, 5, 6.6076, 7.9139]


COMPOST = [2.9311, 2.8701, 2.7616, 2.5828, 2.3215, 2, 1.6785, 1.4172]


def fresh(key, days):
    return jax.random.uniform(key) < jax.nn.sigmoid((5 - days) / 1.5)


def coin(key, chance):
    return (jax.random.uniform(key) < chance).astype(int)


def gaussian(key, mean):
    return mean + jax.random.normal(key)


def squared(outcome, action):
    return (outcome - action) ** 2


def assert_within_error(estimate, expected):
    np.testing.assert_array_less(
        abs(estimate.expected_losses - np.asarray(expected)), 4.5 * estimate.standard_errors + 1e-4
    )


def run_script(script):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
