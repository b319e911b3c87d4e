"""Reading a user's `loss`, `states` and `actions` into the form that the engine takes."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from decisionjax import losses
from decisionjax._arrays import is_traced
from decisionjax._checks import require_axes, require_finite
from decisionjax._labels import Labels, align, is_pandas, read_table
from decisionjax.mc._engine import Loss
from decisionjax.mc._function import Candidates
from decisionjax.mc._interval import Interval, RealLoss
from decisionjax.mc._staging import abstract, stage
from decisionjax.mc._table import Table


def read_loss(loss: Any, outcome: Any, states: Any, actions: Any) -> tuple[Loss, Labels]:
    """The loss for outcomes shaped like `outcome`, and the actions' labels."""
    if not callable(loss):
        return _read_table(loss, outcome, states, actions)
    if states is not None:
        raise TypeError("states names the rows of a loss table. With a loss function, omit it.")
    if actions is None:
        raise TypeError(
            "A loss function needs actions=: a list of candidates, or mc.Interval(low, high)."
        )
    if isinstance(actions, Interval):
        action = jax.ShapeDtypeStruct((), jnp.result_type(float))
        return RealLoss(stage(_one_loss, (loss,), outcome, action), actions), None
    labels = python_values("actions", actions)
    candidates = _numbers(actions)
    if candidates is not None:
        try:
            program = stage(_one_loss, (loss,), outcome, abstract(candidates, drop_axes=1))
            return Candidates(program, candidates), labels
        except (jax.errors.ConcretizationTypeError, jax.errors.TracerIntegerConversionError):
            if labels is None:
                raise
    # The loss treats its action as a Python value, so it is called once for each.
    indices = np.arange(len(actions))
    program = stage(_each_loss, (loss, list(actions)), outcome, abstract(indices, drop_axes=1))
    return Candidates(program, indices), labels  # type: ignore[arg-type]


def _one_loss(loss: Callable[..., Any], outcome: Any, action: Any) -> Array:
    value = jnp.asarray(loss(outcome, action), float)
    if value.ndim:
        raise ValueError(
            f"loss must return one number for one outcome and one action, but returned shape "
            f"{value.shape}. Sum it; or, for draws that have a chain axis, pass chain_axis=."
        )
    return value


def _each_loss(loss: Callable[..., Any], actions: list[Any], outcome: Any, index: Array) -> Array:
    return jnp.stack([_one_loss(loss, outcome, action) for action in actions])[index]


def _numbers(values: Any) -> Any:
    """`values` as one numeric array, or None if they are not."""
    if isinstance(values, jax.Array) or is_traced(values):
        return jnp.asarray(values)
    try:
        array = np.asarray(values)
    except ValueError:  # Ragged.
        return None
    return array if array.dtype.kind in "biuf" else None


def _hashable(value: Any) -> Hashable:
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(map(_hashable, value)) if isinstance(value, list) else value


def python_values(name: str, values: Any) -> Labels:
    """`values` as a tuple of Python objects; None if they are traced."""
    is_sequence = hasattr(values, "__len__") and not isinstance(values, (str, set, dict))
    if not is_sequence or getattr(values, "ndim", 1) == 0 or len(values) == 0:
        raise ValueError(f"{name} is {values!r}. Give a list with at least one entry.")
    if is_traced(values):
        return None
    return tuple(map(_hashable, values.tolist() if hasattr(values, "tolist") else values))


def _read_table(loss: Any, outcome: Any, states: Any, actions: Any) -> tuple[Table, Labels]:
    if isinstance(actions, Interval) or (isinstance(loss, losses.Loss) and loss.n_actions is None):
        raise TypeError(
            "Real actions need a loss function and a range, such as "
            "loss=lambda outcome, action: abs(outcome - action), actions=mc.Interval(0, 10)."
        )
    labels = None if actions is None else python_values("actions", actions)
    table, rows, columns = read_table(loss, "loss")
    require_axes(table, "loss", "state", "action")
    require_finite(table, "loss", (rows, columns))
    if actions is not None and len(actions) != table.shape[1]:
        raise ValueError(
            f"actions has {len(actions)} entries, but loss has {table.shape[1]} columns. "
            "The table is loss[state, action]."
        )
    # Default labels only count rows and columns, and row names in words are not outcomes.
    if columns is not None and columns != tuple(range(len(columns))):
        table, labels = align(table, columns, labels, "loss", 1), labels or columns
    if rows is not None and _numbers(rows) is not None and not _counts_rows(loss):
        states = rows if states is None else states
        table = align(table, rows, python_values("states", states), "loss")
    floor = table.min(1)  # Split off in float64, so that an offset costs no digits.
    return Table(floor, table - floor[:, None], _read_states(states, outcome, len(floor))), labels


def _counts_rows(frame: Any) -> bool:
    return is_pandas(frame.index, "RangeIndex") and (frame.index.start, frame.index.step) == (0, 1)


def _read_states(states: Any, outcome: Any, rows: int) -> Any:
    leaves = jax.tree.leaves(outcome)
    entries = sum(leaf.size for leaf in leaves)
    if states is None:
        if entries != 1:
            raise ValueError(
                f"The outcome has {entries} entries, so it cannot number a row of loss. Pass "
                "states= with each row's outcome; or, for draws in chains, pass chain_axis=."
            )
        if leaves[0].dtype == bool:
            raise ValueError(
                "The outcome is boolean, so states= must say which row of loss is which, "
                "such as states=[True, False]."
            )
        return None
    labels = python_values("states", states)
    if labels and all(isinstance(state, dict) for state in labels):
        states = [np.concatenate([np.ravel(x) for x in jax.tree.leaves(s)]) for s in states]
    values = _numbers(states)
    if values is None:
        raise TypeError(
            f"states is {states!r}. Give the outcome of each row of loss as the model returns "
            "it, in numbers or booleans."
        )
    if len(values) != rows or values.size != rows * entries:
        raise ValueError(
            f"states has shape {values.shape}, but loss has {rows} rows and the outcome has "
            f"{entries} entries. Give one outcome for each row."
        )
    values = values.reshape(rows, entries)
    if labels and len(set(map(tuple, np.asarray(values).tolist()))) < rows:
        raise ValueError(f"states is {states!r}, which repeats an outcome. Give each one row.")
    return values
