"""Seeded random problems. JATTN_EXAMPLES sets how many."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jattn
from jattn._dispatch.options import Options
from jattn._engine.keys import Keys
from jattn._engine.plan.runs import EMPTY, FULL
from jattn._engine.plan.search import searched_plan
from tests.support.problems import Problem

sides = st.none() | st.integers(0, 9)
windows = st.tuples(st.just("window"), sides, sides)
simple = (
    windows
    | st.sampled_from(
        [
            "causal",
            "lengths",
            "prefix",
            "padding",
            "segments",
            "scattered_segments",
            "array",
            "matrix",
        ]
    )
    | st.sampled_from(["traced_window", "chunked"])
)
selections = st.tuples(
    st.just("selected"),
    st.sampled_from([1, 3, 64]),
    st.sampled_from([1, 5, 64]),
    st.sampled_from([3, 1, 0, 20]),
    st.sampled_from(["head", "kv_head", "all"]),
)
expressions = st.recursive(
    simple | st.just("from_fn") | selections,
    lambda inner: st.tuples(st.just("~"), inner) | st.tuples(st.sampled_from("&|"), inner, inner),
    max_leaves=4,
)


@st.composite
def problems(draw, lengths, masks, modifiers, dtypes):
    batch, kv_heads = draw(st.integers(1, 3)), draw(st.integers(1, 3))
    offsets = st.integers(-6, 12)
    return {
        "batch": batch,
        "kv_heads": kv_heads,
        "heads": kv_heads * draw(st.integers(1, 3)),
        "q_len": draw(st.sampled_from(lengths)),
        "k_len": draw(st.sampled_from(lengths)),
        "d_k": draw(st.sampled_from([7, 1, 16, 19])),
        "d_v": draw(st.sampled_from([2, 1, 17])),
        "mask": draw(masks | st.none()),
        "q_offset": draw(offsets | st.lists(offsets, min_size=batch, max_size=batch).map(np.array)),
        "modifiers": tuple(draw(st.lists(st.sampled_from(modifiers), unique=True, max_size=2))),
        "bias": draw(st.none() | st.tuples(*[st.booleans()] * 4)),
        "sinks": draw(st.booleans()),
        "dtype": draw(st.sampled_from(dtypes)),
        "seed": draw(st.integers(0, 99)),
    }


FLOATS = [np.float32, jnp.bfloat16, np.float16]


@given(
    problems(
        [11, 13, 9, 10, 8, 6, 5, 4, 1, 0],
        expressions,
        ["cap", "alibi", "t5", "t5_causal", "tilt"],
        [*FLOATS, np.float64],
    ),
    st.sampled_from(["small-tiles", "wide-tiles", "reference"]),
)
def test_pure_jax_backends_match_the_oracle(drawn, backend):
    with jax.enable_x64(drawn["dtype"] == np.float64):
        problem = Problem(**drawn)
        problem.check(problem.poisoned(), backend=backend)


@pytest.mark.usefixtures("native")
@given(
    problems(
        [65, 129, 63, 64, 128, 200, 17, 3, 1, 0],
        expressions,
        ["cap", "alibi", "t5", "t5_causal", "tilt"],
        FLOATS,
    )
)
def test_native_matches_the_oracle(drawn):
    problem = Problem(**drawn)
    problem.check(problem.poisoned(), backend="native")


@settings(max_examples=2 * settings.default.max_examples)
@given(expressions, st.integers(-12, 20), st.integers(0, 99))
def test_tile_bounds_never_contradict_the_dense_mask(expression, q_offset, seed):
    problem = Problem(expression, q_offset=q_offset, heads=3, q_len=8, seed=seed)
    options = Options.of((2, 8), mask=problem.jattn_mask, q_offset=q_offset)

    @jax.jit
    def run(options, *qkv):
        call, blocks = (
            options.on_grid(qkv[0], Keys(*qkv[1:])),
            np.arange(6, dtype="i4")[None, None, None, None],
        )
        return call.allowed(), searched_plan(call, (1, 1, 1, 2, 3)).cover_of(blocks)

    evaluated, table = jax.device_get(run(options, *problem.arrays.values()))
    dense = np.broadcast_to(problem.allowed, problem.shape)
    np.testing.assert_array_equal(np.broadcast_to(evaluated[:, :, 0], dense.shape), dense)
    table = np.broadcast_to(table, (2, 3, 1, 4, 6))
    for example, head, row in np.ndindex(2, 2, 4):
        full, needed = table[example, head, 0, row] == FULL, table[example, head, 0, row] != EMPTY
        tiles = np.split(dense[example, head, 2 * row : 2 * row + 2], range(3, 17, 3), axis=1)
        assert all(tile.all() for tile, on in zip(tiles, np.asarray(full), strict=True) if on)
        assert not any(t.any() for t, on in zip(tiles, np.asarray(needed), strict=True) if not on)


def test_arrays_combine_with_masks_from_either_side():
    array, x = np.eye(3, dtype=bool)[::-1], np.eye(3, dtype="f4")[None]
    for mask in (array & jattn.masks.causal(), jnp.asarray(array) & jattn.masks.causal()):
        assert jattn.attention(x, x, x, mask=mask)[0].tolist() == [[0, 0, 0], [0, 1, 0], [1, 0, 0]]
