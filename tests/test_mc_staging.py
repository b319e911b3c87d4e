"""Changed models and losses are seen, and unchanged ones compile once."""

import contextlib
import types

import jax
import numpy as np
from samplers import (
    BENTO,
    DAYS,
    FRESH,
    KEY,
    fresh,
)

from decisionjax import mc

SHIFT = 0.0


@contextlib.contextmanager
def compilations():
    seen = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_a_second_call_compiles_nothing():
    traces = []

    def run(table, seed):
        def model(key, days):
            traces.append("model")
            return fresh(key, days)

        def loss(x, a):
            traces.append("loss")
            return x * a

        key = jax.random.key(seed)
        mc.decide(model, loss, key=key, args=(1.0 + seed,), actions=[seed, 2], samples=100)
        return lambda: mc.sweep(fresh, table, DAYS + seed, key=key, states=FRESH)

    with compilations() as first:
        run(BENTO, 0)()
    with compilations() as second:
        run(2 * BENTO, 1)()
    assert first
    assert not second
    assert traces == ["model", "loss"]


def test_changed_closures_and_globals_are_seen(monkeypatch):
    array, options, settings = np.zeros(1), {"shift": 0.0}, types.SimpleNamespace(shift=0.0)

    def helper():
        return SHIFT + array[0] + options["shift"] + settings.shift

    def mean():
        return mc.decide(lambda _: helper(), lambda x, a: x, key=KEY, actions=[0], samples=2).value

    assert mean() == 0
    monkeypatch.setitem(globals(), "SHIFT", 1.0)
    assert mean() == 1
    array[0] = 2
    assert mean() == 3
    options["shift"] = 4.0
    assert mean() == 7
    settings.shift = 8.0
    assert mean() == 15
