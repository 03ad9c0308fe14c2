"""`LinearAttention` against NumPy, and its decoding against its full pass."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

import jattn
from jattn import masks
from jattn._linear import block, layouts
from tests.support.flax_nnx import nnx
from tests.support.linear import assert_close, layer_output

SIZES = {"num_heads": 4, "num_key_heads": 2, "d_k": 5, "d_v": 7}
KIMI = {"decay": "feature", "gate_rank": 6, "gate_activation": "sigmoid", "max_beta": 2.0}
LAYER = jattn.LinearAttention(**SIZES)
X = np.random.default_rng(0).normal(size=(3, 16, 9)).astype(np.float32)


@functools.cache
def variables_of(layer):
    shapes, rng = jax.eval_shape(layer.init, jax.random.key(0), X), np.random.default_rng(1)
    params = jax.tree.map(lambda x: rng.normal(0, 0.5, x.shape).astype(x.dtype), shapes)["params"]
    return {"params": params | {"A_log": params["A_log"] - params["A_log"].dtype.type(2)}}


def expected(x, layer=LAYER):
    options = {"max_beta": layer.max_beta, "gate_activation": layer.gate_activation}
    return layer_output(variables_of(layer)["params"], x, **options)


def new_cache(layer=LAYER, batch=3, **options):
    return layer.apply(variables_of(layer), batch=batch, **options, method="init_cache")


def decode(x, cache, lengths=None, of=LAYER, **options):
    return of.apply(variables_of(of), x, cache, lengths, **options, method="decode")


def restored(cache, into):
    return serialization.from_bytes(into, serialization.to_bytes(cache))


step = jax.jit(decode, static_argnames="of")


@pytest.mark.parametrize("options", [{}, KIMI, {"conv_size": 1, "out_features": 2}])
def test_a_plain_call(options):
    layer = jattn.LinearAttention(**SIZES, **options)
    got = jax.jit(layer.apply)(variables_of(layer), X)
    assert_close(got, np.stack([expected(x, layer) for x in X]))


def test_padding_anywhere_and_segments_equal_the_texts_alone():
    rng = np.random.default_rng(2)
    valid, ids = rng.random((3, 16)) < 0.7, np.cumsum(rng.random((3, 16)) < 0.2, -1)
    x = np.where(valid[..., None], X, np.nan)

    def run(variables, x):
        y = LAYER.apply(variables, x, mask=masks.padding(valid) & masks.segments(ids))
        return y.sum(), y

    gradients, y = jax.jit(jax.grad(run, (0, 1), has_aux=True))(variables_of(LAYER), x)
    want = np.zeros(X.shape)
    for b in range(3):
        for segment in np.unique(ids[b, valid[b]]):
            own = valid[b] & (ids[b] == segment)
            want[b, own] = expected(X[b, own])
    assert_close(y, want)
    assert all(np.isfinite(each).all() and each.any() for each in jax.tree.leaves(gradients))
    assert not np.asarray(gradients[1])[~valid].any()


def test_a_nan_stays_in_its_segment():
    x, ids = X.copy(), np.arange(16) // 6
    x[:, 4] = np.nan
    mask = masks.segments(ids) & masks.lengths(14)
    y = jax.jit(LAYER.apply)(variables_of(LAYER), x, mask=mask)[0]
    assert np.isnan(y[4:6]).all() and not y[14:].any()
    assert_close(y[:4], expected(X[0, :4]))
    assert_close(y[6:12], expected(X[0, 6:12]))


def test_the_l2_norm_has_its_epsilon_inside_the_root():
    assert_close(block.l2_norm(jnp.array([0.001])), np.array([0.5**0.5]))


def take_a_step(rng, cache, texts, layer, packed, width):
    """Gives each example some new tokens, checks their outputs, and adds them to `texts`."""
    counts = rng.integers(0, width + 1, 3)
    new = [rng.normal(size=(n, 9)).astype(np.float32) for n in counts]
    texts[:] = [np.concatenate(pair) for pair in zip(texts, new, strict=True)]
    if packed:
        ids = np.concatenate([[-1, *[b] * counts[b]] for b in rng.permutation(3)]).astype(int)
        ids = np.pad(ids, (0, 3 * width + 3 - len(ids)), constant_values=-1)
        real, options = [ids == b for b in range(3)], {"example_ids": ids}
    else:
        rows = np.arange(width) < counts[:, None]
        real, options = [rows & (np.arange(3) == b)[:, None] for b in range(3)], {"lengths": counts}
    x = np.full((*real[0].shape, 9), np.nan, np.float32)
    want = np.zeros(x.shape)
    for own, tokens, text in zip(real, new, texts, strict=True):
        if len(tokens):
            x[own], want[own] = tokens, expected(text, layer)[-len(tokens) :]
    y, cache = step(x, cache, **options, of=layer)
    assert_close(y, want)
    return cache


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "rewind"), [({}, 0), (KIMI, 3), ({"conv_size": 1, "backend": "tiled"}, 1)]
)
def test_any_steps_and_edits_give_the_rows_of_the_full_pass(options, rewind, monkeypatch):
    monkeypatch.setattr(layouts, "PIECE", 4)
    rng, layer = np.random.default_rng(rewind), jattn.LinearAttention(**SIZES, **options)
    cache, texts = new_cache(layer, rewind=rewind), [X[0, :0]] * 3
    for _ in range(25):
        packed, width = [(False, 1), (False, 8), (True, 10)][rng.integers(3)]
        cache, edit = take_a_step(rng, cache, texts, layer, packed, width), rng.integers(6)
        if edit < 2:
            n = rng.integers(0, np.asarray(cache.rewindable) + 1)
            cache, texts = cache.rewind(n), [x[: len(x) - i] for x, i in zip(texts, n, strict=True)]
        elif edit == 2:
            order = rng.integers(0, 3, 3)
            cache, texts = cache.reorder(order), [texts[i] for i in order]
        elif edit == 3:
            cache, texts[1] = cache.reset(np.arange(3) == 1), X[0, :0]
        elif edit == 4:
            cache, texts[2] = cache.insert(2, cache.reorder([0])), texts[0]
        assert cache.lengths.tolist() == [len(text) for text in texts]


def test_rewind_is_exact_up_to_its_limit_and_refused_beyond():
    _, cache = step(X[:, :8], new_cache(rewind=2))
    y, _ = step(X[:, 8:], cache.rewind(2))
    assert_close(y[0], expected(np.delete(X[0], [6, 7], 0))[6:])
    for too_far in (lambda: cache.rewind(3), lambda: cache.rewind(2).rewind(1)):
        with pytest.raises(ValueError, match=r"init_cache\(rewind="):
            too_far()
    y, cache = step(X[:, 8:], jax.jit(lambda c: c.rewind(np.array([0, 3, 2])))(cache))
    assert cache.overflowed.tolist() == np.isnan(y).all((1, 2)).tolist() == [False, True, False]
    assert cache.lengths.tolist() == [16, 8, 14]
    assert cache.fits(10**6).tolist() == [True, False, True]


def test_a_reset_clears_nan():
    _, cache = step(X[:, :8] * np.nan, new_cache(rewind=2))
    y, _ = step(X[:, :8], cache.reset(np.array([True, False, False])))
    assert_close(y[0], expected(X[0, :8]))
    assert np.isnan(y[1:]).all()


def test_impossible_steps_are_errors_or_under_jit_overflow():
    with pytest.raises(ValueError, match="between 0 and the 8 new tokens"):
        decode(X[:, :8], new_cache(), [1, 9, 0])
    y, cache = step(X[:, :8], new_cache(), np.array([1, 9, 0]))
    assert cache.overflowed.tolist() == np.isnan(y).any((1, 2)).tolist() == [False, True, False]
    ids = np.array([0, 1, 1, 0, -1])
    with pytest.raises(ValueError, match="next to each other"):
        decode(X[0, :5], new_cache(), example_ids=ids)
    y, cache = step(X[0, :5], new_cache(), example_ids=ids)
    assert cache.overflowed[0] and np.isnan(y[0]).all() and not y[4].any()


@pytest.mark.parametrize("rewind", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_packed_step_has_the_gradients_of_the_texts_alone(monkeypatch, rewind):
    monkeypatch.setattr(layouts, "PIECE", 3)
    ids = np.array([2] * 8 + [-1, 3] + [0] * 5)
    x, real = np.where(ids[:, None] < 0, np.nan, X[0, :15]), ids >= 0

    def packed(variables, x):
        cache = LAYER.init_cache(batch=4, rewind=rewind)
        return jnp.sin(LAYER.apply(variables, x, cache, example_ids=ids, method="decode")[0]).sum()

    def plain(variables, x):
        return jnp.sin(
            LAYER.apply(variables, x, mask=masks.segments(ids) & masks.padding(real))
        ).sum()

    got, wanted = (jax.jit(jax.grad(f, (0, 1)))(variables_of(LAYER), x) for f in (packed, plain))
    jax.tree.map(lambda a, b: assert_close(a, np.asarray(b)), got, wanted)


def test_a_cache_needs_parameters_only_to_find_d_k():
    y, _ = step(X[:, :8], LAYER.init_cache(batch=3))
    assert_close(y[0], expected(X[0, :8]))
    with pytest.raises(ValueError, match="needs the parameters"):
        jattn.LinearAttention(3).init_cache(batch=3)


def test_strict_promotion_with_64_bit_types():
    lengths, ids = np.array([8, 2, 0], np.int32), np.array([1, 1, 1, 0, -1], np.int32)

    def run(x):
        cache = new_cache(dtype=jnp.float32, rewind=1)
        plain = LAYER.apply(variables_of(LAYER), x, mask=masks.lengths(lengths))
        padded, cache = decode(x, cache, lengths)
        return plain, padded, decode(x[0, :5], cache.rewind(1), example_ids=ids)[0]

    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert {y.dtype.name for y in jax.eval_shape(run, X[:, :8])} == {"float32"}


def test_a_stack_of_caches_in_a_scan_of_layers():
    @jax.jit
    def run(x, stack):
        def one(carry, index):
            return decode(*carry, layer=index), None

        return jax.lax.scan(one, (x, stack), jnp.arange(2))[0]

    _, stack = run(X[:, :8], new_cache(batch=(2, 3)))
    y, _ = run(X[::-1, 8:], stack.reorder([2, 1, 0]))
    assert_close(y[0], expected(expected(X[2]))[8:], 1e-4)


def test_float32_inputs_are_not_rounded_to_the_parameters_type():
    layer = jattn.LinearAttention(**SIZES, param_dtype=jnp.bfloat16)
    y, _ = step(X[0, 8:], step(X[0, :8], new_cache(layer, batch=()), of=layer)[1], of=layer)
    assert_close(y, expected(X[0], layer)[8:])


def test_bfloat16_computes_in_it_around_a_float32_state():
    layer = jattn.LinearAttention(**SIZES, dtype=jnp.bfloat16)
    y, cache = step(X, new_cache(layer), of=layer)
    assert (y.dtype, cache.state.dtype) == (jnp.bfloat16, jnp.float32)
    assert_close(y[0], expected(X[0], layer), 0.05)


@pytest.mark.parametrize("way", ["flax", "pickle", "export", "orbax"])
def test_a_cache_can_be_saved(way, tmp_path):
    _, cache = step(X[:, :8], new_cache(rewind=2))
    run = step
    if way == "flax":
        cache = restored(cache, into=new_cache(rewind=2))
    elif way == "pickle":
        assert pickle.loads(pickle.dumps(LAYER)) == LAYER
        cache = pickle.loads(pickle.dumps(cache))
    elif way == "export":
        exported = jax.export.export(step)(X[:, 8:], cache)
        assert "@jattn_linear" not in exported.mlir_module()
        run = jax.export.deserialize(exported.serialize()).call
    else:
        with pytest.importorskip("orbax.checkpoint").StandardCheckpointer() as orbax:
            orbax.save(tmp_path / "cache", cache)
            orbax.wait_until_finished()
            cache = orbax.restore(tmp_path / "cache", new_cache(rewind=2))
    assert_close(run(X[:, 8:], cache)[0][1], expected(X[1])[8:])


@pytest.mark.nnx
def test_nnx_has_the_same_parameters_and_results():
    linen = jattn.LinearAttention(**SIZES, **KIMI)
    layer = nnx.eval_shape(
        lambda: jattn.nnx.LinearAttention(**SIZES, **KIMI, in_features=9, rngs=nnx.Rngs(0))
    )
    params, state = variables_of(linen)["params"], nnx.state(layer)
    assert jax.tree.map(np.shape, nnx.to_pure_dict(state)) == jax.tree.map(np.shape, params)
    nnx.replace_by_pure_dict(state, params)
    nnx.update(layer, state)
    layer = pickle.loads(pickle.dumps(layer))
    assert_close(nnx.jit(lambda m: m(X))(layer)[0], expected(X[0], linen))
    y, _ = nnx.jit(lambda m: m.decode(X, m.init_cache(batch=3)))(layer)
    assert_close(y[0], expected(X[0], linen))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: jattn.LinearAttention(4, num_key_heads=3), "multiple of num_key_heads"),
        (lambda: jattn.LinearAttention(4, decay="token"), "'head' or 'feature'"),
        (lambda: jattn.LinearAttention(4, max_beta=3), "at most 2"),
        (lambda: jattn.LinearAttention(4, backend="cudnn"), "backend must be one of"),
        (lambda: jattn.LinearAttention(4, conv_sise=2), "Did you mean 'conv_size'"),
        (lambda: jattn.LinearAttention(4).init(jax.random.key(0), X), "set d_k"),
        (lambda: LAYER.apply(variables_of(LAYER), X, mask=masks.window(3)), "got a window"),
        (lambda: decode(X, None), "this layer's init_cache"),
        (lambda: decode(X, new_cache(batch=2)), "cache is for batch"),
        (lambda: decode(X, new_cache(LAYER.clone(conv_size=2))), "this layer needs"),
        (lambda: new_cache().reset([0, 1, 0]), "flag"),
        (lambda: new_cache().rewind(0, keep=[[0]]), "decode the accepted ones again"),
        (lambda: restored(new_cache(rewind=2), into=new_cache()), "same rewind"),
        (lambda: new_cache().reorder([3]), "between 0 and 2"),
        (lambda: new_cache().insert(0, new_cache(rewind=1)), "same layer's init_cache"),
        (lambda: new_cache().insert(1, new_cache()), "do not fit"),
    ],
)
def test_mistakes_name_their_fix(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()


@pytest.mark.parametrize("kind", ["padded", "packed", "stack"])
def test_a_donated_cache_is_not_copied(kind, native):
    layer = jattn.LinearAttention(4, d_k=128)
    x = np.ones((9, 9) if kind == "packed" else (8, 1, 9), np.float32)
    cache = new_cache(layer, (16, 8) if kind == "stack" else 64 if kind == "packed" else 8)
    options = {"packed": {"example_ids": np.arange(9)}, "stack": {"layer": 1}}.get(kind, {})

    def run(variables, cache, x, options):
        return layer.apply(variables, x, cache, **options, method="decode")

    program = jax.jit(run, donate_argnums=1).lower(variables_of(layer), cache, x, options).compile()
    assert program.memory_analysis().temp_size_in_bytes < cache.state.nbytes / 4


def test_logical_axes_and_tabulate():
    layer = jattn.LinearAttention(**SIZES, **KIMI, logical_axes=True)
    params = jax.eval_shape(layer.init, jax.random.key(0), X)["params"]
    assert params["key"]["kernel"].names == ("embed", "kv_heads", "kv")
    assert params["value_conv"].names == ("taps", "heads", "kv")
    assert "decay_down" in layer.tabulate(jax.random.key(0), X, console_kwargs={"width": 200})
