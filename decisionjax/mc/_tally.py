"""Running sums over draws, whose size does not grow with their number."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from decisionjax._pytree import pytree, replace

# Below this many effective draws, a variance estimated from them cannot be trusted.
MIN_EFFECTIVE = 100


@pytree
class Tally:
    """Sums of weights and of squared weights, both relative to `exp(shift)`.

    Attributes:
        shift: The largest log weight so far.
        sums: Terms that are linear in the weights.
        lost: What rounding has dropped from `sums`, to be added back (Kahan's summation).
        squares: Terms in the squared weights.
        reference: What a loss function's sums are measured from.
        invalid: Whether a draw had invalid parameters or an invalid weight.
        stray: Whether an outcome had no row in the table.
    """

    shift: Array
    sums: Any
    lost: Any
    squares: Any
    reference: Any
    invalid: Array
    stray: Array

    @staticmethod
    def of(sums: Any, squares: Any, reference: Any = None) -> "Tally":
        lowest = jnp.full((), jnp.finfo(jnp.result_type(float)).min, float)
        return Tally(lowest, sums, sums, squares, reference, jnp.array(False), jnp.array(False))

    def shifted(self, shift: Array) -> "Tally":
        scale = jnp.exp(self.shift - shift)
        sums, lost = jax.tree.map(lambda x: x * scale, (self.sums, self.lost))
        squares = jax.tree.map(lambda x: x * scale**2, self.squares)
        return replace(self, shift=shift, sums=sums, lost=lost, squares=squares)

    def plus(self, sums: Any) -> "Tally":
        terms = jax.tree.map(jnp.add, sums, self.lost)
        totals = jax.tree.map(jnp.add, self.sums, terms)
        lost = jax.tree.map(lambda t, new, old: t - (new - old), terms, totals, self.sums)
        return replace(self, sums=totals, lost=lost)


class Summary(NamedTuple):
    """Estimates for every action. `gaps` are measured from the leader, on paired draws."""

    losses: Array
    variances: Array
    leader: Array
    gaps: Array
    gap_variances: Array
    effective: Array
    perfect: Array
    total: Array


def variance_of_mean(squares: Array, total: Array, effective: Array) -> Array:
    """From the sum of `(weight * deviation) ** 2`, with Bessel's correction."""
    variance = jnp.maximum(squares, 0) / total**2 * effective / (effective - 1)
    return jnp.where(effective > 1 + 1e-4, variance, jnp.inf)


def margins(summary: Summary, risk: Array) -> Array:
    """How far each gap may be too large, at every sample count at once.

    Mixing the Gaussian martingale exp(t S - t^2 n / 2) over t ~ N(0, 1 / m) and applying Ville's
    inequality bounds S^2 / n by (1 + m / n) (log(1 + n / m) - 2 log risk), for all n.
    """
    ratio = summary.effective / 256
    rivals = max(len(summary.gaps) - 1, 1)
    bound = (1 + 1 / ratio) * (jnp.log1p(ratio) + 2 * jnp.log(rivals / risk))
    return jnp.sqrt(bound * summary.gap_variances)


def separated(summary: Summary, risk: Array) -> Array:
    """Whether the leader beats each rival, if the gaps' estimates are Gaussian."""
    is_leader = jnp.arange(len(summary.gaps)) == summary.leader
    beaten = summary.gaps > margins(summary, risk)
    return jnp.all(is_leader | beaten) & (summary.effective >= MIN_EFFECTIVE)
