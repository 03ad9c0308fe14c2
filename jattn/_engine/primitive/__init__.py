"""The JAX primitive, its derivatives, and the slot that a kernel fills."""
