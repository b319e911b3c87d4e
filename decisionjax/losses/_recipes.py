"""Losses made from functions, utilities and other losses."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from decisionjax._arrays import Numbers, constant, is_traced
from decisionjax._checks import as_numbers, require_axes, require_finite, require_fits
from decisionjax._labels import is_pandas, read_table
from decisionjax._pytree import replace
from decisionjax.losses._base import Loss


def tabulate(fn: Callable[[Any, Any], Any], states: Any, actions: Any) -> Numbers:
    """The table of `fn(state, action)`, in float64 unless something in it is traced.

    `fn` is vectorised if JAX can trace it, and is otherwise called once for each entry, so it may
    branch in Python, and states and actions may be any objects.
    """
    require_fits("the loss table", len(states), len(actions))
    try:
        table = _vectorised(fn, states, actions)
    except (TypeError, ValueError, IndexError, AttributeError):
        if is_traced(states, actions):
            raise
        plain = [np.asarray(x) if isinstance(x, jax.Array) else x for x in (states, actions)]
        table = as_numbers([[fn(s, a) for a in plain[1]] for s in plain[0]], "fn's results")
    if table.ndim != 2:
        raise ValueError(f"fn must return one number, got shape {table.shape[2:]}")
    return table


def _vectorised(fn: Callable[[Any, Any], Any], states: Any, actions: Any) -> Numbers:
    def evaluate() -> jax.Array:
        crossed = jax.vmap(jax.vmap(fn, (None, 0)), (0, None))
        return crossed(jnp.asarray(states), jnp.asarray(actions))

    if not is_traced(states, actions):
        with jax.enable_x64(True), jax.ensure_compile_time_eval():
            table = evaluate()
        if not is_traced(table):
            return as_numbers(table, "fn's results")
    return as_numbers(evaluate(), "fn's results")


def from_utility(table: Any) -> Any:
    """`-table`, with the labels of a DataFrame."""
    return -table.astype(float) if is_pandas(table, "DataFrame") else -as_numbers(table, "table")


def regret(loss: Any) -> Any:
    """A loss less each state's smallest loss, in the form in which it was given."""
    if isinstance(loss, Loss):
        return replace(loss, floor=0 * constant(loss.floor))  # A product keeps the mark of NaN.
    table, states, actions = read_table(loss, "loss")
    require_axes(table, "loss", "state", "action")
    require_finite(table, "loss", (states, actions))
    excess = table - table.min(1, keepdims=True)
    return excess if states is None else type(loss)(excess, loss.index, loss.columns)
