"""The layer as pure functions of its settings and parameters, for linen and NNX alike."""
