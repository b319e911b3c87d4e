"""Loss functions, each with its own fast way to find the best action."""

from decisionjax.losses._base import Loss
from decisionjax.losses._pinball import absolute, pinball
from decisionjax.losses._recipes import from_utility, regret, tabulate
from decisionjax.losses._squared import squared
from decisionjax.losses._zero_one import zero_one

__all__ = [
    "Loss",
    "absolute",
    "from_utility",
    "pinball",
    "regret",
    "squared",
    "tabulate",
    "zero_one",
]
