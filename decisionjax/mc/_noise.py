"""Random numbers addressed by a stream and a draw's index.

Draw i depends on nothing but the key and i, so block sizes and devices do not change it. Streams
are split before the index comes in, which leaves one hash for each number drawn.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array


def check_key(key: Any) -> None:
    """Refuse anything but one typed or legacy JAX key."""
    if isinstance(key, (jax.Array, np.ndarray)):
        typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
        if (typed and key.ndim == 0) or (key.dtype == np.uint32 and key.ndim == 1):
            return
    raise TypeError(
        f"key must be one JAX key, such as jax.random.key(0), but is {key!r}. "
        "For several keys, use jax.vmap."
    )


def root_stream(key: Array) -> Array:
    """A Threefry key from a key of any kind, since some samplers take no other."""
    return jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl="threefry2x32")


def _folded(stream: Array, index: Array) -> tuple[Array, Array]:
    """The bits of `fold_in(stream, index)`. On a CPU, JAX's own loops over memory five times."""
    first, second = jax.random.key_data(stream)
    schedule = first, second, first ^ second ^ np.uint32(0x1BD11BDA)
    high, low = first, index.astype(np.uint32) + second
    for turn in range(1, 6):
        for bits in (13, 15, 26, 6) if turn % 2 else (17, 29, 16, 24):
            high += low
            low = high ^ ((low << bits) | (low >> (32 - bits)))
        high, low = high + schedule[turn % 3], low + schedule[(turn + 1) % 3] + turn
    return high, low


def uniform(stream: Array, index: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    """Uniform numbers strictly between 0 and 1."""
    if shape:
        streams = jax.random.split(stream, math.prod(shape))
        return jax.vmap(lambda one: uniform(one, index, (), dtype))(streams).reshape(shape)
    high, low = _folded(stream, index)
    fraction = (low.astype(dtype) + 0.5) * 2.0**-32 if dtype == np.float64 else 0.5
    level = jnp.minimum((high.astype(dtype) + fraction) * 2.0**-32, 1 - jnp.finfo(dtype).epsneg)
    return jax.lax.optimization_barrier(level)  # Or each value of a sweep would hash again.


def normal(stream: Array, index: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    """Standard normal numbers."""
    centred = 2 * uniform(stream, index, shape, dtype) - 1
    noise = math.sqrt(2) * jax.lax.erf_inv(jnp.maximum(centred, jnp.finfo(dtype).epsneg - 1))
    return jax.lax.optimization_barrier(noise)
