"""Linear attention: the gated delta rule, beside ONNX Runtime and transformers."""

import dataclasses
import functools
import inspect
from typing import Any

import jax
import numpy as np

import jattn
from benchmarks import onnx_runtime
from benchmarks.suites import MODES, Bench, Races
from benchmarks.timing import Contender, compiled, race

Arrays = dict[str, np.ndarray]
SHAPES = (1, 8, 4096, 128), (1, 7, 3001, 128), (3, 5, 1013, 96)


def _arrays(shape: tuple[int, ...], by_feature: bool = False) -> Arrays:
    """As a layer gives them: keys of length 1, and gates between 0 and 1."""
    rng = np.random.default_rng(0)
    q, k, v = rng.standard_normal((3, *shape), np.float32)
    decay, beta = (rng.standard_normal(x, np.float32) for x in (shape[: 3 + by_feature], shape[:3]))
    k = k / np.linalg.norm(k, axis=-1, keepdims=True)
    gates = {"log_decay": -np.logaddexp(0, decay - 2), "beta": 1 / (1 + np.exp(-beta))}
    return {"q": q, "k": k, "v": v, **gates}


def _ours(name: str, backend: str, arrays: Arrays, backward: bool = False) -> Contender:
    def attend(arrays: Any) -> Any:
        return jattn.linear_attention(**arrays, backend=backend)

    def both(arrays: Any, d_output: Any) -> list[Any]:
        output, pull_back = jax.vjp(attend, arrays)
        return [output, *(pull_back(d_output)[0][key] for key in sorted(arrays))]

    on_device = jax.device_put(arrays)
    if not backward:
        return compiled(name, attend, on_device)
    return compiled(name, both, on_device, jax.device_put(arrays["q"]))


def _onnx_runtime(arrays: Arrays) -> Contender:
    batch, heads, length, width = arrays["q"].shape
    inputs = {
        name: x.swapaxes(1, 2).reshape(batch, length, -1).copy() for name, x in arrays.items()
    }
    slots = ["q", "k", "v", "", "log_decay", "beta"]
    sizes = {"q_num_heads": heads, "kv_num_heads": heads, "update_rule": "gated_delta"}
    return Contender(
        "ONNX Runtime",
        onnx_runtime.operator("LinearAttention", inputs, slots, ["y", "state"], **sizes),
        lambda y: [y[0].reshape(batch, length, heads, width).swapaxes(1, 2)],
    )


def _transformers(arrays: Arrays, backward: bool) -> Contender:
    import torch
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    tensors = {
        name: torch.tensor(x.swapaxes(1, 2).copy(), requires_grad=backward)
        for name, x in arrays.items()
    }
    attend, d_output = inspect.unwrap(torch_chunk_gated_delta_rule), tensors["q"].detach()

    def run() -> list[Any]:
        output, _ = attend(*tensors.values())
        inputs = [tensors[key] for key in sorted(tensors)]
        return [output, *torch.autograd.grad(output, inputs, d_output)] if backward else [output]

    return Contender(
        "transformers", run, lambda ys: [y.detach().numpy().swapaxes(1, 2) for y in ys]
    )


def _shapes(bench: Bench) -> list[tuple[int, ...]]:
    return [(batch, heads, bench.length(n), width) for batch, heads, n, width in SHAPES]


def linear(bench: Bench) -> Races:
    """the gated delta rule's forward pass, beside ONNX Runtime's LinearAttention"""
    for shape in _shapes(bench):
        for decay in "head", "feature":
            arrays = _arrays(shape, decay == "feature")
            contenders = [_ours("jattn", "auto", arrays)]
            contenders += bench.enter("onnxruntime", functools.partial(_onnx_runtime, arrays))
            yield race(f"{list(shape)}, decay by {decay}", "forward", contenders, bench.rounds)


def linear_train(bench: Bench) -> Races:
    """the gated delta rule with its gradients, beside transformers' chunked form"""
    for shape in _shapes(bench)[:2]:
        arrays = _arrays(shape)
        contenders = [_ours(f"jattn {name}", name, arrays, True) for name in ("auto", "tiled")]
        contenders += bench.enter("transformers", functools.partial(_transformers, arrays, True))
        label = f"{list(shape)}, q, k, v {3 * arrays['q'].nbytes / 2**20:.0f} MiB"
        yield race(label, "forward+backward", contenders, bench.rounds)


def linear_chunks(bench: Bench) -> Races:
    """the gated delta rule in bfloat16, in chunks beside the loop over tokens, on any device"""
    on_cpu = jax.default_backend() == "cpu"
    shape = (1, 4, bench.length(1024), 64) if on_cpu else (2, 16, bench.length(1024), 128)
    for decay in "head", "feature":
        arrays = _arrays(shape, decay == "feature")
        arrays |= {name: arrays[name].astype(jax.numpy.bfloat16) for name in "qkv"}
        for mode, backward in MODES.items():
            contenders = [_ours(name, name, arrays, backward) for name in ("tiled", "reference")]
            yield race(f"{list(shape)}, decay by {decay}", mode, contenders, bench.rounds, 5e-2)


def _in_place(name: str, step: Any, state: np.ndarray, *arguments: Any) -> Contender:
    """`step` gives an output and the next state, which takes the donated one's place."""
    held, arguments = jax.numpy.array(state), jax.device_put(arguments)
    program = jax.jit(step, donate_argnums=0).lower(held, *arguments).compile()

    def run() -> Any:
        nonlocal held
        output, held = program(held, *arguments)
        return output, held

    mib = program.memory_analysis().temp_size_in_bytes / 2**20  # type: ignore[union-attr]
    return Contender(name, run, temporaries_mib=mib)


def linear_step(bench: Bench) -> Races:
    """one token of the gated delta rule on a donated state, beside one in-place pass over that"""

    def step(state: Any, arrays: Any, backend: str = "auto") -> Any:
        options: Any = {"backend": backend, "precision": "highest", "return_state": True}
        return jattn.linear_attention(**arrays, state=state, **options)

    for batch, heads, width in (1, 32, 128), (8, 32, 128), (7, 15, 96), (64, 32, 128):
        batch = 1 if bench.small else batch
        arrays = _arrays((batch, heads, 1, width))
        state = np.random.default_rng(1).standard_normal((batch, heads, width, width), np.float32)
        one_pass = _in_place("one pass", lambda s, _: (None, -s), state, arrays)
        ours = _in_place("jattn", step, state, arrays)
        ours.expected = functools.partial(step, state, arrays, "reference")
        yield race(f"state {list(state.shape)}", "one token", [one_pass, ours], bench.rounds)


def linear_growth(bench: Bench) -> Races:
    """the gated delta rule at ten times the length"""
    for backend in "native", "tiled":
        for mode, backward in MODES.items():
            contenders = []
            for length in (bench.length(2003) * times for times in (1, 10)):
                arrays = _arrays((1, 4, length, 64))
                other = _ours("", "tiled" if backend == "native" else "auto", arrays, backward)
                ours = _ours(f"length {length}", backend, arrays, backward)
                contenders.append(dataclasses.replace(ours, expected=_leaves_of(other)))
            yield race(f"{backend}, 4 heads of 64", mode, contenders, bench.rounds)


def _leaves_of(contender: Contender) -> Any:
    return lambda: jax.tree.leaves(contender.run())


LINEAR_SUITES = (linear, linear_train, linear_chunks, linear_step, linear_growth)
