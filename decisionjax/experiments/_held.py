"""Holding a discretisation fixed while an experiment is rebuilt at other states."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

_replay: ContextVar[tuple[list[Any], Iterator[Any] | None] | None] = ContextVar(
    "replay", default=None
)


@contextlib.contextmanager
def holding(record: list[Any], *, replay: bool) -> Iterator[None]:
    """Write each automatic choice to `record`, or repeat the choices that it holds."""
    token = _replay.set((record, iter(record) if replay else None))
    try:
        yield
    finally:
        _replay.reset(token)


def is_replaying() -> bool:
    context = _replay.get()
    return context is not None and context[1] is not None


def held(choose: Callable[[], T]) -> T:
    """What `choose` returns, or what it returned when the record was made."""
    record, recorded = _replay.get() or ([], None)
    if recorded is None:
        record.append(choose())
        return record[-1]
    try:
        return next(recorded)
    except StopIteration:
        raise ValueError("build must make the same experiments on every call") from None
