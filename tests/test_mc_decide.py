"""Decisions from plain samplers."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from samplers import (
    BENTO,
    COMPOST,
    DAYS,
    EAT,
    FRESH,
    KEY,
    assert_within_error,
    coin,
    fresh,
    gaussian,
    run_script,
    squared,
)

import decisionjax as dj
from decisionjax import mc


def test_bento_sweep_matches_its_closed_form(dtype):
    found = mc.sweep(
        fresh, BENTO, DAYS, key=KEY, states=FRESH, actions=["eat", "compost"], samples=100_003
    )
    assert_within_error(found, np.transpose([EAT, COMPOST]))
    assert found.label.tolist() == ["eat"] * 4 + ["compost"] * 4
    assert found.value.dtype == dtype
    stale = np.array(EAT) / 10
    errors = np.sqrt(stale * (1 - stale) / 100_003)[:, None] * [10, 2]
    np.testing.assert_allclose(found.standard_errors, errors, rtol=0.04)
    np.testing.assert_allclose(found.effective_samples, 100_003, rtol=1e-6)
    np.testing.assert_allclose(found.perfect_information[0], 0.9 * EAT[0], atol=0.03)


def test_adaptive_sweep_needs_a_quarter_of_the_draws_and_agrees_with_decide():
    found = mc.sweep(fresh, BENTO, DAYS, key=KEY, states=FRESH)
    assert found.action.tolist() == [0] * 4 + [1] * 4
    assert found.settled.all()
    assert found.samples.min() == 1024
    assert found.samples.sum() <= 8 * 20_000 / 4
    alone = mc.decide(fresh, BENTO, key=KEY, args=(3.0,), states=FRESH)
    assert alone.samples == found.samples[3]
    np.testing.assert_allclose(alone.expected_losses, found.expected_losses[3], rtol=1e-6)


@pytest.mark.slow
def test_a_tie_stops_at_the_cap_with_the_draws_of_a_fixed_count():
    run = functools.partial(mc.decide, coin, 1 - np.eye(2), key=KEY, args=(0.5,))
    found = run(max_samples=100_001)
    assert (found.samples, found.settled) == (100_001, False)
    np.testing.assert_array_equal(found.expected_losses, run(samples=100_001).expected_losses)


def test_an_unseen_catastrophe_is_never_settled_wrongly():
    keys = jax.random.split(KEY, 16)
    found = jax.vmap(lambda key: mc.decide(coin, [[0, 1], [1e6, 1]], key=key, args=(2e-5,)))(keys)
    assert (found.action == 1).all()
    assert found.settled.mean() > 0.8


@pytest.mark.parametrize("as_function", [False, True])
@pytest.mark.slow
def test_near_ties_are_settled_wrongly_no_more_often_than_stated(as_function):
    loss = (lambda x, a: x != a) if as_function else 1 - np.eye(2)

    def decide(key):
        return mc.decide(
            coin, loss, key=key, args=(0.501,), actions=[0, 1], confidence=0.8, max_samples=4096
        )

    found = jax.jit(jax.vmap(decide))(jax.random.split(KEY, 2000))
    assert (found.action == 0).mean() > 0.3
    assert (found.settled & (found.action == 0)).mean() < 0.05


def test_differences_are_paired_and_survive_an_offset(dtype):
    def loss(x, action):
        return 1e4 + 100 * x + action * (0.2 + 0.1 * x)

    found = mc.decide(gaussian, loss, key=KEY, args=(0.0,), actions=[1.0, 0.0, 2.0])
    assert (found.label, found.settled, found.samples) == (0.0, True, 1024)
    np.testing.assert_allclose(found.standard_errors, 100 / 32, rtol=0.1)


def test_a_function_agrees_with_its_table(dtype):
    table = np.random.default_rng(0).normal(size=(40, 5))
    run = functools.partial(mc.decide, lambda key: jax.random.randint(key, (), 0, 40), key=KEY)
    by_table = run(table, samples=70_000)
    by_function = run(lambda x, a: jnp.asarray(table)[x, a], actions=range(5), samples=70_000)
    assert_within_error(by_table, table.mean(0))
    for field in ("action", "expected_losses", "standard_errors", "perfect_information"):
        np.testing.assert_allclose(
            getattr(by_function, field), getattr(by_table, field), 1e-4, 1e-6
        )


@pytest.mark.parametrize("table", [BENTO * 1e-10, BENTO * 1e6, BENTO + 1e9])
def test_the_unit_of_loss_changes_nothing(table):
    found = mc.sweep(fresh, table, DAYS, key=KEY, states=FRESH)
    plain = mc.sweep(fresh, BENTO, DAYS, key=KEY, states=FRESH)
    assert found.action.tolist() == plain.action.tolist()
    assert found.samples.tolist() == plain.samples.tolist()


def test_frames_and_named_actions():
    run = functools.partial(mc.decide, fresh, key=KEY, args=(1.0,), samples=4096)
    expected = run(BENTO, states=FRESH).expected_losses
    frame = pd.DataFrame(BENTO, index=FRESH, columns=["eat", "compost"])
    assert run(frame).label == "eat"
    swapped = run(frame, states=[False, True], actions=["compost", "eat"])
    np.testing.assert_allclose(swapped.expected_losses, expected[::-1])

    def by_name(is_fresh, action):
        return jnp.where(is_fresh, 0, 10) if action == "eat" else jnp.where(is_fresh, 3, 1)

    named = run(by_name, actions=["eat", "compost"])
    np.testing.assert_allclose(named.expected_losses, expected, rtol=1e-6)


def test_loss_objects():
    run = functools.partial(mc.decide, coin, key=KEY, args=(0.3,), samples=4096)
    assert_within_error(run(dj.losses.zero_one(2)), [0.3, 0.7])
    assert_within_error(run(dj.losses.from_utility(-BENTO)), [3.0, 2.4])
    with pytest.raises(TypeError, match="Interval"):
        run(dj.losses.squared([0.0, 1.0]))


def test_keys_of_every_kind():
    run = functools.partial(mc.decide, coin, BENTO, args=(0.3,), samples=4096)
    assert run(key=jax.random.PRNGKey(0)).value == run(key=KEY).value
    assert run(key=jax.random.key(1)).value != run(key=KEY).value
    assert_within_error(run(key=jax.random.key(0, impl="rbg")), [3.0, 2.4])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"states": None}, "boolean"),
        ({"states": [True, True]}, "repeats"),
        ({"states": [True]}, "one outcome for each row"),
        ({"states": ["fresh", "stale"]}, "numbers or booleans"),
        ({"states": [1, 2]}, "no row"),
        ({"loss": [[0, np.nan], [1, 1]]}, r"loss\[0, 1\]"),
        ({"loss": [0, 1]}, "shape"),
        ({"actions": ["eat"]}, "2 columns"),
        ({"loss": squared, "states": None}, "needs actions"),
        ({"loss": lambda x, a: jnp.ones(2), "states": None, "actions": [0]}, "one number"),
        ({"loss": lambda x, a: a / x, "states": None, "actions": [1]}, "NaN or infinite"),
        ({"samples": 0}, "samples must be at least 1"),
        ({"samples": 1e4}, "samples must be an integer"),
        ({"confidence": 1}, "confidence"),
        ({"key": 0}, "key must be"),
        ({"args": 1.0}, "tuple"),
        ({"observed": {"x": 1}}, "GenJAX"),
        ({"model": lambda key, days: 1 if fresh(key, days) else 0}, "jnp.where"),
    ],
)
def test_bad_input_is_refused(changes, message):
    call = {"model": fresh, "loss": BENTO, "key": KEY, "args": (1.0,), "states": FRESH}
    with pytest.raises((ValueError, TypeError), match=message):
        mc.decide(**call | {"samples": 4096} | changes)


def test_bad_traced_input_spoils_only_its_own_result():
    tables = np.stack([BENTO, BENTO, BENTO])
    tables[1, 1, 1] = np.nan

    def decide(table, shift):
        return mc.decide(lambda key: coin(key, 0.1) + shift, table, key=KEY)

    found = jax.vmap(decide)(tables, np.array([0, 0, 1]))
    assert found.action.tolist() == [0, -1, -1]
    assert np.isnan(found.value).tolist() == [False, True, True]
    assert found.settled.tolist() == [True, False, False]


def test_threshold_finds_the_bento_switch(dtype):
    (switch,) = mc.threshold(fresh, BENTO, (0, 7), key=KEY, states=FRESH, actions=["eat", "bin"])
    assert switch.low <= 3.352082 <= switch.high <= switch.low + 0.07
    assert switch.value == pytest.approx(3.352082, abs=0.02)
    assert (switch.before, switch.after, switch.settled) == ("eat", "bin", True)


@pytest.mark.slow
def test_threshold_finds_every_switch_and_admits_doubt():
    def wave(key, value):
        return coin(key, 0.5 + 0.4 * jnp.sin(value))

    run = functools.partial(mc.threshold, wave, 1 - np.eye(2), key=KEY)
    switches = run((1, 10))
    np.testing.assert_allclose([s.value for s in switches], np.pi * np.arange(1, 4), atol=0.03)
    assert [s.after for s in switches] == [0, 1, 0]
    assert run((1, 2)) == []
    (wide,) = run((2, 4), max_samples=1024)
    assert wide.low < np.pi < wide.high
    assert wide.high - wide.low > 0.02
    doubtful = run((3.0, 3.3), max_samples=1024)
    assert doubtful
    assert not any(s.settled for s in doubtful)
    with pytest.raises(ValueError, match="bounds"):
        run((2, 1))


def test_one_and_done(dtype):
    found = mc.one_and_done(0.75, np.array([0.1, 0.01, 0.001]))
    np.testing.assert_allclose(
        found.accuracy[0, :6], [0.750, 0.750, 0.844, 0.844, 0.896, 0.896], atol=5e-4
    )
    np.testing.assert_allclose(
        found.reward_rate[0, :6], [0.682, 0.625, 0.649, 0.603, 0.598, 0.560], atol=6e-4
    )
    assert found.best.tolist() == [1, 9, 21]
    assert jax.jit(mc.one_and_done)(np.array([0.25, 1.0, 1.5]), 0.01).best.tolist() == [9, 1, -1]
    with pytest.raises(ValueError, match=r"belief\[1\]"):
        mc.one_and_done([0.5, 1.5], 0.1)


@pytest.mark.parametrize(("samples", "expected"), [(1, 0.75), (2, 0.75), (3, 0.84375)])
def test_majority_matches_probability_at_one_draw(samples, expected):
    def act(key):
        return mc.majority(coin, 1 - np.eye(2), key=key, args=(0.75,), samples=samples)

    assert jax.vmap(act)(jax.random.split(KEY, 20_000)).mean() == pytest.approx(expected, abs=0.013)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.slow
def test_everything_lowers_for_accelerators_at_full_precision(platform):
    def rotated(key, mean):
        return jax.random.normal(key, (3,)) @ jnp.full(3, mean)

    def everything(key, draws):
        return [
            mc.from_draws(draws, squared, actions=[0.0, 1.0], chain_axis=0),
            *(
                found
                for samples in (None, 50_000)
                for found in (
                    mc.decide(
                        rotated, squared, key=key, args=(1.0,), actions=[0, 1], samples=samples
                    ),
                    mc.sweep(fresh, BENTO, DAYS, key=key, states=FRESH, samples=samples),
                )
            ),
        ]

    leaves = jax.jit(lambda *inputs: jax.tree.leaves(everything(*inputs)))
    exported = jax.export.export(leaves, platforms=[platform])(KEY, np.ones((2, 50)))
    products = re.findall(r"stablehlo\.dot_general.*", exported.mlir_module())
    assert products
    assert all("HIGHEST" in product for product in products)


@pytest.mark.slow
def test_devices_share_the_draws_and_agree():
    run_script("""
