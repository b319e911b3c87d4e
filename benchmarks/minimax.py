"""`minimax` with no options, beside HiGHS and cvxpy."""

import jax
import numpy as np

import decisionjax as dj
from benchmarks import peers
from benchmarks.harness import (
    duration,
    in_fresh_process,
    installed,
    mean_ratio,
    report,
    timed,
    times,
    versus,
)
from benchmarks.problems import OTHERS, STANDARD, random_table


def single_problems():
    rows, ratios = [], []
    for family in (STANDARD, OTHERS):
        for name, make in family.items():
            likelihood, loss = make()
            jax.clear_caches()
            ours = timed(lambda: dj.minimax(dj.Problem(likelihood, loss)))
            programme = peers.rule_programme(likelihood, loss)
            trials = [timed(lambda: peers.highs(programme, how)) for how in peers.HIGHS_METHODS]
            highs = min(trials, key=lambda timing: timing.warm)
            np.testing.assert_allclose(ours.result.value, highs.result.fun, 1e-5)
            ascent = ""
            if family is STANDARD:
                problem, climb = dj.Problem(likelihood, loss), dj.solvers.Ascent()
                rough = timed(lambda: dj.minimax(problem, solver=climb, tol=1e-4))
                np.testing.assert_allclose(rough.result.value, ours.result.value, 1e-4)
                ascent = duration(rough.warm)
            ratios.append([highs.warm / ours.warm, highs.warm / ours.cold])
            size = " × ".join(f"{n:,}" for n in (*likelihood.shape, loss.shape[1]))
            cells = map(duration, (ours.warm, ours.cold, highs.warm))
            rows.append([name, size, *cells, *map(times, ratios[-1]), ascent])
    means = (f"**{mean_ratio(column)}**" for column in zip(*ratios))
    rows.append(["**geometric mean**", "", "", "", "", *means, ""])
    header = ["problem", "size", "warm", "cold", "faster HiGHS method", "warm ratio", "cold ratio"]
    report("Minimax problems", [*header, "`Ascent` to 1e-4"], rows)


def many_small():
    tables = [random_table(10, 20, 5, seed) for seed in range(1000)]
    stacked = jax.device_put(tuple(map(np.stack, zip(*tables))))
    solve = jax.jit(jax.vmap(lambda *both: dj.minimax(dj.Problem(*both))))
    ours = timed(lambda: solve(*stacked))
    programmes = [peers.rule_programme(*both) for both in tables]
    trials = [
        timed(lambda: [peers.highs(p, how).fun for p in programmes]) for how in peers.HIGHS_METHODS
    ]
    np.testing.assert_allclose(ours.result.value, trials[0].result, 1e-6)
    return "1,000 random 10 × 20 × 5 under `vmap`", ours, "HiGHS loop", min(t.warm for t in trials)


def bounded_normal_mean():
    theta = np.linspace(-4, 4, 161)
    reading = dj.experiments.normal(theta)
    ours = timed(lambda: dj.minimax(dj.Problem(reading, dj.losses.squared(theta))))
    name = "bounded normal mean, {} × {}, squared loss".format(*reading.shape)
    if not installed("cvxpy"):
        return name, ours, "cvxpy with Clarabel", None
    likelihood = np.asarray(reading)
    conic = timed(lambda: peers.conic_squared(likelihood, theta))
    np.testing.assert_allclose(ours.result.value, conic.result, 1e-6)
    return name, ours, "cvxpy with Clarabel", conic.warm


HUGE = """
problem = dj.Problem(*random_table(2000, 2000, 50))
start()
assert dj.minimax(problem, tol=1e-4).converged
"""
FIRST_CALL = """
problem = dj.Problem(*random_table(10, 20, 5))
jax.numpy.zeros(1).block_until_ready()
start()
assert dj.minimax(problem).converged
"""
SIXTY = """
p = np.linspace(0, 1, 101)
start()
for n in range(20, 80):
    assert dj.minimax(dj.Problem(dj.experiments.binomial(n, p), dj.losses.squared(p))).converged
"""


def run():
    with jax.enable_x64(True):
        single_problems()
        rows = [
            [
                name,
                duration(ours.warm),
                duration(ours.cold),
                f"{peer}: {versus(seconds, ours.warm)}",
            ]
            for name, ours, peer, seconds in (many_small(), bounded_normal_mean())
        ]
    report("Batches and squared loss", ["problem", "warm", "cold", "peer"], rows)
    jobs = {
        "first call, random 10 × 20 × 5": FIRST_CALL,
        "sixty binomial problems, n = 20 to 79, squared loss": SIXTY,
        "random 2,000 × 2,000 × 50 to `tol=1e-4`": HUGE,
    }
    rows = [[name, *in_fresh_process(script)] for name, script in jobs.items()]
    report("Minimax in a fresh process", ["job", "time with compiling", "peak memory"], rows)
