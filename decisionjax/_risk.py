"""Scoring a given rule."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from decisionjax._arrays import cast_floats, spoil
from decisionjax._display import Displayed
from decisionjax._float64 import in_float64
from decisionjax._frozen import dependence, frozen
from decisionjax._labels import Labels
from decisionjax._problem import Problem, require_problem
from decisionjax._pytree import pytree, static
from decisionjax._rule import Rule
from decisionjax._scoring import function_risk, table_risk, unbinned_risk
from decisionjax.priors._sets import PriorSet, set_for


@pytree
class WorstCase(Displayed):
    """A rule's largest average risk over a set of priors.

    Attributes:
        value: That risk.
        prior: A prior that attains it.
    """

    value: Float[Array, "..."]
    prior: Float[Array, "... state"]
    states: Labels = static(default=None, kw_only=True)


def risk(problem: Problem, rule: Any) -> Float[Array, "... state"]:
    """A rule's expected loss in each state.

    `rule` is a `Rule`, a `function(reading) -> action`, or a bare array. The array holds actions
    unless it is floating and the problem's actions are finite, when it holds probabilities.
    Leading axes are a batch.

    >>> from decisionjax import experiments, losses
    >>> test = Problem(experiments.normal([0, 2]), losses.zero_one(2))
    >>> print(risk(test, lambda x: x > 1.6).round(4))
    [0.0548 0.3446]
    """
    require_problem(problem)
    if callable(rule) and not isinstance(rule, Rule):
        return function_risk(problem, rule)
    if problem.parts.experiment.is_continuous:
        return unbinned_risk(problem, rule)
    return table_risk(problem, rule)


@functools.partial(jax.jit, static_argnums=2)
def _worst_priors(priors: PriorSet, risks: Array, dtype: Any) -> Array:
    priors, flat = cast_floats((priors, risks.reshape(-1, risks.shape[-1])), jnp.float64)
    worst = jax.vmap(priors.worst)(flat).prior
    return spoil(worst, jnp.isfinite(flat).all(1)).reshape(risks.shape).astype(dtype)


def worst_case(problem: Problem, rule: Any, priors: PriorSet | None = None) -> WorstCase:
    """A rule's worst average risk over a set from `decisionjax.priors`, or over all priors.

    The value is differentiable in the problem and the rule, but not in the set.
    """
    risks = risk(problem, rule)
    allowed = set_for(priors, problem.states, problem.n_states)
    prior = in_float64(functools.partial(_worst_priors, dtype=risks.dtype), allowed, risks)
    prior = frozen(prior, dependence(allowed), "the set of priors")
    return WorstCase((prior * risks).sum(-1), prior, states=problem.states)
