"""The plan, and the loops that follow it. Work is counted, not timed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from jattn import masks, scores
from jattn._dispatch.options import Options
from jattn._engine.plan import EMPTY
from jattn._engine.search import searched_plan
from tests.support.problems import normal


def table(mask, length, heads=2):
    def plan(options):
        q = jnp.zeros((heads, length, 1))
        blocks = np.arange(-(-length // 64), dtype="i4")[None, None, None]
        return searched_plan(options.on_grid(q, q, q), (1, 1, 64, 64)).cover_of(blocks)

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
