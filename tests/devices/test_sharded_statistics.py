"""Each device summarizes its own examples, heads or queries."""

import jax
import numpy as np
import pytest
from jax import P

import jattn
from jattn import masks
from jattn._engine.loops.visit import Loops
from jattn._engine.primitive import sweep
from jattn._engine.sharding import shards
from tests.devices.test_data_parallel import compile_locally, mesh_of, put
from tests.support import oracle
from tests.support.problems import Problem
from tests.support.statistics_oracle import assert_matches

N = np.array([17, 0, 3, 9])


def check(backend, kind, spec, alone=None):
    mesh = mesh_of(kind, data=2, model=2)
    problem = Problem("causal", batch=4, kv_heads=2, q_len=14, sinks=True)
    problem.allowed = problem.allowed & (np.arange(17) < N[:, None, None, None])

    def summarize(q, k, n):
        options = problem.options(problem.arrays) | {"mask": masks.causal() & masks.lengths(n)}
        return jattn.statistics(q, k, top=3, map_size=5, backend=backend, **options)

    if "vmap" in kind:
        summarize = jax.vmap(summarize)
    if kind == "shard_map":
        summarize = jax.shard_map(summarize, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    q, k = put(mesh, spec, problem.arrays["q"]), put(mesh, P(*spec[:2]), problem.arrays["k"])
    args = q, k, put(mesh, P("data"), N)
    found = compile_locally(summarize, *args)(*args)
    assert_matches(found, problem, 3, 5)
    assert found.entropy.sharding.is_equivalent_to(jax.NamedSharding(mesh, spec), 3)
    if alone:
        field = compile_locally(lambda *args: getattr(summarize(*args), alone), *args)(*args)
        oracle.assert_close(field, getattr(found, alone))


@pytest.mark.parametrize(
    ("backend", "kind"), [("auto", "shard_map"), ("tiled", "auto vmap"), ("auto", "explicit vmap")]
)
def test_sharded_batch(backend, kind):
    check(backend, kind, P("data"))


@pytest.mark.parametrize(("backend", "kind"), [("auto", "auto"), ("small-tiles", "explicit")])
def test_sharded_heads(backend, kind):
    check(backend, kind, P("data", "model"), alone="weight_map")


@pytest.mark.parametrize(
    ("backend", "kind"), [("small-tiles", "auto"), ("auto", "explicit"), ("reference", "explicit")]
)
def test_sharded_queries_with_a_row_of_the_map_on_two_devices(backend, kind):
    check(backend, kind, P("data", None, "model"), alone="key_mass")


def test_an_accelerators_tiles_need_no_partitioning_rule(monkeypatch):
    monkeypatch.setattr(shards, "may_be_split_by_compiler", lambda mesh: False)
    monkeypatch.setattr(sweep, "Loops", lambda *args: Loops(*args[:-1], "cuda"))
    check("wide-tiles", "auto", P("data", "model"))


@pytest.mark.parametrize(
    ("backend", "kind", "spec"),
    [("auto", "auto", P("data", "model")), ("tiled", "explicit", P("data", None, "model"))],
)
def test_selected_keys(backend, kind, spec):
    mesh = mesh_of(kind, data=2, model=2)
    problem = Problem(("|", ("selected", 4, 3, 2, "kv_head"), "causal"), kv_heads=2, q_len=14)
    q, k = put(mesh, spec, problem.arrays["q"]), put(mesh, P(*spec[:2]), problem.arrays["k"])
    options = problem.options({}) | {"top": 3, "map_size": 5, "backend": backend}
    assert_matches(jax.jit(lambda *qk: jattn.statistics(*qk, **options))(q, k), problem, 3, 5)
