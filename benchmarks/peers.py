"""One attention problem, and each library's best way to compute it."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen

import jattn
from benchmarks.timing import Contender, compiled


@dataclass(frozen=True)
class Case:
    shape: tuple[int, int, int, int]  # of q: [batch, heads, length, width]
    mask: Literal["dense", "causal", "window", "packed"] = "dense"
    keys: tuple[int, int] | None = None  # K's heads and length, if not q's
    dtype: str = "float32"

    def __str__(self) -> str:
        keys = "" if self.keys is None else f" keys {list(self.keys)}"
        return f"{self.mask} {list(self.shape)}{keys}"

    @property
    def window(self) -> int:
        """The keys before a query's own: 256 keys in all at length 4096."""
        return self.shape[2] // 16 - 1

    def document(self, position: Any) -> Any:
        return position // (self.shape[2] // 8)

    def allows(self, query: Any, key: Any) -> Any:
        if self.mask == "window":
            return (key <= query) & (key >= query - self.window)
        if self.mask == "packed":
            return (key <= query) & (self.document(key) == self.document(query))
        return key <= query

    def mask_array(self) -> np.ndarray:
        return self.allows(*np.ogrid[: self.shape[2], : self.shape[2]])

    def flops(self, backward: bool) -> float:
        """Of the products over readable keys only: two forward, five backward."""
        batch, heads, length, width = self.shape
        dense = length * (self.keys[1] if self.keys else length)
        pairs = dense if self.mask == "dense" else int(self.mask_array().sum())
        return 2.0 * batch * heads * pairs * width * (7 if backward else 2)

    @functools.cached_property
    def arrays(self) -> list[np.ndarray]:
        """q, k, v and the output's gradient."""
        keys = (self.shape[0], *(self.keys or self.shape[1:3]), self.shape[3])
        rng = np.random.default_rng(0)
        return [rng.standard_normal(x, np.float32) for x in (self.shape, keys, keys, self.shape)]


def _jax(
    name: str,
    attend: Callable[..., Any],
    case: Case,
    backward: bool,
    mask: Any = None,
    heads_axis: int = 2,
) -> Contender:
    """The inputs are in the library's own layout, so no transposition is timed."""

    def run(q: Any, k: Any, v: Any, d_out: Any, mask: Any) -> list[Any]:
        masked = functools.partial(attend, mask=mask)
        if not backward:
            return [masked(q, k, v)]
        out, pull_back = jax.vjp(masked, q, k, v)
        return [out, *pull_back(d_out)]

    def arrays(results: list[Any]) -> list[Any]:
        return [np.asarray(x).swapaxes(1, heads_axis) for x in results]

    inputs = [jnp.array(x.swapaxes(1, heads_axis), case.dtype) for x in case.arrays]
    return compiled(name, run, *inputs, jax.device_put(mask), arrays=arrays)


def ours(backend: str, case: Case, backward: bool, **options: Any) -> Contender:
    mask: Any = None if case.mask == "dense" else jattn.masks.causal()
    if case.mask == "window":
        mask = jattn.masks.window(case.window)
    if case.mask == "packed":
        mask &= jattn.masks.segments(case.document(jnp.arange(case.shape[2]))[None])
    attend = functools.partial(jattn.attention, backend=backend, **options)
    return _jax(f"jattn {backend}", attend, case, backward, mask, heads_axis=1)


def _like_jax_nn(
    name: str, attend: Callable[..., Any], case: Case, backward: bool, **options: Any
) -> Contender:
    window = (case.window, 0) if case.mask == "window" else None
    mask = case.mask_array()[None, None] if case.mask == "packed" else None
    options |= {"is_causal": case.mask != "dense", "local_window_size": window}
    return _jax(name, functools.partial(attend, **options), case, backward, mask)


def jax_nn(case: Case, backward: bool) -> Contender:
    return _like_jax_nn("jax.nn", jax.nn.dot_product_attention, case, backward)


def cudnn(case: Case, backward: bool) -> Contender:
    if jax.default_backend() != "gpu":
        raise RuntimeError("JAX has no GPU")
    attend = jax.nn.dot_product_attention
    return _like_jax_nn("jax.nn cudnn", attend, case, backward, implementation="cudnn")


def tokamax(case: Case, backward: bool) -> Contender:
    from absl import flags
    from tokamax import dot_product_attention as attend

    flags.FLAGS.mark_as_parsed()  # or it would read our command line
    return _like_jax_nn("Tokamax", attend, case, backward, implementation="xla_chunked")


def flax(case: Case, backward: bool) -> Contender:
    mask = None if case.mask == "dense" else case.mask_array()[None, None]

    def attend(q: Any, k: Any, v: Any, mask: Any) -> Any:  # linen has no grouped heads
        k, v = (x.repeat(q.shape[2] // x.shape[2], 2) for x in (k, v))
        return linen.dot_product_attention(q, k, v, mask=mask)

    return _jax("Flax", attend if case.keys else linen.dot_product_attention, case, backward, mask)


def _torch_device() -> str:
    import torch

    if jax.default_backend() == "cpu":
        return "cpu"
    if not torch.cuda.is_available():
        raise RuntimeError("this PyTorch cannot use JAX's accelerator")
    return "cuda"


def _torch(name: str, attend: Callable[..., Any], case: Case, backward: bool) -> Contender:
    import torch

    device, dtype = _torch_device(), getattr(torch, case.dtype)
    *inputs, d_out = (torch.tensor(x, dtype=dtype, device=device) for x in case.arrays)
    inputs = [x.requires_grad_(backward) for x in inputs]

    def run() -> list[Any]:
        out = attend(*inputs)
        return [out, *torch.autograd.grad(out, inputs, d_out)] if backward else [out]

    return Contender(
        name,
        run,
        arrays=lambda results: [x.detach().float().cpu().numpy() for x in results],
        wait=lambda _: torch.cuda.synchronize() if device == "cuda" else None,
    )


def pytorch(case: Case, backward: bool) -> Contender:
    import torch

    sparse = case.mask in ("window", "packed")
    attend = functools.partial(
        torch.nn.functional.scaled_dot_product_attention,
        attn_mask=torch.tensor(case.mask_array(), device=_torch_device()) if sparse else None,
        is_causal=case.mask == "causal",
        enable_gqa=case.keys is not None,
    )
    return _torch("PyTorch", attend, case, backward)


def flex(case: Case, backward: bool, **options: Any) -> Contender:
    import torch
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    length = case.shape[2]
    blocks = create_block_mask(
        lambda _, __, query, key: case.allows(query, key), 1, 1, length, length, _torch_device()
    )
    options["block_mask"] = blocks
    attend = functools.partial(torch.compile(flex_attention, dynamic=False), **options)
    contender = _torch("FlexAttention", attend, case, backward)
    start = time.perf_counter()
    contender.run()
    contender.compile_s = time.perf_counter() - start
    return contender


PEERS = {each.__name__: each for each in (pytorch, flex, flax, jax_nn, cudnn, tokamax)}


def matrix_products(size: int, with_torch: bool) -> list[Contender]:
    """The ceiling: no attention kernel can do more arithmetic a second than these."""
    x, flops = np.random.default_rng(0).standard_normal((size, size), np.float32), 2.0 * size**3
    products = [compiled("matmul, XLA", jnp.matmul, *[jnp.array(x)] * 2, arrays=None, flops=flops)]
    if with_torch:
        import torch

        a, out = torch.tensor(x), torch.empty(size, size)
        run = functools.partial(torch.matmul, a, a, out=out)
        products.append(Contender("matmul, PyTorch", run, arrays=None, flops=flops))
    return products
