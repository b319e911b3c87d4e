"""GenJAX models, with each of GenJAX's silent faults."""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import decisionjax as dj
from decisionjax import mc

genjax = pytest.importorskip("genjax")
Cond, Scan, const, gen = genjax.Cond, genjax.Scan, genjax.const, genjax.gen
flip, normal, tfd = genjax.flip, genjax.normal, genjax.distributions.tfd

KEY = jax.random.key(0)
BENTO = np.array([[0.0, 3.0], [10.0, 1.0]])
FRESH = [True, False]


@gen
def bento(days):
    return flip(jax.nn.sigmoid((5 - days) / 1.5)) @ "fresh"


@gen
def sniffed(belief):
    fresh = flip(belief) @ "fresh"
    flip(jnp.where(fresh, 0.2, 0.8)) @ "sniff"
    return fresh


@gen
def reading(mean):
    return normal(mean, 1.0) @ "y"


def means(model, count, **options):
    """The estimate whose expected losses are the means of the outcome's entries."""
    options = {"key": KEY, "samples": 30_000} | options
    return mc.decide(model, lambda x, i: jnp.ravel(x)[i], actions=np.arange(count), **options)


def assert_means(model, expected, **options):
    found = means(model, np.size(expected), **options)
    error = abs(found.expected_losses - np.ravel(expected))
    np.testing.assert_array_less(error, 4.5 * found.standard_errors + 1e-6)
    np.testing.assert_array_less(found.standard_errors, 0.05)
    return found


def test_bento(dtype):
    days = np.arange(8)
    found = mc.sweep(bento, BENTO, days, key=KEY, states=FRESH)
    fresh = 1 / (1 + np.exp((days - 5) / 1.5))
    exact = np.transpose([fresh, 1 - fresh]) @ BENTO
    np.testing.assert_array_less(abs(found.expected_losses - exact), 4.5 * found.standard_errors)
    assert found.action.tolist() == [0] * 4 + [1] * 4
    assert found.settled.all()
    assert found.samples.sum() <= 40_000


@pytest.mark.slow
def test_families_have_their_means_and_variances(dtype):
    sites = [
        (genjax.bernoulli, (1.0,), 0.731059, 0.196612),
        (genjax.categorical, (np.log([0.2, 0.5, 0.3]),), 1.1, 0.49),
        (normal, (1, 2), 1, 4),
        (genjax.log_normal, (0.0, 0.5), 1.133148, 0.364696),
        (genjax.half_normal, (2.0,), 1.595769, 1.453521),
        (genjax.uniform, (1, 4), 2.5, 0.75),
        (genjax.exponential, (2.0,), 0.5, 0.25),
        (genjax.laplace, (1.0, 0.5), 1, 0.5),
    ]

    @gen
    def model():
        draws = [site(*args) @ f"x{i}" for i, (site, args, *_) in enumerate(sites)]
        return jnp.array([[x, (x - site[2]) ** 2] for x, site in zip(draws, sites)])

    assert_means(model, [site[2:] for site in sites])


def test_keywords_and_latents_survive_repeat():
    @gen
    def inner(mean):
        rare = genjax.bernoulli(probs=0.1) @ "rare"
        spread = normal.repeat(3)(mean, 0.001) @ "spread"
        vector = normal(mean, jnp.full(3, 0.001)) @ "vector"
        return rare, abs(spread - mean).max() + abs(vector - mean).max() > 0.1

    @gen
    def outer():
        centres = normal.repeat(3)(0.0, 5.0) @ "centres"
        rare, mixed_up = inner.vmap()(centres) @ "inner"
        return jnp.array([rare.mean(), rare[0] * rare[1], mixed_up.any()])

    assert_means(outer, [0.1, 0.01, 0])


@gen
def vector_site():
    mean = normal(0.0, 1.0) @ "mean"
    normal(mean * jnp.ones(2), 1.0) @ "y"
    normal(mean, 1.0) @ "z"
    return mean


@gen
def repeated():
    mean = normal(0.0, 1.0) @ "mean"
    reading.repeat(3)(mean) @ "data"
    return mean


