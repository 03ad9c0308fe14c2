"""`masks.selected`: values and gradients, mistakes, and a cost that follows what is chosen."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from jattn import masks
from jattn._backends.native import backend as native_backend
from jattn._dispatch.options import Options
from jattn._engine.keys import Keys
from jattn._engine.plan.key_list import split
from jattn.masks._selected import Selected
from tests.support import oracle
from tests.support.problems import Problem, normal

LONG = {"q_len": 150, "k_len": 333, "q_offset": 170, "batch": 1, "heads": 4, "kv_heads": 1}
CASES = {
    "single keys": {"mask": ("selected", 1, 1, 9, "kv_head"), "sinks": True},
    "blocks, or a window": {
        "mask": ("&", ("|", ("selected", 4, 3, 2, "head"), ("window", 2, 0)), "padding"),
        "modifiers": ("alibi", "t5"),
        "bias": (0, 1, 1, 1),
    },
    "two lists and a negated one": {
        "mask": (
            "&",
            ("|", ("selected", 5, 2, 2, "all"), ("selected", 1, 4, 1, "kv_head")),
            ("~", ("selected", 2, 5, 1, "head")),
        ),
        "dtype": jnp.bfloat16,
    },
    "whole tiles": {"mask": ("selected", 64, 64, 3, "head"), **LONG},
    "many keys, causal": {
        "mask": ("&", ("selected", 1, 1, 300, "kv_head"), "causal"),
        "bias": (0, 0, 0, 1),
        **LONG,
    },
    "odd blocks": {"mask": ("&", ("selected", 70, 50, 4, "all"), "matrix"), **LONG},
}
SMALL = ["single keys", "blocks, or a window", "two lists and a negated one"]


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, "native") for name in CASES),
        *zip(SMALL, ["wide-tiles", "small-tiles", "wide-tiles"], strict=True),
        ("blocks, or a window", "reference"),
        ("many keys, causal", "tiled"),
        ("odd blocks", "tiled"),
    ],
    indirect=["backend"],
)
def test_matches_the_oracle(name, backend):
    problem = Problem(**CASES[name])
    problem.check(problem.poisoned(), backend=backend)


@pytest.mark.parametrize("backend", ["native", "wide-tiles"], indirect=True)
def test_vmap_over_the_lists_with_dropout_and_a_second_derivative(backend):
    q, k = normal(0, 4, 7, 6), normal(1, 2, 13, 6)
    lists = np.random.default_rng(0).integers(-1, 5, (3, 2, 4, 2))

    def results(backend):
        def loss(k, indices):
            mask = masks.selected(indices, q_block=2, k_block=3)
            options = {"dropout_rate": 0.2, "rng": jax.random.key(0), "backend": backend}
            return jnp.sin(jattn.attention(q, k, k, mask=mask, **options)).sum()

        return jax.vmap(lambda x: jax.jvp(lambda k: jax.grad(loss)(k, x), (k,), (k,)))(lists)

    got, wanted = (jax.jit(results, static_argnums=0)(name) for name in (backend, "reference"))
    jax.tree.map(oracle.assert_close, got, wanted)


@pytest.mark.parametrize(
    ("mask", "group", "as_array"),
    [
        (("selected", 1, 1, 15, "kv_head"), 1, False),
        (("selected", 1, 1, 16, "kv_head"), 1, True),
        (("selected", 1, 1, 16, "kv_head"), 2, False),  # two heads share each gathered key
        (("~", ("selected", 2, 3, 19, "head")), 2, True),
        (("~", ("selected", 2, 3, 18, "head")), 2, False),  # the array would be too large
        (("|", ("selected", 1, 1, 20, "all"), ("selected", 1, 2, 17, "head")), 2, True),
    ],
)
def test_the_loops_take_long_lists_as_arrays(mask, group, as_array):
    problem = Problem(mask, batch=1, heads=2 * group, kv_heads=2, q_len=13, k_len=315)
    q, k, v = problem.arrays.values()
    call = Options.of((1, 13), mask=problem.jattn_mask).on_grid(q, Keys(k, v))
    (part,) = jax.eval_shape(lambda: [x.call for x in split(call, in_loops=True)])
    assert (part.key_list is None and Selected not in map(type, part.mask.parts())) == as_array
    problem.check(problem.poisoned(), backend="tiled")


@pytest.mark.usefixtures("native")
def test_the_kernel_takes_a_long_list_under_not():
    problem = Problem(("~", ("selected", 1, 1, 300, "head")), batch=1, q_len=901, k_len=604)
    problem.check(problem.poisoned(), backend="native")


@pytest.mark.usefixtures("native")
def test_the_kernel_computes_only_the_listed_tiles():
    indices = np.tile([7, 2, 7, -1, 30], (1, 3, 1))
    q, k = normal(0, 2, 192, 4), normal(1, 2, 4096, 4)

    @jax.jit
    def count(options):
        call = split(options.on_grid(q, Keys(k, k)))[0].call
        rows = native_backend.forward(call)
        return native_backend.visits(call), native_backend.visits(call, rows)

    mask = masks.selected(indices, q_block=64, k_block=64)
    assert np.array(count(Options.of((192,), mask=mask))).tolist() == [[2 * 3 * 3] * 2] * 2
    assert jattn.explain(q, k, k, mask=mask).skipped == pytest.approx(1 - 5 / 64)


@pytest.mark.parametrize("backend", ["auto", "tiled"])
@pytest.mark.slow
def test_memory_is_linear(backend):
    def temporaries(length):
        def loss(q, k, indices):
            mask = masks.selected(indices, k_block=16) | masks.window(9)
            return jattn.attention(q, k, k, mask=mask, backend=backend).sum()

        q, k = (jax.ShapeDtypeStruct((heads, length, 8), "f4") for heads in (4, 1))
        lowered = jax.jit(jax.grad(loss, (0, 1))).lower(q, k, jnp.zeros((1, length, 4), "i4"))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporaries(300_000) <= 12 * temporaries(30_000)


def test_an_index_out_of_range_is_an_error_or_spoils_only_its_example():
    q, indices = normal(0, 3, 2, 5, 4), np.zeros((3, 1, 5, 2), int)
    indices[0, 0, 4, 1], indices[2, 0, 0, 0] = 3, -2

    def attend(indices):
        return jattn.attention(q, q, q, mask=masks.selected(indices, k_block=2))

    with pytest.raises(ValueError, match=r"one of the 3 blocks .* got -2 to 3"):
        attend(indices)
    output = np.asarray(jax.jit(attend)(indices))
    assert np.isnan(output[[0, 2]]).all()
    oracle.assert_close(output[1], oracle.attention(q, q, q, allowed=np.arange(5) < 2)[0][1])


@pytest.mark.parametrize(
    ("indices", "options", "error", "message"),
    [
        (np.zeros((5, 2), int), {}, ValueError, r"\[\.\.\., heads, blocks of queries, n\]"),
        (np.zeros((2, 5, 2), bool), {}, TypeError, "flatnonzero"),
        (np.zeros((2, 5, 2)), {}, TypeError, "integers"),
        (np.zeros((2, 5, 2), int), {"q_block": 2}, ValueError, r"\[\.\.\., heads, 3, n\]"),
        (np.zeros((3, 5, 2), int), {}, ValueError, "heads is 4, 2"),
        (np.zeros((2, 5, 2), int), {"k_block": 0}, ValueError, "at least 1"),
    ],
)
def test_mistakes_are_named(indices, options, error, message):
    q, k = normal(0, 4, 5, 3), normal(1, 2, 7, 3)
    with pytest.raises(error, match=message):
        jattn.attention(q, k, k, mask=masks.selected(indices, **options))


def test_an_axis_that_could_mean_batch_or_heads_is_refused():
    q = normal(0, 2, 2, 5, 3)
    with pytest.raises(ValueError, match="batch or heads"):
        jattn.attention(q, q, q, mask=masks.selected(np.zeros((2, 5, 1), int)))


def test_decode_refuses_a_list_that_opens_keys_beyond_the_tokens_in_any_row():
    q, indices = normal(0, 1, 2, 6, 3), np.zeros((1, 1, 6, 1), int)
    cache = jattn.KVCache.create(batch=1, capacity=12, num_kv_heads=2, d_k=3)

    def decode(block):
        indices[0, 0, 3] = block
        mask = masks.causal() | masks.selected(indices.copy(), k_block=2)
        return jattn.decode(q, q, q, cache, mask=mask)[0], mask

    output, mask = decode(2)
    oracle.assert_close(output, jattn.attention(q, q, q, mask=mask, backend="reference"))
    with pytest.raises(ValueError, match="one call"):
        decode(3)
