import pytest

from jattn._backends.native import kernel


@pytest.fixture(autouse=True)
def _needs_kernel(native):
    pass


@pytest.fixture(params=kernel.instruction_sets() or ["none"])
def isa(request, monkeypatch):
    """JATTN_ISA is read when a call is lowered, so a test must compile anew."""
    monkeypatch.setenv("JATTN_ISA", request.param)
