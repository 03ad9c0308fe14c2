"""Linear attention: the gated delta rule, its three backends, and the layer with its cache."""
