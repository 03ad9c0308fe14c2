"""A NaN reaches the pairs that the mask allows, and no others: in outputs and in gradients."""

import functools

import jax
import numpy as np
import pytest

import jattn
from jattn import masks, scores
from tests.support import oracle
from tests.support.problems import normal

LENGTH = 20
IDS = np.int32([[0] * 9 + [1] * 11, [5] * 4 + [2] * 7 + [5] * 9])
CAUSAL = np.tri(LENGTH, dtype=bool)
MASKS = {
    "documents": (
        masks.causal() & masks.segments(IDS),
        (CAUSAL & (IDS[:, :, None] == IDS[:, None]))[:, None],
    ),
    "window": (masks.window(3), CAUSAL & ~np.tri(LENGTH, k=-4, dtype=bool)),
}
PLACES = [(name, value) for name in ("q", "k", "v", "d_output") for value in (np.nan, np.inf)]


def check(backend, mask, dtype=np.float32, cap=None):
    mask, allowed = MASKS[mask]
    shapes = {"q": 4, "k": 2, "v": 2, "d_output": 4}
    arrays = {
        x: normal(i, 2, n, LENGTH, 8).astype(dtype) for i, (x, n) in enumerate(shapes.items())
    }
    modify = cap and (lambda s: cap * np.tanh(s / cap))
    output, gradients = oracle.attention(*map(arrays.get, "qkv"), allowed=allowed, modify=modify)
    wanted = {"output": output, **gradients(arrays["d_output"].astype("f8"))}
    allowed = np.broadcast_to(allowed, (2, 4, LENGTH, LENGTH))
    options = {"mask": mask, "score_mod": cap and scores.soft_cap(cap), "backend": backend}

    @jax.jit
    def run(q, k, v, d_output):
        output, pull_back = jax.vjp(functools.partial(jattn.attention, **options), q, k, v)
        return {"output": output, **dict(zip("qkv", pull_back(d_output), strict=True))}

    for name, value in PLACES:
        spoilt, rows = arrays[name].copy(), np.zeros((2, 4, LENGTH), bool)
        spoilt[:, 1, 3, 2] = value
        if name in "kv":
            rows[:, 2:] = allowed[:, 2:, :, 3]
        else:
            rows[:, 1, 3] = True
        keys = (allowed & rows[..., None]).reshape(2, 2, -1, LENGTH).any(-2)
        reached = {"output": rows & (name != "d_output"), "q": rows, "k": keys, "v": keys}
        for result, found in jax.device_get(run(**arrays | {name: spoilt})).items():
            found, flags = found.astype("f4"), reached[result]
            oracle.assert_close(found[~flags], wanted[result][~flags], dtype)
            # Nor is a NaN lost. Only the gradient of v does not depend on v.
            if np.isnan(value) and (name, result) != ("v", "v"):
                assert np.isnan(found[flags]).any(-1).all(), (name, result)


@pytest.mark.parametrize(("mask", "cap"), [("documents", None), ("window", 5.0)])
@pytest.mark.parametrize(
    "backend", ["reference", "small-tiles", "one-tile", "native"], indirect=True
)
def test_our_own_backends(backend, mask, cap):
    check(backend, mask, cap=cap)


@pytest.mark.usefixtures("cudnn_values")
def test_cudnn_with_a_mask_array():
    check("cudnn", "documents", jax.numpy.bfloat16)


@pytest.mark.slow
@pytest.mark.usefixtures("splash")
@pytest.mark.parametrize("mask", MASKS)
def test_splash(mask):
    check("splash", mask)


def test_a_modifier_may_be_nan_where_the_mask_hides_it():
    q, k, v = normal(0, 3, 2, LENGTH, 8)
    modifier = scores.from_fn(lambda s, h, i, j: s * jax.numpy.sqrt((1 + i - j).astype("f4")))
    factor = np.sqrt(np.maximum(1 + np.arange(LENGTH)[:, None] - np.arange(LENGTH), 0))
    wanted = oracle.attention(q, k, v, allowed=CAUSAL, modify=lambda s: s * factor)[1](v)["q"]
    for backend in "reference", "tiled":
        options = {"mask": masks.causal(), "score_mod": modifier, "backend": backend}
        attend = functools.partial(jattn.attention, k=k, v=v, **options)
        oracle.assert_close(jax.vjp(attend, q)[1](v)[0], wanted)
