"""Has XLA's GPU compiler make one kernel of every pass over a row.

The compiler looks for a reduction that is broadcast straight back onto its operand, and grows a
kernel from that seed. The kernel has a single result. A release of XLA may change the pattern, so
tests/test_gpu_compiler.py watches it.
"""

import math

from jax import Array, lax

from jnorm._backends.xla.program import Program, is_slow, is_stored
from jnorm._rows.equations import Value
from jnorm._rows.op import is_float
from jnorm._rows.row import ArrayRow

_WIDEST_ROW = 16384  # A wider row does not fit in the registers of a block.
# From this many rows of this width, each sum for a float32 variance gets a kernel of its own.
_MANY_ROWS, _WIDE_ROW = 1 << 16, 1025
_MOST_USES = 3  # With more, the compiler stores a sum of two arrays and makes no one fusion.


def fits(row: ArrayRow, rows_held: int, takes_float32_means: bool) -> bool:
    if row.axes != (len(row.shape) - 1,) or row.named.names:
        return False
    rows, width = math.prod(row.shape[:-1]), row.shape[-1]
    if not isinstance(width, int) or not 1 < width <= _WIDEST_ROW // rows_held:
        return False
    has_many_rows = isinstance(rows, int) and rows >= _MANY_ROWS
    return not (takes_float32_means and has_many_rows and width >= _WIDE_ROW)


def run(program: Program) -> list[Array]:
    """A stored result ends one kernel, and the next starts from it."""
    stored = {equation.outputs[0] for equation in filter(is_stored, program.equations)}
    stored |= {value for value in program.merged if len(program.users[value]) > _MOST_USES}
    seeds = _seeds(program, stored)
    known = program.listing.arrays | program.hidden(program.saved, program.listing.arrays)
    seeded = known | {value: _seeded(known[value]) for value in seeds if value in known}
    for equation in program.equations:
        arrays = equation.run(*(seeded[value] for value in equation.inputs))
        for value, array in zip(equation.outputs, arrays, strict=True):
            known[value] = lax.optimization_barrier(array) if value in stored else array
            seeded[value] = _seeded(known[value]) if value in seeds else known[value]
    return [known[value] for value in program.results]


def _seeds(program: Program, stored: set[Value]) -> set[Value]:
    """One seed where a kernel starts, or after a slow step. More make the compiler give up."""
    floats = {x for x in program.listing.arrays if program.is_whole(x) and is_float(x.dtype)}
    for equation in filter(program.is_step, program.equations):
        if not floats.isdisjoint(equation.inputs):
            floats.update(value for value in equation.outputs if is_float(value.dtype))

    seeds: dict[Value, Value] = {}
    for reader in filter(program.is_reader, program.equations):
        path = [value for value in reader.inputs[:1] if value in floats]
        while path and (source := path[-1].source) and path[-1] not in stored:
            path.append(next(value for value in source.inputs if value in floats))
        if not path or path[-1] in seeds:
            continue
        fork = next((x for x in path if len(program.users[x]) > 1), path[0])
        before = filter(program.is_step, program.listing.needed_for([fork], stored))
        if slow := [value for value in path if value.source and is_slow(value.source)]:
            # The compiler will not repeat a slow step, so the seed goes where the paths part.
            seeds.setdefault(slow[0], fork)
        elif any(map(is_slow, before)):
            # It repeats a gate once, but not twice. So the seed goes on the way to the last sum.
            seeds[fork] = path[max(path.index(fork) - 1, 0)]
        else:
            seeds.setdefault(path[-1], [x for x in path if x.dtype == path[0].dtype][-1])
    return set(seeds.values())


def _seeded(x: Array) -> Array:
    """`x` again, even where it is NaN."""
    return x - (x == x).astype(x.dtype).max(-1, keepdims=True) * 0
