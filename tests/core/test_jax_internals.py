"""Only one module reaches past JAX's stable API."""

import re
from pathlib import Path

import jattn

UNSTABLE = re.compile(
    r"jax\.(_src|extend|interpreters|custom_derivatives|experimental\.custom_partitioning)"
    r"|jax\.core\.(?!Tracer|max_dim|min_dim)|\.jaxpr\b|\.module_context\b"
)


def test_no_other_module_leans_on_jaxs_insides():
    files = Path(jattn.__file__).parent.rglob("*.py")
    assert [x.name for x in files if UNSTABLE.search(x.read_text())] == ["jax_internals.py"]
