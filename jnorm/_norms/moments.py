"""A row's mean and variance, accurate at any offset and magnitude."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jnorm._rows.masks import keep
from jnorm._rows.row import Row, at_least, scaled

# mean(d**2) - mean(d)**2 is trusted only where the subtraction loses at most two bits.
_MOST_CANCELLED = 3 / 4
# Magnitudes beyond the first number, or under its inverse, are rescaled by the second.
_RESCALING = {"float32": (2.0**40, 2.0**80), "float64": (2.0**400, 2.0**700)}


class Moments(NamedTuple):
    """The normalized row is `(x - mean) * rstd - drift`. The true mean needs both floats."""

    mean: Array
    drift: Array
    rstd: Array
    variance: Array


@dataclasses.dataclass(frozen=True)
class Sample:
    """The entries of a row that count.

    Attributes:
        weight: One over their number.
        floor: With `pad`, gives `rstd = 1 / sqrt(pad(variance, floor**2))`.
        has_mean: Without it, the mean counts as 0.
    """

    row: Row
    x: Array
    mask: Array | None
    weight: Array
    floor: Array
    pad: Callable[[Array, Array], Array]
    has_mean: bool

    def moments(self) -> Moments:
        if self.row.passes_are_costly:
            return self._at_every_scale()

        # One pass serves most rows, and a second serves those far from zero.
        def around_the_mean(first: Moments) -> Moments:
            return self._attempt(first.mean, lambda _: self._careful())

        return self._attempt(None, around_the_mean if self.has_mean else lambda _: self._careful())

    def _averages(self, deviation: Array) -> tuple[Array, Array]:
        """The mean, and the mean square."""
        deviation = keep(self.mask, deviation)
        return self._from_sums(self.row.sum(deviation), self.row.sum(jnp.square(deviation)))

    def _from_sums(self, total: Array, square: Array) -> tuple[Array, Array]:
        mean = total * self.weight if self.has_mean else jnp.zeros_like(square)
        return mean, square * self.weight

    def _attempt(self, centre: Array | None, otherwise: Callable[[Moments], Moments]) -> Moments:
        """Sums around `centre` (or 0), for rows where nothing cancels, overflows or underflows."""
        deviation = self.x if centre is None else self.row.deviation(self.x, centre)
        offset, square = self._averages(deviation)
        variance = square - offset * offset
        padded = self.pad(variance, self.floor * self.floor)
        # Beside a sum this large, squares that were flushed to zero do not matter.
        small = float(jnp.finfo(square.dtype).tiny) * 2.0**30
        is_safe = (
            (offset * offset <= _MOST_CANCELLED * square)
            & (padded < np.inf)
            & (jnp.where(offset == 0, padded, square) > small)
        )
        rstd = lax.rsqrt(padded)
        if centre is None:
            quick = Moments(offset, jnp.zeros_like(offset), rstd, variance)
        else:
            quick = _moments(centre, offset, rstd, variance)
        return Moments(*self.row.shortcut(is_safe, quick, lambda: otherwise(quick)))

    def _careful(self) -> Moments:
        """One pass for a rough centre and the range, and one for the rescaled sums around it."""
        row, x = self.row, self.x
        if self.has_mean:
            centre, magnitude = _centre_and_range(row, x, self.mask, self.weight)
            x = row.deviation(x, centre)
        else:
            magnitude = row.max(abs(keep(self.mask, x)))
            centre = jnp.zeros_like(magnitude)
        factor = _rescaling(jnp.maximum(magnitude, self.floor))
        return self._unscaled(centre, factor, *self._averages(x * factor))

    def _at_every_scale(self) -> Moments:
        """Makes the sums for each factor that `_rescaling` may pick, so that none has to wait."""
        row, (limit, up) = self.row, _RESCALING[self.x.dtype.name]
        x, centre = self.x, jnp.zeros((), self.x.dtype)
        if self.has_mean:
            centre = pivot(row, x, self.mask, self.weight)
            x = row.deviation(x, centre)
        usual, shrunk = row.sums_at_two_scales(keep(self.mask, x), 1 / up)
        offset, square = self._from_sums(*usual)
        shrunk_offset, shrunk_square = self._from_sums(*shrunk)
        _, grown_square = self._averages(scaled(x, up))

        is_huge = (square > limit**2) | (self.floor > limit)
        # With a constant epsilon of ordinary size, XLA sees that this is false and drops a sum.
        is_tiny = (square < limit**-2) & (self.floor < 1 / limit)
        factor = jnp.where(is_huge, 1 / up, jnp.where(is_tiny, up, jnp.ones_like(square)))
        square = jnp.where(is_huge, shrunk_square, jnp.where(is_tiny, grown_square, square))
        offset = jnp.where(is_huge, shrunk_offset, offset * factor)
        return self._unscaled(centre, factor, offset, square)

    def _unscaled(self, centre: Array, factor: Array, offset: Array, square: Array) -> Moments:
        """From the mean and the mean square of `(x - centre) * factor`."""
        info = jnp.finfo(self.x.dtype)
        variance = at_least(square - offset * offset, 0)
        # The minimum does not bind. It stops XLA from squaring `factor` first, which overflows.
        padded = self.pad(variance, jnp.square(jnp.minimum(self.floor * factor, float(info.max))))
        inverse = jnp.where(padded == 0, 0, lax.rsqrt(padded))
        rstd = inverse * factor
        # Past 8e37 this underflows, and nobody must take the row for a constant one.
        rstd = jnp.where((inverse > 0) & (rstd < float(info.tiny)), np.nan, rstd)
        undo = 1 / factor
        return _moments(centre, offset * undo, rstd, variance * undo * undo)


def pivot(row: Row, x: Array, mask: Array | None, weight: Array) -> Array:
    """A centre around which sums cancel three bits at most.

    The mean of any eighth of a row is one, since it lies within sqrt(7) deviations of the row's
    own. A mask could leave too little of that eighth, and then the centre takes a whole pass.
    """
    centre = row.rough_mean(x) if mask is None else None
    return _centre_and_range(row, x, mask, weight)[0] if centre is None else centre


def normalized_sum(
    row: Row, deviation: Array, weights: Array, rstd: Array, epsilon: Array
) -> Array:
    """`sum(weights * deviation * rstd)`, from sums that do not wait for `rstd`."""
    limit, up = _RESCALING[deviation.dtype.name]
    usual = row.sum(weights * deviation) * rstd
    shrunk = row.sum(weights * scaled(deviation, 1 / up)) * (rstd * up)
    grown = row.sum(weights * scaled(deviation, up)) * (rstd * (1 / up))
    is_tiny = (rstd > limit) & (epsilon < 1 / limit)
    return jnp.where(rstd < 1 / limit, shrunk, jnp.where(is_tiny, grown, usual))


def _centre_and_range(row: Row, x: Array, mask: Array | None, weight: Array) -> tuple[Array, Array]:
    """The centre is a rough mean that cannot overflow."""
    low, high = row.min(keep(mask, x, np.inf)), row.max(keep(mask, x, -np.inf))
    width = jnp.maximum(row.width(x.dtype), 1)  # Unlike a mask's count, it takes no pass.
    centre = row.sum(keep(mask, x) * (1 / width)) * (width * weight)
    # The clamp makes the centre of a constant row exact.
    return jnp.where(low <= high, jnp.clip(centre, low, high), centre), high - low


def _moments(centre: Array, offset: Array, rstd: Array, variance: Array) -> Moments:
    """For a row whose true mean is `centre + offset`."""
    mean = centre + offset
    return Moments(mean, ((centre - mean) + offset) * rstd, rstd, variance)


def _rescaling(magnitude: Array) -> Array:
    """A power of two that keeps the squares of this magnitude, and their sum, in range."""
    limit, factor = _RESCALING[magnitude.dtype.name]
    small = jnp.where(magnitude < 1 / limit, factor, jnp.ones_like(magnitude))
    return jnp.where(magnitude > limit, 1 / factor, small)
