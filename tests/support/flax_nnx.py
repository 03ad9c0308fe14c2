"""`flax.nnx`, or None where a new JAX has broken it. Mark the tests that use it with `nnx`."""

try:
    from flax import nnx
except Exception as error:
    nnx, BROKEN = None, f"flax.nnx does not import: {error}"
else:
    BROKEN = None
