"""The maths that Mosaic lacks, or gets only roughly or slowly, in terms of what it has."""

import collections
import functools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jnorm._rows.elementwise import Formula
from jnorm._rows.formulas.instructions import instruction
from jnorm._rows.graph import Node, formula_of
from jnorm._rows.reductions import Reduction, State
from jnorm._rows.tracing import TracedRow

# tanh(x) / x - 1 as a series in x**2, with the least relative error up to the limit.
_TANH_SERIES, _TANH_SERIES_LIMIT = (-0.33332598, 0.13313116, -0.052211799, 0.015612621), 0.6


def _series(x: Array, coefficients: Sequence[float]) -> Array:
    """`c[0] * x + c[1] * x**2 + ...`"""
    return functools.reduce(
        lambda total, c: (total + c) * x, coefficients[-2::-1], coefficients[-1] * x
    )


def log1p(x: Array) -> Array:
    # The hardware's logarithm has an absolute error near 1, which would swamp a small result.
    z = x / (2 + x)
    # If both sides ended in a product, it could be fused into a later sum and miss its rounding.
    small = 2 * z + z * _series(z * z, [2 / (2 * n + 1) for n in range(1, 7)])
    return jnp.where(abs(x) < 0.5, small, jnp.log(1 + x))


def expm1(x: Array) -> Array:
    small = _series(x, [1 / math.factorial(n) for n in range(1, 9)])
    return jnp.where(abs(x) < 0.5, small, jnp.exp(x) - 1)


def tanh(x: Array) -> Array:
    # The hardware's own has 11 bits, which are too few for logits that are capped at 30.
    square = x * x
    large = 1 - 2 * _reciprocal(1 + lax.exp2(x * (2 / math.log(2))))
    small = x * (1 + _series(square, _TANH_SERIES))
    return jnp.where(square < _TANH_SERIES_LIMIT**2, small, large)


def logistic(x: Array) -> Array:
    return _reciprocal(1 + jnp.exp(-x))


def _reciprocal(x: Array) -> Array:
    """`1 / x`, with subnormal numbers taken for 0 and flushed to it."""
    return instruction("reciprocal", x)


_FUNCTIONS: dict[str, Formula] = {
    "log1p": log1p,
    "expm1": expm1,
    "tanh": tanh,
    "logistic": logistic,
}


def replacement(value: Node) -> Formula | None:
    """The function to compute in place of a node, if it needs one."""
    if value.op == "exp2":  # This is the hardware's own exponential.
        return None
    if formula := _FUNCTIONS.get(value.op) or formula_of(value):
        return formula
    if value.op == "convert" and value.args[0].dtype == np.bool_:
        return _from_bool(value.dtype)
    if value.op == "not":
        return _negate if value.dtype == np.bool_ else _invert
    return None


def rounded_products(nodes: Sequence[Node]) -> frozenset[Node]:
    """The products that must not become part of a multiply-add.

    Those are the pinned ones, and any that would be rounded for some users and not for others.
    """
    users = collections.defaultdict(list)
    for value in nodes:
        for arg in value.args:
            users[arg].append(value.op)
    return frozenset(
        value
        for value, ops in users.items()
        if value.op == "mul"
        and value.dtype == np.float32
        and ("pinned" in ops or (len(ops) > 1 and {"add", "sub", "neg", "reduce"} & {*ops}))
    )


@functools.cache
def combination(reduction: Reduction) -> Callable[..., State]:
    """`combine`, in terms of plain sums, maxima and minima."""
    return lambda *state: reduction.combine(state, TracedRow())


@functools.cache
def _from_bool(dtype: np.dtype) -> Callable[[Array], Array]:
    return lambda flag: jnp.where(flag, dtype.type(1), dtype.type(0))


def _invert(x: Array) -> Array:
    return x ^ ~x.dtype.type(0)


def _negate(flag: Array) -> Array:
    # Mosaic's own `not` converts to an integer and back, which fails on a tile's per-row values.
    return flag != np.True_
