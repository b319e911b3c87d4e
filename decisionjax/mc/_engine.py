"""The compiled core: from a source of draws and a loss to an estimate."""

import enum
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from decisionjax._arrays import spoil
from decisionjax._pytree import replace
from decisionjax.mc._blocks import FIRST_LOOK, SWEEP_AXIS, FiniteLoss, Plan, add_draws, tally_of
from decisionjax.mc._chains import allow_for_chains
from decisionjax.mc._estimate import Estimate
from decisionjax.mc._gradients import refusing_jumps, undifferentiable
from decisionjax.mc._interval import RealLoss, search
from decisionjax.mc._sources import Source
from decisionjax.mc._tally import Summary, Tally

Loss = FiniteLoss | RealLoss
Result = tuple[Estimate, Array]


class Fault(enum.IntEnum):
    NONE = 0
    INVALID_DRAW = 1
    NO_WEIGHT = 2
    STRAY_OUTCOME = 3
    LOSS_NOT_FINITE = 4


@jax.jit
def estimate(source: Source, loss: Loss, plan: Plan) -> Result:
    """The estimate and its `Fault`, with a leading axis for a sweep."""
    if plan.lanes is None:
        return _estimate_one(source, loss, plan)

    def lane(value: Any) -> Result:
        return _estimate_one(replace(source, value=value), loss, plan)

    return jax.vmap(lane, axis_name=SWEEP_AXIS)(source.value)  # type: ignore[union-attr]


def _one_draw(inputs: tuple[Source, Loss], index: Array) -> tuple[Array, ...]:
    source, loss = inputs
    draw = source.draw(index)
    return draw.factor, draw.log_weight, loss.of(draw.outcome)


def _estimate_one(source: Source, loss: Loss, plan: Plan) -> Result:
    if plan.samples is None:
        source, loss = undifferentiable(
            (source, loss), "grad needs a fixed number of draws. Pass samples=, such as 10_000."
        )
        if isinstance(loss, RealLoss):
            return _adapt_real(source, loss, plan)
        return _adapt_finite(source, loss, plan)
    source, loss = refusing_jumps((source, loss), _one_draw)
    if isinstance(loss, RealLoss):
        return _report_real(source, loss, plan, plan.samples)
    tally = tally_of(source, loss, plan, plan.samples)
    return _report_finite(tally, source, loss, plan, plan.samples)


def _report_finite(
    tally: Tally, source: Source, loss: FiniteLoss, plan: Plan, samples: Any
) -> Result:
    summary = allow_for_chains(loss.summarise(tally), source, loss)
    exact = not (source.weighted or source.chains)
    settled = loss.settled(tally, summary, plan.risk, exact)
    return _report(tally, summary, summary.leader, settled, samples)


def _report_real(source: Source, loss: RealLoss, plan: Plan, samples: Any) -> Result:
    action, tally, summary, settled = search(source, loss, plan, samples)
    found, fault = _report(tally, summary, summary.leader, settled, samples)
    return replace(
        found,
        action=spoil(action, fault == Fault.NONE.value),
        expected_losses=None,
        standard_errors=found.standard_errors[0],
    ), fault


def _report(tally: Tally, summary: Summary, action: Array, settled: Array, samples: Any) -> Result:
    faults = {
        Fault.INVALID_DRAW: tally.invalid,
        Fault.STRAY_OUTCOME: tally.stray,
        Fault.NO_WEIGHT: summary.total == 0,
        Fault.LOSS_NOT_FINITE: ~jnp.isfinite(summary.losses).all(),
    }
    fault = jnp.select(list(faults.values()), [jnp.int32(fault.value) for fault in faults])
    sound = fault == Fault.NONE.value
    variances, effective = jax.lax.stop_gradient((summary.variances, summary.effective))
    action, value, losses, errors, effective, perfect = spoil(
        (
            action,
            summary.losses[action],
            summary.losses,
            jnp.sqrt(variances),
            effective,
            summary.perfect,
        ),
        sound,
    )
    samples = jnp.asarray(samples, jnp.int32)
    found = Estimate(
        action, value, losses, None, errors, samples, effective, settled & sound, perfect
    )
    return found, fault


def _until_settled(
    look: Callable[[Any, Array, Array], tuple[Any, Result]],
    state: tuple[Array, Any, Result],
    limit: Array,
    growth: int,
    plan: Plan,
) -> tuple[Array, Any, Result]:
    """Call `look(carry, drawn, target)` at growing counts. Each lane keeps its first answer."""

    def is_open(result: Result) -> Array:
        found, fault = result
        # More draws may yet find one that the observations allow.
        return ~found.settled & ((fault == Fault.NONE.value) | (fault == Fault.NO_WEIGHT.value))

    def proceed(state: tuple[Array, Any, Result]) -> Array:
        return (state[0] < limit) & plan.in_any_lane(is_open(state[2]))

    def step(state: tuple[Array, Any, Result]) -> tuple[Array, Any, Result]:
        drawn, carry, kept = state
        target = jnp.where(drawn > limit // growth, limit, drawn * growth)
        target = jnp.minimum(jnp.maximum(target, FIRST_LOOK), limit)
        carry, result = look(carry, drawn, target)
        return (
            target,
            carry,
            jax.tree.map(lambda a, b: jnp.where(is_open(kept), a, b), result, kept),
        )

    return jax.lax.while_loop(proceed, step, state)


def _blank(report: Callable[[], Result]) -> Result:
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(report))


def _adapt_finite(source: Source, loss: FiniteLoss, plan: Plan) -> Result:
    blank = _blank(lambda: _report_finite(loss.empty(), source, loss, plan, 0))
    state = jnp.int32(0), loss.empty(), blank
    # Shapes are fixed in a compiled loop, so one loop of small blocks precedes one of large ones.
    largest = plan.block_size(source, loss)
    stages = [(largest, plan.cap)]
    if largest > FIRST_LOOK:
        stages.insert(0, (FIRST_LOOK, jnp.minimum(plan.cap, largest)))
    for size, limit in stages:

        def look(tally: Tally, drawn: Array, target: Array, size: int = size) -> tuple[Any, Result]:
            tally = add_draws(tally, source, loss, plan, drawn, target, size)
            return tally, _report_finite(tally, source, loss, plan, target)

        state = _until_settled(look, state, limit, 2, plan)
    return state[2]


def _adapt_real(source: Source, loss: RealLoss, plan: Plan) -> Result:
    def look(_: None, drawn: Array, target: Array) -> tuple[None, Result]:
        return None, _report_real(source, loss, plan, target)

    blank = _blank(lambda: _report_real(source, loss, plan, 1))
    # Every look searches afresh, so counts grow faster to waste less.
    return _until_settled(look, (jnp.int32(0), None, blank), plan.cap, 4, plan)[2]
