"""What is measured. Each suite yields the results of one race after another."""

import functools
import multiprocessing
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen

import jattn
from benchmarks import peers
from benchmarks.peers import Case
from benchmarks.timing import Contender, Result, compiled, race

Races = Iterator[list[Result]]
MODES = {"forward": False, "forward+backward": True}


@dataclass
class Bench:
    rounds: int
    small: bool
    without: list[str]
    skipped: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)  # any entry makes the exit status 1

    def length(self, n: int) -> int:
        return max(n // 64, min(n, 32)) if self.small else n

    def enter(self, name: str, build: Callable[[], Contender]) -> list[Contender]:
        """A peer that is absent, or cannot take the case, is left out with a line saying so."""
        if name in self.without:
            return []
        try:
            return [build()]
        except Exception as error:
            self.skip(name, f"{type(error).__name__}: {error}")
            return []

    def skip(self, name: str, reason: str) -> None:
        reason = reason.splitlines()[0]
        if self.skipped.get(name) != reason:
            print(f"skipped {name}: {reason}", flush=True)
        self.skipped[name] = reason

    def attention(
        self, case: Case, names: list[str], backend: str = "auto", ceiling: bool = False
    ) -> Races:
        batch, heads, length, width = case.shape
        keys = case.keys and (case.keys[0], self.length(case.keys[1]))
        shape = (1 if self.small else batch, heads, self.length(length), width)
        case = replace(case, shape=shape, keys=keys)
        for mode, backward in MODES.items():
            if backward and length == 1:
                continue
            contenders = [peers.ours(backend, case, backward)]
            for name in names:
                if not (backward and name == "flex"):  # it has no backward pass on a CPU
                    build = functools.partial(peers.PEERS[name], case, backward)
                    contenders += self.enter(name, build)
            flops = case.flops(backward)
            contenders = [replace(each, flops=flops) for each in contenders]
            if ceiling:
                with_torch = any(each.name == "PyTorch" for each in contenders)
                contenders += peers.matrix_products(self.length(2048), with_torch)
            tolerance = 1e-4 if case.dtype == "float32" else 5e-2
            yield race(str(case), mode, contenders, self.rounds, tolerance)


def dense(bench: Bench) -> Races:
    """no mask and causal, beside PyTorch and a large matrix product"""
    for shape in (8, 8, 256, 64), (2, 8, 1024, 64), (1, 8, 4096, 64), (1, 8, 2048, 128):
        for case in Case(shape), Case(shape, "causal"):
            yield from bench.attention(case, ["pytorch"], ceiling=shape[2] == 4096)


def odd(bench: Bench) -> Races:
    """the same with sizes that fit no tile or vector"""
    for shape in (7, 9, 259, 60), (2, 7, 1001, 72), (1, 3, 4099, 64), (1, 5, 2011, 120):
        for case in Case(shape), Case(shape, "causal"):
            yield from bench.attention(case, ["pytorch"])


def short(bench: Bench) -> Races:
    """a few tokens, where the cost of a call counts"""
    for shape in (4, 4, 16, 128), (64, 4, 17, 16):
        yield from bench.attention(Case(shape, "causal"), ["pytorch", "flax", "jax_nn"])


def sparse(bench: Bench) -> Races:
    """a 256-key window and eight packed documents, beside PyTorch and FlexAttention"""
    for case in Case((1, 8, 4096, 64), "window"), Case((1, 8, 4096, 64), "packed"):
        yield from bench.attention(case, ["pytorch", "flex"])


def decode(bench: Bench) -> Races:
    """one query over 8192 keys with grouped heads"""
    yield from bench.attention(Case((4, 32, 1, 128), keys=(8, 8192)), ["pytorch", "jax_nn"])


def tiled(bench: Bench) -> Races:
    """the pure JAX backend, beside Flax, jax.nn and Tokamax"""
    for case in Case((1, 8, 4096, 64), "causal"), Case((1, 8, 4096, 64), "window"):
        yield from bench.attention(case, ["flax", "jax_nn", "tokamax"], backend="tiled")


def layer(bench: Bench) -> Races:
    """the layer beside Flax's, at the standard example's size"""
    x = jax.random.normal(jax.random.key(0), (4, 16, 512))
    layers = {
        "jattn": jattn.MultiHeadAttention(num_heads=4),
        "Flax": linen.MultiHeadDotProductAttention(num_heads=4, use_bias=False),
    }
    variables = layers["Flax"].init(jax.random.key(1), x)

    def gradient(apply: Any) -> Any:
        return jax.grad(lambda *args: jnp.square(apply(*args)).sum(), argnums=(0, 1))

    for mode, backward in MODES.items():
        contenders = [
            compiled(name, gradient(each.apply) if backward else each.apply, variables, x)
            for name, each in layers.items()
        ]
        yield race(f"layer {list(x.shape)}", mode, contenders, 3 * bench.rounds)


def cache(bench: Bench) -> Races:
    """a decode step of the layer with 512 tokens stored, in a full cache and a nearly empty one"""
    module, stored = jattn.MultiHeadAttention(num_heads=8), bench.length(512)
    x = jax.random.normal(jax.random.key(0), (4, stored, 512))
    variables = module.init(jax.random.key(1), x[:, :1])
    apply = jax.jit(functools.partial(module.apply, method="decode"))

    @functools.partial(jax.jit, donate_argnums=2)
    def step(variables: Any, token: jax.Array, cache: jattn.KVCache) -> Any:
        y, cache = apply(variables, token, cache)
        return y, cache.replace(lengths=cache.lengths - 1)  # every step fills the same slot

    def contender(batch: int, capacity: int) -> Contender:
        empty = jattn.KVCache.create(batch=batch, capacity=capacity, num_kv_heads=8, d_k=64)
        _, state = apply(variables, x[:batch, :-1], empty)
        token = x[:batch, -1:]

        def run() -> jax.Array:
            nonlocal state
            y, state = step(variables, token, state)
            return y

        return Contender(f"{capacity} slots", run)

    for batch in (1, 4):
        contenders = [contender(batch, stored), contender(batch, 32 * stored)]
        yield race(f"batch {batch}, {stored} tokens stored", "decode", contenders, 3 * bench.rounds)


def _long_call(backend: str, length: int, run: bool) -> Result:
    case = Case((1, 1 if run else 8, length, 64), "causal")
    ours = peers.ours(backend, case, backward=True)
    result = Result(str(case), "forward+backward", ours.name)
    result.compile_s, result.temporaries_mib = ours.compile_s, ours.temporaries_mib
    if run:
        start = time.perf_counter()
        ours.wait(ours.run())
        result.ms, result.process_mib = (time.perf_counter() - start) * 1e3, peak_memory_mib()
    return result


def peak_memory_mib() -> float:
    if sys.platform == "linux":  # where getrusage would count the parent's peak too
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def memory(bench: Bench) -> Races:
    """XLA's temporaries at long lengths, and a fresh process's peak at length 65,536"""
    for length in 16384, 32768:
        yield [_long_call(name, bench.length(length), run=False) for name in ("auto", "tiled")]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        yield [fresh.submit(_long_call, "auto", bench.length(65536), run=True).result()]


def generate(bench: Bench) -> Races:
    """examples/generate.py beside transformers (downloads SmolLM2-135M)"""
    steps = 2 if bench.small else 32

    def prompts() -> list[list[int]]:
        from tokenizers import Tokenizer

        from examples import generate as example

        tokenizer = Tokenizer.from_file(str(example.fetch(example.MODEL) / "tokenizer.json"))
        return [tokenizer.encode(text).ids for text in example.PROMPTS]

    def ours() -> Contender:
        from examples import generate as example

        run = functools.partial(example.generate, example.load(), token_lists := prompts(), steps)
        return Contender("jattn", run, lambda ids: [ids], tokens=len(token_lists) * steps)

    def transformers() -> Contender:
        import torch
        from transformers import AutoModelForCausalLM

        from examples.generate import MODEL

        model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        longest = max(map(len, token_lists := prompts()))
        ids = torch.tensor(np.array([[-1] * (longest - len(each)) + each for each in token_lists]))
        options = {"max_new_tokens": steps, "do_sample": False, "eos_token_id": None}

        def run() -> Any:
            return model.generate(ids.clamp(min=0), attention_mask=ids >= 0, **options)[:, longest:]

        return Contender("transformers", run, lambda ids: [ids.numpy()], tokens=len(ids) * steps)

    if contenders := bench.enter("example", ours):
        contenders += bench.enter("transformers", transformers)
        yield race(f"SmolLM2-135M, {steps} steps", "generate", contenders, bench.rounds, 0)


MAIN_SUITES = (dense, odd, short, sparse, decode, tiled, layer, cache, memory, generate)
