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


DRAWS = np.random.default_rng(0).normal(size=2000).astype(np.float32)


def test_any_range_gives_the_mean(dtype):
    def best(low, high, centre, spread):
        draws = centre + spread * DRAWS
        return mc.from_draws(draws, squared, actions=mc.Interval(low, high))

    cases = [
        (-1e4, 1e4, 0, 1),
        (-1e9, 3e9, 50, 1),
        (-1e15, 1e15, 0, 1),
        (-1e-11, 1e-11, 0, 1e-12),
        (-1, 1, 1e-9, 1e-9),
        (0, 1e7, 1e6, 100),
        (1e4 - 5, 1e4 + 5, 1e4, 1),
        (-1e13, 1e13, 1e12, 1e11),
    ]
    low, high, centre, spread = np.transpose(cases).astype(dtype)
    found = jax.lax.map(lambda case: best(*case), (low, high, centre, spread))
    np.testing.assert_allclose((found.action - centre) / spread, DRAWS.mean(), atol=3e-3)
    for loss in (found.value, found.perfect_information):
        np.testing.assert_allclose(loss / spread**2, DRAWS.var(), rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (lambda x, a: abs(x - a) > 1.5, 7000),
        (lambda x, a: -a * (a < 100 + (x - 7000)), 97.3),  # Where a's hazard rate is 1 / a.
    ],
    ids=["near the outcomes", "on another scale"],
)
def test_a_dip_narrower_than_the_scan_is_found(loss, expected):
    found = mc.from_draws(DRAWS + 7000, loss, actions=mc.Interval(-1e6, 1e6))
    assert found.action == pytest.approx(expected, abs=0.5)


def test_the_value_has_its_gradient_at_a_moving_kink_and_a_moving_end():
    def value(scale, low):
        draws = scale * np.array([1.0, 2.0, 2.0, 2.0, 7.0])
        return mc.from_draws(draws, absolute, actions=mc.Interval(low, 100)).value

    slopes = jax.jit(jax.grad(value, (0, 1)))
    np.testing.assert_allclose(slopes(1.0, 0.0), (6 / 5, 0), atol=2e-3)
    np.testing.assert_allclose(slopes(1.0, 3.0), (0, 3 / 5), atol=2e-3)


def test_other_derivatives_are_refused():
    def best(shift):
        return mc.from_draws(FOUR + shift, squared, actions=mc.Interval(0, 9))

    for field in ("action", "perfect_information"):
        with pytest.raises(NotImplementedError, match=field):
            jax.make_jaxpr(jax.grad(lambda shift, field=field: getattr(best(shift), field)))(1.0)
    with pytest.raises(NotImplementedError, match="gradient of an Interval's value"):
        jax.hessian(lambda shift: best(shift).value)(1.0)


def test_bad_intervals_are_refused():
    with pytest.raises(ValueError, match="low below high"):
        mc.Interval(1, 1)
    with pytest.raises(ValueError, match="round to one number"):
        mc.from_draws(DRAWS, squared, actions=mc.Interval(0, 1e-320))
    assert mc.from_draws(DRAWS, squared, actions=mc.Interval(1, 1 + 1e-15)).action == 1
    with pytest.raises(TypeError, match="loss function"):
        mc.from_draws([0, 1], np.eye(2), actions=mc.Interval(0, 1))
