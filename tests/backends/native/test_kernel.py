"""The C++ kernel, on each instruction set of this machine, against float64 NumPy."""

import os
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jattn._backends.native import backend as native
from jattn._backends.native import kernel, library
from jattn._backends.native.program import translate
from jattn._core.grid import Positions
from jattn._engine.call import Call
from jattn._engine.keys import Keys
from jattn._engine.primitive.kernel import GradientShape
from jattn.masks import _kinds as kinds
from jattn.scores._kinds import SoftCap

PADDING = np.iinfo(np.int32).min
SCALE = 0.3
FEATURES = ("causal", "window", "shuffled", "segments", "allowed", "bias", "cap")


class Inputs(NamedTuple):
    """Every array starts with (*batch, kv_heads, group), any of which may have size 1."""

    q: Any
    k: Any
    v: Any
    first: Any = None  # per query: first <= key_position <= last
    last: Any = None
    key_position: Any = None
    q_segment: Any = None
    k_segment: Any = None
    allowed: Any = None
    bias: Any = None
    cap: Any = None


def as_call(x, scale=SCALE):
    zero = jnp.zeros((1,) * x.q.ndim, jnp.int32)
    positions, terms = Positions(zero, zero, zero), []
    if x.first is not None:
        position = x.key_position[..., None, :]
        positions = Positions(zero, x.last[..., None], jnp.maximum(position, 0))
        window = kinds.TracedWindow((x.last - x.first)[..., :1, None], zero)
        terms += [window, kinds.Padding(position != PADDING)]
    if x.q_segment is not None:
        terms.append(kinds.Segments(x.q_segment[..., None], x.k_segment[..., None, :]))
    if x.allowed is not None:
        terms.append(kinds.Dense(x.allowed))
    cap = None if x.cap is None else SoftCap(x.cap[..., None, None])
    qkv = x.q[..., None, :], Keys(x.k[..., None, :, :], x.v[..., None, :, :])
    return Call(
        *qkv, positions, kinds.intersect(*terms), x.bias, cap, None, None, scale, None, None
    )


def forward(x, scale=SCALE):
    out, peak, total = native.forward(as_call(x, scale))
    return out[..., 0, :], peak[..., 0], total[..., 0]


def backward(x, peak, total, d_out, d_total):
    call = as_call(x)
    keys = (*peak.shape[:-2], *call.k.shape[peak.ndim - 2 :])  # not summed over those who share K
    wanted = jax.tree.map(lambda _: False, call).with_arrays(k=GradientShape(keys))
    rows = peak[..., None], total[..., None], d_out[..., None, :], d_total[..., None]
    found = native.backward(call, wanted, *rows)
    return found.q[..., 0, :], found.k[..., 0, :, :], found.v[..., 0, :, :]


def readable(x):
    may = np.ones((x.q.shape[-2], x.k.shape[-2]), bool)
    if x.first is not None:
        position = x.key_position[..., None, :]
        may = may & (x.first[..., None] <= position) & (position <= x.last[..., None])
    if x.q_segment is not None:
        may = may & (x.q_segment[..., None] == x.k_segment[..., None, :])
    if x.allowed is not None:
        may = may & x.allowed
    return may if x.bias is None else may & (x.bias != -np.inf)


def oracle(x, d_out):
    """Output, peak, total and the three gradients."""
    q, k, v = (np.asarray(a, np.float64) for a in x[:3])
    scores, slope = SCALE * q @ k.mT, 1
    if x.cap is not None:
        squashed = np.tanh(scores / x.cap[..., None, None])
        scores, slope = x.cap[..., None, None] * squashed, 1 - squashed**2
    scores = np.where(readable(x), scores + (0 if x.bias is None else x.bias), -np.inf)
    peak = np.nan_to_num(scores.max(-1, keepdims=True), neginf=0)
    weights = np.exp(scores - peak)
    total = weights.sum(-1, keepdims=True)
    weights /= np.where(total == 0, 1, total)
    out = weights @ v
    d_scores = SCALE * slope * weights * (d_out @ v.mT - (d_out * out).sum(-1, keepdims=True))
    dk, dv = ((a.mT @ b).sum(-3, keepdims=True) for a, b in ((d_scores, q), (weights, d_out)))
    peak, total = (np.broadcast_to(a[..., 0], out.shape[:-1]) for a in (peak, total))
    return out, peak, total, d_scores @ k, dk, dv


def compiled():
    """Both passes, traced anew so that JATTN_ISA is read."""

    def both(x, d_out):
        out, peak, total = forward(x)
        gradients = backward(x, peak, total, d_out, -(d_out * out).sum(-1))
        return out, peak, total, *gradients

    return jax.jit(both)


def assert_matches(got, expected):
    for name, a, b in zip(("out", "peak", "total", "dq", "dk", "dv"), got, expected, strict=True):
        b = np.broadcast_to(b, a.shape)
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-5 * max(1, abs(b).max()), err_msg=name)


