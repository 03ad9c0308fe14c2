"""Writing to a bfloat16 cache, which on older JAX is done in C++."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jattn._backends.native import library
from jattn.cache import _rows
from tests.support.problems import normal

CAPACITY = 7


def write(stored, new, slots):
    return _rows.write(stored, new, [], [slots])


def arrays(batch, heads=3, count=4, width=5):
    stored = jnp.asarray(normal(0, *batch, heads, CAPACITY, width), jnp.bfloat16)
    new = jnp.asarray(normal(1, *batch, heads, count, width), jnp.bfloat16)
    slots = normal(2, *batch, CAPACITY + 1).argsort()[..., :count]  # the last one means "drop"
    return stored, new, jnp.asarray(slots, jnp.int32)


def expected(stored, new, slots):
    stored, new, slots = np.array(stored), np.asarray(new), np.asarray(slots)
    for *example, token in np.ndindex(slots.shape):
        if (slot := slots[*example, token]) < CAPACITY:
            stored[*example, :, slot] = new[*example, :, token]
    return stored


@pytest.mark.parametrize("batch", [(), (1,), (2, 6), (0,)], ids=str)
@pytest.mark.parametrize(
    "sizes", [{}, {"heads": 1, "count": 1}, {"count": 8}, {"count": 0}, {"width": 0}], ids=str
)
def test_rows_reach_their_slots_and_the_old_cache_stays_as_it_was(batch, sizes):
    given = arrays(batch, **sizes)
    np.testing.assert_array_equal(jax.jit(write)(*given), expected(*arrays(batch, **sizes)))
    np.testing.assert_array_equal(given[0], arrays(batch, **sizes)[0])


@pytest.mark.parametrize("axes", [(1, 1, 1), (None, 1, None), (1, None, None), (None, None, 1)])
def test_vmap(axes):
    given = [x if axis else x[:, 0] for x, axis in zip(arrays((2, 6)), axes, strict=True)]
    for i, got in enumerate(jax.vmap(write, axes)(*given)):
        own = (x[:, i] if axis else x for x, axis in zip(given, axes, strict=True))
        np.testing.assert_array_equal(got, expected(*own))


def test_gradients_are_those_in_float32():
    stored, new, slots = arrays((2,))

    def gradients(dtype):
        _, pull_back = jax.vjp(lambda *x: write(*x, slots), stored.astype(dtype), new.astype(dtype))
        return [x.astype("f4") for x in pull_back(stored.astype(dtype))]

    jax.tree.map(np.testing.assert_array_equal, gradients(jnp.bfloat16), gradients(jnp.float32))


def test_an_export_and_an_install_without_the_kernel_use_xla(monkeypatch):
    given = arrays((2,))
    exported = jax.export.export(jax.jit(write))(*given)
    assert "custom_call" not in exported.mlir_module()
    np.testing.assert_array_equal(exported.call(*given), expected(*given))
    monkeypatch.setattr(library, "missing", lambda: "it was not built")
    assert "custom_call" not in jax.jit(lambda *x: write(*x)).lower(*given).as_text()
