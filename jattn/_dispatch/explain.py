"""What `attention` would do, from the same choice and the same plan."""

import dataclasses
import itertools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jattn._backends.tiled import tile_for
from jattn._backends.vendor.kernel import VendorKernel
from jattn._core.checks import Shape, check_keywords, concrete
from jattn._core.qwix import without_qwix
from jattn._dispatch import choice
from jattn._dispatch.options import KEYWORDS, Options, as_qkv, length_of, queries_of
from jattn._engine.call import Backend, Call
from jattn._engine.device import Device, target
from jattn._engine.keys import Keys
from jattn._engine.loops.online import Tiled
from jattn._engine.plan.runs import EMPTY
from jattn._engine.plan.search import searched_plan
from jattn._engine.primitive.kernel import kernel_calls
from jattn._engine.sharding.shards import replicate
from jattn.masks import Mask


@dataclass(frozen=True)
class Explanation:
    """What `attention` would do.

    Attributes:
        backend: the one that runs forward.
        reasons: for each other backend, why it does not.
        skipped: the share of tiles that the mask lets it skip. None under `jax.jit`, and for
            kernels that do not say.
        backward: for each argument with a gradient, what runs the backward pass if it is wanted.
    """

    backend: str
    reasons: dict[str, str]
    skipped: float | None
    backward: dict[str, str] = dataclasses.field(default_factory=dict)

    def __repr__(self) -> str:
        skipped = "" if self.skipped is None else f", skipping {self.skipped:.0%} of the tiles"
        lines = [f"{self.backend} runs{skipped}"]
        for backend in dict.fromkeys(self.backward.values()):
            names = ", ".join(name for name, each in self.backward.items() if each == backend)
            lines.append(f"  backward for {names}: {backend}")
        return "\n".join([*lines, *(f"  not {name}: {why}" for name, why in self.reasons.items())])


@without_qwix
def explain(q: Any, k: Any, v: Any, **options: Any) -> Explanation:
    """Say what `attention` would do with the same arguments, without computing it.

    q, k and v may be `jax.ShapeDtypeStruct`s.

    >>> q = jnp.ones((2, 2048, 16))
    >>> plan = explain(q, q, q, mask=jattn.masks.causal(), backend="tiled")
    >>> plan.backend, plan.skipped
    ('tiled', 0.375)
    """
    check_keywords("explain", options, KEYWORDS)
    arrays = [np.asarray(x) if isinstance(x, list) else x for x in (q, k, v)]
    shapes = jax.eval_shape(as_qkv, *arrays)
    checked, device = (
        Options.of(queries_of(shapes[0]), length_of(shapes[1]), **options),
        target(shapes),
    )
    call = jax.eval_shape(checked.on_grid, shapes[0], Keys(*shapes[1:]))
    name, backend, reasons = choice.choose(checked.backend, call, device)
    backward = _backward(name, backend, call, device, reasons)
    if name == "reference" or 0 in call.shape:
        return Explanation(name, reasons, 0.0, backward)

    @jax.jit
    def skipped(options: Options) -> Array | None:
        options = jax.tree.map(replicate, options)
        q, k, v = (jnp.zeros(x.shape, x.dtype) for x in shapes)
        return backend.skipped(options.on_grid(q, Keys(k, v)), device)

    share = skipped(checked)
    known = None if share is None else concrete(share)
    return Explanation(name, reasons, None if known is None else round(float(known), 6), backward)


def mask_picture(
    mask: Mask | ArrayLike,
    q_len: int,
    k_len: int,
    *,
    q_offset: ArrayLike | None = None,
    batch: Shape = (),
    heads: int = 1,
    tile: Shape | None = None,
) -> tuple[np.ndarray, np.ndarray, Shape]:
    """For each score: may it be read, and is it in a tile that `tiled` skips? Then the tile."""
    options = Options.of((*batch, q_len), k_len, mask=mask, q_offset=q_offset)
    q, k = jnp.zeros((*batch, heads, q_len, 1)), jnp.zeros((*batch, heads, k_len, 1))
    call = options.on_grid(q, Keys(k, k))
    assert call.mask is not None
    rows, columns = (tile or tile_for(call, target().platform))[-2:]
    rows, columns = min(rows, q_len), min(columns, k_len)
    plan = searched_plan(call, (1,) * (len(batch) + 2) + (rows, columns))
    blocks = jnp.arange(-(-k_len // columns), dtype=jnp.int32)[(None,) * (len(batch) + 3)]
    empty = np.asarray(plan.cover_of(blocks) == EMPTY)
    skipped = empty.repeat(rows, -2).repeat(columns, -1)[..., :q_len, :k_len]
    allowed, skipped = (
        np.broadcast_to(x, call.shape)[..., 0, :, :]
        for x in (call.mask.allows(call.positions), skipped)
    )
    return allowed, skipped, (rows, columns)


def _backward(
    name: str, backend: Backend, call: Call, device: Device, reasons: dict[str, str]
) -> dict[str, str]:
    """Where the loops take over from one of our kernels, it adds why to `reasons`."""
    fields = ("q", "k", "v", "bias", "score_mod", "sinks")
    given = [each for each in fields if jax.tree.leaves(getattr(call, each))]
    if isinstance(backend, VendorKernel):
        return backend.backward([each for each in given if each != "score_mod"], call, device)
    found, kernels = (
        dict.fromkeys(given, name),
        backend.kernels if isinstance(backend, Tiled) else (),
    )
    if not kernels or kernels[0].name != name:
        return found
    for part, field in itertools.product(kernel_calls(call), given):
        leaves = enumerate(zip(part.leaf_names(), jax.tree.leaves(part), strict=True))
        floats = [
            i for i, (of, x) in leaves if of == field and jnp.issubdtype(x.dtype, jnp.floating)
        ]
        if reason := kernels[0].backward_refusal(part, floats):
            found[field] = "tiled"
            reasons.setdefault(f"{name} backward", reason)
    return found
