"""Splash attention without a TPU."""

import jax
import pytest

from jattn._engine.device import target


def pretend(kind, platform):
    """Within it, calls are traced for that device."""
    device = jax.sharding.AbstractDevice(kind, 1, platform)
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device))


@pytest.fixture
def splash(monkeypatch):
    """The real kernel on a TPU, and elsewhere the interpreter."""
    if target().platform != "tpu":
        monkeypatch.setenv("JATTN_INTERPRET", "1")
    return "splash"
