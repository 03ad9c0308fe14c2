"""mosaic on a Hopper GPU where there is one, and else in Pallas's interpreter."""

import jax
import jax.numpy as jnp
import pytest

from jattn._backends.mosaic.backend import OLDEST_INTERPRETER
from jattn._engine.device import target
from tests.support import oracle


def has_hopper():
    return target().capability == 9


@pytest.fixture
def mosaic(monkeypatch):
    """The interpreter raises on a race or a read out of bounds."""
    if not has_hopper():
        if jax.__version_info__ < OLDEST_INTERPRETER:
            pytest.skip("this JAX's interpreter cannot run the kernels")
        monkeypatch.setenv("JATTN_INTERPRET", "1")
    with jax.default_matmul_precision("default"):  # mosaic refuses the suite's "highest"
        yield


def as_mosaic_takes_it(case):
    """A conformance case in half precision, without T5's bias and tilt's sine, which it refuses."""
    modifiers = tuple(each for each in case.get("modifiers", ()) if each not in ("t5", "tilt"))
    return {"dtype": jnp.bfloat16} | case | {"modifiers": modifiers}


def check(problem, by_kernel="qkv", keep=1.0, **options):
    """The other arrays are held still, or the tiled loops would do the whole backward pass."""
    arrays = problem.poisoned()

    @jax.jit
    def both(moving, still):
        output, pullback = jax.vjp(
            lambda moving: problem.run(moving | still, backend="mosaic", **options), moving
        )
        return output, *pullback(problem.cotangent)

    moving = {name: arrays.pop(name) for name in [*by_kernel, "sinks"] if name in arrays}
    (output, gradients), (expected, wanted) = both(moving, arrays), problem.expected(keep)
    oracle.assert_close(output, expected, problem.dtype, "output")
    for name, gradient in gradients.items():
        oracle.assert_close(gradient, wanted[name], problem.dtype, f"gradient of {name}")
