"""The passes on a GPU or a TPU. Each makes all the reductions that wait for the same others."""

import collections
import dataclasses
import math
from collections.abc import Sequence

from jax import Array, lax

from jnorm._backends.xla import long_sums
from jnorm._backends.xla.passes import Passes
from jnorm._backends.xla.program import Program, is_array, is_slow, is_stored
from jnorm._backends.xla.rows import ColumnRow
from jnorm._rows.equations import Equation, Value

_COLUMN_SUMS_IN_A_KERNEL = 2  # XLA's GPU compiler has shared memory for no more.
_MOST_SUMS_THAT_REPEAT_A_STEP = 5  # With more, it stores even a cheap one where rows are many.

Group = list[Value]  # What one pass makes.


def run(program: Program, is_gpu: bool) -> list[Array]:
    passes = Passes.of(_with_sums_in_pieces(program) if is_gpu else program)
    # A backward makes these as its forward did, so that XLA can keep them from there.
    passes.keep(program.merged)
    groups, surplus = _rounds(program), []
    if is_gpu and program.saved:
        surplus = _share_out_column_sums(groups, passes)

    stored, saved = list(program.merged), program.saved
    if isinstance(program.row, ColumnRow):
        # An activation's backward reads the same array, and can then share a kernel with the sums.
        saved = [value for value in saved if not program.is_whole(value)]
    done: set[Equation] = set()
    for wanted in groups + surplus:
        equations, sources = passes.equations_for(wanted), passes.sources_of(wanted)
        hidden = [x for x in sources if x in saved or x in stored]
        # Hiding an input keeps XLA from fusing its producer, which is seldom worth it.
        if wanted in surplus or any(map(is_slow, done.intersection(equations))):
            hidden = list(filter(is_array, sources))
        apart = []
        if not _is_partial_read(wanted):
            done.update(equations)
            stored += [equation.outputs[0] for equation in filter(is_stored, equations)]
            if is_gpu and _would_store_a_step(wanted, passes):
                apart = [x for x in sources if is_array(x) and not program.is_whole(x)]
        passes.keep([*wanted, *stored], hidden, apart)
    return passes.results()


def _with_sums_in_pieces(program: Program) -> Program:
    row = program.row
    blocks = long_sums.BACKWARD_BLOCKS if program.saved else long_sums.FORWARD_BLOCKS

    def reduce_sum(terms: Array, axes: Sequence[int], **_: object) -> list[Array]:
        is_of_parameter = terms.shape == row.shape and set(axes).isdisjoint(row.axes)
        length = math.prod(terms.shape[axis] for axis in axes)
        if is_of_parameter and long_sums.is_cut_by_xla(length, row.devices):
            # Cut the compiler's way, the sum shares a kernel with more of the steps.
            return [lax.reduce_sum(terms, axes)]
        return [long_sums.sum_in_pieces(terms, axes, row.devices, blocks)]

    listing = dataclasses.replace(program.listing, rules={"reduce_sum": reduce_sum})
    return dataclasses.replace(program, listing=listing)


def _is_partial_read(wanted: Group) -> bool:
    return any(x.source and x.source.name in ("slice", "reshape") for x in wanted)


def _rounds(program: Program) -> list[Group]:
    """The passes, with each value in the latest one that it can be in."""
    # A stored gradient gets a pass of its own, so that it can share one with sums down the columns.
    is_separate = program.saved and not isinstance(program.row, ColumnRow)
    read_back = {x for x in program.results if is_separate and x.source and is_stored(x.source)}
    rounds_after: dict[Value, int] = collections.defaultdict(int)
    rounds: dict[int, Group] = collections.defaultdict(list)
    rounds[0] = [x for x in program.results if program.is_whole(x) and x not in read_back]
    for equation in reversed(program.equations):
        after = max(rounds_after[value] for value in equation.outputs)
        if program.is_reader(equation) or equation.outputs[0] in read_back:
            rounds[after] += equation.outputs
        is_in_a_pass = program.is_step(equation) or program.is_reader(equation)
        for value in equation.inputs:
            is_made_earlier = is_in_a_pass and (value in read_back or not program.is_whole(value))
            rounds_after[value] = max(rounds_after[value], after + 1 if is_made_earlier else after)
    return [rounds[after] for after in range(max(rounds), -1, -1)]


def _share_out_column_sums(groups: list[Group], passes: Passes) -> list[Group]:
    """Moves the parameters' gradients into passes with room, and gives passes for the others."""
    program, count = passes.program, _COLUMN_SUMS_IN_A_KERNEL
    lengths = {x: length for x in groups[-1] if (length := _column_length(x, program))}
    groups[-1] = [value for value in groups[-1] if value not in lengths]
    sums = [value for value, length in lengths.items() if length >= long_sums.WARP]
    # The sums that need the most arrays gain the most from sharing a pass.
    sums.sort(key=lambda value: -len(passes.arrays_read([value])))
    for group in groups[:-1]:
        if written := {value.source for value in group if program.is_whole(value)}:
            ready = [x for x in sums if written.isdisjoint(program.listing.needed_for([x]))]
            group += ready[:count]
            sums = [value for value in sums if value not in group]
    groups[-1] += sums[:count]
    short = [[value] for value, length in lengths.items() if length < long_sums.WARP]
    return [sums[start : start + count] for start in range(count, len(sums), count)] + short


def _column_length(value: Value, program: Program) -> float:
    """How many terms each element of a sum down the columns has. Any other value gives 0."""
    if not value.source or value.source.name != "reduce_sum":
        return 0
    shape, axes = program.row.shape, value.source.params["axes"]
    length = math.prod(shape[axis] for axis in axes)
    return 0 if len(shape) - 1 in axes else length if isinstance(length, int) else math.inf


def _would_store_a_step(wanted: Sequence[Value], passes: Passes) -> bool:
    """Whether sums share a step that the GPU compiler thinks cheaper to store than to repeat.

    It decides before it joins the sums in one kernel, where they read their sources only once.
    """
    writes = any(map(is_stored, passes.equations_for(wanted)))
    if writes or any(map(passes.program.is_whole, wanted)):
        return False
    if len(wanted) > _MOST_SUMS_THAT_REPEAT_A_STEP:
        return True

    def costs_more_than_its_result(step: Equation) -> bool:
        bytes_read = sum(x.dtype.itemsize for x in passes.arrays_read(step.outputs))
        return is_slow(step) or bytes_read > max(4, step.outputs[0].dtype.itemsize)

    sums = [value for value in wanted if len(passes.arrays_read([value])) > 1]
    uses = collections.Counter(step for value in sums for step in passes.equations_for([value]))
    return any(costs_more_than_its_result(step) for step, count in uses.items() if count > 1)
