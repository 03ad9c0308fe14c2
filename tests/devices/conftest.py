"""These tests need four CPU devices, so they run in a process of their own: see the Makefile."""

import jax
import pytest


@pytest.fixture(autouse=True)
def four_devices():
    if jax.device_count() != 4:
        pytest.skip("set JAX_PLATFORMS=cpu and JAX_NUM_CPU_DEVICES=4")
