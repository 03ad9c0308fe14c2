"""A kernel is a record: where it runs, what it takes, and its two passes."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jattn._core.checks import Shape
from jattn._engine.call import Call
from jattn._engine.device import Device
from jattn._engine.plan.key_list import lists_in, split
from jattn._engine.rows import Rows
from jattn.masks._kinds import And

# The fields of a call and its keys that are not options. A kernel judges `precision` in its limits.
_ALWAYS = ("q", "keys", "k", "v", "positions", "mask", "score_mod", "scale", "precision")
_HINTS = ("in_order_at", "seq_major", "all_read", "fused_products", "capability", "constants")


@dataclass(frozen=True)
class Takes:
    """What a kernel honours. All else is refused, so a new kind or option is never dropped."""

    dtypes: Collection[Any]  # of q, k and v; int8 keys and values go with the option k_scale
    masks: Collection[type] = ()  # exact kinds; `&` goes without saying
    modifiers: Collection[type] = ()
    options: Collection[str] = ()  # fields of `Call` and of `Keys`

    def refusal(self, call: Call) -> str | None:
        fields = ((x, field) for x in (call.keys, call) for field in dataclasses.fields(x))
        for owner, field in fields:
            value = getattr(owner, field.name)
            given = value is not None and value is not False
            if given and field.name not in (*_ALWAYS, *_HINTS, *self.options):
                return f"it takes no {field.metadata.get('public_name', field.name)}"
        names = sorted(jnp.dtype(each).name for each in self.dtypes)
        if call.keys.is_quantized and not call.k.dtype == call.v.dtype == jnp.int8:
            return f"it takes scaled keys and values in int8, not {call.k.dtype.name}"
        for x in (call.q,) if call.keys.is_quantized else (call.q, call.k, call.v):
            if x.dtype.name not in names:
                return f"it takes q, k and v in {' or '.join(names)}, not {x.dtype.name}"
        masks = () if call.mask is None else (x for x in call.mask.nodes() if type(x) is not And)
        modifiers = () if call.score_mod is None else call.score_mod.parts()
        return _unlisted("mask", masks, self.masks) or _unlisted(
            "score_mod", modifiers, self.modifiers
        )


def _unlisted(what: str, given: Any, kinds: Collection[type]) -> str | None:
    def name(kind: type) -> str:
        return vars(kind).get("public_name") or kind.__name__

    for each in given:
        if not kinds:
            return f"it takes no {what}"
        if type(each) not in kinds:
            listed = ", ".join(sorted(map(name, kinds), key=lambda x: (not x[0].isalpha(), x)))
            return f"it takes only {listed} as {what}, not {name(type(each))}"
    return None


@dataclass(frozen=True)
class GradientShape:
    """A gradient may be summed only to this shape. Under `vmap`, that is more than its array's."""

    shape: Shape


@dataclass(frozen=True)
class Kernel:
    """Stands in for the loops over tiles, and inherits all their derivatives, vmap and sharding.

    Both passes are traced when the primitive is lowered, on one device's share of the call. Any
    array may have size 1 along any of the grid's leading axes. The call has no sinks.

    Attributes:
        platform: "cpu", "cuda" or "tpu"; None for an interpreter, which runs anywhere.
        tile: the block of the grid that it skips as one.
        forward: the output in any floating type, with each row's peak and total.
        backward: takes the call, the same tree with `GradientShape` or False at each leaf,
            and `peak, total, d_output, d_total`. A score's gradient is
            `weight * (dropout(d_output . v) + d_total)`. Returns the call with gradients at the
            wanted leaves. They may still vary along axes on which their arrays are shared.
        gradients: the fields of the call that `backward` can differentiate.
        limits: why it refuses a call that `takes` lets through, from static facts alone.
        backward_limits: why `backward` cannot take its first two arguments, or would be slow.
        drawback: why `auto` does without it on a call that it takes.
        statistics: its pass for `loops/statistics.py`, if it has one. It takes the call, `peak`,
            `total`, the `Request` and the wanted results' shapes and types by name.
    """

    name: str
    platform: str | None
    takes: Takes
    tile: Callable[[Call], Shape]
    forward: Callable[[Call], Rows]
    backward: Callable[[Call, Call, Array, Array, Array, Array], Call]
    gradients: Collection[str] = ("q", "k", "v")
    limits: Callable[[Call, Device], str | None] = lambda call, device: None
    backward_limits: Callable[[Call, Call], str | None] = lambda call, wanted: None
    drawback: Callable[[Call], str | None] = lambda call: None
    statistics: Callable[..., Mapping[Any, Array]] | None = None

    def refusal(self, call: Call, device: Device) -> str | None:
        reasons = (self.limits(each, device) for each in kernel_calls(call))
        taken = self.takes.refusal(call.replace(sinks=None, with_lse=False))
        return taken or next(filter(None, reasons), None)

    def backward_refusal(self, call: Call, differentiated: Collection[int]) -> str | None:
        """Why the loops must compute the gradients of the call's leaves at these positions."""
        (leaves, tree), names = jax.tree.flatten(call), call.leaf_names()
        if others := {names[i] for i in differentiated} - {*self.gradients}:
            return f"it has no gradient for {min(others)}"
        shapes = [i in differentiated and GradientShape(x.shape) for i, x in enumerate(leaves)]
        return self.backward_limits(call, jax.tree.unflatten(tree, shapes))

    def runs_on(self, platform: str) -> bool:
        return self.platform in (None, platform)


def kernel_calls(call: Call) -> Iterator[Call]:
    """The calls that the engine makes of this one for a kernel, for their shapes and types."""
    # The engine applies these two to the rows that the kernel returns.
    call = call.replace(sinks=None, with_lse=False)
    if lists_in(call):
        yield from jax.eval_shape(lambda call: [each.call for each in split(call)], call)
    else:
        yield call
