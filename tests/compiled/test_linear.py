"""Linear attention on an A100, compiled and not run."""

import math
import re

import jax
import pytest
from jax import P

import jattn
from tests.support import gpus


def training_step(shape, dtype, by_feature):
    """The compiled program's text, and the bytes of its temporaries."""
    mesh = gpus.mesh("A100")
    arrays = dict.fromkeys("qkv", jax.ShapeDtypeStruct(shape, dtype))
    arrays["log_decay"] = jax.ShapeDtypeStruct(shape[: 3 + by_feature], "float32")
    arrays["beta"] = jax.ShapeDtypeStruct(shape[:3], "float32")

    def step(arrays, ids):
        mask = jattn.masks.segments(ids)
        output, pull_back = jax.vjp(lambda x: jattn.linear_attention(**x, mask=mask), arrays)
        return output, pull_back(output)

    ids = jax.ShapeDtypeStruct(shape[::2], "int32")
    text, temporaries, *_ = gpus.compile_for(mesh, step, *gpus.placed(mesh, P(), (arrays, ids)))
    return text, temporaries


@pytest.mark.parametrize(
    ("shape", "dtype", "by_feature"),
    [
        ((2, 8, 4096, 128), "bfloat16", False),
        ((1, 7, 3001, 128), "bfloat16", True),
        ((3, 5, 2501, 256), "bfloat16", False),
    ],
    ids=["by head", "by feature", "wide"],
)
def test_training_has_static_loops_and_small_temporaries(apart, shape, dtype, by_feature):
    text, temporaries = apart(training_step, shape, dtype, by_feature)
    loops = re.findall(r" while\(.*", text)
    assert loops and all("known_trip_count" in each for each in loops)
    assert temporaries <= 2 * 3 * jax.numpy.dtype(dtype).itemsize * math.prod(shape)
