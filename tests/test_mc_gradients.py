"""Gradients through draws are right or refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from samplers import BENTO, KEY, coin, gaussian, run_script, squared

from decisionjax import mc


def test_gradients_in_a_table_and_through_a_continuous_loss(dtype):
    def risk(table):
        return mc.decide(coin, table, key=KEY, args=(0.1,), samples=50_000).value

    np.testing.assert_allclose(jax.grad(risk)(BENTO), [[0.9, 0], [0.1, 0]], atol=0.01)

    def shortfall(mean, price):
        def loss(x, a):
            return jnp.where(x > a, price * (x - a), 0.0)

        return mc.decide(gaussian, loss, key=KEY, args=(mean,), actions=[0.0], samples=50_000).value

    slopes = jax.jit(jax.grad(shortfall, (0, 1)))(0.0, 3.0)
    np.testing.assert_allclose(slopes, [1.5, 1 / np.sqrt(2 * np.pi)], atol=0.03)


@pytest.mark.parametrize(
    ("model", "loss"),
    [
        (coin, squared),
        (gaussian, lambda x, a: x > a),
        (gaussian, lambda x, a: x + jnp.floor(x)),
        (lambda key, p: jnp.where(jax.random.bernoulli(key, p), p, 0), squared),
        (lambda key, p: jax.random.poisson(key, p), squared),
        (lambda key, p: jax.random.categorical(key, jnp.array([p, 0])), squared),
    ],
)
def test_gradients_through_jumps_are_refused(model, loss):
    def risk(p):
        return mc.decide(model, loss, key=KEY, args=(p,), actions=[0.0], samples=100).value

    with pytest.raises(ValueError, match="moves a jump"):
        jax.grad(risk)(0.3)


def test_gradients_need_a_fixed_count():
    with pytest.raises(ValueError, match="samples="):
        jax.grad(lambda m: mc.decide(gaussian, squared, key=KEY, args=(m,), actions=[0.0]).value)(
            0.0
        )


def test_genjax_0_10_is_named_as_unsupported():
    run_script("""
import sys, types
import jax
from decisionjax import mc
sys.modules["genjax"] = types.ModuleType("genjax")
sys.modules["genjax"].__version__ = "0.10.3"
model = type("Model", (), {"__module__": "genjax._src.static", "__call__": print})()
try:
    mc.decide(model, [[0, 1]], key=jax.random.key(0))
except ImportError as error:
    assert "0.10.3 is not supported" in str(error)
else:
    raise AssertionError("accepted")
""")


def test_the_unrolled_hash_is_jaxs_own():
    from decisionjax.mc._noise import _folded

    key, indices = jax.random.key(7, impl="threefry2x32"), jnp.array([0, 1, 2**31 + 5], jnp.uint32)
    expected = jax.vmap(lambda i: jax.random.key_data(jax.random.fold_in(key, i)))(indices)
    assert (jnp.stack(_folded(key, indices), 1) == expected).all()
