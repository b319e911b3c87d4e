"""Labels: reading them from pandas objects and dicts, and matching them."""

import sys
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from decisionjax._arrays import Numbers, is_traced, namespace
from decisionjax._checks import as_numbers

Labels = tuple[Hashable, ...] | None


def is_pandas(value: Any, kind: str) -> bool:
    pandas = sys.modules.get("pandas")  # No value can be of its types before it is imported.
    return pandas is not None and isinstance(value, getattr(pandas, kind))


def as_labels(values: Any, name: str, count: int | None = None) -> Labels:
    if values is None:
        return None
    if isinstance(values, str | set) or is_traced(getattr(values, "T", None)):
        raise TypeError(f"{name} must be a concrete sequence of labels, got {values!r}")
    listed = values.tolist() if hasattr(values, "tolist") else values
    labels = tuple(tuple(label) if isinstance(label, list) else label for label in listed)
    if len(set(labels)) < len(labels):
        repeated = [label for label, times in Counter(labels).items() if times > 1]
        raise ValueError(f"{name} repeats the label {listing(repeated)}; make each one distinct")
    if count is not None and len(labels) != count:
        raise ValueError(f"{name} has {len(labels)} labels, but {count} are needed")
    return labels


def listing(labels: Sequence[Hashable], most: int = 8) -> str:
    return ", ".join(map(repr, labels[:most])) + (", …" if len(labels) > most else "")


def matching(given: Sequence[Hashable], wanted: Sequence[Hashable], name: str) -> np.ndarray:
    """The order that puts entries labelled `given` into the order of `wanted`."""
    position = {label: index for index, label in enumerate(given)}
    known = set(wanted)
    missing = [label for label in wanted if label not in position]
    unknown = [label for label in given if label not in known]
    faults = [f"lacks the label {listing(missing)}"] * bool(missing)
    faults += [f"has the unknown label {listing(unknown)}"] * bool(unknown)
    if faults:
        raise ValueError(f"{name} {' and '.join(faults)}; the labels are {listing(wanted)}")
    return np.array([position[label] for label in wanted], np.int32)


def align(
    array: Numbers, given: Labels, wanted: Sequence[Hashable] | None, name: str, axis: int = 0
) -> Numbers:
    """Reorder one axis of `array` by label, if both sides have labels."""
    if given is None or wanted is None or given == wanted:
        return array
    return array[(slice(None),) * (axis % array.ndim) + (matching(given, wanted, name),)]


def positions(values: Any, labels: Sequence[Hashable], name: str) -> np.ndarray:
    """The position of one label, or of each in a nested list or array of them."""
    if is_traced(values):
        raise TypeError(f"a traced {name} cannot be matched to a label; give index= instead")
    position = {label: index for index, label in enumerate(labels)}

    def find(value: Any) -> Any:
        if isinstance(value, list) or (isinstance(value, tuple) and value not in position):
            return [find(item) for item in value]
        if value not in position:
            raise ValueError(
                f"{name} {value!r} is not among the labels {listing(labels)}; give a label"
                + ", or a position with index=" * (name == "observation")
            )
        return position[value]

    return np.array(find(values.tolist() if hasattr(values, "tolist") else values), np.int32)


def read_table(table: Any, name: str) -> tuple[Numbers, Labels, Labels]:
    """An array's numbers, with its row and column labels if it is a DataFrame."""
    if not is_pandas(table, "DataFrame"):
        return as_numbers(table, name), None, None
    rows = as_labels(table.index, f"{name}'s index")
    return as_numbers(table, name), rows, as_labels(table.columns, f"{name}'s header")


def read_by_state(value: Any, name: str) -> tuple[Numbers, Labels]:
    """Numbers whose first axis is the state, with the labels of a Series, DataFrame or dict."""
    if isinstance(value, Mapping):
        return as_numbers(list(value.values()), name), tuple(value)
    labelled = is_pandas(value, "Series") or is_pandas(value, "DataFrame")
    return as_numbers(value, name), as_labels(value.index, name) if labelled else None


def read_priors(value: Any, name: str) -> tuple[Numbers, Labels]:
    """Numbers whose last axis is the state, with the labels of a Series, DataFrame or dict."""
    if isinstance(value, Mapping):
        columns = [as_numbers(column, f"{name}[{key!r}]") for key, column in value.items()]
        xp = namespace(columns)
        return xp.stack(xp.broadcast_arrays(*columns), -1), tuple(value)
    if is_pandas(value, "DataFrame"):
        return as_numbers(value, name), as_labels(value.columns, name)
    return read_by_state(value, name)


def read_together(**parameters: Any) -> tuple[list[Numbers], Labels]:
    """Per-state parameters in one order of states, with scalars repeated for every state."""
    read = {name: read_by_state(value, name) for name, value in parameters.items()}
    states = next((labels for _, labels in read.values() if labels is not None), None)
    lengths = {name: len(array) for name, (array, _) in read.items() if array.ndim}
    arrays = [align(array, labels, states, name) for name, (array, labels) in read.items()]
    if len(set(lengths.values())) != 1:
        raise ValueError(
            f"{', '.join(parameters)}: give one entry per state, or a scalar beside one that has; "
            f"got the lengths {lengths}"
        )
    count = max(lengths.values())
    return [x if x.ndim else namespace(x).full(count, x) for x in arrays], states
