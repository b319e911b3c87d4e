"""Real-valued actions, found by a scan and a refinement on the same draws."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from decisionjax._arrays import is_traced
from decisionjax._pytree import pytree, static
from decisionjax.mc._blocks import Plan, tally_of
from decisionjax.mc._chains import allow_for_chains
from decisionjax.mc._function import Candidates
from decisionjax.mc._sources import Source
from decisionjax.mc._staging import Program
from decisionjax.mc._tally import MIN_EFFECTIVE, Summary, Tally, margins

# Each refinement tries this many actions on either side, and shrinks the step by as much.
_ZOOM = 8
# A real action is settled when no other is better by this share of the loss's standard deviation.
_INDIFFERENCE = 1e-3


@pytree
class Interval:
    """The real actions from `low` to `high`, for `actions=`.

    The search scans `points` evenly spaced actions and refines the best. It can miss a minimum
    that is narrower than their spacing.
    """

    low: Any
    high: Any
    points: int = static()

    def __init__(self, low: Any, high: Any, *, points: int = 256) -> None:
        if np.ndim(low) or np.ndim(high):
            raise ValueError("Interval takes two numbers. For several ranges, use jax.vmap.")
        if not (is_traced(low, high) or -np.inf < low < high < np.inf):
            raise ValueError(f"Interval({low}, {high}) needs finite ends, with low below high.")
        if not isinstance(points, int) or points < 2:
            raise ValueError(f"points is {points!r}. Give a whole number, 2 or more.")
        vars(self).update(low=1.0 * low, high=1.0 * high, points=points)


@pytree
class RealLoss:
    """`program(outcome, action)` for any action in an interval."""

    program: Program
    interval: Interval

    def of(self, outcome: Any) -> Array:
        return self.program(outcome, jnp.asarray(self.interval.low, float))

    def scan(self) -> Array:
        low, high = self.interval.low, self.interval.high
        return jnp.where(low < high, jnp.linspace(low, high, self.interval.points), jnp.nan)

    def around(self, action: Array, offsets: Array) -> Array:
        """Actions at `offsets` from `action`, in steps of the scan."""
        low, high = self.interval.low, self.interval.high
        return jnp.clip(action + offsets * (high - low) / (self.interval.points - 1), low, high)

    def refine(self, action: Array, best_of: Callable[[Array], Array], rounds: int) -> Array:
        def step(action: Array, reach: Array) -> tuple[Array, None]:
            actions = self.around(action, reach * jnp.linspace(-1, 1, 2 * _ZOOM + 1))
            return actions[best_of(actions)], None

        return jax.lax.scan(step, action, float(_ZOOM) ** -jnp.arange(rounds, dtype=float))[0]


@pytree
class _Neighbours(Candidates):
    """An action and others near it, whose perfect information is over the whole interval."""

    whole: RealLoss

    @property
    def width(self) -> int:
        return self.whole.interval.points * self.program.code.width

    def leader(self, centre: Array, sums: Any, near: Array) -> Array:
        return jnp.int32(0)

    def least(self, outcomes: Any, losses: Array) -> Array:
        def best_action(outcome: Any) -> Array:
            def best_of(actions: Array) -> Array:
                return jnp.argmin(Candidates(self.program, actions).of(outcome))

            scan = self.whole.scan()
            return self.whole.refine(scan[best_of(scan)], best_of, rounds=4)

        actions = jax.lax.stop_gradient(jax.vmap(best_action)(outcomes))
        return jnp.minimum(jax.vmap(self.program)(outcomes, actions), losses.min(0))


def _spread(summary: Summary) -> Array:
    """The standard deviation of the leader's loss."""
    variance = summary.variances[summary.leader] * summary.effective
    return jnp.sqrt(jnp.where(jnp.isfinite(variance), variance, 0))


def _first_best(summary: Summary) -> Array:
    """The smallest action that only rounding separates from the best."""
    size = abs(summary.losses[summary.leader]) / jnp.sqrt(summary.effective)
    rounding = 2 * jnp.finfo(size.dtype).eps * (_spread(summary) + size)
    return jnp.argmax(summary.gaps <= rounding)


def _none_better(summary: Summary, risk: Array, than: Any) -> Array:
    allowed = _INDIFFERENCE * _spread(summary)
    return jnp.all(summary.gaps - margins(summary, risk) + allowed >= than)


def search(
    source: Source, loss: RealLoss, plan: Plan, samples: Any
) -> tuple[Array, Tally, Summary, Array]:
    """The best action on the first `samples` draws, its tally and summary, and if it is settled.

    The summary's first entry is the action's own. The search is held fixed under `grad`, which by
    the envelope theorem leaves the gradient of the least expected loss.
    """
    held_source, held = jax.lax.stop_gradient((source, loss))

    def summarise(actions: Array) -> Summary:
        candidates = Candidates(held.program, actions)
        return candidates.summarise(tally_of(held_source, candidates, plan, samples))

    scan = held.scan()
    coarse = summarise(scan)
    rounds = math.ceil(-math.log(jnp.finfo(scan.dtype).eps, _ZOOM))
    action = held.refine(scan[_first_best(coarse)], lambda a: _first_best(summarise(a)), rounds)

    offsets = 3.0 ** -np.arange(-2, 10)
    nearby = held.around(action, jnp.asarray([0, *offsets, *-offsets], float))
    neighbours = _Neighbours(loss.program, nearby, RealLoss(loss.program, held.interval))
    tally = tally_of(source, neighbours, plan, samples)
    fine = allow_for_chains(neighbours.summarise(tally), source, neighbours)
    coarse = allow_for_chains(coarse, source, Candidates(held.program, scan))
    lead = coarse.losses[coarse.leader] - fine.losses[0]
    settled = (
        _none_better(fine, plan.risk / 2, 0)
        & _none_better(coarse, plan.risk / 2, -jnp.maximum(lead, 0))
        & (fine.effective >= MIN_EFFECTIVE)
    )
    # The best of the scan means nothing if any of its losses is not finite.
    losses = jnp.where(jnp.isfinite(coarse.losses).all(), fine.losses, jnp.nan)
    return action, tally, fine._replace(losses=losses), settled
