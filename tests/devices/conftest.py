"""These tests need four CPU devices, so they run in a process of their own."""

import jax

# Raises if JAX has started with another number, as after other tests.
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_platforms", "cpu")
