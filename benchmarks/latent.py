"""What `LatentAttention` costs through its cache, beside the plain call and an expanded step."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jattn
from benchmarks.suites import Bench, Races
from benchmarks.timing import Contender, compiled, race
from jattn.linen import LatentAttention

LITE = {"num_heads": 16, "latent_rank": 512, "d_k": 128, "d_rope": 64, "d_v": 128}  # DeepSeek-V2's
ODD = {"num_heads": 10, "latent_rank": 384, "d_k": 96, "d_rope": 32, "d_v": 80, "query_rank": 320}
TINY = {"num_heads": 2, "latent_rank": 16, "d_k": 8, "d_rope": 4, "d_v": 8}
INDEXER = {"index_top": 256, "index_heads": 8, "index_d_k": 64}
# The layer's sizes, d_model, and the prompts' lengths.
CASES: Any = (LITE, 2048, (256, 2048)), (ODD, 1000, (1001,)), (ODD | INDEXER, 1000, (1001,))
CAUSAL = jattn.masks.causal()


def _decoder(name: str, layer: Any, variables: Any, x: jax.Array, cache: Any) -> Contender:
    """Decodes x into a donated cache, and takes it back."""

    @functools.partial(jax.jit, donate_argnums=2)
    def step(variables: Any, x: jax.Array, cache: Any) -> tuple[jax.Array, Any]:
        y, cache = layer.apply(variables, x, cache, method="decode")
        return y, cache.rewind(x.shape[1])

    program: Any = step.lower(variables, x, cache).compile()

    def run() -> jax.Array:
        nonlocal cache
        y, cache = program(variables, x, cache)
        return y

    return Contender(
        name, run, temporaries_mib=program.memory_analysis().temp_size_in_bytes / 2**20
    )


def _expanded_step(layer: Any, variables: Any, x: jax.Array, held: jax.Array) -> jax.Array:
    """A step that makes every head's keys and values from the latents `held`."""
    params, stored = variables["params"], held.shape[-2]
    new = layer.apply(variables, x, positions=jnp.array([stored]), method="trace")
    latents, rotary = jnp.split(held[:, 0], [layer.latent_rank], -1)
    k, v = (jnp.einsum("bsr,rhd->bhsd", latents, params[n]["kernel"]) for n in ("key", "value"))
    k = jnp.concatenate([k, rotary[:, None].repeat(layer.num_heads, 1)], -1)
    heads = jattn.attention(new.q, jnp.concatenate([k, new.k], 2), jnp.concatenate([v, new.v], 2))
    return jnp.einsum("bhsd,hdf->bsf", heads, params["out"]["kernel"])


def latent(bench: Bench) -> Races:
    """latent attention: a prompt through decode beside the plain call, and an absorbed step"""
    for sizes, features, lengths in CASES:
        sizes, features = (sizes | TINY, 24) if bench.small else (sizes, features)
        layer: Any = LatentAttention(**sizes, rope=jattn.Rope("interleaved"))
        variables = layer.init(jax.random.key(0), jnp.zeros((1, features)))
        for length in map(bench.length, lengths):
            case = f"{layer.num_heads} heads, rank {layer.latent_rank}, {length} tokens"
            case += f", top {layer.index_top}" if layer.index_top else ""
            x = jnp.asarray(np.random.default_rng(0).standard_normal((1, length, features), "f4"))
            empty = functools.partial(
                layer.apply, variables, batch=1, capacity=2 * length, method="init_cache"
            )
            plain = compiled(
                "plain call", functools.partial(layer.apply, mask=CAUSAL), variables, x
            )
            prompt = _decoder("decode", layer, variables, x, empty())
            yield race(case, "prompt", [plain, prompt], bench.rounds)

        if layer.index_top:  # the expanded step has no indexer
            continue
        _, cache = layer.apply(variables, x, empty(), method="decode")
        given = variables, x[:, :1], cache.k[:, :, :length]
        expanded = compiled("expanded", functools.partial(_expanded_step, layer), *given)
        step = _decoder("decode", layer, variables, x[:, :1], cache)
        yield race(case, "step", [step, expanded], bench.rounds)
