"""Whatever carries labels is matched by them, and what hides them is refused."""

import collections
import enum

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from oracles import close

import decisionjax as dj

STATES, OBSERVATIONS, ACTIONS = ["fresh", "stale"], ["fine", "off"], ["eat", "compost"]
CHANCES = pd.DataFrame([[0.8, 0.2], [0.3, 0.7]], STATES, OBSERVATIONS)
COSTS = pd.DataFrame([[0, 3], [10, 1]], STATES, ACTIONS)
PROBLEM = dj.Problem(CHANCES, COSTS)
AXES = ("states", "observations", "actions")
BELIEF = {"stale": 0.1, "fresh": 0.9}
RISK = 0.1 * 0.3 * 10 + 0.9 * 0.2 * 3 + 0.1 * 0.7 * 1  # Eat if fine, and compost if off.


def vector(mapping, dim="kind"):
    return xr.DataArray(list(mapping.values()), {dim: list(mapping)}, dim)


def long(mapping, heading="kind"):
    return pl.DataFrame({heading: list(mapping), "value": list(mapping.values())})


PRIORS = {
    "polars": lambda: pl.DataFrame([BELIEF]),
    "lazy polars": lambda: pl.LazyFrame([BELIEF]),
    "polars struct": lambda: pl.Series([BELIEF]),
    "polars, a row for each state": lambda: long(BELIEF),
    "polars with names": lambda: pl.DataFrame([{"name": "mine", **BELIEF}]),
    "DataArray": lambda: vector(BELIEF),
    "DataArray, states first": lambda: vector(BELIEF, "state").expand_dims(case=1, axis=1),
    "DataArray, no index": lambda: xr.DataArray([0.1, 0.9], {"k": ("x", list(BELIEF))}, "x"),
    "Dataset": lambda: xr.Dataset(BELIEF),
    "list of Series": lambda: [pd.Series(BELIEF), pd.Series(BELIEF)[::-1]],
    "list of dicts": lambda: [BELIEF, dict(reversed(BELIEF.items()))],
    "named tuple": lambda: collections.namedtuple("Belief", BELIEF)(**BELIEF),
    "records": lambda: pd.DataFrame([BELIEF]).to_records(index=False),
    "nothing masked": lambda: [np.ma.array([0.9, 0.1])],
    "polars Series": lambda: pl.Series([0.9, 0.1]),
}


@pytest.mark.parametrize("kind", PRIORS)
def test_priors(kind):
    assert np.allclose(dj.bayes_risk(PROBLEM, PRIORS[kind]()), RISK)


def tables(frame, across):
    """The same table, with both axes reversed, in each container."""
    frame = frame.iloc[::-1, ::-1]
    array = xr.DataArray(frame.rename_axis(index="state", columns=across))
    named = pl.DataFrame({"kind": list(frame.index), **frame.to_dict("list")})
    return [named, named.lazy(), array, array.T, array.to_dataset(across), frame.reset_index()]


@pytest.mark.parametrize("form", range(6))
def test_tables(form):
    chances, costs = tables(CHANCES, "observation")[form], tables(COSTS, "action")[form]
    for problem in (dj.Problem(chances, COSTS), dj.Problem(CHANCES, costs)):
        close(dj.bayes_risk(problem, BELIEF), RISK)
        assert dj.decide(problem, BELIEF, "off").label == "compost"
    close(dj.bayes_risk(dj.Problem(CHANCES, dj.losses.regret(costs)), BELIEF), RISK - 0.1)
    twice = dj.losses.from_utility(dj.losses.from_utility(costs))
    close(dj.bayes_risk(dj.Problem(CHANCES, twice), BELIEF), RISK)


def test_a_column_headed_state_is_no_action():
    loss = pl.DataFrame({"state": [1, 0], "eat": [10, 0], "compost": [1, 3]})
    assert dj.decide(dj.Problem(None, loss), {0: 0.9, 1: 0.1}).label == "eat"


