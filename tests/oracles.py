"""Independent answers, in NumPy and HiGHS, and awkward problems to try them on."""

from fractions import Fraction
from importlib import resources

import numpy as np
from scipy import optimize, sparse

BINARY = np.array([[0.8, 0.2], [0.2, 0.8]])
BENTO = np.array([[0.0, 3.0], [10.0, 1.0]])


def costs(likelihood, loss, prior):
    return np.einsum("...s,so,sa->...oa", np.asarray(prior, float), likelihood, loss, optimize=True)


def bayes_risk(likelihood, loss, prior):
    return costs(likelihood, loss, prior).min(-1).sum(-1)


def risk(likelihood, loss, probabilities):
    return ((likelihood @ np.asarray(probabilities, float)) * loss).sum(-1)


def _rule_constraints(likelihood, loss):
    n_observations, n_actions = likelihood.shape[1], loss.shape[1]
    risks = (likelihood[:, :, None] * loss[:, None]).reshape(len(loss), -1)
    return risks, sparse.kron(sparse.eye(n_observations), np.ones(n_actions)).toarray()


def minimax_value(likelihood, loss, rows=None, limits=None):
    """The value over the priors with `rows @ prior <= limits`, through the dual programme."""
    risks, sums = _rule_constraints(likelihood, loss)
    rows, limits = (np.zeros((0, len(loss))), []) if rows is None else (rows, limits)
    result = optimize.linprog(
        np.r_[np.zeros(risks.shape[1]), limits, 1],
        np.c_[risks, -np.transpose(rows), -np.ones(len(loss))],
        np.zeros(len(loss)),
        np.c_[sums, np.zeros((len(sums), len(rows) + 1))],
        np.ones(len(sums)),
        [(0, None)] * (risks.shape[1] + len(rows)) + [(None, None)],
    )
    assert result.success
    return result.fun


def domination(likelihood, loss, probabilities):
    """How much better on average a rule that is nowhere worse can be, in the loss's range.

    Below 1e-5 this is only a bound. For any weights `w >= 1 / n`, such a rule gains at most the
    `w`-weighted risk less the Bayes risk. HiGHS only proposes weights, so its failure passes
    nothing: the answer is then found in rational arithmetic.
    """
    loss = (loss - loss.min()) / (np.ptp(loss) or 1)
    risks, sums = _rule_constraints(likelihood, loss)
    probabilities = np.asarray(probabilities, float)
    probabilities = probabilities / probabilities.sum(1, keepdims=True)
    own = risk(likelihood, loss, probabilities)
    tight = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}
    for room in (0, 1e-10):
        found = optimize.linprog(
            risks.mean(0), risks, own + room, sums, np.ones(len(sums)), options=tight
        )
        if found.success:
            weighted = costs(likelihood, loss, 1 / len(loss) - found.ineqlin.marginals.clip(max=0))
            bound = (probabilities * (weighted - weighted.min(1, keepdims=True))).sum()
            if bound < 1e-5:
                return bound
    # The variables move probability from each action in use to each other action.
    observations, used = np.nonzero(probabilities)
    likelihood, loss = exactly(likelihood), exactly(loss)
    changes = likelihood[:, observations, None] * (loss[:, None] - loss[:, used, None])
    changes = changes.reshape(len(loss), -1)
    sources = np.repeat(np.eye(len(used), dtype=int), loss.shape[1], 1)
    limits = np.r_[[0] * len(loss), exactly(probabilities[observations, used])]
    return float(_exact_maximum(-changes.sum(0), np.r_[changes, sources], limits) / len(loss))


def exactly(array):
    return np.vectorize(Fraction, [object])(np.asarray(array, float))


def _exact_maximum(gains, rows, limits):
    """The most of `gains @ x` with `rows @ x <= limits` and `x >= 0`, where `limits >= 0`."""
    table = np.r_[np.c_[rows, limits], [np.r_[gains, 0]]] + Fraction(0)
    # Ties go by a second right-hand side, so the simplex method cannot cycle.
    table = np.c_[table, exactly(np.random.default_rng(0).uniform(1, 2, len(table)))]
    while table[-1, column := table[-1, :-2].argmax()] > 0:
        rates = table[:, column].copy()
        row = min(np.flatnonzero(rates[:-1] > 0), key=lambda i: tuple(table[i, -2:] / rates[i]))
        table[:, column], table[row, column] = Fraction(0), Fraction(1)
        table[row] /= rates[row]
        rates[row] = 0
        some = np.ix_(np.flatnonzero(rates), np.flatnonzero(table[row]))
        table[some] -= rates[some[0]] * table[row, some[1]]
    return -table[-1, -2]


def exact_value(likelihood, loss, rows=(), limits=()):
    """`minimax_value` in rational arithmetic, for small problems. None if the set is empty."""
    likelihood, loss = exactly(likelihood), exactly(loss)
    likelihood = likelihood / likelihood.sum(1, keepdims=True)
    (n_states, n_observations), least = likelihood.shape, loss.min()
    # The variables are the prior and each observation's least cost. Mass earns 1, so all is used.
    own = (likelihood[:, :, None] * (loss - least)[:, None]).reshape(n_states, -1).T
    cone = exactly(rows).reshape(-1, n_states) - exactly(limits).reshape(-1, 1)
    on_prior = np.r_[-own, cone, np.ones((1, n_states), int)]
    on_costs = np.zeros((len(on_prior), n_observations), int)
    on_costs[: len(own)] = np.repeat(np.eye(n_observations), loss.shape[1], 0)
    total = [0] * (len(on_prior) - 1) + [1]
    most = _exact_maximum([1] * (n_states + n_observations), np.c_[on_prior, on_costs], total)
    return float(most - 1 + least) if most else None


