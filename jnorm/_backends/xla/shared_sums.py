"""Makes a channel norm's four backward sums out of two.

Its scale is the same at every position. So the sum of `dy * scale` over the positions is `scale`
times that of `dy`, which the bias's gradient needs anyway, and likewise with `dy * unit`.
"""

import collections
import functools
import math
from collections.abc import Hashable
from typing import Any

from jax import Array, lax

from jnorm._backends.xla.program import Program
from jnorm._rows.equations import Equation, Value

Factors = collections.Counter[Value]


def with_shared_sums(program: Program) -> Program:
    sums = [x for x in program.equations if x.name == "reduce_sum" and program.is_reader(x)]
    positions = sorted(set(program.row.axes).intersection(*(x.params["axes"] for x in sums)))
    # The sums for statistics are made at several scales on purpose, since some may overflow.
    if not positions or not program.saved or program.row.remakes_statistics:
        return program
    first_like = _first_like(program)

    def factors_of(value: Value) -> Factors:
        if value.source and value.source.name == "mul" and program.is_whole(value):
            return sum(map(factors_of, value.source.inputs), Factors())
        return Factors([first_like[value]])

    factors = {x: factors_of(x.inputs[0]) for x in sums}

    def is_multiple(total: Equation, base: Equation) -> bool:
        extra = factors[total] - factors[base]
        is_constant = all(not x.shape or x.shape[i] == 1 for x in extra for i in positions)
        return factors[base] <= factors[total] and is_constant

    simplest_first = sorted(sums, key=lambda x: factors[x].total())
    bases = {x: next(base for base in simplest_first if is_multiple(x, base)) for x in sums}
    if len(set(bases.values())) == len(sums):
        return program

    def results(known: dict[Value, Any]) -> list[Array]:
        def array(value: Value) -> Array:
            known.update(program.listing.compute([value], known))
            return known[value]

        @functools.cache
        def partial(base: Equation) -> Array:
            terms = array(base.inputs[0])
            # Without the barrier, XLA would join this to each of the sums that follow.
            return lax.optimization_barrier(terms.sum(positions, terms.dtype, keepdims=True))

        for total, base in bases.items():
            extra = (factors[total] - factors[base]).elements()
            terms = math.prod(map(array, extra), start=partial(base))
            known[total.outputs[0]] = lax.reduce_sum(terms, total.params["axes"])
        return list(map(array, program.results))

    return program.rewritten(results)


def _first_like(program: Program) -> dict[Value, Value]:
    """For each value, the first one that the same steps make from the same arrays."""
    first: dict[Hashable, Value] = {}
    like = {
        x: first.setdefault(x if x.literal is None else (repr(x.literal), x.dtype), x)
        for x in program.listing.arrays
    }
    for equation in program.equations:
        key = equation.name, repr(equation.params), *(like[x] for x in equation.inputs)
        for position, value in enumerate(equation.outputs):
            like[value] = first.setdefault((key, position), value)
    return like
