"""Splits what happens to one score between XLA and a kernel. docs/functions.md has the design."""
