"""The sentences and the table that stand for each kind of result."""

import math
from collections.abc import Hashable, Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from typing import Any

import numpy as np

from decisionjax._display import Table, View, spell
from decisionjax._labels import Labels

# A smaller probability is taken for a solver's leftover, and is not put into words.
NEGLIGIBLE = 1e-5
_PURE = "The rule does not randomise."

Axis = tuple[str, Sequence[Hashable]]


def view(result: Any) -> View:
    """The view of a result whose arrays are on hand."""
    # By name, so that this module imports none of those that define the results.
    names = [kind.__name__ for kind in type(result).__mro__]
    return next(_VIEWS[name] for name in names if name in _VIEWS)(result)


def _table(shape: Sequence[int], axes: Sequence[Axis], columns: Sequence[tuple[Any, Any]]) -> Table:
    """A table of arrays of one shape, whose leading axes are a batch and whose last are `axes`."""
    batch = shape[: len(shape) - len(axes)]
    names = ["batch"] if len(batch) == 1 else [f"batch {i}" for i in range(len(batch))]
    table = Table([*zip(names, map(range, batch)), *axes], [(k, np.asarray(x)) for k, x in columns])
    if any(column.shape != table.shape for _, column in table.columns):
        raise ValueError("the result's arrays do not fit its labels")
    return table


def _components(name: str, array: Any, ndim: int) -> list[tuple[str, np.ndarray]]:
    """One column, or one for each coordinate if the array has an axis beyond `ndim`."""
    array = np.asarray(array)
    if array.ndim == ndim:
        return [(name, array)]
    return [(f"{name} {i}", array[..., i]) for i in range(array.shape[-1])]


def _actions(actions: Any, labels: Labels, ndim: int) -> list[tuple[str, np.ndarray]]:
    if labels is not None:
        index = np.asarray(actions)  # The extra label answers the index -1.
        actions = np.fromiter((*labels, None), object)[index.ravel()].reshape(index.shape)
    return _components("action", actions, ndim)


def _some(words: Sequence[str], most: int) -> str:
    shown = [*words[:most], f"{len(words) - most:,} more"] if len(words) > most else list(words)
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))


def observation_axis(rule: Any, count: int) -> Axis:
    """What a rule's entries are for: labels, the readings at its nodes, or positions."""
    if rule.observation_labels is not None:
        return "observation", rule.observation_labels
    if rule.reader is None:
        return "observation", range(count)
    nodes = rule.reader.outcomes if hasattr(rule.reader, "nodes") else ()
    return (
        ("reading", np.asarray(nodes).tolist())
        if np.shape(nodes) == (count,)
        else ("index", range(count))
    )


def _rule(rule: Any) -> View:
    columns: Sequence[tuple[Any, Any]]
    if rule.actions is None:
        mixture = np.asarray(rule.mixture)
        shape, summary = mixture.shape[:-1], "Rule: the probability of each action."
        labels = rule.action_labels or range(mixture.shape[-1])
        columns = [(label, mixture[..., a]) for a, label in enumerate(labels)]
    else:
        shape = rule.actions.shape[: rule.actions.ndim - len(rule.action_shape)]
        summary = "Rule: the action at each observation."
        columns = _actions(rule.actions, rule.action_labels, len(shape))
    return View(summary, _table(shape, [observation_axis(rule, shape[-1])], columns))


def _bounds(solution: Any) -> str:
    lower, upper = float(solution.lower), float(solution.upper)
    if not math.isfinite(upper - lower):
        return f"No minimax value: its bounds are {lower} and {upper}."
    size, gap = max(abs(lower), abs(upper)), upper - lower
    needed = math.ceil(math.log10(size / gap)) + 1 if gap > 0 else 1
    # Beyond ten digits, only those are shown that a large constant in the loss has used up.
    digits = min(max(needed, 4), 10 + max(0, int(math.log10(size or 1))), 17)
    low, high = (
        f"{Context(digits, rounding).create_decimal(Decimal(end)):g}"
        for end, rounding in ((lower, ROUND_FLOOR), (upper, ROUND_CEILING))
    )
    if not solution.converged:
        steps = f"{int(solution.steps):,} steps"
        return f"Not converged after {steps}: the minimax value is between {low} and {high}."
    return f"Minimax value {float(solution.value):.{digits}g}, between {low} and {high}."


