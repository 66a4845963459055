"""Rows that would leave most of a vector empty, such as the logits of two classes.

Each column gets a vector of its own, with a lane for each row of a group. A reduction is then plain
arithmetic on those vectors, and the kernel needs no loop along the row.
"""

import itertools
from typing import Any

from jnorm._backends.cpu.builder import I1, I64, Value
from jnorm._backends.cpu.row_loops import Buffer, RowLoops, has_slow_elements
from jnorm._backends.cpu.vectors import sequence
from jnorm._backends.schedule import Kernel, Kind, Output
from jnorm._rows.graph import Node, constant, evaluate, node
from jnorm._rows.tracing import inline

# Any wider, and sorting the elements into columns costs more than the empty lanes did.
# Slow functions waste more on an empty lane, and small elements are cheaper to sort.
_WIDEST, _WIDEST_IF_SLOW_OR_SMALL = 7, 12


def is_narrow(kernel: Kernel) -> bool:
    sums_over_rows = any(output.kind is Kind.COLUMN for output in kernel.outputs)
    is_small = all(x.dtype.itemsize <= 2 for x in kernel.inputs if x.spans_width and x.spans_rows)
    widest = _WIDEST_IF_SLOW_OR_SMALL if is_small or has_slow_elements(kernel) else _WIDEST
    return kernel.width <= widest and not sums_over_rows


def by_column(kernel: Kernel) -> dict[Output, list[Node]]:
    """Each output's value in each column, from nodes that all have one value a row."""
    columns = range(kernel.width)

    def rule(value: Node, args: list[Any]) -> list[Node]:
        match value.op:
            case "input" if value not in kernel.per_row:
                return [_element(value, column) for column in columns]
            case "index":
                return [constant(column, value.dtype) for column in columns]
            case "reduce":
                state = [constant(part, value.dtype) for part in value.param.empty(value.dtype)]
                for elements in zip(*args, strict=True):
                    lifted = inline(value.param.lift, elements)
                    state = inline(value.param.merge_flat, [*state, *lifted])
                return state
            case "part":
                return [args[0][value.param]] * kernel.width
        return [node(value.op, [arg[i] for arg in args], value.dtype, value.param) for i in columns]

    return dict(zip(kernel.outputs, evaluate(kernel.roots, {}, rule), strict=True))


def _element(operand: Node, column: int) -> Node:
    return node("input", (), operand.dtype, (operand.param, column))


class Columns:
    """Moves `count` rows, from `first` on, between memory and a vector for each column."""

    def __init__(self, loops: RowLoops, first: Value, count: Value) -> None:
        self.loops, self.first, self.count = loops, first, count
        self.b, self.vectors = loops.b, loops.vectors
        self.width, self.rows = loops.kernel.width, loops.tiling.group
        # A whole vector would reach past a short last group, or take in the rows between ours.
        is_short = self.b.icmp_signed("<", count, I64(self.rows))
        self.needs_copy = self.b.or_(is_short, I1(loops.kernel.rows_are_strided))

    def load(self) -> dict[Node, Value]:
        """The values of the nodes that `by_column` has put in the inputs' place."""
        known: dict[Node, Value] = {}
        operands = zip(self.loops.inputs.items(), self.loops.kernel.inputs, strict=True)
        for (value, buffer), operand in operands:
            if operand.spans_width:
                columns = self._of_rows(buffer) if operand.spans_rows else self._of_one_row(buffer)
                known |= {_element(value, i): column for i, column in enumerate(columns)}
        return known

    def _of_one_row(self, buffer: Buffer) -> list[Value]:
        addresses = (self.loops.address(buffer, 0, column) for column in range(self.width))
        return [self.vectors.load_splat(at, buffer.dtype, self.rows) for at in addresses]

    def _of_rows(self, buffer: Buffer) -> list[Value]:
        scratch, lanes = self._scratch_like(buffer), self.rows * self.width
        self._copy_if_needed(buffer, self.first, scratch, I64(0))
        whole = self.vectors.load(self._packed(buffer, scratch), buffer.dtype, lanes)
        return [self.vectors.pick(whole, range(i, lanes, self.width)) for i in range(self.width)]

    def store(self, buffer: Buffer, columns: list[Value]) -> None:
        order = [i * self.rows + row for row in range(self.rows) for i in range(self.width)]
        whole, scratch = self.vectors.pick(self._joined(columns), order), self._scratch_like(buffer)
        self.vectors.store(self._packed(buffer, scratch), whole)
        self._copy_if_needed(scratch, I64(0), buffer, self.first)

    def _joined(self, parts: list[Value]) -> Value:
        """One vector that starts with all of `parts`. LLVM joins only pairs of equal length."""
        while len(parts) > 1:
            both = sequence(range(2 * parts[0].type.count))
            pairs = itertools.zip_longest(parts[::2], parts[1::2], fillvalue=parts[-1])
            parts = [self.b.shuffle_vector(*pair, both) for pair in pairs]
        return parts[0]

    def _scratch_like(self, buffer: Buffer) -> Buffer:
        row_size = self.width * buffer.dtype.itemsize
        return Buffer(self.b.stack(self.rows * row_size), I64(row_size), buffer.dtype)

    def _packed(self, buffer: Buffer, scratch: Buffer) -> Value:
        """The address at which a whole group of rows lies with no gaps."""
        return self.b.select(self.needs_copy, scratch.start, self.loops.address(buffer, self.first))

    def _copy_if_needed(self, source: Buffer, start: Value, target: Buffer, to: Value) -> None:
        b, address = self.b, self.loops.address

        def copy_row(i: Value) -> None:
            row = self.vectors.load(address(source, b.add(start, i)), source.dtype, self.width)
            self.vectors.store(address(target, b.add(to, i)), row)

        with b.if_then(self.needs_copy, likely=False):
            b.loop(0, self.count, copy_row)
