"""Which jobs get a kernel by default.

A kernel must move fewer bytes than plain XLA, spill no registers, and issue no more instructions
than the card can while those bytes move.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jnorm._backends import plan
from jnorm._backends.gpu import occupancy
from jnorm._backends.gpu.card import H100, Card
from jnorm._backends.gpu.instructions import issue_slots
from jnorm._backends.gpu.packing import Packing
from jnorm._backends.gpu.tiling import Style
from jnorm._backends.gpu.values import reads
from jnorm._backends.schedule import Grid, Kernel, Kind, View
from jnorm._rows.graph import Node, Unsupported

# A smaller array stays in the second-level cache, where XLA's extra passes cost little.
_FEWEST_ELEMENTS = 1 << 24
_FEWEST_ROWS_A_MULTIPROCESSOR = 3
_CACHED_BYTES = 25 << 20  # Half of an H100's second-level cache, which is built in two parts.
_INSTRUCTION_MARGIN = 1.03  # Near the limit, the estimate can be this much too low.
Prepare = Callable[[Kernel, Grid, Sequence[View]], tuple[Packing, Sequence[Array]]]


def require_a_win(job: plan.Job, card: Card | None, prepare: Prepare) -> None:
    if card is None:
        raise Unsupported("GPU kernels run by default only on a card that this process can see")
    if card.major == "8":
        raise Unsupported(
            f"GPU kernels run on compute capability {card.capability} only on request"
        )
    if where := _where_xla_is_as_good(job, card):
        raise Unsupported(f"GPU kernels are not expected to beat XLA {where}")

    def check_limits(kernel: Kernel, grid: Grid, operands: Sequence[View]) -> list[Array]:
        packing, arrays = prepare(kernel, grid, operands)
        _require_the_limits(card, packing, arrays)
        return packing.unpack([jnp.zeros(x.shape, x.dtype) for x in packing.result_types])

    def plan_only(arrays: list[Array]) -> list[Array]:
        abstract = dataclasses.replace(job, arrays=dict(zip(job.arrays, arrays, strict=True)))
        return plan.run(abstract, check_limits)

    jax.eval_shape(plan_only, list(job.arrays.values()))


def issue_limit(card: Card, own_bytes: float, xla_bytes: float) -> float:
    """The instructions that fit in the time of a kernel's own bytes on an H100.

    A card with faster memory must also get through them before XLA would have moved its bytes.
    """
    return min(H100.instructions_a_byte * own_bytes, card.instructions_a_byte * xla_bytes)


def bytes_read_again(packing: Packing, blocks_at_once: int) -> int:
    """What the later passes of a streamed kernel no longer find in the cache."""
    kernel = packing.kernel
    once = _bytes_an_element(kernel, kernel.nodes)
    is_cached = once * kernel.width * blocks_at_once <= _CACHED_BYTES
    if is_cached or packing.tiling.style is not Style.STREAMED:
        return 0
    read = sum(_bytes_an_element(kernel, reads(kernel, p)) for p in kernel.passes)
    return (read - once) * packing.elements


def _bytes_around(packing: Packing, operands: Sequence[Array]) -> int:
    """What XLA adds to one read of each operand and one write of each result."""
    kernel, total = packing.kernel, 0
    for spec, operand, packed in zip(kernel.inputs, operands, packing.pack(operands), strict=True):
        if _bytes(packed) != _bytes(operand) or (kernel.rows_are_strided and spec.spans_rows):
            total += 2 * _bytes(packed)  # It writes a copy, which the kernel reads.
    for (kind, dtype), result in zip(packing.results, packing.result_types, strict=True):
        if kind is Kind.COLUMN or dtype == np.bool_ or kernel.rows_are_strided:
            total += 2 * _bytes(result)  # It reads the result back, to add it up or to copy it.
    return total


def _where_xla_is_as_good(job: plan.Job, card: Card) -> str | None:
    if job.is_light:
        return "on work that it can fuse into its neighbours"
    if job.size < _FEWEST_ELEMENTS:
        return "on an array this small"
    if job.size // job.width < _FEWEST_ROWS_A_MULTIPROCESSOR * card.multiprocessors:
        return "on too few rows to fill the card"
    if job.fused_split is None:
        return "unless each row lies in one piece, with parameters that span it"
    return "where it makes one kernel itself" if job.is_one_xla_fusion else None


def _require_the_limits(card: Card, packing: Packing, operands: Sequence[Array]) -> None:
    kernel, tiling, elements = packing.kernel, packing.tiling, packing.elements
    at_once = occupancy.at_once(kernel, tiling, card)
    extra = _bytes_around(packing, operands) + bytes_read_again(packing, at_once)
    saved = _bytes_that_xla_reads_again(kernel) * elements
    if extra >= saved:
        raise Unsupported("GPU kernels are not expected to move fewer bytes than XLA here")
    if occupancy.registers(kernel, tiling) > occupancy.MOST_REGISTERS:
        raise Unsupported("GPU kernels are expected to run out of registers here")
    pairs = zip(packing.results, packing.result_types, strict=True)
    floor = sum(map(_bytes, [*operands, *(x for (kind, _), x in pairs if kind is not Kind.COLUMN)]))
    limit = issue_limit(card, floor, floor + saved) / elements
    if (slots := _INSTRUCTION_MARGIN * issue_slots(kernel, tiling)) > limit:
        raise Unsupported(
            f"GPU kernels would take about {slots:.0f} instructions an element here, "
            f"and the card has time for {limit:.0f}"
        )


def _bytes_that_xla_reads_again(kernel: Kernel) -> int:
    """For each element, at the least. XLA may store one array in place of several that it joins."""
    reductions = [value for row_pass in kernel.passes for value in row_pass.reductions]
    # It finds a peak before it sums below it, and ends any reduction before it uses the result.
    has_peak = any(len(value.param.identity) > 1 for value in reductions)
    again = int(has_peak) + int(len(kernel.passes) > 1)
    reduced = [v for p in kernel.passes if p.reductions for v in reads(kernel, p)]
    sizes = [_bytes_an_element(kernel, [value]) for value in reduced if value.dtype != np.bool_]
    return again * min(filter(None, sizes), default=0)


def _bytes_an_element(kernel: Kernel, nodes: Sequence[Node]) -> int:
    inputs = [kernel.inputs[value.param] for value in nodes if value.op == "input"]
    return sum(x.dtype.itemsize for x in inputs if x.spans_width and x.spans_rows)


def _bytes(array: Any) -> int:
    return array.size * array.dtype.itemsize
