"""GenJAX sites at the extremes of their parameters, against SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from samplers import KEY
from scipy import special, stats

from decisionjax import mc

genjax = pytest.importorskip("genjax")
gen, tfd = genjax.gen, genjax.distributions.tfd
own = genjax.tfp_distribution


def means(model, count=1, *, args=(), samples=100_000, **options):
    options |= {"key": KEY, "args": args, "samples": samples, "actions": np.arange(count)}
    return mc.decide(model, lambda x, i: jnp.ravel(x)[i], **options)


def slopes(model, at, count=1, differentiate=jax.jacrev, **options):
    """The derivatives of the outcome's means, or NaN if they are refused."""
    try:
        return differentiate(lambda t: means(model, count, args=(t,), **options).expected_losses)(
            at
        )
    except ValueError as error:
        assert "grad would be wrong" in str(error)
        return np.nan


def assert_distributed(site, args, reference, dtype):
    """Each entry of a site falls below seven of its quantiles as often as it should."""
    cuts = reference.ppf(np.array([0.001, 0.05, 0.3, 0.5, 0.7, 0.95, 0.999])[:, None])
    # Past 2^24, a float32 count stands for all those that round to it.
    cuts = cuts.astype(dtype)
    exact = reference.cdf(cuts.astype(float) + np.spacing(cuts) / 2).ravel()
    model = gen(lambda: (site(*args) @ "x").ravel()[: cuts.shape[1]] <= cuts)
    found = means(model, exact.size).expected_losses
    np.testing.assert_array_less(
        abs(found - exact), 4.5 * np.sqrt(exact * (1 - exact) / 1e5) + 3e-5
    )


RATES = np.array([0.01, 3, 9.9, 10, 300, 1e5, 1e8])
TRIALS = np.array([1, 12, 20, 100, 1e9, 1e9, 1e8, 1e6])
CHANCES = np.array([0.3, 0.9, 0.5, 0.25, 3e-9, 3e-8, 0.25, 1 - 2**-14])
SUCCESSES = np.array([0.2, 5, 2e4, 1e8])


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.slow
def test_poisson_counts_of_any_size(dtype):
    assert_distributed(genjax.poisson, (RATES,), stats.poisson(RATES), dtype)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("site", "args", "reference"),
    [
        (genjax.binomial, (TRIALS, special.logit(CHANCES)), stats.binom(TRIALS, CHANCES)),
        (genjax.negative_binomial, (SUCCESSES, 0.0), stats.nbinom(SUCCESSES, 0.5)),
        (
            genjax.multinomial,
            (1e8, np.log([0.25, 1e-7, 0.125, 0.01, 0.615 - 1e-7])),
            stats.binom(10**8, np.array([0.25, 1e-7, 0.125, 0.01])),
        ),
        (genjax.gamma, (SUCCESSES[:3], 2.0), stats.gamma(SUCCESSES[:3], scale=0.5)),
        (genjax.inverse_gamma, (SUCCESSES[:3], 2.0), stats.invgamma(SUCCESSES[:3], scale=2)),
        (genjax.chi2, (SUCCESSES[:3],), stats.chi2(SUCCESSES[:3])),
        (genjax.weibull, (SUCCESSES[:2], 2.0), stats.weibull_min(SUCCESSES[:2], scale=2)),
        (genjax.beta, (SUCCESSES[:3], 1e3), stats.beta(SUCCESSES[:3], 1e3)),
    ],
    ids=["binomial", "negative", "multinomial", "gamma", "inverse", "chi2", "weibull", "beta"],
)
@pytest.mark.slow
def test_other_families_at_any_size(site, args, reference):
    assert_distributed(site, args, reference, np.float32)


SIZE = 2.0**26
OBSERVATIONS = {
    "poisson": (
        lambda p: genjax.poisson(SIZE * p),
        SIZE / 4,
        lambda p: stats.poisson.logpmf(SIZE / 4, SIZE * p),
    ),
    "binomial": (
        lambda p: genjax.binomial(SIZE, probs=p),
        SIZE / 4,
        lambda p: stats.binom.logpmf(SIZE / 4, SIZE, p),
    ),
    "negative": (
        lambda p: genjax.negative_binomial(3 * SIZE / 4, probs=p),
        SIZE / 4,
        lambda p: stats.nbinom.logpmf(SIZE / 4, 3 * SIZE / 4, 1 - p),
    ),
    "multinomial": (
        lambda p: genjax.multinomial(SIZE, probs=jnp.array([p, 0.5 - p, 0.5])),
        SIZE * np.array([0.25, 0.25, 0.5]),
        lambda p: stats.binom.logpmf(SIZE / 4, SIZE / 2, 2 * p),
    ),
}


