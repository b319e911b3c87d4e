"""An interior-point method, on plain arrays."""

from decisionjax._interior.blocks import Means, Menu
from decisionjax._interior.method import MAX_STEPS, Polytope, interior_point

__all__ = ["MAX_STEPS", "Means", "Menu", "Polytope", "interior_point"]
