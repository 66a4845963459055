"""Estimates the instructions of a kernel's machine code, from its graph and its tiling.

Nothing has been compiled when this is needed. The numbers here are fitted to what `ptxas` makes,
and tests/test_gpu_machine_code.py checks the choices that follow from them.
"""

import collections
import functools
from collections.abc import Container, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jnorm._backends.gpu import elementary
from jnorm._backends.gpu.tiling import THREADS, WARP, Style, Tiling, column_sums
from jnorm._backends.gpu.values import elementwise, reads, words
from jnorm._backends.schedule import Kernel, Kind, Pass
from jnorm._rows.graph import Node, node, walk
from jnorm._rows.reductions import Reduction
from jnorm._rows.tracing import inline, trace

SPECIAL_SLOTS = 8  # The unit for exp, log, roots and reciprocals takes an eighth of the lanes.
_FREE = "constant", "input", "state", "part", "reduce", "bitcast", "pinned", "neg", "abs", "not"
_COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"
# The instructions that each of these takes, of which one goes to the special unit.
_SPECIAL = {"exp": 2, "exp2": 1, "log": 2, "sqrt": 4, "rsqrt": 4, "reciprocal": 1, "div": 8}
_SPECIAL |= {"round_to_even": 1, "truncate": 1, "quotient": 24, "remainder": 24}
# Joining a row's lanes takes a shuffle and an operation a step, and shared memory between warps.
_FOLD_INSTRUCTIONS = {8: 6, WARP: 10, THREADS: 20}
_TILE_INSTRUCTIONS = 30  # To find a tile and its addresses.


class _Count(NamedTuple):
    instructions: float
    special: float


def issue_slots(kernel: Kernel, tiling: Tiling) -> float:
    """Instructions an element, or what the special ones are worth if that is more."""
    is_streamed, chunks = tiling.style is Style.STREAMED, tiling.chunks
    first, later = (_element_count(kernel, is_streamed, merges) for merges in (is_streamed, True))
    lanes, by_row, folds = _row_counts(kernel)
    elements, special = (
        tiling.thread_elements * (one + (chunks - 1) * other + last)
        for one, other, last in zip(first, later, lanes, strict=True)
    )
    thread_rows = tiling.tile_rows * tiling.row_threads // THREADS
    rows = thread_rows * (by_row + folds * _FOLD_INSTRUCTIONS[tiling.row_threads])
    total = elements + rows + chunks * _memory_instructions(kernel, tiling) + _TILE_INSTRUCTIONS
    return max(total, SPECIAL_SLOTS * special) * THREADS / (tiling.tile_rows * tiling.width)


def _memory_instructions(kernel: Kernel, tiling: Tiling) -> float:
    """The loads, stores and barriers of one chunk, over all the passes."""
    loaded = [value for row_pass in kernel.passes for value in reads(kernel, row_pass)]
    stored = [output.nodes[0] for output in kernel.outputs if output.kind is Kind.ELEMENT]
    sums = column_sums(kernel) if tiling.style is Style.STREAMED else 0
    sizes = list(map(words, (*(loaded if tiling.style is Style.STREAMED else {*loaded}), *stored)))
    accesses = sum(max(1 / tiling.vector, size / 4) for size in sizes + [1] * 2 * sums)
    return tiling.thread_elements * accesses + 2 * (len(stored) + sums) + len(sizes)


@functools.lru_cache(maxsize=1024)
def _element_count(kernel: Kernel, is_streamed: bool, merges: bool) -> _Count:
    """The arithmetic for one element. Only a streamed row computes a value again in each pass."""

    def results(row_pass: Pass) -> list[Node]:
        found: list[Node] = []
        for output in row_pass.outputs:
            found += _merged(output.reduction, output.nodes) if output.reduction else output.nodes
        for value in row_pass.reductions:
            found += _merged(value.param, value.args) if merges else value.args
        return found

    groups = [results(row_pass) for row_pass in kernel.passes]
    if not is_streamed:
        groups = [[value for group in groups for value in group]]
    counts = [_count(elementwise(kernel, group), group, kernel.per_row) for group in groups]
    return _Count(sum(x.instructions for x in counts), sum(x.special for x in counts))


def _state(reduction: Reduction, args: Sequence[Node]) -> list[Node]:
    return [node("state", (), args[0].dtype, (*args, i)) for i in range(len(reduction.identity))]


def _merged(reduction: Reduction, args: Sequence[Node]) -> list[Node]:
    return inline(reduction.merge_flat, _state(reduction, args) + inline(reduction.lift, args))


@functools.lru_cache(maxsize=1024)
def _row_counts(kernel: Kernel) -> tuple[_Count, float, int]:
    """To finish a row: the work for each lane of a piece, that for the row, and the folds."""
    joined = [
        part
        for value in kernel.nodes
        if value.op == "reduce"
        for part in inline(elementary.combination(value.param), _state(value.param, value.args))
    ]
    lanes: list[Node] = []
    for value in walk(joined):
        if value.op == "state" or (value.op != "reduce" and set(value.args) & set(lanes)):
            lanes.append(value)
    by_row = [value for value in walk(joined) if value not in lanes] + list(kernel.per_row)
    folds = sum(value.op == "reduce" for value in walk(joined))
    instructions, special = _count(lanes, (), by_row)
    # Each value that a row reads or writes takes an address and an access.
    stored = sum(output.kind is Kind.ROW for output in kernel.outputs)
    accesses = 4 * stored + 2 * sum(not x.spans_width for x in kernel.inputs)
    return (
        _Count(instructions + folds, special),
        _count(by_row, (), ()).instructions + accesses,
        folds,
    )


def _count(nodes: Sequence[Node], results: Sequence[Node], per_row: Container[Node]) -> _Count:
    users = collections.defaultdict(list, {value: ["result"] for value in results})
    for value in nodes:
        for arg in value.args:
            users[arg].append(value.op)
    fused = set()
    for value in nodes:
        if value.op in ("add", "sub"):
            # One product becomes part of each sum, and is free unless something else needs it.
            products = [x for x in value.args if x.op == "mul" and len(users[x]) == 1]
            fused.update(products[:1])
    counts = [_count_of(value, per_row) for value in nodes if value not in fused]
    return _Count(sum(x.instructions for x in counts), sum(x.special for x in counts))


def _count_of(value: Node, per_row: Container[Node]) -> _Count:
    if value.op == "input" and value.dtype == np.bool_:  # It is read as an integer.
        return _Count(2, 0)
    if value.op in ("and", "or") and any(arg.op in _COMPARISONS for arg in value.args):
        return _Count(0, 0)  # A comparison takes another condition along.
    if value.op in _FREE:
        return _Count(0, 0)
    if formula := elementary.replacement(value):
        results = trace(formula, tuple(arg.dtype for arg in value.args))
        return _count(walk(results), results, ())
    if value.op == "div" and value.args[1] in per_row:  # The reciprocal is made once for the row.
        return _Count(2, 0)
    if value.op in _SPECIAL:
        return _Count(_SPECIAL[value.op], 1)
    if value.op == "convert" and value.args[0].dtype == jnp.bfloat16:
        return _Count(1.5, 0)
    # One instruction rounds two floats to 16 bits.
    return _Count(0.5 if value.op == "convert" and value.dtype.itemsize == 2 else 1, 0)