def _support(solution: Any) -> str:
    prior = np.asarray(solution.prior)
    held = np.flatnonzero(prior > NEGLIGIBLE)
    if len(held) > 10:
        held = held[np.argsort(-prior[held], kind="stable")]

    def name(i: int) -> str:
        if solution.atoms is None:
            return spell(solution.states[i]) if solution.states else f"state {i}"
        point = ", ".join(f"{x:.4g}" for x in np.ravel(np.asarray(solution.atoms)[i]))
        return f"({point})" if solution.atoms.ndim > 1 else point

    weights = [f"{prior[i]:.3g} on {name(i)}" for i in held[:10].tolist()] + [""] * (len(held) - 10)
    if not weights:
        return f"The least-favorable prior is spread over {len(prior):,} states."
    return f"The least-favorable prior puts {_some(weights, 10)}."


def _randomising_stretches(reader: Any, mixture: Any) -> str:
    """For a rule that holds one lottery between each two edges of a real reading."""
    is_mixed = (np.asarray(mixture) > NEGLIGIBLE).sum(1) > 1
    if not hasattr(reader, "edges"):  # A product.
        return "The rule randomises at some readings." if is_mixed.any() else _PURE
    edges = np.r_[-np.inf, np.asarray(reader.edges, float) + reader.origin, np.inf]
    is_wide = np.diff(edges) > 0
    starts = np.append(edges[:-1][is_wide], np.inf)
    ends = starts[np.flatnonzero(np.diff(np.r_[0, is_mixed[is_wide], 0]))].reshape(-1, 2)
    digits = 6 + len(str(int(abs(reader.origin))))
    stretches = [f"{low:.{digits}g} to {high:.{digits}g}" for low, high in ends]
    return f"The rule randomises at readings from {_some(stretches, 4)}." if stretches else _PURE


def _randomising(rule: Any) -> str:
    if rule.actions is None and rule.steps is not None:
        return _randomising_stretches(*rule.steps)
    if rule.actions is None:
        mixture = np.asarray(rule.mixture)
        is_used = mixture > NEGLIGIBLE
        mixed = np.flatnonzero(is_used.sum(1) > 1).tolist()
        actions = rule.action_labels or [f"action {a}" for a in range(mixture.shape[1])]
        kind, labels = observation_axis(rule, len(mixture))
        prefix = "" if rule.observation_labels else f"{kind} "

        def lottery(x: int) -> str:
            used = np.flatnonzero(is_used[x])
            return _some([f"{spell(actions[a])} {mixture[x, a]:.3g}" for a in used], 4)

        if len(mixed) and len(mixture) == 1:
            return f"The rule randomises: {lottery(0)}."
        if len(mixed) == 1:
            return f"The rule randomises at {prefix}{spell(labels[mixed[0]])}: {lottery(mixed[0])}."
        if len(mixed):
            return f"The rule randomises at {prefix}{_some([spell(labels[x]) for x in mixed], 8)}."
    return _PURE


def _solution(solution: Any) -> View:
    if np.ndim(solution.value):
        fields = [
            (name, getattr(solution, name))
            for name in ("value", "lower", "upper", "converged", "steps")
        ]
        return View("Minimax solutions.", _table(solution.value.shape, [], fields))
    prior = np.asarray(solution.prior)
    columns = [] if solution.atoms is None else _components("atom", solution.atoms, 1)
    table = _table(
        prior.shape, [("state", solution.states or range(len(prior)))], [*columns, ("prior", prior)]
    )
    sentences = [_bounds(solution)]
    if np.isfinite(prior).all():
        sentences += [_support(solution), _randomising(solution.rule)]
    return View("\n".join(sentences), table, is_told=True)