@pytest.mark.parametrize("wrap", [vector, long, xr.Dataset, lambda x: pl.DataFrame([x])])
def test_parameters_sets_and_paths(wrap):
    coin = dj.experiments.binomial(1, wrap({"stale": 0.7, "fresh": 0.2}))
    close(dj.bayes_risk(dj.Problem(coin, COSTS, states=STATES), [0.9, 0.1]), RISK)
    box = dj.priors.box(0, wrap({"stale": 0.2, "fresh": 1.0}))
    near = dj.priors.contaminated(wrap(BELIEF), 0.5)
    close(dj.worst_case(PROBLEM, [0, 0], near).prior, [0.45, 0.55])
    close(dj.worst_case(PROBLEM, [0, 0], box).prior, [0.8, 0.2])
    close(dj.bayes_risk(PROBLEM, dj.priors.path(wrap(BELIEF), BELIEF, 2)), [RISK, RISK])


def test_tabulate_keeps_labels():
    sizes = pd.Series({"stale": 3, "fresh": 1})
    loss = dj.losses.tabulate(lambda size, price: size * price, sizes, [1, 2])
    problem = dj.Problem(CHANCES, loss, actions=["low", "high"])
    assert problem.loss.tolist() == [[1, 2], [3, 6]]


def test_sweep_matches_each_block():
    blocks = [pl.DataFrame([BELIEF] * 2), vector(BELIEF), pd.DataFrame([BELIEF])]
    close(dj.sweep(PROBLEM, iter(blocks)), [RISK] * 4)
    for kind in PRIORS:
        assert np.allclose(dj.sweep(PROBLEM, PRIORS[kind]()), RISK)


class Tagged(np.ndarray):
    tags = ("stale", "fresh")


class Opaque:
    def __array__(self, dtype=None, copy=None):
        return np.array([0.1, 0.9])


MASKED = np.ma.masked_equal([[0, -999.0], [1, 0]], -999)
HALVES = np.ma.array([0.5, 0.5], mask=[0, 1])
REFUSED = [
    ("masked", lambda: dj.Problem(None, MASKED)),
    ("masked", lambda: dj.Problem(None, list(MASKED))),
    ("masked", lambda: dj.Problem(None, [[0, np.ma.masked], [1, 0]])),
    ("masked", lambda: dj.experiments.binomial(3, HALVES)),
    ("masked", lambda: dj.losses.tabulate(max, HALVES, [0])),
    ("masked", lambda: dj.decide(PROBLEM, BELIEF, np.ma.array(OBSERVATIONS, mask=[0, 1]))),
    ("cannot be read", lambda: dj.bayes_risk(PROBLEM, Opaque())),
    ("cannot be read", lambda: dj.Problem(None, np.eye(2).view(Tagged))),
    ("lacks the label 'fresh'", lambda: dj.bayes_risk(PROBLEM, vector({"stale": 0.1, "x": 0.9}))),
    (
        "'b' has no labels",
        lambda: dj.bayes_risk(PROBLEM, xr.DataArray(np.eye(2), {"a": ["x", "y"]}, ["a", "b"])),
    ),
]


@pytest.mark.parametrize(("message", "call"), REFUSED)
def test_refused(message, call):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("unit", ["D", "s", "ns"])
def test_dates_stay_dates(unit):
    days = np.array(["2024-01-02", "2024-01-01"], f"datetime64[{unit}]")
    problem = dj.Problem(CHANCES.to_numpy(), COSTS.to_numpy(), **dict.fromkeys(AXES, days))
    belief = pd.Series([0.1, 0.9], pd.to_datetime(days[::-1]))
    for seen in (days[1], pd.Timestamp(days[1]), days[1:]):
        decision = dj.decide(problem, belief, seen)
        assert pd.Timestamp(np.ravel(decision.label)[0]) == pd.Timestamp("2024-01-01")
    rule = dj.bayes_rule(problem, belief)
    assert "2024-01-02" in repr(rule)
    assert (pd.to_datetime(rule.to_frame().index) == days).all()


