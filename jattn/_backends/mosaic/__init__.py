"""Our own kernels for NVIDIA Hopper GPUs, in Pallas Mosaic GPU. docs/mosaic.md has the design."""
