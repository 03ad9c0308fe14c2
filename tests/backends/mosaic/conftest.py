import jax
import pytest

from jattn._backends.mosaic.backend import OLDEST_INTERPRETER


@pytest.fixture(autouse=True)
def _default_precision():
    """The suite asks for the highest, which mosaic refuses."""
    with jax.default_matmul_precision("default"):
        yield


@pytest.fixture
def interpreted(monkeypatch):
    """mosaic runs in Pallas's interpreter, which raises on a race or a read out of bounds."""
    if jax.__version_info__ < OLDEST_INTERPRETER:
        pytest.skip("this JAX's interpreter cannot run the kernels")
    monkeypatch.setenv("JATTN_INTERPRET", "1")
