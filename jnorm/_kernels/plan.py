"""Runs a row function's graph as one fused kernel or, when rows are scattered, one a pass."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import jax.numpy as jnp
from jax import Array

from jnorm._kernels.graph import (
    Node,
    Unsupported,
    apply_elementwise,
    constant,
    evaluate,
    substitute,
    walk,
)
from jnorm._kernels.layout import Target, sweep
from jnorm._kernels.reductions import State
from jnorm._kernels.row import ArrayRow, AxisFolds, Shape
from jnorm._kernels.schedule import Grid, Kernel, Launch, reduction_rounds

# Fewer rows than this cannot keep the cores busy, so rows this long are cut into pieces.
_FEW_ROWS, _LONG_ROW = 8, 1 << 19
_WIDEST_PIECE = 1 << 16
# What starting a row and expanding one element of a parameter cost, in elements of work.
_ROW_COST, _EXPANSION_COST = 64, 4


@dataclasses.dataclass(frozen=True)
class Job:
    """The `targets` to compute from `arrays`, which all broadcast to `row.shape`.

    `is_light` marks work so simple that XLA can usually fuse it into its neighbours.
    """

    row: ArrayRow
    arrays: Mapping[Node, Array]
    targets: list[Target]
    is_light: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.row.shape)

    @property
    def width(self) -> int:
        return math.prod(self.row.shape[axis] for axis in self.row.axes)

    @property
    def roots(self) -> list[Node]:
        return [value for target in self.targets for value in target.nodes]

    @property
    def fused_split(self) -> int | None:
        """The first axis of a row, if one kernel can make every pass while the row is in cache."""
        shape, axes = self.row.shape, self.row.axes
        split = 1 + max((i for i, n in enumerate(shape) if n > 1 and i not in axes), default=-1)
        shapes = [part.shape for part in (*self.arrays.values(), *self.targets)]
        is_fusable = (
            axes
            and not self.row.named.names
            and math.prod(shape[split:]) == self.width
            and all(math.prod(array[split:]) in (1, self.width) for array in shapes)
            and (self.width < _LONG_ROW or self.size >= _FEW_ROWS * self.width)
        )
        return split if is_fusable else None


class Backend(Protocol):
    def check(self, job: Job, forced: bool) -> None:
        """Raises Unsupported if the job cannot run here or, unless forced, XLA is faster."""

    def launch(self, kernel: Kernel, grid: Grid, operands: Sequence[Array]) -> Sequence[Array]:
        """See `schedule.Launch`."""


def run(job: Job, launch: Launch) -> list[Array]:
    """One array for each target."""
    if unknown := [value.param for value in walk(job.roots) if value.op == "unknown"]:
        raise Unsupported(f"kernels do not have the primitive {unknown[0]}")
    split = job.fused_split
    states = _run_in_stages(job, launch) if split is None else _run_fused(job, split, launch)
    return [state[0] for state in states]


def _run_fused(job: Job, split: int, launch: Launch) -> list[State]:
    row, nodes = job.row, walk(job.roots)
    widths = {value: constant(job.width, value.dtype) for value in nodes if value.op == "width"}
    targets = [
        dataclasses.replace(target, nodes=tuple(substitute(target.nodes, widths)))
        for target in job.targets
    ]
    arrays = dict(job.arrays)
    if row.shape[row.axes[-1]] != job.width:  # A kernel's own index counts along the whole row.
        arrays |= {value: row.index() for value in nodes if value.op == "index"}
    return sweep(launch, row.shape, split, arrays, targets)


def _run_in_stages(job: Job, launch: Launch) -> list[State]:
    """Kernels read the large arrays, and XLA does the small steps between, collectives too."""
    row, rank = job.row, len(job.row.shape)
    known: dict[Node, Any] = dict(job.arrays)

    def compute_if_small(value: Node, args: list[Any]) -> Any:
        if value.op == "part":
            return args[0][value.param]
        if value.op == "width":
            return row.width(value.dtype).reshape((1,) * rank)
        if value.op == "index":
            return row.index()
        if any(arg is None for arg in args):
            return None
        size = math.prod(jnp.broadcast_shapes(*(arg.shape for arg in args)))
        is_large = args and size == job.size and any(arg.op != "part" for arg in value.args)
        return None if is_large else apply_elementwise(value, args)

    def stage(targets: list[Target]) -> list[State]:
        roots = [value for target in targets for value in target.nodes]
        evaluate(roots, known, compute_if_small)
        arrays = {
            value: array.reshape(array.shape or (1,) * rank)
            for value, array in known.items()
            if array is not None and value.op not in ("constant", "reduce")
        }
        arrays = {value: arrays[value] for value in walk(roots, arrays) if value in arrays}
        return _sweep_any_layout(launch, row.shape, arrays, targets) if targets else []

    for group in reduction_rounds(job.roots):
        states = stage([Target(value.args, row.reduced_shape, value.param) for value in group])
        for value, state in zip(group, states, strict=True):
            across = AxisFolds((), row.named)
            known[value] = value.param.combine(state, across) if row.named.names else state

    evaluate(job.roots, known, compute_if_small)
    large = [t for t in job.targets if t.reduction or known[t.nodes[0]] is None]
    results = dict(zip(large, stage(large), strict=True))
    return [results.get(t) or (jnp.broadcast_to(known[t.nodes[0]], t.shape),) for t in job.targets]


def _sweep_any_layout(
    launch: Launch, shape: Shape, arrays: Mapping[Node, Array], targets: list[Target]
) -> list[State]:
    """A sweep with no reduction inside is free to choose what a row is."""
    pieces = _pieces(shape)

    def cut(array: Shape) -> Shape:
        last = array[-1] if array else 1
        return (*array[:-1], *((pieces, last // pieces) if last > 1 else (1, 1)))

    cut_arrays = {value: array.reshape(cut(array.shape)) for value, array in arrays.items()}
    cut_targets = [dataclasses.replace(target, shape=cut(target.shape)) for target in targets]
    shapes = [part.shape for part in (*cut_arrays.values(), *cut_targets)]
    states = sweep(launch, cut(shape), _cheapest_split(cut(shape), shapes), cut_arrays, cut_targets)
    return [
        tuple(part.reshape(target.shape) for part in state)
        for target, state in zip(targets, states, strict=True)
    ]


def _pieces(shape: Shape) -> int:
    """Into how many equal pieces to cut the last axis, so that there are rows to share out."""
    if not shape or shape[-1] <= _WIDEST_PIECE or math.prod(shape[:-1]) >= _FEW_ROWS:
        return 1
    counts = [n for n in range(1, 1025) if shape[-1] % n == 0]
    return next((n for n in counts if shape[-1] // n <= _WIDEST_PIECE // 4), counts[-1])


def _cheapest_split(shape: Shape, arrays: list[Shape]) -> int:
    """Longer rows start less often, but parameters that span part of one must be expanded."""

    def cost(split: int) -> int:
        width = math.prod(shape[split:])
        ragged = [array for array in arrays if math.prod(array[split:]) not in (1, width)]
        expanded = sum(math.prod(array[:split]) * width for array in ragged)
        return _ROW_COST * math.prod(shape[:split]) + _EXPANSION_COST * expanded

    # The first axis stays out of the row, so that one kernel serves every batch size.
    last = len(shape) - 1
    wider = [split for split in range(1, last) if math.prod(shape[split:]) <= _WIDEST_PIECE]
    return min([last, *wider], key=cost)
