"""What depends on `query - key` alone is computed once for each distance, and nothing else is."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from jattn import masks, scores
from jattn._backends.native.program import translate
from jattn._dispatch.options import Options
from jattn._engine.keys import Keys
from tests.support import oracle
from tests.support.problems import normal


def operations(q_len=70, k_len=90, q_offset=0, **options):
    """The names of the forward program's instructions."""
    q, k = (jax.ShapeDtypeStruct((n, length, 4), "f4") for n, length in ((6, q_len), (2, k_len)))
    call = jax.eval_shape(Options.of((q_len,), q_offset=q_offset, **options).on_grid, q, Keys(k, k))
    return [name for name, *_ in translate(call).code]


@pytest.mark.parametrize(
    ("allows", "q_offset"),
    [
        (lambda h, i, j: j <= i, 7),
        (lambda h, i, j: (j - i) % 3 == h, 7),
        (lambda h, i, j: abs(i + h - j) // 5 > 1, 7),
        (lambda h, i, j: (-j + i > 3) | (i == j + h), 7),
        (lambda h, i, j: jnp.where(i > j, 2 * i - j * 2, j - i) < 9, 7),
        (lambda h, i, j: (j + 8 > i) & (j < i + 3), 0),
        (lambda h, i, j: i.astype("f4") - j.astype("f4") < 2.5, 0),
    ],
)
def test_every_spelling_becomes_one_load(allows, q_offset):
    assert operations(mask=masks.from_fn(allows), q_offset=q_offset) == ["load_by_distance"]


@pytest.mark.parametrize(
    "allows",
    [
        lambda h, i, j: i + j > 9,
        lambda h, i, j: 2 * i - j > 9,
        lambda h, i, j: i // 4 - j // 4 > 1,
        lambda h, i, j: j < i + (2**31 - 9),  # it wraps around for some queries only
        lambda h, i, j: (i + 2**24).astype("f4") > (j + 2**24).astype("f4"),  # it rounds
    ],
)
def test_what_only_looks_like_a_distance_is_left_alone(allows):
    assert "load_by_distance" not in operations(mask=masks.from_fn(allows))


@pytest.mark.parametrize("modifier", [scores.alibi(6), scores.relative_bias(np.ones((8, 6), "f4"))])
def test_a_bias_is_one_operation_but_no_row_is_as_long_as_a_cache(modifier):
    assert len(operations(score_mod=modifier)) == 3  # with the score and the load
    for q_len in (2, 64):
        assert "load_by_distance" not in operations(q_len, 100_000, score_mod=modifier)


def test_values_and_gradients_with_an_offset_for_each_example_under_vmap(isa):
    """The slope's own gradient is NaN at the distances that the mask hides."""
    q, d_out = normal(0, 2, 2, 3, 4, 77, 5)
    k, v = normal(1, 2, 2, 3, 2, 141, 5)
    table, slope, offsets = normal(2, 4, 9), normal(3, 4), np.int32([[0, 64, 30], [5, -9, 200]])

    def modifier(s, h, i, j, table, slope):
        biased = s + table[h, (i - j) % 9] + slope[h] * jnp.log1p((i - j).astype("f4"))
        return biased / (1 + abs(j - i) // 40).astype("f4")

    def attend(q, k, v, offsets, *params):
        mask = masks.from_fn(lambda h, i, j: (j <= i) & ((i - j) % 5 != h))
        options = {"mask": mask, "score_mod": scores.from_fn(modifier, *params)}
        return jattn.attention(q, k, v, **options, q_offset=offsets, backend="native")

    @jax.jit
    def both(q, *params):
        mapped = jax.vmap(attend, (0, 0, 0, 0, None, None))
        out, pull_back = jax.vjp(lambda q, *params: mapped(q, k, v, offsets, *params), q, *params)
        return out, *pull_back(d_out)

    behind = (offsets[..., None] + np.arange(77))[:, :, None, :, None] - np.arange(141)
    heads, factor = np.arange(4)[:, None, None], 1 / (1 + abs(behind) // 40)
    logs = np.log1p(np.maximum(behind, 0))
    out, gradients = oracle.attention(
        *(q, k, v),
        allowed=(behind >= 0) & (behind % 5 != heads),
        modify=lambda s: s * factor,
        bias=(table[heads, behind % 9] + slope[heads] * logs) * factor,
    )
    wanted = gradients(d_out)
    d_bias = wanted["scores"] * factor
    d_table = np.stack([(d_bias * (behind % 9 == n)).sum((0, 1, 3, 4)) for n in range(9)], -1)
    expected = out, wanted["q"], d_table, (d_bias * logs).sum((0, 1, 3, 4))
    jax.tree.map(oracle.assert_close, both(q, table, slope), expected)
