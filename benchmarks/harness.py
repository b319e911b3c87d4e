"""Timing and reporting shared by every benchmark."""

import importlib.util
import statistics
import time
from typing import Any, NamedTuple

import jax


class Timing(NamedTuple):
    cold: float
    warm: float
    result: Any


def once(call):
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - start, result


def timed(call, seconds=0.6):
    """The first call's time, and the best of the repeats that fit in `seconds`."""
    time.sleep(0.15)  # Lets the previous library's spinning threads go to sleep.
    cold, result = once(call)
    repeats = [once(call)[0]]
    while sum(repeats) < seconds and len(repeats) < 2000:
        repeats.append(once(call)[0])
    return Timing(cold, min(repeats), result)


def installed(package):
    return importlib.util.find_spec(package) is not None


def duration(seconds):
    if seconds is None:
        return "not run"
    for limit, scale, unit in ((1e-3, 1e6, "µs"), (1, 1e3, "ms")):
        if seconds < 0.9995 * limit:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.3g} s"


def versus(peer, ours):
    """A peer's time, and how many times ours it is."""
    return "not run" if peer is None else f"{duration(peer)} ({times(peer / ours)})"


def times(ratio):
    return f"{ratio:.0f}×" if ratio >= 20 else f"{ratio:.1f}×" if ratio >= 1 else f"{ratio:.2f}×"


def mean_ratio(ratios):
    ratios = list(ratios)
    return times(statistics.geometric_mean(ratios)) if ratios else "not run"


def report(title, header, rows, note=""):
    """Print one Markdown table."""
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    if note:
        print(f"\n{note}")
    print(end="", flush=True)
