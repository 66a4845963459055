"""A row: the elements that an op reduces together, over any axes and any devices."""

import abc
import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jnorm._rows.reductions import MAX, MIN, SUM, Reduction, State
from jnorm._rows.varying import vary, varying_axes

Shape = tuple[int, ...]


class Row(abc.ABC):
    """All that a row function may do besides elementwise `jax.numpy`.

    Attributes:
        is_differentiated: Whether JAX may differentiate the code that is being traced. It does
            that to a backward, for second derivatives, and never to a kernel.
        passes_are_costly: Whether each reduction that waits for another reads memory again.
        sums_share_passes: Whether reductions that wait for no other read the row together.
        remakes_statistics: Whether a backward starts from the inputs alone. Its sums should then
            not wait for the statistics, so that one pass makes both.
    """

    is_differentiated: bool = False
    remakes_statistics: bool = False
    passes_are_costly: ClassVar[bool] = False
    sums_share_passes: ClassVar[bool] = True

    @abc.abstractmethod
    def reduce(self, reduction: Reduction, *values: Array) -> State:
        """Reduces over the row. The results broadcast against its elements."""

    @abc.abstractmethod
    def width(self, dtype: DTypeLike) -> Array:
        """The number of elements in the row."""

    @abc.abstractmethod
    def index(self) -> Array:
        """Each element's int32 position along the last reduced axis, on its own device."""

    @abc.abstractmethod
    def round_to(self, value: Array, dtype: DTypeLike) -> Array:
        """Rounds to the precision of `dtype` and keeps the type. Its slope is 1."""

    def shortcut(self, is_safe: Array, quick: State, careful: Callable[[], State]) -> State:
        """Values for each row: `quick` where `is_safe`, else `careful()`.

        `careful` must be right for every row. Where branches are cheap, its passes run only when
        some row needs them. Elsewhere, and in higher derivatives, it always runs.
        """
        return careful()

    def rough_mean(self, value: Array) -> Array | None:
        """The mean of an eighth or more of the row, if reading only that is cheaper.

        It is exact for a constant row.
        """
        return None

    def sums_at_two_scales(self, value: Array, factor: float) -> tuple[State, State]:
        """The sum and the sum of squares: of `value`, and of `value * factor`."""
        usual, other = ((self.sum(x), self.sum(x * x)) for x in (value, scaled(value, factor)))
        return usual, other

    def gap(self, x: Array, peak: Array) -> Array:
        """`x - peak`, which is exactly 0 at the peak, even one of +inf. It must not be -inf."""
        return jnp.where(x >= peak, self.zero_with_slope(x), x - peak)

    def stored(self, value: Array, dtype: DTypeLike) -> Array:
        """`value`, which later passes should read back as `dtype`, and not compute again."""
        return value

    @abc.abstractmethod
    def settled(self, value: Array) -> Array:
        """`value`, with the same bits in every pass. It has no derivative."""

    def zero_with_slope(self, value: Array) -> Array:
        """0, with the derivative of `value`: for a `where` that must keep second derivatives."""
        if not self.is_differentiated:
            return jnp.zeros_like(value)
        # This is not a custom_jvp, because JAX 0.10 drops those when it splits a scan.
        finite = jnp.where(jnp.isfinite(value), value, 0)
        return finite - lax.stop_gradient(finite)

    def deviation(self, value: Array, centre: Array) -> Array:
        """`value - centre`, which is exactly 0 where the two are equal."""
        return value - centre

    def pinned(self, value: Array) -> Array:
        """`value`, which a kernel must round before it is used, and not merge into a multiply-add.

        The forward and the backward kernel then see the same bits of it.
        """
        return value

    def pick(self, value: Array, position: Array) -> Array:
        """The element of each row whose `index` is `position`, or 0 if there is none."""
        # A compiler may drop an addition of -0, but not one of 0.
        return self.sum(jnp.where(self.index() == position, value, -0.0))

    def sum(self, value: Array) -> Array:
        return self.reduce(SUM, value)[0]

    def max(self, value: Array) -> Array:
        return self.reduce(MAX, value)[0]

    def min(self, value: Array) -> Array:
        return self.reduce(MIN, value)[0]


@dataclasses.dataclass(frozen=True)
class NamedAxes:
    """The axes of `vmap` or `shard_map` that a row also runs over."""

    names: tuple[Hashable, ...] = ()
    groups: tuple[tuple[int, ...], ...] | None = None

    @property
    def size(self) -> int:
        return len(self.groups[0]) if self.groups else math.prod(map(lax.axis_size, self.names))

    def join(self, collective: Callable[..., Array], value: Array) -> Array:
        return collective(value, self.names, axis_index_groups=self.groups) if self.names else value


@dataclasses.dataclass(frozen=True)
class AxisFolds:
    """Plain reductions over positional and named axes, which keep the rank."""

    axes: tuple[int, ...]
    named: NamedAxes = NamedAxes()

    def sum(self, value: Array) -> Array:
        return self.named.join(lax.psum, jnp.sum(value, self.axes, value.dtype, keepdims=True))

    def max(self, value: Array) -> Array:
        local = jnp.max(value, self.axes, keepdims=True, initial=MAX.empty(value.dtype)[0])
        return self.named.join(lax.pmax, local)

    def min(self, value: Array) -> Array:
        local = jnp.min(value, self.axes, keepdims=True, initial=MIN.empty(value.dtype)[0])
        return self.named.join(lax.pmin, local)


