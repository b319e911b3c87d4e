"""A hashable summary of everything that a Python function can read.

JAX and GenJAX key their caches on a function's identity, so they miss a changed global or closure
value, and they recompile for a lambda that is written out again. Keying on content does neither.
"""

import dataclasses
import functools
import hashlib
import sys
import types
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np

_ATOMS = frozenset({bool, int, float, complex, str, bytes, type(None), range})
# Their globals are taken to be fixed, and following them would visit thousands of objects.
_LIBRARIES = sys.stdlib_module_names | {
    *("jax", "jaxlib", "numpy", "scipy", "pandas", "optax", "equinox", "flax", "numpyro"),
    *("genjax", "penzai", "tensorflow_probability", "beartype", "jaxtyping", "decisionjax"),
}


class _Identity:
    """Equal only for the same object, which it keeps alive so that its id is not reused."""

    __slots__ = ("target",)

    def __init__(self, target: Any) -> None:
        self.target = target

    def __hash__(self) -> int:
        return id(self.target)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.target is self.target


def fingerprint(value: Any) -> Hashable:
    """A key that changes when `value`, or anything its code refers to, does."""
    return _visit(value, (), {})


def _in_library(module: Any) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


@functools.lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> tuple[str, ...]:
    """The globals and attributes named by `code` and the functions nested in it."""
    nested = (_names(inner) for inner in code.co_consts if isinstance(inner, types.CodeType))
    return tuple(sorted(set(code.co_names).union(*nested)))


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The enclosing scope has not assigned it yet.
        return None


def _visit(value: Any, names: tuple[str, ...], seen: dict[Hashable, Any]) -> Any:
    kind = type(value)
    if kind in _ATOMS or isinstance(value, np.generic):
        return kind, value
    is_module = isinstance(value, types.ModuleType)
    if isinstance(value, jax.Array) or (is_module and _in_library(value.__name__)):
        return _Identity(value)
    mark = (id(value), names) if is_module else id(value)
    if mark in seen:
        return seen[mark][0]
    seen[mark] = len(seen), value

    if isinstance(value, types.FunctionType):
        names = _names(value.__code__)
        parts = [value.__defaults__, value.__kwdefaults__]
        parts += map(_contents, value.__closure__ or ())
        if not _in_library(value.__globals__.get("__name__")):
            parts += map(value.__globals__.get, names)
        return value.__code__, *[_visit(part, names, seen) for part in parts]
    if hasattr(kind, "__array__") and not isinstance(value, type):
        array = np.asarray(value)
        if array.dtype != object:
            return kind, array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest()
    label, parts = _parts(value, names)
    return label, *[_visit(part, names, seen) for part in parts]


def _parts(value: Any, names: tuple[str, ...]) -> tuple[Any, list[Any]]:
    """What identifies `value` itself, and the objects that it holds."""
    kind = type(value)
    if isinstance(value, (tuple, list, set, frozenset)):
        return kind, list(value)
    if isinstance(value, Mapping):
        return kind, [*value.keys(), *value.values()]
    if isinstance(value, types.ModuleType):
        return _Identity(value), [vars(value).get(name) for name in names]
    if isinstance(value, functools.partial):
        return kind, [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return kind, [value.__func__, value.__self__]
    if isinstance(value, property):
        return kind, [value.fget]
    if isinstance(value, jax.tree_util.PyTreeDef):
        return value, []
    if isinstance(value, type):
        if _in_library(value.__module__):
            return _Identity(value), []
        own = [v for name, v in vars(value).items() if name[:2] != "__" or name == "__call__"]
        return _Identity(value), [*own, *value.__bases__]
    is_record = dataclasses.is_dataclass(value) or not _in_library(kind.__module__)
    if is_record or kind.__name__.endswith("Namespace"):
        slots = [getattr(value, name, None) for name in getattr(kind, "__slots__", ())]
        state = [kind, getattr(value, "__dict__", None), *slots]
        # An extension type shows no state, so only its identity tells two apart.
        return (kind if state[1] or slots else _Identity(value)), state
    return _Identity(value), [getattr(value, "__wrapped__", None)]
