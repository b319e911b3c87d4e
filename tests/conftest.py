import jax
import numpy as np
import pytest


@pytest.fixture(autouse=True, scope="module")
def free_compiled_code():
    """Each executable holds memory maps, and the whole suite's would exhaust a process's."""
    yield
    jax.clear_caches()


@pytest.fixture(params=[np.float32, np.float64], ids=["float32", "float64"])
def dtype(request):
    """Runs the test in JAX's default mode and under x64."""
    with jax.enable_x64(request.param is np.float64):
        yield request.param


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
