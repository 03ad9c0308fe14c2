"""The ways to compute one checked call. Nothing here is public."""
