"""Minimax rules and least-favorable priors."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from decisionjax._arrays import (
    Numbers,
    cast_floats,
    constant,
    default_float,
    first_minimum,
    is_traced,
    namespace,
    spoil,
)
from decisionjax._checks import as_count, as_numbers, require, require_fits
from decisionjax._decision import Decision
from decisionjax._frozen import dependence, frozen
from decisionjax._kernels import decisions, floor_risk
from decisionjax._problem import Parts, Problem, no_data, placed, require_problem
from decisionjax._pytree import replace
from decisionjax._rule import rule_for
from decisionjax._solution import ConvergenceError, Evidence, Solution
from decisionjax.experiments._tables import Dense, Logged, Tabular
from decisionjax.losses._table import Table
from decisionjax.priors._sets import PriorSet, set_for
from decisionjax.solvers._ascent import Ascent
from decisionjax.solvers._combined import Combined
from decisionjax.solvers._game import HISTORY_LENGTH, Game, Progress, when
from decisionjax.solvers._newton import Newton
from decisionjax.solvers._vertex import may_randomise_needlessly, to_vertex


def default_tol() -> float:
    return 1e-8 if default_float() == np.float64 else 1e-6


def as_tol(tol: Any) -> Numbers:
    tol = as_numbers(tol, "tol")
    if tol.ndim:
        raise ValueError(f"tol must be one number, got shape {tol.shape}")
    return spoil(constant(tol), require((tol >= 0) & (tol < 1), tol, "tol", "it must be in [0, 1)"))


def minimax(
    problem: Problem,
    *,
    priors: PriorSet | None = None,
    solver: Ascent | Newton | None = None,
    tol: float | None = None,
    max_steps: int | None = None,
    throw: bool = True,
) -> Solution:
    """The rule whose worst risk is least, and the prior whose Bayes risk is greatest.

    The solve runs in float64 whatever JAX's mode, and its results take the mode's precision.

    Args:
        priors: A set from `decisionjax.priors` to which nature is restricted.
        solver: `solvers.Ascent()` or `solvers.Newton()`. The default combines them.
        tol: Stop once `upper - lower <= tol * (upper - smallest loss)`. The default is 1e-8 in
            float64 and 1e-6 in float32, or 1e-3 for `Ascent`.
        max_steps: A cap on the solver's steps.
        throw: Whether a concrete call that does not converge raises `ConvergenceError`. If not,
            and under `jit` or `vmap`, `.value` is NaN and the bounds still hold.

    >>> solution = minimax(Problem(None, [[0, 3], [10, 1]]))
    >>> print(f"{solution.value:.4f}", solution.prior.round(4))
    2.5000 [0.75 0.25]
    """
    require_problem(problem)
    if solver is not None and not isinstance(solver, Ascent | Newton):
        raise TypeError(f"solver must be solvers.Ascent(...) or solvers.Newton(), got {solver!r}")
    method = solver or Combined()
    tol = as_tol((method.default_tol or default_tol()) if tol is None else tol)
    if max_steps is not None and not is_traced(max_steps):
        max_steps = min(as_count(max_steps, "max_steps"), 2**30)
    allowed = set_for(priors, problem.states, problem.n_states)
    solution = solve(problem, allowed, method, tol, max_steps, purify=not isinstance(method, Ascent))
    if throw and not is_traced(solution.converged) and not solution.converged:
        advice = "leave solver= out" if isinstance(method, Ascent) else "loosen tol"
        raise ConvergenceError(
            f"after {solution.steps:,} steps the value is only known to lie between "
            f"{solution.evidence.lower:.10g} and {solution.evidence.upper:.10g}, short of "
            f"tol={tol:g}; raise max_steps, {advice}, or pass throw=False and read the bounds",
            solution,
        )
    return solution


def solve(
    problem: Problem, priors: PriorSet, solver: Any, tol: Any, max_steps: Any, *, purify: bool
) -> Solution:
    """`minimax`, for arguments that have been checked."""
    dtype, loss = default_float(), problem.parts.loss
    if not loss.smooth:
        require_fits("a rule", loss.n_choices, problem.n_observations, 16, mend="use fewer states")
    parts, fixed_priors = jax.tree.map(constant, (problem.parts, priors))
    with jax.enable_x64(True):
        smallest = parts.loss.floor.min()
        shifted = replace(parts.loss, floor=parts.loss.floor - smallest)
        game = Game(_padded(parts.experiment), shifted, fixed_priors, tol)
        progress = solver.solve(game, max_steps)
        if purify and loss.n_actions is not None and loss.n_actions > 1:
            best = _on_host(progress.best)
            needless = progress.converged & may_randomise_needlessly(best)
            progress = when(needless, functools.partial(to_vertex, game), progress)
        plan, guide, fields = _report(game._replace(experiment=parts.experiment), progress, smallest, dtype)
    value, converged, steps, trail, prior, held, lower, upper = fields
    if is_traced(problem.parts):
        value = _envelope(value, problem.parts, prior, plan)
    if is_traced(priors):
        value += frozen(jnp.zeros_like(value), dependence(priors), "the value in the set of priors")
    bayes_for = guide if loss.smooth else None
    rule = rule_for(replace(problem, parts=parts), held, mixed=loss.n_actions is not None, prior=bayes_for)
    evidence, depends = Evidence(prior, rule, lower, upper), dependence((problem.parts, priors))
    return Solution(value, converged, steps, evidence, trail, depends, states=problem.states)


def _on_host(tree: Any) -> Any:
    """Concrete arrays as NumPy's, on which a few small operations compile nothing."""
    return tree if is_traced(tree) else jax.tree.map(np.asarray, tree)


