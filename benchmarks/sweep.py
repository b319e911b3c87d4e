"""`bayes_risk` over many priors, beside the other ways to compute it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import decisionjax as dj
from benchmarks.harness import duration, installed, mean_ratio, report, timed, versus
from benchmarks.problems import random_table

# Loss, priors, states, observations, actions.
ROUND = [
    ("table", 2**20, 3, 4, 3),
    ("table", 2**17, 10, 32, 8),
    ("table", 2**14, 64, 128, 16),
    ("table", 2**11, 256, 256, 64),
    ("table", 2**14, 100, 1000, 2),
    ("zero-one", 2**15, 32, 100, 32),
]
UNEVEN = [
    ("table", 999_983, 4, 5, 3),
    ("table", 100_003, 13, 27, 7),
    ("table", 20_011, 57, 139, 19),
    ("table", 1_999, 241, 263, 61),
    ("table", 15_013, 93, 1031, 3),
    ("zero-one", 100_003, 11, 37, 11),
]
REAL = [("squared", 2**15, 101, 51, 0), ("absolute", 2**15, 101, 51, 101)]


def tiled_numpy(likelihood, loss, priors, tile):
    """The matrix product by hand, laid out so that the minimum and the sum run along rows."""
    weighted = (loss.T[:, None] * likelihood.T).reshape(-1, len(loss))
    out = np.empty(len(priors), priors.dtype)
    for start in range(0, len(priors), tile):
        costs = weighted @ priors[start : start + tile].T
        out[start : start + tile] = costs.reshape(loss.shape[1], -1, costs.shape[1]).min(0).sum(0)
    return out


def tiled_moments(likelihood, target, priors, tile):
    out, firsts = np.empty(len(priors), priors.dtype), target[:, None] * likelihood
    for start in range(0, len(priors), tile):
        some = priors[start : start + tile]
        explained = ((some @ firsts) ** 2 / (some @ likelihood)).sum(1)
        out[start : start + tile] = some @ target**2 - explained
    return out


def formula(xp, likelihood, loss, priors):
    """For one prior or, on a GPU, for all at once."""
    return xp.amin(xp.einsum("...s,so,sa->...oa", priors, likelihood, loss), -1).sum(-1)


def moments_formula(likelihood, target, prior):
    return prior @ target**2 - (((prior * target) @ likelihood) ** 2 / (prior @ likelihood)).sum()


def gpu_peers(arrays):
    """The formula in CuPy and in PyTorch, where they are installed and have a GPU."""
    calls = {}
    if jax.default_backend() == "gpu" and installed("cupy"):
        import cupy

        on_cupy = [cupy.asarray(x) for x in arrays]
        calls["CuPy"] = lambda: cupy.asnumpy(formula(cupy, *on_cupy))
    if jax.default_backend() == "gpu" and installed("torch"):
        import torch

        on_torch = [torch.as_tensor(x, device="cuda") for x in arrays]
        calls["PyTorch"] = lambda: formula(torch, *on_torch).cpu().numpy()
    return calls


def measure(kind, count, n_states, n_observations, n_actions, dtype):
    likelihood, table = random_table(n_states, n_observations, n_actions or 1)
    target = np.linspace(0, 1, n_states)
    loss, table = {
        "table": (table, table),
        "zero-one": (dj.losses.zero_one(n_states), 1 - np.eye(n_states)),
        "squared": (dj.losses.squared(target), target),
        "absolute": (dj.losses.absolute(target), abs(target[:, None] - target)),
    }[kind]
    priors = np.random.default_rng(1).dirichlet(np.ones(n_states), count)
    arrays = [x.astype(dtype) for x in (likelihood, table, priors)]
    on_device, problem = jax.device_put(arrays), dj.Problem(likelihood, loss)
    ours = timed(lambda: dj.bayes_risk(problem, on_device[2]))

    by_hand = tiled_moments if kind == "squared" else tiled_numpy
    width = n_observations * (n_actions or 2)
    tiles = {max(16, budget // width) for budget in (2**16, 2**18, 2**20, 2**22)}
    trials = [timed(functools.partial(by_hand, *arrays, tile), 0.3) for tile in tiles]
    peers = {"tiled NumPy": min(trials, key=lambda timing: timing.warm)}
    one = moments_formula if kind == "squared" else functools.partial(formula, jnp)
    with jax.default_matmul_precision("highest"):
        plain = jax.jit(jax.vmap(one, (None, None, 0)))
        peers["jit(vmap)"] = timed(lambda: plain(*on_device))
    if kind != "squared":
        peers |= {name: timed(call) for name, call in gpu_peers(arrays).items()}
    if installed("qif") and dtype == np.float64 and kind != "squared":
        import qif

        # Column-major arrays spare it a conversion on every call.
        channel, by_action = np.asfortranarray(likelihood), np.asfortranarray(table.T)
        posterior = qif.measure.l_risk.posterior
        peers["qif"] = timed(lambda: np.array([posterior(by_action, p, channel) for p in priors]))
    for peer in peers.values():
        np.testing.assert_allclose(ours.result, peer.result, 1e-11 if dtype == np.float64 else 1e-4)
    return ours, {name: timing.warm for name, timing in peers.items()}


def product_rate(dtype):
    side = 2048 if jax.default_backend() == "cpu" else 8192
    square = jnp.asarray(np.random.default_rng(0).random((side, side)), dtype)
    multiply = jax.jit(lambda x: jnp.matmul(x, x, precision="highest"))
    return 2 * side**3 / timed(lambda: multiply(square)).warm


def run():
    for dtype in (np.float64, np.float32):
        with jax.enable_x64(dtype == np.float64):
            rate = product_rate(dtype)
            results = {case: measure(*case, dtype) for case in ROUND + UNEVEN + REAL}
        names, rows = list(results[ROUND[0]][1]), []
        for (kind, *size), (ours, peers) in results.items():
            share = f"{2 * np.prod(size, dtype=float) / ours.warm / rate:.0%}"
            label = " × ".join(f"{n:,}" for n in (size if kind == "table" else size[:3]))
            rows.append(
                [kind, label, duration(ours.warm), duration(ours.cold)]
                + [versus(peers.get(name), ours.warm) for name in names]
                + [share if kind == "table" else ""]
            )
        groups = {"six round sizes": ROUND, "six uneven": UNEVEN, "all twelve": ROUND + UNEVEN}
        for title, cases in groups.items():
            means = [
                mean_ratio(results[case][1][name] / results[case][0].warm for case in cases)
                for name in names
            ]
            rows.append(["**geometric mean**", title, "", "", *(f"**{m}**" for m in means), ""])
        header = ["loss", "size", "warm", "cold", *names, "share of product rate"]
        note = f"XLA's own large product ran at {rate / 1e9:.0f} GFLOP/s."
        report(f"Sweeps in {dtype.__name__}", header, rows, note)
