"""Runs a phase as plain JAX, in the form that suits the platform's compiler."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

from jax import Array

from jnorm._backends.xla import accelerator_passes, cpu_passes, narrow_rows, one_fusion
from jnorm._backends.xla.program import Program
from jnorm._backends.xla.rows import OneFusionRow, XlaRow, row_for
from jnorm._backends.xla.shared_sums import with_shared_sums
from jnorm._rows.op import Values, is_float
from jnorm._transforms import phases, sharding
from jnorm._transforms.call import Call, Slot

Phase = Callable[..., list[Array]]


def with_xla(
    phase: Phase,
    platform: str | None,
    devices: int,
    call: Call,
    results: Sequence[Slot],
    operands: phases.Operands,
) -> list[Array]:
    """`devices` is how many XLA shards the op over."""
    if phase is phases.tangent:
        return sharding.partitioned_by_xla(phase, call, results, operands)
    # One fusion cannot return statistics, so a backward that follows it makes them again.
    drops_statistics = _fits_one_fusion(platform, devices, call) and call.op.can_remake_statistics

    def run(arrange: Callable[[Program], list[Array]], row: XlaRow) -> list[Array]:
        def arranged(call: Call, results: Sequence[Slot], *operands: Values) -> list[Array]:
            program = Program.trace(functools.partial(phase, call, results), operands, row)
            return arrange(with_shared_sums(program))

        row = dataclasses.replace(row, remakes_statistics=drops_statistics)
        return sharding.partitioned_by_xla(arranged, call.on_row(row), results, operands)

    def in_one_fusion() -> list[Array]:
        return run(one_fusion.run, OneFusionRow(call.row.shape, call.row.axes, devices=devices))

    def in_passes() -> list[Array]:
        arrange = functools.partial(accelerator_passes.run, is_gpu=platform == "cuda")
        row = row_for(platform, call.row, devices)
        return run(cpu_passes.run if platform == "cpu" else arrange, row)

    if platform == "cpu" and narrow_rows.fits(call.row, devices):
        return run(Program.as_traced, narrow_rows.NarrowRow(call.row.shape, call.row.axes))
    if drops_statistics and phase is phases.forward and any(slot.is_per_row for slot in results):
        # XLA drops the second form, unless something other than the backward reads the statistics.
        both = zip(results, in_one_fusion(), in_passes(), strict=True)
        return [statistic if slot.is_per_row else elements for slot, elements, statistic in both]
    if is_one_fusion(platform, devices, call, results, operands):
        return in_one_fusion()
    return in_passes()


def is_one_fusion(
    platform: str | None,
    devices: int,
    call: Call,
    results: Sequence[Slot],
    operands: phases.Operands,
) -> bool:
    """Whether XLA makes one kernel of this phase, and of the other phase if there is one."""
    if len(operands) == 1 and not any(slot.is_per_row for slot in results):
        return _fits_one_fusion(platform, devices, call, has_backward=False)
    if not _fits_one_fusion(platform, devices, call):
        return False
    # A backward with a parameter's gradient, or with that of a second array, has several results.
    inputs = [operands[0].get(name) for name in call.inputs]
    arrays = [x for x in inputs if x is None or (is_float(x.dtype) and x.size != 1)]
    has_one_gradient = (
        len(arrays) == 1 and sum(slot.shape == call.row.shape for slot in results) == 1
    )
    return call.op.can_remake_statistics and has_one_gradient


def _fits_one_fusion(
    platform: str | None, devices: int, call: Call, has_backward: bool = True
) -> bool:
    arrays = [output for output in call.outputs if not output.is_per_row]
    if len(arrays) > 1:  # A sum that the backward starts from gets a kernel of its own.
        arrays = [output for output in arrays if output.name not in call.op.saves]
    # An Auto mesh may split the rows between devices. Each pass would then be a collective.
    may_be_split = any(call.split[-1:]) or (devices > 1 and not call.op.needs_two_passes)
    if platform != "cuda" or len(arrays) != 1 or may_be_split or call.op.is_light:
        return False
    # A backward that makes a softmax's statistics again holds two rows.
    holds_two_rows = call.op.needs_two_passes and any(x.is_per_row for x in call.outputs)
    rows_held = 2 if has_backward and holds_two_rows else 1
    takes_float32_means = call.op.takes_means and arrays[0].dtype.itemsize > 2
    return one_fusion.fits(call.row, rows_held, takes_float32_means)
