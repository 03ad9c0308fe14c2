import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from jattn import masks, scores
from tests.support import layers, oracle
from tests.support.problems import normal

X, CONTEXT, KEY = normal(0, 2, 7, 12), normal(1, 2, 9, 10), jax.random.key(0)
CAUSAL = np.tri(7, dtype=bool)
ROPE = jattn.Rope("half")


@pytest.mark.parametrize("normalize", [False, True])
def test_flax_parameters_give_flax_outputs_and_gradients(normalize):
    theirs = nn.MultiHeadDotProductAttention(
        3, qkv_features=15, out_features=11, normalize_qk=normalize
    )
    ours = jattn.MultiHeadAttention(
        3, 5, out_features=11, use_bias=True, qk_norm=normalize and "layer"
    )
    variables = layers.random_like(jax.eval_shape(theirs.init, KEY, X, CONTEXT))
    mask = normal(2, 2, 1, 7, 9) > -1

    def results(module):
        def run(variables):
            y = module.apply(variables, X, CONTEXT, mask=mask)
            return jnp.sin(y).sum(), y

        return jax.jit(jax.grad(run, has_aux=True))(variables)

    jax.tree.map(oracle.assert_close, results(ours), results(theirs))
    new, flax_new = (module.init(KEY, X, CONTEXT) for module in (ours, theirs))
    jax.tree.map(np.testing.assert_array_equal, new, flax_new)


def test_all_features_at_once(backend):
    sizes = {"num_heads": 6, "num_kv_heads": 3, "d_k": 4, "d_v": 5, "out_features": 11}
    extras = {"use_bias": ("query", "out"), "qk_norm": True, "sinks": True, "sow_weights": True}
    layer = layers.Linen(12, rope=ROPE, scale=0.8, backend=backend, **sizes, **extras)
    assert "bias" not in layer.params["key"]
    positions, bias = np.array([[0, 0, 1, 2, 0, 1, 2], range(3, 10)]), normal(2, 1, 6, 7, 7)
    common = {"positions": positions, "bias": bias}
    expected = layers.expected(
        layer.params, X, allowed=CAUSAL, modify=lambda s: 2 * np.tanh(s / 2), scale=0.8, **common
    )
    options = {"mask": masks.causal(), "score_mod": scores.soft_cap(2), **common}
    oracle.assert_close(layer(X, **options), expected)
    (sown,) = layer.sown
    trace = layer(X, method="trace", **options)
    oracle.assert_close(trace.output, expected)
    oracle.assert_close(sown, trace.weights)
    oracle.assert_close(trace.raw_scores, trace.q @ trace.k.repeat(2, 1).mT)
    oracle.assert_close(trace.scaled_scores, 0.8 * trace.raw_scores)
    assert (np.isneginf(trace.masked_scores) == ~CAUSAL).all()
    assert (np.asarray(trace.mask) == CAUSAL).all()


def test_a_context_projected_once_gives_the_same():
    layer = layers.Linen(12, 10, num_heads=3, rope=ROPE, qk_norm=True, use_bias=True)
    projected = layer(CONTEXT, method="project_context")
    whole = layer(X, CONTEXT, q_offset=0)
    oracle.assert_close(layer(X[:, 4:], projected, q_offset=4), whole[:, 4:])
    with pytest.raises(ValueError, match="q_offset"):
        layer(X, projected)
    with pytest.raises(ValueError, match="layer that reads it"):
        layers.Linen(12, 10, num_heads=3, num_kv_heads=1)(X, projected)


def test_a_ragged_prompt_gives_zeros_for_its_padding_despite_the_bias():
    layer, lengths = layers.Linen(12, num_heads=3, use_bias=True), np.array([7, 4])
    cache = layer(batch=2, capacity=9, method="init_cache")
    y, _ = layer(X, cache, lengths=lengths, method="decode")
    real = np.arange(7)[:, None] < lengths[:, None, None]
    oracle.assert_close(y, real * layers.expected(layer.params, X, allowed=CAUSAL))


def test_left_padding_changes_nothing():
    layer, valid = layers.Linen(12, num_heads=3, rope=ROPE), np.arange(7) >= 2
    padded = np.where(valid[:, None], X[0], np.nan)
    positions = jattn.positions.from_padding(valid)
    y = layer(padded, mask=masks.causal() & masks.padding(valid), positions=positions)
    oracle.assert_close(y[2:], layer(X[0, 2:], mask=masks.causal()))


