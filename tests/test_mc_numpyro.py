"""A decision from a real NumPyro run."""

import jax
import numpy as np
import pytest

from decisionjax import mc

numpyro = pytest.importorskip("numpyro")


@pytest.mark.slow
def test_errors_agree_with_numpyro_and_cover_the_conjugate_answer():
    def model():
        mean = numpyro.sample("mean", numpyro.distributions.Normal(0, 1))
        numpyro.sample("y", numpyro.distributions.Normal(mean, 1), obs=np.ones(3))

    sampler = numpyro.infer.MCMC(
        numpyro.infer.NUTS(model),
        num_warmup=200,
        num_samples=2000,
        num_chains=2,
        chain_method="vectorized",
        progress_bar=False,
    )
    sampler.run(jax.random.key(0))
    draws = sampler.get_samples(group_by_chain=True)
    found = mc.from_draws(draws, lambda d, a: a * (0.5 - d["mean"]), actions=[0, 1], chain_axis=0)
    assert (found.label, found.settled) == (1, True)
    assert abs(found.value + 0.25) < 4 * found.standard_errors[1]
    effective = numpyro.diagnostics.effective_sample_size(np.asarray(draws["mean"]))
    assert found.effective_samples == pytest.approx(effective, rel=0.1)
