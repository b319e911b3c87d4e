"""What GenJAX's distributions do not declare: their supports and valid parameters.

Every function takes the TensorFlow Probability distribution behind a site.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from decisionjax.mc import _noise


def _whole(x: Array, most: Any = jnp.inf) -> Array:
    return (x >= 0) & (x <= most) & (x == jnp.floor(x))


def _sums_to_one(x: Array) -> Array:
    return abs(x.sum(-1, keepdims=True) - 1) < 1e-4


# The largest value of each entry, for families that have one and count up from 0.
_LARGEST: dict[str, Callable[[Any], Any]] = {
    "Bernoulli": lambda d: 1,
    "Categorical": lambda d: d.logits_parameter().shape[-1] - 1,
    "Binomial": lambda d: d.total_count,
    "BetaBinomial": lambda d: d.total_count,
    "Multinomial": lambda d: d.total_count[..., None],
}
# Families whose support does not move with a continuous parameter.
_SUPPORT: dict[str, Callable[[Any, Array], Array]] = {
    **dict.fromkeys(_LARGEST, lambda d, x: _whole(x, _LARGEST[family(d)](d))),
    **dict.fromkeys(("Poisson", "Geometric", "NegativeBinomial"), lambda d, x: _whole(x)),
    **dict.fromkeys(("Exponential", "Gamma", "Chi2", "HalfNormal", "Weibull"), lambda d, x: x >= 0),
    **dict.fromkeys(("LogNormal", "InverseGamma"), lambda d, x: x > 0),
    **dict.fromkeys(
        (
            *("Normal", "StudentT", "Laplace", "Cauchy", "Logistic", "Gumbel"),
            *("MultivariateNormalFullCovariance", "MultivariateNormalDiag"),
            "MultivariateNormalTriL",
        ),
        lambda d, x: jnp.isfinite(x),
    ),
    "Multinomial": lambda d, x: _whole(x) & (x.sum(-1) == d.total_count)[..., None],
    "Zipf": lambda d, x: _whole(x - 1),
    "Beta": lambda d, x: (x >= 0) & (x <= 1),
    "Dirichlet": lambda d, x: (x >= 0) & _sums_to_one(x),
}
_VALID: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("scale", "scale_diag", "rate", "total_count"), lambda value: value >= 0),
    **dict.fromkeys(
        ("concentration", "concentration0", "concentration1", "df"), lambda value: value > 0
    ),
    "probs": lambda value: (value >= 0) & (value <= 1),
    "power": lambda value: value > 1,
}
_VALID_TOGETHER: dict[str, Callable[[Any], Any]] = {
    "Uniform": lambda d: d.low <= d.high,
    "Categorical": lambda d: jnp.isfinite(d.probs_parameter()),
    "Binomial": lambda d: _whole(d.total_count),
    "Multinomial": lambda d: _whole(d.total_count)[..., None] & _sums_to_one(d.probs_parameter()),
    "MultivariateNormalFullCovariance": lambda d: jnp.isfinite(d.stddev()),
}


def family(d: Any) -> str:
    return type(d).__name__


def _unwrapped(d: Any) -> Any:
    return _unwrapped(d.distribution) if family(d) in ("Independent", "Sample") else d


def shape(d: Any) -> tuple[int, ...]:
    return (*d.batch_shape, *d.event_shape)


def valid(d: Any) -> Array:
    """Whether the parameters define a distribution."""
    d = _unwrapped(d)
    checks = [
        _VALID.get(name, lambda value: value == value)(value)
        for name, value in d.parameters.items()
        if isinstance(value, jax.Array)
    ]
    checks.append(_VALID_TOGETHER.get(family(d), lambda d: True)(d))
    return functools.reduce(jnp.logical_and, map(jnp.all, checks))


def in_support(d: Any, value: Array) -> Array:
    """False where the value is impossible. Other families say so through their density."""
    d = _unwrapped(d)
    inside = _SUPPORT.get(family(d), lambda d, x: True)(d, value)
    return jnp.all(jnp.isfinite(value) & inside)


def size(d: Any) -> Array:
    """How many values each entry can take, counting from 0; 0 if there is no such limit."""
    d = _unwrapped(d)
    largest = _LARGEST.get(family(d), lambda d: -1)(d)
    return jnp.max(jnp.asarray(largest)).astype(jnp.int32) + 1


def has_score(d: Any) -> bool:
    """Whether gradients go through the density. Where the support may move, they cannot."""
    return family(_unwrapped(d)) in _SUPPORT or "NOT_" in repr(d.reparameterization_type)


def log_density(d: Any, value: Array) -> Array:
    if family(d) == "Bernoulli" and d.probs is not None:
        # The library's form has a NaN gradient at 0 and 1, even for the certain outcome.
        chance = jnp.where(value, d.probs, 1 - d.probs)
        possible = jax.lax.stop_gradient(chance) > 0
        return jnp.where(possible, jnp.log(jnp.where(possible, chance, 1)), -jnp.inf).sum()
    return jnp.sum(d.log_prob(value))


def draw(d: Any, stream: Array, index: Array) -> Array:
    """One draw. The commonest families transform noise that a whole sweep then shares."""
    real = jnp.result_type(float)
    match family(d):
        case "Bernoulli":
            chance = d.probs_parameter()
            return (_noise.uniform(stream, index, shape(d), real) < chance).astype(d.dtype)
        case "Categorical":
            below = jnp.cumsum(d.probs_parameter(), axis=-1)
            level = _noise.uniform(stream, index, shape(d), real) * below[..., -1]
            return (below[..., :-1] <= level[..., None]).sum(-1, dtype=d.dtype)
        case "Normal":
            return d.loc + d.scale * _noise.normal(stream, index, shape(d), d.dtype)
        case "LogNormal":
            return jnp.exp(draw(d.distribution, stream, index))
        case "HalfNormal":
            return d.scale * abs(_noise.normal(stream, index, shape(d), d.dtype))
        case "Uniform":
            return d.low + (d.high - d.low) * _noise.uniform(stream, index, shape(d), d.dtype)
        case "Exponential":
            return -jnp.log(_noise.uniform(stream, index, shape(d), d.dtype)) / d.rate
    return d.sample(seed=jax.random.fold_in(stream, index))
