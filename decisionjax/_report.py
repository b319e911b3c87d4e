"""A solver's result in the user's unit and precision."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from decisionjax._arrays import Numbers, cast_floats, namespace, on_host, spoil
from decisionjax._kernels import decisions
from decisionjax._problem import Parts
from decisionjax.experiments._tables import Logged, Tabular
from decisionjax.solvers._game import HISTORY_LENGTH, Game, Progress, when


class Report(NamedTuple):
    value: Array
    lower: Array
    upper: Array
    prior: Array
    held: Array  # The rule's probabilities, or its real actions.
    converged: Array
    steps: Array
    trail: Numbers
    plan: Numbers
    guide: Numbers


def outward(lower: Any, upper: Any, smallest: Any, terms: int, dtype: Any) -> tuple[Any, Any, Any]:
    """Bounds with the smallest loss added back, rounded away from each other; and their middle."""
    xp = namespace(lower, upper, smallest)
    # The terms are non-negative, so rounding the sums, the prior and the rule has a relative bound.
    rounding = 2.0**-23 if dtype == np.float32 else 2.0**-52 * (4 + terms**0.5)
    ends = xp.stack([lower * (1 - rounding), upper * (1 + rounding)]) + smallest
    with np.errstate(over="ignore"):
        cast = ends.astype(dtype)
        middle = ends.mean().astype(dtype)
    widened = xp.where(ends == 0, cast, xp.nextafter(cast, np.array([-np.inf, np.inf], dtype)))
    return widened[0], widened[1], middle


def _has_underflow(experiment: Any) -> Any:
    """Whether some possible observation may be too unlikely for the solver to have seen."""
    tables = jax.tree.leaves(experiment, lambda node: isinstance(node, Tabular))
    return sum(table.peaks.min() for table in tables if isinstance(table, Logged)) < -400


@jax.jit
def _with_tail(game: Game, guide: Array, held: Array) -> Array:
    """The rule, with Bayes actions at the observations whose likelihoods all underflow."""
    game = cast_floats(game, jnp.float64)
    unseen = game.experiment.gather(jnp.ones_like(guide)) < 1e-150
    choices = decisions(Parts(game.experiment, game.loss), guide[None])[0][0]
    careful = game.loss.rule_from(game.pure(choices))
    return jnp.where(unseen.reshape(-1, *[1] * (held.ndim - 1)), careful, held)


@functools.partial(jax.jit, static_argnums=2)
def _real_rule(game: Game, plan: Array, dtype: Any) -> tuple[Array, Array]:
    """A plan's real actions as the user will get them, and their own worst risk."""
    game = game.opened()
    actions = game.loss.rule_from(plan)
    if dtype == np.float32:  # XLA may skip a cast there and back, but not this.
        actions = lax.reduce_precision(actions, exponent_bits=8, mantissa_bits=23)
    risks = game.loss.action_risk(game.experiment, actions[None])[0] + game.loss.floor
    return actions, game.priors.worst(risks).bound


def report(game: Game, roomy: Game, progress: Progress, smallest: Numbers, dtype: Any) -> Report:
    """`progress` was made on `roomy`, which is `game` with padding."""
    best, converged, steps, history = on_host(progress)
    (n_states, n_observations), loss = game.experiment.shape, game.loss
    xp = namespace(progress, smallest)
    plan, upper = best.plan, best.upper
    if loss.n_actions is None:
        held, upper = on_host(_real_rule(roomy, plan, dtype))
    else:
        held = plan.T
    held, guide = held[:n_observations], best.guide[:n_states]
    held = when(_has_underflow(game.experiment), functools.partial(_with_tail, game, guide), held)
    # Padding states have no losses, so dropping their weight only rescales the Bayes risk.
    prior, lower = best.prior[:n_states], best.lower
    if len(best.prior) > n_states:
        total = prior.sum()
        prior, lower = (prior / total, lower / total) if total else (guide / guide.sum(), lower)
    gap = xp.maximum(upper - lower, 0)
    lower, upper, middle = outward(lower, upper, smallest, n_states + n_observations, dtype)
    used = xp.minimum((~xp.isnan(history[0])).sum(), HISTORY_LENGTH - 1)
    trail = xp.where(np.arange(HISTORY_LENGTH) == used, xp.stack([steps, gap])[:, None], history)
    numbers = xp.where(converged, middle, np.nan), lower, upper, prior, held, trail, plan, guide
    with np.errstate(over="ignore"):
        *public, plan, guide = (xp.asarray(x, dtype) for x in numbers)
    if xp is jnp:
        inputs = jax.tree.leaves((loss.floor, game.priors, game.tol))
        valid = jnp.isfinite(sum(leaf.sum() for leaf in inputs))
        public, converged = spoil(public, valid), converged & valid
    *public, trail = public
    return Report._make((*jax.device_put((*public, converged, steps)), trail, plan, guide))
