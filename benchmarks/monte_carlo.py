"""Monte-Carlo decisions: speed against plain GenJAX, draws saved, error rates and memory.

Run with `python -m benchmarks.monte_carlo`, or name parts: `... speed draws errors memory`.
"""

import subprocess
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import duration, installed, mean_ratio, report, timed, versus
from decisionjax import mc

BENTO = np.array([[0.0, 3.0], [10.0, 1.0]])
SAMPLES = 20_000


class Case(NamedTuple):
    name: str
    model: Any
    values: np.ndarray
    options: dict
    # Every action's loss for one outcome, as the peers compute it.
    losses: Callable
    observed: dict | None = None


def cases():
    from genjax import flip, gen, log_normal, normal

    @gen
    def bento(days):
        return flip(jax.nn.sigmoid((5 - days) / 1.5)) @ "fresh"

    @gen
    def site(mean):
        effect = normal(mean, 0.5) @ "effect"
        normal(effect, 2.0) @ "reading"
        return effect

    @gen
    def trial(prior_mean):
        mean = normal(prior_mean, 1.0) @ "mean"
        return (site.repeat(8)(mean) @ "sites").mean()

    @gen
    def demand(typical):
        return log_normal(jnp.log(typical), 0.4) @ "demand"

    def rollout(effect, share):
        return share * (0.3 * share - effect)

    def newsvendor(demand, order):
        return jnp.maximum(3 * (demand - order), order - demand)

    def each(loss, actions):
        return lambda outcome: loss(outcome, jnp.asarray(actions))

    shares, orders = np.array([0.0, 0.5, 1.0]), np.linspace(50, 190, 8)
    readings = np.array([1.4, 0.4, -0.2, 0.4, -0.1, 0.1, 0.9, 0.6])
    return [
        Case(
            "bento",
            bento,
            np.arange(8.0),
            {"loss": BENTO, "states": [True, False]},
            lambda fresh: jnp.where(fresh, BENTO[0], BENTO[1]),
        ),
        Case(
            "hierarchical, 8 sites observed",
            trial,
            np.linspace(-1, 1, 16),
            {"loss": rollout, "actions": shares},
            each(rollout, shares),
            {"sites": {"reading": readings}},
        ),
        Case(
            "newsvendor, 8 orders",
            demand,
            np.linspace(60, 140, 16),
            {"loss": newsvendor, "actions": orders},
            each(newsvendor, orders),
        ),
    ]


def plain_estimator(case):
    """One value's expected losses, written with GenJAX's own interface."""
    from genjax import seed

    def one(key, value):
        if case.observed is None:
            return case.losses(seed(case.model.simulate)(key, value).get_retval()), 0.0
        trace, log_weight = seed(case.model.generate)(key, case.observed, value)
        return case.losses(trace.get_retval()), log_weight

    def estimate(key, value):
        losses, log_weights = jax.vmap(one, (0, None))(jax.random.split(key, SAMPLES), value)
        return losses.mean(0) if case.observed is None else jax.nn.softmax(log_weights) @ losses

    return estimate


def time_case(case):
    key, values, estimate = jax.random.key(0), jnp.asarray(case.values), plain_estimator(case)
    keys = jax.random.split(key, len(values))
    compiled = jax.jit(jax.vmap(estimate))
    options = case.options | {"key": key, "observed": case.observed, "samples": SAMPLES}
    ours = timed(lambda: mc.sweep(case.model, values=values, **options))
    mapped = timed(lambda: compiled(keys, values))
    looped = timed(lambda: jnp.stack([estimate(*pair) for pair in zip(keys, values)]))
    for peer in (mapped, looped):
        error = abs(peer.result - ours.result.expected_losses)
        assert (error <= 5 * np.sqrt(2) * ours.result.standard_errors + 1e-6).all(), case.name
    return ours, mapped, looped


def speed():
    rows, ratios = [], []
    for case in cases():
        ours, mapped, looped = time_case(case)
        ratios.append((mapped.warm / ours.warm, looped.warm / ours.warm))
        rows.append(
            [
                f"{case.name}, {len(case.values)} values",
                duration(ours.warm),
                versus(mapped.warm, ours.warm),
                versus(looped.warm, ours.warm),
                " / ".join(duration(timing.cold) for timing in (ours, mapped, looped)),
            ]
        )
    rows.append(["geometric mean", "", *map(mean_ratio, zip(*ratios)), ""])
    header = ["model", "mc.sweep", "jit(vmap), independent keys", "Python loop", "first calls"]
    note = "The peers' expected losses agree with ours to five standard errors."
    report(f"Monte-Carlo sweeps, {SAMPLES:,} draws a value", header, rows, note)


def draws():
    bento = cases()[0]

    def sweep(key, samples=None):
        return mc.sweep(bento.model, values=bento.values, key=key, samples=samples, **bento.options)

    keys = jax.random.split(jax.random.key(0), 200)
    adaptive, fixed = jax.lax.map(sweep, keys), jax.lax.map(lambda key: sweep(key, SAMPLES), keys)
    samples, budget = np.asarray(adaptive.samples), SAMPLES * len(bento.values)
    rows = [
        [name, f"{used.mean():,.0f} ({used.mean() / budget:.1%})", f"{used.max():,}"]
        for name, used in (
            ("behind the decisions", samples.sum(1)),
            ("computed, as all days run until the last settles", samples.max(1) * samples.shape[1]),
        )
    ]
    same = int((adaptive.action == fixed.action).all(1).sum())
    note = f"The decisions match those from {budget:,} draws for {same} of {len(keys)} keys."
    report("Draws for the bento's eight days", ["draws", "mean", "most"], rows, note)


