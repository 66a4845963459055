"""What a back end is asked to run, and the passes over a row that it takes."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Container, Sequence

import numpy as np
from jax import Array

from jnorm._rows.graph import Node, evaluate, walk
from jnorm._rows.reductions import Reduction
from jnorm._rows.row import Shape


@dataclasses.dataclass(frozen=True)
class Input:
    """An operand, and whether it has its own value for each column and for each row."""

    dtype: np.dtype
    spans_width: bool
    spans_rows: bool


class Kind(enum.Enum):
    ELEMENT = "a value for each element"
    ROW = "a value for each row"
    COLUMN = "a state for each column, reduced over each block of rows"


@dataclasses.dataclass(frozen=True)
class Output:
    """A result. `nodes` holds its value, or for a COLUMN the arguments of its reduction."""

    kind: Kind
    nodes: tuple[Node, ...]
    reduction: Reduction | None = None

    @property
    def dtypes(self) -> tuple[np.dtype, ...]:
        """One entry for each array that the result takes."""
        return (self.nodes[0].dtype,) * (len(self.reduction.identity) if self.reduction else 1)


@dataclasses.dataclass(frozen=True)
class Pass:
    """One read of a row. It makes reductions that do not need one another, and writes outputs."""

    reductions: tuple[Node, ...]
    outputs: tuple[Output, ...]

    @property
    def roots(self) -> list[Node]:
        """What the pass computes for each element."""
        reduced = [arg for reduction in self.reductions for arg in reduction.args]
        return reduced + [value for output in self.outputs for value in output.nodes]


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A computation on rows of `width` elements. It serves any number of rows.

    `rows_are_strided` says that other rows lie between those of a block: see `Grid.row_axis`.
    `outgrows_cache` says that a result will have left the cache before anything reads it.
    """

    width: int
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    rows_are_strided: bool = False
    outgrows_cache: bool = False

    @functools.cached_property
    def roots(self) -> list[Node]:
        return [value for output in self.outputs for value in output.nodes]

    @functools.cached_property
    def nodes(self) -> list[Node]:
        return walk(self.roots)

    @functools.cached_property
    def per_row(self) -> frozenset[Node]:
        """The nodes that have one value for a whole row."""

        def is_per_row(value: Node, args: list[bool]) -> bool:
            if value.op == "input":
                return not self.inputs[value.param].spans_width
            return value.op == "reduce" or (value.op != "index" and all(args))

        flags = evaluate(self.nodes, {}, is_per_row)
        return frozenset(value for value, flag in zip(self.nodes, flags, strict=True) if flag)

    @functools.cached_property
    def passes(self) -> list[Pass]:
        """Reductions run as early as they can, and every output is written in the last pass."""
        groups = reduction_rounds(self.roots)
        written = tuple(output for output in self.outputs if output.kind is not Kind.ROW)
        if not written:
            return [Pass(group, ()) for group in groups]
        last = len(reduction_rounds([value for output in written for value in output.nodes]))
        groups += [()] * (last + 1 - len(groups))
        return [Pass(group, written if i == last else ()) for i, group in enumerate(groups)]


def reduction_rounds(roots: Sequence[Node], known: Container[Node] = ()) -> list[tuple[Node, ...]]:
    """The "reduce" nodes that `roots` need, in groups that each depend only on earlier groups.

    Reductions that run only when a shortcut fails are left out.
    """
    depths: dict[Node, int] = {}
    for value in walk(roots, known, careful=False):
        if value not in known:
            args = value.args[:2] if value.op == "shortcut" else value.args
            depth = max((depths.get(arg, 0) for arg in args), default=0)
            depths[value] = depth + 1 if value.op == "reduce" else depth
    return [
        tuple(value for value, depth in depths.items() if value.op == "reduce" and depth == level)
        for level in range(1, max(depths.values(), default=0) + 1)
    ]


def next_shortcuts(roots: Sequence[Node], known: Container[Node], graph: list[Node]) -> list[Node]:
    """The first shortcut that `roots` still need, and the others in `graph` with the same test.

    They are taken together, so that the passes of their careful side run only once.
    """
    for value in walk(roots, known, careful=False):
        if value.op == "shortcut" and value not in known:
            return [v for v in graph if v.op == "shortcut" and v.args[0] is value.args[0]]
    return []


@dataclasses.dataclass(frozen=True)
class Grid:
    """How the rows are laid out. The rows of one block are neighbours along `row_axis`."""

    shape: Shape
    row_axis: int

    @property
    def rows(self) -> int:
        return self.shape[self.row_axis]

    def with_rows(self, rows: int) -> Shape:
        return (*self.shape[: self.row_axis], rows, *self.shape[self.row_axis + 1 :])


@dataclasses.dataclass(frozen=True)
class View:
    """`array.reshape(shape)`, put off because a CPU kernel can read the array as it is.

    XLA joins a reshape to the steps that make its operand. Those steps then run once for each shape
    that is asked for, and slowly if the reshape cuts across a broadcast.
    """

    array: Array
    shape: Shape

    @classmethod
    def of(cls, array: Array) -> "View":
        return cls(array, array.shape)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.array.dtype)

    def reshaped(self) -> Array:
        return self.array.reshape(self.shape)


# Runs a kernel, or raises Unsupported. Operands have shape (*grid.shape, width), with 1 wherever
# they are broadcast. The results follow `kernel.outputs`, one for each of an output's `dtypes`:
# ELEMENT (*grid.shape, width), ROW (*grid.shape, 1) and COLUMN (*grid.with_rows(blocks), width),
# for any number of blocks.
Launch = Callable[[Kernel, Grid, Sequence[View]], Sequence[Array]]


def launch_distinct(
    launch: Launch, kernel: Kernel, grid: Grid, operands: Sequence[View]
) -> dict[Output, list[Array]]:
    """Each output's arrays. Two outputs may be one computation, which a kernel makes only once."""
    distinct = tuple(dict.fromkeys(kernel.outputs))
    arrays = iter(launch(dataclasses.replace(kernel, outputs=distinct), grid, operands))
    return {output: [next(arrays) for _ in output.dtypes] for output in distinct}
