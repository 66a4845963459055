"""A row's mean and variance, accurate at any offset and magnitude."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jnorm._kernels.row import Row
from jnorm._ops.masks import keep

# mean(x**2) - mean(x)**2 is taken only where the subtraction loses at most four bits.
_MOST_CANCELLED = 15 / 16


class Moments(NamedTuple):
    """The normalised row is `(x - centre) * rstd - drift`. `mean` is too coarse for that."""

    centre: Array
    drift: Array
    rstd: Array
    mean: Array
    variance: Array


def find_moments(
    row: Row,
    x: Array,
    mask: Array | None,
    share: Array,
    floor: Array,
    combine: Callable[[Array, Array], Array],
    centred: bool,
) -> Moments:
    """`share` is one over the count, and `rstd` is `1 / sqrt(combine(variance, floor**2))`.

    Without `centred`, the mean counts as 0.
    """
    square = row.sum(jnp.square(keep(mask, x))) * share
    mean = row.sum(keep(mask, x)) * share if centred else jnp.zeros_like(square)
    variance = square - mean * mean
    padded = combine(variance, floor * floor)
    small = (
        float(jnp.finfo(x.dtype).tiny) * 2.0**30
    )  # Above it, squares that underflow are nothing.
    is_safe = (
        (mean * mean <= _MOST_CANCELLED * square)
        & (padded < np.inf)
        & (jnp.where(mean == 0, padded, square) > small)
    )
    quick = Moments(mean, jnp.zeros_like(mean), lax.rsqrt(padded), mean, variance)
    return Moments(
        *row.shortcut(
            is_safe, quick, lambda: _careful_moments(row, x, mask, share, floor, combine, centred)
        )
    )


def _careful_moments(
    row: Row,
    x: Array,
    mask: Array | None,
    share: Array,
    floor: Array,
    combine: Callable[[Array, Array], Array],
    centred: bool,
) -> Moments:
    """One pass for a rough centre and the range, and one for the rescaled sums around it."""
    if centred:
        low, high = row.min(keep(mask, x, np.inf)), row.max(keep(mask, x, -np.inf))
        width = jnp.maximum(row.width(x.dtype), 1)  # Unlike a mask's count, it takes no pass.
        centre = row.sum(keep(mask, x) * (1 / width)) * (width * share)
        # The clamp makes the centre of a constant row exact.
        centre = jnp.where(low <= high, jnp.clip(centre, low, high), centre)
        x, magnitude = x - centre, high - low
    else:
        magnitude = row.max(abs(keep(mask, x)))
        centre = jnp.zeros_like(magnitude)
    factor, info = _rescaling(jnp.maximum(magnitude, floor)), jnp.finfo(x.dtype)
    x = keep(mask, x * factor)
    drift = row.sum(x) * share if centred else centre  # What rounding the centre lost.
    variance = jnp.maximum(row.sum(jnp.square(x)) * share - drift * drift, 0)
    # The minimum does not bind. It stops XLA from squaring `factor` first, which overflows.
    padded = combine(variance, jnp.square(jnp.minimum(floor * factor, float(info.max))))
    inverse = jnp.where(padded == 0, 0, lax.rsqrt(padded))
    rstd = inverse * factor
    # Past 8e37 this underflows, and nobody must take the row for a constant one.
    rstd = jnp.where((inverse > 0) & (rstd < float(info.tiny)), np.nan, rstd)
    undo = 1 / factor
    return Moments(centre, drift * inverse, rstd, centre + drift * undo, variance * undo * undo)


def _rescaling(magnitude: Array) -> Array:
    """A power of two that keeps the squares of this magnitude, and their sum, in range."""
    limit, factor = (2.0**40, 2.0**80) if magnitude.dtype == np.float32 else (2.0**400, 2.0**700)
    small = jnp.where(magnitude < 1 / limit, factor, jnp.ones_like(magnitude))
    return jnp.where(magnitude > limit, 1 / factor, small)
