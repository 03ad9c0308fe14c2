"""Linear attention in NumPy's float64, one head and token at a time, with its own derivatives."""

import jax
import numpy as np

from jattn import linear_attention, masks


def recurrence(q, k, v, log_decay=None, beta=None, state=None, *, valid=None, ids=None, scale=None):
    """The output and last state, for arrays with one batch axis. Complex numbers work too."""
    dtype = complex if any(map(np.iscomplexobj, (q, k, v, log_decay, beta, state))) else float
    (batch, heads, seq, d_v), d_k = v.shape, k.shape[-1]
    scale = d_k**-0.5 if scale is None else scale
    group, output_heads = heads // k.shape[1], max(heads, q.shape[1])
    q, k, v = (np.asarray(x).astype(dtype) for x in (q, k, v))
    output = np.zeros((batch, output_heads, seq, d_v), dtype)
    last = np.zeros((batch, heads, d_k, d_v), dtype) + (0 if state is None else np.asarray(state))
    if log_decay is not None:
        log_decay = np.asarray(log_decay).astype(dtype)
        log_decay = log_decay if log_decay.ndim == 4 else log_decay[..., None]
        decay = np.broadcast_to(np.exp(log_decay), (batch, heads, seq, d_k))
    if beta is not None:
        beta = np.broadcast_to(np.asarray(beta).astype(dtype), (batch, heads, seq))
    for b, h in np.ndindex(batch, heads):
        s, segment = last[b, h], None
        for t in range(seq):
            if valid is not None and not valid[b, t]:
                continue
            if ids is not None:
                s, segment = s if segment in (None, ids[b, t]) else np.zeros_like(s), ids[b, t]
            key, u = k[b, h // group, t], v[b, h, t]
            if log_decay is not None:
                s = decay[b, h, t, :, None] * s
            if beta is not None:
                u = beta[b, h, t] * (u - key @ s)
            s = s + np.outer(key, u)
            for o in range(h * output_heads // heads, (h + 1) * output_heads // heads):
                output[b, o, t] = scale * q[b, o // group, t] @ s
        last[b, h] = s
    return output, last


def derivative(arrays, directions, **options):
    """That of `recurrence` along some directions. A complex step makes it exact."""
    moved = {name: np.asarray(arrays[name], float) + 1e-30j * x for name, x in directions.items()}
    return [x.imag / 1e-30 for x in recurrence(**arrays | moved, **options)]


def problem(
    rng, *, heads=(2, 2, 2), batch=3, seq=11, d_k=5, d_v=7, decay="head", beta=True, state=True
):
    """Keywords of `linear_attention`, in float32. `heads` are those of q, k and v."""
    q, k, v = (
        rng.normal(size=(batch, n, seq, d)) for n, d in zip(heads, (d_k, d_k, d_v), strict=True)
    )
    arrays = {"q": q, "k": k / np.linalg.norm(k, axis=-1, keepdims=True), "v": v}
    if decay:
        shape = v.shape[:-1] if decay == "head" else (*v.shape[:-1], d_k)
        arrays["log_decay"] = -rng.exponential(size=shape) * rng.choice([0.01, 0.01, 1], shape)
    if beta:
        arrays["beta"] = rng.uniform(0, 2, v.shape[:-1])
    if state:
        arrays["state"] = rng.normal(size=(*v.shape[:2], d_k, d_v))
    return {name: x.astype(np.float32) for name, x in arrays.items()}


def mask_of(valid=None, ids=None):
    mask = masks.causal() if valid is None else masks.padding(valid)
    return mask if ids is None else mask & masks.segments(ids)


def assert_close(got, want, tolerance=2e-5):
    scale = max(1.0, np.abs(want).max(initial=0))
    assert np.shape(got) == np.shape(want)
    np.testing.assert_allclose(np.asarray(got, float), want, 0, tolerance * scale, equal_nan=False)


def check_with_gradients(arrays, backend, rng, **masking):
    """The results, and each gradient along a random direction. Padding holds NaN."""
    want = recurrence(**arrays, **masking)
    cotangents = tuple(rng.normal(size=x.shape).astype(np.float32) for x in want)
    valid, given = masking.get("valid"), dict(arrays)
    for name in given.keys() - {"state"} if valid is not None else ():
        real = valid[:, None, :, None] if given[name].ndim == 4 else valid[:, None]
        given[name] = np.where(real, given[name], np.nan)

    @jax.jit
    def run(given, mask, cotangents):
        options = {"mask": mask, "backend": backend, "return_state": True}
        results, pull_back = jax.vjp(lambda x: linear_attention(**x, **options), given)
        return results, pull_back(cotangents)[0]

    results, gradients = run(given, mask_of(**masking), cotangents)
    for got, each in zip(results, want, strict=True):
        assert_close(got, each)
    for name, gradient in gradients.items():
        gradient, direction = np.asarray(gradient, float), rng.normal(size=gradient.shape)
        moves = derivative(arrays, {name: direction}, **masking)
        slope = sum(np.vdot(x, y) for x, y in zip(moves, cotangents, strict=True))
        error = abs(np.vdot(gradient, direction) - slope)
        assert error <= 2e-5 * max(1, np.linalg.norm(gradient)), name
        assert not gradient[np.isnan(given[name])].any(), name


def layer_output(params, x, *, max_beta=1.0, gate_activation="silu"):
    """`LinearAttention` on one text, [seq, features]."""
    x = np.asarray(x, float)

    def leaf(*path):
        return np.asarray(params[path[0]][path[1]] if path[1:] else params[path[0]], float)

    def sigmoid(x):
        return 1 / (1 + np.exp(-x))

    def project(name):
        source = x @ leaf(f"{name}_down", "kernel")[:, 0] if f"{name}_down" in params else x
        return np.einsum("te,ehd->htd", source, leaf(name, "kernel"))

    def convolved(name):
        raw, taps = project(name), leaf(f"{name}_conv")
        y = np.zeros_like(raw)
        for h, d in np.ndindex(raw.shape[::2]):
            y[h, :, d] = np.convolve(raw[h, :, d], taps[::-1, h, d])[: len(x)]
        return y * sigmoid(y)

    q, k, v = map(convolved, ("query", "key", "value"))
    q, k = (y / np.sqrt((y * y).sum(-1, keepdims=True) + 1e-6) for y in (q, k))
    steps = np.logaddexp(0, project("decay") + leaf("dt_bias")[:, None])
    log_decay, beta = -np.exp(leaf("A_log"))[:, None, None] * steps, sigmoid(project("beta"))
    y = recurrence(q[None], k[None], v[None], log_decay[None], max_beta * beta[None, ..., 0])[0][0]
    y *= leaf("out_norm", "scale") / np.sqrt((y * y).mean(-1, keepdims=True) + 1e-6)
    y *= sigmoid(project("gate")) * (project("gate") if gate_activation == "silu" else 1)
    return np.einsum("htd,hde->te", y, leaf("out", "kernel"))