@gen
def scanned():
    @gen
    def step(mean, _):
        return mean, reading(mean) @ "inner"

    mean = normal(0.0, 1.0) @ "mean"
    Scan(step, const(3))(mean, None) @ "data"
    return mean


@pytest.mark.parametrize(
    ("model", "observed"),
    [
        (vector_site, {"y": [1.0, 2.0], "z": 0}),
        (repeated, {"data": {"y": [1.0, 2.0, 0.0]}}),
        (scanned, {"data": {"inner": {"y": [1.0, 2.0, 0.0]}}}),
    ],
    ids=["vector", "repeat", "scan"],
)
def test_conditioning_gives_the_conjugate_posterior(model, observed, dtype):
    found = assert_means(model, 0.75, observed=observed)
    # (E w)^2 / E w^2 for a N(1, 1/3) likelihood under a N(0, 1) prior.
    share = np.sqrt(7) / 4 * np.exp(3 / 7 - 3 / 4)
    assert found.effective_samples == pytest.approx(30_000 * share, rel=0.03)


@pytest.mark.slow
def test_a_batch_of_data_sets():
    def decide(sniff):
        return mc.decide(
            sniffed, BENTO, key=KEY, args=(0.9,), states=FRESH, observed={"sniff": sniff}
        )

    found = jax.jit(jax.vmap(decide))(np.array([0, 1, 2]))
    assert found.action.tolist() == [0, 1, -1]
    assert found.settled.tolist() == [True, True, False]
    exact = np.array([[36 / 37, 1 / 37], [9 / 13, 4 / 13]]) @ BENTO
    np.testing.assert_array_less(
        abs(found.expected_losses[:2] - exact), 5 * found.standard_errors[:2]
    )


def test_collapsed_weights_are_not_settled():
    found = mc.decide(
        repeated,
        lambda x, a: abs(x - a),
        key=KEY,
        actions=[0, 9],
        observed={"data": {"y": [30.0] * 3}},
        max_samples=4096,
    )
    assert found.effective_samples < 5
    assert not found.settled


@gen
def branching():
    @gen
    def high():
        normal(0.0, 1.0) @ "extra"
        return normal(1.0, 1.0) @ "y"

    @gen
    def low():
        return normal(-1.0, 1.0) @ "y"

    side = flip(0.5) @ "side"
    Cond(high, low)(side) @ "branch"
    return side


def test_cond_weighs_the_branch_taken():
    assert_means(branching, 1 / (1 + np.exp(-1)), observed={"branch": {"y": 0.5}})


@pytest.mark.parametrize(
    ("model", "observed", "message"),
    [
        (vector_site, {"zz": 1.0}, "Did you mean 'z'"),
        (repeated, {"data/y": [1.0] * 3}, "never draws"),
        (repeated, {("data", "y"): [1.0] * 3}, "never draws"),
        (repeated, {"data": [1.0] * 3}, "sub-model"),
        (repeated, {"data": {"y": [1.0] * 2}}, "length 3"),
        (scanned, {"data": {"inner": {"y": 1.0}}}, "length 3"),
        (vector_site, {"y": 1.0}, r"shape \(2,\)"),
        (vector_site, {"z": [1.0, 2.0]}, "vmap"),
        (vector_site, {"z": None}, "Give numbers"),
        (vector_site, {"z": np.nan}, "impossible at 'z'"),
        (branching, {"branch": {"extra": 0.0}}, "only one branch"),
    ],
)
def test_bad_observations_are_refused(model, observed, message):
    with pytest.raises((ValueError, TypeError), match=message):
        means(model, 1, observed=observed)


