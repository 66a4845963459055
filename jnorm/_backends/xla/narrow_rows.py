"""Rows of a few neighbouring elements on a CPU, where a reduction costs far more than its terms.

Joining the columns one by one leaves only loops over the rows, which the compiler can vectorise.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jnorm._backends.xla.rows import CpuRow
from jnorm._rows.reductions import Reduction, State
from jnorm._rows.row import ArrayRow

_WIDEST = 7  # The compiler vectorises a loop over wider rows badly, or not at all.


def fits(row: ArrayRow, devices: int) -> bool:
    """With several devices, XLA may have split the row, and each column would have to move."""
    if devices > 1 or row.named.names or row.axes != (len(row.shape) - 1,):
        return False
    return isinstance(row.shape[-1], int) and 0 < row.shape[-1] <= _WIDEST


@dataclasses.dataclass(frozen=True)
class NarrowRow(CpuRow):
    sums_share_passes = True
    # With no reduction to store it for, a `where` is cheap again.
    gap, pick = ArrayRow.gap, ArrayRow.pick

    def reduce(self, reduction: Reduction, *values: Array) -> State:
        spread = (jnp.broadcast_to(value, self.shape) for value in values)
        return reduction.in_passes(_ColumnFolds(), *spread)


class _ColumnFolds:
    """The extremes are spelled out, because those of older XLA may drop a NaN."""

    def sum(self, value: Array) -> Array:
        return _joined(value, jnp.add)

    def max(self, value: Array) -> Array:
        return _joined(value, lambda a, b: jnp.where((b > a) | jnp.isnan(b), b, a))

    def min(self, value: Array) -> Array:
        return _joined(value, lambda a, b: jnp.where((b < a) | jnp.isnan(b), b, a))


def _joined(value: Array, join: Callable[[Array, Array], Array]) -> Array:
    return functools.reduce(join, (value[..., i : i + 1] for i in range(value.shape[-1])))
