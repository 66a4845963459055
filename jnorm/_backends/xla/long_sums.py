"""Cuts a long sum into pieces, so that it fills a GPU with one read of its terms.

A block of threads adds up one row, or 32 neighbouring columns. Where that makes too few blocks,
XLA's GPU compiler stores the terms before it sums them. Where a sum is too long for one block, the
compiler cuts it into far more pieces than it needs.
"""

import math
from collections.abc import Sequence

from jax import Array, lax

from jnorm._rows.row import Shape

WARP = 32  # The compiler leaves a shorter sum to single threads, which share nothing.
# More blocks write more partial sums. A backward's longer formulas need them to stay in one kernel.
FORWARD_BLOCKS, BACKWARD_BLOCKS = 512, 4096
_SHORTEST_PIECE, _LONGEST_COLUMN, _LONGEST_ROW = 48, 2048, 16384


def summed_first(shape: Shape, axes: Sequence[int]) -> list[int]:
    """Either the axes that run down the array or those that run along it: the longer set."""
    kept = max((i for i, n in enumerate(shape) if i not in axes and n != 1), default=-1)
    down, along = [i for i in axes if i < kept], [i for i in axes if i > kept]
    lengths = [math.prod(shape[axis] for axis in side) for side in (down, along)]
    is_known = all(isinstance(length, int) for length in lengths)
    return down if not along or (is_known and lengths[0] >= lengths[1]) else along


def is_cut_by_xla(shape: Shape, axes: Sequence[int]) -> bool:
    """Whether a sum down the columns is too long for one block."""
    length = math.prod(shape[axis] for axis in axes)
    return not isinstance(length, int) or length > 2 * _LONGEST_COLUMN


def sum_in_pieces(terms: Array, axes: Sequence[int], devices: int, blocks: int) -> Array:
    if first := summed_first(terms.shape, axes):
        pieces, within = in_pieces(terms, first, devices, blocks)
        if devices % pieces.shape[first[0]]:
            partial = pieces.sum(within, keepdims=True).squeeze(within[0])
            terms = lax.optimization_barrier(partial)  # Or XLA would make one sum of the two.
    return terms.sum(axes)


def in_pieces(
    terms: Array, axes: Sequence[int], devices: int, blocks: int = FORWARD_BLOCKS
) -> tuple[Array, list[int]]:
    """`terms` with a new axis for the pieces before `axes`, and the axes within a piece.

    No piece lies across the shards of the first of `axes`.
    """
    shape, first = terms.shape, axes[0]
    # Merging axes would move an array that is sharded along a later one.
    can_merge = devices == 1 and axes[-1] - first + 1 == len(axes)
    stop = axes[-1] + 1 if can_merge else first + 1
    size = math.prod(shape[first:stop])
    count = _count_pieces(shape, axes, size, devices, blocks)
    piece = size // count, *(1,) * (stop - first - 1)
    return terms.reshape(*shape[:first], count, *piece, *shape[stop:]), [i + 1 for i in axes]


def _count_pieces(shape: Shape, axes: Sequence[int], size: int, devices: int, blocks: int) -> int:
    """The least divisor of `size` that gives each device so many `blocks`, none too long."""
    shards = math.gcd(size, devices) if isinstance(size, int) and size else 1
    if not all(isinstance(n, int) and n for n in shape):
        return shards
    length = math.prod(shape[axis] for axis in axes)
    is_column = math.prod(shape[axes[-1] + 1 :]) > 1
    longest = _LONGEST_COLUMN if is_column else _LONGEST_ROW
    sums = math.prod(shape) // length
    wanted = max(length / longest, blocks * devices * WARP / sums if is_column else 1)
    counts = [n for n in _divisors(size) if n % shards == 0 and n * _SHORTEST_PIECE <= length]
    count = min((n for n in counts if n >= wanted), default=max(counts, default=shards))
    # The compiler can pad a sum that is too long, and so cut it where no divisor does.
    return count if length <= count * longest else shards


def _divisors(size: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(size) + 1) if size % n == 0]
    return small + [size // n for n in small]