@pytest.mark.parametrize("cross", [False, True])
def test_nan_in_masked_padding_stays_out_of_the_gradients(cross):
    layer = layers.Linen(12, num_heads=3, use_bias=True, qk_norm=True)
    valid = np.arange(7) < 4
    mask = masks.padding(valid) if cross else masks.padding(valid) & valid[:, None]

    @jax.jit
    @jax.value_and_grad
    def gradients(params, padded, mask):
        inputs = (X, padded) if cross else (padded,)
        return layer.module.apply({"params": params}, *inputs, mask=mask).var()

    poisoned = np.where(valid[:, None], X, np.nan)
    jax.tree.map(oracle.assert_close, *(gradients(layer.params, x, mask) for x in (poisoned, X)))
    assert np.isnan(gradients(layer.params, poisoned, jax.tree.map(np.ones_like, mask))[0])


def test_norm_epsilon():
    layer = layers.Linen(12, num_heads=3, qk_norm=True, norm_epsilon=1e12)
    oracle.assert_close(layer(X), layers.expected(layer.params, X, scale=0))


def test_weights_can_be_sown_for_one_call():
    layer = layers.Linen(12, num_heads=3)
    layer(X)
    assert layer.sown is None
    layer(X, sow_weights=True)
    assert layer.sown[0].shape == (2, 3, 7, 7)


def test_partitioned_initializers():
    init, names = jax.nn.initializers.normal(), (None, "model", None)
    variables = jattn.MultiHeadAttention(3, kernel_init=nn.with_partitioning(init, names)).init(
        KEY, X
    )
    assert nn.get_partition_spec(variables)["params"]["key"]["kernel"] == jax.P(*names)


def test_dropout_acts_only_when_asked_and_keeps_the_mask():
    layer = layers.Linen(12, num_heads=3, dropout_rate=0.5)
    plain = layer(X, mask=CAUSAL, deterministic=True)
    oracle.assert_close(plain, layers.expected(layer.params, X, allowed=CAUSAL))
    dropped = layer(X, mask=CAUSAL, deterministic=False)
    assert not np.allclose(dropped, plain)
    assert not np.allclose(dropped, layer(X, mask=CAUSAL, deterministic=False, seed=1))
    changed = np.where(np.arange(7)[:, None] > 3, 0, X)
    oracle.assert_close(layer(changed, mask=CAUSAL, deterministic=False)[:, :4], dropped[:, :4])
    oracle.assert_close(layer(X, mask=CAUSAL, deterministic=False, method="trace").output, dropped)


def test_mixed_precision():
    layer = layers.Linen(
        12, num_heads=3, dtype=jnp.bfloat16, qk_norm=True, sinks=True, use_bias=True
    )
    assert {x.dtype.name for x in jax.tree.leaves(layer.params)} == {"float32"}
    assert layer(X).dtype == jnp.bfloat16
    oracle.assert_close(layer(X), layers.expected(layer.params, X), jnp.bfloat16)


def test_precision_and_backend_reach_the_computation():
    settings = {"num_heads": 3, "precision": "high", "backend": "reference", "sow_weights": True}
    shape = jax.ShapeDtypeStruct(X.shape, X.dtype)
    text = jax.jit(lambda x: layers.Linen(12, **settings)(x)).lower(shape).as_text()
    assert text.count("dot_general") == text.count("[HIGH, HIGH]") >= 6


def test_lists_among_the_settings_become_tuples():
    given = jattn.MultiHeadAttention(3, use_bias=["out"], backend=["cudnn", "auto"])
    assert {given} == {jattn.MultiHeadAttention(3, use_bias=("out",), backend=("cudnn", "auto"))}


def test_selected_indices_are_checked_against_a_context_and_a_cache():
    layer, mask = layers.Linen(12, num_heads=3), masks.selected(np.full((1, 7, 1), 9))
    context, cache = normal(1, 2, 9, 12), layer(method="init_cache", batch=2, capacity=8)
    for given in (context, layer(context, method="project_context")):
        with pytest.raises(ValueError, match="among 9 keys"):
            layer(X, given, mask=mask)
    with pytest.raises(ValueError, match="among 8 keys"):
        layer(X, cache, mask=mask, method="decode")


def test_logical_axes():
    variables = jattn.MultiHeadAttention(3, logical_axes=True).init(KEY, X)
    specs = nn.get_partition_spec(variables)["params"]
    assert specs["key"]["kernel"] == jax.P("embed", "kv_heads", "kv")
    y = jattn.MultiHeadAttention(3, logical_axes=True).apply(variables, X)
    oracle.assert_close(y, layers.expected(nn.unbox(variables)["params"], X))


