"""Tables that would be misread are refused, and honest ones that resemble them are not."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from oracles import close

import decisionjax as dj

CLASSES = ["a", "b"]
COUNTS = pd.DataFrame([[80, 20], [30, 70]], CLASSES, CLASSES)
TURNED = pd.DataFrame([[95, 40], [6, 70]], CLASSES, CLASSES)
ROWS = pd.DataFrame({"truth": [*"aaaaabbbb"], "seen": [*"aaaabbbba"]})
TOTALS, RECALL = [100, 100], [0.8, 0.7]


def crosstab(**options):
    return pd.crosstab(ROWS.truth, ROWS.seen, margins=True, **options)


def shares(table):
    return table.div(table.sum(axis=1), axis=0)


def build(table, **options):
    return dj.Problem(table, dj.losses.zero_one(len(table)), **{"normalize": True} | options)


SUMMED = {
    "last": COUNTS.assign(Total=TOTALS),
    "first": COUNTS.assign(Total=TOTALS).iloc[:, [2, 0, 1]],
    "between": COUNTS.assign(Total=TOTALS).iloc[:, [0, 2, 1]],
    "before recall": COUNTS.assign(Total=TOTALS, Recall=RECALL),
    "recall": COUNTS.assign(Recall=RECALL),
    "recall in percent": COUNTS.assign(Recall=[80, 70]),
    "precision": COUNTS.assign(Precision=[72.7, 77.8]),
    "both margins": crosstab(),
    "a row": COUNTS.T.assign(Total=[110, 90]).T,
    "joint shares": crosstab(normalize="all"),
    "rounded shares": pd.DataFrame([[0.33, 0.33, 0.33, 1], [0.12, 0.44, 0.45, 1]]),
    "rounded weights": pd.DataFrame([[812, 203, 1016], [305, 698, 1003]]),
    "symmetric": pd.DataFrame([[75, 25, 100], [25, 75, 100]]),
}


@pytest.mark.parametrize("kind", SUMMED)
@pytest.mark.parametrize("labelled", [True, False])
def test_totals_and_scores_are_refused(kind, labelled):
    with pytest.raises(ValueError, match=r"likelihood (row|column) .* remove it"):
        build(SUMMED[kind] if labelled else SUMMED[kind].to_numpy())


@pytest.mark.parametrize(
    "table",
    [
        shares(COUNTS.assign(Total=TOTALS)),
        shares(COUNTS.assign(Recall=RECALL)),
        shares(pd.DataFrame([[1, 1, 2, 0.5], [1, 3, 4, 0.7]], columns=["x", "y", "Sum", "z"])),
        crosstab(normalize="index"),
        crosstab(normalize="columns"),
    ],
)
def test_names_give_away_margins_that_were_normalised(table):
    with pytest.raises(ValueError, match="rename it"):
        build(table)


def test_totals_in_a_loss_are_refused():
    loss = pd.DataFrame([[0, 3, 3], [10, 1, 11]], columns=["eat", "compost", "Total"])
    for read in (lambda x: dj.Problem(None, x), dj.losses.regret, dj.losses.from_utility):
        with pytest.raises(ValueError, match="loss column 'Total' is the sum"):
            read(loss)
    assert dj.Problem(None, loss.to_numpy()).n_actions == 3


@pytest.mark.parametrize(
    "table",
    [
        TURNED.rename_axis(index="Predicted", columns="Actual"),
        TURNED.rename_axis(index="y_pred"),
        TURNED.rename_axis(columns="true label"),
        xr.DataArray(TURNED.to_numpy(), dims=["prediction", "truth"]),
        [[0.95, 0.4], [0.05, 0.6]],
        [[95, 40], [5, 60]],
        [[0.33, 0.1, 0.8], [0.33, 0.6, 0.1], [0.33, 0.3, 0.1]],
        [[45, 9, 3], [4, 30, 7], [1, 11, 40]],
    ],
)
def test_transposed_tables_are_refused(table):
    with pytest.raises(ValueError, match="transposed"):
        build(table)


def test_two_tables_must_agree_on_the_axis_of_states():
    loss = xr.DataArray(1 - np.eye(2), dims=["θ", "guess"])
    with pytest.raises(ValueError, match="likelihood looks transposed"):
        dj.Problem(xr.DataArray(TURNED.to_numpy(), dims=["x", "θ"]), loss, normalize=True)


@pytest.mark.parametrize(
    "table",
    [
        [[1, 2, 1], [1, 1, 0]],
        [[25, 50, 25], [50, 50, 0]],
        [[1, 2, 1], [2, 4, 2]],
        [[10, 10, 20], [20, 10, 10]],
        [[10, 10, 20], [30, 5, 5]],
        [[1, 1, 2], [1, 2, 3]],
        [[8, 2], [2, 8], [10, 10]],
        [[90, 5, 5], [5, 90, 5]],
        [[50, 0, 0], [0, 50, 0]],
        [[1, 1, 0], [0, 0, 1]],
        [[80, 20], [20, 80]],
        [[0.33, 0.33, 0.33], [0.1, 0.5, 0.41], [0.57, 0.17, 0.26]],
        [[0.5, 0, 0.5], [0, 0.5, 0.5]],
        shares(SUMMED["last"]).to_numpy(),
        pd.DataFrame([[80, 15, 5], [10, 30, 60]], columns=["none", "partial", "total"]),
        pd.DataFrame([[90, 10], [20, 80]], ["healthy", "ill"], ["discharge", "recall"]),
        pd.DataFrame(np.eye(3) * 7 + 1, *[["none", "some", "all"]] * 2),
        COUNTS.rename_axis(index="observed", columns="predicted"),
    ],
)
def test_honest_tables_pass(table):
    counts = np.asarray(table, float)
    close(build(table).likelihood, counts / counts.sum(1, keepdims=True))


def test_random_counts_are_seldom_refused_and_their_totals_always():
    random, refused = np.random.default_rng(0), 0
    for _ in range(500):
        n, width = random.integers(2, 5, 2)
        counts = random.integers(1, random.choice([20, 100, 1000]), (n, width))
        try:
            build(counts)
        except ValueError:
            refused += 1
        with pytest.raises(ValueError, match="sum of the others"):
            build(np.insert(counts, random.choice([0, width]), counts.sum(1), 1))
    assert refused <= 3


@pytest.mark.parametrize("kind", [np.uint8, np.int8, np.int32, np.int64])
def test_tabulate_does_not_wrap(kind, dtype):
    values = [0, 3, min(np.iinfo(kind).max, 2**40)]
    exact = np.array([[float((s - a) ** 2) for a in values] for s in values])
    array = np.array(values, kind)
    for fn in (lambda s, a: (s - a) ** 2, lambda s, a: (s - a) ** 2 if s != a else 0):
        close(dj.losses.tabulate(fn, array, array), exact)
        close(dj.losses.tabulate(fn, list(array), array), exact)
    weights = jnp.ones(2)
    close(dj.losses.tabulate(lambda s, a: weights[a] * (s - 3) ** 2, array, [0])[:, 0], exact[1])


def test_tabulate_refuses_an_index_past_the_end():
    def table(actions):
        return dj.losses.tabulate(lambda row, a: -row[a], np.array([[1.0, 2], [3, 4]]), actions)

    close(table([1, 0]), [[-2, -1], [-4, -3]])
    close(jax.jit(table)(np.array([1, 0])), [[-2, -1], [-4, -3]])
    for call in (lambda: table([1, 2]), jax.jit(lambda: table([1, 2]))):
        with pytest.raises(ValueError, match="past the end"):
            call()
    assert np.isnan(jax.jit(table)(np.array([1, 2]))).all()


def test_tabulate_is_differentiable_in_what_fn_closes_over():
    def total(weights):
        return dj.losses.tabulate(lambda s, a: weights[s] * abs(s - a), [0, 1], [0, 3]).sum()

    close(jax.jit(jax.grad(total))(jnp.ones(2)), [3, 3])


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (pd.DataFrame([[0.8, 0.2, 100], [0.3, 0.7, 20]], CLASSES, [*"abn"]), "beside shares"),
        (pd.DataFrame([[40, 80, 20], [17, 30, 70]], CLASSES, [*"nab"]), "beside shares"),
        (COUNTS.assign(Total=[105, 122]), "count of cases"),
        (pd.crosstab([0, 0, 1, 1, 1], [*"ababb"]).reset_index(), "name the states"),
        (COUNTS.assign(state=[7, 9]).iloc[:, ::-1].set_axis([*"12"]), "name the states"),
        (COUNTS.assign(**{"% of total": [49, 51]}), "'% of total'"),
        (COUNTS.set_axis([*"xy"], axis=1).assign(**{"x %": [81, 29]}), "percentages"),
        (COUNTS.assign(Errors=[20, 31]), "summary"),
        (COUNTS.set_axis([*"xy"], axis=1).assign(Mean=[1.36, 1.92]), "computed from"),
        (TURNED.set_axis(["Test positive", "Test negative"]), "transposed"),
        (TURNED.set_axis(["Test +", "Test -"]), "transposed"),
        (TURNED.set_axis(["Positive test", "Negative test"]), "transposed"),
        (TURNED.set_axis(["Predicted 0", "Predicted 1"]), "transposed"),
        (TURNED.set_axis(["true a", "true b"], axis=1), "transposed"),
        (TURNED.set_axis(pd.MultiIndex.from_product([["Predicted"], CLASSES])), "transposed"),
        (TURNED.rename_axis(index="yPred", columns="yTrue"), "transposed"),
        (TURNED.rename_axis(index="y_hat", columns="y"), "transposed"),
    ],
)
def test_other_columns_and_turned_labels_are_refused(table, cause):
    with pytest.raises(ValueError, match=cause):
        build(table)


def test_what_does_not_belong_in_a_loss_or_in_logarithms_is_refused():
    costs = pd.DataFrame([[0, 3], [10, 1]], columns=["eat", "compost"])
    for table, cause in [
        (costs.assign(probability=[0.9, 0.1]), "looks like a prior"),
        (costs.assign(**{"P(state)": 0.5}), "looks like a prior"),
        (costs.assign(sick=[False, True]).iloc[:, ::-1], "name the states"),
        (costs.assign(grade=pd.Categorical([4, 7])).iloc[:, ::-1], "name the states"),
        (costs.assign(prior_prob=[0.9, 0.1]), "looks like a prior"),
        (costs.assign(Max=[3, 10]), "computed from the others"),
        (costs.assign(All=[1.5, 5.5]), "computed from the others"),
        (pd.DataFrame({"scenario": [1, 2, 3], "x": [0, 4, 9], "y": [3, 2, 1]}), "name the states"),
        (pd.DataFrame({"Demand": [10, 20], "10": [0, 4], "20": [3, 0]}), "name the states"),
        (costs.reset_index(), "name the states"),
        (costs.assign(theta=[0.2, 0.6]), "name the states"),
        (costs.set_axis([10, 20], axis=1).rename_axis("demand").reset_index(), "name the states"),
    ]:
        with pytest.raises(ValueError, match=cause):
            dj.Problem(None, table)
    with pytest.raises(ValueError, match="'All' is the sum"):
        dj.experiments.from_log(np.log(crosstab()[:2]), normalize=True)


def test_unrounded_weights_pass():
    rng = np.random.default_rng(0)
    for shape in rng.integers(2, 9, (300, 2)):
        weights = rng.random(shape) * 10.0 ** rng.integers(-3, 4)
        assert build(weights).n_observations == shape[1]


def test_axes_with_everyday_names_pass():
    for rows, columns in [("demand", "target"), ("predicted demand", "order")]:
        assert dj.Problem(None, COUNTS.rename_axis(index=rows, columns=columns)).n_actions == 2
    hands = pd.DataFrame(0.7 * np.eye(3) + 0.1, [*"RPS"], [*"RPS"])
    assert dj.Problem(hands, 1 - np.eye(3), actions=[*"RPS"]).n_actions == 3
    levels = pd.DataFrame([[0, 3, 5], [9, 2, 1]], CLASSES, ["local", "state", "federal"])
    assert dj.Problem(None, levels).n_actions == 3
    surprises = ["better than predicted", "worse than predicted"]
    trades = pd.DataFrame(COUNTS.to_numpy(), surprises, ["buy gold", "sell gold"])
    assert dj.Problem(None, trades).n_actions == 2
    assert build(COUNTS.rename_axis("actual_predicted")).n_observations == 2
