"""Nothing given to a Monte-Carlo decision is narrowed, wrapped, clamped or read out of order."""

import collections
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax import lax
from samplers import BENTO, KEY, coin, squared

from decisionjax import mc

COUNTS = np.arange(99_000, 101_000)
GAINS = 1e8 + np.array([[0, 3.0]] * 3 + [[0, -1]])
ROWS = np.array([[1.0, 2.0], [3.0, 6.0]])


def picked(row, action):
    return -row[action]


def test_squares_of_integers_do_not_overflow(dtype):
    actions = [100_000, 50_000]
    right = [np.mean((COUNTS - action) ** 2) for action in actions]

    def decide(draws):
        return mc.from_draws(draws, squared, actions=actions)

    for found in (decide(COUNTS), jax.jit(decide)(COUNTS)):
        assert found.action == 0
        np.testing.assert_allclose(found.expected_losses, right, rtol=1e-5)


def test_squares_of_a_models_integers_do_not_overflow():
    def model(key):
        return jax.random.randint(key, (), 99_000, 101_000)

    found = mc.decide(model, squared, key=KEY, actions=[100_000, 50_000], samples=1000)
    np.testing.assert_allclose(found.expected_losses, [2000**2 / 12, 2.5e9], rtol=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "right"),
    [
        (lambda x, a: jnp.full(4, x * 10_000).sum(), 4e9),
        (lambda x, a: jnp.stack([x, x]) @ jnp.stack([x, x]), 2e10),
        (lambda x, a: jnp.maximum(x * x, a), 1e10),
        (lambda x, a: 2 ** (x // 2500), 2.0**40),
        (lambda x, a: 2 ** (x // 10_000), 1024),
        (lambda x, a: lax.fori_loop(0, 2, lambda _, y: y * 1000, x), 1e11),
        (lambda x, a: jnp.zeros(1, x.dtype).at[np.zeros(4, int)].add(x * 10_000)[0], 4e9),
        (lambda x, a: x // a, np.nan),
        (lambda x, a: x << 20, np.nan),
        (lambda x, a: (1e5 * x).astype(int), np.nan),
    ],
)
def test_any_traced_overflow_is_right_or_nan(loss, right):
    found = jax.jit(lambda draws: mc.from_draws(draws, loss, actions=[0]))(np.array([100_000]))
    np.testing.assert_allclose(found.value, right, rtol=1e-6)


def test_close_gains_with_an_offset(dtype):
    found = mc.from_draws(GAINS, picked, actions=[0, 1])
    assert (found.action, found.perfect_information) == (1, 0.25)
    assert found.value.dtype == dtype


def test_numbers_that_a_float32_trace_would_ruin_are_refused():
    for draws in (GAINS, np.array([[3 * 10**9, 0]]), np.array([[1e50, 0]])):
        with pytest.raises(ValueError, match="32 bits cannot hold"):
            jax.jit(lambda draws=draws: mc.from_draws(draws, picked, actions=[0, 1]))()


def test_a_loss_written_for_float32_still_runs():
    def loss(x, a):
        return lax.cond(x > a, lambda: x, lambda: jnp.float32(0))

    assert mc.from_draws(np.array([-1.0, 3.0]), loss, actions=[0]).value == 1.5


def generated(rng, kind):
    """Draws and three actions among them, at an offset and a scale that the dtype can hold."""
    if np.issubdtype(kind, np.integer):
        low, high = int(np.iinfo(kind).min), int(np.iinfo(kind).max)
        low, high = max(low, -(2**52)), min(high, 2**52)
        scale = int((high - low) ** rng.uniform(0.3, 0.99))
        start = int(rng.integers(low, high - scale))
        numbers = rng.integers(start, start + scale, 43).astype(kind)
    else:
        info = np.finfo(kind)
        scale = 10 ** rng.uniform(-1, 1) if kind == np.float16 else 10 ** rng.uniform(-10, 10)
        offset = rng.choice([-1, 1]) * 10 ** rng.uniform(0, info.precision - 1)
        numbers = (scale * (offset + rng.normal(size=43))).astype(kind)
    return numbers[:40], numbers[40:]


@pytest.mark.parametrize(
    "kind",
    [
        np.uint8,
        np.int64,
        np.float64,
        *(
            pytest.param(kind, marks=pytest.mark.slow)
            for kind in (np.int16, np.int32, np.uint32, np.uint64, np.float16, np.float32)
        ),
    ],
)
def test_generated_draws_agree_with_exact_arithmetic(kind, dtype):
    rng = np.random.default_rng(0)
    for _ in range(25):
        draws, actions = generated(rng, kind)
        exact = [[Fraction(x) - Fraction(a) for x in draws.tolist()] for a in actions.tolist()]
        losses = np.array(exact) ** 2
        means = losses.mean(1)
        found = mc.from_draws(draws, squared, actions=actions)
        np.testing.assert_allclose(found.expected_losses, means.astype(float), rtol=1e-5)
        assert means[int(found.action)] <= means.min() * (1 + 1e-5)
        perfect = float(means.min() - losses.min(0).mean())
        assert found.perfect_information == pytest.approx(perfect, abs=1e-5 * float(means.min()))


def test_integers_near_three_billion(dtype):
    found = mc.from_draws(3 * 10**9 + np.arange(5), squared, actions=[-(10**9), 3 * 10**9 + 2])
    np.testing.assert_allclose(found.expected_losses, [1.6e19, 2], rtol=1e-6)


def test_large_states_are_told_apart(dtype):
    for states in ([2**32, 2**32 + 1], [1e8, 1e8 + 1]):
        found = mc.from_draws(np.array(states)[[1, 1, 1, 0]], 1 - np.eye(2), states=states)
        assert found.expected_losses.tolist() == [0.75, 0.25]


def test_a_models_large_arguments_are_right_or_refused():
    def shifted(key, value):
        return value % 10

    def decide(value):
        return mc.decide(shifted, squared, key=KEY, args=(value,), actions=[0, 3], samples=2)

    with pytest.raises(ValueError, match=r"args runs from .* 32 bits"):
        jax.jit(lambda: decide(np.int64(3 * 10**9 + 3)))()
    with pytest.raises(ValueError, match=r"values runs from .* 32 bits"):
        jax.jit(lambda: mc.sweep(shifted, squared, 1e8 + np.arange(4), key=KEY, actions=[0]))()


def in_scan(row, a):
    return lax.scan(lambda total, i: (total + row[i], None), 0.0, jnp.arange(2) * a)[0]


def in_while(row, a):
    return lax.while_loop(lambda s: s[0] <= a, lambda s: (s[0] + 1, row[s[0]]), (0, 0.0))[1]


STRAYING = {
    "index": picked,
    "negative": lambda row, a: row[-1 - a],
    "compared": lambda row, a: jnp.where(row[a] > 0, 1.0, 0.0),
    "array": lambda row, a: row[jnp.stack([a, a])].sum(),
    "take": lambda row, a: jnp.take(row.astype(int), a),
    "update": lambda row, a: row.at[a].set(0.0).sum(),
    "custom_jvp": lambda row, a: jax.nn.relu(row[a]),
    "scan": in_scan,
    "while": in_while,
    "cond": lambda row, a: lax.cond(a > 0, lambda: row[a], lambda: row[0]),
}


@pytest.mark.parametrize(
    "name", ["index", *(pytest.param(name, marks=pytest.mark.slow) for name in [*STRAYING][1:])]
)
def test_an_index_out_of_range_is_refused(name):
    loss = STRAYING[name]
    right = [np.mean([loss(jnp.asarray(row), a) for row in ROWS]) for a in jnp.arange(2)]
    np.testing.assert_allclose(mc.from_draws(ROWS, loss, actions=[0, 1]).expected_losses, right)
    with pytest.raises(ValueError, match="loss is NaN"):
        mc.from_draws(ROWS, loss, actions=[1, 2])


def test_an_index_that_is_discarded_or_clipped_on_purpose_is_allowed():
    def loss(row, a):
        both = jnp.stack([a - 1, a])
        discarded = jnp.where(a < 2, row[a], 10) + jnp.where(both < 2, row[both], 0).sum()
        clipped = row.at[a].get(mode="clip") + row.at[a].set(0, mode="drop")[0]
        return discarded + clipped + jnp.bincount(both, length=2)[1] + jnp.interp(a, row, row)

    found = mc.from_draws(ROWS, loss, actions=[2])
    assert found.value == 10 + 4 + 4 + 2 + 1 + 2.5


def test_a_models_stray_index_or_overflow_is_refused():
    def indexed(key, step):
        return jnp.array([1.0, 2.0])[coin(key, 0.5) * step]

    def multiplied(key, step):
        return coin(key, 0.5) * step * 2**15 * 2**15

    for model in (indexed, multiplied):

        def decide(step, model=model):
            return mc.decide(model, squared, key=KEY, args=(step,), actions=[0.0], samples=50)

        assert decide(1).value > 0
        with pytest.raises(ValueError, match="index out of range, or an integer that overflows"):
            decide(2)
    assert np.isnan(jax.jit(decide)(2).value)


def test_named_dimensions_are_found():
    xr = pytest.importorskip("xarray")
    rng = np.random.default_rng(0)
    gains = rng.normal(size=(2, 300, 3)).cumsum(1)
    weights = rng.random((2, 300))
    right = mc.from_draws(gains, picked, actions=[0, 1, 2], chain_axis=0, weights=weights)
    coords = {"chain": [0, 1], "draw": np.arange(300)}
    named = xr.DataArray(gains, coords, ("chain", "draw", "arm"))
    named_weights = xr.DataArray(weights, coords, ("chain", "draw"))
    stacked = named.stack(sample=("chain", "draw")).isel(sample=rng.permutation(600))
    assert stacked.dims == ("arm", "sample")
    for draws, given in (
        (named.transpose("arm", "draw", "chain"), named_weights[::-1]),
        (stacked, named_weights.stack(sample=("chain", "draw"))),
    ):
        for form, loss in (
            (draws, picked),
            (draws.to_dataset(name="gain"), lambda draw, a: picked(draw["gain"], a)),
        ):
            found = mc.from_draws(form, loss, actions=[0, 1, 2], weights=given)
            np.testing.assert_allclose(found.expected_losses, right.expected_losses, rtol=1e-6)
            np.testing.assert_allclose(found.standard_errors, right.standard_errors, rtol=1e-5)
    with pytest.raises(ValueError, match="draws run along"):
        mc.from_draws(xr.Dataset({"gain": named, "cost": named[0].drop_vars("chain")}), BENTO)


def product(draw, action):
    return draw["a"] * draw["b"]


def test_draws_and_weights_are_matched_by_label():
    frame = pd.DataFrame({"a": [1.0, 2.0, 3.0], "b": [1.0, 10.0, 100.0]})
    weights = pd.Series([0.0, 1.0, 3.0])
    for draws in (frame, {"a": frame["a"], "b": frame["b"][::-1]}, frame.rename_axis("draw").T):
        assert mc.from_draws(draws, product, actions=[0], weights=weights[::-1]).value == 230
    with pytest.raises(ValueError, match="weights lacks the label 2"):
        mc.from_draws(frame, product, actions=[0], weights=weights.set_axis([0, 1, 5]))


def test_polars_draws():
    pl = pytest.importorskip("polars")
    frame = pl.DataFrame({"a": [1.0, 2.0, 3.0], "b": [1, 10, 100], "w": [0, 1, 3]})
    for draws in (frame, frame.lazy()):
        assert mc.from_draws(draws, product, actions=[0], weights=frame["w"]).value == 230


def test_masked_entries_are_refused():
    masked = np.ma.masked_equal([1, 0, -999], -999)
    given = {"draws": np.arange(3), "loss": squared, "actions": np.arange(3)}
    for changes in (
        {"draws": masked},
        {"draws": {"x": masked}},
        {"weights": masked},
        {"actions": masked},
        {"loss": np.ma.masked_equal(np.eye(3), 1)},
        {"loss": np.eye(3), "states": masked},
    ):
        with pytest.raises(ValueError, match="masked"):
            mc.from_draws(**given | changes)
    with pytest.raises(ValueError, match="masked"):
        mc.decide(coin, BENTO, key=KEY, args=(masked,))


def test_a_models_labelled_arguments_are_matched():
    prices = pd.Series([1.0, 10.0], ["a", "b"])
    options = {"key": KEY, "actions": [0], "samples": 2, "args": (prices, prices[::-1])}
    assert mc.decide(lambda _, x, y: x @ y, lambda x, a: x, **options).value == 101


def test_a_sweeps_values_keep_their_labels_and_masks():
    prices, options = pd.Series([1.0, 10.0], ["a", "b"]), {"key": KEY, "actions": [0], "samples": 2}
    values = {"x": prices, "y": prices[::-1]}
    found = mc.sweep(lambda _, v: v["x"] * v["y"], lambda x, a: x, values, **options)
    assert found.value.tolist() == [1, 100]
    with pytest.raises(ValueError, match="masked"):
        mc.sweep(lambda _, v: v, squared, np.ma.masked_equal([1.0, -999], -999), **options)


def test_labelled_loss_tables():
    xr, pl = pytest.importorskip("xarray"), pytest.importorskip("polars")
    draws, names = np.array([True, True, True, False]), ["eat", "compost"]
    words = pd.DataFrame(BENTO, ["fresh", "stale"], names)
    for loss, states in (
        (xr.DataArray(BENTO.T, {"action": names, "state": [True, False]}), None),
        (pl.DataFrame({"state": [False, True], "compost": [1, 3], "eat": [10, 0]}), [True, False]),
        (words, pd.Series({"stale": False, "fresh": True})),
    ):
        found = mc.from_draws(draws, loss, states=states, actions=names)
        assert found.expected_losses.tolist() == [2.5, 2.5]
    flags = pd.DataFrame([[0, 1]], columns=[False, True])
    assert mc.from_draws([0], flags, actions=[True, False]).label is False


def test_states_are_matched_to_an_outcomes_fields_by_name():
    weather = collections.namedtuple("Weather", "wet cold")
    states = pd.DataFrame({"wet": [1, 0], "cold": [0, 1]})
    table = pd.DataFrame([[1.0], [2.0]], pd.MultiIndex.from_frame(states))
    for loss, given in [
        (table.to_numpy(), [(1, 0), (0, 1)]),
        (table.rename_axis([None] * 2), None),
    ]:
        with pytest.raises(ValueError, match="do not name them"):
            mc.from_draws(states, loss, states=given)
    for draws in ({"wet": [1], "cold": [0]}, weather([1], [0])):
        assert mc.from_draws(draws, table).value == 1
        for given in (states, states.to_dict("records")):
            assert mc.from_draws(draws, table.to_numpy(), states=given).value == 1


def test_a_models_columns_and_dimensions_are_matched():
    xr = pytest.importorskip("xarray")

    def value(model, *args):
        return mc.decide(model, lambda x, a: x, key=KEY, args=args, actions=[0], samples=2).value

    design = pd.DataFrame({"age": [1.0, 2], "dose": [10.0, 20]})
    assert value(lambda _, x, b: (x @ b).sum(), design, pd.Series({"dose": 1.0, "age": 0})) == 30
    square = xr.DataArray([[1.0, 2], [3, 4]], {"s": [*"ab"], "t": [*"uv"]})
    for pair in [(design, design[["dose", "age"]]), (square, square.T[::-1])]:
        assert value(lambda _, x, y: abs(x - y).sum(), *pair) == 0
    with pytest.raises(ValueError, match="unknown label 'd'"):
        value(lambda _, x, y: x @ y, pd.Series(1.0, [*"abc"]), pd.Series(1.0, [*"cbd"]))
    assert value(lambda _, x, y: x - y, np.uint32(3), np.uint32(5)) == -2


def test_chains_are_found_in_columns_and_in_any_field():
    walks = np.random.default_rng(0).normal(size=(4, 500)).cumsum(1)
    index = pd.MultiIndex.from_product([range(4), range(500)], names=["chain", "draw"])
    frame = pd.DataFrame({"x": walks.ravel()}, index)

    def worth(draws, **options):
        return mc.from_draws(draws, lambda d, a: d["x"], actions=[0], **options).effective_samples

    expected = float(worth({"x": walks}, chain_axis=0))
    assert expected < 100
    for draws in (
        frame.reset_index().sample(frac=1, random_state=0),
        frame.reset_index().rename(columns={"chain": ".chain", "draw": ".iteration"}),
        frame.reset_index("draw"),
        pd.concat({"only": frame}, names=["model"]),
        {"bare": walks.ravel(), "x": frame["x"]},
    ):
        assert worth(draws) == pytest.approx(expected, rel=1e-4)
    pytest.importorskip("xarray")
    assert worth(frame.to_xarray().sel(chain=0)) < 50


def test_missing_draws_are_refused_if_the_loss_reads_them():
    draws = pd.DataFrame({"gappy": [1, None, 3], "whole": [1, 2, 3]})
    with pytest.raises(ValueError, match=r"draws\['gappy'\] has missing entries"):
        mc.from_draws(draws, lambda d, a: d["gappy"] > 2, actions=[0])
    assert mc.from_draws(draws, lambda d, a: d["whole"], actions=[0]).value == 2
