"""The plan, and the loops that follow it. Work is counted, not timed."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from jattn import masks, scores
from jattn._dispatch.options import Options
from jattn._engine.keys import Keys
from jattn._engine.plan.runs import EMPTY, FULL
from jattn._engine.plan.search import query_blocks, searched_plan
from jattn.masks._normal_form import normalize
from tests.support.problems import Problem, normal


def table(mask, length, heads=2):
    def plan(options):
        q = jnp.zeros((heads, length, 1))
        blocks = np.arange(-(-length // 64), dtype="i4")[None, None, None]
        return searched_plan(options.on_grid(q, Keys(q, q)), (1, 1, 64, 64)).cover_of(blocks)

    return np.asarray(jax.jit(plan)(Options.of((length,), mask=mask)))


@pytest.mark.parametrize(
    "mask",
    [
        masks.window(3),
        masks.chunked(8),
        masks.segments(np.array([5] * 7 + [1] * 6 + [9] * 7)),
        masks.from_fn(lambda h, i, j: (j < 5) | (i == j)),
        np.tri(20, dtype=bool),
    ],
    ids=["window", "chunked", "segments", "from_fn", "array"],
)
def test_the_loops_visit_the_tiles_that_explain_counts_forward_and_backward(mask):
    q, visits = normal(0, 1, 20, 2), []

    def count(score, head, query, key):
        jax.debug.callback(visits.append, key)  # once for each of a tile's five keys
        return score

    options = {"mask": mask, "score_mod": scores.from_fn(count), "backend": "small-tiles"}
    skipped = jattn.explain(q, q, q, **options).skipped
    output, pullback = jax.vjp(lambda q: jattn.attention(q, q, q, **options), q)
    for run in (lambda: output, lambda: pullback(output)):
        jax.block_until_ready(run())
        jax.effects_barrier()
        assert 0 < len(visits) / 5 == round(20 * (1 - skipped)) < 15
        visits.clear()


def test_a_function_is_evaluated_only_where_the_rest_of_the_mask_leaves_something():
    def evaluated(length):
        seen = []

        def note(distances):
            seen.append(distances.size)
            return np.asarray(distances) % 2 == 0

        def spy(head, query, key):
            result = jax.ShapeDtypeStruct((), bool)
            return jax.pure_callback(note, result, query - key, vmap_method="expand_dims")

        table(masks.window(63) & masks.from_fn(spy), length)
        return sum(seen)

    assert 0 < evaluated(4096) <= 2 * evaluated(2048) <= 2 * 64 * 64**2


def test_documents_in_any_order_skip_as_sorted_ones_do():
    ids = np.arange(4096) // 100
    shuffled = np.random.default_rng(0).permutation(41)[ids]
    wanted = table(masks.segments(ids), 4096)
    np.testing.assert_array_equal(table(masks.segments(shuffled), 4096), wanted)
    assert (wanted == EMPTY).mean() > 0.9


def test_it_has_an_entry_per_head_only_if_the_mask_looks_at_the_head():
    assert table(masks.from_fn(lambda h, i, j: j <= i), 200).shape == (1, 1, 4, 4)
    assert table(masks.from_fn(lambda h, i, j: j <= i * h), 200).shape == (2, 1, 4, 4)


@pytest.mark.parametrize(
    "expression",
    [
        ("|", ("window", 5, 0), "lengths"),
        ("&", ("&", "segments", ("~", ("window", 2, 1))), "padding"),
        ("|", "scattered_segments", "chunked"),
        ("&", ("window", 9, 4), "from_fn"),
    ],
    ids=str,
)
@pytest.mark.parametrize("shuffled", [False, True], ids=["in order", "rolled"])
def test_runs_agree_with_the_dense_mask_where_there_are_too_many_tiles_to_list(
    expression, shuffled
):
    problem = Problem(
        expression, heads=1, kv_heads=1, q_len=62, k_len=75, q_offset=np.array([9, -3])
    )
    options = Options.of((2, 62), mask=problem.jattn_mask, q_offset=problem.q_offset)
    positions = np.roll(np.arange(75, dtype="i4"), 20) if shuffled else None

    @jax.jit
    def run(q, k, options):
        call, tile = options.on_grid(q, Keys(k, k, positions=positions)), (1, 1, 1, 2, 3)
        blocks = np.arange(25, dtype="i4")[None, None, None, None]
        return (
            call.allowed(),
            searched_plan(call, tile).cover_of(blocks),
            query_blocks(call, tile, "cpu"),
        )

    allowed, cover, by_key = jax.device_get(run(problem.arrays["q"], problem.arrays["k"], options))
    tiles = np.broadcast_to(allowed, (2, 1, 1, 62, 75)).reshape(2, 1, 1, 31, 2, 25, 3)
    assert not tiles.any((4, 6))[cover == EMPTY].any()
    assert tiles.all((4, 6))[cover == FULL].all()
    if not shuffled and "scattered_segments" not in expression:
        assert (cover == EMPTY).mean() > 0.8 * (~tiles.any((4, 6))).mean()
    transposed = np.zeros_like(cover).mT
    np.maximum.at(transposed, (*np.indices(by_key.blocks.shape)[:-1], by_key.blocks), by_key.cover)
    np.testing.assert_array_equal(transposed.mT, cover)


@pytest.mark.parametrize(
    ("backend", "mask"),
    [
        ("auto", lambda ids: masks.window(64)),
        ("tiled", lambda ids: masks.window(64)),
        ("auto", lambda ids: masks.causal() & masks.segments(ids) & masks.padding(ids > 0)),
        ("tiled", lambda ids: masks.window(64) & masks.from_fn(lambda h, i, j: (i + j) % 3 > 0)),
    ],
)
@pytest.mark.slow
def test_memory_is_linear_at_millions_of_tokens(backend, mask):
    def loss(q, ids):
        return jattn.attention(q, q, q, mask=mask(ids), backend=backend).sum()

    def temporaries(n):
        types = jax.ShapeDtypeStruct((1, n, 8), "f4"), jax.ShapeDtypeStruct((n,), "i4")
        return jax.jit(jax.grad(loss)).lower(*types).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(4_000_000) <= 12 * temporaries(400_000)


def test_explain_leaves_a_function_to_run_time(capfd):
    """XLA would evaluate constants while compiling, which takes long and sets off its alarms."""
    q = jax.ShapeDtypeStruct((1, 16384, 8), "f4")
    mask = masks.from_fn(lambda h, i, j: j // 512 <= i // 512)
    assert jattn.explain(q, q, q, mask=mask).skipped == pytest.approx(31 / 64)
    assert "onstant folding" not in capfd.readouterr().err


def test_spellings_of_one_mask_have_one_normal_form():
    near = masks.window(3, 1)
    assert normalize(~(~masks.window(3, 5) | ~masks.window(7, 1))) == near
    union = (masks.window(3) | masks.window(1, 1)) & masks.window(None, None)
    assert normalize(union) == near.replace(widens_causal=True)  # which only `decode` looks at
    many = functools.reduce(operator.or_, [~masks.window(n) for n in range(2, 700)])
    output = jattn.attention(*[normal(0, 1, 6, 2)] * 3, mask=~many, backend="reference")
    assert (
        output.tolist()
        == jattn.attention(
            *[normal(0, 1, 6, 2)] * 3, mask=masks.window(2), backend="reference"
        ).tolist()
    )
