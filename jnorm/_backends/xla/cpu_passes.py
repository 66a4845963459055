"""The passes on a CPU, where each reduction is one, since the compiler never joins two."""

import functools
import operator
from typing import Any

import jax
from jax import Array, lax

from jnorm._backends.xla.passes import Passes
from jnorm._backends.xla.program import Program
from jnorm._rows.equations import Equation
from jnorm._rows.row import opaque

# XLA's CPU compiler does these as it reduces. It has to store the result of any other step.
_DONE_WHILE_REDUCING = frozenset(
    {"add", "sub", "mul", "div", "neg", "abs", "max", "min", "square", "integer_pow", "round"}
    | {"convert_element_type", "broadcast_in_dim", "reshape", "stop_gradient", "pvary"}
)
_MOST_SLICES = 8
_MOST_STEPS_OVER_SEVERAL_AXES = 3
_REDUCED_DTYPES = frozenset({"float64", "float32", "bfloat16", "int8", "uint8"})


def run(program: Program) -> list[Array]:
    passes = Passes.of(program)
    if not program.saved and not any(x.name == "cond" for x in program.equations):
        return passes.results()  # The compiler can make one loop of such a forward.
    passes.keep(program.merged)
    has_small_operands = not all(map(program.is_whole, program.saved))
    for reader in filter(program.is_reader, program.equations):
        if reader.name == "cond":
            _run_branches(reader, passes)
            continue
        if _is_short_sum(reader, program):
            (terms,) = reader.inputs
            parts = program.listing.compute([terms], passes.known)[terms]
            passes.known[reader.outputs[0]] = functools.reduce(operator.add, parts)
            continue
        _run_reduction(reader, passes)
        if has_small_operands:
            # The later steps would join this reduction, and store their operands at full size.
            passes.hide(reader.outputs)
    return passes.results()


def _run_reduction(reader: Equation, passes: Passes) -> None:
    program = passes.program
    steps = list(filter(program.is_step, passes.equations_for(reader.outputs)))
    stored = [step for step in steps if _is_worth_storing(step, program)]
    passes.keep([y for step in stored for y in _end_of_chain(step, program).outputs])
    # A sum over several axes is slow at steps, most of all if the last axis is short.
    has_several_axes = len(program.row.axes) > 1
    if has_several_axes and program.has_slow_steps:
        passes.keep(reader.outputs)  # It can start from what is stored anyway.
    elif has_several_axes and len(steps) > _MOST_STEPS_OVER_SEVERAL_AXES:
        passes.keep(reader.inputs, passes.sources_of(reader.inputs))
        passes.known |= {terms: opaque(passes.known[terms]) for terms in reader.inputs}
        passes.keep(reader.outputs)
    else:
        passes.keep(reader.outputs, passes.sources_of(reader.outputs))


def _is_short_sum(reader: Equation, program: Program) -> bool:
    """Whether it adds a few large slices, which as a reduction can take forty times as long."""
    if reader.name != "reduce_sum" or reader.params["axes"] != (0,) or program.row.devices > 1:
        return False
    length = program.row.shape[0]
    return isinstance(length, int) and 0 < length <= _MOST_SLICES


def _is_worth_storing(step: Equation, program: Program) -> bool:
    if not _is_done_while_reducing(step):
        return True
    # What follows an exp costs more to repeat than to store, unless it only scales one array.
    joins_arrays = sum(map(program.is_whole, step.inputs)) > 1
    return joins_arrays and len(program.users[step.outputs[0]]) > 1 and program.has_slow_steps


def _is_done_while_reducing(step: Equation) -> bool:
    dtypes = {value.dtype.name for value in step.inputs + step.outputs}
    return step.name in _DONE_WHILE_REDUCING and dtypes <= _REDUCED_DTYPES


def _end_of_chain(step: Equation, program: Program) -> Equation:
    """The last step that can be stored in place of this one, at no further cost."""
    while True:
        value = step.outputs[0]
        users = program.users[value]
        if len(users) != 1 or value in program.results or not program.is_step(users[0]):
            return step
        step = users[0]


def _run_branches(cond: Equation, passes: Passes) -> None:
    """Moves the steps that only a rare branch needs into it."""
    listing = passes.program.listing
    known = listing.compute(passes.sources_of(cond.outputs), passes.known)
    index, *operands = cond.inputs

    def branch(jaxpr: Any) -> list[Array]:
        arrays = listing.compute(operands, known)
        return jax.core.eval_jaxpr(jaxpr, jaxpr.consts, *(arrays[value] for value in operands))

    branches = [functools.partial(branch, jaxpr) for jaxpr in cond.params["branches"]]
    passes.known = known | dict(zip(cond.outputs, lax.switch(known[index], branches), strict=True))