def coin(key, chance):
    return (jax.random.uniform(key) < chance).astype(int)


def gaussian(key, mean):
    return mean + jax.random.normal(key)


def linear(outcome, action):
    return -outcome * action


def weighted(key):
    """A N(0.02, 1) belief from 4,096 draws of a N(0.5, 1.5^2) proposal."""
    noise = jax.random.normal(key, (4096,))
    proposed = 0.5 + 1.5 * noise
    log_weights = (noise**2 - (proposed - 0.02) ** 2) / 2
    return mc.from_draws(proposed, linear, log_weights=log_weights, actions=[0.0, 1.0])


def chained(key):
    """A N(0.02, 1) belief from four chains of 2,000 draws with autocorrelation 0.9."""

    def step(last, noise):
        return (0.9 * last + np.sqrt(1 - 0.9**2) * noise,) * 2

    noise = jax.random.normal(key, (2001, 4))
    series = 0.02 + jax.lax.scan(step, noise[0], noise[1:])[1]
    return mc.from_draws(series, linear, actions=[0.0, 1.0], chain_axis=1)


def errors(repeats=2000):
    """In every case action 1 is the best, and `truth` is its expected loss."""

    def repeated(decide):
        return jax.lax.map(decide, jax.random.split(jax.random.key(1), repeats))

    def table(chance, loss=((0, 1), (1, 0)), **options):
        return lambda key: mc.decide(coin, loss, key=key, args=(chance,), **options)

    def function(mean, **options):
        return lambda key: mc.decide(
            gaussian, linear, key=key, args=(mean,), actions=[0.0, 1.0], **options
        )

    rows = []
    for name, decide in (
        ("table, chances 0.505 and 0.495", table(0.505)),
        ("table, 0.5001 and 0.4999, cap 65,536", table(0.5001, max_samples=2**16)),
        ("table, a loss of 10^6 once in 50,000", table(2e-5, ((0, 1), (1e6, 1)))),
        ("function, gap 0.01 sd", function(0.01)),
        ("function, gap 0.0002 sd, cap 65,536", function(0.0002, max_samples=2**16)),
        ("weighted draws, gap 0.02 sd", weighted),
        ("chains, gap 0.02 sd", chained),
    ):
        found = repeated(decide)
        wrong = found.action != 1
        counts = found.settled.sum(), (found.settled & wrong).sum(), (~found.settled & wrong).sum()
        rows.append([name, *(f"{n:,}" for n in counts), f"{np.median(found.samples):,.0f}"])
    header = ["case", "settled", "settled and wrong", "unsettled and wrong", "median draws"]
    report(f"Errors in {repeats:,} near-tied decisions each, at confidence 0.999", header, rows)

    rows = []
    for name, decide, truth in (
        ("table, 1,000 draws", table(0.7, samples=1000), 0.3),
        ("function, 1,000 draws", function(0.5, samples=1000), -0.5),
        ("function, 100,000 draws", function(0.5, samples=100_000), -0.5),
        ("4,096 weighted draws", weighted, -0.02),
        ("4 chains of 2,000, autocorrelation 0.9", chained, -0.02),
    ):
        found = repeated(decide)
        scores = abs(found.expected_losses[:, 1] - truth) / found.standard_errors[:, 1]
        rows.append([name, f"{(scores < 1.96).mean():.1%}"])
    report(f"Coverage in {repeats:,} runs each", ["case", "within 1.96 standard errors"], rows)


MEMORY_SCRIPT = """
import re, sys
import jax
from genjax import flip, gen
from decisionjax import mc

model = gen(lambda: flip(0.9) @ "fresh")
found = mc.decide(
    model, [[0, 3], [10, 1]], key=jax.random.key(0), states=[True, False], samples=int(sys.argv[1])
)
value, error = float(found.value), float(found.standard_errors[0])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1], value, error)
"""


def memory():
    if sys.platform != "linux":
        return
    rows = []
    for samples in (10**4, 10**8):
        command = [sys.executable, "-c", MEMORY_SCRIPT, str(samples)]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        peak, value, error = map(float, output.split())
        assert abs(value - 1) < 5 * error
        rows.append([f"{samples:,}", f"{peak * 1024 / 1e6:.0f} MB", f"{value:.5f} ± {error:.5f}"])
    header = ["draws", "peak memory of the process", "estimate of 1, in float32"]
    report("Memory for the bento", header, rows)


def run(parts=("speed", "draws", "errors", "memory")):
    for part in parts:
        if part == "errors" or installed("genjax"):
            {"speed": speed, "draws": draws, "errors": errors, "memory": memory}[part]()
        else:
            print(f"\nMonte Carlo, {part}: not run, since GenJAX is not installed.")


if __name__ == "__main__":
    run(*[sys.argv[1:]] if sys.argv[1:] else [])
