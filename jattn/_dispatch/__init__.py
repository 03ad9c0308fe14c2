"""`attention` and `explain`: check the arguments, and choose a backend."""
