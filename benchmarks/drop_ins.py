"""jattn inside other people's code, which keeps its own layout, layers and remat policy."""

import functools
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jattn
from benchmarks.suites import Bench, Races
from benchmarks.timing import Contender, compiled, race
from jattn import compat, masks, scores


def _normal(*shapes: tuple[int, ...]) -> list[jax.Array]:
    rng = np.random.default_rng(0)
    return jax.device_put([rng.standard_normal(shape, np.float32) for shape in shapes])


def _own_cache(bench: Bench, query: tuple[int, ...], kv_heads: int, keys: int, used: int) -> Races:
    keys, used = bench.length(keys), bench.length(used)
    q, k, v = _normal(query, *[(query[0], keys, kv_heads, query[-1])] * 2)
    cap, offset = scores.soft_cap(30.0), jnp.int32(used - query[1])

    def drop_in(q: Any, k: Any, v: Any, offset: Any) -> Any:
        return compat.dot_product_attention(q, k, v, is_causal=True, score_mod=cap, q_offset=offset)

    def heads_first(q: Any, k: Any, v: Any, offset: Any) -> Any:
        options = {"mask": masks.causal(), "score_mod": cap, "q_offset": offset}
        return jattn.attention(q.swapaxes(1, 2), k, v, **options).swapaxes(1, 2)

    def swapped(q: Any, k: Any, v: Any, offset: Any) -> Any:
        return heads_first(q, k.swapaxes(1, 2), v.swapaxes(1, 2), offset)

    contenders = [
        compiled("compat", drop_in, q, k, v, offset),
        compiled(
            "attention, heads first", heads_first, q, k.swapaxes(1, 2), v.swapaxes(1, 2), offset
        ),
        compiled("attention and swapaxes", swapped, q, k, v, offset),
    ]
    yield race(f"{list(query)} on {used} of {keys} keys", "own cache", contenders, bench.rounds)


def equinox_attention(
    query: Any,
    key_: Any,
    value: Any,
    mask: Any = None,
    dropout: Any = None,
    *,
    key: Any = None,
    inference: bool | None = None,
) -> jax.Array:
    """For Equinox's `dot_product_attention`, which takes one head of one example."""
    inference = dropout.inference if inference is None else inference
    options = {"mask": mask, "dropout_rate": 0.0 if inference else dropout.p, "rng": key}
    return jattn.attention(query[None], key_[None], value[None], **options)[0]


def _keras(x: jax.Array, heads: int) -> tuple[Callable[..., Any], Any, Any]:
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    keras.utils.set_random_seed(0)
    layer = keras.layers.MultiHeadAttention(heads, x.shape[-1] // heads)
    layer.build(x.shape, x.shape)
    return lambda x: layer(x, x, use_causal_mask=True), jax.nn, compat.dot_product_attention


def _equinox(x: jax.Array, heads: int) -> tuple[Callable[..., Any], Any, Any]:
    import equinox as eqx

    layer = eqx.nn.MultiheadAttention(heads, x.shape[-1], key=jax.random.key(0))
    run = jax.vmap(lambda x: layer(x, x, x, jnp.tri(len(x), dtype=bool)))
    return run, eqx.nn._attention, equinox_attention


def _foreign_layers(bench: Bench, batch: int, heads: int, length: int, width: int) -> Races:
    (x,) = _normal((batch, bench.length(length), heads * width))

    def enter(name: str, build: Callable[..., Any], swap: bool) -> Contender:
        run, module, ours = build(x, heads)
        function = ours if swap else module.dot_product_attention
        with mock.patch.object(module, "dot_product_attention", function):
            return compiled(f"{name} on jattn" if swap else name, run, x)

    for name, build in {"Keras": _keras, "Equinox": _equinox}.items():
        builders = (functools.partial(enter, name, build, swap) for swap in (True, False))
        if contenders := [each for builder in builders for each in bench.enter(name, builder)]:
            yield race(f"{list(x.shape)}, causal", "forward", contenders, bench.rounds)


def _xla(bench: Bench, batch: int, heads: int, length: int, width: int) -> Races:
    qkv = _normal(*[(batch, bench.length(length), heads, width)] * 3)
    ours, theirs = (
        functools.partial(each.dot_product_attention, is_causal=True) for each in (compat, jax.nn)
    )
    contenders = [
        compiled("compat", ours, *qkv),
        compiled('compat, "xla"', functools.partial(ours, implementation="xla"), *qkv),
        compiled("jax.nn", theirs, *qkv),
    ]
    yield race(f"{list(qkv[0].shape)}, causal", "forward", contenders, bench.rounds)


def _remat(bench: Bench, batch: int, heads: int, length: int, width: int) -> Races:
    (x,) = _normal((batch, bench.length(length), heads * width))
    layer = jattn.MultiHeadAttention(heads)
    variables = jax.jit(layer.init)(jax.random.key(0), x)

    def loss(variables: Any, x: Any) -> Any:
        y: Any = layer.apply(variables, x, mask=masks.causal())
        return jnp.square(y).mean()

    named = jax.checkpoint_policies.save_only_these_names("jattn")
    losses = {
        "no remat": loss,
        'remat, saving "jattn"': jax.checkpoint(loss, policy=named),
        "remat, saving nothing": jax.checkpoint(loss),
    }
    contenders = [compiled(name, jax.value_and_grad(f), variables, x) for name, f in losses.items()]
    yield race(f"{list(x.shape)}, causal", "training step", contenders, bench.rounds)


def drop_ins(bench: Bench) -> Races:
    """compat on the caller's own cache, Keras's and Equinox's layers, and remat"""
    yield from _own_cache(bench, (2, 1, 8, 128), 8, 8192, 1000)
    yield from _own_cache(bench, (3, 2, 6, 72), 2, 5003, 1777)
    for rows in _xla, _foreign_layers, _remat:
        for shape in (1, 8, 2048, 64), (2, 3, 1013, 72):
            yield from rows(bench, *shape)
