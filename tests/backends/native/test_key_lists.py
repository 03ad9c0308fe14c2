"""Both ways in which the kernel takes `masks.selected`, and the choice between them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from jattn import masks
from jattn._backends.native import backend as native
from jattn._backends.native import key_lists
from tests.support import oracle
from tests.support.problems import Problem, normal

LONG = {"q_len": 203, "k_len": 333, "q_offset": 130, "batch": 1, "heads": 4, "kv_heads": 2}
CASES = {
    "single keys, causal": {"mask": ("&", ("selected", 1, 1, 90, "kv_head"), "causal"), **LONG},
    "a last block of 11 queries": {"mask": ("selected", 64, 64, 3, "head"), **LONG},
    "a last block that lacks two tiles": {
        "mask": ("&", ("selected", 200, 50, 4, "kv_head"), "matrix"),
        "bias": (0, 1, 1, 1),
        **LONG,
    },
    "heads that share a tile, or a window": {
        "mask": ("|", ("selected", 4, 3, 2, "all"), ("window", 2, 0)),
        "modifiers": ("t5",),
        "dtype": jnp.bfloat16,
    },
    "one query": {"mask": ("selected", 1, 2, 300, "kv_head"), "q_len": 1, "k_len": 1501},
}


@pytest.fixture(params=[True, False], ids=["gathered", "as a mask"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(native, "gathering_pays", lambda *_: request.param)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.usefixtures("either_way")
def test_matches_the_oracle(name):
    problem = Problem(**CASES[name])
    problem.check(problem.poisoned(), backend="native")


@pytest.mark.usefixtures("either_way", "isa")
def test_statistics_and_vmap_with_a_short_last_block():
    problem = Problem(mask=("selected", 70, 3, 20, "kv_head"), **LONG)
    q, k = np.stack([problem.arrays["q"]] * 2) * np.float32(0.5), problem.arrays["k"]

    def summarize(mask, backend):
        def one(q, mask):
            return jattn.statistics(q, k, mask=mask, top=3, map_size=7, backend=backend)

        return jax.jit(jax.vmap(one, (0, None)))(q, mask)

    found, wanted = summarize(problem.jattn_mask, "native"), summarize(problem.allowed, "reference")
    jax.tree.map(oracle.assert_close, found, wanted)


@pytest.mark.parametrize(
    ("heads", "q_len", "q_block", "k_block"), [(1, 150, 1, 1), (8, 150, 1, 1), (1, 150, 64, 16)]
)
def test_the_longest_list_that_is_gathered_and_one_more(
    heads, q_len, q_block, k_block, monkeypatch
):
    q, k, choices = normal(0, heads, q_len, 8), normal(1, 1, 256, 8), []

    def record(*arguments):
        choices.append(key_lists.gathering_pays(*arguments))
        return choices[-1]

    def attend(indices):
        mask = masks.selected(indices, q_block=q_block, k_block=k_block)
        return jattn.attention(q, k, k, mask=mask)

    def lists(n):
        return np.random.default_rng(0).integers(-1, 256 // k_block, (1, -(-q_len // q_block), n))

    monkeypatch.setattr(native, "gathering_pays", record)
    gathered, masked = 1, 256 // k_block
    while masked - gathered > 1:
        middle = (gathered + masked) // 2
        jax.jit(attend).lower(lists(middle))
        gathered, masked = (middle, masked) if choices[-1] else (gathered, middle)
    for n in gathered, masked:
        output = jax.jit(lambda x: attend(x))(lists(n))
        assert choices[-1] == (n == gathered)
        allowed = (lists(n)[..., None] == np.arange(256) // k_block).any(-2).repeat(q_block, -2)
        oracle.assert_close(output, oracle.attention(q, k, k, allowed=allowed[:, :q_len])[0])


@pytest.mark.parametrize(
    ("kv_heads", "q_block", "k_block", "n"), [(7, 64, 64, 4), (1, 1, 1, 256), (1, 1, 1, 6000)]
)
def test_temporaries_are_no_more_than_one_output(kv_heads, q_block, k_block, n):
    def attend(q, k, indices):
        mask = masks.selected(indices, q_block=q_block, k_block=k_block)
        return jattn.attention(q, k, k, mask=mask)

    q, k = (jax.ShapeDtypeStruct((1, heads, 12007, 72), "f4") for heads in (7, kv_heads))
    indices = jax.ShapeDtypeStruct((1, kv_heads, -(-12007 // q_block), n), "i4")
    memory = jax.jit(attend).lower(q, k, indices).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 1.1 * memory.output_size_in_bytes
