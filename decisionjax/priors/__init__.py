"""Batches of priors for sweeps, and sets of priors for `minimax` and `worst_case`."""

from decisionjax.priors._batches import grid, path
from decisionjax.priors._linear import linear
from decisionjax.priors._sets import PriorSet, box, contaminated

__all__ = ["PriorSet", "box", "contaminated", "grid", "linear", "path"]