import sys
import jax, numpy as np
from decisionjax import mc
assert "genjax" not in sys.modules
jax.config.update("jax_num_cpu_devices", 4)  # Raises if the import has started a backend.

def run(devices, samples):
    return mc.sweep(
        lambda key, mean: mean + jax.random.normal(key), lambda x, a: abs(x - a), [0.1, 0.48],
        key=jax.random.key(0), actions=[0.0, 1.0], samples=samples, devices=devices,
    )

for samples in (None, 200_001):
    for shared, alone in zip(*(jax.tree.leaves(run(d, samples)) for d in (jax.devices(), None))):
        np.testing.assert_allclose(shared, alone, rtol=1e-4)
assert "all-reduce" in jax.jit(lambda: run(jax.devices(), 4096)).lower().compile().as_text()
""")


@pytest.mark.slow
def test_a_hundred_million_draws_stay_accurate_in_bounded_memory():
    run_script("""
import pathlib, re
import jax
from decisionjax import mc
found = mc.decide(
    lambda key: jax.random.uniform(key), lambda x, a: 1000 + x, key=jax.random.key(0),
    actions=[0], samples=10**8,
)
assert abs(found.value - 1000.5) < 2e-4, found.value
assert abs(found.standard_errors[0] * 12**0.5 * 1e4 - 1) < 1e-2
status = pathlib.Path("/proc/self/status")
if status.exists():
    assert int(re.search(r"VmHWM:\\s*(\\d+)", status.read_text())[1]) < 1e6
""")
