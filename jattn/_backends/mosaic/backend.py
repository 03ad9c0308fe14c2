"""Which calls the Hopper kernels take. Pallas is imported only once one of them is traced."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jattn._backends.mosaic import blocks, plan, ptxas
from jattn._backends.mosaic.formula import Formula
from jattn._backends.splitter.values import Unsupported
from jattn._core.checks import Shape
from jattn._engine.call import Call
from jattn._engine.device import Device
from jattn._engine.primitive.kernel import Kernel, Takes
from jattn._engine.rows import Rows
from jattn._engine.sharding import shards
from jattn._engine.static_values import interprets
from jattn.masks import _kinds as masks
from jattn.scores import _kinds as scores

OLDEST_JAX = (0, 11, 2)
OLDEST_INTERPRETER = (0, 12, 1)
WIDEST = 256

TAKES = Takes(
    dtypes=(jnp.bfloat16, jnp.float16),
    masks=(
        *(masks.Window, masks.TracedWindow, masks.Chunked, masks.Lengths, masks.Segments),
        *(masks.Dense, masks.Padding, masks.FromFn, masks.Not, masks.Or),
    ),
    modifiers=(scores.SoftCap, scores.Alibi, scores.FromFn),
    options=("bias", "dropout"),
)


def make_kernel() -> Kernel:
    interpret = interprets()
    return Kernel(
        "mosaic",
        None if interpret else "cuda",
        TAKES,
        _tile,
        functools.partial(_forward, interpret),
        functools.partial(_backward, interpret),
        limits=lambda call, device: _unavailable(call, device, interpret) or _beyond(call),
        backward_limits=lambda call, wanted: _untranslatable(call, slope=True),
        drawback=lambda call: "auto leaves it alone until it has passed on real hardware",
    )


def _unavailable(call: Call, device: Device, interpret: bool) -> str | None:
    # Compiling for another architecture would abort the process.
    if not interpret and (device.platform, device.capability) != ("cuda", 9.0):
        return f"it needs an NVIDIA Hopper GPU (H100, H200), and the device is {device.kind}"
    oldest = OLDEST_INTERPRETER if interpret else OLDEST_JAX
    if jax.__version_info__ < oldest:
        needs = "with JATTN_INTERPRET=1 it needs" if interpret else "it needs"
        return f"{needs} JAX {'.'.join(map(str, oldest))} or newer, and this is {jax.__version__}"
    # XLA's partitioner would lose the interpreter's callback, and crash on calling it.
    mesh = shards.mesh_of(map(jax.typeof, jax.tree.leaves(call)))
    if interpret and not mesh.empty and shards.may_be_split_by_compiler(mesh):
        return "with JATTN_INTERPRET=1 it takes explicit meshes and shard_map, not automatic meshes"
    return None if interpret else ptxas.refusal()


def _beyond(call: Call) -> str | None:
    if len({x.dtype for x in (call.q, call.k, call.v)}) > 1:
        return "it needs q, k and v in one dtype"
    if call.precision not in (None, lax.Precision.DEFAULT):
        return "it rounds the weights to half precision, and precision asks for more"
    if (width := max(call.k.shape[-1], call.v.shape[-1])) > WIDEST:
        return f"it takes heads up to {WIDEST} wide, not {width}"
    if reason := _untranslatable(call):
        return reason
    formula = Formula(call)
    for name in (plan.forward_name(call), "dq", "dkv"):
        chosen = plan.blocks(name, call, formula)
        if not blocks.fits(name, *plan.widths(call), chosen):
            return (
                f"{name}={chosen} in {blocks.VARIABLE} does not fit in shared memory and registers"
            )
    return None


def _untranslatable(call: Call, slope: bool = False) -> str | None:
    try:
        Formula(call, slope=slope)
    except Unsupported as error:
        return (
            f"it cannot compile {error} where a mask, score_mod or "
            "bias depends on the score, or on both the query and the key"
        )
    return None


def _tile(call: Call) -> Shape:
    name = plan.forward_name(call)
    return plan.tile(name, call, plan.blocks(name, call, Formula(call)))


def _forward(interpret: bool, call: Call) -> Rows:
    from jattn._backends.mosaic.forward import forward

    return forward(interpret, call)


def _backward(interpret: bool, call: Call, wanted: Call, *rows: Array) -> Call:
    from jattn._backends.mosaic.backward import backward

    return backward(interpret, call, wanted, *rows)
