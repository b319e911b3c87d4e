"""Gradients through draws, and the refusal of those that would be wrong.

Plain differentiation misses a jump whose place depends on both the parameter and the draw. To find
one, each value in a draw's program is tagged with what it depends on: `_SMOOTH` for a parameter
being differentiated, one tag for each source of noise, and `_JUMP` once a comparison or a rounding
has mixed the two.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Jaxpr, Literal, jaxprs_in_params
from jaxtyping import Array

from decisionjax._arrays import is_traced
from decisionjax.mc._staging import abstract

T = TypeVar("T")
Tags = frozenset[object]

_SMOOTH, _JUMP, _NOISE = "smooth", "jump", "noise"
# Steps with real results. Any operation whose results are all discrete is one too.
_STEPS = {"floor", "ceil", "round", "sign", "while", "random_poisson", "random_binomial"}
_ALMOST_CONSTANT = {"eq", "ne", "is_finite"}
_CALLS = {"jit", "pjit", "closed_call", "core_call", "checkpoint", "remat", "remat2"}


@jax.custom_jvp
def score_weight(score: Array) -> Array:
    """One, with the derivative of `exp(score)` relative to its value: the score-function rule.

    The value does not depend on `score`, so without `grad` the densities are never computed.
    """
    # JAX mis-batches a custom rule whose value is a plain constant. XLA folds this form to one.
    return jnp.where(False, score, 1)


@score_weight.defjvp
def _score_weight_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    weight = score_weight(*primals)
    return weight, weight * tangents[0]


def _when_differentiated(values: list[Any], check: Callable[[list[bool]], None]) -> list[Any]:
    """`values` unchanged. Under `grad`, `check` is told which of them are being varied."""

    @jax.custom_jvp
    def identity(values: list[Any]) -> list[Any]:
        return values

    @functools.partial(identity.defjvp, symbolic_zeros=True)
    def _(primals: tuple[list[Any]], tangents: tuple[list[Any]]) -> tuple[list[Any], list[Any]]:
        varied = [not isinstance(tangent, SymbolicZero) for tangent in tangents[0]]
        if any(varied):
            check(varied)
        return primals[0], tangents[0]

    return identity(values)


def _watch(tree: T, check: Callable[[set[int]], None]) -> T:
    """`tree` unchanged. Under `grad`, `check` gets the positions of the leaves being varied."""
    leaves, structure = jax.tree.flatten(tree)
    watched = [
        place
        for place, leaf in enumerate(leaves)
        if is_traced(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating)
    ]
    passed = _when_differentiated(
        [leaves[place] for place in watched],
        lambda varied: check({place for place, flag in zip(watched, varied) if flag}),
    )
    for place, leaf in zip(watched, passed):
        leaves[place] = leaf
    return jax.tree.unflatten(structure, leaves)


def undifferentiable(tree: T, message: str) -> T:
    """`tree` unchanged, but differentiating it raises `ValueError(message)`."""

    def refuse(_: set[int]) -> None:
        raise ValueError(message)

    return _watch(tree, refuse)


def refusing_jumps(tree: T, one_draw: Callable[[T, Array], Any]) -> T:
    """`tree` unchanged, but differentiating it raises if `one_draw(tree, index)` would jump."""
    example = jax.tree.map(abstract, tree)

    def check(varied: set[int]) -> None:
        jaxpr = jax.make_jaxpr(one_draw)(example, jnp.uint32(0)).jaxpr
        inputs = [frozenset([_SMOOTH] * (i in varied)) for i in range(len(jaxpr.invars) - 1)]
        if any(_JUMP in tags for tags in _propagate(jaxpr, [*inputs, frozenset([_NOISE])])):
            raise ValueError(
                "grad would be wrong: the parameter moves a jump in the model or the loss (a "
                "comparison, a rounding, or a discrete draw in a plain sampler). Let it enter "
                "through a GenJAX site whose support is fixed, or write a loss that is "
                "continuous in it, with jnp.maximum or abs."
            )

    return _watch(tree, check)


def _propagate(jaxpr: Jaxpr, inputs: Sequence[Tags]) -> list[Tags]:
    tags: dict[Any, Tags] = dict(zip(jaxpr.invars, inputs))

    def read(var: Any) -> Tags:
        return frozenset() if isinstance(var, Literal) else tags.get(var, frozenset())

    for equation in jaxpr.eqns:
        tags.update(zip(equation.outvars, _apply(equation, [read(v) for v in equation.invars])))
    return [read(var) for var in jaxpr.outvars]


def _apply(equation: Any, inputs: list[Tags]) -> list[Tags]:
    name = equation.primitive.name
    inner = list(jaxprs_in_params(equation.params))
    if name in _CALLS:
        return _propagate(inner[0], inputs)
    if name == "scan":
        return _scan(equation, inner[0], inputs)
    if name == "cond":
        branches = zip(*(_propagate(branch, inputs[1:]) for branch in inner))
        return [_select(inputs[0], options) for options in branches]

    tags = frozenset().union(*inputs)
    if name == "select_n":
        tags = _select(inputs[0], inputs[1:])
    elif name == "mul" and (_JUMP in inputs[0]) != (_JUMP in inputs[1]):
        step, factor = inputs if _JUMP in inputs[0] else inputs[::-1]
        tags = tags if _SMOOTH in step else _select(step, [factor])
    elif name == "stop_gradient":
        tags -= {_SMOOTH, _JUMP}
    elif name in _ALMOST_CONSTANT:
        tags -= {_SMOOTH}
    elif name in _STEPS or (_SMOOTH in tags and not any(map(_is_real, equation.outvars))):
        tags = (tags | {_JUMP} if {_SMOOTH, _NOISE} <= tags else tags) - {_SMOOTH}
    elif name in ("random_bits", "random_unwrap", "random_gamma") and _NOISE in tags:
        tags |= {object()}
    return [tags] * len(equation.outvars)


def _is_real(var: Any) -> bool:
    return bool(jnp.issubdtype(var.aval.dtype, jnp.floating))


def _select(condition: Tags, options: Sequence[Tags]) -> Tags:
    """A choice between options, which is taken for a kink if they could meet at the boundary.

    They can only meet if they depend on the parameter and on all the noise that the condition does.
    """
    tags = frozenset().union(*options)
    could_meet = _SMOOTH in tags and condition - {_JUMP} <= tags
    return tags if could_meet else tags | condition


def _scan(equation: Any, body: Jaxpr, inputs: list[Tags]) -> list[Tags]:
    def count_unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner))

    carries = count_unstacked(equation.outvars, body.outvars)
    first = count_unstacked(equation.invars, body.invars) - carries
    for _ in range(carries + 1):
        outputs = _propagate(body, inputs)
        for place in range(carries):
            inputs[first + place] |= outputs[place]
    return outputs