DEGENERATE_SHAPES = [
    (2, 1, 2),
    (3, 4, 3),
    (6, 8, 4),
    (12, 5, 7),
    (4, 30, 5),
    (40, 3, 2),
    (9, 20, 9),
]


def degenerate_problem(seed, shapes=DEGENERATE_SHAPES):
    """A table problem with ties, repeats, zeros, dominated actions and extreme scales."""
    rng = np.random.default_rng(seed)
    n_states, n_observations, n_actions = shapes[seed % len(shapes)]
    shape = (n_states, n_observations)
    likelihood = [
        lambda: rng.random(shape),
        lambda: rng.integers(0, 3, shape).astype(float),
        lambda: rng.random(shape) * (rng.random(shape) < 0.3),
        lambda: 10.0 ** rng.uniform(-250, 0, shape),
        lambda: 10.0 ** rng.uniform(-12, 0, shape),
        lambda: 1 + 1e-6 * rng.random(shape),
    ][rng.integers(6)]()
    loss = [
        lambda: rng.random((n_states, n_actions)),
        lambda: rng.integers(0, 3, (n_states, n_actions)).astype(float),
        lambda: 1 - np.eye(n_states, n_actions),
        lambda: 10.0 ** rng.uniform(-4, 4, (n_states, n_actions)),
        lambda: abs(np.linspace(0, 1, n_states)[:, None] - np.linspace(0, 1, n_actions)),
    ][rng.integers(5)]()

    def sometimes():
        return rng.random() < 0.25

    if sometimes():
        likelihood[-1] = likelihood[0]
        loss[-1] = loss[0] if sometimes() else loss[-1]
    if sometimes():
        likelihood[:, -1] = likelihood[:, 0]
    if sometimes() and n_observations > 1:
        likelihood[:, rng.integers(n_observations)] = 0
    if sometimes():
        loss[:, -1] = loss[:, 0] + rng.choice([0, 1e-9, 1, 1e4])
    if sometimes():
        loss += rng.integers(-2, 3, (n_states, 1))
    likelihood[likelihood.sum(1) == 0, 0] = 1
    unit = 10.0 ** rng.integers(-10, 10) if sometimes() else 1
    return likelihood / likelihood.sum(1, keepdims=True), unit * loss


def faults(likelihood, loss, solution, tol):
    """What is untrue of a solution's bounds, recomputed from its prior and its rule."""
    prior, rule = np.asarray(solution.prior, float), np.asarray(solution.rule.probabilities, float)
    lower, upper = float(solution.lower), float(solution.upper)
    smallest, eps = loss.min(), np.finfo(solution.prior.dtype).eps
    shifted = loss - smallest
    worst, least = risk(likelihood, shifted, rule).max(), bayes_risk(likelihood, shifted, prior)
    rounding = 1e-15 * np.abs(loss).max()
    checks = {
        "converged": solution.converged,
        "prior": prior.min() >= 0 and abs(prior.sum() - 1) <= 4 * eps,
        "rule": rule.min() >= 0 and abs(rule.sum(1) - 1).max() <= 4 * eps,
        "lower": lower <= least + smallest + rounding,
        "upper": upper >= worst + smallest - rounding,
        "gap": worst - least <= tol * worst + 2e-15 * shifted.min(where=shifted > 0, initial=1e99),
        "reported gap": upper - lower <= tol * worst + 4 * eps * abs(upper) + 4 * rounding,
    }
    return [name for name, holds in checks.items() if not holds]


def digits():
    """The digit reader's likelihood and loss."""
    folder = resources.files("decisionjax") / "data"
    counts, loss = (
        np.loadtxt(folder / f"digits-{name}.csv", delimiter=",", skiprows=1)[:, 1:]
        for name in ("counts", "loss")
    )
    return counts / counts.sum(1, keepdims=True), loss


def random_problem(seed, n_states, n_observations, n_actions):
    rng = np.random.default_rng(seed)
    return rng.dirichlet(np.ones(n_observations), n_states), rng.random((n_states, n_actions))


def random_priors(seed, count, n_states):
    return np.random.default_rng(seed).dirichlet(np.full(n_states, 0.5), count)


def pinball_table(target, quantile, weight=1, offset=0):
    """Some best action is a target, so this table has the real loss's Bayes risk."""
    error = target[:, None] - target
    penalty = np.maximum(quantile * error, (quantile - 1) * error)
    return np.reshape(weight, (-1, 1)) * penalty + np.reshape(offset, (-1, 1))


def squared_bayes_risk(likelihood, target, prior, weight=1, offset=0):
    target, prior = target.reshape(len(target), -1), np.asarray(prior, float)
    masses = (prior * weight)[..., None] * likelihood
    means = masses.swapaxes(-1, -2) @ target / np.maximum(masses.sum(-2), 1e-300)[..., None]
    errors = ((target[:, None] - means[..., None, :, :]) ** 2).sum(-1)
    return (masses * errors).sum((-2, -1)) + (prior * offset).sum(-1)


def close(actual, expected, slack=1):
    """Equal to the precision of `actual`."""
    actual = np.asarray(actual)
    rtol = slack * (1e-5 if actual.dtype == np.float32 else 1e-11)
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol, 1e-2 * rtol * np.abs(expected).max())
