import pytest

from jattn._backends.native import library


@pytest.fixture(autouse=True)
def _needs_kernel(native):
    pass


@pytest.fixture(params=library.instruction_sets() or ["none"])
def isa(request, monkeypatch):
    """JATTN_ISA is read when a call is lowered, so a test must compile anew."""
    monkeypatch.setenv("JATTN_ISA", request.param)