@pytest.mark.parametrize("backend", ["auto", "small-tiles"])
def test_under_scan_remat_and_vmap(backend):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, mask):
            attend = nn.remat(jattn.MultiHeadAttention)(3, backend=backend, name="attend")
            return x + attend(x, mask=mask), None

    lifted = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
    stack = nn.scan(Block, in_axes=nn.broadcast, length=2, **lifted)()
    mask = masks.lengths(np.array([7, 3]))
    variables = layers.random_like(jax.eval_shape(stack.init, KEY, X, mask))

    def scanned(variables):
        return jnp.sin(jax.vmap(lambda x, mask: stack.apply(variables, x, mask)[0])(X, mask)).sum()

    def unrolled(variables, x=X):
        for i in range(2):
            params = jax.tree.map(lambda w, i=i: w[i], variables["params"]["attend"])
            flax = nn.MultiHeadDotProductAttention(3, use_bias=False)
            x = x + flax.apply(
                {"params": params}, x, mask=np.arange(7) < np.asarray(mask.n)[:, None, None, None]
            )
        return jnp.sin(x).sum()

    results = (jax.jit(jax.value_and_grad(loss))(variables) for loss in (scanned, unrolled))
    jax.tree.map(oracle.assert_close, *results)


def test_trace_is_a_pytree_that_prints_as_a_table():
    x = np.zeros((4, 16, 512), "f4")
    layer = layers.Linen(512, num_heads=4)
    trace = jax.eval_shape(lambda x: layer(x, method="trace"), x)
    rows = {line.split()[0]: line for line in str(trace).splitlines()}
    for names, shape in {
        "x joined_q joined_k joined_v joined_heads output": "[4, 16, 512]",
        "q k v head_outputs": "[4, 4, 16, 128]",
        "raw_scores scaled_scores masked_scores weights": "[4, 4, 16, 16]",
    }.items():
        assert all(shape in rows[name] for name in names.split())
    assert trace._repr_html_().count("<tr>") == len(rows)


def test_weights_beyond_the_limit_are_refused_unbuilt():
    with pytest.raises(ValueError, match=r"4,800,000,000 bytes.*max_weight_bytes"):
        layers.Linen(12, num_heads=3)(np.zeros((20_000, 12), "f4"), method="trace")
    assert (
        layers.Linen(12, num_heads=3, max_weight_bytes=1176)(X, method="trace").weights.nbytes
        == 1176
    )


@pytest.mark.parametrize("build", layers.BOTH)
@pytest.mark.parametrize(
    ("settings", "options", "error", "message"),
    [
        ({"num_heads": 5}, {}, ValueError, "set d_k"),
        ({"num_heads": 0}, {}, ValueError, "at least 1"),
        ({"num_kv_heads": 2}, {}, ValueError, "multiple"),
        ({"dropout_rate": 1.5}, {}, ValueError, "below 1"),
        ({"use_bias": "query"}, {}, ValueError, "tuple"),
        ({"rope": True}, {}, TypeError, "Rope"),
        ({}, {"positions": np.arange(7)}, ValueError, "rope="),
        ({}, {"mask": np.ones((2, 7, 7), bool)}, ValueError, r"mask\[:, None\]"),
        ({}, {"mask": np.ones((7, 7))}, TypeError, "astype"),
        ({}, {"is_causal": True}, TypeError, "is_causal"),
        ({}, {"x": X.astype(int)}, TypeError, "float32"),
        ({}, {"x": X[0, 0]}, ValueError, "seq, features"),
        ({}, {"x": X[..., :9]}, ValueError, "feature"),
        ({}, {"context": masks.causal()}, TypeError, "mask="),
        ({}, {"context": X[0]}, ValueError, "context"),
        ({"dropout_rate": 0.5}, {}, ValueError, "deterministic=False"),
        ({"max_weight_bytes": 1175}, {"sow_weights": True}, ValueError, "max_weight_bytes"),
        ({"backend": ("tiled", "flash")}, {}, ValueError, "backend must be"),
        ({"backend": ["cudnn", "splash"]}, {}, ValueError, "not cudnn, as .*not splash, as"),
        ({}, {"mask": masks.selected(np.full((1, 7, 1), 7))}, ValueError, "among 7 keys"),
    ],
)
def test_mistakes_are_named(build, settings, options, error, message):
    with pytest.raises(error, match=message):
        build(12, **{"num_heads": 3} | settings)(**{"x": X} | options)


def test_parameters_are_never_ignored():
    variables = nn.MultiHeadDotProductAttention(3).init(KEY, X)
    with pytest.raises(ValueError, match=r"key/bias.*use_bias"):
        jattn.MultiHeadAttention(3).apply(variables, X)
