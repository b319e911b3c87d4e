"""A tour of the three main jobs, on the bundled data."""

import importlib.util
from pathlib import Path
from typing import Any

import jax
import numpy as np
from click import echo

import decisionjax as dj
from decisionjax._cli._problem import read_problem

_DATA = Path(dj.__file__).with_name("data")


def run() -> None:
    digits = read_problem(_DATA / "digits-counts.csv", _DATA / "digits-loss.csv", normalize=True)
    echo("A classifier reads handwritten digits. A misread costs 1 and a referral 0.3.")
    echo("\n1. The Bayes risk under 1,000,000 random mixes of digits")
    priors = np.random.default_rng(0).dirichlet(np.ones(digits.n_states), 1_000_000)
    low, middle, high = np.quantile(dj.sweep(digits, priors), [0, 0.5, 1])
    echo(f"Lowest {low:.4f}, median {middle:.4f}, highest {high:.4f}.")
    echo("\n2. The least-favorable prior, and the rule that is best against it")
    echo(dj.minimax(digits))
    if importlib.util.find_spec("genjax") is None:
        echo('\n3. For the bento, run pip install ".[genjax]" in the project, on Python 3.12.')
    else:
        echo("\n3. Eat the bento or compost it? Expected losses from a GenJAX model of freshness")
        _bento()


def _bento() -> None:
    from genjax import flip, gen

    @gen
    def is_fresh(days: Any) -> Any:
        return flip(jax.nn.sigmoid((5 - days) / 1.5)) @ "fresh"

    found = dj.mc.sweep(
        is_fresh,
        [[0, 3], [10, 1]],
        np.arange(8.0),
        key=jax.random.key(0),
        states=[True, False],
        actions=["eat", "compost"],
        samples=20_000,
    )
    echo(f"day  {'eat':13}  {'compost':13}  decision")
    losses, errors = np.asarray(found.expected_losses), np.asarray(found.standard_errors)
    for day, label in enumerate(found.label):
        cells = [f"{loss:.3f} ± {error:.3f}" for loss, error in zip(losses[day], errors[day])]
        echo(f"{day:3}  {'  '.join(cells)}  {label}")
