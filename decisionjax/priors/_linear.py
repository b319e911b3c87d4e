"""Sets of priors given by linear constraints."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from decisionjax._arrays import Numbers, dot, is_traced, matmul, namespace
from decisionjax._checks import require_axes, require_finite
from decisionjax._float64 import in_float64
from decisionjax._interior import Menu, Polytope, interior_point
from decisionjax._labels import align, as_labels, is_pandas, read_by_state, read_priors
from decisionjax._pytree import pytree, replace, static
from decisionjax.priors._sets import FEASIBLE_WITHIN, PriorSet, Worst

# A constraint missed by less than this share of its range was only rounded.
_EMPTY_BEYOND = 1e-7


@pytree
class Linear(PriorSet):
    """`rows @ prior` at most 0, or equal to it. Each row's largest magnitude is at most 1."""

    rows: Float[Numbers, "constraint state"]
    equalities: bool = static()

    @property
    def n_states(self) -> int:
        return self.rows.shape[-1]

    def fitted(self, order: np.ndarray) -> PriorSet:
        return replace(self, rows=self.rows[:, order])

    def polytope(self, n_states: int) -> Polytope:
        rows = jnp.concatenate([jnp.ones((1, n_states)), self.rows])
        # An interior-point method needs an interior, however thin.
        limits = jnp.full(len(rows), 0.0 if self.equalities else 1e-12).at[0].set(1)
        return Polytope(
            jnp.zeros(n_states), None, rows, limits, 0 if self.equalities else len(rows) - 1
        )

    def worst(self, risk: Array) -> Worst:
        least, spread = risk.min(), risk.max() - risk.min()
        gains = (risk - least) / jnp.where(spread > 0, spread, 1)
        found = interior_point(None, gains + 1, self.polytope(len(risk)), 1e-14)
        # Weak duality makes any multipliers a bound, however well the programme was solved.
        multipliers = found.multipliers[1:] if self.equalities else found.multipliers[1:].clip(0)
        adjusted = risk - spread * dot(multipliers, self.rows)
        prior = self.project(jnp.where(found.prior > 1e-12, found.prior, 0))
        return Worst(adjusted.max(), prior, adjusted.max() - adjusted)

    def _misses(self, prior: Array) -> Array:
        levels = dot(self.rows, prior)
        return jnp.abs(levels) if self.equalities else levels

    def contains(self, prior: Array) -> Array:
        return super().contains(prior) & (self._misses(prior) <= FEASIBLE_WITHIN).all()

    def project(self, weights: Array) -> Array:
        def tilted(multipliers: Array) -> Array:
            return jax.nn.softmax(jnp.log(weights) - dot(multipliers, self.rows))

        def newton_step(state: tuple[Array, Array]) -> tuple[Array, Array]:
            count, multipliers = state
            prior = tilted(multipliers)
            levels = dot(self.rows, prior)
            free = self.equalities | (multipliers > 0) | (levels > 0)
            centred = jnp.where(free[:, None], self.rows - levels[:, None], 0)
            hessian = matmul(centred * prior, centred.T) + 1e-13 * jnp.eye(len(levels))
            step = jnp.linalg.solve(hessian, jnp.where(free, levels, 0))
            moved = multipliers + step / jnp.maximum(jnp.abs(dot(step, centred)).max() / 4, 1)
            return count + 1, moved if self.equalities else moved.clip(0)

        def unfinished(state: tuple[Array, Array]) -> Array:
            return (state[0] < 100) & (self._misses(tilted(state[1])) > FEASIBLE_WITHIN / 2).any()

        start = jnp.int32(0), jnp.zeros(len(self.rows), weights.dtype)
        return tilted(lax.while_loop(unfinished, newton_step, start)[1])


@functools.partial(jax.jit, static_argnums=1)
def _nearest(rows: Array, both_ways: bool) -> tuple[Array, Array]:
    """`rows @ prior` at a prior that misses least, and a bound on how little any can miss."""
    dtype, rows = rows.dtype, rows.astype(jnp.float64)
    sides = jnp.concatenate([rows, -rows if both_ways else rows])
    n_states = rows.shape[1]
    game = Menu((1 - sides)[:, None], jnp.zeros((len(sides), 1)))
    found = interior_point(game, jnp.zeros(n_states), Polytope.simplex(n_states), 1e-14)
    levels, miss = dot(rows, found.prior / found.prior.sum()), dot(found.plan[:, 0], sides).min()
    return levels.astype(dtype), miss.astype(dtype)


def linear(matrix: Any, upper: Any = None, *, equal: Any = None) -> PriorSet:
    """The priors with `matrix @ prior <= upper`, or with `matrix @ prior == equal`.

    `matrix` is `[constraint, state]`, or `[state]` for one constraint. A moment is the row
    `values ** k`. For a mix of both kinds, write each equality as two opposite inequalities.
    """
    if (upper is None) == (equal is None):
        raise TypeError("give linear either upper or equal=")
    name = "upper" if equal is None else "equal"
    names = as_labels(matrix.index, "matrix") if is_pandas(matrix, "DataFrame") else None
    matrix, states = read_priors(matrix, "matrix")
    matrix = matrix[None] if matrix.ndim == 1 else matrix
    require_axes(matrix, "matrix", "constraint", "state")
    limits, limit_names = read_by_state(upper if equal is None else equal, name)
    limits = align(limits, limit_names, names, name)
    if limits.shape not in ((), (len(matrix),)):
        raise ValueError(f"{name} needs one entry for each of the {len(matrix)} rows of matrix")
    valid = require_finite(matrix, "matrix", (names, states)) & require_finite(limits, name)
    xp = namespace(matrix, limits)
    # Priors sum to 1, so the limit can move into the row.
    rows = matrix - limits[..., None]
    size = abs(rows).max(1, keepdims=True)
    only_rounding = size <= 4 * xp.finfo(rows.dtype).eps * abs(matrix).max(1, keepdims=True)
    rows = rows / xp.where(only_rounding, np.inf, size)
    levels, miss = in_float64(functools.partial(_nearest, both_ways=equal is not None), rows)
    if is_traced(miss):
        valid &= miss <= _EMPTY_BEYOND
    elif np.asarray(miss) > _EMPTY_BEYOND:
        raise ValueError(f"no prior meets these constraints, so the set is empty; loosen {name}")
    else:
        miss, levels = np.asarray(miss), np.asarray(levels)
    # Constraints that only rounding keeps apart are moved to meet.
    rows = rows - xp.where(miss > 0, levels.clip(0) if equal is None else levels, 0)[:, None]
    return Linear(xp.where(valid, rows, np.nan), equal is not None, states=states)
