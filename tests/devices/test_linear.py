"""Linear attention split by batch and heads, on both kinds of mesh."""

import functools

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jattn
from jattn import masks
from tests.support.linear import assert_close, layer_output, mask_of, problem

RNG = np.random.default_rng(0)
VALID, IDS = RNG.random((4, 8)) < 0.8, np.cumsum(RNG.random((4, 8)) < 0.2, -1)


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    return jax.make_mesh((2, 2), ("batch", "heads"), (request.param,) * 2)


def place(mesh, arrays, *spec):
    return jax.device_put(arrays, jax.NamedSharding(mesh, P(*spec)))


def gradients(arrays, mask, backend):
    def loss(arrays):
        results = jattn.linear_attention(**arrays, mask=mask, backend=backend, return_state=True)
        return sum((x**2).sum() for x in results), results

    return jax.grad(loss, has_aux=True)(arrays)


@pytest.mark.parametrize(("backend", "heads"), [("auto", (2, 2, 4)), ("tiled", (4, 2, 2))])
def test_values_and_gradients_need_no_gathering(mesh, backend, heads):
    arrays, mask = (
        problem(np.random.default_rng(0), heads=heads, batch=4, seq=8),
        mask_of(VALID, IDS),
    )
    split = place(mesh, arrays, "batch", "heads"), place(mesh, mask, "batch")
    program = jax.jit(functools.partial(gradients, backend=backend)).lower(*split).compile()
    want = jax.jit(functools.partial(gradients, backend="reference"))(arrays, mask)
    jax.tree.map(lambda x, y: assert_close(x, np.asarray(y)), program(*split), want)
    assert "all-gather" not in program.as_text()


def test_vmap_over_a_split_axis_with_one_key_head(mesh):
    arrays = problem(np.random.default_rng(0), heads=(1, 1, 2), batch=4, seq=8)
    split = {n: place(mesh, x, "batch", *["heads"][: x.shape[1] > 1]) for n, x in arrays.items()}
    with jax.set_mesh(mesh):
        got = jax.jit(jax.vmap(lambda x: jattn.linear_attention(**x)))(split)
    assert_close(got, np.asarray(jattn.linear_attention(**arrays, backend="reference")))


def test_the_layer_and_its_cache(mesh):
    layer = jattn.LinearAttention(4, num_key_heads=2, d_k=5, d_v=7)
    rng = np.random.default_rng(0)
    x, shapes = (
        rng.normal(size=(4, 8, 9)).astype("f4"),
        jax.eval_shape(layer.init, jax.random.key(0), np.ones((1, 9), "f4")),
    )
    params = jax.tree.map(lambda x: rng.normal(0, 0.5, x.shape).astype("f4"), shapes)["params"]
    want = np.stack([layer_output(params, each) for each in x])
    split = {"params": {}}
    for name, item in params.items():
        spec = {"out": ("heads",), "A_log": ("heads",), "dt_bias": ("heads",), "out_norm": ()}
        split["params"][name] = place(mesh, item, *spec.get(name, (None, "heads")))

    @jax.jit
    def run(variables, x, valid, cache):
        bound = layer.bind(variables)
        _, cache = bound.decode(x[:, :6], cache)
        return bound(x, mask=masks.padding(valid)), *bound.decode(x[:, 5:], cache.rewind(1))

    with jax.set_mesh(mesh):
        cache = layer.apply(split, batch=4, rewind=1, method="init_cache")
        full, last, cache = run(split, *place(mesh, (x, np.ones((4, 8), bool)), "batch"), cache)
    assert_close(full, want)
    assert_close(last, want[:, 5:])
    assert cache.state.sharding.shard_shape(cache.state.shape)[1] == 2


def test_inside_shard_map(mesh):
    arrays = problem(np.random.default_rng(0), heads=(2, 2, 4), batch=4, seq=8, state=False)
    run, spec = functools.partial(gradients, mask=masks.lengths(7)), P("batch", "heads")
    mapped = jax.shard_map(
        lambda x: run(x, backend="auto"), mesh=mesh, in_specs=spec, out_specs=spec
    )
    got, want = jax.jit(mapped)(place(mesh, arrays, *spec)), run(arrays, backend="reference")
    jax.tree.map(lambda x, y: assert_close(x, np.asarray(y)), got, want)
