"""Runs a graph whose rows are scattered over memory or devices, with a kernel for each pass.

Kernels read the large arrays, and XLA does the small steps between them, collectives too.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jnorm._backends.layout import Target, roots_of, run_kernel, shapes_of
from jnorm._backends.schedule import Launch, View, next_shortcuts, reduction_rounds
from jnorm._rows.graph import Node, apply_elementwise, evaluate, walk
from jnorm._rows.reductions import State
from jnorm._rows.row import ArrayRow, AxisFolds, Shape

FEW_ROWS = 8  # Fewer rows than this cannot keep the cores busy.
_WIDEST_ROW = 1 << 16
# What it costs to start a row, and to expand one element of a parameter that spans only part of a
# row. The unit is the work on one element of the input.
_ROW_COST, _EXPANSION_COST = 64, 4
_CACHED_WIDTH = 1024  # Parameters and column sums any wider fall out of the first-level cache.
_FEW_CHANNELS, _JOINED_WIDTH = 128, 512


def run_in_stages(
    row: ArrayRow, arrays: Mapping[Node, Array], targets: list[Target], launch: Launch
) -> list[State]:
    roots = roots_of(targets)
    stages = _Stages(row, launch, walk(roots), dict(arrays))
    stages.reduce(roots)
    values = dict(zip(roots, stages.small_values(roots), strict=True))
    large = [t for t in targets if t.reduction or values[t.nodes[0]] is None]
    results = dict(zip(large, stages.with_one_kernel(large), strict=True))
    for target in targets:
        if target not in results:
            results[target] = (jnp.broadcast_to(values[target.nodes[0]], target.shape),)
    return [results[target] for target in targets]


@dataclasses.dataclass(frozen=True)
class _Stages:
    row: ArrayRow
    launch: Launch
    nodes: list[Node]
    known: dict[Node, Any]  # None marks a large value, which only ever exists inside a kernel.

    @functools.cached_property
    def _has_reductions(self) -> bool:
        return any(value.op == "reduce" for value in self.nodes)

    def reduce(self, roots: Sequence[Node]) -> None:
        """Runs a kernel for each round of the reductions that `roots` depend on."""
        named = self.row.named
        for group in reduction_rounds(roots, self.known):
            states = self.with_one_kernel(
                [Target(v.args, self.row.reduced_shape, v.param) for v in group]
            )
            for value, state in zip(group, states, strict=True):
                self.known[value] = (
                    value.param.combine(state, AxisFolds((), named)) if named.names else state
                )

    def small_values(self, roots: Sequence[Node]) -> list[Any]:
        """Computes with XLA those of `roots` that are smaller than the input. Others are None."""
        while shortcuts := next_shortcuts(roots, self.known, self.nodes):
            self._take_shortcuts(shortcuts)
        return evaluate(roots, self.known, self._compute_if_small)

    def _take_shortcuts(self, shortcuts: list[Node]) -> None:
        is_safe, *quick = self.small_values([shortcuts[0].args[0], *(v.args[1] for v in shortcuts)])

        def careful() -> State:
            inside = dataclasses.replace(self, known=dict(self.known))
            roots = [value.args[2] for value in shortcuts]
            inside.reduce(roots)
            return tuple(inside.small_values(roots))

        self.known.update(
            zip(shortcuts, self.row.shortcut(is_safe, tuple(quick), careful), strict=True)
        )

    def _compute_if_small(self, value: Node, args: list[Any]) -> Any:
        if value.op == "part":
            return args[0][value.param]
        if value.op == "width":
            return self.row.width(value.dtype)
        if value.op == "index":
            return self.row.index()
        if any(arg is None for arg in args):
            return None
        shape = jnp.broadcast_shapes(*(arg.shape for arg in args))
        # With rows of one element, a statistic has the whole shape and must still be computed.
        is_statistic = shape == self.row.reduced_shape and self._has_reductions
        is_large = shape == self.row.shape and not is_statistic
        return None if args and is_large else apply_elementwise(value, args)

    def with_one_kernel(self, targets: list[Target]) -> list[State]:
        if not targets:
            return []
        roots = roots_of(targets)
        self.small_values(roots)
        small = {v for v, array in self.known.items() if array is not None and v.op != "constant"}
        arrays = {value: self.known[value] for value in walk(roots, small) if value in small}
        return _run_in_cheapest_layout(self.launch, self.row.shape, arrays, targets)


def _run_in_cheapest_layout(
    launch: Launch, shape: Shape, arrays: Mapping[Node, Array], targets: list[Target]
) -> list[State]:
    """Nothing in this kernel depends on a reduction, so any trailing axes may serve as its row."""
    axis, pieces = _cut_of(shape or (1,))

    def cut(array: Shape) -> Shape:
        array = array or (1,) * max(len(shape), 1)
        parts = (pieces, array[axis] // pieces) if array[axis] > 1 else (1, 1)
        return (*array[:axis], *parts, *array[axis + 1 :])

    cut_arrays = {value: View(array, cut(array.shape)) for value, array in arrays.items()}
    cut_targets = [dataclasses.replace(target, shape=cut(target.shape)) for target in targets]
    shapes = shapes_of(cut_arrays, cut_targets)
    states = run_kernel(
        launch, cut(shape), _cheapest_split(cut(shape), shapes), cut_arrays, cut_targets
    )
    return [
        tuple(part.reshape(target.shape) for part in state)
        for target, state in zip(targets, states, strict=True)
    ]


def _cut_of(shape: Shape) -> tuple[int, int]:
    """An axis, and into how many equal pieces to cut it, so that rows can have a good width."""
    last = len(shape) - 1
    if shape[-1] > _WIDEST_ROW and math.prod(shape[:-1]) < FEW_ROWS:  # Every core needs rows.
        counts = [n for n in range(1, 1025) if shape[-1] % n == 0]
        return last, next((n for n in counts if shape[-1] // n <= _WIDEST_ROW // 4), counts[-1])
    for axis in range(1, last):
        channels = math.prod(shape[axis + 1 :])
        if channels < _FEW_CHANNELS and channels * shape[axis] > _CACHED_WIDTH:
            runs = [n for n in range(1, _JOINED_WIDTH // channels + 1) if shape[axis] % n == 0]
            return axis, shape[axis] // max(runs)
    return last, 1


def _cheapest_split(shape: Shape, arrays: list[Shape]) -> int:
    """Longer rows start less often, but parameters that span part of one must be expanded."""

    def cost(split: int) -> int:
        width = math.prod(shape[split:])
        ragged = [array for array in arrays if math.prod(array[split:]) not in (1, width)]
        expanded = sum(math.prod(array[:split]) * width for array in ragged)
        uncached = math.prod(shape) if ragged and width > _CACHED_WIDTH else 0
        return _ROW_COST * math.prod(shape[:split]) + _EXPANSION_COST * expanded + uncached

    # The first axis stays out of the row, so that one kernel serves every batch size.
    last = len(shape) - 1
    wider = [split for split in range(1, last) if math.prod(shape[split:]) <= _WIDEST_ROW]
    return min([last, *wider], key=cost)
