"""What the tests compile. These run in another process."""

import functools

import jax
import jax.numpy as jnp
from jax import P
from jax import ShapeDtypeStruct as Type

import jattn
from jattn import masks, scores
from tests.support import functions, gpus
from train import steps
from train.config import Config
from train.tasks import make_task

# From per-token integers, a [q_len, k_len] matrix and one number per head.
FEATURES = {
    "causal": lambda ids, matrix, heads: masks.causal(),
    "window": lambda ids, matrix, heads: masks.window(ids[0, 0], 0),
    "chunked": lambda ids, matrix, heads: masks.chunked(512),
    "lengths": lambda ids, matrix, heads: masks.lengths(ids[:, 0]),
    "prefix": lambda ids, matrix, heads: masks.prefix_lm(ids[:, 1]),
    "padding": lambda ids, matrix, heads: masks.padding(ids > 0),
    "packed": lambda ids, matrix, heads: masks.segments(ids),
    "array": lambda ids, matrix, heads: masks.window(None, None) & (matrix > 0),
    "own mask": lambda ids, matrix, heads: masks.from_fn(functions.intricate_mask, ids),
    "cap": lambda ids, matrix, heads: scores.soft_cap(30.0),
    "alibi": lambda ids, matrix, heads: scores.alibi(len(heads)),
    "own modifier": lambda ids, matrix, heads: scores.from_fn(functions.intricate_modifier, heads),
    "bias": lambda ids, matrix, heads: {"bias": matrix},
    "half bias": lambda ids, matrix, heads: {"bias": matrix[:1].astype(jnp.bfloat16)},
    "offsets": lambda ids, matrix, heads: {"q_offset": ids[:, 2]},
    "sinks": lambda ids, matrix, heads: {"sinks": heads},
    "dropout": lambda ids, matrix, heads: {"dropout_rate": 0.1, "rng": jax.random.key(ids[0, 0])},
}


def attention(
    features,
    *,
    d_k=128,
    d_v=None,
    q_len=2048,
    k_len=None,
    kv_heads=2,
    dtype="bfloat16",
    backward=False,
    x64=False,
    gpu="H100",
    backend="mosaic",
):
    d_v, k_len = d_v or d_k, k_len or q_len

    def attend(q, k, v, *arrays):
        options, modifiers = {"mask": None}, []
        for feature in (FEATURES[name](*arrays) for name in filter(None, features.split(", "))):
            if isinstance(feature, masks.Mask):
                options["mask"] = feature if options["mask"] is None else options["mask"] & feature
            elif isinstance(feature, scores.ScoreMod):
                modifiers.append(feature)
            else:
                options |= feature
        score_mod = scores.chain(*modifiers) if modifiers else None
        return jattn.attention(q, k, v, score_mod=score_mod, backend=backend, **options)

    def both(q, k, v, *arrays):
        output, pullback = jax.vjp(lambda *qkv: attend(*qkv, *arrays), q, k, v)
        return output, pullback(output)

    types = (
        Type((2, 8, q_len, d_k), dtype),
        Type((2, kv_heads, k_len, d_k), dtype),
        Type((2, kv_heads, k_len, d_v), dtype),
        Type((2, k_len), "int32"),
        Type((q_len, k_len), "float32"),
        Type((8,), "float32"),
    )
    mesh = gpus.mesh(gpu)
    with jax.enable_x64(x64):
        return gpus.compile_for(mesh, both if backward else attend, *gpus.placed(mesh, P(), types))


def explanation(gpu):
    q = Type((2, 8, 2048, 128), "bfloat16")
    with jax.sharding.use_abstract_mesh(gpus.mesh(gpu).abstract_mesh):
        return jattn.explain(q, q, q, score_mod=scores.soft_cap(30.0))


def _layer():
    layer = jattn.MultiHeadAttention(
        num_heads=8, num_kv_heads=4, rope=jattn.Rope("half"), dtype=jnp.bfloat16, backend="mosaic"
    )
    x = Type((8, 1024, 512), "bfloat16")
    return layer, x, jax.eval_shape(layer.clone(backend="auto").init, jax.random.key(0), x)


def decoding_step():
    (layer, x, params), mesh = _layer(), gpus.mesh()
    sizes = {"batch": 8, "capacity": 2**15, "num_kv_heads": 4, "d_k": 64, "dtype": jnp.bfloat16}
    cache = jax.eval_shape(functools.partial(jattn.KVCache.create, **sizes))
    arguments = gpus.placed(mesh, P(), (params, Type((8, 1, 512), x.dtype), cache))
    return gpus.compile_for(mesh, functools.partial(layer.apply, method="decode"), *arguments)


def sharded_layer(kind):
    (layer, x, params), mesh = _layer(), gpus.mesh(kind=kind, data=4)

    def loss(params, x, ids):
        y = layer.apply(params, x, mask=masks.causal() & masks.segments(ids))
        return jnp.square(y.astype(jnp.float32)).sum()

    batch = gpus.placed(mesh, P("data"), (x, Type(x.shape[:2], "int32")))
    return gpus.compile_for(mesh, jax.grad(loss), gpus.placed(mesh, P(), params), *batch)


def sharded_heads(kind):
    def loss(q, k, v):
        output = jattn.attention(q, k, v, score_mod=scores.alibi(8), backend="mosaic")
        return output.astype(jnp.float32).sum()

    mesh = gpus.mesh(kind=kind, data=2, model=2)
    qkv = [Type((2, heads, 1024, 64), "bfloat16") for heads in (8, 4, 4)]
    qkv = gpus.placed(mesh, P("data", "model"), qkv)
    return gpus.compile_for(mesh, jax.grad(loss, (0, 1, 2)), *qkv)


def training_step():
    sizes = {"d_model": 128, "num_heads": 2, "num_layers": 1, "batch_size": 8, "length": 128}
    config, mesh = Config(dtype="bfloat16", backend="mosaic", **sizes), gpus.mesh(batch=4)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        state = gpus.placed(mesh, P(), steps.initial_state.eval_shape(config))
    batch = gpus.placed(mesh, P("batch"), make_task(config).training_batch(1))
    return gpus.compile_for(mesh, functools.partial(steps.train_step, config), state, batch)