def _padded(experiment: Any) -> Any:
    """A table with impossible observations added, so that a loop over sizes seldom compiles."""
    if not isinstance(experiment, Tabular) or is_traced(experiment):
        return experiment
    count = experiment.shape[1]
    unit = 8 if count <= 8 else max(32, 1 << max(0, count.bit_length() - 4))
    table = experiment.table if isinstance(experiment, Dense) else np.exp(np.add(experiment.offsets, experiment.peaks))
    padded = np.zeros((len(table), count + -count % unit))
    padded[:, :count] = table
    return Dense(padded)


def _has_underflow(experiment: Any) -> Any:
    """Whether some possible observation may be too unlikely for the solver to have seen."""
    tables = jax.tree.leaves(experiment, lambda node: isinstance(node, Tabular))
    return sum(table.peaks.min() for table in tables if isinstance(table, Logged)) < -400


@jax.jit
def _with_tail(game: Game, guide: Array, plan: Array) -> Array:
    """The plan, with a Bayes rule at the observations whose likelihoods all underflow."""
    game = cast_floats(game, jnp.float64)
    unseen = game.experiment.gather(jnp.ones_like(guide)) < 1e-150
    careful = game.pure(decisions(Parts(game.experiment, game.loss), guide[None])[0][0])
    return jnp.where(unseen[:, None] if game.loss.action_shape else unseen, careful, plan)


@functools.partial(jax.jit, static_argnums=2)
def _real_rule(game: Game, plan: Array, dtype: Any) -> tuple[Array, Array]:
    """A plan's real actions as the user will get them, and their own worst risk."""
    experiment, loss, priors, _ = game.opened()
    actions = loss.rule_from(plan)
    if dtype == np.float32:  # XLA may skip a cast there and back, but not this.
        actions = lax.reduce_precision(actions, exponent_bits=8, mantissa_bits=23)
    return actions, priors.worst(loss.action_risk(experiment, actions[None])[0] + loss.floor).bound