@pytest.mark.parametrize("name", OBSERVATIONS)
def test_large_observed_counts_weigh_rightly_in_float32(name):
    site, seen, log_mass = OBSERVATIONS[name]
    near, far = 0.25, 0.25 + 2.0**-14

    @gen
    def model():
        side = genjax.flip(0.5) @ "side"
        site(jnp.where(side, near, far)) @ "count"
        return side

    found = means(model, observed={"count": seen})
    exact = special.expit(log_mass(near) - log_mass(far))
    assert found.value == pytest.approx(exact, abs=0.007)


@pytest.mark.slow
def test_small_concentrations_have_their_slopes(dtype):
    @gen
    def model(t):
        return jnp.array(
            [
                genjax.beta(1.0, 0.4 + t) @ "beta",
                genjax.gamma(t, 1.0) @ "gamma",
                (genjax.dirichlet(jnp.array([t, 0.1, 0.1])) @ "dirichlet")[0],
            ]
        )

    found = slopes(model, 0.1, 3, samples=400_000)
    np.testing.assert_allclose(found, [-1 / 1.5**2, 1, 0.2 / 0.3**2], atol=0.04)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("site", "exact"),
    [
        (lambda t: genjax.gamma(2.0, t), -0.5),
        (lambda t: genjax.inverse_gamma(5.0, t), 0.25),
        (lambda t: genjax.chi2(t / 20), 0.05),
        (lambda t: genjax.weibull(t, t), special.gamma(1.5) * (1 - special.digamma(1.5) / 2)),
        (lambda t: genjax.binomial(30.0, probs=t / 8), 3.75),
        (lambda t: genjax.negative_binomial(t, probs=t / 4), 3),
        (lambda t: genjax.tfp_distribution(tfd.GeneralizedPareto)(t, t, -0.25), 1.8),
        (lambda t: own(tfd.GeneralizedPareto)(0.0, 1.0, t - 2), 1),
        (lambda t: own(tfd.GeneralizedExtremeValue)(0.0, 1.0, t - 2), 0.989056),
        (lambda t: own(tfd.VonMises)(t, 1.0), 1 - np.exp(np.cos(np.pi - 2)) / special.i0(1)),
        (lambda t: own(tfd.TruncatedNormal)(t - 8, 1.0, 0.0, np.inf), stats.truncnorm.var(6, 99)),
        (lambda t: own(tfd.TruncatedNormal)(t - 22, 1.0, 0.0, 9.0), stats.truncnorm.var(20, 29)),
    ],
)
def test_families_have_their_slopes(site, exact):
    found = slopes(gen(lambda t: site(t) @ "x"), 2.0, samples=400_000)
    assert found == pytest.approx(exact, rel=0.04)


@pytest.mark.parametrize(
    ("site", "at", "exact"),
    [
        (genjax.flip, 0.0, 1),
        (genjax.flip, 1.0, 1),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (genjax.flip, 1e-9, 1),
                (genjax.poisson, 0.0, 1),
                (lambda p: genjax.bernoulli(jnp.log(p) - jnp.log1p(-p)), 1e-8, 1),
                (lambda p: genjax.categorical(jnp.log(jnp.array([1 - p, p]) + 1e-12)), 0.0, 1),
                (lambda p: genjax.binomial(5.0, probs=p), 1.0, 5),
                (lambda p: genjax.categorical(jnp.log(jnp.array([1 - p, p]))), 0.0, 1),
            ]
        ),
    ],
)
def test_slopes_at_the_limit_of_a_chance_are_right_or_refused(site, at, exact):
    found = slopes(gen(lambda t: site(t) @ "x"), at, samples=1000)
    assert np.isnan(found) or found == pytest.approx(exact, rel=0.05)


@pytest.mark.slow
def test_a_chance_at_its_limit_inside_a_scan_or_an_observation_is_refused():
    @gen
    def step(t, _):
        return t, genjax.flip(t) @ "x"

    scanned = gen(lambda t: (genjax.Scan(step, genjax.const(3))(t, None) @ "steps")[1])
    assert np.isnan(slopes(scanned, 0.0, samples=100))

    @gen
    def tested(t):
        sick = genjax.flip(0.5) @ "sick"
        genjax.flip(jnp.where(sick, 0.9, t)) @ "positive"
        return sick

    assert np.isnan(slopes(tested, 0.0, observed={"positive": True}, samples=100))
    found = slopes(tested, 0.0, observed={"positive": False})
    assert found == pytest.approx(0.1 / 1.1**2, rel=0.03)


def test_a_saturated_sigmoid_is_no_boundary():
    @gen
    def model(t):
        x = genjax.normal(0.0, 1.0) @ "x"
        return genjax.flip(jax.nn.sigmoid(20 * x + t)) @ "y"

    assert slopes(model, 0.0) == pytest.approx(0.0199, abs=0.002)


