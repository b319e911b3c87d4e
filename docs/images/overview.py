"""Draws overview.png, beside this file."""

from importlib.resources import files
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import decisionjax as dj

data = files("decisionjax") / "data"
counts, loss = (
    pd.read_csv(data / f"digits-{name}.csv", index_col=0) for name in ("counts", "loss")
)
digits = dj.Problem(counts, loss, normalize=True)
solution = dj.minimax(digits)
bento = dj.Problem(
    [[0.8, 0.2], [0.2, 0.8]],
    [[0, 3], [10, 1]],
    states=["fresh", "stale"],
    observations=["fine", "off"],
    actions=["eat", "compost"],
)

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 3.2), layout="constrained")
dj.plot.risk_path(bento, ax=left).set_title("Eat the bento, after a sniff?")
rules = {"Bayes, even mix": dj.bayes_rule(digits, np.full(10, 0.1)), "minimax": solution.rule}
dj.plot.risk_curves(digits, rules, solution, ax=right)
right.set(title="Read a digit, or refer it?", xlabel="true digit")
figure.savefig(Path(__file__).with_suffix(".png"), dpi=90)
