"""Newton's method on a working set of states and choices.

Nature is made to add a faint, even weight to its prior. That costs a fraction of the tolerance,
and makes the plan a Bayes rule for a prior of full support, so that no other rule dominates it.
"""

import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from decisionjax._arrays import divide, first_true, on_host, opaque
from decisionjax._interior import MAX_STEPS, Means, Menu, P, interior_point
from decisionjax.experiments._base import indices
from decisionjax.solvers._game import (
    Game,
    Progress,
    improved,
    irregular,
    no_progress,
    recorded,
    when,
)
from decisionjax.solvers._polish import polished

# The most numbers in a working set's losses, or in its Newton matrix: 1 GB of each.
MAX_FACTOR_ENTRIES = 2**27
# No other rule may be better on average by this share of the loss's range, and nowhere worse.
_DOMINANCE = 3e-5


class Size(NamedTuple):
    """How many states, and how many choices at each observation, a working set holds."""

    states: int
    choices: int
    careful: bool = False  # Factor by QR, which is slower and keeps twice the digits.

    @staticmethod
    def whole(game: Game) -> "Size":
        loss: Any = game.loss
        freedoms = loss.target.size // loss.n_states if loss.smooth else loss.n_choices - 1
        return Size(loss.n_states, max(freedoms, 1) + 1)

    def entries(self, n_observations: int) -> int:
        side = min(self.states, 2 * n_observations * (self.choices - 1))
        return max(self.states * n_observations * self.choices, side**2)

    def work(self, n_observations: int) -> int:
        """About how many multiplications a step takes, counting a pass over memory as many."""
        freedoms = n_observations * (self.choices - 1)
        return self.states * freedoms * (min(self.states, freedoms) + 200)


@dataclasses.dataclass(frozen=True)
class Newton:
    """A primal-dual interior-point method on the whole problem.

    It takes a few dozen steps whatever the tolerance. Each factors one matrix, over the states or
    over the rule's freedoms, whichever are fewer.
    """

    default_tol: ClassVar[float | None] = None

    def solve(self, game: Game, max_steps: Any) -> Progress:
        size, n_observations = Size.whole(game), game.experiment.shape[1]
        if (entries := size.entries(n_observations)) > MAX_FACTOR_ENTRIES:
            raise ValueError(
                f"Newton would hold {entries:,} numbers at once, past its limit of "
                f"{MAX_FACTOR_ENTRIES:,}; leave solver= out, and it will work on part of the problem"
            )
        max_steps = 10**6 if max_steps is None else max_steps
        return carefully(game, refine(game, None, size, 3, max_steps), size, max_steps)


def carefully(game: Game, progress: Progress, size: Size, max_steps: Any) -> Progress:
    """A last resort for problems that are nearly degenerate."""
    if size.states * (size.states + game.experiment.shape[1] * size.choices) > MAX_FACTOR_ENTRIES:
        return progress
    stage = functools.partial(refine, game, size=size._replace(careful=True), rounds=3, max_steps=max_steps)
    return when(~on_host(progress.converged) & (on_host(progress.steps) < max_steps), stage, progress)


class _Favour(NamedTuple):
    """Claims to a place in the next working set."""

    states: Float[Array, " state"]
    choices: Float[Array, "choice observation"] | None


def _ranks(scores: Array) -> Int[Array, " state"]:
    """Positions in order of falling score."""
    return lax.sort((-scores, indices(len(scores))), num_keys=1)[1]


def _menu(favour: Array, size: int) -> Int[Array, "choice observation"]:
    def take_best(left: Array, _: None) -> tuple[Array, Array]:
        best = first_true(left >= left.max(0), 0)
        return jnp.where(indices(len(left))[:, None] == best, -jnp.inf, left), best

    return lax.scan(take_best, favour, length=size)[1]


def _dominance(game: Game) -> float:
    return _DOMINANCE if game.background is None else P("CD", 1e-1)


def _regrets(costs: Array) -> Array:
    return divide(costs - costs.min(0), costs)


def _solve_part(
    game: Game, states: Array | None, menu: Array | None, extra: Array, max_steps: Array, careful: bool
) -> tuple[Array, Array, Any]:
    """Solve on a working set, where None means all. Returns a whole prior and a whole plan."""
    experiment, loss, priors, tol, _ = game
    n_states, n_observations = experiment.shape
    some = indices(n_states) if states is None else states
    likelihood = experiment.rows(states).T
    even, faint = extra[None], extra.sum()
    block: Any
    if loss.smooth:
        squared: Any = loss
        features = squared.weight * squared.with_ones()
        tilt = experiment.weigh(even, features)[0]
        block = Means(opaque(likelihood * squared.weight[some]), squared.with_ones()[1:, some], tilt)
        precision = faint / 25
    else:
        whole = indices(max(loss.n_choices, 2))[:, None] % loss.n_choices
        offered = jnp.broadcast_to(whole, (len(whole), n_observations)) if menu is None else menu
        losses = likelihood * loss.excess(some, (whole if menu is None else menu)[..., None])
        tilt = jnp.take_along_axis(loss.costs(experiment, even)[0], offered, 0)
        block = Menu(opaque(losses), tilt)
        precision = faint * _dominance(game)
    enough = 1e-18 * game.loss_range
    polytope = priors.polytope(len(some))
    found = interior_point(block, loss.floor[some], polytope, precision, max_steps, enough, careful)
    prior = found.prior if states is None else jnp.zeros(n_states).at[states].set(found.prior)
    if loss.smooth:
        plan = found.plan.T.reshape(n_observations, *loss.action_shape)
    elif menu is None:
        plan = found.plan if loss.n_choices > 1 else jnp.ones((1, n_observations))
    else:
        plan = ((menu[:, None] == indices(loss.n_choices)[:, None]) * found.plan[:, None]).sum(0)
    return prior, plan, found


