"""The passes over the tiles, in plain JAX."""
