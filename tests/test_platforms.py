"""Accelerators, several devices and several processes, as far as a CPU can show them."""

import re
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import numpy as np
import oracles
import pytest
from oracles import close, random_priors, random_problem

import decisionjax as dj

LIKELIHOOD, COLUMNS = random_problem(0, 40, 12, 20)
PRIORS = random_priors(0, 300, 40)
LOSSES = {
    "table": lambda c: c,
    "two actions": lambda c: c[:, :2],
    "zero-one": lambda c: dj.losses.zero_one(40),
    "squared": lambda c: dj.losses.squared(c[:, :2]),
    "pinball": lambda c: dj.losses.pinball(c[:, 0], 0.3),
}


@pytest.fixture
def accelerator_strategies(monkeypatch):
    jax.clear_caches()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    yield
    jax.clear_caches()


def every_kernel(problem, priors):
    rule = dj.bayes_rule(problem, priors[0])
    slopes = jax.grad(lambda *both: dj.bayes_risk(*both).sum(), (0, 1), allow_int=True)(
        problem, priors
    )
    return (
        dj.bayes_risk(problem, priors),
        # Integer leaves have gradients of no size, which are not arrays to lower.
        [leaf for leaf in jax.tree.leaves(slopes) if leaf.dtype != jax.dtypes.float0],
        dj.decompose(problem, priors),
        dj.information_value(problem, priors),
        dj.predictive(problem, priors),
        dj.posterior(problem, priors, 1),
        dj.decide(problem, priors, 1),
        dj.worst_case(problem, rule, dj.priors.linear(priors[1], priors[1].mean())),
        dj.minimax_action(problem),
        dj.minimax(problem, priors=dj.priors.box(0, 0.1)).value,
        dj.minimax(problem, solver=dj.solvers.Ascent()).value,
    )


def assert_lowers_at_full_precision(function, *arguments):
    for platform in ("cuda", "tpu"):
        module = jax.export.export(jax.jit(function), platforms=[platform])(
            *arguments
        ).mlir_module()
        products = re.findall(r"stablehlo\.dot_general.*", module)
        assert products and all("HIGHEST, HIGHEST" in line for line in products)


@pytest.mark.slow
@pytest.mark.parametrize("kind", LOSSES)
def test_kernels_lower_for_accelerators(accelerator_strategies, kind):
    def kernels(likelihood, columns, priors):
        return jax.tree.leaves(every_kernel(dj.Problem(likelihood, LOSSES[kind](columns)), priors))

    assert_lowers_at_full_precision(kernels, LIKELIHOOD, COLUMNS, PRIORS)


@pytest.mark.slow
def test_experiments_and_working_sets_lower_for_accelerators(accelerator_strategies):
    def design(p):
        counts = dj.experiments.binomial(9, p[:, 0]), dj.experiments.poisson(p[:, 1], max_count=4)
        joint = dj.experiments.product(*counts, dj.experiments.normal(p[:, 2], nodes=20))
        return dj.minimax(dj.Problem(joint, p)).value

    assert_lowers_at_full_precision(jax.value_and_grad(design), np.full((900, 20), 0.5))


@pytest.mark.slow
def test_accelerator_strategies_give_the_same_answers(accelerator_strategies):
    for loss in (COLUMNS, COLUMNS[:, :2]):
        close(
            dj.bayes_risk(dj.Problem(LIKELIHOOD, loss), PRIORS),
            oracles.bayes_risk(LIKELIHOOD, loss, PRIORS),
        )


