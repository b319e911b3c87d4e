"""Array primitives that stay right where XLA's defaults do not."""

import functools
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer
from jaxtyping import Array, Bool, Float, Int

T = TypeVar("T")

# A NumPy array while its value is known, so that checking it compiles nothing; else a JAX array.
Numbers = Any


def is_traced(*trees: Any) -> bool:
    for leaf in jax.tree_util.tree_leaves(trees):  # noqa: SIM110 (a generator is twice as slow)
        if isinstance(leaf, Tracer):
            return True
    return False


def namespace(*trees: Any) -> Any:
    """NumPy for concrete values, which keeps float64 in any mode; `jax.numpy` for traced ones."""
    return jnp if is_traced(*trees) else np


def on_host(tree: T) -> T:
    """Concrete arrays as NumPy's, on which a few small operations compile nothing."""
    leaves, structure = jax.tree_util.tree_flatten(tree)
    return tree if is_traced(leaves) else jax.tree.unflatten(structure, map(np.asarray, leaves))


def constant(x: Numbers) -> Numbers:
    return lax.stop_gradient(x) if is_traced(x) else x


def default_float() -> np.dtype:
    return jax.dtypes.canonicalize_dtype(np.float64)


def cast_floats(tree: T, dtype: Any) -> T:
    def cast(leaf: Any) -> Array:
        leaf = jnp.asarray(leaf)
        return leaf.astype(dtype) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

    return jax.tree.map(cast, tree)


def opaque(x: Array) -> Array:
    """`x`, in a form that XLA cannot turn into a broadcast.

    Before jaxlib 0.12, a fused CPU matrix product reads garbage from a right operand that is a
    broadcast, and a caller's `jit` can make one of any argument. Barriers do not survive in 0.10.
    """
    if x.ndim < 2:
        return x
    position = sum(lax.broadcasted_iota(np.int32, x.shape, axis) for axis in range(x.ndim))
    return x + jnp.minimum(position, 0).astype(x.dtype)


def dot(left: Array, right: Array) -> Array:
    """A full-precision matrix product, for a right operand that cannot be a broadcast."""
    return jnp.matmul(left, right, precision="highest")


def matmul(left: Numbers, right: Numbers) -> Array:
    """A full-precision matrix product of any operands."""
    return dot(left, opaque(jnp.asarray(right)))


def first_true(mask: Bool[Array, "..."], axis: int = -1) -> Int[Array, "..."]:
    """The lowest index at which `mask` holds, or the last index if there is none."""
    axis %= mask.ndim
    position = lax.broadcasted_iota(np.int32, mask.shape, axis)
    return jnp.where(mask, position, np.int32(mask.shape[axis] - 1)).min(axis)


def tie_width(x: Array) -> float:
    """The relative difference below which two sums of non-negative terms count as equal."""
    return (3 if x.dtype == np.float32 else 8) * float(jnp.finfo(x.dtype).eps)


def first_minimum(costs: Float[Array, "..."], axis: int = -1) -> Int[Array, "..."]:
    """The lowest index whose cost is smallest up to rounding.

    Unlike `argmin`, it keeps ties under a change of unit, and takes float64 in a float32 trace.
    """
    if costs.shape[axis] > 16:
        least = costs.min(axis, keepdims=True)
        return first_true(costs <= least + tie_width(costs) * jnp.abs(least), axis)
    # Unrolled, a short axis fuses into one loop.
    options = [lax.index_in_dim(costs, i, axis, keepdims=False) for i in range(costs.shape[axis])]
    least = functools.reduce(lax.min, options)
    limit, first = least + tie_width(costs) * jnp.abs(least), jnp.zeros(least.shape, np.int32)
    for index, option in reversed(list(enumerate(options))):
        first = jnp.where(option <= limit, np.int32(index), first)
    return lax.optimization_barrier(first)  # Or every consumer would repeat the loop.


def divide(top: Any, bottom: Array, otherwise: Any = 0.0) -> Array:
    """`top / bottom` where `bottom` is positive, with finite derivatives where it is not."""
    positive = bottom > 0
    return jnp.where(positive, top / jnp.where(positive, bottom, 1), otherwise)


def spoil(tree: T, valid: Any) -> T:
    """NaN, or the index -1, wherever `valid` fails; `valid` spans each leaf's leading axes."""
    if valid is True:
        return tree

    def mark(leaf: Any) -> Array:
        leaf = jnp.asarray(leaf)
        keep = jnp.reshape(valid, jnp.shape(valid) + (1,) * (leaf.ndim - jnp.ndim(valid)))
        if jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf * jnp.where(keep, 1, jnp.nan).astype(leaf.dtype)  # Spoils gradients too.
        return jnp.where(keep, leaf, -1)

    return jax.tree.map(mark, tree)
