"""Fails unless the installed jattn gives the right values on the backend that is named."""

import sys

import numpy as np

import jattn

q, k, v = np.random.default_rng(0).normal(size=(3, 2, 1024, 8)).astype("float32")
plan = jattn.explain(q, k, v)
print(plan)
assert plan.backend == sys.argv[1]
weights = np.exp(q.astype("float64") @ k.mT / 8**0.5)
expected = weights / weights.sum(-1, keepdims=True) @ v
np.testing.assert_allclose(jattn.attention(q, k, v), expected, atol=1e-5)
