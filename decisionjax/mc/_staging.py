"""Tracing a user's function once, into a program that compiled code takes as an argument."""

import math
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, jaxprs_in_params

from decisionjax._arrays import is_traced
from decisionjax._pytree import pytree, static
from decisionjax.mc._fingerprint import fingerprint

_CACHE_SIZE = 256
_cache: dict[Hashable, "Program"] = {}
_cache_lock = threading.Lock()


class _Code:
    """A traced function. It compares by identity, so `jit` looks it up at no cost."""

    def __init__(self, jaxpr: Jaxpr, output: Any) -> None:
        self.jaxpr = jaxpr
        self.output = output
        self.structure = jax.tree.structure(output)
        self.width = 1
        for equation in _equations(jaxpr):
            if "pjax." in equation.primitive.name and "sample" in equation.primitive.name:
                raise ValueError(
                    "model makes a GenJAX draw that has no address, such as `normal.sample(...)` "
                    'or `other.simulate(...)`. In a @gen function write `normal(...) @ "name"`; '
                    "in a plain sampler write `genjax.seed(f)(key, ...)`."
                )
            sizes = (math.prod(getattr(var.aval, "shape", ())) for var in equation.outvars)
            self.width = max(self.width, max(sizes, default=1))


def _equations(jaxpr: Jaxpr) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from _equations(inner)


@pytree
class Program:
    """A traced function whose leaves are the arrays it closed over, traced ones included."""

    constants: list[Any]
    code: _Code = static()

    def __call__(self, *inputs: Any) -> Any:
        flat = jax.core.eval_jaxpr(self.code.jaxpr, self.constants, *jax.tree.leaves(inputs))
        return jax.tree.unflatten(self.code.structure, flat)


def abstract(value: Any, *, drop_axes: int = 0) -> jax.ShapeDtypeStruct:
    """The shape and dtype that `jit` would see, less some leading axes."""
    kind = value if isinstance(value, jax.ShapeDtypeStruct) else jax.typeof(value)
    return jax.ShapeDtypeStruct(kind.shape[drop_axes:], kind.dtype, weak_type=kind.weak_type)


def _signature(value: Any) -> Hashable:
    kind = value if isinstance(value, jax.ShapeDtypeStruct) else jax.typeof(value)
    return kind.shape, kind.dtype, kind.weak_type


def stage(function: Callable[..., Any], settings: tuple, *inputs: Any) -> Program:
    """`function(*settings, *inputs)` as a program of the inputs alone."""
    leaves, structure = jax.tree.flatten(inputs)
    signature = function, structure, tuple(map(_signature, leaves)), jax.config.jax_enable_x64
    program = _cache.get((fingerprint(settings), signature))
    if program is not None:
        return program
    trace = jax.make_jaxpr(lambda *inputs: function(*settings, *inputs), return_shape=True)
    with jax.default_matmul_precision("highest"):
        closed, output = trace(*jax.tree.map(abstract, inputs))
    code = _Code(closed.jaxpr, output)
    if is_traced(closed.consts):
        return Program(list(closed.consts), code)
    with jax.ensure_compile_time_eval():  # Copies NumPy arrays, which may be changed in place.
        program = Program([jnp.array(constant) for constant in closed.consts], code)
    with _cache_lock:
        _cache[fingerprint(settings), signature] = program
        if len(_cache) > _CACHE_SIZE:
            del _cache[next(iter(_cache))]
    return program