def test_any_object_can_be_a_label():
    kinds = list(enum.Enum("Kind", "first second"))
    problem = dj.Problem(CHANCES.to_numpy(), COSTS.to_numpy(), **dict.fromkeys(AXES, kinds))
    close(dj.risk(problem, kinds), [0.6, 3.7])


def nested():
    seen = pd.MultiIndex.from_product([["nose"], OBSERVATIONS])
    acts = pd.MultiIndex.from_product([["now"], ACTIONS])
    return dj.Problem(CHANCES.set_axis(seen, axis=1), COSTS.set_axis(acts, axis=1))


def test_a_multi_index_comes_back_as_one():
    problem = nested()
    frame = dj.bayes_rule(problem, BELIEF).to_frame()
    assert frame.loc[("nose", "off"), "action"] == ("now", "compost")
    batch = dj.bayes_rule(problem, np.eye(2)).to_frame()
    assert batch.loc[(1, "nose", "fine"), "action"] == ("now", "compost")
    lottery = pd.DataFrame(np.eye(2), list(problem.observations), list(problem.actions))
    close(dj.risk(problem, dj.Rule(probabilities=lottery).to_frame()[::-1]), [0.6, 3.7])


def test_rules_in_any_container():
    named = {"off": "compost", "fine": "eat"}
    lottery = pd.DataFrame(np.eye(2), OBSERVATIONS, ACTIONS)
    frame = dj.bayes_rule(PROBLEM, BELIEF).to_frame()[::-1]
    listed = pl.DataFrame({"seen": list(named), "action": list(named.values())})
    array = xr.DataArray(lottery.rename_axis(index="observation", columns="action")[::-1])
    columns = pl.DataFrame({"seen": ["off", "fine"], "compost": [1, 0], "eat": [0, 1]})
    for rule in (vector(named), frame, listed, array, array.T, columns):
        close(dj.risk(PROBLEM, rule), [0.6, 3.7])
    with pytest.raises(ValueError, match="masked"):
        dj.risk(PROBLEM, np.ma.array([0, 1], mask=[0, 1]))


def test_a_rule_over_tuples_survives_its_frame():
    problem = nested()
    frame = dj.bayes_rule(problem, BELIEF).to_frame()[::-1]
    for rule in (frame, frame["action"], frame["action"].to_dict()):
        close(dj.risk(problem, rule), [0.6, 3.7])


def test_a_batch_of_priors_is_matched_both_ways():
    priors = pd.DataFrame([BELIEF, {"fresh": 0.95, "stale": 0.05}], ["ann", "bob"])
    seen = pd.Series({"bob": "fine", "ann": "off"})
    for batch in (priors, xr.DataArray(priors, dims=["who", "kind"]).T):
        assert dj.decide(PROBLEM, batch, seen).label.tolist() == ["compost", "eat"]
    for call in (dj.bayes_risk, dj.sweep):
        with pytest.raises(ValueError, match="masked"):
            call(PROBLEM, HALVES)


def test_linear_constraints_are_matched_by_name():
    matrix = pl.DataFrame({"name": ["s", "f"], "stale": [1, 0], "fresh": [0, 1]})
    allowed = dj.priors.linear(matrix, {"f": 0.9, "s": 0.2})
    close(dj.worst_case(PROBLEM, [0, 0], allowed).prior, [0.8, 0.2])


SMELLS = pd.DataFrame([[0.8, 0.2], [0.3, 0.7]], ["fresh", "stale"], ["fine", "off"])
MEALS = pd.DataFrame([[0, 3], [10, 1]], ["fresh", "stale"], ["eat", "compost"])


@pytest.mark.parametrize("container", [dict, pd.Series])
def test_a_functions_lottery_is_matched_by_label(container):
    for likelihood in (SMELLS, SMELLS.to_numpy()):
        problem = dj.Problem(likelihood, MEALS)
        assert dj.risk(problem, lambda _: container({"compost": 1, "eat": 0})).tolist() == [3, 1]


