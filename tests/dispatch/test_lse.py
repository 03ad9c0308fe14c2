"""`return_lse` and `merge_attention`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jattn
from jattn import masks
from tests.support import oracle
from tests.support.problems import Problem, normal


@pytest.mark.parametrize("sinks", [False, True])
def test_the_log_sum_exp_and_its_gradients(backend, sinks):
    problem = Problem(("&", "causal", "lengths"), q_offset=-2, sinks=sinks, scale=0.5)
    q, k = problem.arrays["q"].astype(float), problem.arrays["k"].astype(float).repeat(2, 1)
    terms = np.exp(0.5 * q @ k.mT) * problem.allowed
    sink = np.exp(problem.arrays["sinks"].astype(float))[:, None] if sinks else 0
    total, cotangent = terms.sum(-1) + sink, normal(5, 2, 6, 11)
    empty = total == 0
    assert empty.any() != sinks

    def lse(arrays):
        return problem.run(arrays, return_lse=True, backend=backend)[1]

    got, (gradients,) = jax.jit(lambda x: (lse(x), jax.vjp(lse, x)[1](cotangent)))(
        problem.poisoned()
    )
    assert (np.isneginf(got) == empty).all()
    oracle.assert_close(np.where(empty, 0, got), np.log(total + empty))
    share = cotangent / (total + empty)
    oracle.assert_close(gradients["q"], 0.5 * (terms * share[..., None]) @ k)
    assert not gradients["v"].any()
    if sinks:
        oracle.assert_close(gradients["sinks"], (share * sink).sum((0, 2)))


def test_merged_parts_equal_the_whole(backend):
    def in_parts(q, k, v, sinks, q_offset, mask, **options):
        parts = [
            jattn.attention(
                q,
                k[..., start:end, :],
                v[..., start:end, :],
                mask=mask,
                q_offset=q_offset - start,
                sinks=None if start else sinks,
                return_lse=True,
                **options,
            )
            for start, end in ((0, 6), (6, 6), (6, 17))
        ]
        return jattn.merge_attention(jattn.merge_attention(*parts[1:]), parts[0])[0]

    problem = Problem("causal", q_offset=-2, sinks=backend != "wide-tiles")
    problem.check(problem.poisoned(), attention=in_parts, backend=backend)


def test_an_empty_part_changes_nothing_whatever_it_holds():
    output, lse = normal(0, 2, 3, 4, dtype=jnp.bfloat16), normal(1, 2, 3)
    empty = np.full((2, 3, 4), np.nan, "f4"), np.full((2, 3), -np.inf, "f4")
    merged, pullback = jax.vjp(jattn.merge_attention, (output, lse), empty)
    assert [x.dtype for x in merged] == [jnp.bfloat16, jnp.float32]
    jax.tree.map(oracle.assert_close, merged, (output, lse))
    kept, dropped = pullback(merged)
    jax.tree.map(oracle.assert_close, kept, merged)
    assert not any(x.any() for x in dropped)


def test_mistakes_are_named():
    output, lse = normal(0, 2, 3, 4), normal(1, 2, 3)
    with pytest.raises(TypeError, match="return_lse=True"):
        jattn.merge_attention(output, output)
    with pytest.raises(ValueError, match=r"lse of shape \(2, 3\)"):
        jattn.merge_attention((output, lse), (output, lse[:1]))


@pytest.mark.parametrize("backend", ["tiled", "auto"])
def test_memory_is_linear(backend):
    def loss(q):
        return jattn.attention(q, q, q, mask=masks.causal(), return_lse=True, backend=backend)[
            1
        ].var()

    q = jax.ShapeDtypeStruct((2, 16384, 16), jnp.float32)
    assert jax.jit(jax.grad(loss)).lower(q).compile().memory_analysis().temp_size_in_bytes < 2**25


def test_the_drop_ins_residual_has_no_limit():
    def residual(q):
        return jattn.compat.dot_product_attention(q, q, q, return_residual=True)

    q = jax.ShapeDtypeStruct((1, 4097, 32, 8), jnp.float32)
    assert jax.jit(residual).lower(q).compile().memory_analysis().temp_size_in_bytes < 2**26
