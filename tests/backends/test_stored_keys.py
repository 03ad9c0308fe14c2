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
