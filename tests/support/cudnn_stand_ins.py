"""Fixtures that let the cuDNN backend be checked on a machine without a GPU."""

import jax
import pytest

from jattn._backends import cudnn
from jattn._engine.device import target


@pytest.fixture
def cudnn_values(monkeypatch):
    """The real kernel where there is one, and else JAX's XLA implementation of the same call."""
    attend = cudnn._attend

    def in_float32(scale, causal, left, q, k, v, *lengths):
        """cuDNN adds in float32, and XLA's would add gradients in half precision."""
        wide = (x.astype("f4") for x in (q, k, v))
        return attend(scale, causal, left, *wide, *lengths).astype(q.dtype)

    if cudnn.device_refusal(target()):
        monkeypatch.setattr(cudnn, "_attend", in_float32)
        monkeypatch.setattr(cudnn, "device_refusal", lambda device: None)
        monkeypatch.setattr(cudnn, "IMPLEMENTATION", "xla")
    with jax.default_matmul_precision("default"):  # also keeps these traces apart in jit's cache
        yield


@pytest.fixture
def cudnn_lowering(monkeypatch):
    """Lets the real call be traced and lowered, though not compiled."""
    # JAX has no public way to do this. Only this fixture reaches into it.
    from jax._src.cudnn import fused_attention_stablehlo as private

    monkeypatch.setattr(private, "check_cudnn_version", lambda: 91500)
    monkeypatch.setattr(private, "check_compute_capability", lambda capability: True)
    monkeypatch.setattr(cudnn, "device_refusal", lambda device: None)
    with jax.default_matmul_precision(None):
        yield
