"""A primal-dual interior-point method for the game between nature and a statistician.

Nature picks `prior = base + x` from a polytope and the statistician picks a plan. At the solution,

    risk(plan) + z - (multipliers of the caps) - rows.T @ multipliers = 0,    x * z = 0,

and the plan is a Bayes rule for the prior. The plan's part of each Newton system is eliminated one
observation at a time, which leaves `factor.T @ factor + diagonal` over the states.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from decisionjax._arrays import divide, dot

MAX_STEPS = 120
import os
P = lambda k, d: float(os.environ.get(k, d))


class Polytope(NamedTuple):
    """`0 <= x <= caps` and `rows @ x == limits`, save that the last rows are inequalities."""

    base: Float[Array, " state"]
    caps: Float[Array, " state"] | None
    rows: Float[Array, "row state"]  # The first is all ones.
    limits: Float[Array, " row"]
    n_inequalities: int

    @staticmethod
    def simplex(n_states: int) -> "Polytope":
        return Polytope(jnp.zeros(n_states), None, jnp.ones((1, n_states)), jnp.ones(1), 0)


class Pairs(NamedTuple):
    """Positive variables whose products vanish at the solution."""

    ours: Array  # Probabilities of choices, and multipliers.
    theirs: Array  # Regrets of choices, and nature's distances to its bounds.


class Linearised(NamedTuple):
    """A plan near the current point: `Δrisk = (push(target) - factor @ Δx) @ factor`."""

    risk: Float[Array, " state"]
    factor: Float[Array, "freedom state"]
    push: Callable[[Array], Array]
    move: Callable[[Array], Array]  # The change of the plan's variables for a solved `push`.


class Menu(NamedTuple):
    """A lottery over a few choices at each observation."""

    losses: Float[Array, "choice observation state"]  # Loss × likelihood.
    tilt: Float[Array, "choice observation"]  # Costs that do not depend on nature's choice.

    @property
    def n_pairs(self) -> int:
        return self.tilt.size

    def costs(self, prior: Array) -> Array:
        return dot(self.losses, prior) + self.tilt

    def risk(self, plan: Array) -> Array:
        return dot(plan.ravel(), lax.collapse(self.losses, 0, 2))

    def start(self, prior: Array) -> Pairs:
        costs = self.costs(prior)
        regrets = costs - costs.min(0)
        # The harmonic mean ignores choices that are absurdly bad.
        typical = costs.min(0) + divide((regrets > 0).sum(0), divide(1, regrets).sum(0))
        typical += P("FL", 10) * typical.mean() + 1e-200
        regrets += P("ST", 1) * typical
        return Pairs((1 / regrets / (1 / regrets).sum(0)).ravel(), regrets.ravel())

    def plan(self, prior: Array, ours: Array) -> Array:
        plan = ours.reshape(self.tilt.shape)
        return plan / plan.sum(0)

    def linearise(self, prior: Array, pairs: Pairs) -> Linearised:
        plan, regrets = (part.reshape(self.tilt.shape) for part in pairs)
        # Probabilities sum to 1, so an observation has one freedom fewer than it has choices.
        # A Householder reflection gives a basis for them: choices 1, 2, ... against one `blend`.
        roots = jnp.sqrt(plan / regrets)
        unit = roots * lax.rsqrt((plan / regrets).sum(0))
        blend = (unit**2).at[0].add(unit[0]) / (1 + unit[0])
        centre = (blend[..., None] * self.losses).sum(0)
        factor = lax.collapse(roots[1:, :, None] * (self.losses[1:] - centre), 0, 2)

        def push(target: Array) -> Array:
            wanted = target.reshape(plan.shape) / plan
            return (roots[1:] * (wanted[1:] - (blend * wanted).sum(0))).ravel()

        def move(solved: Array) -> Array:
            steps = roots[1:] * solved.reshape(roots[1:].shape)
            return (jnp.pad(steps, ((1, 0), (0, 0))) - blend * steps.sum(0)).ravel()

        return Linearised(self.risk(plan), factor, push, move)


class Means(NamedTuple):
    """The posterior mean at each observation, which needs no variables of its own."""

    masses: Float[Array, "observation state"]  # Weight × likelihood.
    targets: Float[Array, "coordinate state"]
    # Masses and first moments that do not depend on nature's choice.
    tilt: Float[Array, "1+coordinate observation"]

    @property
    def n_pairs(self) -> int:
        return 0

    def start(self, prior: Array) -> Pairs:
        return Pairs(prior[:0], prior[:0])

    def _moments(self, prior: Array) -> tuple[Array, Array]:
        mass = dot(self.masses, prior) + self.tilt[0]
        first = (self.masses * (self.targets * prior)[:, None]).sum(2) + self.tilt[1:]
        return mass, divide(first, mass)

    def plan(self, prior: Array, ours: Array) -> Array:
        return self._moments(prior)[1]

    def risk(self, plan: Array) -> Array:
        return (self.masses * (self.targets[:, None] - plan[..., None]) ** 2).sum((0, 1))

    def linearise(self, prior: Array, pairs: Pairs) -> Linearised:
        mass, means = self._moments(prior)
        errors = self.targets[:, None] - means[..., None]
        factor = lax.collapse(divide(2**0.5, jnp.sqrt(mass))[:, None] * self.masses * errors, 0, 2)
        return Linearised(self.risk(means), factor, lambda _: jnp.zeros(()), lambda _: pairs.ours)


class Found(NamedTuple):
    prior: Float[Array, " state"]
    plan: Any
    multipliers: Float[Array, " row"]
    solved: Array
    steps: Array
    gaps: Float[Array, " step"]  # The method's own estimate of the gap before each step.


Solve = Callable[[Array], Array]  # Right-hand sides and solutions are rows.


def _from_root(lower: Array) -> Solve:
    solve = functools.partial(lax.linalg.triangular_solve, lower, lower=True, left_side=True)
    return lambda rows: solve(solve(rows.T), transpose_a=True).T


def _inverse(matrix: Array, ridge: Array) -> Solve:
    if len(matrix) == 1:
        return lambda rows: rows / matrix[0, 0]
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    return _from_root(lax.linalg.cholesky(matrix * (1 + ridge * identity), symmetrize_input=False))


def _state_solver(factor: Array, diagonal: Array, ridge: Array, careful: bool) -> Solve:
    """Solve with `factor.T @ factor + diag(diagonal)`, through the smaller of its two sides."""
    n_freedoms, n_states = factor.shape
    if n_freedoms == 0:
        return lambda rows: rows / diagonal
    if careful:
        # Squaring the factor loses the directions in which the Bayes risk is nearly flat.
        held = diagonal + P("QR", 1e-6) * ridge * (factor**2).sum(0)
        stacked = jnp.concatenate([factor, jnp.diag(jnp.sqrt(held))])
        return _from_root(jnp.linalg.qr(stacked, mode="r").T)
    if 2 * n_freedoms > n_states or n_states < P("WB", 128):
        return _inverse(dot(factor.T, factor) + jnp.diag(diagonal), ridge)
    # Woodbury's identity cancels as the diagonal vanishes, so the diagonal is held up.
    inverse = 1 / (diagonal + P("WR", 30) * ridge * (factor**2).sum(0))
    scaled = factor * inverse
    inner = _inverse(dot(scaled, factor.T) + jnp.eye(n_freedoms, dtype=factor.dtype), ridge / 10)

    def rough(rows: Array) -> Array:
        return rows * inverse - dot(inner(dot(scaled, rows.T).T), scaled)

    def refined(rows: Array) -> Array:
        first = rough(rows)
        return first + rough(rows - first / inverse - dot(dot(factor, first.T).T, factor))

    return refined


class _Point(NamedTuple):
    pairs: Pairs  # The plan's, then those of x >= 0, of the caps and of the inequalities.
    multipliers: Array  # Of the equalities.


class _Loop(NamedTuple):
    point: _Point
    ridge: Array
    steps: Array
    gaps: Array
    patience: Array  # Steps left in which to mend the equations, once the gap has closed.


def interior_point(
    block: Menu | Means | None,
    floor: Float[Array, " state"],
    polytope: Polytope,
    precision: Any,
    max_steps: Any = MAX_STEPS,
    enough: Any = 0.0,
    careful: bool = False,
) -> Found:
    """Solve until the gap is under `precision` times the value, or under `enough`."""
    base, caps, rows, limits, n_inequalities = polytope
    n_states, n_equalities = len(floor), len(rows) - n_inequalities
    sizes = [block.n_pairs if block else 0, n_states, 0 if caps is None else n_states]
    ends = np.cumsum([0, *sizes, n_inequalities])
    plans, states, capped, slacks = (slice(a, b) for a, b in zip(ends, ends[1:]))

    def linearise(point: _Point) -> Linearised:
        own = Pairs(point.pairs.ours[plans], point.pairs.theirs[plans])
        if block is None:
            return Linearised(0 * floor, rows[:0], lambda _: jnp.zeros(()), lambda _: own.ours)
        return block.linearise(base + point.pairs.theirs[states], own)

    def start() -> _Point:
        share = jnp.ones_like(floor) if caps is None else caps
        x = limits[0] * share / share.sum()
        own = block.start(base + x) if block else Pairs(x[:0], x[:0])
        risk = floor + (block.risk(block.plan(base + x, own.ours)) if block else 0)
        level = risk.max() + P("LV", 1) * risk.mean() + 1e-200
        z = level - risk
        ours, theirs = [own.ours, z], [own.theirs, x]
        if caps is not None:
            ours, theirs = [own.ours, z + level, level + 0 * z], [own.theirs, x, caps]
        room = jnp.ones(n_inequalities)
        ours, theirs = [*ours, level * room / n_states], [*theirs, room]
        multipliers = jnp.zeros(n_equalities).at[0].set(level)
        return _Point(Pairs(jnp.concatenate(ours), jnp.concatenate(theirs)), multipliers)

    first = start()
    # Each product shrinks in proportion to its first value, so units and masses do not matter.
    weights = first.pairs.ours * first.pairs.theirs
    weights = weights / weights.sum()
    weights = jnp.maximum(weights, 1e-6 / len(weights))

    def step(loop: _Loop) -> _Loop:
        (ours, theirs), equalities = loop.point
        x, local = theirs[states], linearise(loop.point)
        ratios, risk = ours / theirs, local.risk + floor
        residual = risk + ours[states] - dot(jnp.concatenate([equalities, ours[slacks]]), rows)
        row_residual = limits - dot(rows, x) - jnp.pad(theirs[slacks], (n_equalities, 0))
        diagonal = ratios[states]
        if caps is not None:
            cap_residual = caps - x - theirs[capped]
            residual += ratios[capped] * cap_residual - ours[capped]
            diagonal += ratios[capped]
        solve = _state_solver(local.factor, diagonal, loop.ridge, careful)
        solved_rows = solve(rows)
        border = (rows[:, None] * solved_rows).sum(2)
        if len(rows) > 1:
            border += jnp.diag(jnp.pad(1 / ratios[slacks], (n_equalities, 0)) + 1e-100)
        solve_border = _inverse(border, loop.ridge)
        products = ours * theirs
        gap, value = products.sum(), dot(base + x, risk)
        miss = jnp.abs(residual).max()
        goal = jnp.maximum(precision * value, enough)

        def direction(target: Array) -> _Point:
            """The Newton step that changes the pairs' products by `target`."""
            quotient = target / theirs
            pushed = local.push(target[plans])
            right = residual + quotient[states] + (dot(pushed, local.factor) if sizes[0] else 0)
            if caps is not None:
                right -= quotient[capped]
            wanted = row_residual - jnp.pad(target[slacks] / ours[slacks], (n_equalities, 0))
            free = solve(right[None])[0]
            change = solve_border((dot(rows, free) - wanted)[None])[0]
            if len(rows) == 1:
                dx = free - change * solved_rows[0]
            else:  # Dependent rows cancel, which does harm after the solve but not before it.
                dx = solve((right - dot(change, rows))[None])[0]
            d_plan, d_rows = local.move(pushed - dot(local.factor, dx)), change[n_equalities:]
            d_bounds = dx if caps is None else jnp.concatenate([dx, cap_residual - dx])
            bounds = slice(states.start, capped.stop)
            d_ours = [d_plan, quotient[bounds] - ratios[bounds] * d_bounds, d_rows]
            d_theirs = [(target[plans] - theirs[plans] * d_plan) / ours[plans], d_bounds]
            d_theirs.append((target[slacks] - theirs[slacks] * d_rows) / ours[slacks])
            pairs = Pairs(jnp.concatenate(d_ours), jnp.concatenate(d_theirs))
            return _Point(pairs, change[:n_equalities])

        def lengths(change: Pairs, fraction: Any) -> tuple[Array, Array]:
            steepest = jnp.stack([(-change.ours / ours).max(), (-change.theirs / theirs).max()])
            if isinstance(block, Means):
                steepest = jnp.full(2, steepest.max())
            reach = fraction / jnp.maximum(steepest, fraction)
            return reach[0], reach[1]

        def predict_or_correct(_: Any, state: tuple[Array, _Point]) -> tuple[Array, _Point]:
            # Mehrotra: see how far a step with no centring gets, then centre to match.
            change = direction(state[0])
            our_length, their_length = lengths(change.pairs, 1.0)
            left = (ours + our_length * change.pairs.ours) * (theirs + their_length * change.pairs.theirs)
            centring = jnp.clip((left.sum() / gap) ** P("EX", 3), P("MC", 1e-8), 1)
            second_order = change.pairs.ours * change.pairs.theirs
            aim = jnp.maximum(centring * gap, goal / 4)
            if isinstance(block, Means):
                aim = jnp.maximum(aim, jnp.minimum(0.3 * miss, gap * P("UP", 1)))
                second_order *= jnp.minimum(1, our_length * P("TR", 1)) ** 2 * (miss < 1 * gap)
            return aim * weights - products - second_order, change

        _, change = lax.fori_loop(0, 2, predict_or_correct, (-products, loop.point))
        # Long steps are a sign of the end, where it is safe to go closer to the boundary.
        shortest = jnp.minimum(*lengths(change.pairs, 1.0))
        our_length, their_length = lengths(change.pairs, P("F0", 0.9) + (P("FR", 0.999) - P("F0", 0.9)) * shortest)
        moved = _Point(
            Pairs(ours + our_length * change.pairs.ours, theirs + their_length * change.pairs.theirs),
            equalities + our_length * change.multipliers,
        )
        new_gap = (moved.pairs.ours * moved.pairs.theirs).sum()
        sound = jnp.isfinite(new_gap)
        done = (gap <= goal) & (miss <= jnp.maximum(goal, P("MS", 1e-11) * value))
        failed = ~sound & (loop.ridge > 1e-9)
        return _Loop(
            jax.tree.map(functools.partial(jnp.where, sound & ~done), moved, loop.point),
            jnp.where(sound, loop.ridge, 30 * loop.ridge),  # The factorisation failed.
            loop.steps + 1,
            loop.gaps.at[loop.steps].set(gap),
            jnp.where(done, -1, jnp.where(failed, 0, loop.patience - (gap <= goal))),
        )

    def unfinished(loop: _Loop) -> Array:
        return (loop.patience > 0) & (loop.steps < jnp.minimum(max_steps, MAX_STEPS))

    ridge = jnp.asarray(P("RG", 1e-15) * np.sqrt(n_states), floor.dtype)
    loop = _Loop(first, ridge, jnp.int32(0), jnp.full(MAX_STEPS, jnp.nan), jnp.int32(4))
    ((ours, theirs), equalities), _, steps, gaps, patience = lax.while_loop(unfinished, step, loop)
    prior = base + theirs[states]
    plan = block.plan(prior, ours[plans]) if block else None
    return Found(prior, plan, jnp.concatenate([equalities, ours[slacks]]), patience < 0, steps, gaps)
