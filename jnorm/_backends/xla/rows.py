"""The rows that plain XLA reduces over, on each platform.

XLA makes a pass over memory for each reduction that waits for another, unless it can hold a whole
row in one kernel. A branch is cheap only on a CPU.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from jnorm._backends.xla import long_sums
from jnorm._rows.reductions import PEAK_AND_REST, PEAK_AND_ROUGH_REST, Reduction, State, shift_for
from jnorm._rows.row import ArrayRow, AxisFolds, at_least, opaque

STORED = "jnorm_stored"  # The `checkpoint_name` of an array that later passes read back.
_LARGE = 1 << 20
_SHORTEST_RUN = 16  # Fewer neighbouring elements cost as much to read as this many.


@dataclasses.dataclass(frozen=True)
class XlaRow(ArrayRow):
    """A row for a value or a first derivative, which nothing differentiates any more.

    It does with arithmetic what other rows do with `where`, because XLA's CPU compiler stores the
    result of every `where` before it sums it.

    Attributes:
        devices: How many devices XLA may have split the array between.
    """

    devices: int = 1
    remakes_statistics: bool = False

    def gap(self, x: Array, peak: Array) -> Array:
        largest = float(jnp.finfo(x.dtype).max)
        top = jnp.minimum(largest, peak)
        # Under an infinite peak, this sends every finite element far below the top.
        drop = jnp.where(peak == jnp.inf, largest, jnp.zeros_like(peak))
        # On older releases, a minimum passes on a NaN only from its second operand.
        return jnp.minimum(top, x - drop) - top

    def reduce(self, reduction: Reduction, *values: Array) -> State:
        if reduction not in (PEAK_AND_REST, PEAK_AND_ROUGH_REST):
            return super().reduce(reduction, *values)
        (x,) = values
        peak = self.max(x)
        if reduction is PEAK_AND_ROUGH_REST:
            return peak, abs(self.sum(jnp.exp(self.gap(x, shift_for(peak)))) - 1)
        return peak, self._rest(x, shift_for(peak))

    def _rest(self, x: Array, peak: Array) -> Array:
        exps = jnp.exp(self.gap(x, peak))
        total = self.sum(exps)

        def without_cancelling() -> State:
            below_the_peak = self.sum(exps - jnp.floor(exps))
            return (_with_ties(below_the_peak, jnp.round(total - below_the_peak)),)

        return self.shortcut(total >= 2, (total - 1,), without_cancelling)[0]

    def pick(self, value: Array, position: Array) -> Array:
        # A gather along an axis that is split between devices would move the array.
        if self.devices > 1 or self.named.names or len(self.axes) > 1 or 0 in self.shape:
            return super().pick(value, position)
        position = jnp.broadcast_to(position, self.reduced_shape)
        value, (axis,) = jnp.broadcast_to(value, self.shape), self.axes
        found = jnp.take_along_axis(value, position, axis, mode="clip")
        return jnp.where((position >= 0) & (position < self.shape[axis]), found, 0)

    def stored(self, value: Array, dtype: DTypeLike) -> Array:
        return checkpoint_name(value.astype(dtype), STORED).astype(value.dtype)


def _with_ties(below_the_peak: Array, ties: Array) -> Array:
    # If XLA has made the row again and rounded its peak down, there is no tie.
    return at_least(below_the_peak + (ties - 1), 0)


@dataclasses.dataclass(frozen=True)
class OneFusionRow(XlaRow):
    def _rest(self, x: Array, peak: Array) -> Array:
        # The sums share no step, not even the comparison, or the compiler may store it.
        below_the_peak = self.sum(jnp.where(x >= peak, 0, jnp.exp(x - peak)))
        return _with_ties(below_the_peak, self.sum((peak <= x).astype(x.dtype)))


@dataclasses.dataclass(frozen=True)
class CpuRow(XlaRow):
    sums_share_passes = False

    def stored(self, value: Array, dtype: DTypeLike) -> Array:
        # The compiler would drop a bare pair of casts, and compute the value again.
        return super().stored(
            self.round_to(value, dtype) if dtype == jnp.bfloat16 else value, dtype
        )

    def round_to(self, value: Array, dtype: DTypeLike) -> Array:
        if value.shape == self.shape or dtype != jnp.bfloat16:
            return super().round_to(value, dtype)
        # A surer rounding would part the loop that makes a statistic from the one that uses it.
        return value.astype(dtype).astype(value.dtype)

    def sum(self, value: Array) -> Array:
        last = len(self.shape) - 1
        if self.last_kept_axis != last - 1 or last not in self.axes or not _runs_down_columns(self):
            return super().sum(value)
        # The compiler is slow to add up a group of the last channels in one step.
        for_each_channel = jnp.broadcast_to(value, self.shape).sum(self.axes[:-1], keepdims=True)
        return AxisFolds((last,), self.named).sum(lax.optimization_barrier(for_each_channel))


@dataclasses.dataclass(frozen=True)
class OneReadRow(XlaRow):
    """Asks for sums that wait for no other, around a centre from an eighth of the row."""

    passes_are_costly = True

    def rough_mean(self, value: Array) -> Array | None:
        value = jnp.broadcast_to(value, self.shape)
        # Cutting an earlier axis leaves longer runs of neighbours to read.
        for axis in sorted(self.axes, key=self._gives_well_over_an_eighth):
            if (pieces := self._eighth_of_each_shard(value, axis)) is not None:
                return self._mean_of_pieces(pieces, axis)
        return None

    def _gives_well_over_an_eighth(self, axis: int) -> bool:
        """Across devices it does not count, as a later axis would move the first one's shards."""
        length = self.shape[axis]
        return self.devices == 1 and isinstance(length, int) and -length % 8 > length / 8

    def _eighth_of_each_shard(self, value: Array, axis: int) -> Array | None:
        """`axis` becomes two: the shards, and the first eighth of each."""
        length = value.shape[axis]
        if not isinstance(length, int) or length < 8:
            return None
        shards = math.gcd(length, self.devices)
        run = math.ceil(length // shards / 8)
        if shards > 1 and axis == value.ndim - 1 and run < _SHORTEST_RUN:
            return None
        parts = *value.shape[:axis], shards, length // shards, *value.shape[axis + 1 :]
        return lax.slice_in_dim(value.reshape(parts), 0, run, axis=axis + 1)

    def _mean_of_pieces(self, pieces: Array, axis: int) -> Array | None:
        """Only sums are used, so that the devices need a single collective."""
        within = tuple(other + 1 if other >= axis else other for other in self.axes)
        count = math.prod(pieces.shape[other] for other in within)
        if not isinstance(count, int) or count == 0:
            return None
        first = pieces[tuple(slice(1 if i in within else None) for i in range(pieces.ndim))]
        means = first + (self.deviation(pieces, first) * (1 / count)).sum(within, keepdims=True)
        across = AxisFolds((axis,), self.named)
        parts = pieces.shape[axis] * self.named.size
        if parts == 1:
            mean = means
        elif parts.bit_count() == 1:
            # Equal halves of a float add up with no rounding, in whatever order.
            info = jnp.finfo(means.dtype)
            high = lax.reduce_precision(means, info.nexp, info.nmant // 2)
            mean = across.sum(high / parts) + across.sum((means - high) / parts)
        else:
            mean = jnp.clip(across.sum(means / parts), across.min(means), across.max(means))
        return mean.squeeze(axis)


@dataclasses.dataclass(frozen=True)
class GpuRow(OneReadRow):
    def deviation(self, value: Array, centre: Array) -> Array:
        # With a floor for each row, the compiler would store the result where there are many rows.
        return jnp.maximum(opaque(jnp.array(-np.inf, value.dtype)), value) - centre


@dataclasses.dataclass(frozen=True)
class ColumnRow(GpuRow):
    """A row that runs down the columns, where XLA's GPU compiler makes two sums in a kernel."""

    def sums_at_two_scales(self, value: Array, factor: float) -> tuple[State, State]:
        down = long_sums.summed_first(self.shape, self.axes)
        pieces = long_sums.Pieces(self.shape, down, self.devices)
        # Devices cannot add up a pair of sums between them, so each shard first makes its own.
        count = max(pieces.count_for(long_sums.FORWARD_BLOCKS), pieces.shards)
        terms, within = pieces.cut(jnp.broadcast_to(value, self.shape), count), pieces.within
        # With the scales side by side as two columns, each sum serves both.
        factors = jnp.array([1, factor], value.dtype, ndmin=terms.ndim + 1)
        pairs = terms[..., None] * lax.optimization_barrier(factors)
        columns = sum_together(pairs, pairs * pairs, within)
        rest = AxisFolds(self.axes, self.named)
        total, square = (rest.sum(jnp.expand_dims(x, within).squeeze(within[0])) for x in columns)
        return (total[..., 0], square[..., 0]), (total[..., 1], square[..., 1])


def sum_together(a: Array, b: Array, axes: Sequence[int]) -> State:
    """For two separate reductions, the GPU compiler may transpose the operands first."""
    zeros = (np.zeros((), a.dtype),) * 2
    return lax.reduce((a, b), zeros, lambda x, y: (x[0] + y[0], x[1] + y[1]), axes)


def _runs_down_columns(row: ArrayRow) -> bool:
    """Whether a row is scattered over memory in many short runs, as with channels last."""
    return any(axis < row.last_kept_axis for axis in long_sums.summed_first(row.shape, row.axes))


def row_for(platform: str | None, row: ArrayRow, devices: int) -> XlaRow:
    """The row that serves any phase."""
    shape, axes = row.shape, row.axes
    if platform == "cpu":
        # Across devices the test of a branch is a collective, which only a large array repays.
        size = math.prod(shape)
        is_worth_it = devices == 1 or (isinstance(size, int) and size >= _LARGE)
        can_branch = is_worth_it and not row.named.names
        return CpuRow(shape, axes, row.named, can_branch, devices=devices)
    # A branch would stall an accelerator's queue.
    if platform != "cuda":
        return OneReadRow(shape, axes, row.named, devices=devices)
    kind = ColumnRow if _runs_down_columns(row) else GpuRow
    return kind(shape, axes, row.named, devices=devices)
