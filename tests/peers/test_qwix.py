"""Qwix treats the layer's projections as it treats those of Flax's own layer."""

import threading

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import qwix
from flax import nnx

import jattn
from jattn import compat, scores
from tests.support import latent, layers, oracle
from tests.support.problems import normal

X, KEY = normal(0, 2, 7, 12), jax.random.key(0)
NAMES = ("query", "key", "value", "out")
pytestmark = pytest.mark.usefixtures("promotion")


def lora():
    return qwix.LoraProvider(module_path=".*", rank=2, alpha=4.0)


def int8(**more):
    return qwix.PtqProvider([qwix.QuantizationRule(weight_qtype="int8", **more)])


def test_linen_lora_has_flaxs_parameters_and_gradients():
    pair = jattn.MultiHeadAttention(3, use_bias=True), nn.MultiHeadDotProductAttention(3)
    ours, theirs = (qwix.apply_lora_to_model(each, lora()) for each in pair)
    variables = ours.init(KEY, X)
    jax.tree.map(np.testing.assert_array_equal, variables, theirs.init(KEY, X))
    # The key bias's gradient is large terms that cancel to 0: in float32, only rounding is left.
    with jax.enable_x64():
        variables, x = jax.tree.map(jnp.float64, (layers.random_like(variables), X))
        got, wanted = (
            jax.jit(jax.grad(lambda v, m=module: jnp.sin(m.apply(v, x)).sum()))(variables)
            for module in (ours, theirs)
        )
        jax.tree.map(oracle.assert_close, got, wanted)
        assert all(got["params"][name][f"kernel_lora_{x}"].any() for name in NAMES for x in "ab")


@pytest.mark.parametrize("base", [None, "int8"])
def test_nnx_lora_trains_all_four_projections(base):
    layer, teacher = (jattn.nnx.MultiHeadAttention(3, 12, rngs=nnx.Rngs(i)) for i in range(2))
    provider = qwix.LoraProvider(module_path=".*", rank=4, alpha=4.0, weight_qtype=base)
    model, target = qwix.apply_lora_to_model(layer, provider, X, rngs=nnx.Rngs(2)), teacher(X)
    optimizer = nnx.Optimizer(model, optax.adam(0.02), wrt=nnx.LoRAParam)

    @nnx.jit
    def step(model, optimizer):
        loss, gradients = nnx.value_and_grad(
            lambda model: jnp.square(model(X) - target).mean(),
            argnums=nnx.DiffState(0, nnx.LoRAParam),
        )(model)
        optimizer.update(model, gradients)
        return loss

    losses = [step(model, optimizer) for _ in range(60)]
    assert losses[-1] < losses[0] / 4
    assert all(getattr(model, name).kernel_lora_b[...].any() for name in NAMES)


def test_int8_quantizes_all_four_in_linen_and_nnx():
    plain = jattn.MultiHeadAttention(3, use_bias=True)
    flax = qwix.quantize_model(nn.MultiHeadDotProductAttention(3), int8())
    ours = qwix.quantize_model(plain, int8(), methods=("__call__", "decode"))
    params = layers.random_like(plain.init(KEY, X))["params"]
    abstract = jax.eval_shape(ours.init, KEY, X)["params"]
    variables = {"params": qwix.quantize_params(jax.tree.map(jnp.asarray, params), abstract)}
    wanted = flax.apply(variables, X, mask=np.tri(7, dtype=bool)[None, None])
    cache = ours.apply(variables, method="init_cache", batch=2, capacity=7)
    oracle.assert_close(ours.apply(variables, X, mask=jattn.masks.causal()), wanted)
    oracle.assert_close(ours.apply(variables, X, cache, method="decode")[0], wanted)

    module = jattn.nnx.MultiHeadAttention(3, 12, use_bias=True, rngs=nnx.Rngs(0))
    nnx.update(module, jax.tree.map(jnp.asarray, params))
    module = qwix.quantize_model(module, int8(), X)
    oracle.assert_close(nnx.jit(lambda m: m(X, mask=jattn.masks.causal()))(module), wanted)
    for name in NAMES:
        assert variables["params"][name]["kernel"].array.qvalue.dtype == jnp.int8
        assert getattr(module, name).kernel.array.qvalue.dtype == jnp.int8


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_quantized_activations_do_not_reach_a_later_plain_call(backend):
    layer, x = layers.Linen(12, num_heads=3, backend=backend), normal(1, 3, 5, 12)
    quantized = qwix.quantize_model(layer.module, int8(act_qtype="int8"))
    y, _ = quantized.init_with_output(KEY, x)
    assert np.isfinite(y).all()
    oracle.assert_close(layer(x), layers.expected(layer.params, x))