def problem(rng, leading, t, s, d, dv, features=(), dtypes=("float32",) * 3, broadcast=0.0):
    def lead():
        return tuple(1 if rng.random() < broadcast else n for n in leading)

    def matrix():
        return (*lead(), *(1 if rng.random() < 0.2 else n for n in (t, s)))

    shapes = (*leading, t, d), (*lead()[:-1], 1, s, d), (*lead()[:-1], 1, s, dv)
    q, k, v = (rng.normal(size=n).astype(jnp.dtype(y)) for n, y in zip(shapes, dtypes, strict=True))
    extra = {}
    if {"causal", "window", "shuffled"} & {*features}:
        last = np.arange(t) + rng.integers(-t // 3, max(s - t, 0) + 1, (*lead(), 1))
        first = last - (rng.integers(0, 100) if "window" in features else 10**6)
        position = np.broadcast_to(np.arange(s), (*lead(), s))
        if "shuffled" in features:
            position = rng.permuted(position, axis=-1)
            position[rng.random(position.shape) < 0.2] = PADDING
        extra |= {"first": first, "last": last, "key_position": position}
    if "segments" in features:
        for name, n in ("q_segment", t), ("k_segment", s):
            extra[name] = np.array([7, -2, 3])[np.sort(rng.integers(0, 3, (*lead(), n)))]
    extra = {name: np.ascontiguousarray(a, np.int32) for name, a in extra.items()}
    if "allowed" in features:
        extra["allowed"] = rng.random(matrix()) < 0.7
        extra["allowed"][..., 64:128], extra["allowed"][..., 128:192] = False, True
    if "bias" in features:
        extra["bias"] = rng.normal(size=matrix()).astype(np.float32)
        extra["bias"][rng.random(extra["bias"].shape) < 0.2] = -np.inf
        extra["bias"][..., 64:, :64] = -np.inf
    if "cap" in features:
        extra["cap"] = rng.choice(np.float32([0.5, 3, 50]), lead())
    return Inputs(q, k, v, **extra), rng.normal(size=(*leading, t, dv)).astype(np.float32)


def poisoned(x):
    """NaN or infinity in every key that is never read, and in every query that reads nothing."""
    shape = np.broadcast_shapes(readable(x).shape, (*x.q.shape[:-1], 1))
    may = np.broadcast_to(readable(x), shape)

    def spoil(a, used, poison):
        shared = tuple(axis for axis, n in enumerate(a.shape[:-2]) if n == 1)
        return np.where(used.any(shared, keepdims=True)[..., None], a, a.dtype.type(poison))

    return x._replace(
        q=spoil(x.q, may.any(-1), np.nan),
        k=spoil(x.k, may.any(-2), np.nan),
        v=spoil(x.v, may.any(-2), np.inf),
    )


def check(x, d_out):
    run = compiled()
    got = run(x, d_out)
    assert_matches(got, oracle(x, d_out))
    assert not np.asarray(got[0])[np.asarray(got[2]) == 0].any()
    for a, b in zip(got, run(poisoned(x), d_out), strict=True):
        np.testing.assert_array_equal(a, b)


@pytest.mark.parametrize("seed", range(int(os.environ.get("JATTN_KERNEL_CASES", "24"))))
def test_odd_shapes_with_any_masks_types_and_broadcasting(isa, seed):
    rng = np.random.default_rng(seed)
    leading = [(1, 1), (2, 3), (3, 1, 2), (2, 1, 3, 1), (1, 5)][seed % 5]
    t = rng.choice([[1, 2], [3, 7, 17], [64, 65, 131]][seed % 3])
    s = rng.choice([1, 5, 63, 64, 150, 257, 530])
    d, dv = rng.choice([1, 3, 8, 16, 23, 64, 81], 2, replace=False)
    features = [name for name in FEATURES if rng.random() < 0.35]
    dtypes = rng.choice(["float32", "float32", "bfloat16", "float16"], 3)
    check(*problem(rng, leading, t, s, d, dv, features, dtypes, broadcast=0.4))


@pytest.mark.parametrize("features", [(), ("causal",), ("window", "segments")])
@pytest.mark.parametrize("t", [1, 600])
def test_one_head_shared_between_threads_repeats_bit_for_bit(isa, t, features):
    x, d_out = problem(
        np.random.default_rng(t), (1, 2), t, 2500 if t == 1 else 700, 48, 32, features
    )
    run = compiled()
    first = run(x, d_out)
    assert_matches(first, oracle(x, d_out))
    for _ in range(4):
        assert [a.tobytes() for a in run(x, d_out)] == [a.tobytes() for a in first]


@pytest.mark.parametrize("whole_vectors", [True, False])
@pytest.mark.parametrize("group", [1, 2, 3, 7, 8])
def test_decoding_reads_each_type_and_width_where_it_lies(isa, group, whole_vectors):
    rng = np.random.default_rng(group)
    dtypes = ("float32", *rng.permutation(["float32", "bfloat16", "float16"])[:2])
    d, dv = 16 * (1 + group % 3), [80, 32, 112, 64][group % 4]
    if not whole_vectors:
        d, dv = d + 2 * group - 1, dv - 2 * group + 1
    check(*problem(rng, (2, group), 1, 203, d, dv, ["shuffled"] * (group % 2), dtypes))


def test_infinities_in_columns_that_decoding_reads_twice(isa):
    """A row's last vector overlaps the one before: at width 17, in column 15 on every machine."""
    x, _ = problem(np.random.default_rng(0), (1, 2), 1, 9, 17, 17)
    x.q[..., 15], x.k[..., 3, 15], x.v[..., 5, 15] = 1, -np.inf, np.inf
    weights = np.exp(SCALE * x.q.astype(np.float64) @ x.k.mT)
    expected = weights / weights.sum(-1, keepdims=True) @ x.v
    np.testing.assert_allclose(jax.jit(lambda x: forward(x))(x)[0], expected, atol=1e-5)


def test_any_operand_broadcasts(isa):
    x, d_out = problem(np.random.default_rng(0), (3, 2, 4), 9, 70, 5, 6, ["bias"])
    check(x._replace(q=x.q[:1, :, :1]), d_out[:, :1])


@pytest.mark.parametrize("t", [1, 20])
def test_smallest_float32_as_bias_is_not_a_mask(isa, t):
    x, d_out = problem(np.random.default_rng(0), (1, 1), t, 70, 5, 6)
    x = x._replace(bias=np.full((1, 1, 1, 70), np.finfo(np.float32).min))
    assert_matches(compiled()(x, d_out), oracle(x, d_out))


@pytest.mark.parametrize("t", [1, 20])
def test_backward_sees_the_same_huge_scores(isa, t):
    x, d_out = problem(np.random.default_rng(0), (1, 1), t, 70, 40, 6)
    *_, dv = compiled()(x._replace(q=x.q * 1e4, k=x.k * 1e4), d_out)
    np.testing.assert_allclose(dv.sum(-2), d_out.sum(-2), atol=1e-5)  # each row's weights sum to 1


@pytest.mark.parametrize("t", [1, 20])
def test_nan_in_a_key_that_is_read_spreads(isa, t):
    x, d_out = problem(np.random.default_rng(0), (2, 1), t, 70, 5, 6)
    x = x._replace(allowed=(np.arange(70) != 3).reshape(1, 1, 1, 70))
    x.k[0, 0, 66, 2] = x.v[1, 0, 4] = np.nan
    out, _, _, dq, dk, dv = compiled()(x, d_out)
    assert np.isnan(out).all() and np.isnan(dq).all()
    assert not dk[:, :, 3].any() and not dv[0, :, 3].any()


def test_backward_over_a_share_of_the_keys(isa):
    x, d_out = problem(np.random.default_rng(0), (2, 3), 30, 100, 5, 6)
    out, peak, total, _, dk, dv = (np.float32(a) for a in oracle(x, d_out))
    share = x._replace(k=x.k[..., 60:, :], v=x.v[..., 60:, :])
    got = jax.jit(lambda: backward(share, peak, total, d_out, -(d_out * out).sum(-1)))
    np.testing.assert_allclose(got()[1], dk[..., 60:, :], atol=1e-5)
    np.testing.assert_allclose(got()[2], dv[..., 60:, :], atol=1e-5)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_values_convert_exactly(isa, dtype):
    v = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(64, 1, 1, 1024)
    one = np.ones((1, 1, 1, 1), np.float32)
    out, _, _ = jax.jit(lambda v: forward(Inputs(one, one, v), 1.0))(v)
    with np.errstate(invalid="ignore"):
        expected = v.astype(np.float32)
        expected[abs(expected) < np.finfo(np.float32).tiny] = 0
    np.testing.assert_array_equal(out, expected)


def test_shapes_and_types_are_checked_before_memory_is_read():
    x, _ = problem(np.random.default_rng(0), (2, 3), 4, 5, 6, 7, ["causal"])
    call = as_call(x)
    program = translate(call)
    with pytest.raises(ValueError, match="expected v"):
        kernel.launch(call, program, {"v": call.v[..., :4, :]}, {})
    with pytest.raises(TypeError, match="int32"):
        kernel.launch(call, program, {0: call.positions.query.astype(np.int16)}, {})
    with pytest.raises(ValueError, match="arrays that the program reads"):
        kernel.launch(call, program, {"q": call.q, "k": call.k, "v": call.v}, {})


def test_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("JATTN_ISA", "mmx")
    with pytest.raises(ValueError, match=library.instruction_sets()[0]):
        forward(problem(np.random.default_rng(0), (1, 1), 1, 2, 3, 4)[0], 1.0)
