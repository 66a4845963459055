"""Writes a kernel as LLVM IR: `block(addresses, row strides, rows)`, and its FFI handler.

Rows go through the passes in groups. Between passes the vector lanes hold the rows of the group,
so one instruction takes the square root or the logarithm for all of them.
"""

from collections.abc import Sequence
from typing import NamedTuple

from llvmlite import ir

from jnorm._backends.cpu.builder import I64, POINTER, VOID, Builder, Value
from jnorm._backends.cpu.machine import Machine
from jnorm._backends.cpu.narrow_rows import Columns, by_column, is_narrow
from jnorm._backends.cpu.row_loops import Buffer, RowLoops
from jnorm._backends.cpu.runtime import DISPATCH
from jnorm._backends.cpu.vectors import fusable_products, sequence
from jnorm._backends.schedule import Kernel, Kind, Output, Pass, next_shortcuts, reduction_rounds
from jnorm._rows.graph import Node, reduced, walk


class _Group(NamedTuple):
    first: Value
    count: Value
    present: Value | None  # Which lanes hold a row. It is None when every group has one row.
    known: dict[Node, Value]


def source(kernel: Kernel, machine: Machine, name: str) -> str:
    """A module that defines `name`, the handler, and `name_block`."""
    module = ir.Module()
    builder = Builder(module, name + "_block", VOID, POINTER, POINTER, I64)
    writer = _NarrowBlockWriter if is_narrow(kernel) else _BlockWriter
    writer(kernel, machine, builder).write()
    handler = Builder(module, name, POINTER, POINTER)
    block = handler.inttoptr(handler.ptrtoint(builder.function, I64), POINTER)
    handler.ret(handler.external(DISPATCH, POINTER, handler.function.args[0], block))
    return str(module)


