"""Thirteen tokens for three examples, and short ways to decode them."""

import jax
import numpy as np
import pytest

import jattn
from jattn import KVCache
from tests.support import oracle
from tests.support.problems import normal

Q, K, V = normal(0, 3, 4, 13, 6), normal(1, 3, 2, 13, 6), normal(2, 3, 2, 13, 5)
KEY = np.arange(13)
BEHIND = KEY[:, None] - KEY


def empty(capacity, batch=3, **options):
    sizes = {"num_kv_heads": 2, "d_k": 6, "d_v": 5}
    return KVCache.create(batch=batch, capacity=capacity, **sizes | options)


def decode(cache, start, end, *lengths, fn=jattn.decode, **options):
    return fn(*(x[:, :, start:end] for x in (Q, K, V)), cache, *lengths, **options)


def full(allowed, **options):
    return oracle.attention(Q, K, V, allowed=allowed, **options)[0]


def in_calls(cache, ends, **options):
    outputs = []
    for start, end in zip((0, *ends), ends, strict=False):
        output, cache = decode(cache, start, end, **options)
        outputs.append(output)
    return np.concatenate(outputs, 2)


def temporaries(step, **options):
    """Of `step(cache, x)` with the cache donated, in bytes."""
    if jax.default_backend() != "cpu":
        pytest.skip("the figures are those of XLA on a CPU")
    cache = jax.eval_shape(lambda: KVCache.create(num_kv_heads=2, d_k=64, **options))
    compiled = jax.jit(step, donate_argnums=0).lower(cache, normal(0, 3, 2, 1, 64)).compile()
    return compiled.memory_analysis().temp_size_in_bytes
