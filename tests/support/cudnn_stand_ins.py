"""cuDNN without a GPU. JAX's own checks, derivative rule and partitioner still run.

Only the two innermost calls are replaced, by functions that keep cuDNN's known habits: they take
the batch size from q alone, mask with a finite number, and fail where cuDNN is reported to. JAX
has no public way to do this, so this file alone reaches into it.
"""

import jax
import jax.numpy as jnp
import pytest
from jax._src.cudnn import fused_attention_stablehlo as private
from jax.interpreters import mlir

from jattn._backends.vendor import cudnn
from jattn._engine.device import target


def scores_of(q, k, bias, kv_len, *, scale, mask_type, sliding_window_length, variadic_args, **_):
    examples, q_len, heads, _ = q.shape
    assert examples <= 65_535, "the launch fails"
    assert not (sliding_window_length and variadic_args[0]), "it has no window with a bias"
    k = jnp.repeat(k, heads // k.shape[2], 2)
    scores = scale * jnp.einsum("bqhd,bkhd->bhqk", q, k)
    if variadic_args[0]:
        assert bias.shape[0] in (1, examples) and bias.shape[1] in (1, heads)
        assert bias.dtype == jnp.bfloat16, "a float32 bias has given NaN"
        scores += jnp.where(abs(bias) < 2.0**43, bias, jnp.nan).astype("f4")
    ahead = jnp.arange(k.shape[1]) - jnp.arange(q_len)[:, None]
    allowed = jnp.ones(scores.shape, bool)
    if "CAUSAL" in mask_type.name:
        allowed &= ahead <= 0
    if sliding_window_length:
        allowed &= ahead > -sliding_window_length
    if "PADDING" in mask_type.name:
        allowed &= jnp.arange(k.shape[1]) < kv_len[:examples, None, None, None]
    return jnp.where(allowed, scores, -1e30)


def weigh(weights, v):
    return jnp.einsum("bhqk,bkhd->bqhd", weights, jnp.repeat(v, weights.shape[1] // v.shape[2], 2))


@jax.numpy_rank_promotion("allow")
def forward(q, k, v, bias, q_len, kv_len, *unused, is_training, **options):
    scores = scores_of(q.astype("f4"), k.astype("f4"), bias, kv_len, **options)
    output = weigh(jax.nn.softmax(scores), v.astype("f4")).astype(q.dtype)
    return [output, jax.nn.logsumexp(scores, -1)][: 1 + is_training]


@jax.numpy_rank_promotion("allow")
def backward(q, k, v, bias, q_len, kv_len, *others, **options):
    """From the saved output and log-sum-exp, so that wrong ones show."""
    assert q.shape[1] > 1, "it has given NaN for a single query"
    lse, output, d_output = (x.astype("f4") for x in others[4:7])
    wide = [x.astype("f4") for x in (q, k, v)]
    scores, to_q_and_k = jax.vjp(lambda q, k: scores_of(q, k, bias, kv_len, **options), *wide[:2])
    weights = jnp.exp(scores - lse[..., None])
    d_weights, dv = jax.vjp(weigh, weights, wide[2])[1](d_output)
    shift = jnp.einsum("bqhd,bqhd->bhq", output, d_output)[..., None]
    dq, dk = to_q_and_k(weights * (d_weights - shift))
    if options["mask_type"].name == "NO_MASK" and k.shape[1] % 128 == 64:
        dq += 0 * jnp.exp(-lse).swapaxes(1, 2)[..., None]  # it scores the rest of the tile as 0
    d_bias = [jnp.full_like(bias, jnp.nan)] if options["variadic_args"][1] else []
    return [x.astype(q.dtype) for x in (dq, dk, dv)] + d_bias


mlir.register_lowering(private._dot_product_attention_fwd_p, mlir.lower_fun(forward), "cpu")
mlir.register_lowering(private._dot_product_attention_bwd_p, mlir.lower_fun(backward), "cpu")


def pretend_installed(monkeypatch):
    monkeypatch.setattr(private, "check_cudnn_version", lambda: 91500)
    monkeypatch.setattr(private, "check_compute_capability", lambda capability: True)


@pytest.fixture
def cudnn_values(monkeypatch):
    """The real kernel where there is one, and else the stand-in."""
    if cudnn.device_refusal(target()):
        pretend_installed(monkeypatch)
        monkeypatch.setattr(cudnn, "device_refusal", lambda device: None)
        monkeypatch.setattr(cudnn, "PLATFORM", "cpu")
    with jax.default_matmul_precision("default"):  # also keeps these traces apart in jit's cache
        yield


@pytest.fixture
def cudnn_lowering(monkeypatch):
    """Lets the real call be traced and lowered, though not compiled."""
    pretend_installed(monkeypatch)
    monkeypatch.setattr(cudnn, "device_refusal", lambda device: None)
    with jax.default_matmul_precision(None):
        yield
