"""A decision made from draws, with its error."""

from jaxtyping import Array, Bool, Float, Int

from decisionjax._decision import Decision
from decisionjax._pytree import pytree, static


@pytree
class Estimate(Decision):
    """A `Decision` whose expected losses are Monte-Carlo estimates.

    Attributes:
        standard_errors: One for each of `expected_losses`; for a real action, that of `value`.
        samples: The number of draws behind the estimate.
        effective_samples: The number of independent, unweighted draws that they are worth.
        settled: Whether the action is separated from the rest at the confidence asked for.
        perfect_information: The expected loss saved by learning the outcome before acting (EVPI).
        guaranteed: Whether that confidence is proved, as for a table with independent, unweighted
            draws. Otherwise it is approximate.
    """

    standard_errors: Float[Array, "..."]
    samples: Int[Array, "..."]
    effective_samples: Float[Array, "..."]
    settled: Bool[Array, "..."]
    perfect_information: Float[Array, "..."]
    guaranteed: bool = static()
