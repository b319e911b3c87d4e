"""The default solver: ascent finds the states and choices that matter, and Newton finishes."""

import dataclasses
import functools
from typing import Any, ClassVar

from decisionjax._arrays import namespace, on_host
from decisionjax._interior import P
from decisionjax.solvers._ascent import Ascent, ascend
from decisionjax.solvers._game import Game, Progress, when
from decisionjax.solvers._newton import MAX_FACTOR_ENTRIES, Newton, Size, carefully, refine

# Below this much work a step, solving the whole problem takes less time than compiling the rest.
_SMALL_WORK = P("SW", 6e7)
# Above this much, ascent gets a real chance to meet a loose tolerance alone.
_LARGE_WORK = 1e10


def _sizes(game: Game) -> list[Size]:
    """Working sets to try in turn, ending with the largest that fits."""
    whole, n_observations = Size.whole(game), game.experiment.shape[1]
    states = whole.states if game.priors.is_restricted else P("S0", 256)
    choices = whole.choices if game.loss.smooth else P("K0", 3) + -(-4 * min(states, whole.states) // n_observations)
    sizes = []
    while True:
        size = Size(int(states) if 2 * states < whole.states else whole.states, int(choices) if 2 * choices <= whole.choices else whole.choices)
        if 3 * size.work(n_observations) > whole.work(n_observations):
            size = whole
        if size.entries(n_observations) > MAX_FACTOR_ENTRIES:
            return sizes
        sizes.append(size)
        if size == whole:
            return sizes
        states, choices = 3 * states, 3 * choices


@dataclasses.dataclass(frozen=True)
class Combined:
    default_tol: ClassVar[float | None] = None

    def solve(self, game: Game, max_steps: Any) -> Progress:
        whole, n_observations = Size.whole(game), game.experiment.shape[1]
        sizes = _sizes(game)
        if whole.work(n_observations) <= _SMALL_WORK or sizes == [whole]:
            return Newton().solve(game, max_steps)
        if not sizes:
            return Ascent().solve(game, max_steps)
        max_steps = 10**6 if max_steps is None else max_steps
        is_large = sizes[0].work(n_observations) > _LARGE_WORK
        warm_up = namespace(max_steps).minimum(max_steps, 3000 if is_large else int(P("WU", 200)))
        progress = ascend(game, None, warm_up)
        for size in sizes:
            stage = functools.partial(refine, game, size=size, rounds=int(P("RO", 6)), max_steps=max_steps)
            so_far = on_host(progress)
            progress = when(~(so_far.converged if is_large else so_far.is_final), stage, progress)
        return carefully(game, progress, sizes[-1], max_steps)
