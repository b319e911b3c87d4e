"""A loss given as a table."""

import functools
from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from decisionjax._arrays import Numbers, constant, dot, first_minimum, opaque, spoil
from decisionjax._checks import Axes, require_axes, require_finite
from decisionjax._pytree import pytree, replace
from decisionjax._tiles import map_rows, on_cpu, tile_size
from decisionjax.experiments._base import Experiment, indices
from decisionjax.experiments._tables import Dense, Tabular
from decisionjax.losses._base import Loss, Shortcut

# Up to this many multiplications a prior, one unrolled loop beats any matrix product.
_UNROLLED_TERMS = 256
# Up to this many actions, XLA's CPU backend fuses a product for each with their minimum.
_FUSED_ACTIONS = 16


@pytree
class Table(Loss):
    table: Float[Numbers, "state action"]

    @property
    def n_actions(self) -> int:
        return self.table.shape[-1]

    @property
    def n_choices(self) -> int:
        return self.n_actions

    def reordered(self, order: np.ndarray) -> Self:
        return replace(self, floor=self.floor[order], table=self.table[order])

    def largest_excess(self) -> Array:
        return self.table.max(1)

    def excess(self, states: Array, choice: Array) -> Array:
        return self.table[states, choice]

    def width(self, experiment: Experiment) -> int:
        return self.n_actions * experiment.shape[1] + experiment.shape[0]

    def costs(self, experiment: Experiment, priors: Array) -> Array:
        return experiment.weigh(priors, self.table.T)

    def best(self, experiment: Experiment, priors: Array) -> tuple[Array, Array]:
        def choose(experiment: Experiment) -> tuple[Array, Array]:
            costs = self.costs(experiment, priors)
            return first_minimum(costs, 1), costs.min(1)

        if self.n_actions * experiment.shape[1] <= 2**24:
            return choose(experiment)
        return experiment.map_columns(lambda _, table: choose(Dense(table)), self.n_actions)

    def mixed_risk(self, experiment: Experiment, mixtures: Array) -> Array:
        return experiment.average(mixtures, self.table.T)

    def risk(self, experiment: Experiment, choices: Array) -> Array:
        if self.n_actions > 32 and isinstance(experiment, Tabular):
            # Looking losses up has no action axis, but runs far below a product's rate.
            return (self.table.T[choices] * experiment.rows().T).sum(1)
        chosen = choices[:, None] == indices(self.n_actions)[:, None]
        return self.mixed_risk(experiment, chosen.astype(self.table.dtype))

    def bayes_excess(self, experiment: Experiment, priors: Array) -> Array:
        n_states, n_observations = experiment.shape
        terms = n_states * n_observations * self.n_actions
        if not isinstance(experiment, Tabular) or len(priors) < 256 or terms > 2**23:
            return super().bayes_excess(experiment, priors)
        # weighted[action, state, observation]
        weighted = self.table.T[:, :, None] * experiment.rows()
        if terms <= _UNROLLED_TERMS:
            return _unrolled(weighted, priors)
        width = self.n_actions * n_observations + n_states
        if on_cpu() and self.n_actions <= _FUSED_ACTIONS:
            tile = tile_size(width, fused=True)
            if 2 <= self.n_actions <= 4 and n_states >= 32:
                return self._by_shortcut(_by_difference(weighted), tile, experiment, priors)
            return map_rows(_by_action(weighted), priors, tile, differentiable=False)
        folded = opaque(experiment.folded(self.table.T))

        def wide(some: Array) -> Array:
            return dot(some, folded).reshape(len(some), self.n_actions, -1).min(1).sum(1)

        return map_rows(wide, priors, tile_size(width), differentiable=False)


def _unrolled(weighted: Array, priors: Array) -> Array:
    n_actions, n_states, n_observations = weighted.shape
    columns = [priors[:, s] for s in range(n_states)]

    def cost(a: int, o: int) -> Array:
        return functools.reduce(lax.add, [weighted[a, s, o] * p for s, p in enumerate(columns)])

    least = [
        functools.reduce(lax.min, [cost(a, o) for a in range(n_actions)])
        for o in range(n_observations)
    ]
    return functools.reduce(lax.add, least)


def _by_action(weighted: Array, ceiling: float | None = None) -> Callable[[Array], Array]:
    tables = [opaque(table) for table in weighted]

    def kernel(priors: Array) -> Array:
        least = functools.reduce(jnp.minimum, [dot(priors, table) for table in tables])
        return (least if ceiling is None else jnp.minimum(least, ceiling)).sum(1)

    return kernel


def _by_difference(weighted: Array) -> Shortcut:
    """Score one reference rule in full and the other actions against it, which saves a product."""
    n_actions = len(weighted)
    reference = first_minimum(weighted.sum(1), 0)
    order = (reference + indices(n_actions)[:, None]) % n_actions
    rotated = jnp.take_along_axis(weighted, order[:, None], 0)
    gain, reference_risk = _by_action(rotated[1:] - rotated[0], 0.0), rotated[0].sum(1)

    def shortcut(priors: Array) -> tuple[Array, Array]:
        full = dot(priors, reference_risk)
        return full + gain(priors), full

    return shortcut


def from_table(table: Any, axes: Axes) -> Table:
    require_axes(table, "loss", "state", "action")
    valid = require_finite(table, "loss", axes)
    floor = constant(table.min(1))
    return Table(spoil(floor, valid), table - floor[:, None])