def start(script, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    return subprocess.Popen(command, cwd=Path(__file__).parent, stderr=subprocess.PIPE, text=True)


def finish(*processes):
    try:
        for process in processes:
            errors = process.communicate(timeout=600)[1]
            assert process.returncode == 0, errors
    finally:
        for process in processes:
            process.kill()


def test_import_is_light_and_building_compiles_nothing():
    script = """
        import sys, jax
        import decisionjax as dj
        from jax._src import xla_bridge
        assert not {"genjax", "matplotlib", "pandas", "optax", "duckdb", "scipy"} & set(sys.modules)
        p = [0.2, 0.7]
        both = dj.experiments.product(dj.experiments.binomial(3, p), dj.experiments.normal(p))
        dj.Problem(both, dj.losses.absolute(p))
        dj.Problem([[1, 3], [2, 2]], dj.losses.regret([[0, 1], [2, 1]]), normalize=True)
        assert not xla_bridge.backends_are_initialized()
    """
    finish(start(script))


@pytest.mark.slow
def test_four_devices():
    script = """
        import jax
        jax.config.update("jax_num_cpu_devices", 4)
        import numpy as np, oracles, decisionjax as dj
        from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

        tables = oracles.random_problem(0, 9, 61, 83)
        problem, priors = dj.Problem(*tables), oracles.random_priors(0, 8000, 9)
        expected = oracles.bayes_risk(*tables, priors)
        slopes = jax.grad(lambda problem, p: dj.bayes_risk(problem, p).sum(), 1)
        for kind in (AxisType.Auto, AxisType.Explicit):
            rows = NamedSharding(jax.make_mesh((4,), ("rows",), axis_types=(kind,)), P("rows"))
            spread = jax.device_put(priors, rows)
            for function in (dj.bayes_risk, jax.jit(dj.bayes_risk)):
                values = function(problem, spread)
                oracles.close(values, expected)
                assert values.sharding.is_equivalent_to(rows, 1)
            for function in (dj.bayes_risk, dj.bayes_rule):
                program = jax.jit(function).lower(problem, spread).compile().as_text()
                assert "all-gather" not in program
            with jax.set_mesh(rows.mesh):
                oracles.close((slopes(problem, spread) * spread).sum(1), expected)

        for kind in (AxisType.Auto, AxisType.Explicit):
            rows = NamedSharding(jax.make_mesh((4,), ("rows",), axis_types=(kind,)), P("rows"))
            small = [oracles.random_problem(seed, 4, 5, 3) for seed in range(8)]
            stacked = jax.device_put(tuple(map(np.stack, zip(*small))), rows)
            solve = jax.vmap(lambda *tables: dj.minimax(dj.Problem(*tables)).value)
            if kind == AxisType.Explicit:
                solve = jax.shard_map(solve, mesh=rows.mesh, out_specs=P("rows"), check_vma=False)
            values = jax.jit(solve)(*stacked)
            oracles.close(values, [oracles.minimax_value(*tables) for tables in small])
            assert values.sharding.is_equivalent_to(rows, 1)

        oracles.close(dj.sweep(problem, [priors] * 100), np.tile(expected, 100))
    """
    finish(start(script))


@pytest.mark.slow
def test_two_processes():
    script = """
        import sys, jax
        address, rank = f"127.0.0.1:{sys.argv[1]}", int(sys.argv[2])
        jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
        import oracles, decisionjax as dj
        from jax.sharding import NamedSharding, PartitionSpec as P

        tables = oracles.random_problem(0, 9, 11, 5)
        problem, mine = dj.Problem(*tables), oracles.random_priors(rank, 1000, 9)
        rows = NamedSharding(jax.make_mesh((2,), ("rows",)), P("rows"))
        values = dj.bayes_risk(problem, jax.make_array_from_process_local_data(rows, mine))
        assert values.shape == (2000,)
        oracles.close(values.addressable_shards[0].data, oracles.bayes_risk(*tables, mine))
        oracles.close(dj.sweep(problem, mine), oracles.bayes_risk(*tables, mine))
        mine[5, 0] += rank
        try:
            dj.bayes_risk(problem, jax.make_array_from_process_local_data(rows, mine))
        except ValueError as error:
            assert ("row 5 sums to 2" if rank else "another process") in str(error)
        else:
            raise AssertionError("a bad prior was accepted")
    """
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    finish(start(script, port, 0), start(script, port, 1))
