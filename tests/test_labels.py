"""Whatever carries labels is matched by them, and what hides them is refused."""

import collections

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr

import decisionjax as dj

STATES, OBSERVATIONS, ACTIONS = ["fresh", "stale"], ["fine", "off"], ["eat", "compost"]
CHANCES = pd.DataFrame([[0.8, 0.2], [0.3, 0.7]], STATES, OBSERVATIONS)
COSTS = pd.DataFrame([[0, 3], [10, 1]], STATES, ACTIONS)
PROBLEM = dj.Problem(CHANCES, COSTS)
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
