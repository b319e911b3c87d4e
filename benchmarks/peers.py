"""Minimax problems as people write them for HiGHS, cvxpy and SciPy."""

import numpy as np
from scipy import optimize, sparse

HIGHS_METHODS = ("highs-ds", "highs-ipm")


def rule_programme(likelihood, loss):
    """`linprog`'s arguments for: minimise t, where every state's risk is at most t."""
    (n_states, n_observations), n_actions = likelihood.shape, loss.shape[1]
    risks = (likelihood[:, :, None] * loss[:, None]).reshape(n_states, -1)
    sums = sparse.kron(sparse.eye(n_observations), np.ones(n_actions))
    return {
        "c": np.r_[np.zeros(risks.shape[1]), 1],
        "A_ub": sparse.csc_array(np.c_[risks, -np.ones(n_states)]),
        "b_ub": np.zeros(n_states),
        "A_eq": sparse.hstack([sums, np.zeros((n_observations, 1))], "csc"),
        "b_eq": np.ones(n_observations),
    }


def highs(programme, method):
    result = optimize.linprog(**programme, method=method)
    assert result.success, result.message
    return result


def two_action_programme(likelihood, loss, method):
    """With two actions, one variable for each observation is enough."""
    slopes = np.c_[likelihood * (loss[:, 1:] - loss[:, :1]), -np.ones(len(loss))]
    cost = np.r_[np.zeros(likelihood.shape[1]), 1]
    return highs({"c": cost, "A_ub": slopes, "b_ub": -loss[:, 0], "bounds": (0, 1)}, method)


def absolute_programme(likelihood, target):
    """Real estimates under absolute loss: the variables are estimates, errors and the value."""
    n_states, n_observations = likelihood.shape
    estimates, errors = (
        sparse.kron(np.ones((n_states, 1)), sparse.eye(n_observations)),
        sparse.eye(likelihood.size),
    )
    risks = sparse.block_diag(list(likelihood[:, None]))
    rows = [
        [estimates, -errors, None],
        [-estimates, -errors, None],
        [None, risks, -np.ones((n_states, 1))],
    ]
    targets = np.repeat(target, n_observations)
    programme = {
        "c": np.r_[np.zeros(n_observations + likelihood.size), 1],
        "A_ub": sparse.block_array(rows),
        "b_ub": np.r_[targets, -targets, np.zeros(n_states)],
    }
    return highs(programme, "highs")


def conic_squared(likelihood, target, weight=1, offset=0):
    """The minimax value under squared loss, by cvxpy and Clarabel on the concave Bayes risk."""
    import cvxpy as cp

    masses = np.reshape(weight, (-1, 1)) * likelihood
    scale = masses.max(0)  # Without this, Clarabel stalls on the tails.
    masses = (masses / scale).T
    prior, explained = cp.Variable(len(target), nonneg=True), cp.Variable(len(scale))
    mass, first = masses @ prior, (masses * target) @ prior
    cones = cp.SOC(mass + explained, cp.vstack([2 * first, mass - explained]), axis=0)
    value = (weight * target**2 + offset) @ prior - scale @ explained
    return cp.Problem(cp.Maximize(value), [cp.sum(prior) == 1, cones]).solve(cp.CLARABEL)


def slsqp_squared(likelihood, target, weight=1, offset=0):
    """The same by SLSQP with the exact gradient: the Bayes risk, the prior and the estimates."""
    target = target.reshape(len(target), -1)
    masses = np.reshape(weight, (-1, 1)) * likelihood

    def estimates(prior):
        prior = prior + 1e-300
        return (prior * target.T) @ masses / (prior @ masses + 1e-300)

    def objective(prior):
        risks = (masses * ((target.T[:, :, None] - estimates(prior)[:, None]) ** 2).sum(0)).sum(1)
        return -prior @ (risks + offset), -(risks + offset)

    n = len(target)
    result = optimize.minimize(
        objective,
        np.full(n, 1 / n),
        jac=True,
        method="SLSQP",
        bounds=[(0, 1)] * n,
        constraints=optimize.LinearConstraint(np.ones(n), 1, 1),
        options={"ftol": 1e-14, "maxiter": 5000},
    )
    return -result.fun, result.x, estimates(result.x)
