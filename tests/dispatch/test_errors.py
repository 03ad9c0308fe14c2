"""A caller's mistake raises an error that names the remedy, even with chex switched off."""

import subprocess
import sys

import chex
import jax
import numpy as np
import pytest

import jattn
from jattn import masks, scores

X = np.ones((3, 3, 4, 8), "f4")
ONE_QUERY = X[:, :, :1]


@pytest.fixture(autouse=True)
def without_chex():
    chex.disable_asserts()
    yield
    chex.enable_asserts()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"q": ONE_QUERY, "mask": masks.causal()}, ValueError, "q_offset=3"),
        ({"q": ONE_QUERY, "mask": masks.lengths(2) | ~masks.window(1)}, ValueError, "q_offset"),
        ({"q": ONE_QUERY, "score_mod": scores.chain(scores.alibi(3))}, ValueError, "q_offset"),
        ({"q": ONE_QUERY, "mask": masks.segments([0, 0, 1, 1])}, ValueError, "per query"),
        ({"q_offset": 1.5}, TypeError, "integers"),
        ({"q_offset": np.array([1, 2])}, ValueError, "batch axes"),
        ({"mask": np.ones((4, 4))}, TypeError, r"astype\(bool\).*bias="),
        ({"mask": np.ones((4, 4), int)}, TypeError, r"astype\(bool\)"),
        ({"mask": masks.causal}, TypeError, r"masks\.causal\(\)"),
        ({"mask": "causal"}, TypeError, "mask must be"),
        ({"mask": np.ones((3, 4, 4), bool)}, ValueError, r"mask\[:, None\].*mask\[None\]"),
        ({"mask": masks.causal() & np.ones((3, 4, 4), bool)}, ValueError, r"mask\[:, None\]"),
        ({"mask": np.ones(4, bool)}, ValueError, "rank 2"),
        ({"mask": masks.padding(np.ones((3, 5), bool))}, ValueError, "per key"),
        ({"mask": masks.from_fn(lambda h, i, j: i - j)}, TypeError, "bool"),
        ({"mask": masks.from_fn(lambda h, i, j, x: x, np.ones(4, bool))}, ValueError, "batch axes"),
        ({"bias": np.ones((4, 4), bool)}, TypeError, "mask="),
        ({"bias": np.ones((4, 4), int)}, TypeError, "float32"),
        ({"bias": np.ones((3, 4, 4))}, ValueError, r"bias\[:, None\]"),
        ({"bias": scores.alibi(3)}, TypeError, "score_mod="),
        ({"k": X[:, :, :3]}, ValueError, "k and v must agree"),
        ({"k": X[..., :7]}, ValueError, "d_k"),
        ({"q": X[0]}, ValueError, "same rank"),
        ({"q": X[:1]}, ValueError, "batch axis"),
        ({"q": X.astype("i4")}, TypeError, "astype"),
        ({"q": np.ones((3, 4, 4, 8))}, ValueError, "4 query heads .* 3 key/value"),
        ({"score_mod": lambda score: score}, TypeError, "from_fn"),
        ({"score_mod": scores.alibi(4)}, ValueError, "4 heads"),
        ({"sinks": np.ones(2)}, ValueError, "2 heads"),
        ({"scale": np.ones(3)}, ValueError, "one number"),
        ({"scale": float("nan")}, ValueError, "finite"),
        ({"dropout_rate": 1.5, "rng": jax.random.key(0)}, ValueError, "below 1"),
        ({"dropout_rate": 0.5}, ValueError, "rng="),
        ({"dropout_rate": 0.5, "rng": 0}, TypeError, "jax.random.key"),
        ({"precision": "best"}, ValueError, "highest"),
        ({"backend": "flash"}, ValueError, "'auto', .*'reference', 'tiled'"),
        ({"backend": "cudnn"}, ValueError, "cannot take this call"),
    ],
)
@pytest.mark.parametrize("function", [jattn.attention, jattn.explain])
def test_bad_arguments(function, arguments, error, message):
    with pytest.raises(error, match=message):
        function(**{"q": X, "k": X, "v": X} | arguments)


