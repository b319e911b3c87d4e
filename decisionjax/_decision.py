"""A chosen action with its loss."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from jaxtyping import Array, Float

from decisionjax._display import Displayed
from decisionjax._pytree import pytree, static


@pytree
class Decision(Displayed):
    """The best action, for one question or a batch of them.

    Attributes:
        action: The action's index, or the number itself where actions are real. Bad traced
            input gives the index -1.
        value: That action's loss under the criterion.
        expected_losses: Every action's loss under the criterion; None for real actions.
        actions: The actions' labels, if they have any.
    """

    action: Array
    value: Float[Array, "..."]
    expected_losses: Float[Array, "... action"] | None
    actions: tuple[Hashable, ...] | None = static()

    @property
    def label(self) -> Any:
        """The action's label, looked up on the host; a NumPy array of them for a batch."""
        action = np.asarray(self.action)
        if self.actions is None:
            return action.item() if action.ndim == 0 else action
        # The extra entry answers the index -1.
        return np.fromiter((*self.actions, None), dtype=object)[action]
