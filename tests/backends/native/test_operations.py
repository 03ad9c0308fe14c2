"""Each operation of the kernel's programs against XLA's, on ordinary and extreme numbers."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jattn
from jattn import masks, scores

FLOATS = np.float32(
    [0, -0.0, 0.5, -1.5, 2.5, 1, -3, 1e-4, 1e-8, 0.24, 0.29, 7.3, -40, 88, 1e5, 3e9, -3e9]
)
FLOATS = np.append(FLOATS, np.float32([np.inf, -np.inf, np.nan]))
INTEGERS = np.int32([0, 1, -1, 2, 3, -7, 31, 32, 33, 64, 100_003, -65_536, 2**31 - 1, -(2**31)])
COMPARISONS = [jnp.equal, jnp.not_equal, jnp.less, jnp.less_equal, jnp.greater, jnp.greater_equal]


def unary(*functions):
    return [lambda x, y, f=f: f(x) for f in functions]


ON_FLOATS = [
    *(jnp.add, jnp.subtract, jnp.multiply, jnp.divide, jnp.maximum, jnp.minimum, *COMPARISONS),
    *(lax.rem, lax.pow, lax.atan2, lambda x, y: lax.clamp(-1.0, x, y)),
    *unary(
        jnp.abs, jnp.negative, jnp.sign, jnp.floor, jnp.ceil, jnp.round, lax.round, jnp.isfinite
    ),
    *unary(jnp.sqrt, lax.rsqrt, jnp.exp, jnp.exp2, jnp.expm1, jnp.log, jnp.log1p, lax.erf),
    *unary(jnp.tanh, jnp.sin, jnp.cos, jnp.tan, jax.nn.sigmoid, jax.nn.softplus, jax.nn.relu),
    *unary(jnp.log2, jnp.square, lambda x: x**3, lambda x: x**-2, jnp.int32, jnp.bool_),
]
ON_INTEGERS = [
    *(jnp.add, jnp.subtract, jnp.multiply, lax.div, lax.rem, jnp.floor_divide, jnp.mod),
    *(jnp.maximum, jnp.minimum, jnp.bitwise_and, jnp.bitwise_or, jnp.bitwise_xor, *COMPARISONS),
    *(lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic),
    *unary(jnp.abs, jnp.negative, jnp.sign, jnp.invert, jnp.square, jnp.float32, jnp.bool_),
    lambda x, y: lax.select_n(jnp.int32(x % 3), x, y, x + y),
    lambda x, y: lax.bitcast_convert_type(x & 0xFFFF | 0x4B000000, jnp.float32),
    lambda x, y: jnp.clip(x, 2, 9) + jnp.clip(y, 0, 5) < 4,
]
ON_FLAGS = [jnp.logical_and, jnp.logical_or, jnp.logical_xor, jnp.maximum, *COMPARISONS]


def as_score(x):
    """Finite, and still different for different integers."""
    if x.dtype == jnp.float32:
        return jnp.nan_to_num(x, nan=-1e37, posinf=3e38, neginf=-3e38)
    x = x.astype(jnp.uint32)
    return ((x >> 16) * 251 + (x & 0xFFFF)).astype(jnp.float32)


@pytest.mark.parametrize(
    ("functions", "numbers"),
    [
        (ON_FLOATS, FLOATS),
        (ON_FLOATS, np.random.default_rng(0).normal(scale=5, size=12).astype("f4")),
        (ON_INTEGERS, INTEGERS),
        (ON_INTEGERS, INTEGERS.view(np.uint32)),
        (ON_FLAGS + unary(jnp.logical_not, jnp.float32, jnp.int32), np.array([False, True])),
    ],
    ids=["extreme floats", "floats", "signed", "unsigned", "flags"],
)
def test_operations_agree_with_xla(isa, functions, numbers):
    """Head h gives function h of the i-th pair as its only score, and so as its log-sum-exp."""
    xs, ys = map(np.array, zip(*itertools.product(numbers, repeat=2), strict=True))

    def modifier(score, head, i, j, xs, ys):
        x, y = jnp.where(i == j, xs[i], ys[j]), jnp.where(i == j, ys[j], xs[i])
        return lax.select_n(head, *(as_score(f(x, y)) for f in functions))

    @jax.jit
    def both(xs, ys):
        q = jnp.zeros((len(functions), len(xs), 1))
        options = {"mask": masks.window(0, 0), "score_mod": scores.from_fn(modifier, xs, ys)}
        _, lse = jattn.attention(q, q, q, **options, return_lse=True, backend="native")
        return lse, [as_score(f(xs, ys)) for f in functions]

    for number, (got, expected) in enumerate(zip(*both(xs, ys), strict=True)):
        # At 88, rounding an exponent to 24 bits alone moves its power by 5e-6.
        rtol = 0 if numbers.dtype != np.float32 else 1e-5 if numbers is FLOATS else 2e-6
        np.testing.assert_allclose(got, expected, rtol, atol=1e-30, err_msg=f"function {number}")
