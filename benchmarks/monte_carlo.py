"""Monte-Carlo decisions: speed against plain GenJAX, draws saved, error rates and memory.

Run with `python -m benchmarks.monte_carlo`, or name parts: `... speed draws errors memory`.
"""

import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import (
    duration,
    in_fresh_process,
    installed,
    mean_ratio,
    report,
    timed,
    versus,
)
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


def peer_draws(case, key, value, *, modular):
    """Outcomes and log weights from GenJAX's own interface, with one key or one for each draw."""
    from genjax import modular_vmap, seed

    def one():
        if case.observed is None:
            return case.model.simulate(value).get_retval(), jnp.zeros(())
        trace, log_weight = case.model.generate(case.observed, value)
        return trace.get_retval(), log_weight

    if modular:
        return seed(modular_vmap(one, axis_size=SAMPLES))(key)
    return jax.vmap(seed(one))(jax.random.split(key, SAMPLES))


def peer_estimate(case, key, value, *, modular, axis):
    """One value's expected losses, with the draws laid along `axis`."""
    outcomes, log_weights = peer_draws(case, key, value, modular=modular)
    losses = jax.vmap(case.losses, out_axes=axis)(outcomes)
    if case.observed is None:
        return losses.mean(axis)
    return jnp.tensordot(jax.nn.softmax(log_weights), losses, (0, axis))


def peer_errors(case, key, value):
    outcomes, log_weights = peer_draws(case, key, value, modular=False)
    losses, weights = jax.vmap(case.losses)(outcomes), jax.nn.softmax(log_weights)
    return jnp.sqrt(weights**2 @ (losses - weights @ losses) ** 2)


def time_peers(case, key, values):
    """The fastest `jit(vmap)` and the fastest loop, of every way to draw and to sum."""
    # `modular_vmap` mixes up the axes of a `repeat` that a latent value feeds.
    ways = [False] if case.observed else [False, True]
    mapped, looped, items = [], [], list(values)
    for modular, axis in itertools.product(ways, (0, 1)):
        estimate = functools.partial(peer_estimate, case, modular=modular, axis=axis)
        whole, body = jax.jit(jax.vmap(estimate, (None, 0))), jax.jit(estimate)
        mapped.append(timed(functools.partial(whole, key, values)))
        looped.append(timed(lambda body=body: [body(key, value) for value in items]))
    return [min(timings, key=lambda timing: timing.warm) for timings in (mapped, looped)]


def time_case(case):
    key, values = jax.random.key(0), jnp.asarray(case.values)
    options = case.options | {"observed": case.observed, "samples": SAMPLES}

    def sweep(key, values):
        return mc.sweep(case.model, values=values, key=key, **options)

    plain = timed(functools.partial(sweep, key, values))
    jitted = timed(functools.partial(jax.jit(sweep), key, values))
    peers = time_peers(case, key, values)
    errors = jax.jit(jax.vmap(functools.partial(peer_errors, case), (None, 0)))(key, values)
    allowed = 5 * np.hypot(errors, plain.result.standard_errors) + 1e-6
    for found in (jitted.result.expected_losses, *(peer.result for peer in peers)):
        assert (abs(np.asarray(found) - plain.result.expected_losses) <= allowed).all(), case.name
    return plain, jitted, *peers


def speed():
    rows, ratios = [], []
    for case in cases():
        plain, jitted, mapped, looped = timings = time_case(case)
        pairs = [(peer.warm, ours.warm) for peer in (mapped, looped) for ours in (jitted, plain)]
        ratios.append([peer / ours for peer, ours in pairs])
        rows.append(
            [
                f"{case.name}, {len(case.values)} values",
                duration(jitted.warm),
                duration(plain.warm),
                *itertools.starmap(versus, pairs),
                " / ".join(duration(timing.cold) for timing in timings),
            ]
        )
    rows.append(["geometric mean", "", "", *map(mean_ratio, zip(*ratios)), ""])
    peers = ("jit(vmap)", "loop, compiled body")
    against = [f"{peer}, against {ours}" for peer in peers for ours in ("jitted", "plain")]
    header = ["model", "jit(mc.sweep)", "plain mc.sweep", *against, "first calls"]
    note = (
        "A plain call traces the model each time. Each peer shares one key among the values, is "
        "the fastest of its ways to draw and to sum, and computes no errors. Its expected losses "
        "agree with ours to five standard errors. First calls: plain, jitted, jit(vmap), loop."
    )
    report(f"Monte-Carlo sweeps, {SAMPLES:,} draws a value", header, rows, note)


def draws():
    days = np.arange(8.0)

    def fresh(key, days):
        return jax.random.uniform(key) < jax.nn.sigmoid((5 - days) / 1.5)

    def sweep(key, samples=None):
        return mc.sweep(fresh, BENTO, days, key=key, samples=samples, states=[True, False])

    keys = jax.random.split(jax.random.key(0), 200)
    adaptive, fixed = jax.lax.map(sweep, keys), jax.lax.map(lambda key: sweep(key, SAMPLES), keys)
    samples, budget = np.asarray(adaptive.samples), SAMPLES * len(days)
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
jax.config.update("jax_enable_x64", False)
def stale(key):
    return jax.random.uniform(key) < 0.1
start()
found = dj.mc.decide(
    stale, [[0, 3], [10, 1]], key=jax.random.key(0), states=[False, True], samples={}
)
assert abs(found.value - 1) < 5 * found.standard_errors[0]
"""


def memory():
    rows = [[f"{n:,}", *in_fresh_process(MEMORY_SCRIPT.format(n))] for n in (10**4, 10**8)]
    report("Memory for the bento", ["draws", "first call", "peak memory of the process"], rows)


def run(parts=("speed", "draws", "errors", "memory")):
    for part in parts:
        if part != "speed" or installed("genjax"):
            {"speed": speed, "draws": draws, "errors": errors, "memory": memory}[part]()
        else:
            print(f"\nMonte Carlo, {part}: not run, since GenJAX is not installed.")


if __name__ == "__main__":
    run(*[sys.argv[1:]] if sys.argv[1:] else [])
