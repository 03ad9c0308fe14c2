"""What the tests compile. These run in another process."""

import functools
import tomllib

import jax
import jax.numpy as jnp
from jax import P
from jax import ShapeDtypeStruct as Type

import jattn
from jattn import masks, scores
from tests.support import functions, gpus
from tests.support.pages import ROOT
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


def decoding_step():
    sizes = {"num_kv_heads": 4, "d_k": 64, "dtype": jnp.bfloat16}
    layer = jattn.MultiHeadAttention(
        num_heads=8, rope=jattn.Rope("half"), backend="mosaic", **sizes
    )
    x, mesh = Type((8, 1, 512), "bfloat16"), gpus.mesh()
    params = jax.eval_shape(layer.clone(backend="auto").init, jax.random.key(0), x)
    cache = jax.eval_shape(lambda: jattn.KVCache.create(batch=8, capacity=2**15, **sizes))
    arguments = gpus.placed(mesh, P(), (params, x, cache))
    return gpus.compile_for(mesh, functools.partial(layer.apply, method="decode"), *arguments)


def sharded_heads(kind):
    def loss(q, k, v):
        output = jattn.attention(q, k, v, score_mod=scores.alibi(8), backend="mosaic")
        return output.astype(jnp.float32).sum()

    mesh = gpus.mesh(kind=kind, data=2, model=2)
    qkv = [Type((2, heads, 1024, 64), "bfloat16") for heads in (8, 4, 4)]
    qkv = gpus.placed(mesh, P("data", "model"), qkv)
    return gpus.compile_for(mesh, jax.grad(loss, (0, 1, 2)), *qkv)


def training_step(gpu="H100", devices=4, **settings):
    """Of configs/accelerator.toml. Its layers are all alike, so one will do."""
    shipped = tomllib.loads((ROOT / "configs" / "accelerator.toml").read_text())
    config, mesh = Config(**shipped | {"num_layers": 1} | settings), gpus.mesh(gpu, batch=devices)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        state = gpus.placed(mesh, P(), steps.initial_state.eval_shape(config))
    batch = gpus.placed(mesh, P("batch"), make_task(config).training_batch(1))
    return gpus.compile_for(mesh, functools.partial(steps.train_step, config), state, batch)