def test_adapters_are_never_ignored():
    plain = jattn.MultiHeadAttention(3)
    variables = qwix.apply_lora_to_model(plain, lora()).init(KEY, X)
    with pytest.raises(ValueError, match=r"kernel_lora_a.*Qwix"):
        plain.apply(variables, X)
    layer = jattn.nnx.MultiHeadAttention(3, 12, rngs=nnx.Rngs(0))
    for model in (
        qwix.apply_lora_to_model(layer, lora(), X, rngs=nnx.Rngs(1)),
        qwix.quantize_model(layer, int8(), X),
    ):
        with pytest.raises(ValueError, match="Qwix was applied to"):
            model.decode(X, layer.init_cache(batch=2, capacity=7))


def test_adapters_that_no_rule_reads_are_refused():
    plain, layer = (
        jattn.MultiHeadAttention(3),
        jattn.nnx.MultiHeadAttention(3, 12, rngs=nnx.Rngs(0)),
    )
    variables = qwix.apply_lora_to_model(plain, lora()).init(KEY, X)
    adapted = qwix.apply_lora_to_model(layer, lora(), X, rngs=nnx.Rngs(1))
    only_query = qwix.LoraProvider(module_path="query", rank=2, alpha=4.0)
    for provider in (only_query, qwix.QtProvider([qwix.QtRule(weight_qtype="int8")])):
        with pytest.raises(ValueError, match=r"kernel_lora_a, kernel_lora_b.*rules"):
            qwix.quantize_model(plain, provider).apply(variables, X)
        with pytest.raises(ValueError, match=r"kernel_lora_a, kernel_lora_b.*rules"):
            qwix.quantize_model(adapted, provider, X)
    partly = qwix.apply_lora_to_model(plain, only_query)
    assert np.isfinite(partly.apply(partly.init(KEY, X), X)).all()


def test_quantized_kernels_and_static_scales_that_no_rule_reads_are_refused():
    plain = jattn.MultiHeadAttention(3)
    static = qwix.quantize_model(plain, int8(act_qtype="int8", act_static_scale=True))
    y, variables = static.init_with_output(KEY, X)
    np.testing.assert_array_equal(static.apply(variables, X), y)
    with pytest.raises(ValueError, match="lhs_scale"):
        qwix.quantize_model(plain, int8()).apply(variables, X)
    variables = qwix.quantize_model(plain, int8()).init(KEY, X)
    with pytest.raises(ValueError, match="a kernel of type WithAux"):
        qwix.quantize_model(plain, int8(module_path="query")).apply(variables, X)


def inside_qwix(fn):
    """`fn()`, in a module whose activations Qwix quantizes."""

    class Model(nn.Module):
        def __call__(self):
            return fn()

    return qwix.quantize_model(Model(), int8(act_qtype="int8")).apply({})


def test_qwix_in_another_thread_does_not_excuse_adapters():
    plain, errors = jattn.MultiHeadAttention(3), []
    variables = qwix.apply_lora_to_model(plain, lora()).init(KEY, X)

    def elsewhere():
        with pytest.raises(ValueError) as caught:
            plain.apply(variables, X)
        errors.append(str(caught.value))

    thread = threading.Thread(target=elsewhere)
    inside_qwix(lambda: (thread.start(), thread.join()))
    assert "kernel_lora_a" in errors[0]


