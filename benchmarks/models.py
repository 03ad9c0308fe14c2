"""Attention as whole models meet it: in their layout, with a learned bias, and inside a layer."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jattn
from benchmarks import onnx_runtime
from benchmarks.peers import Case
from benchmarks.suites import MODES, Bench, Races
from benchmarks.timing import Contender, compiled, race


def _with_backward(name: str, function: Any, inputs: Any, d_out: Any, backward: bool) -> Contender:
    def run(inputs: Any, d_out: Any) -> Any:
        if not backward:
            return function(*inputs)
        out, pull_back = jax.vjp(function, *inputs)
        return out, pull_back(d_out)

    return compiled(name, run, *jax.device_put((inputs, d_out)))


def _onnx_runtime(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> Contender:
    batch, length, heads, _ = q.shape
    inputs = {name: x.reshape(batch, length, -1) for name, x in zip("qkv", (q, k, v), strict=True)}
    run = onnx_runtime.operator("MultiHeadAttention", inputs, [*inputs], ["y"], num_heads=heads)
    return Contender("ONNX Runtime", run, lambda y: [y[0].reshape(q.shape)])


def onnx(bench: Bench) -> Races:
    """the drop-in on [batch, length, heads, width], beside ONNX Runtime's MultiHeadAttention"""
    even = (8, 12, 197, 64), (2, 12, 1024, 64), (1, 8, 4096, 64), (1, 8, 2048, 128)
    for batch, heads, length, width in (*even, (7, 9, 259, 60), (2, 7, 1001, 72)):
        case = Case((batch, heads, bench.length(length), width))
        qkv = [np.ascontiguousarray(x.swapaxes(1, 2)) for x in case.arrays[:3]]
        contenders = [compiled("jattn", jattn.compat.dot_product_attention, *jax.device_put(qkv))]
        contenders += bench.enter("onnxruntime", functools.partial(_onnx_runtime, *qkv))
        yield race(str(case), "forward", contenders, bench.rounds)


def _torch_bias(inputs: list[np.ndarray], d_out: np.ndarray, backward: bool) -> Contender:
    import torch

    tensors, gradient = (
        [torch.tensor(x, requires_grad=backward) for x in inputs],
        torch.tensor(d_out),
    )

    def run() -> list[Any]:
        q, k, v, learned = tensors
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, learned)
        return [out, *torch.autograd.grad(out, tensors, gradient)] if backward else [out]

    return Contender("PyTorch", run, lambda results: [x.detach().numpy() for x in results])


def bias(bench: Bench) -> Races:
    """a learned bias that many small windows share, as in Swin, beside PyTorch"""

    def attention(q: Any, k: Any, v: Any, bias: Any) -> Any:
        return jattn.attention(q, k, v, bias=bias)

    for batch, heads, length, width in (256, 3, 49, 32), (101, 5, 81, 24):
        case = Case((2 if bench.small else batch, heads, length, width))
        learned = np.random.default_rng(1).standard_normal((1, heads, length, length), np.float32)
        *qkv, d_out = case.arrays
        for mode, backward in MODES.items():
            problem = [*qkv, learned], d_out, backward
            contenders = [_with_backward("jattn auto", attention, *problem)]
            contenders += bench.enter("pytorch", functools.partial(_torch_bias, *problem))
            yield race(f"bias {list(case.shape)}", mode, contenders, bench.rounds)


def _torch_layer(variables: Any, x: np.ndarray, d_out: np.ndarray, backward: bool) -> Contender:
    import torch

    params, width = jax.tree.map(np.array, variables["params"]), x.shape[-1]
    heads = params["query"]["kernel"].shape[1]
    module = torch.nn.MultiheadAttention(width, heads, batch_first=True)

    def as_torch(params: Any) -> list[np.ndarray]:
        inputs = [params[name] for name in ("query", "key", "value")]
        return [
            np.concatenate([each["kernel"].reshape(width, width).T for each in inputs]),
            np.concatenate([each["bias"].ravel() for each in inputs]),
            params["out"]["kernel"].reshape(width, width).T,
            params["out"]["bias"],
        ]

    for parameter, value in zip(module.parameters(), as_torch(params), strict=True):
        parameter.data = torch.tensor(np.ascontiguousarray(value))
    module.train(backward)
    tokens, gradient = torch.tensor(x, requires_grad=backward), torch.tensor(d_out)

    def run() -> list[Any]:
        with torch.set_grad_enabled(backward):
            y, _ = module(tokens, tokens, tokens, need_weights=False)
        wanted = [tokens, *module.parameters()]
        return [y, *torch.autograd.grad(y, wanted, gradient)] if backward else [y]

    return Contender("PyTorch", run, lambda results: [x.detach().numpy() for x in results[:2]])


def torch_layer(bench: Bench) -> Races:
    """the layer with 12 heads and biases, beside torch.nn.MultiheadAttention"""
    module = jattn.MultiHeadAttention(num_heads=12, use_bias=True)
    for batch, length, width in (8, 197, 768), (2, 1024, 768), (3, 601, 720):
        shape = (batch, bench.length(length), width)
        x, d_out = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
        variables = jax.jit(module.init)(jax.random.key(0), jnp.zeros((1, 1, width)))
        for mode, backward in MODES.items():
            ours = _with_backward(
                "jattn",
                lambda x, weights: module.apply(weights, x),
                (x, variables),
                d_out,
                backward,
            )
            ours.arrays = lambda results: jax.tree.leaves(results)[:2]  # y, and x's gradient
            theirs = functools.partial(_torch_layer, variables, x, d_out, backward)
            contenders = [ours, *bench.enter("pytorch", theirs)]
            yield race(f"layer {list(shape)}", mode, contenders, bench.rounds)