@pytest.mark.slow
def test_values_outside_the_support_are_refused():
    sites = {
        "flip": (flip, (0.5,), 1, 2),
        "below": (genjax.categorical, (np.zeros(3),), 0, -1),
        "above": (genjax.categorical, (np.zeros(3),), 2, 3),
        "exponential": (genjax.exponential, (2.0,), 1.0, -1.0),
        "geometric": (genjax.distributions.geometric, (0.0,), 0.0, -1.0),
        "poisson": (genjax.poisson, (2.0,), 1.0, 1.5),
        "binomial": (genjax.binomial, (3.0, 0.0), 3.0, 1.5),
        "beta": (genjax.beta, (1.0, 1.0), 0.5, 1.5),
        "gamma": (genjax.gamma, (2.0, 1.0), 0.5, -1.0),
        "uniform": (genjax.uniform, (0.0, 1.0), 0.5, 2.0),
    }

    @gen
    def model():
        return {name: site(*args) @ name for name, (site, args, *_) in sites.items()}["flip"]

    good = {name: entry[2] for name, entry in sites.items()}
    assert means(model, 1, observed=good, samples=16).value == 1
    for name, entry in sites.items():
        with pytest.raises(ValueError, match=f"impossible at '{name}':"):
            means(model, 1, observed=good | {name: entry[3]}, samples=16)


def test_invalid_parameters_are_refused():
    for belief in (1.5, np.nan):
        with pytest.raises(ValueError, match="invalid parameters at 'fresh'"):
            means(sniffed, 1, args=(belief,))
    with pytest.raises(ValueError, match=r"values\[1\]"):
        mc.sweep(
            normal, lambda x, a: x, [0.0, np.inf], key=KEY, args=(1.0,), actions=[0], samples=8
        )
    with pytest.raises(ValueError, match="invalid parameters"):
        means(normal, 1, args=(0.0, -1.0))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda: normal.sample(0.0, 1.0), "no address"),
        (lambda: jax.vmap(lambda _: normal.sample(0.0, 1.0))(jnp.ones(2)), "no address"),
        (lambda: jax.vmap(lambda _: normal(0.0, 1.0) @ "x")(jnp.ones(2)), r"\.vmap\(\)"),
        (lambda: jax.lax.scan(lambda c, _: (normal(c, 1.0) @ "x", c), 0.0, length=2), "Scan"),
        (lambda: normal(0.0, 1.0) @ "x" + normal(0.0, 1.0) @ "x", "twice"),
        (lambda: normal(0.0, 1.0), "no address"),
    ],
)
def test_draws_that_genjax_would_mishandle_are_refused(body, message):
    with pytest.raises((ValueError, TypeError), match=message):
        means(gen(body), 1)


@pytest.mark.slow
def test_a_changed_closure_is_seen_and_threads_do_not_mix():
    def mean_of(settings):
        model = gen(lambda: normal(settings["mean"], 0.0) @ "x")
        before = means(model, 1, samples=2).value
        settings["mean"] += 10
        return [before, means(model, 1, samples=2).value]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(mean_of, [{"mean": 1.0}, {"mean": 2.0}])) == [[1, 11], [2, 12]]


def test_custom_distributions():
    vector = genjax.tfp_distribution(lambda m: tfd.Independent(tfd.Normal(m * jnp.ones(3), 1), 1))
    own = genjax.core.distribution(normal.sample, normal.logpdf)

    @gen
    def model(centre):
        mean = own(centre, 1.0) @ "mean"
        vector(mean) @ "y"
        return mean

    assert_means(model, 0.75, args=(0.0,), observed={"y": np.ones(3)})
    with pytest.raises(ValueError, match="custom distribution at 'mean'"):
        jax.grad(lambda centre: means(model, 1, args=(centre,)).value)(0.0)

    @gen
    def toss(chance):
        return 1.0 * (genjax.core.distribution(flip.sample, flip.logpdf)(chance) @ "heads")

    assert abs(jax.grad(lambda chance: means(toss, 1, args=(chance,)).value)(0.3) - 1) < 0.05


@pytest.mark.slow
def test_gradients_through_discrete_draws_match_enumeration(dtype):
    def estimate(belief):
        options = {"states": FRESH, "observed": {"sniff": True}, "samples": 200_000}
        return mc.decide(sniffed, BENTO + 1000, key=KEY, args=(belief,), **options).expected_losses

    def exact(belief):
        joint = jnp.array([0.2 * belief, 0.8 * (1 - belief)])
        return joint / joint.sum() @ BENTO

    for jacobian in (jax.jacrev, jax.jacfwd):
        np.testing.assert_allclose(jacobian(estimate)(0.7), jacobian(exact)(0.7), rtol=0.02)


