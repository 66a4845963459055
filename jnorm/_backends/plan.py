"""Runs a row function's graph as one kernel or, when rows are scattered, as one for each pass."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Protocol

from jax import Array

from jnorm._backends.layout import Target, roots_of, run_kernel, shapes_of
from jnorm._backends.schedule import Grid, Kernel, Launch, View
from jnorm._backends.stages import FEW_ROWS, run_in_stages
from jnorm._rows.graph import (
    Node,
    constant,
    require_known,
    substitute,
    walk,
    widened,
)
from jnorm._rows.reductions import State
from jnorm._rows.row import ArrayRow

# A few rows this long would leave most cores idle. They are cut into pieces, and the pieces can
# only be joined between kernels, so each pass gets its own.
_LONG_ROW = 1 << 19


@dataclasses.dataclass(frozen=True)
class Job:
    """The `targets` to compute from `arrays`, which all broadcast to `row.shape`.

    `is_light` marks work so simple that XLA can usually fuse it into its neighbours, and
    `is_one_xla_fusion` work that it would make into one kernel.
    """

    row: ArrayRow
    arrays: Mapping[Node, Array]
    targets: list[Target]
    is_light: bool = False
    is_one_xla_fusion: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.row.shape)

    @property
    def width(self) -> int:
        return math.prod(self.row.shape[axis] for axis in self.row.axes)

    @property
    def roots(self) -> list[Node]:
        return roots_of(self.targets)

    @property
    def fused_split(self) -> int | None:
        """The first axis of a row, if one kernel can make every pass while the row is in cache."""
        shape, axes = self.row.shape, self.row.axes
        split = self.row.last_kept_axis + 1
        shapes = shapes_of(self.arrays, self.targets)
        is_fusable = (
            axes
            and not self.row.named.names
            # With the first axis inside the row, every batch size would need a kernel of its own.
            and (0 not in axes or len(shape) == 1)
            and math.prod(shape[split:]) == self.width
            and all(math.prod(array[split:]) in (1, self.width) for array in shapes)
            and (self.width < _LONG_ROW or self.size >= FEW_ROWS * self.width)
        )
        return split if is_fusable else None


class Backend(Protocol):
    @property
    def can_branch(self) -> bool:
        """Whether its graphs may hold shortcuts."""

    def check(self, job: Job, forced: bool) -> None:
        """Raises Unsupported if the job cannot run here or, unless forced, XLA is faster."""

    def launch(self, kernel: Kernel, grid: Grid, operands: Sequence[View]) -> Sequence[Array]:
        """See `schedule.Launch`."""


def run(job: Job, launch: Launch) -> list[Array]:
    """One array for each target."""
    require_known(walk(job.roots))
    # A sum in a narrow dtype would round at every step, so it is rounded once, at the end.
    dtypes = [target.nodes[0].dtype for target in job.targets]
    job = dataclasses.replace(job, targets=[_with_wide_reduction(t) for t in job.targets])
    split = job.fused_split
    states = (
        run_in_stages(job.row, job.arrays, job.targets, launch)
        if split is None
        else _run_fused(job, split, launch)
    )
    return [state[0].astype(dtype) for state, dtype in zip(states, dtypes, strict=True)]


def _with_wide_reduction(target: Target) -> Target:
    if target.reduction is None:
        return target
    return dataclasses.replace(target, nodes=tuple(map(widened, target.nodes)))


def _run_fused(job: Job, split: int, launch: Launch) -> list[State]:
    row, nodes = job.row, walk(job.roots)
    widths = {value: constant(job.width, value.dtype) for value in nodes if value.op == "width"}
    targets = [
        dataclasses.replace(target, nodes=tuple(substitute(target.nodes, widths)))
        for target in job.targets
    ]
    arrays = dict(job.arrays)
    # `Row.index` counts along the last axis, but a kernel's own index counts along the whole row.
    if row.shape[row.axes[-1]] != job.width:
        arrays |= {value: row.index() for value in nodes if value.op == "index"}
    views = {value: View.of(array) for value, array in arrays.items()}
    return run_kernel(launch, row.shape, split, views, targets)