def swapped(fn):
    return lambda *qkv, **how: fn(*(x.swapaxes(1, 2) for x in qkv), **how).swapaxes(1, 2)


def decoded(q, k, v, **how):
    cache = jattn.KVCache.create(batch=1, capacity=q.shape[2], num_kv_heads=2, d_k=8)
    return jattn.decode(q, k, v, cache, causal=False, **how)[0]


def merged(q, k, v, **how):
    halves = slice(0, 5), slice(5, None)
    parts = (jattn.attention(q, k[:, :, x], v[:, :, x], return_lse=True, **how) for x in halves)
    return jattn.merge_attention(*parts)[0]


def on_a_mesh(q, k, v, **how):
    mesh = jax.make_mesh((1,), ("heads",))
    return jattn.parallel.attention(q, k, v, mesh=mesh, head_axis="heads", **how)


def from_statistics(q, k, v, **how):
    return np.asarray(jattn.statistics(q, k, **how).weight_map) @ v


ENTRY_POINTS = {
    "attention": jattn.attention,
    "decode": decoded,
    "jax.nn": swapped(compat.dot_product_attention),
    "flax": swapped(compat.flax_attention_fn),
    "merge": merged,
    "parallel": on_a_mesh,
    "statistics": from_statistics,
    "steps": lambda q, k, v, backend: jattn.scaled_dot_product_attention(q, k, v)[0],
    # The loops are traced when the caller's own program is lowered, after `attention` has returned.
    "lowering": lambda *qkv, **how: jax.jit(lambda *x: jattn.attention(*x, **how))(*qkv),
}


@pytest.mark.parametrize("backend", ["tiled", "reference"])
@pytest.mark.parametrize(("length", "name"), list(enumerate(ENTRY_POINTS, 30)))
def test_attention_is_exact_inside_qwix_and_after_it(length, name, backend):
    """Each has a length of its own, so that its first trace is made inside Qwix."""
    q, k, v = (normal(seed, 1, 2, length, 8) for seed in range(3))
    expected, _ = oracle.attention(q, k, v)
    oracle.assert_close(inside_qwix(lambda: ENTRY_POINTS[name](q, k, v, backend=backend)), expected)
    oracle.assert_close(ENTRY_POINTS[name](q, k, v, backend=backend), expected)


def test_gradients_vmap_and_users_functions_are_exact_inside_qwix():
    q, k, v = (normal(seed, 3, 2, 29, 8) for seed in range(3))
    table = normal(3, 29, 5)
    modifier = scores.from_fn(lambda s, h, i, j, t: s + jnp.einsum("d,d", t[i], t[j]), table)
    attend = jax.jit(lambda *qkv: jattn.attention(*qkv, score_mod=modifier, backend="tiled"))

    def run():
        output, pull_back = jax.vjp(jax.vmap(attend), q, k, v)
        return output, *pull_back(q)

    output, gradients = oracle.attention(q, k, v, bias=np.float64(table) @ table.T)
    expected = output, *map(gradients(q).get, "qkv")
    jax.tree.map(oracle.assert_close, inside_qwix(run), expected)


def test_lora_on_the_latents_projections_counts_in_an_absorbed_step():
    plain, x = latent.Linen(**latent.FULL), normal(1, 2, 5, latent.FEATURES)
    model = qwix.apply_lora_to_model(plain.module, lora(), methods=("__call__", "decode"))
    variables = layers.random_like(model.init(KEY, x))
    assert all("kernel_lora_b" in variables["params"][name] for name in (*NAMES, "latent"))
    wanted = model.apply(variables, x, mask=jattn.masks.causal())
    cache = plain(method="init_cache", batch=2, capacity=5)
    _, cache = model.apply(variables, x[:, :4], cache, method="decode")
    oracle.assert_close(model.apply(variables, x[:, 4:], cache, method="decode")[0], wanted[:, 4:])
    with pytest.raises(ValueError, match="would ignore"):
        plain.module.apply(variables, x[:, 4:], cache, method="decode")
