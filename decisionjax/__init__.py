"""Differentiable statistical decision theory on JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from decisionjax import (
    _context,  # noqa: F401
    experiments,
    losses,
    priors,
    solvers,
)
from decisionjax._bayes import (
    Decomposition,
    InformationValue,
    bayes_risk,
    bayes_rule,
    decompose,
    information_value,
    predictive,
)
from decisionjax._continuous import minimax_continuous
from decisionjax._decision import Decision
from decisionjax._minimax import minimax, minimax_action
from decisionjax._observed import decide, posterior
from decisionjax._problem import Problem
from decisionjax._risk import WorstCase, risk, worst_case
from decisionjax._rule import Rule
from decisionjax._solution import ConvergenceError, Solution
from decisionjax._sweep import sweep

if TYPE_CHECKING:
    from decisionjax import mc, plot

__all__ = [
    "ConvergenceError",
    "Decision",
    "Decomposition",
    "InformationValue",
    "Problem",
    "Rule",
    "Solution",
    "WorstCase",
    "bayes_risk",
    "bayes_rule",
    "decide",
    "decompose",
    "experiments",
    "information_value",
    "losses",
    "mc",
    "minimax",
    "minimax_action",
    "minimax_continuous",
    "plot",
    "posterior",
    "predictive",
    "priors",
    "risk",
    "solvers",
    "sweep",
    "worst_case",
]


def __getattr__(name: str) -> Any:
    if name in ("mc", "plot"):
        return importlib.import_module(f"decisionjax.{name}")
    raise AttributeError(f"module 'decisionjax' has no attribute {name!r}")
