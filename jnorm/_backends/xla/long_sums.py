"""Cuts a long sum into pieces, so that it fills a GPU with one read of its terms.

A block of threads adds up one row, or 32 neighbouring columns. Where that makes too few blocks,
XLA's GPU compiler stores the terms before it sums them. Where a sum is too long for one block, the
compiler cuts it into far more pieces than it needs.
"""

import dataclasses
import math
from collections.abc import Sequence

from jax import Array, lax

from jnorm._rows.row import Shape

WARP = 32  # The compiler leaves a shorter sum to single threads, which share nothing.
# More blocks write more partial sums. A backward's longer formulas need them to stay in one kernel.
FORWARD_BLOCKS, BACKWARD_BLOCKS = 512, 4096
_SHORTEST_PIECE, _LONGEST_COLUMN_PIECE, _LONGEST_ROW_PIECE = 48, 2048, 16384
_LONGEST_COLUMN_IN_A_BLOCK = 4096


def summed_first(shape: Shape, axes: Sequence[int]) -> list[int]:
    """Either the axes that run down the array or those that run along it: the longer set."""
    kept = max((i for i, n in enumerate(shape) if i not in axes and n != 1), default=-1)
    down, along = [i for i in axes if i < kept], [i for i in axes if i > kept]
    lengths = [math.prod(shape[axis] for axis in side) for side in (down, along)]
    is_known = all(isinstance(length, int) for length in lengths)
    return down if not along or (down and is_known and lengths[0] >= lengths[1]) else along


def is_cut_by_xla(length: int, shards: int) -> bool:
    return not isinstance(length, int) or length > _LONGEST_COLUMN_IN_A_BLOCK * shards


def sum_in_pieces(terms: Array, axes: Sequence[int], devices: int, blocks: int) -> Array:
    pieces = Pieces(terms.shape, summed_first(terms.shape, axes), devices)
    if pieces.axes and (count := pieces.count_for(blocks)) > 1:
        partial = pieces.cut(terms, count).sum(pieces.within, terms.dtype, keepdims=True)
        # Without the barrier, XLA would make one sum of the two.
        terms = lax.optimization_barrier(partial.squeeze(pieces.within[0]))
    return lax.reduce_sum(terms, axes)


@dataclasses.dataclass(frozen=True)
class Pieces:
    """The ways to cut a sum over `axes`. No piece lies across the shards of the first of them."""

    shape: Shape
    axes: Sequence[int]
    devices: int

    @property
    def within(self) -> list[int]:
        """The axes of one piece, in the result of `cut`."""
        return [axis + 1 for axis in self.axes]

    @property
    def shards(self) -> int:
        return math.gcd(self._size, self.devices) if isinstance(self._size, int) else 1

    def count_for(self, blocks: int) -> int:
        """The fewest pieces that give each device so many blocks, none too long."""
        if not all(isinstance(n, int) and n for n in self.shape):
            return 1
        length = math.prod(self.shape[axis] for axis in self.axes)
        wanted = length / _LONGEST_ROW_PIECE
        if math.prod(self.shape[self.axes[-1] + 1 :]) > 1:
            blocks_as_it_is = math.prod(self.shape) / length / WARP / self.devices
            wanted = max(length / _LONGEST_COLUMN_PIECE, blocks / blocks_as_it_is)
        if wanted <= 1:
            return 1
        most = length // _SHORTEST_PIECE
        counts = [n for n in _divisors(self._size) if n % self.shards == 0 and n <= most]
        # The compiler pads what it cuts, so it needs no divisor.
        otherwise = 1 if is_cut_by_xla(length, self.shards) else max(counts, default=1)
        return min((n for n in counts if n >= wanted), default=otherwise)

    def cut(self, terms: Array, count: int) -> Array:
        """`terms`, with a new axis for the pieces before `axes`."""
        start, stop = self._cut_axes.start, self._cut_axes.stop
        piece = self._size // count, *(1,) * (stop - start - 1)
        return terms.reshape(*self.shape[:start], count, *piece, *self.shape[stop:])

    @property
    def _cut_axes(self) -> range:
        span = range(self.axes[0], self.axes[-1] + 1)
        # Merging axes would move an array that is sharded along a later one.
        return span if self.devices == 1 and len(span) == len(self.axes) else span[:1]

    @property
    def _size(self) -> int:
        return math.prod(self.shape[axis] for axis in self._cut_axes)


def _divisors(size: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(size) + 1) if size % n == 0]
    return small + [size // n for n in small]