@dataclasses.dataclass(frozen=True)
class ArrayRow(Row):
    """The rows of an array of `shape`, computed by plain JAX."""

    shape: Shape
    axes: tuple[int, ...]
    named: NamedAxes = NamedAxes()
    can_branch: bool = False
    is_differentiated: bool = False

    @property
    def reduced_shape(self) -> Shape:
        return tuple(1 if axis in self.axes else n for axis, n in enumerate(self.shape))

    @property
    def last_kept_axis(self) -> int:
        """The last axis along which there are several rows, or -1."""
        return max((i for i, n in enumerate(self.reduced_shape) if n != 1), default=-1)

    @property
    def count(self) -> Any:
        return math.prod(self.shape[axis] for axis in self.axes) * self.named.size

    def reduce(self, reduction: Reduction, *values: Array) -> State:
        along = tuple(n if axis in self.axes else 1 for axis, n in enumerate(self.shape))
        shape = jnp.broadcast_shapes(along, *(value.shape for value in values))
        spread = (jnp.broadcast_to(value, shape) for value in values)
        return reduction.in_passes(AxisFolds(self.axes, self.named), *spread)

    def width(self, dtype: DTypeLike) -> Array:
        count = self.count
        return jnp.asarray(float(count) if isinstance(count, int) else count).astype(dtype)

    def index(self) -> Array:
        last = self.axes[-1]
        shape = tuple(n if axis == last else 1 for axis, n in enumerate(self.shape))
        return lax.broadcasted_iota(np.int32, shape, last)

    def shortcut(self, is_safe: Array, quick: State, careful: Callable[[], State]) -> State:
        if not self.can_branch:
            return careful()

        varying = varying_axes([is_safe])
        quick = tuple(vary(jnp.broadcast_to(x, self.reduced_shape), varying) for x in quick)

        def for_each_row() -> State:
            return tuple(jnp.where(is_safe, *pair) for pair in zip(quick, careful(), strict=True))

        return lax.cond(is_safe.all(), lambda: quick, for_each_row)

    def deviation(self, value: Array, centre: Array) -> Array:
        # If `value` is a product, XLA may subtract before it rounds. It must round to compare.
        if self.is_differentiated:
            difference = value - centre
            return jnp.where(value == centre, self.zero_with_slope(difference), difference)
        # This is `value` again. For a `where`, the GPU compiler would store the condition.
        return jnp.maximum(centre - np.inf, value) - centre

    def settled(self, value: Array) -> Array:
        # XLA may compute a value again for each use, and round it otherwise each time.
        return self.stored(opaque(jnp.broadcast_to(value, self.shape)), value.dtype)

    def round_to(self, value: Array, dtype: DTypeLike) -> Array:
        if jnp.finfo(dtype).bits >= jnp.finfo(value.dtype).bits:
            return value
        if not self.is_differentiated:
            return _rounded(value, dtype)
        return _rounded(lax.stop_gradient(value), dtype) + self.zero_with_slope(value)


def opaque(value: Array) -> Array:
    """`value`, with its origin hidden from XLA."""
    if jax.__version_info__ < (0, 11):
        value = lax.platform_dependent(value, cpu=_through_a_loop, default=lambda x: x)
    return lax.optimization_barrier(value)


def _through_a_loop(value: Array) -> Array:
    """Older CPU compilers fuse across a barrier, but not across a loop, even one of no turns."""
    return lax.fori_loop(0, lax.optimization_barrier(0), lambda _, x: -x, value)


def _rounded(value: Array, dtype: DTypeLike) -> Array:
    """XLA may drop a pair of casts, but never a reduce_precision."""
    info = jnp.finfo(dtype)
    if info.bits < 16:  # These formats have their own rules for overflow, which only a cast knows.
        return value.astype(dtype).astype(value.dtype)
    rounded = lax.reduce_precision(value, info.nexp, info.nmant)
    if info.nexp >= jnp.finfo(np.float32).nexp:
        return rounded
    step = float(info.smallest_subnormal)  # reduce_precision would flush these to zero.
    return jnp.where(abs(value) < float(info.tiny), jnp.round(value / step) * step, rounded)


def at_least(value: Array, floor: ArrayLike) -> Array:
    """A maximum that keeps a NaN in `value`. That of older XLA may drop it in a large array."""
    return jnp.where(value < floor, floor, value)


def scaled(x: Array, factor: float) -> Array:
    """The maximum does not bind. It stops XLA from squaring `factor` first, which overflows."""
    return jnp.maximum(x * factor, -float(jnp.finfo(x.dtype).max))


def summed_axes(shape: Shape, target: Shape) -> tuple[int, ...]:
    """The axes along which an array of shape `target` is broadcast to reach `shape`."""
    return tuple(axis for axis, (n, m) in enumerate(zip(shape, target, strict=True)) if n != m)
