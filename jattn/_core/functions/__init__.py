"""Users' own functions: traced, compared and checked."""
