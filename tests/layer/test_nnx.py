"""The NNX layer equals the linen one in every method, and keeps to NNX's own habits."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from jattn import masks, scores
from tests.support import layers, oracle
from tests.support.flax_nnx import nnx
from tests.support.problems import normal

pytestmark = pytest.mark.nnx

X, CONTEXT, KEY = normal(0, 2, 7, 12), normal(1, 2, 9, 10), jax.random.key(0)
ALL = {"num_heads": 3, "use_bias": True, "gate": True, "sinks": True, "rope": jattn.Rope("half")}
# No setting has its default, so the two layers differ if one of them drops any.
SETTINGS = ALL | {"num_heads": 6, "num_kv_heads": 3, "d_k": 4, "d_v": 5, "out_features": 11}
SETTINGS |= {"use_bias": ["query", "out"], "scale": 0.8, "qk_norm": "full", "norm_epsilon": 0.5}
SETTINGS |= {"sow_weights": True, "sow_statistics": True, "backend": ["cudnn", "reference"]}
POSITIONS = {"positions": np.arange(14).reshape(2, 7) * 2}
CALL = {"mask": masks.window(3), "score_mod": scores.soft_cap(2), **POSITIONS}
CROSS = {"bias": normal(2, 7, 9), "q_offset": 1, **CALL}


def both(method, *args, context_features=10, **options):
    """Each layer's result and what it sows."""
    for build in (layers.Linen, layers.Nnx):
        layer = build(12, context_features, **SETTINGS)
        yield layer(*args, method=method, **options), layer.intermediates


@pytest.mark.parametrize(
    ("method", "args", "options"),
    [
        ("__call__", [X, CONTEXT], CROSS),
        ("trace", [X, CONTEXT], CROSS),
        ("statistics", [X, CONTEXT], {"top": 2, "map_size": 3, **CROSS}),
        ("project_context", [CONTEXT], {}),
        ("project_heads", [X, CONTEXT], POSITIONS),
        ("project_output", [normal(3, 2, 6, 7, 5), X], {}),
        ("init_cache", [], {"batch": 2, "capacity": 9, "dtype": "f2", "window": 5, "keep": 1}),
        ("init_cache", [], {"batch": 2, "capacity": 9, "pages": 5, "page_size": 4}),
    ],
)
def test_a_method_equals_linens(method, args, options):
    jax.tree.map(np.testing.assert_array_equal, *both(method, *args, **options))


def test_decode_equals_linens():
    cache = jattn.KVCache.create(batch=(3, 2), capacity=8, num_kv_heads=3, d_k=4, d_v=5)
    options = CALL | {"mask": masks.window(3, 1), "causal": False, "layer": 1}
    linen, ours = both("decode", X, cache, np.array([7, 4]), context_features=None, **options)
    jax.tree.map(np.testing.assert_array_equal, linen, ours)
    assert set(ours[1]) == {"attention_weights", "attention_statistics"}


def test_dtype_and_param_dtype():
    def build():
        types = {"dtype": jnp.float16, "param_dtype": jnp.bfloat16, "qk_norm": True}
        module = jattn.nnx.MultiHeadAttention(in_features=12, rngs=nnx.Rngs(0), **ALL, **types)
        return module(X), nnx.state(module)

    y, state = jax.eval_shape(build)
    assert (y.dtype.name, {x.dtype.name for x in jax.tree.leaves(state)}) == (
        "float16",
        {"bfloat16"},
    )


def test_flax_nnx_state_loads_too():
    theirs = nnx.MultiHeadAttention(3, 12, decode=False, rngs=nnx.Rngs(0))
    ours = jattn.nnx.MultiHeadAttention(3, 12, use_bias=True, rngs=nnx.Rngs(1))
    nnx.update(ours, nnx.state(theirs, nnx.Param))
    oracle.assert_close(nnx.jit(lambda module: module(X))(ours), theirs(X))


def test_partitioned_initializers():
    init, names = jax.nn.initializers.normal(), (None, "model", None)
    boxed = nnx.with_partitioning(init, names, eager_sharding=False)
    module = jattn.nnx.MultiHeadAttention(3, 12, kernel_init=boxed, rngs=nnx.Rngs(0))
    assert (module.key.kernel.shape, module.key.kernel.out_sharding) == ((12, 3, 4), names)


