"""A normal reading, binned or by quadrature."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.scipy import special
from jaxtyping import Array, Float

from decisionjax._arrays import Numbers, constant, first_minimum, is_traced, namespace, spoil
from decisionjax._checks import (
    as_count,
    as_numbers,
    require,
    require_axes,
    require_finite,
    require_fits,
)
from decisionjax._labels import read_together
from decisionjax._pytree import pytree, replace, static
from decisionjax.experiments._base import Experiment
from decisionjax.experiments._counts import sharing_rows
from decisionjax.experiments._held import held
from decisionjax.experiments._tables import Logged, log_sums, logged, safe_log

# The nodes reach this many standard deviations past every mean, which leaves out under 1e-15.
_REACH = 8
_NODES_PER_SD = 10


@pytree
class Binned(Logged):
    edges: Float[Numbers, " edge"] = None

    def reader(self) -> Experiment:
        return replace(self, offsets=np.empty((0, self.shape[1])))

    def read(self, observation: Any) -> Numbers:
        reading = as_numbers(observation, "observation")
        require_finite(reading, "observation")
        if is_traced(reading, self.edges):
            bins = jnp.searchsorted(self.edges, reading, side="right")
            return jnp.where(jnp.isfinite(reading), bins, -1)
        return np.searchsorted(self.edges, reading, side="right").astype(np.int32)


@pytree
class Unbinned(Logged):
    nodes: Float[Numbers, " observation"] = None
    mean: Float[Numbers, " state"] = None
    sd: Float[Numbers, " state"] = None
    # Taken off the nodes, the means and readings, so that far ones keep their digits in float32.
    origin: float = static(default=0.0, kw_only=True)

    @property
    def outcomes(self) -> Numbers:
        return self.nodes + self.origin

    @property
    def is_continuous(self) -> bool:
        return True

    def reader(self) -> Experiment:
        return replace(self, offsets=np.empty((0, self.shape[1])))

    def read(self, observation: Any) -> Numbers:
        reading = as_numbers(observation, "observation")
        require_finite(reading, "observation")
        return reading - self.origin

    def locate(self, reading: Array) -> Array:
        nearest = jnp.searchsorted((self.nodes[1:] + self.nodes[:-1]) / 2, reading)
        return jnp.where(jnp.isfinite(reading), nearest, -1)

    def log_likelihood(self, reading: Array) -> Array:
        x = reading[:, None]
        z = (x - self.mean) / self.sd
        # Squares are compared with the likeliest state's as a product, so that a far reading
        # does not round their differences away.
        likeliest = first_minimum(jnp.abs(z))[:, None]
        mean, sd = self.mean[likeliest], self.sd[likeliest]
        gap = ((x - mean) * (sd - self.sd) / sd + (mean - self.mean)) / self.sd
        return -gap * (z + (x - mean) / sd) / 2 - jnp.log(self.sd)


def normal(mean: Any, sd: Any = 1, *, edges: Any = None, nodes: Any = None) -> Experiment:
    """A reading with distribution N(`mean[state]`, `sd`²); `sd` may be per state.

    Args:
        edges: Increasing bin edges. Only the bin is observed, with the tails in two outer bins;
            a reading on an edge falls in the upper bin.
        nodes: Without `edges` the reading itself is observed, and sums over it are quadratures.
            This is the number of evenly spaced nodes, or their increasing positions. By default
            they are a tenth of the smallest `sd` apart; traced parameters need it given.
            Where a rule jumps, as with finite actions, that leaves an error of about 1e-4.
    """
    (mean, sd), states = read_together(mean=mean, sd=sd)
    require_axes(mean, "mean", "state")
    require_axes(sd, "sd", "state")
    valid = require_finite(mean, "mean", [states])
    valid &= require((sd > 0) & (sd < np.inf), sd, "sd", "it must be positive", [states])
    if edges is not None and nodes is not None:
        raise TypeError("give edges= for a binned reading or nodes= for an unbinned one, not both")
    build: Any
    if edges is None:
        build, (points, spaced) = _unbinned, _nodes(mean, sd, nodes)
    else:
        build, (points, spaced) = _binned, _increasing(edges, "edges")
    parameters = spoil(namespace(mean, sd).stack([mean, sd], 1), valid & spaced)

    def checked(rows: Numbers) -> Experiment:
        require_fits("the likelihood", len(rows), len(points))
        return build(rows[:, :1], rows[:, 1:], points)

    return sharing_rows(checked, parameters, states)


def _increasing(values: Any, name: str) -> tuple[Numbers, Any]:
    points = as_numbers(values, name)
    require_axes(points, name, "point")
    rising = namespace(points).diff(points, prepend=-np.inf) > 0
    return points, require_finite(points, name) & require(
        rising, points, name, "they must increase"
    )


def _nodes(mean: Numbers, sd: Numbers, nodes: Any) -> tuple[Numbers, Any]:
    if nodes is None:
        return held(lambda: _lattice(mean, sd)), True
    if np.ndim(nodes):
        as_count(len(nodes), "the number of nodes", 2)
        return _increasing(nodes, "nodes")
    count = as_count(nodes, "nodes", 2)
    require_fits("nodes", count)
    low, high = constant((mean - _REACH * sd).min()), constant((mean + _REACH * sd).max())
    return held(lambda: namespace(low).linspace(low, high, count)), True


def _lattice(mean: Numbers, sd: Numbers) -> np.ndarray:
    """Evenly spaced nodes, without those that no state comes near."""
    if is_traced(mean, sd):
        raise TypeError("normal needs nodes= or edges= when its mean or sd is traced")
    step, centre = sd.min() / _NODES_PER_SD, (mean.min() + mean.max()) / 2
    order = np.argsort(mean - _REACH * sd)
    starts = np.floor((mean - _REACH * sd - centre) / step + 1e-6)[order]
    ends = np.maximum.accumulate(np.ceil((mean + _REACH * sd - centre) / step - 1e-6)[order])
    opens = np.r_[True, starts[1:] > ends[:-1]]
    starts, ends = starts[opens], ends[np.r_[opens[1:], True]]
    mend = "the smallest sd sets their spacing, so give nodes= or edges="
    require_fits("the quadrature's nodes", int((ends - starts + 1).sum()), 64, mend=mend)
    return centre + step * np.concatenate([np.arange(a, b + 1) for a, b in zip(starts, ends)])


def _unbinned(mean: Numbers, sd: Numbers, nodes: Numbers) -> Experiment:
    xp = namespace(mean, nodes)
    gaps = xp.diff(nodes)
    # A node's weight is the distance to its nearer neighbour if the other is far beyond it.
    before, after = xp.append(gaps[:1], gaps), xp.append(gaps, gaps[-1:])
    weights = xp.minimum((before + after) / 2, 2 * xp.minimum(before, after))
    table = xp.log(weights) - ((nodes - mean) / sd) ** 2 / 2
    bare = logged(table - log_sums(table)[:, None])
    is_far = xp is np and abs(nodes[0]) > 2 * (nodes[-1] - nodes[0])
    origin = float(nodes[len(nodes) // 2]) if is_far else 0.0
    centred = {"nodes": nodes - origin, "mean": mean[:, 0] - origin}
    return Unbinned(bare.offsets, bare.peaks, sd=sd[:, 0], origin=origin, **centred)


def _binned(mean: Numbers, sd: Numbers, edges: Numbers) -> Experiment:
    xp = namespace(mean, edges)
    log_ndtr = special.log_ndtr if xp is jnp else _log_ndtr
    z = (edges - mean) / sd
    below, above = log_ndtr(z), log_ndtr(-z)
    # Each bin is a difference of the smaller tails, which keeps its digits.
    upper_side = z[:, :-1] + z[:, 1:] > 0
    larger = xp.where(upper_side, above[:, :-1], below[:, 1:])
    smaller = xp.where(upper_side, above[:, 1:], below[:, :-1])
    inner = larger + safe_log(-xp.expm1(xp.minimum(smaller - larger, 0)))
    bare = logged(xp.concatenate([below[:, :1], inner, above[:, -1:]], 1))
    return Binned(bare.offsets, bare.peaks, edges=edges)


def _log_ndtr(z: np.ndarray) -> np.ndarray:
    """log P(Z < z) on the host, where JAX's would compile and SciPy may be absent."""
    near = -np.maximum(z, -30).ravel() / math.sqrt(2)
    exact = np.log(np.fromiter(map(math.erfc, near.tolist()), float).reshape(z.shape) / 2)
    far = fraction = np.maximum(-z, 30)
    for depth in range(6, 0, -1):  # Laplace's continued fraction, where erfc underflows.
        fraction = far + depth / fraction
    return np.where(z > -30, exact, -(far**2) / 2 - np.log(fraction * math.sqrt(2 * math.pi)))
