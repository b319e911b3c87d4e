"""Pictures. Each takes `ax=None` and returns the matplotlib `Axes` that it drew on."""

try:
    import matplotlib  # noqa: F401
except ImportError:
    raise ImportError('plots need matplotlib: in the project, run pip install ".[plot]"') from None

from decisionjax.plot._bayes import risk_path, risk_triangle
from decisionjax.plot._mc import expected_losses, reward_rate
from decisionjax.plot._rules import gap, prior_and_risk, risk_curves, rule_map

__all__ = [
    "expected_losses",
    "gap",
    "prior_and_risk",
    "reward_rate",
    "risk_curves",
    "risk_path",
    "risk_triangle",
    "rule_map",
]
