"""JAX's primitives in terms of simpler ones, for a kernel that lacks them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jattn._backends.splitter.values import Value

_REDUCTIONS = {
    "reduce_sum": lax.add,
    "reduce_prod": lax.mul,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_and": lax.bitwise_and,
    "reduce_or": lax.bitwise_or,
    "reduce_xor": lax.bitwise_xor,
}


def rewrite(value: Value) -> Callable[..., Array] | None:
    """A function of the value's inputs that gives the value, if there is one."""
    name, params, dtypes = value.name, value.params, [x.dtype for x in value.inputs]
    if name in _REDUCTIONS:
        return functools.partial(_reduce, _REDUCTIONS[name], params["axes"])
    if name == "dot_general" and not any(params["dimension_numbers"][1]):
        left, right = params["dimension_numbers"][0]
        return functools.partial(_dot, left, right, value.dtype)
    if name == "select_n" and (dtypes[0] != jnp.bool_ or len(dtypes) == 2):
        return _select_n
    if name == "round" and params["rounding_method"] == lax.RoundingMethod.AWAY_FROM_ZERO:
        return _round_away
    if name == "rem" and jnp.issubdtype(value.dtype, jnp.integer):
        return lambda x, y: x - lax.div(x, y) * y
    if name == "pow" and dtypes[0] != dtypes[1]:
        return lambda x, y: lax.pow(x, y.astype(x.dtype))
    simpler: dict[str, Callable[..., Array]] = {
        "add_any": lax.add,
        "gt": lambda x, y: lax.lt(y, x),
        "ge": lambda x, y: lax.le(y, x),
        "clamp": lambda low, x, high: lax.min(lax.max(low, x), high),
        "square": lambda x: x * x,
        "integer_pow": lambda x: _integer_pow(x, params["y"]),
        "sign": _sign,
        "ceil": lambda x: -lax.floor(-x),
        "is_finite": lambda x: abs(x) < jnp.inf,
        "rsqrt": lambda x: 1 / lax.sqrt(x),
        "exp2": lambda x: lax.exp(x * math.log(2)),
        "expm1": _expm1,
        "log1p": _log1p,
        "log2": lambda x: lax.log(x) / math.log(2),
        "erf": _erf,
        "fmuladd": lambda x, y, z: x * y + z,
        "polynomial": _polynomial,
        "logistic": lambda x: 1 / (1 + lax.exp(-x)),
        "one_minus_square": lambda x: (1 + x) * (1 - x),
        "tan": lambda x: lax.sin(x) / lax.cos(x),
    }
    return simpler.get(name)


def _reduce(join: Callable[[Array, Array], Array], axes: Sequence[int], x: Array) -> Array:
    x = jnp.moveaxis(x, axes, range(len(axes)))
    return functools.reduce(join, x.reshape(-1, *x.shape[len(axes) :]))


def _dot(left: Sequence[int], right: Sequence[int], dtype: Any, x: Array, y: Array) -> Array:
    count = len(left)
    x, y = jnp.moveaxis(x, left, range(-count, 0)), jnp.moveaxis(y, right, range(-count, 0))
    x = lax.expand_dims(x, range(x.ndim - count, x.ndim + y.ndim - 2 * count))
    y = lax.expand_dims(y, range(x.ndim - y.ndim))
    return (x.astype(dtype) * y.astype(dtype)).sum(tuple(range(-count, 0)), dtype)


def _select_n(which: Array, result: Array, *others: Array) -> Array:
    for number, case in enumerate(others):
        result = lax.select(which > number, case, result)
    return result


def _integer_pow(x: Array, y: int) -> Array:
    if y < 0:
        return 1 / _integer_pow(x, -y)
    if y < 2:
        return x if y else lax.full_like(x, 1)
    root = _integer_pow(x * x, y // 2)
    return root * x if y % 2 else root


def _sign(x: Array) -> Array:
    return lax.select(x > 0, lax.full_like(x, 1), lax.select(x < 0, -lax.full_like(x, 1), x))


def _round_away(x: Array) -> Array:
    whole = lax.floor(abs(x))
    return _sign(x) * (whole + (abs(x) - whole >= 0.5).astype(x.dtype))


def _polynomial(x: Array, *coefficients: Any) -> Array:
    return functools.reduce(lambda y, a: y * x + a, coefficients[::-1])


# Near 0 the plain formulas cancel, so a Taylor series takes over there.


def _expm1(x: Array) -> Array:
    series = x * _polynomial(x, *(1 / math.factorial(n) for n in range(1, 7)))
    return lax.select(abs(x) < 0.25, series, lax.exp(x) - 1)


def _log1p(x: Array) -> Array:
    ratio = x / (2 + x)  # log(1 + x) is 2 artanh(ratio)
    series = ratio * _polynomial(ratio * ratio, 2.0, 2 / 3, 2 / 5, 2 / 7)
    return lax.select(abs(x) < 0.25, series, lax.log(1 + x))


def _erf(x: Array) -> Array:
    terms = (2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(6))
    # Formula 7.1.26 of Abramowitz and Stegun's handbook, within 1.5e-7.
    t = 1 / (1 + 0.3275911 * abs(x))
    fit = t * _polynomial(t, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
    size = 1 - fit * lax.exp(-(x * x))
    return lax.select(abs(x) < 0.5, x * _polynomial(x * x, *terms), lax.select(x < 0, -size, size))
