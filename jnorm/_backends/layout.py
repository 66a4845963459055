"""Lays arrays of any rank out as rows for one kernel launch, and finishes its partial results."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
from jax import Array

from jnorm._backends.schedule import (
    Grid,
    Input,
    Kernel,
    Kind,
    Launch,
    Output,
    View,
    launch_distinct,
)
from jnorm._rows.graph import Node, input_node, reduced, substitute, walk
from jnorm._rows.reductions import Reduction, State
from jnorm._rows.row import AxisFolds, Shape, summed_axes
from jnorm._rows.tracing import inline

_ENOUGH_ROWS = 16  # To repay the start of a block.


@dataclasses.dataclass(frozen=True)
class Target:
    """A wanted array of `shape`: the value of one node, or a reduction of `nodes` down to it."""

    nodes: tuple[Node, ...]
    shape: Shape
    reduction: Reduction | None = None


def shapes_of(arrays: Mapping[Node, Array | View], targets: Sequence[Target]) -> list[Shape]:
    return [array.shape for array in arrays.values()] + [target.shape for target in targets]


def roots_of(targets: Sequence[Target]) -> list[Node]:
    return [value for target in targets for value in target.nodes]


@dataclasses.dataclass(frozen=True)
class Layout:
    """Views an array of `shape` as a grid of rows.

    Attributes:
        split: The axes from this one on make up a row.
        runs: The axes before `split`, in groups that each become one axis of the grid.
    """

    shape: Shape
    split: int
    runs: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, shape: Shape, split: int, arrays: Sequence[Shape]) -> "Layout":
        """Merges two neighbouring axes unless some array is broadcast along just one of them."""
        axes = [axis for axis in range(split) if shape[axis] != 1]
        runs = itertools.groupby(axes, lambda axis: [array[axis] == 1 for array in arrays])
        return cls(shape, split, tuple(tuple(run) for _, run in runs) or ((),))

    @property
    def width(self) -> int:
        return math.prod(self.shape[self.split :])

    def outer(self, array: Shape) -> Shape:
        return tuple(math.prod(array[axis] for axis in run) for run in self.runs)

    def spans_width(self, array: Shape) -> bool:
        return math.prod(array[self.split :]) > 1 or self.width == 1

    def pack(self, view: View) -> View:
        whole = view.shape[: self.split] + self.shape[self.split :]
        if self.spans_width(view.shape) and view.shape != whole:
            view = View.of(jnp.broadcast_to(view.reshaped(), whole))
        return View(view.array, (*self.outer(view.shape), math.prod(view.shape[self.split :])))

    def finish(self, target: Target, partial: State) -> State:
        """Reduces what a kernel left of `target`, and restores its rank."""
        if target.reduction is None:
            return (partial[0].reshape(target.shape),)
        inner = self.shape[self.split :] if partial[0].shape[-1] > 1 else ()
        state = tuple(part.reshape(*part.shape[:-1], *inner) for part in partial)
        wanted = self.outer(target.shape) + (target.shape[self.split :] if inner else ())
        if axes := summed_axes(state[0].shape, wanted):
            state = target.reduction.combine(state, AxisFolds(axes))
        return tuple(part.reshape(target.shape) for part in state)


def run_kernel(
    launch: Launch, shape: Shape, split: int, arrays: Mapping[Node, View], targets: list[Target]
) -> list[State]:
    """Computes `targets` from `arrays` with one kernel, whose rows are the axes from `split` on."""
    used = {value: arrays[value] for value in walk(roots_of(targets), arrays) if value in arrays}
    layout = Layout.of(shape, split, shapes_of(used, targets))
    grid = _choose_grid(layout, targets)
    operands = [layout.pack(array) for array in used.values()]
    inputs = tuple(
        Input(array.dtype, array.shape[-1] > 1, array.shape[grid.row_axis] == grid.rows)
        for array in operands
    )
    renamed = {value: input_node(i, value.dtype) for i, value in enumerate(used)}
    outputs = [
        _outputs(layout, grid, target, tuple(substitute(target.nodes, renamed)))
        for target in targets
    ]
    rows_are_strided = grid.row_axis < len(grid.shape) - 1
    kernel = Kernel(layout.width, inputs, tuple(itertools.chain(*outputs)), rows_are_strided)
    results = launch_distinct(launch, kernel, grid, operands)
    return [
        layout.finish(target, tuple(array for output in group for array in results[output]))
        for target, group in zip(targets, outputs, strict=True)
    ]


def _choose_grid(layout: Layout, targets: list[Target]) -> Grid:
    """Picks the axis along which a kernel goes from row to row.

    A kernel can sum over that axis only, so the best is the one that most sums over rows run along.
    Among equally good axes, the last one with enough rows wins, as its rows are neighbours.
    """
    shape = layout.outer(layout.shape)
    columns = [
        layout.outer(t.shape) for t in targets if t.reduction and layout.spans_width(t.shape)
    ]

    def merit(axis: int) -> tuple[int, ...]:
        return sum(column[axis] == 1 for column in columns), min(shape[axis], _ENOUGH_ROWS), axis

    return Grid(shape, max(range(len(shape)), key=merit))


def _outputs(layout: Layout, grid: Grid, target: Target, nodes: tuple[Node, ...]) -> list[Output]:
    spans_width = layout.spans_width(target.shape)
    if target.reduction is None:
        return [Output(Kind.ELEMENT if spans_width else Kind.ROW, nodes)]
    if spans_width and layout.outer(target.shape)[grid.row_axis] == 1:
        return [Output(Kind.COLUMN, nodes, target.reduction)]
    if spans_width:
        return [Output(Kind.ELEMENT, (part,)) for part in inline(target.reduction.lift, nodes)]
    return [Output(Kind.ROW, (part,)) for part in reduced(target.reduction, nodes)]
