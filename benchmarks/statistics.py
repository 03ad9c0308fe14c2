"""What `jattn.statistics` costs beside attention itself, in time and in memory."""

import functools
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen

import jattn
from benchmarks.peers import Case
from benchmarks.suites import Bench, Races, peak_memory_mib
from benchmarks.timing import Contender, Result, compiled, race
from jattn import masks


def statistics(bench: Bench) -> Races:
    """`statistics` beside the forward call, in a training step, and at length 100,000"""
    shapes = (8, 8, 256, 64), (1, 8, 4096, 64), (2, 3, 2011, 72), (3, 5, 777, 40)
    for batch, heads, length, width in shapes:
        case = Case((batch, heads, bench.length(length), width))
        reach = case.shape[2] // 8
        for name, mask in ("causal", masks.causal()), (f"window({reach})", masks.window(reach)):
            label = f"{list(case.shape)} {name}"
            yield race(label, "forward", _beside_attention(case, mask), bench.rounds)
    for stacked in False, True:
        yield _training_step(bench, stacked)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        yield [fresh.submit(_long_call, bench.length(100_000)).result()]


def _beside_attention(case: Case, mask: masks.Mask) -> list[Contender]:
    q, k, v = jax.device_put(case.arrays[:3])
    from_loops = jattn.statistics(q, k, mask=mask, backend="tiled")

    def contender(name: str, *fields: str) -> Contender:
        def chosen(found: jattn.Statistics) -> dict[str, Any]:
            return {field: getattr(found, field) for field in fields}

        def to_compare(found: dict[str, Any]) -> list[Any]:  # rounding may swap two top keys
            return [found[field] for field in fields if field != "top_keys"]

        return compiled(
            name,
            lambda q, k: chosen(jattn.statistics(q, k, mask=mask)),
            *(q, k),
            arrays=to_compare,
            expected=lambda: to_compare(chosen(from_loops)),
        )

    return [
        compiled("attention", functools.partial(jattn.attention, mask=mask), q, k, v),
        contender("all statistics", *vars(from_loops)),
        *(contender(f"{field} alone", field) for field in ("key_mass", "max_score")),
    ]


class _Block(linen.Module):
    sow_statistics: bool

    @linen.compact
    def __call__(self, x: jax.Array, _: None = None) -> tuple[jax.Array, None]:
        attend = jattn.MultiHeadAttention(num_heads=8, sow_statistics=self.sow_statistics)
        return x + attend(x, mask=masks.causal()), None


def _training_step(bench: Bench, stacked: bool) -> list[Result]:
    """Attention layers alone: a model's other parts would only make the ratio smaller."""
    x = jax.random.normal(jax.random.key(0), (2, bench.length(1024), 512))
    kind: Any = _Block
    if stacked:
        axes: Any = {"params": 0, "intermediates": 0}
        kind = linen.scan(linen.remat(_Block), axes, split_rngs={"params": True}, length=2)
    params = jax.jit(kind(False).init)(jax.random.key(1), x, None)

    def contender(name: str, sow_statistics: bool) -> Contender:
        def loss(params: Any, x: jax.Array) -> Any:
            (y, _), state = kind(sow_statistics).apply(params, x, None, mutable="intermediates")
            sown = jax.tree.leaves(state, lambda each: isinstance(each, jattn.Statistics))
            return jnp.square(y).mean(), [each.max_score.max((-3, -1)) for each in sown]

        step = jax.grad(loss, has_aux=True)
        return compiled(name, step, params, x, arrays=lambda found: jax.tree.leaves(found[0]))

    label = f"{'2 layers, scan and remat,' if stacked else 'layer'} {list(x.shape)}"
    contenders = [contender("plain", False), contender("with max_score", True)]
    return race(label, "forward+backward", contenders, 2 * bench.rounds)


def _long_call(length: int) -> Result:
    q, k = (jax.random.normal(jax.random.key(seed), (1, 2, length, 64)) for seed in (0, 1))
    ours = compiled("all statistics", lambda *qk: jattn.statistics(*qk, mask=masks.causal()), q, k)
    result = Result(f"{list(q.shape)} causal", "forward", ours.name)
    result.compile_s, result.temporaries_mib = ours.compile_s, ours.temporaries_mib
    start = time.perf_counter()
    ours.wait(ours.run())
    result.ms, result.process_mib = (time.perf_counter() - start) * 1e3, peak_memory_mib()
    return result
