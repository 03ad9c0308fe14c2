"""Keys that are read where they lie: in the pages of a pool, or shared by a whole batch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from jattn import masks, scores
from jattn._backends.native import backend as native_backend
from jattn._dispatch.attention import attend
from jattn._dispatch.options import Options
from jattn._dispatch.statistics import attend_with_statistics
from jattn._engine.keys import Keys
from jattn._engine.plan.shared_keys import fold_sharers
from tests.support import oracle
from tests.support.problems import Problem, normal


@pytest.mark.parametrize(
    ("backend", "page_size", "q_len", "dtype", "mask"),
    [
        ("native", 16, 1, "float32", "lengths"),
        ("native", 100, 1, "int8", ("&", "causal", "padding")),
        ("native", 64, 1, "bfloat16", ("selected", 1, 5, 30, "kv_head")),
        ("native", 7, 70, "int8", ("&", "causal", "padding")),
        ("tiled", 7, 3, "int8", ("&", "causal", "padding")),
        ("wide-tiles", 16, 3, "float32", ("selected", 2, 5, 3, "head")),
    ],
    indirect=["backend"],
    ids=str,
)
def test_pages_give_what_their_keys_would(backend, page_size, q_len, dtype, mask):
    count = 300 // page_size
    sizes = {"q_len": q_len, "k_len": count * page_size, "d_k": 19, "d_v": 17}
    problem = Problem(mask, ("alibi",), q_offset=np.array([200, 90]), **sizes)
    stored, scales = problem.arrays, {}
    for name in "kv":
        stored[name] = (stored[name] * 20).round().astype(dtype).astype("f4") / 32
    expected, wanted = problem.expected()
    q, k, v = problem.poisoned().values()
    table = np.random.default_rng(0).permutation(2 * count + 3)[: 2 * count].reshape(2, count)

    def paged(x):
        pool = np.zeros((3, 2 * count + 3, page_size, *x.shape[3:]), x.dtype)
        pool[:, table] = x.swapaxes(0, 1).reshape(3, 2, count, page_size, *x.shape[3:])
        return pool

    if dtype == "int8":
        unread = np.isnan(k[..., 0])
        scales = dict.fromkeys(("k_scale", "v_scale"), paged(np.where(unread, k[..., 0], 1 / 32)))
        k, v = stored["k"] * 32, stored["v"] * 32
    k, v = paged(k.astype(dtype)), paged(v.astype(dtype))
    options = Options.of((2, q_len), backend=backend, **problem.options({}))
    keys = Keys(k, v, page_table=table.astype("i4"), **scales)
    oracle.assert_close(attend(q, keys, options), expected)
    if q_len > 1:
        gradient = jax.jit(jax.grad(lambda q: (attend(q, keys, options) * problem.cotangent).sum()))
        oracle.assert_close(gradient(q), wanted["q"])


def test_shared_keys_with_options_for_each_example(backend):
    q, k, v = normal(0, 5, 3, 4, 2, 6), normal(1, 1, 3, 2, 90, 6), normal(2, 1, 3, 2, 90, 7)
    offset = np.random.default_rng(0).integers(0, 88, (5, 3))
    behind = offset[..., None, None, None] + np.arange(2)[:, None] - np.arange(90)
    bias = -np.array(oracle.alibi_slopes(4))[:, None, None] * behind
    options = {"mask": masks.causal(), "score_mod": scores.alibi(4), "backend": backend}
    output = jattn.attention(q, k, v, q_offset=offset, **options)
    oracle.assert_close(output, oracle.attention(q, k, v, allowed=behind >= 0, bias=bias)[0])


@pytest.mark.usefixtures("native")
def test_a_shared_prefix_is_read_once():
    q, k = jnp.ones((32, 8, 1, 4)), jnp.ones((1, 8, 256, 4))
    call, _ = fold_sharers(Options.of((32, 1)).on_grid(q, Keys(k, k)))
    assert native_backend.visits(call).tolist() == [8 * 4] * 2


@pytest.mark.parametrize("backend", ["reference", "tiled", "native"], indirect=True)
def test_a_position_of_minus_one_is_an_empty_slot_whatever_the_mask(backend):
    q, k, v = normal(0, 2, 6, 4, 5), normal(1, 2, 3, 9, 5), normal(2, 2, 3, 9, 7)
    positions = np.random.default_rng(0).integers(-3, 6, (2, 3, 9)).clip(-1).astype("i4")
    held = positions[..., None] >= 0
    keys = Keys(np.where(held, k, np.nan), np.where(held, v, np.nan), positions=positions)
    expected = oracle.attention(q, k, v, allowed=held.mT.repeat(2, 1))[0]
    oracle.assert_close(attend(q, keys, Options.of((2, 4), backend=backend)), expected)


@pytest.mark.parametrize(
    ("backend", "entry", "storage"),
    [
        ("native", [3, 0], "floats"),
        ("native", 2, "int8"),
        ("native", 1, "pages"),
        ("small-tiles", [3, 0], "int8"),
        ("wide-tiles", [1, 2], "pages"),
        ("wide-tiles", 2, "floats"),
        ("reference", [3, 0], "pages"),
        ("auto", 3, "float8"),
    ],
    indirect=["backend"],
    ids=str,
)
def test_each_example_reads_its_entry(backend, entry, storage):
    entry, q = np.int32(entry), normal(0, 2, 6, 7, 5)
    k, v = (normal(1, 2, 4, 2, 3, 12, 5) * 3).round()
    own = [x[entry, [0, 1]] for x in (k, v)]
    keys = Keys(k, v, entry=entry)
    if storage == "pages":
        keys = keys.map_stored(lambda x: x.swapaxes(1, 2).reshape(4, 3, 6, 4, 5)[:, :, ::-1])
        keys = keys.replace(page_table=np.int32([[5, 4, 3], [2, 1, 0]]))
    elif storage != "floats":
        dtype = np.int8 if storage == "int8" else jax.numpy.float8_e4m3fn
        halves = np.full(k.shape[:-1], 0.5, "f4")
        keys = Keys((2 * k).astype(dtype), (2 * v).astype(dtype), halves, halves, entry=entry)
    options = Options.of((2, 7), mask=masks.causal(), q_offset=4, backend=backend)
    expected, gradients = oracle.attention(q, *own, allowed=np.tri(7, 12, 4, bool))
    output, pull_back = jax.vjp(lambda q: attend(q, keys, options), q)
    oracle.assert_close(output, expected)
    oracle.assert_close(pull_back(q)[0], gradients(q)["q"])
    _, found = attend_with_statistics(q, keys, options, 2, 3)
    wanted = jattn.statistics(q, own[0], mask=masks.causal(), q_offset=4, backend="reference")
    oracle.assert_close(found.key_mass, wanted.key_mass)


@pytest.mark.parametrize("backend", ["native", "tiled"], indirect=True)
@pytest.mark.parametrize("case", ["stack", "packed", "pages", "selected"])
def test_entries_are_read_in_place(backend, case):
    shape = {"packed": (5, 1, 3, 4000, 16), "pages": (5, 3, 500, 16, 16)}.get(case)
    k = jax.ShapeDtypeStruct(shape or (5, 2, 3, 4000, 16), "f4")
    table = np.zeros((2, 250), "i4") if case == "pages" else None
    keys = Keys(k, k, page_table=table, entry=np.int32([4, 1] if case == "packed" else 1))
    mask = masks.selected(np.zeros((2, 3, 1, 8), "i4")) if case == "selected" else masks.lengths(9)
    options = Options.of((2, 1), mask=mask, backend=backend)
    compiled = attend.lower(normal(0, 2, 6, 1, 16), keys, options).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * k.size / 10