def test_dropout_follows_the_mode():
    module = jattn.nnx.MultiHeadAttention(3, 12, dropout_rate=0.5, rngs=nnx.Rngs(0))
    call = nnx.jit(lambda module: module(X))
    module.train()
    assert not np.allclose(call(module), call(module))
    view = nnx.view(module, deterministic=True)
    module.eval()
    np.testing.assert_array_equal(call(module), call(view))
    module.train()
    module.dropout_rate = 0.0
    np.testing.assert_array_equal(call(module), call(view))


def test_logical_axes_equal_linens():
    variables = jattn.MultiHeadAttention(3, logical_axes=True).init(KEY, X)
    module = jattn.nnx.MultiHeadAttention(3, 12, logical_axes=True, rngs=nnx.Rngs(0))
    specs = nn.get_partition_spec(variables)["params"]
    assert nnx.to_pure_dict(nnx.get_partition_spec(nnx.state(module))) == specs


def test_layers_with_equal_settings_share_a_trace():
    traces = []
    call = nnx.jit(lambda module: traces.append(module) or module(X))
    for seed in range(2):
        names = "kernel_init", "out_kernel_init", "bias_init"
        inits = {name: jax.nn.initializers.normal(0.02) for name in names}
        call(jattn.nnx.MultiHeadAttention(3, 12, use_bias=True, rngs=nnx.Rngs(seed), **inits))
    assert len(traces) == 1


def test_dropout_takes_a_stream_and_need_not_keep_one():
    settings = {"dropout_rate": 0.5, "deterministic": False, "keep_rngs": False}
    module = jattn.nnx.MultiHeadAttention(3, 12, rngs=nnx.Rngs(0), **settings)
    assert not jax.tree.leaves(nnx.state(module, nnx.RngState))
    y = module(X, rngs=nnx.Rngs(dropout=1).dropout)
    np.testing.assert_array_equal(y, module(X, rngs=nnx.Rngs(dropout=1)))
    assert not np.allclose(y, module(X, deterministic=True))
    with pytest.raises(ValueError, match="rngs="):
        module(X)


def test_parameters_may_be_frozen_as_other_variables():
    class Frozen(nnx.Variable):
        pass

    layer = layers.Nnx(12, qk_norm=True, **ALL)
    module, before = layer.module, layer(X)
    module.key.kernel, module.sinks = Frozen(module.key.kernel[...]), Frozen(module.sinks[...])
    module.key_norm.scale = Frozen(module.key_norm.scale[...])
    np.testing.assert_array_equal(module(X), before)
    assert set(nnx.grad(lambda module: module(X).var())(module)["key"]) == {"bias"}


def test_settings_changed_later_reach_the_projections():
    module = jattn.nnx.MultiHeadAttention(3, 12, backend="reference", rngs=nnx.Rngs(0))
    module.precision, module.dtype = "high", jnp.bfloat16
    text = jax.jit(lambda x: module(x)).lower(X).as_text()
    assert text.count("dot_general") == text.count("[HIGH, HIGH]") >= 6
    assert module(X).dtype == jnp.bfloat16


def test_a_projection_can_be_wrapped_or_replaced():
    class Doubled(nnx.Module):
        def __init__(self, inner):
            self.inner = inner

        def __call__(self, x):
            return 2 * self.inner(x)

    layer = layers.Nnx(12, num_heads=3)
    doubled = jax.tree.map(np.copy, layer.params)
    for name in ("key", "out"):
        setattr(layer.module, name, Doubled(getattr(layer.module, name)))
        doubled[name]["kernel"] *= 2
    layer.module.value = nnx.LinearGeneral(12, (3, 4), use_bias=False, rngs=nnx.Rngs(0))
    doubled["value"]["kernel"] = layer.module.value.kernel[...]
    oracle.assert_close(nnx.jit(lambda m: m(X))(layer.module), layers.expected(doubled, X))
    layer.module.query = nnx.Linear(12, 12, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"query projection must give shape \(2, 7, 3, 4\)"):
        layer(X)
