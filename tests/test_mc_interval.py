"""Real-valued actions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from samplers import squared

from decisionjax import mc

FOUR = np.array([1.0, 2.0, 3.0, 4.0])


def absolute(outcome, action):
    return abs(outcome - action)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [(squared, 3.70), (absolute, 3.39), (lambda w, a: abs(w - a) > 0.055, 2.645)],
    ids=["mean", "median", "mode"],
)
def test_the_loss_picks_the_estimate(loss, expected):
    grid = np.linspace(0, 10, 1001)
    belief = grid**2.3 * np.exp(-grid / 1.15)
    found = mc.from_draws(grid, loss, weights=belief, actions=mc.Interval(0, 10))
    assert found.action == pytest.approx(expected, abs=0.0101)


@pytest.mark.slow
def test_a_flat_minimum_gives_its_smallest_action_in_any_unit(dtype):
    def best(unit):
        return mc.from_draws(FOUR, lambda x, a: unit * abs(x - a), actions=mc.Interval(-7, 100))

    found = jax.vmap(best)(np.array([1e-10, 1, 1e6]))
    np.testing.assert_allclose(found.action, 2, atol=1e-4)
    np.testing.assert_allclose(found.perfect_information, [1e-10, 1, 1e6], rtol=1e-3)
    assert found.expected_losses is None


@pytest.mark.slow
def test_newsvendor_orders_the_critical_fractile():
    def demand(key, mean):
        return mean * jax.random.exponential(key)

    def cost(demand, order):
        return jnp.maximum(3 * (demand - order), order - demand)

    run = {"key": jax.random.key(0), "actions": mc.Interval(0, 100)}
    found = mc.sweep(demand, cost, [10.0, 20.0], **run)
    np.testing.assert_allclose(found.action, np.log(4) * np.array([10, 20]), rtol=0.03)
    assert found.settled.all()
    slope = jax.grad(lambda m: mc.decide(demand, cost, args=(m,), samples=8192, **run).value)(10.0)
    assert slope == pytest.approx(np.log(4), rel=0.07)


def test_bad_intervals_are_refused():
    with pytest.raises(ValueError, match="low below high"):
        mc.Interval(1, 1)
    with pytest.raises(TypeError, match="loss function"):
        mc.from_draws([0, 1], np.eye(2), actions=mc.Interval(0, 1))
