"""Living beside Qwix, which quantizes a model by patching JAX's products while the model runs."""

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def without_qwix(fn: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Keep Qwix out of `fn`.

    It would quantize attention's own products, and `jax.jit` would reuse that trace for later calls
    outside Qwix. So this wraps each public function, and whatever JAX calls back later to trace.
    """

    @functools.wraps(fn)
    def call(*args: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        if (interception := sys.modules.get("qwix._src.interception")) is None:
            return fn(*args, **keywords)
        if not hasattr(interception, "disable_interceptions"):
            warnings.warn("This Qwix may quantize jattn's attention products too.", stacklevel=2)
            return fn(*args, **keywords)
        return interception.disable_interceptions(fn)(*args, **keywords)

    return call


def current_rule() -> Any:
    """The rule that Qwix applies to a product in this thread and Flax module, or None."""
    config = sys.modules.get("qwix._src.qconfig")
    return None if config is None else config.get_current_rule("dot_general")
