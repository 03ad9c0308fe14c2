"""`select_keys` as a stable sort of float64 scores. It shares no code with jattn."""

import numpy as np


def whole_numbers(batch, heads, q_len, k_len, d, dtype=np.float32):
    """Their scores are exact, and many are equal. Weights have both signs."""
    rng = np.random.default_rng(0)
    shapes = (*batch, heads, q_len, d), (*batch, 1, k_len, d), (*batch, heads, q_len)
    return [rng.integers(-3, 4, shape).astype(dtype) for shape in shapes]


def scores_of(q, k, weights, scale=1):
    q, k, weights = (np.asarray(x).astype(np.float64) for x in (q, k, weights))
    products = scale * q @ k.swapaxes(-1, -2)
    return (weights[..., None] * np.maximum(products, 0)).sum(-3, keepdims=True)


def expected(q, k, weights, top, allowed=True, scale=1):
    scores = np.where(allowed, scores_of(q, k, weights, scale), -np.inf)
    scores = np.pad(scores, [(0, 0)] * (q.ndim - 1) + [(0, top)], constant_values=-np.inf)
    order = np.argsort(-scores, -1, kind="stable")[..., :top]
    return np.where(np.take_along_axis(scores, order, -1) == -np.inf, -1, order)
