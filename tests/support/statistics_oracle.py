"""The statistics of a `Problem`, from its whole matrix of weights in float64 NumPy."""

import math

import jax
import numpy as np

import jattn
from tests.support import oracle


def scores_and_weights(problem):
    arrays = {name: x.astype(np.float64) for name, x in problem.arrays.items()}
    q, k, bias = arrays["q"], arrays["k"], arrays.get("bias", 0.0)
    one_hot = np.broadcast_to(np.eye(problem.k_len), (*k.shape[:-1], problem.k_len))
    options = {"allowed": problem.allowed, "sinks": arrays.get("sinks"), "scale": problem.scale}
    weights, _ = oracle.attention(
        q, k, one_hot, bias=bias, modify=lambda score: problem.modify(score, arrays), **options
    )
    products = q @ np.repeat(k, problem.heads // problem.kv_heads, -3).swapaxes(-1, -2)
    scores = problem.modify((problem.scale or problem.d_k**-0.5) * products, arrays) + bias
    return np.where(problem.allowed, scores, -np.inf), weights


def weight_map(weights, map_size):
    *leading, q_len, k_len = weights.shape
    height, width = (max(math.ceil(length / map_size), 1) for length in (q_len, k_len))
    tops, lefts = range(0, q_len, height), range(0, k_len, width)
    cells = np.zeros((*leading, len(tops), len(lefts)))
    for i, j in np.ndindex(cells.shape[-2:]):
        block = weights[..., tops[i] : tops[i] + height, lefts[j] : lefts[j] + width]
        cells[..., i, j] = block.sum(-1).mean(-1)
    return cells


def assert_matches(found, problem, top, map_size):
    """Half precision is computed in float32, so it gets float32's tolerance."""
    scores, weights = scores_and_weights(problem)
    dtype = np.float64 if problem.dtype == np.float64 else np.float32

    def close(name, actual, expected):
        actual, infinite = np.asarray(actual), expected == -np.inf
        np.testing.assert_array_equal(actual == -np.inf, infinite, name)
        oracle.assert_close(*(np.where(infinite, 0, x) for x in (actual, expected)), dtype, name)

    def padded(x, value):
        return np.pad(x, [(0, 0)] * 3 + [(0, top)], constant_values=value)

    def best(x, value):
        return -np.sort(-padded(x, value))[..., :top]

    expected = {
        "entropy": -(weights * np.log(np.where(weights > 0, weights, 1))).sum(-1),
        "max_score": scores.max(-1, initial=-np.inf),
        "key_mass": weights.sum(-2),
        "top_weights": best(weights, 0),
        "weight_map": weight_map(weights, map_size),
    }
    for name, value in expected.items():
        assert getattr(found, name).dtype == dtype
        close(name, getattr(found, name), value)

    # Rounding may swap two keys that score almost alike, so the keys are judged by their scores.
    keys, highest = np.asarray(found.top_keys), best(scores, -np.inf)
    assert keys.dtype == np.int32
    np.testing.assert_array_equal(keys == -1, highest == -np.inf)
    close("top_keys", np.take_along_axis(padded(scores, -np.inf), keys, -1), highest)
    in_order = np.sort(keys)
    assert not ((np.diff(in_order) == 0) & (in_order[..., 1:] >= 0)).any(), "a key is listed twice"


def run(problem, arrays, **options):
    return jattn.statistics(arrays["q"], arrays["k"], **problem.options(arrays), **options)


def check(problem, top=3, map_size=5, **options):
    """With NaN wherever it must not matter."""
    summarize = jax.jit(lambda x: run(problem, x, top=top, map_size=map_size, **options))
    assert_matches(summarize(problem.poisoned()), problem, top, map_size)
