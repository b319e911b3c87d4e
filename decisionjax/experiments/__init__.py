"""Likelihoods of standard experiments, built in log space and differentiable."""

from decisionjax.experiments._base import Experiment
from decisionjax.experiments._counts import binomial, hypergeometric, multinomial, poisson
from decisionjax.experiments._normal import normal
from decisionjax.experiments._product import product
from decisionjax.experiments._tables import from_log

__all__ = [
    "Experiment",
    "binomial",
    "from_log",
    "hypergeometric",
    "multinomial",
    "normal",
    "poisson",
    "product",
]
