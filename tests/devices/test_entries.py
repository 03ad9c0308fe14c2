"""Keys with several entries, split by batch and heads, are still read where they lie."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

from jattn import masks
from jattn._dispatch.attention import attend
from jattn._dispatch.options import Options
from jattn._engine.keys import Keys
from tests.support import oracle
from tests.support.problems import normal


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(("backend", "kv_heads"), [("auto", 2), ("tiled", 6)])
def test_a_layer_of_a_stack(kind, backend, kv_heads):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind))
    q, k = normal(0, 4, 2 * kv_heads, 1, 8), normal(1, 5, 4, kv_heads, 3000, 8)
    specs = jax.P("data", "model"), jax.P(None, "data", "model")
    placed = jax.device_put((q, k), tuple(jax.NamedSharding(mesh, x) for x in specs))
    options = Options.of((4, 1), mask=masks.lengths(700), backend=backend)
    arguments = placed[0], Keys(placed[1], placed[1], entry=np.int32(3)), options
    compiled = attend.lower(*arguments).compile()
    assert "all-gather" not in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < k.nbytes / 4 / 5
    oracle.assert_close(compiled(*arguments), oracle.attention(q, *[k[3, ..., :700, :]] * 2)[0])
