"""Solvers for `minimax`. Leave `solver=` out to get the two combined."""

from decisionjax.solvers._ascent import Ascent
from decisionjax.solvers._newton import Newton

__all__ = ["Ascent", "Newton"]
