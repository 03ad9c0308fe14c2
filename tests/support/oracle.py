"""Attention and its gradients in float64 NumPy. It shares no code with jattn."""

import math

import numpy as np


def attention(q, k, v, *, allowed=True, bias=0.0, modify=None, sinks=None, scale=None, keep=1.0):
    """The output, and a function from its cotangent to a dict of gradients.

    `modify` maps the scaled scores to new ones, and must take complex numbers. `keep` multiplies
    the weights. The gradient "scores" is that of the modified scores, so also of a full bias.
    """
    q, k, v, bias = (np.asarray(x).astype(np.float64) for x in (q, k, v, bias))
    group = q.shape[-3] // k.shape[-3]
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else scale
    modify = modify or (lambda scores: scores)
    wide_k, wide_v = np.repeat(k, group, -3), np.repeat(v, group, -3)

    scaled = scale * q @ wide_k.swapaxes(-1, -2)
    scores = np.where(allowed, modify(scaled) + bias, -np.inf)
    sink = -np.inf if sinks is None else np.asarray(sinks, np.float64)[:, None, None]
    peak = np.maximum(scores.max(-1, keepdims=True, initial=-np.inf), sink)
    peak = np.where(np.isfinite(peak), peak, 0)
    total = np.exp(scores - peak).sum(-1, keepdims=True) + np.exp(sink - peak)
    total = np.where(total > 0, total, 1)
    weights = np.exp(scores - peak) / total

    def gradients(cotangent):
        cotangent = np.asarray(cotangent).astype(np.float64)
        d_weights = cotangent @ wide_v.swapaxes(-1, -2) * keep
        mean = (weights * d_weights).sum(-1, keepdims=True)
        d_scores = weights * (d_weights - mean)
        d_raw = d_scores * modify(scaled + 1e-30j).imag * 1e30 * scale

        def by_kv_head(x):
            return x.reshape(*x.shape[:-3], k.shape[-3], group, *x.shape[-2:]).sum(-3)

        d_sinks = -np.exp(sink - peak) / total * mean
        return {
            "q": d_raw @ wide_k,
            "k": sum_to(by_kv_head(d_raw.swapaxes(-1, -2) @ q), k.shape),
            "v": sum_to(by_kv_head((weights * keep).swapaxes(-1, -2) @ cotangent), v.shape),
            "scores": d_scores,
            "sinks": sum_to(d_sinks, (q.shape[-3], 1, 1))[:, 0, 0],
            "scaled": scaled,
        }

    return (weights * keep) @ wide_v, gradients


def sum_to(x, shape):
    x = x.sum(tuple(range(x.ndim - len(shape))))
    return x.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


def alibi_slopes(heads):
    """As in the paper's recipe: a power of two's series, then every other one of the next."""
    if heads & (heads - 1) == 0:
        return [2 ** (-8 * (i + 1) / heads) for i in range(heads)]
    power = 2 ** math.floor(math.log2(heads))
    return alibi_slopes(power) + alibi_slopes(2 * power)[::2][: heads - power]


def t5_bucket(ahead, buckets, bidirectional, max_distance):
    """By exact integer comparison: the last bucket whose first distance has been reached."""
    count = buckets // 2 if bidirectional else buckets
    first = count if bidirectional and ahead > 0 else 0
    distance = abs(ahead) if bidirectional else max(-ahead, 0)
    exact, far = count // 2, count - count // 2
    if distance < exact:
        return first + distance
    reached = (n for n in range(far) if distance**far * exact**n >= max_distance**n * exact**far)
    return first + exact + max(reached)


def assert_close(actual, expected, dtype=np.float32, name=""):
    """Within a few roundings of `dtype`, measured against the largest expected value."""
    tolerance = {"float64": 1e-13, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}
    actual, expected = np.asarray(actual).astype(np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape, name
    bound = tolerance[np.dtype(dtype).name] * max(abs(expected).max(initial=0), 1)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=bound, equal_nan=False, err_msg=name)