def test_an_observed_moving_support_is_refused():
    @gen
    def model(t):
        x = genjax.normal(0.0, 3.0) @ "x"
        genjax.uniform(x - t, x + t) @ "y"
        return x**2

    assert np.isnan(slopes(model, 1.0, observed={"y": 0.0}, samples=1000))


@pytest.mark.slow
def test_a_hierarchy_has_its_first_and_second_derivatives():
    @gen
    def model(t):
        x = genjax.normal(t, 1.0) @ "x"
        genjax.normal(x, t) @ "y"
        return x

    # The posterior mean is t^3 / (1 + t^2).
    options = {"observed": {"y": 0.0}, "samples": 400_000}
    assert slopes(model, 1.0, **options) == pytest.approx(1, abs=0.03)
    assert slopes(model, 1.0, 1, jax.hessian, **options) == pytest.approx(0.5, abs=0.06)
    kinked = gen(lambda t: genjax.laplace(t, 1.0) @ "x")
    assert np.isnan(slopes(kinked, 1.0, 1, jax.hessian, samples=100))


@pytest.mark.parametrize(
    ("family", "args", "mean"),
    [
        (tfd.GeneralizedExtremeValue, (0.0, 1.0, -0.2), stats.genextreme(0.2).mean()),
        (tfd.GeneralizedPareto, (0.0, 1.0, -0.2), 1 / 1.2),
        pytest.param(tfd.GeneralizedNormal, (0.0, 1.0, 1.0), 0, marks=pytest.mark.slow),
    ],
)
def test_a_parameter_is_judged_by_its_family(family, args, mean):
    site = genjax.tfp_distribution(family)
    assert means(site, args=args).value == pytest.approx(mean, abs=0.02)
    with pytest.raises(ValueError, match="invalid parameters"):
        means(site, args=(0.0, -1.0, args[2]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [
        lambda: tfd.Zipf(1.0),
        lambda: tfd.Gamma(0.0, 1.0),
        lambda: tfd.Poisson(-1.0),
        lambda: tfd.Binomial(5.0, probs=1.5),
        lambda: tfd.Triangular(0.0, 1.0, 2.0),
        lambda: tfd.MixtureSameFamily(tfd.Categorical([0.0, 0.0]), tfd.Normal(0.0, [1.0, -1.0])),
    ],
)
def test_invalid_families_are_refused(build):
    with pytest.raises(ValueError, match="invalid parameters"):
        means(genjax.tfp_distribution(build), samples=8)


def test_boolean_keywords_stay_boolean():
    @gen
    def model():
        return genjax.normal(1, 0, validate_args=False, allow_nan_stats=True) @ "x"

    assert means(model, samples=8).value == 1


def test_truncated_normals_far_out(dtype):
    low = np.array([-1, 5, 5.5, -20, 6, 20, 100, -np.inf, 2])
    high = np.array([2, 20, 20, -6, np.inf, 20.1, 200, np.inf, 2.01])
    site = own(lambda: tfd.TruncatedNormal(dtype(0), dtype(1), dtype(low), dtype(high)))
    assert_distributed(site, (), stats.truncnorm(low, high), dtype)


@pytest.mark.slow
def test_counts_that_the_library_draws_badly():
    @gen
    def model():
        first = genjax.zipf(1.1) @ "rank" == 1
        spread = own(tfd.Skellam)(1e6, 3e6) @ "difference" + 2e6
        listed = own(lambda: tfd.FiniteDiscrete(jnp.array([1.0, 4]), probs=jnp.array([0.75, 0.25])))
        return jnp.array([first, spread**2, listed() @ "listed"])

    found = means(model, 3)
    error = abs(found.expected_losses - np.array([1 / special.zeta(1.1), 4e6, 1.75]))
    assert (error < 4 * found.standard_errors).all()


def test_student_draws_at_any_degrees_of_freedom():
    df = np.array([0.7, 3, 30, 1e5, np.inf])
    site = own(lambda: tfd.StudentT(np.float32(df), 1.0, 2.0))
    assert_distributed(site, (), stats.t(df, 1, 2), np.float32)


def test_a_large_offset_does_not_swallow_the_noise():
    for args, model in [
        ((1.7e9,), gen(lambda t: abs(genjax.normal(t, 10.0) @ "x" - t))),
        ((), gen(lambda: abs(genjax.normal(1.7e9, 10.0) @ "x" - 1.7e9))),
    ]:
        assert means(model, args=args).value == pytest.approx(10 * (2 / np.pi) ** 0.5, rel=0.02)