def test_a_products_factors_keep_their_labels():
    grades = pd.DataFrame([[0.5, 0.3, 0.2], [0.1, 0.2, 0.7]], SMELLS.index, [1, 2, 3])
    problem = dj.Problem(dj.experiments.product(grades, SMELLS[::-1]), MEALS)
    for seen in ((1, "off"), (1, 1)):
        assert dj.posterior(problem, [0.5, 0.5], seen)[0] == pytest.approx(0.1 / 0.17)
    rule = dj.bayes_rule(problem, [0.5, 0.5])
    assert (rule((1, "fine")), rule((3, "off"))) == (0, 1)
    risks = dj.risk(problem, lambda seen: "eat" if seen == (1, "fine") else "compost")
    assert risks.tolist() == pytest.approx([0.6 * 3, 0.03 * 10 + 0.97])
    with pytest.raises(ValueError, match="not among the labels 1, 2, 3"):
        dj.posterior(problem, [0.5, 0.5], (0, "off"))


def test_rows_of_a_frame_and_an_index_keep_their_labels():
    tabulated = dj.losses.tabulate(lambda s, a: MEALS.loc[s, a], MEALS.index[::-1], MEALS.columns)
    for loss in ([MEALS.loc["stale"], MEALS.loc["fresh"]], tabulated):
        assert dj.bayes_risk(dj.Problem(SMELLS, loss), [0.9, 0.1]) == pytest.approx(0.91)
    with pytest.raises(ValueError, match="unknown label 'eat'"):
        dj.Problem(SMELLS, [MEALS["eat"], MEALS["compost"]])


def test_a_multinomial_takes_its_counts():
    p = pd.DataFrame([[0.7, 0.2, 0.1], [0.1, 0.2, 0.7]], SMELLS.index, [*"abc"])
    counts = dj.experiments.multinomial(3, p)
    problem = dj.Problem(counts, MEALS)
    for seen in ((3, 0, 0), {"c": 0, "b": 0, "a": 3}, pd.Series({"b": 0, "a": 3, "c": 0})):
        assert dj.posterior(problem, [0.5, 0.5], seen)[0] == pytest.approx(343 / 344)
    rule = dj.bayes_rule(problem, [0.5, 0.5])
    assert rule(tuple(counts.outcomes.T)).tolist() == rule.actions.tolist()
    assert counts.read(tuple(counts.outcomes.T)).tolist() == list(range(10))
    for seen, cause in [([3, 0, 0], "counts or a batch"), ((1, 0, 0), "must be 3")]:
        with pytest.raises(ValueError, match=cause):
            dj.decide(problem, [0.5, 0.5], seen)


def test_a_list_of_tuples_is_a_batch_for_a_product():
    problem = dj.Problem(dj.experiments.product(SMELLS, SMELLS), MEALS)
    found = dj.posterior(problem, [0.5, 0.5], [("fine", "fine"), ("off", "fine")])
    assert found[:, 0].tolist() == pytest.approx([64 / 73, 16 / 37])


def test_labelled_coordinates_are_refused_and_a_rules_own_frame_is_read():
    targets = pd.DataFrame({"x": [0, 1.0], "y": [10, 20.0]}, SMELLS.index)
    problem, point = dj.Problem(SMELLS, dj.losses.squared(targets)), {"y": 10.0, "x": 0.0}
    for rule in (
        lambda _: point,
        {"fine": point, "off": point},
        pd.DataFrame(point, SMELLS.columns),
    ):
        with pytest.raises(ValueError, match="coordinates have labels"):
            dj.risk(problem, rule)
    rule = dj.bayes_rule(problem, [0.5, 0.5])
    np.testing.assert_allclose(dj.risk(problem, rule.to_frame()[::-1]), dj.risk(problem, rule))