@pytest.mark.parametrize("mask", [np.ones((3, 1, 4, 4), bool), masks.lengths([1, 2, 3])])
def test_a_mask_does_not_grow_the_batch(mask):
    with pytest.raises(ValueError, match="size 1"):
        jattn.attention(X[:1], X[:1], X[:1], mask=mask)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: masks.window(-1), ValueError, "at least 0"),
        (lambda: masks.window(2.5), TypeError, "int"),
        (lambda: masks.padding([0.0, -1e9]), TypeError, "bias="),
        (lambda: masks.padding([101, 7, 0]), ValueError, "pad_id"),
        (lambda: masks.lengths([-1]), ValueError, "negative"),
        (lambda: masks.segments(np.array([2**40, 0])), ValueError, "fit in int32"),
        (lambda: masks.causal() and masks.causal(), TypeError, "truth value"),
        (lambda: masks.causal() & np.ones((2, 2)), TypeError, "boolean"),
        (lambda: scores.soft_cap(0), ValueError, "positive"),
        (lambda: scores.relative_bias(np.ones(8)), ValueError, r"\[buckets, heads\]"),
        (lambda: scores.relative_bias(np.ones((32, 2)), max_distance=8), ValueError, "at least 9"),
    ],
)
def test_bad_masks_and_modifiers(make, error, message):
    for run in (make, jax.jit(make)):
        with pytest.raises(error, match=message):
            run()


def test_a_function_sees_the_present_values_of_its_variables():
    def near(head, query, key):
        return abs(query - key) <= width

    v = np.eye(4, dtype="f4")[None]
    for width in (0, 2):
        weights = jattn.attention(v, v, v, mask=masks.from_fn(near))
        assert (weights[0, 0] > 0).sum() == width + 1


def test_a_drop_in_does_not_guess_where_the_queries_stand():
    for attend in (jattn.compat.dot_product_attention, jattn.compat.flax_attention_fn):
        with pytest.raises(ValueError, match=r"nothing says where .* q_offset"):
            attend(X[:, :1], X, X, mask=masks.causal())


def test_a_closed_over_tracer_is_named(backend):
    def loss(slope):
        modifier = scores.from_fn(lambda score, h, i, j: score * slope)
        return jattn.attention(X, X, X, score_mod=modifier, backend=backend).sum()

    def attend(n):
        return jattn.attention(X, X, X, mask=masks.from_fn(lambda h, i, j: j < n), backend=backend)

    for transformed, argument in ((jax.grad(loss), 1.0), (jax.jit(attend), 1)):
        with pytest.raises(TypeError, match="closes over a traced array"):
            transformed(argument)


@pytest.mark.parametrize("api", ["linen", pytest.param("nnx", marks=pytest.mark.nnx)])
@pytest.mark.slow
def test_importing_has_no_side_effects(api):
    program = f"""
import sys, jax, flax.linen, flax.{api}, chex
before = dict(jax.config.values)
import jattn, jattn.{api}, jattn.compat, jattn.convert
assert jax.config.values == before
assert not {{"matplotlib", "torch"}} & sys.modules.keys()
jax.config.update("jax_num_cpu_devices", 3)  # refused once a backend has started
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_help_works_without_matplotlib():
    program = "import sys; sys.modules['matplotlib'] = None; import jattn; help(jattn)"
    assert b"merge_attention" in subprocess.check_output([sys.executable, "-c", program])


def test_a_mistyped_keyword_names_the_nearest():
    with pytest.raises(TypeError, match=r"explain takes no keyword 'masks'.*'mask'"):
        jattn.explain(X, X, X, masks=masks.causal())
    with pytest.raises(TypeError, match=r"parallel\.attention takes no .*'q_offset'"):
        jattn.parallel.attention(X, X, X, mesh=jax.make_mesh((1,), ("a",)), offset=3)