class _BlockWriter:
    def __init__(self, kernel: Kernel, machine: Machine, builder: Builder) -> None:
        self.kernel, self.b, self.loops = kernel, builder, RowLoops(kernel, machine, builder)
        self.vectors, self.tiling = self.loops.vectors, self.loops.tiling
        self.rows = builder.function.args[2]
        self.nodes, self.fusable = kernel.nodes, self.loops.fusable

    def write(self) -> None:
        self.loops.clear_columns()
        self.b.loop(0, self.rows, self._group, step=self.tiling.group)
        if self.loops.uncached:  # Only this orders such stores before the signal to other threads.
            self.b.external("llvm.x86.sse.sfence", VOID)
        self.b.ret_void()

    def _group(self, first: Value) -> None:
        b, vectors, size = self.b, self.vectors, self.tiling.group
        count = b.smaller(I64(size), b.sub(self.rows, first))
        positions = sequence(range(size), I64)
        present = b.icmp_signed("<", positions, vectors.splat(count, size)) if size > 1 else None

        def addresses(buffer: Buffer) -> Value:
            start = self.loops.address(buffer, first)
            if size == 1 or not self.kernel.rows_are_strided:
                return start
            offsets = b.mul(positions, vectors.splat(buffer.row_stride, size))
            numbers = b.add(vectors.splat(b.ptrtoint(start, I64), size), offsets)
            return b.inttoptr(numbers, ir.VectorType(POINTER, size))

        group = _Group(first, count, present, {})
        for (value, buffer), operand in zip(
            self.loops.inputs.items(), self.kernel.inputs, strict=True
        ):
            if not operand.spans_width and operand.spans_rows:
                group.known[value] = vectors.load(addresses(buffer), value.dtype, size, present)
            elif not operand.spans_width:
                group.known[value] = vectors.load_splat(buffer.start, value.dtype, size)
        for output, value in self._run(group).items():
            (buffer,) = self.loops.outputs[output]
            vectors.store(addresses(buffer), value, present)

    def _run(self, group: _Group) -> dict[Output, Value]:
        """Writes the outputs that span the width, and gives the values of the others."""
        for row_pass in self.kernel.passes:
            self._pass(row_pass, group)
        by_row = [output for output in self.kernel.outputs if output.kind is Kind.ROW]
        return {output: self._by_row(output.nodes, group)[0] for output in by_row}

    def _by_row(self, roots: Sequence[Node], group: _Group) -> list[Value]:
        """Values with a lane for each row of the group."""
        while shortcuts := next_shortcuts(roots, group.known, self.nodes):
            self._take_shortcuts(shortcuts, group)
        return self.vectors.compute(roots, group.known, self.tiling.group, self.fusable)

    def _take_shortcuts(self, shortcuts: list[Node], group: _Group) -> None:
        b, careful = self.b, [value.args[2] for value in shortcuts]
        is_safe, *quick = self._by_row(
            [shortcuts[0].args[0], *(v.args[1] for v in shortcuts)], group
        )
        unsafe = (
            b.not_(is_safe) if group.present is None else b.and_(b.not_(is_safe), group.present)
        )
        before = b.block
        with b.if_then(self.vectors.any_lane(unsafe), likely=False):
            inside = group._replace(known=dict(group.known))
            for reductions in reduction_rounds(careful, inside.known):
                self._pass(Pass(reductions, ()), inside)
            pairs = zip(quick, self._by_row(careful, inside), strict=True)
            chosen, after = [b.select(is_safe, *pair) for pair in pairs], b.block
        for value, skipped, taken in zip(shortcuts, quick, chosen, strict=True):
            group.known[value] = b.either((skipped, before), (taken, after))

    def _pass(self, row_pass: Pass, group: _Group) -> None:
        """Runs one pass over each row of a group, and adds what it reduces to `group.known`."""
        b, vectors, tiling, per_row = self.b, self.vectors, self.tiling, self.kernel.per_row
        needed = [v for v in walk(row_pass.roots, per_row) if v in per_row and v.op != "constant"]
        scalars = {value: b.stack(tiling.group * value.dtype.itemsize) for value in needed}
        computed = self._by_row(needed, group)
        for slot, vector in zip(scalars.values(), computed, strict=True):
            vectors.store(slot, vector)
        gathered = tiling.group * tiling.register
        partials = [
            [b.stack(gathered * value.dtype.itemsize) for _ in value.param.identity]
            for value in row_pass.reductions
        ]

        def one_row(i: Value) -> None:
            known = {
                value: vectors.load_splat(
                    b.at(slot, i, value.dtype.itemsize), value.dtype, tiling.lanes
                )
                for value, slot in scalars.items()
            }
            states = self.loops.run_pass(row_pass, b.add(group.first, i), i, known)
            for value, state, slots in zip(row_pass.reductions, states, partials, strict=True):
                for part, slot in zip(
                    self.loops.merge_lanes(value, state, tiling.register), slots, strict=True
                ):
                    vectors.store(b.at(slot, i, tiling.register * value.dtype.itemsize), part)

        if tiling.group > 1:
            b.loop(0, group.count, one_row)
        else:
            one_row(I64(0))
        for value, slots in zip(row_pass.reductions, partials, strict=True):
            state = [vectors.load(slot, value.dtype, gathered) for slot in slots]
            parts = reduced(value.param, value.args)
            group.known.update(
                zip(
                    parts,
                    self.loops.merge_lanes(value, state, tiling.group, adjacent=True),
                    strict=True,
                )
            )


class _NarrowBlockWriter(_BlockWriter):
    def __init__(self, kernel: Kernel, machine: Machine, builder: Builder) -> None:
        super().__init__(kernel, machine, builder)
        self.by_column = by_column(kernel)
        self.roots = [value for columns in self.by_column.values() for value in columns]
        self.nodes = walk(self.roots)
        self.fusable = fusable_products(self.nodes) - set(self.roots)

    def _run(self, group: _Group) -> dict[Output, Value]:
        columns = Columns(self.loops, group.first, group.count)
        group.known.update(columns.load())
        self._by_row(self.roots, group)
        values = {out: [group.known[v] for v in nodes] for out, nodes in self.by_column.items()}
        for output, (buffer,) in self.loops.outputs.items():
            if output.kind is Kind.ELEMENT:
                columns.store(buffer, values[output])
        return {output: values[output][0] for output in values if output.kind is Kind.ROW}