class _Round(NamedTuple):
    progress: Progress
    favour: _Favour
    faint: Array
    count: Array


@functools.partial(jax.jit, static_argnums=2)
def refine(game: Game, progress: Progress | None, size: Size, rounds: int, max_steps: Any) -> Progress:
    """Solve on working sets of one size, each chosen from the last solution, until one suffices."""
    game = game.opened()
    experiment, loss, _, tol, _ = game
    whole = Size.whole(game)
    all_states, all_choices = size.states == whole.states, size.choices == whole.choices
    progress = progress or no_progress(game)
    is_central = game.background is not None
    background = game.background if is_central else jnp.full(whole.states, 1 / whole.states)
    faintest = tol.clip(1e-13, None if is_central else 1e-6) / 4

    def costs_under(prior: Array) -> Array | None:
        return None if loss.smooth else loss.costs(experiment, prior[None])[0]

    def run_round(state: _Round) -> _Round:
        progress, favour, faint, count = state
        states = None if all_states else _ranks(favour.states)[: size.states]
        menu = None if all_choices else _menu(favour.choices, size.choices)
        extra = faint * background
        prior, plan, found = _solve_part(game, states, menu, extra, max_steps - progress.steps, size.careful)
        guide = prior + extra
        costs = costs_under(guide)
        candidate = polished(game, prior, guide, plan, costs)

        lacks_choices = lacks_states = is_full = jnp.asarray(False)
        state_favour, choice_favour = favour
        if menu is not None:
            missed = (jnp.take_along_axis(costs, menu, 0).min(0) - costs.min(0)).sum()
            lacks_choices = missed > faint * _dominance(game) * game.loss_range
            wanted = jnp.maximum(candidate.plan > 1e-9, 0.9 * (costs <= costs.min(0)))
            is_full |= ((wanted > 0).sum(0) > size.choices).any() & (count > 0)
            choice_favour = wanted + 0.3 * choice_favour.clip(0) - 1e-3 * _regrets(costs)
        if states is not None:
            over = candidate.slack[states].min() - candidate.slack
            lacks_states = over.max() > game.allowance(candidate.upper) / 4
            # The worst states crowd round one peak, so some luck spreads the newcomers out.
            luck = jnp.where(over >= over.max(), 1, irregular(len(over), count) ** 4)
            newcomers = _ranks(over * luck)[: size.states // 4]
            wanted = jnp.zeros_like(over).at[newcomers].set(0.9 * (over[newcomers] > 0))
            is_full |= ((candidate.prior > 0).sum() > 0.75 * size.states) & (count > 0)
            nearness = 1 - divide(jnp.abs(over), jnp.abs(over).max())
            wanted = wanted.at[states].set(1e-2 * nearness[states]) + 1e-3 * nearness
            state_favour = wanted + (prior > -10 * divide(over, candidate.upper)) * (prior > 0) + 0.3 * state_favour

        if P("DBG2", 0):
            jax.debug.print("  round {} {} steps {} gap {:.1e} lacks {} {} support {}", jnp.array(size), count, found.steps, 1 - candidate.lower / candidate.upper, lacks_choices, lacks_states, (candidate.prior > 0).sum())
        progress = improved(game, progress, candidate._replace(efficient=~lacks_choices))
        taken = progress.steps + indices(MAX_STEPS)
        progress = recorded(progress, taken, found.gaps)._replace(steps=progress.steps + found.steps)
        # If the set was not at fault, the faint weight was.
        lacking = lacks_choices | lacks_states
        # A larger set, or more careful arithmetic, is the only cure for these.
        is_stuck = jnp.where(lacking, is_full, ~found.solved)
        count = jnp.where(is_stuck, rounds, count + 1)
        return _Round(progress, _Favour(state_favour, choice_favour), jnp.where(lacking, faint, faint / 1e3), count)

    def unfinished(state: _Round) -> Array:
        progress = state.progress
        wanting = ~progress.is_final | (~progress.best.tidy & (state.count > 0) & (not is_central))
        may_go_on = (state.count < rounds) & (state.faint > 1e-7 * faintest) & (progress.steps < max_steps)
        return wanting & may_go_on

    best = progress.best
    nearness = 1 - divide(best.slack, best.slack.max())
    favour = _Favour(
        None if all_states else 0.1 * best.prior + 1e-6 * nearness,
        None if all_choices else best.plan - 1e-3 * _regrets(costs_under(best.guide)),
    )
    start = _Round(progress, favour, faintest, jnp.int32(0))
    return lax.while_loop(unfinished, run_round, start).progress
