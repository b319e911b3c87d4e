"""Scoring a given rule."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from decisionjax._arrays import cast_floats, default_float, is_traced, spoil
from decisionjax._batch import are_distributions
from decisionjax._checks import require_fits
from decisionjax._display import Displayed
from decisionjax._float64 import in_float64
from decisionjax._frozen import dependence, frozen
from decisionjax._kernels import floor_risk, prior_tile
from decisionjax._labels import Labels
from decisionjax._problem import Parts, Problem, placed
from decisionjax._pytree import pytree, replace, static
from decisionjax._rule import as_rule_array
from decisionjax._tiles import folds_vmap, map_rows
from decisionjax.experiments._tables import exponentiated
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


@functools.partial(jax.jit, static_argnums=2)
def _risk(parts: Parts, rules: Array, mixed: bool) -> Array:
    parts, rules = cast_floats((parts, rules), default_float())
    n_batch_axes = rules.ndim - 1 - (1 if mixed else len(parts.loss.action_shape))
    batch = rules.shape[:n_batch_axes]

    @folds_vmap
    def all_rules(parts: Parts, rules: Array) -> Array:
        experiment, loss = exponentiated(parts.experiment), parts.loss
        floor = floor_risk(parts)

        def some_rules(rules: Array) -> Array:
            if mixed:
                valid = are_distributions(lax.collapse(rules, 0, 2))
                excess = loss.mixed_risk(experiment, rules.swapaxes(1, 2))
            else:
                valid = jnp.isfinite(rules) if loss.n_actions is None else rules >= 0
                excess = loss.action_risk(experiment, rules)
            return spoil(excess + floor, valid.reshape(len(rules), -1).all(1) & parts.valid)

        return map_rows(some_rules, rules, prior_tile(parts))

    flat = rules.reshape(math.prod(batch), *rules.shape[n_batch_axes:])
    return all_rules(parts, flat).reshape(*batch, parts.loss.n_states)


def risk(problem: Problem, rule: Any) -> Float[Array, "... state"]:
    """A rule's expected loss in each state.

    `rule` is a `Rule` or a bare array, which holds actions unless it is floating and the
    problem's actions are finite, when it holds probabilities. Leading axes are a batch.
    """
    parts = placed(problem)
    rules, mixed = as_rule_array(problem, rule)
    tail = 2 if mixed else 1 + len(parts.loss.action_shape)
    require_fits("the result", *rules.shape[:-tail], problem.n_states)
    origin = getattr(problem.parts.loss, "origin", None)
    if isinstance(origin, np.ndarray) and origin.any() and not is_traced(rules):
        # Far from zero, actions keep their differences only if they are centred before the cast.
        rules, centred = rules - origin, replace(parts.loss, origin=np.zeros_like(origin))
        parts = parts._replace(loss=centred)
    return _risk(parts, rules, mixed)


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
