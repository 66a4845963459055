"""The (peak, rest) form of `sum(exp(x))`, which logsumexp, softmax and the losses all save.

The sum is `exp(peak) * (1 + rest)`. Every formula holds for any peak, so it counts as a constant,
and second derivatives flow through `rest` alone. An op saves `shift_for(peak)`, so that a row with
nothing in it leaves no infinity for `jax_debug_infs` to find.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jnorm._rows.op import Values
from jnorm._rows.reductions import PEAK_AND_REST, shift_for
from jnorm._rows.row import Row


def peak_and_rest(row: Row, x: Array) -> tuple[Array, Array]:
    peak, rest = row.reduce(PEAK_AND_REST, x)
    return peak, jnp.where(is_empty(peak, rest), 0, rest)


def is_empty(peak: Array, rest: Array) -> Array:
    """Whether the row holds nothing but -inf."""
    return (peak == -np.inf) & ~jnp.isnan(rest)


def shifted(row: Row, x: Array, peak: Array) -> Array:
    """`x - peak`: exactly 0 at the peak, even an infinite one, and -inf all along an empty row."""
    return row.gap(x, shift_for(peak))


def with_rest_cotangent(dx: Array, exps: Array, cotangents: Values) -> Array:
    return dx + exps * cotangents["rest"] if "rest" in cotangents else dx


def excess(exps: Array, rest: Array, weight: Array, total: Array) -> Array:
    """`total * softmax - weight`, which stays accurate where the softmax is nearly 1."""
    share = 1 / (1 + rest)
    return (total * exps - weight) * share - weight * (rest * share)


def probabilities(gap: Array, rest: Array) -> Array:
    return jnp.exp(gap) * (1 / (1 + rest))


def through_softmax(row: Row, dy: Array, p: Array) -> Array:
    """`p * (dy - sum(p * dy))`, which cancels where `p` is nearly 1.

    So `dy` is measured from its value there. The formula holds for any such pivot.
    """
    if not row.sums_share_passes:  # A sum that waits for the pivot then costs less than a third.
        centred = dy - row.sum(p * dy)
        return p * (centred - row.sum(p * centred))
    is_most = lax.round(p, lax.RoundingMethod.TO_NEAREST_EVEN)
    pivot, others = row.sum(is_most * dy), p - is_most * p
    return p * ((dy - pivot) - (row.sum(others * dy) - pivot * row.sum(others)))
