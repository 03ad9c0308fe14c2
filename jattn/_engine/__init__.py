"""What the backends share: the checked call, the primitive, tiles and sharding."""
