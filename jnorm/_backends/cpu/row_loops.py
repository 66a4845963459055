"""Writes the loops along one row, whose vector lanes hold neighbouring elements."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

import numpy as np

from jnorm._backends.cpu.builder import I1, I32, I64, POINTER, VOID, Builder, Value, as_i64
from jnorm._backends.cpu.machine import Machine
from jnorm._backends.cpu.vectors import CACHE_LINE, F64, Vectors, fusable_products, sequence
from jnorm._backends.schedule import Kernel, Kind, Output, Pass
from jnorm._rows.graph import Node, input_node, is_slow, walk
from jnorm._rows.reductions import Reduction

_GROUP_BYTES = 16 << 10  # A group of rows stays in the first-level cache between its passes.
_LONG_ROW = 512  # From this width on, what a row costs once is small beside its loop.
_READ_AHEAD, _WRITE_AHEAD = 4096, 2048  # How many bytes ahead to prefetch.
_LONGEST_CHAIN = 128  # Longer sums are made in two levels, or their rounding errors pile up.
# Bytes of stack for slow values that a later pass needs again: for each value, and for them all.
_KEPT_BYTES, _ALL_KEPT_BYTES = 64 << 10, 192 << 10

States = list[list[Value]]
# One step of a loop along a row: `states = step(column, mask, states)`.
Step = Callable[[Value, Value | None, States], States]


class Buffer(NamedTuple):
    start: Value
    row_stride: Value
    dtype: np.dtype


class _Kept(NamedTuple):
    """A value that one pass leaves on the stack for later ones."""

    buffer: Buffer
    writer: Pass
    readers: list[Pass]


def row_bytes(kernel: Kernel) -> int:
    """What a kernel reads and writes for one row, leaving out the parameters."""
    read = [
        operand.dtype for operand in kernel.inputs if operand.spans_width and operand.spans_rows
    ]
    written = [output.dtypes[0] for output in kernel.outputs if output.kind is Kind.ELEMENT]
    return kernel.width * max(1, sum(dtype.itemsize for dtype in read + written))


def _bypasses_cache(output: Output, kernel: Kernel, machine: Machine) -> bool:
    """Narrower results are bound by arithmetic, and only get slower this way."""
    size = output.dtypes[0].itemsize
    is_suited = output.kind is Kind.ELEMENT and size >= 4 and kernel.width * size % CACHE_LINE == 0
    return is_suited and kernel.outgrows_cache and machine.can_bypass_cache


def _per_element(kernel: Kernel) -> list[Node]:
    return [value for value in kernel.nodes if value not in kernel.per_row]


def has_slow_elements(kernel: Kernel) -> bool:
    return any(is_slow(value) for value in _per_element(kernel))


def _has_long_summary(kernel: Kernel) -> bool:
    """A softmax's summary takes an exp for each element, and one more to join two registers."""
    states = [value.param.identity for value in kernel.nodes if value.op == "reduce"]
    return kernel.width >= _LONG_ROW and any(len(state) > 1 for state in states)


def _is_position_test(value: Node, per_row: Container[Node]) -> bool:
    return value.op == "eq" and value.args[0].op == "index" and value.args[1] in per_row


def _power_of_two_up_to(limit: int) -> int:
    return 2 ** (limit.bit_length() - 1)


def _power_of_two_from(limit: int) -> int:
    return 2 ** (limit - 1).bit_length()