def _decomposition(pieces: Any) -> View:
    shape = pieces.predictive.shape
    columns = [
        ("predictive", pieces.predictive),
        *_actions(pieces.action, pieces.action_labels, len(shape)),
        ("posterior_risk", pieces.posterior_risk),
        ("contribution", pieces.contribution),
    ]
    total = f" {np.asarray(pieces.contribution).sum():.6g}" if len(shape) == 1 else "s"
    axis = "observation", pieces.observation_labels or range(shape[-1])
    return View(f"Bayes risk{total}, by observation.", _table(shape, [axis], columns))


def _information(value: Any) -> View:
    summary = "Expected value of the sample (EVSI) and of perfect information (EVPI)."
    columns = [("sample", value.sample), ("perfect", value.perfect)]
    return View(summary, _table(value.sample.shape, [], columns))


def _worst_case(worst: Any) -> View:
    prior = np.asarray(worst.prior)
    states = worst.states or range(prior.shape[-1])
    if prior.ndim > 1:
        columns = [("value", worst.value), *zip(states, np.moveaxis(prior, -1, 0))]
        return View(
            "Worst risks, and priors that attain them.", _table(prior.shape[:-1], [], columns)
        )
    summary = f"Worst risk {float(worst.value):.6g}, at this prior."
    return View(summary, _table(prior.shape, [("state", states)], [("prior", prior)]))


def _decision(decision: Any) -> View:
    shape, errors = np.shape(decision.value), getattr(decision, "standard_errors", None)
    losses = None if decision.expected_losses is None else np.asarray(decision.expected_losses)
    labels = () if losses is None else decision.actions or range(losses.shape[-1])
    error = errors
    if errors is not None and losses is not None:
        chosen = np.asarray(decision.action)[..., None]
        error = np.take_along_axis(np.asarray(errors), chosen, -1)[..., 0]
    if shape or losses is None:
        columns = [
            *_actions(decision.action, decision.actions, len(shape)),
            ("value", decision.value),
        ]
        if errors is not None:
            columns += [
                ("standard_error", error),
                ("samples", decision.samples),
                ("settled", decision.settled),
            ]
        if losses is not None:
            columns += [(f"loss of {label}", losses[..., a]) for a, label in enumerate(labels)]
        table = _table(shape, [], columns)
    else:
        columns = [("loss", losses)] + [("standard_error", errors)] * (errors is not None)
        table = _table(losses.shape, [("action", labels)], columns)
    if shape:
        is_approximate = errors is not None and not decision.guaranteed
        return View(
            "Decisions." + ' The confidence of "settled" is approximate.' * is_approximate, table
        )
    name = (
        ", ".join(map(spell, decision.label)) if np.ndim(decision.action) else spell(decision.label)
    )
    prefix = "action " if losses is not None and decision.actions is None else ""
    summary = f"Decision: {prefix}{name}, with loss {float(decision.value):.6g}"
    if error is not None:
        state = "settled" if decision.settled else "not settled"
        state += f" after {int(decision.samples):,} samples"
        if decision.settled and not decision.guaranteed:
            state += "; the confidence is approximate"
        summary += f" ± {float(error):.2g} ({state})"
    return View(summary + ".", table, is_told=losses is None)


def _one_and_done(result: Any) -> View:
    shape = result.accuracy.shape
    best = f"; the best k is {int(result.best)}" if len(shape) == 1 else ""
    columns = [("accuracy", result.accuracy), ("reward_rate", result.reward_rate)]
    table = _table(shape, [("k", range(1, shape[-1] + 1))], columns)
    return View(f"Following the majority of k samples{best}.", table)


_VIEWS = {
    "Rule": _rule,
    "Solution": _solution,
    "Decomposition": _decomposition,
    "InformationValue": _information,
    "WorstCase": _worst_case,
    "Decision": _decision,
    "OneAndDone": _one_and_done,
}
