"""A loss function with a finite set of candidate actions."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from decisionjax._arrays import first_true
from decisionjax._pytree import pytree, replace
from decisionjax.mc._staging import Program
from decisionjax.mc._tally import Summary, Tally, separated, variance_of_mean


class _Sums(NamedTuple):
    """With w a draw's weight and x its losses less the centre: the sums of w, w x and w min(x)."""

    weight: Array
    losses: Array
    floor: Array


class _Squares(NamedTuple):
    """The sums of w^2, w^2 x, w^2 x^2 and w^2 (x - x[partner])^2."""

    weight: Array
    first: Array
    second: Array
    paired: Array


class _Reference(NamedTuple):
    """What the sums are measured from.

    Attributes:
        centre: One draw's losses, subtracted from all others so that an offset costs no digits.
        floor: That draw's least loss.
        partner: The action with which all others are paired.
        drawn: The number of draws added.
        moved: How many there were when the partner was last chosen.
    """

    centre: Array
    floor: Array
    partner: Array
    drawn: Array
    moved: Array


@pytree
class Candidates:
    """`program(outcome, action)` for each action along the first axis of `actions`."""

    program: Program
    actions: Array

    @property
    def width(self) -> int:
        return len(self.actions) * self.program.code.width

    def of(self, outcome: Any) -> Array:
        """Each action's loss for one outcome."""
        return jax.vmap(self.program, (None, 0))(outcome, self.actions)

    def only(self, action: Array) -> "Candidates":
        return replace(self, actions=self.actions[action][None])

    def least(self, outcomes: Any, losses: Array) -> Array:
        """Each draw's smallest possible loss."""
        return losses.min(0)

    def leader(self, centre: Array, sums: Any, near: Array) -> Array:
        """The action from which the gaps are measured."""
        return jnp.argmin(_gaps(centre, sums, near)).astype(jnp.int32)

    def empty(self) -> Tally:
        zero, zeros = jnp.zeros(()), jnp.zeros(len(self.actions))
        reference = _Reference(zeros, zero, *jnp.zeros(3, jnp.int32))
        return Tally.of(_Sums(zero, zeros, zero), _Squares(zero, zeros, zeros, zeros), reference)

    def add(self, tally: Tally, outcomes: Any, weights: Array, weighted: bool) -> Tally:
        losses = jax.vmap(jax.vmap(self.program, (0, None)), (None, 0))(outcomes, self.actions)
        floors = self.least(outcomes, losses)
        heaviest = first_true(weights >= weights.max()) if weighted else 0
        old = tally.reference
        centre, floor = jax.tree.map(
            lambda kept, new: jnp.where(tally.sums.weight > 0, kept, jax.lax.stop_gradient(new)),
            (old.centre, old.floor),
            (losses[:, heaviest], floors[heaviest]),
        )
        losses, floors = losses - centre[:, None], floors - floor
        if weighted:  # A draw without weight may have any loss.
            losses, floors = (
                jnp.where((weights > 0) | jnp.isfinite(x), x, 0) for x in (losses, floors)
            )
        terms = weights * losses
        tally = tally.plus(_Sums(weights.sum(), terms.sum(1), (weights * floors).sum()))

        terms, weights, sums = jax.lax.stop_gradient((terms, weights, tally.sums))
        # Pairing every action with every other would cost actions^2 a draw. So the pairs follow
        # the leader, but only each time the draws double, since every move loosens the bound.
        drawn = old.drawn + len(weights)
        moves = (drawn // 2 >= old.moved) & (sums.weight > 0)
        partner = jnp.where(moves, self.leader(centre, sums, old.partner), old.partner)
        reference = _Reference(centre, floor, partner, drawn, jnp.where(moves, drawn, old.moved))
        squares = _Squares(
            tally.squares.weight + (weights**2).sum(),
            tally.squares.first + (weights * terms if weighted else terms).sum(1),
            tally.squares.second + (terms**2).sum(1),
            _paired_with(partner, tally.squares) + ((terms - terms[partner]) ** 2).sum(1),
        )
        return replace(tally, squares=squares, reference=reference)

    def summarise(self, tally: Tally) -> Summary:
        sums, squares, (centre, floor, partner, *_) = tally.sums, tally.squares, tally.reference
        leader = self.leader(centre, sums, partner)
        means = sums.losses / sums.weight
        effective = sums.weight**2 / squares.weight

        def variance(mean: Array, first: Array, second: Array) -> Array:
            about_mean = second - 2 * mean * first + mean**2 * squares.weight
            return variance_of_mean(about_mean, sums.weight, effective)

        perfect = (centre[leader] - floor) + (means[leader] - sums.floor / sums.weight)
        return Summary(
            losses=centre + means,
            variances=variance(means, squares.first, squares.second),
            leader=leader,
            gaps=_gaps(centre, sums, leader),
            gap_variances=variance(
                means - means[leader],
                squares.first - squares.first[leader],
                _paired_with(leader, squares),
            ),
            effective=effective,
            perfect=jnp.maximum(perfect, 0),
            total=sums.weight,
        )

    def settled(self, tally: Tally, summary: Summary, risk: Array, exact: bool) -> Array:
        return separated(summary, risk)


def _gaps(centre: Array, sums: _Sums, action: Array) -> Array:
    return (centre - centre[action]) + (sums.losses - sums.losses[action]) / sums.weight


def _paired_with(action: Array, squares: _Squares) -> Array:
    """The paired squares for a new partner: a bound by the triangle inequality, exact for two."""
    return ((jnp.sqrt(squares.paired) + jnp.sqrt(squares.paired[action])) ** 2).at[action].set(0)