@pytest.mark.slow
def test_gradients_through_steps_counts_and_certain_outcomes():
    @gen
    def model(theta):
        level = normal(theta, 1.0) @ "level"
        sure = flip(jnp.where(level > 0, 1.0, theta)) @ "sure"
        count = genjax.poisson(jnp.exp(theta)) @ "count"
        kind = genjax.categorical(jnp.array([0.0, theta])) @ "kind"
        return jnp.array([level > 0.5, sure, count, kind])

    slopes = jax.jacfwd(lambda t: means(model, 4, args=(t,), samples=100_000).expected_losses)(0.5)
    sure = 0.308538 + 0.5 * 0.352065
    np.testing.assert_allclose(slopes, [0.398942, sure, np.exp(0.5), 0.235004], rtol=0.05)


def test_a_moving_support_is_differentiated_along_the_path_or_refused():
    def risk(high, loss):
        options = {"args": (0.0, high), "actions": [1.0], "samples": 30_000}
        return mc.decide(genjax.uniform, loss, key=KEY, **options).value

    assert jax.grad(risk)(2.0, lambda x, a: x * a) == pytest.approx(0.5, abs=0.01)
    with pytest.raises(ValueError, match="moves a jump"):
        jax.grad(risk)(2.0, lambda x, a: x > a)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.slow
def test_a_conditioned_model_lowers_for_accelerators(platform):
    def decide(key):
        return means(repeated, 1, key=key, observed={"data": {"y": np.ones(3)}}, samples=None).value

    assert jax.export.export(jax.jit(decide), platforms=[platform])(KEY).platforms == (platform,)


def test_tabulate_gives_the_exact_problem(dtype):
    problem, prior = mc.tabulate(
        sniffed, BENTO, args=(0.9,), observe=["sniff"], states=FRESH, actions=["eat", "compost"]
    )
    np.testing.assert_allclose(prior, [0.9, 0.1], rtol=1e-6)
    np.testing.assert_allclose(dj.posterior(problem, prior, True), [9 / 13, 4 / 13], rtol=1e-5)
    assert dj.decide(problem, prior, True).label == "compost"
    assert dj.information_value(problem, prior).sample == pytest.approx(0.18, rel=1e-4)


@pytest.mark.slow
def test_tabulate_follows_counts_that_depend_on_choices_and_branches():
    @gen
    def many():
        trials = genjax.categorical(jnp.log(jnp.array([0.98, 0.01, 0.01]))) @ "trials"
        return genjax.binomial(trials, probs=0.5) @ "hits"

    @gen
    def both():
        return (flip.repeat(2)(0.5) @ "coins").sum().astype(float)

    @gen
    def model():
        return Cond(many, both)(flip(0.25) @ "side") @ "branch"

    problem, prior = mc.tabulate(model, lambda x, a: abs(x - a), actions=[0, 1])
    exact = 0.25 * np.array([0.9875, 0.01, 0.0025]) + 0.75 * np.array([0.25, 0.5, 0.25])
    np.testing.assert_allclose(prior, exact, rtol=1e-5)
    assert dj.bayes_risk(problem, prior) == pytest.approx(exact[0] + exact[2], rel=1e-5)


def test_tabulate_refuses_what_it_cannot_list():
    run = functools.partial(mc.tabulate, loss=lambda x, a: jnp.sum(x), actions=[0])
    with pytest.raises(ValueError, match="'y' from a continuous"):
        run(reading, args=(0.0,))
    with pytest.raises(ValueError, match="max_size"):
        run(flip.repeat(40), args=(0.5,))
    with pytest.raises(ValueError, match="Did you mean 'sniff'"):
        run(sniffed, args=(0.9,), observe="snif")
    with pytest.raises(ValueError, match="invalid parameters"):
        run(sniffed, args=(1.9,))

    class Bernoulli(tfd.Bernoulli):
        def _log_prob(self, value):
            return super()._log_prob(value) + jnp.log(0.7)

    leaky = genjax.tfp_distribution(lambda: Bernoulli(0.0))
    with pytest.raises(ValueError, match=r"sum to 0\.7"):
        run(leaky)