def _report(game: Game, progress: Progress, smallest: Numbers, dtype: Any) -> Any:
    """A solver's result in the user's unit and precision, with the bounds rounded outward."""
    best, converged, steps, history = _on_host(progress)
    n_observations = game.experiment.shape[1]
    plan = best.plan[:n_observations] if game.loss.smooth else best.plan[:, :n_observations]
    plan = when(_has_underflow(game.experiment), functools.partial(_with_tail, game, best.guide), plan)
    if game.loss.n_actions is None:
        held, upper = _on_host(_real_rule(game, plan, dtype))
    else:
        held, upper = plan.T, best.upper
    xp = namespace(best, plan, smallest)
    # The terms are non-negative, so rounding the sums, the prior and the rule has a relative bound.
    rounding = 2.0**-23 if dtype == np.float32 else 2.0**-52 * (4 + sum(game.experiment.shape) ** 0.5)
    ends = xp.stack([best.lower * (1 - rounding), upper * (1 + rounding)]) + smallest
    with np.errstate(over="ignore"):
        cast = ends.astype(dtype)
    lower, upper = xp.where(cast == 0, cast, xp.nextafter(cast, np.array([-np.inf, np.inf], dtype)))
    value = xp.where(converged, ends.mean(), np.nan)
    used = xp.minimum((~xp.isnan(history[0])).sum(), HISTORY_LENGTH - 1)
    last = xp.stack([steps, xp.maximum(best.upper - best.lower, 0)])[:, None]
    trail = xp.where(np.arange(HISTORY_LENGTH) == used, last, history)
    results = (value, trail, best.prior, held, lower, upper, plan, best.guide)
    results = [xp.asarray(x).astype(dtype) for x in results]
    if xp is jnp:
        valid = jnp.isfinite(smallest + game.loss.floor.sum() + sum(x.sum() for x in jax.tree.leaves(game.priors)) + game.tol)
        results, converged = spoil(results, valid), converged & valid
    value, trail, prior, held, lower, upper, plan, guide = results
    return plan, guide, jax.device_put((value, converged, steps, trail, prior, held, lower, upper))


@jax.custom_jvp
def _envelope(value: Array, parts: Parts, prior: Array, plan: Array) -> Array:
    return value


@_envelope.defjvp
def _envelope_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # At a saddle point, the value moves as the average risk does with both players held fixed.
    value, parts, prior, plan = primals
    prior, plan = frozen((prior, plan), dependence(parts), "the minimax value's derivative")

    def average_risk(parts: Parts) -> Array:
        parts = cast_floats(parts, value.dtype)
        risks = parts.loss.plan_risk(parts.experiment, plan[None])[0] + floor_risk(parts)
        return spoil((prior * risks).sum(), ~jnp.isnan(value))

    return _envelope(*primals), jax.jvp(average_risk, (parts,), (tangents[1],))[1]


def minimax_action(problem: Problem) -> Decision:
    """The single action whose worst loss is least, with no data and no randomising.

    `.expected_losses` holds each action's worst loss.

    >>> bento = Problem(None, [[0, 3], [10, 1]], actions=["eat", "compost"])
    >>> minimax_action(bento).label
    'compost'
    """
    require_problem(problem)
    loss = problem.parts.loss
    if loss.n_actions is None:
        # A convex loss gains nothing from randomising, so this is the game without data.
        blind = replace(problem, parts=Parts(no_data(loss.n_states), loss), observations=None)
        solution = minimax(blind, tol=1e-12, throw=False)
        return Decision(solution.rule.actions[0], solution.value, None, None)
    smallest = constant(loss.floor.min())
    shifted = replace(loss, floor=loss.floor - smallest)
    return replace(_best_worst(shifted, smallest), actions=problem.actions)


@jax.jit
def _best_worst(loss: Any, smallest: Array) -> Decision:
    loss = cast_floats(loss, default_float())
    if isinstance(loss, Table):
        worst = (loss.table + loss.floor[:, None]).max(0)
    else:
        worst = jnp.full(loss.n_states, float(loss.n_states > 1))
    action = first_minimum(worst)
    decision = Decision(action, worst[action] + smallest, worst + smallest, None)
    return spoil(decision, ~jnp.isnan(loss.floor).any())
