"""Rules that are written as `function(reading) -> action`."""

import contextlib
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from decisionjax._arrays import Numbers, is_traced, namespace, on_host, spoil
from decisionjax._checks import (
    as_indices,
    as_numbers,
    require,
    require_distributions,
    require_finite,
)
from decisionjax._labels import positions
from decisionjax._matching import listing
from decisionjax._problem import Problem
from decisionjax._readings.line import factors, table_of
from decisionjax.experiments._base import Experiment
from decisionjax.experiments._normal import Binned
from decisionjax.experiments._product import Product
from decisionjax.experiments._tables import Repeated


class FunctionRule:
    """A user's function, applied to arrays of readings: vectorised if JAX can trace it.

    A binned factor is read near the bottom of each bin, but the one at `high_in` near the top.
    """

    def __init__(
        self, problem: Problem, function: Callable[[Any], Any], high_in: Any = None
    ) -> None:
        self.problem, self.function = problem, function
        self.outcomes: list[Any] = [
            None if factor.is_continuous else _outcomes(table_of(factor), place == high_in)
            for place, factor in enumerate(factors(problem.parts.experiment))
        ]
        example = [np.zeros(1, float if own is None else int) for own in self.outcomes]
        self.is_traceable = False
        self.parameters: list[Any] = []  # The traced values that the function closes over.
        self.is_mixed = False  # Whether it gives probabilities; known once it has been called.
        self.labels = None if problem.parts.experiment.is_continuous else problem.observations
        if self.labels is None:
            with contextlib.suppress(TypeError, ValueError, LookupError, AttributeError):
                closure = jax.make_jaxpr(lambda *x: self._vectorised(*x))(*example).consts
                self.is_traceable, self.parameters = True, list(filter(is_traced, closure))

    def _reading(self, parts: Sequence[Any]) -> Any:
        return _nested(self.problem.parts.experiment, iter(parts))

    def _shown(self, columns: Sequence[Numbers]) -> list[Numbers]:
        return [
            x if own is None else namespace(own, x).asarray(own)[x]
            for own, x in zip(self.outcomes, columns)
        ]

    def _vectorised(self, *columns: Numbers) -> Any:
        return jax.vmap(lambda *parts: jnp.asarray(self.function(self._reading(parts))))(
            *self._shown(columns)
        )

    def _one_by_one(self, *columns: np.ndarray) -> list[Any]:
        if self.labels is not None:
            flat = np.ravel_multi_index(columns, [len(own) for own in self.outcomes])
            return [self.function(self.labels[i]) for i in flat]
        if is_traced(columns, self.outcomes):
            raise TypeError(
                "the rule must be a function that JAX can trace, as the problem is traced or has "
                "two unbinned readings; replace `if` with jnp.where, and return numbers"
            )
        rows = zip(*(x.tolist() if x.ndim == 1 else x for x in self._shown(columns)))
        return [self.function(self._reading(parts)) for parts in rows]

    def __call__(self, *columns: Numbers) -> Numbers:
        """The checked actions or probabilities, for a real reading or an index of each factor."""
        columns = namespace(columns).broadcast_arrays(*columns)
        flat = [column.ravel() for column in columns]
        results = on_host(self._vectorised(*flat)) if self.is_traceable else self._one_by_one(*flat)
        held = _checked(self.problem, results)
        self.is_mixed = held.ndim > 1 and self.problem.n_actions is not None
        return held.reshape(*columns[0].shape, *held.shape[1:])


def _outcomes(table: Any, high: bool) -> Numbers:
    if not isinstance(table, Binned):
        return table.outcomes
    edges, xp = table.edges, namespace(table.edges)
    span = edges[-1:] - edges[:1] + 1
    edges = xp.concatenate([edges[:1] - span, edges, edges[-1:] + span])
    return edges[:-1] + xp.diff(edges) * (1 - 1e-4 if high else 1e-4)


def _nested(experiment: Experiment, parts: Iterator[Any]) -> Any:
    if isinstance(experiment, Repeated):
        return _nested(experiment.base, parts)
    if isinstance(experiment, Product):
        return tuple(_nested(factor, parts) for factor in experiment.factors)
    return next(parts)


def _checked(problem: Problem, results: Any) -> Numbers:
    name, count = "the rule's action", problem.n_actions
    if isinstance(results, list):
        if count and problem.actions and set(map(type, results)) & {str, tuple}:
            return positions(results, problem.actions, name)
        results = as_numbers(results, name)
    tail, wanted = results.shape[1:], problem.parts.loss.action_shape
    if count and tail == (count,):
        results = as_numbers(results, name)
        return spoil(results, require_distributions(results, "the rule's probabilities"))
    if tail != wanted:
        kind = f"one action or {count} probabilities" if count else f"an action of shape {wanted}"
        raise ValueError(f"the rule must return {kind} for one reading, got shape {tail}")
    if count is None:
        results = as_numbers(results, name)
        return spoil(results, require_finite(results, name))
    if problem.actions and all(isinstance(label, numbers.Real) for label in problem.actions):
        labels = np.array(problem.actions, float)
        # In single precision, a label may come back rounded.
        matches = abs(results[:, None] - labels) <= 2e-7 * abs(labels) * (labels % 1 != 0)
        require(matches.any(1), results, name, f"it must be one of {listing(problem.actions)}")
        return namespace(matches).where(matches.any(1), matches.argmax(1), -1)
    return as_indices(results, count, name)


def readings_of(problem: Problem, function: Callable[[Any], Any]) -> list[FunctionRule]:
    """The function read low in every bin, then high in each binned factor's."""
    tables = map(table_of, factors(problem.parts.experiment))
    binned = [place for place, table in enumerate(tables) if isinstance(table, Binned)]
    return [FunctionRule(problem, function, place) for place in (None, *binned)]