@dataclasses.dataclass(frozen=True)
class _Tiling:
    # The elements in one step of a loop. They fill several registers, so that the processor can
    # work on one while the result for another is not ready yet.
    lanes: int
    register: int  # Lanes in a register.
    group: int  # Rows that go through a pass together.

    @classmethod
    def of(cls, kernel: Kernel, machine: Machine) -> "_Tiling":
        is_double = any(value.dtype == F64 for value in kernel.nodes)
        register = machine.vector_bytes // (8 if is_double else 4)
        # An exp is one long chain of steps, so it takes more registers to fill the pipelines.
        registers = 4 if has_slow_elements(kernel) or _has_long_summary(kernel) else 2
        step = max(registers * register, 8 if is_double else 16)
        lanes = min(step, _power_of_two_from(kernel.width))
        fitting = max(1, _GROUP_BYTES // row_bytes(kernel))
        group = min(register, _power_of_two_up_to(fitting))
        return cls(lanes, min(register, lanes), group)


class RowLoops:
    """The passes of one kernel, inside `block(addresses, row strides, rows)`."""

    def __init__(self, kernel: Kernel, machine: Machine, builder: Builder) -> None:
        self.kernel, self.b, self.vectors = kernel, builder, Vectors(builder, machine)
        self.tiling = _Tiling.of(kernel, machine)
        self.fusable = fusable_products(kernel.nodes) - set(kernel.roots)
        addresses, row_strides, _ = builder.function.args
        positions = itertools.count(0, 8)

        def buffer(dtype: np.dtype) -> Buffer:
            position = next(positions)
            start = builder.read(builder.at(addresses, position), POINTER)
            return Buffer(start, builder.read(builder.at(row_strides, position)), dtype)

        self.inputs = {input_node(i, x.dtype): buffer(x.dtype) for i, x in enumerate(kernel.inputs)}
        self.outputs = {out: [buffer(dtype) for dtype in out.dtypes] for out in kernel.outputs}
        self.kept = self._reserve_for_reuse()
        self.uncached = [out for out in kernel.outputs if _bypasses_cache(out, kernel, machine)]

    def _reserve_for_reuse(self) -> dict[Node, _Kept]:
        """Scratch rows for slow values that several passes need, as far as the stack allows.

        The graph is read from its results backwards, because keeping a value also spares the later
        passes everything that it was computed from.
        """
        passes, lanes = self.kernel.passes, self.tiling.lanes
        padded_width = math.ceil(self.kernel.width / lanes) * lanes
        needed_in: dict[Node, set[int]] = collections.defaultdict(set)
        for position, row_pass in enumerate(passes):
            for value in row_pass.roots:
                needed_in[value].add(position)
        kept, bytes_left = {}, _ALL_KEPT_BYTES
        for value in reversed(_per_element(self.kernel)):
            positions = sorted(needed_in[value])
            row_size = padded_width * value.dtype.itemsize
            size = self.tiling.group * row_size
            if is_slow(value) and len(positions) > 1 and size <= min(_KEPT_BYTES, bytes_left):
                writer, *readers = (passes[position] for position in positions)
                buffer = Buffer(self.b.stack(size), I64(row_size), value.dtype)
                kept[value] = _Kept(buffer, writer, readers)
                positions, bytes_left = positions[:1], bytes_left - size
            for arg in value.args:
                needed_in[arg].update(positions)
        return kept

    def address(self, buffer: Buffer, row: int | Value, column: int | Value = 0) -> Value:
        start = self.b.at(buffer.start, row, buffer.row_stride)
        return self.b.at(start, column, buffer.dtype.itemsize)

    def _empty(self, reduction: Reduction, dtype: np.dtype) -> list[Value]:
        return [self.vectors.constant(v, dtype, self.tiling.lanes) for v in reduction.empty(dtype)]

    def clear_columns(self) -> None:
        if any(output.reduction for output in self.outputs):
            self._along_row(self._clear_step, [])

    def _clear_step(self, column: Value, mask: Value | None, states: States) -> States:
        for output, buffers in self.outputs.items():
            if output.reduction:
                empty = self._empty(output.reduction, output.dtypes[0])
                for buffer, value in zip(buffers, empty, strict=True):
                    self.vectors.store(self.address(buffer, 0, column), value, mask)
        return states

    def merge_lanes(
        self, value: Node, state: list[Value], lanes: int, adjacent: bool = False
    ) -> list[Value]:
        """Halves a state until it has `lanes` lanes.

        With `adjacent`, each lane is merged with its neighbour, which keeps several rows apart.
        Otherwise the upper half is merged into the lower, which takes fewer instructions.
        """
        while (count := state[0].type.count) > lanes:
            sides = (
                (range(0, count, 2), range(1, count, 2))
                if adjacent
                else (range(count // 2), range(count // 2, count))
            )
            left, right = ([self.vectors.pick(part, side) for part in state] for side in sides)
            state = self._merge(value.param, value.dtype, left, right)
        return state

    def _merge(
        self, reduction: Reduction, dtype: np.dtype, a: list[Value], b: list[Value]
    ) -> list[Value]:
        return self.vectors.call(reduction.merge_flat, dtype, *a, *b)

    def run_pass(
        self, row_pass: Pass, row: Value, in_group: Value, scalars: dict[Node, Value]
    ) -> States:
        """One pass along one row. Gives the state of each reduction, lane by lane."""
        b, vectors, lanes = self.b, self.vectors, self.tiling.lanes
        steps = [value for value in walk(row_pass.roots, scalars) if value not in scalars]
        leaves = [value for value in steps if value.op in ("input", "index")]

        def one_step(
            given: dict[Node, Value], column: Value, mask: Value | None, states: States
        ) -> States:
            known = dict(given)
            for value in leaves:
                if value.op == "index":
                    known[value] = b.add(
                        vectors.splat(b.trunc(column, I32), lanes), sequence(range(lanes))
                    )
                else:
                    address = self.address(self.inputs[value], row, column)
                    known[value] = vectors.load(address, value.dtype, lanes, mask)
            for value, kept in self.kept.items():
                if row_pass in kept.readers:
                    address = self.address(kept.buffer, in_group, column)
                    known[value] = vectors.load(address, value.dtype, lanes)
            self._prefetch(row_pass, row, column)
            vectors.compute(row_pass.roots, known, lanes, self.fusable)
            for value, kept in self.kept.items():
                if row_pass is kept.writer:
                    vectors.store(self.address(kept.buffer, in_group, column), known[value])
            for output in row_pass.outputs:
                self._write(output, [known[value] for value in output.nodes], row, column, mask)
            return [
                self._absorb(
                    value.param, value.dtype, state, [known[arg] for arg in value.args], mask
                )
                for value, state in zip(row_pass.reductions, states, strict=True)
            ]

        step: Step = functools.partial(one_step, scalars)
        test = next((value for value in steps if _is_position_test(value, scalars)), None)
        if test and self.kernel.width >= _LONG_ROW:
            # A loss treats its label apart. LLVM drops that work where it knows the test to fail.
            elsewhere = scalars | {test: vectors.constant(False, test.dtype, lanes)}
            position = b.extract_element(scalars[test.args[1]], I32(0))
            step = self._by_position(position, step, functools.partial(one_step, elsewhere))
        return self._along_row(step, row_pass.reductions)

    def _by_position(self, position: Value, at_position: Step, elsewhere: Step) -> Step:
        b, lanes = self.b, I32(self.tiling.lanes)

        def step(column: Value, mask: Value | None, states: States) -> States:
            if mask is not None:
                return at_position(column, mask, states)
            is_here = b.icmp_unsigned("<", b.sub(position, b.trunc(column, I32)), lanes)
            with b.if_else(is_here, likely=False) as (here, not_here):
                with here:
                    rare, rare_end = at_position(column, None, states), b.block
                with not_here:
                    usual, usual_end = elsewhere(column, None, states), b.block
            return [
                [b.either((x, rare_end), (y, usual_end)) for x, y in zip(*pair, strict=True)]
                for pair in zip(rare, usual, strict=True)
            ]

        return step

    def _absorb(
        self,
        reduction: Reduction,
        dtype: np.dtype,
        state: list[Value],
        args: list[Value],
        mask: Value | None,
    ) -> list[Value]:
        updated = self._merge(
            reduction, dtype, state, self.vectors.call(reduction.lift, dtype, *args)
        )
        if mask is None:
            return updated
        return [self.b.select(mask, new, old) for new, old in zip(updated, state, strict=True)]

    def _write(
        self, output: Output, values: list[Value], row: Value, column: Value, mask: Value | None
    ) -> None:
        addresses = [
            self.address(buffer, 0 if output.reduction else row, column)
            for buffer in self.outputs[output]
        ]
        if output.reduction:
            dtype = output.dtypes[0]
            state = [self.vectors.load(at, dtype, self.tiling.lanes, mask) for at in addresses]
            values = self._absorb(output.reduction, dtype, state, values, None)
        for address, value in zip(addresses, values, strict=True):
            if output in self.uncached and mask is None:
                self.vectors.store_past_cache(address, value)
            else:
                self.vectors.store(address, value, mask)

    def _prefetch(self, row_pass: Pass, row: Value, column: Value) -> None:
        """Asks for memory early, since the processor's own prefetching stops at each page's end.

        A prefetch beyond the end of an array is harmless.
        """
        pairs = zip(self.inputs.values(), self.kernel.inputs, strict=True)
        reads = [buffer for buffer, kind in pairs if kind.spans_width and kind.spans_rows]
        cached = [out for out in row_pass.outputs if out not in self.uncached]
        writes = [self.outputs[out][0] for out in cached if out.kind is Kind.ELEMENT]
        if sum(x.dtype.itemsize for x in writes) > 2 * sum(x.dtype.itemsize for x in reads):
            writes = []  # The processor does better alone on a stream that is mostly stores.
        if row_pass is not self.kernel.passes[0]:
            reads = []  # The first pass has brought the row into the cache.
        streams = [(buffer, False) for buffer in reads] + [(buffer, True) for buffer in writes]
        for buffer, is_write in streams:
            ahead = _WRITE_AHEAD if is_write else _READ_AHEAD
            for line in range(0, self.tiling.lanes * buffer.dtype.itemsize, CACHE_LINE):
                address = self.b.at(self.address(buffer, row, column), line + ahead)
                self.b.external(
                    "llvm.prefetch.p0", VOID, address, I32(int(is_write)), I32(3), I32(1)
                )

    def _along_row(self, one_step: Step, reductions: Sequence[Node]) -> States:
        """Repeats `one_step` over the row, with a mask on a ragged end."""
        b, lanes = self.b, self.tiling.lanes
        steps, ragged = divmod(self.kernel.width, lanes)
        states = empty = [self._empty(value.param, value.dtype) for value in reductions]

        def repeat(start: int | Value, stop: int | Value, step: int, body: Callable) -> States:
            def nested(flat: Sequence[Value]) -> States:
                parts = iter(flat)
                return [[next(parts) for _ in state] for state in empty]

            def flat_body(column: Value, *flat: Value) -> list[Value]:
                return [part for state in body(column, nested(flat)) for part in state]

            return nested(
                b.loop(start, stop, flat_body, [p for state in empty for p in state], step)
            )

        def chain(start: int | Value, stop: int | Value) -> States:
            return repeat(start, stop, lanes, lambda column, states: one_step(column, None, states))

        def add_chain(start: Value, totals: States) -> States:
            latest = chain(start, b.smaller(b.add(start, I64(span)), I64(steps * lanes)))
            return [
                self._merge(value.param, value.dtype, total, state)
                for value, total, state in zip(reductions, totals, latest, strict=True)
            ]

        span = lanes * max(_LONGEST_CHAIN, math.isqrt(steps))
        if reductions and steps * lanes > span:
            states = repeat(0, steps * lanes, span, add_chain)
        elif steps:
            states = chain(0, steps * lanes)
        if ragged:
            mask = sequence([int(lane < ragged) for lane in range(lanes)], I1)
            states = one_step(as_i64(steps * lanes), mask, states)
        return states
