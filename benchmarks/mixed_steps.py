"""One step that serves a prompt's chunk and single tokens, beside a call for each of the two."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jattn
from benchmarks.caches import Sizes
from benchmarks.suites import Bench, Races
from benchmarks.timing import Contender, race
from jattn import KVCache

# Each with the prompt's length. Its example is the first, and the others have one token.
MIXES = (Sizes(8, 16, 4, 4096, 64, 64), 256), (Sizes(6, 5, 5, 3001, 72, 48), 201)
_decode: Any = jattn.decode  # mypy cannot count unpacked arguments


def _contender(name: str, step: Callable[..., Any], caches: Any, *tokens: Any) -> Contender:
    """`step` gives the real tokens' outputs, [heads, tokens, d], and the caches as they were."""
    arrays = jax.device_put(tokens)
    program: Any = jax.jit(step, donate_argnums=0).lower(caches, *arrays).compile()

    def run() -> jax.Array:
        nonlocal caches
        output, caches = program(caches, *arrays)
        return output

    return Contender(
        name, run, temporaries_mib=program.memory_analysis().temp_size_in_bytes / 2**20
    )


def _in_one_row(prompt: Any, singles: Any) -> Any:
    return jnp.concatenate([prompt[0], singles[:, :, 0].swapaxes(0, 1)], 1)


def _separate(caches: list[KVCache], prompt: Any, singles: Any) -> Any:
    first, one = _decode(*prompt, caches[0])
    rest, others = _decode(*singles, caches[1])
    return _in_one_row(first, rest), [one.rewind(first.shape[2]), others.rewind(1)]


def _padded(cache: KVCache, qkv: Any, lengths: jax.Array) -> Any:
    output, cache = _decode(*qkv, cache, lengths)
    return _in_one_row(output[:1], output[1:]), cache.rewind(lengths)


def _packed(cache: KVCache, qkv: Any, ids: jax.Array, lengths: jax.Array) -> Any:
    output, cache = _decode(*qkv, cache, example_ids=ids)
    return output, cache.rewind(lengths)


def mixed(bench: Bench) -> Races:
    """a prompt beside single tokens in one step, padded and packed, and as two calls"""
    for sizes, prompt in MIXES:
        sizes = sizes._replace(stored=bench.length(sizes.stored))
        prompt = min(prompt, sizes.stored // 2)
        (_, k, v), qkv = sizes.tokens(sizes.stored, 0), sizes.tokens(prompt, 1)
        lengths = np.array([prompt, *[1] * (sizes.batch - 1)], np.int32)
        ids = np.repeat(np.arange(sizes.batch, dtype=np.int32), lengths)
        first, singles = [x[:1] for x in qkv], [x[1:, :, :1] for x in qkv]
        row, filled = list(map(_in_one_row, first, singles)), functools.partial(sizes.filled, k, v)
        apart = [sizes.filled(k[part], v[part]) for part in (np.s_[:1], np.s_[1:])]
        pool = sizes.pool(sizes.batch, sizes.batch + -(-prompt // sizes.page_size))
        contenders = [
            _contender("two calls", _separate, apart, first, singles),
            _contender("padded", _padded, filled(), qkv, lengths),
            _contender("packed", _packed, filled(), row, ids, lengths),
            _contender("packed, with pages", _packed, filled(**pool), row, ids, lengths),
        ]
        heads = f"{sizes.heads} / {sizes.kv_heads} heads of {sizes.width}"
        case = f"{prompt} + {sizes.batch - 1} x 1 on {sizes.stored}, {heads}"
        yield race(case, "decode", contenders, bench.rounds)
