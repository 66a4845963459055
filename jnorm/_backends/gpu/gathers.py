"""Turns `Row.pick` into a gather before the kernel, which spares a comparison for each element."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jnorm._backends.schedule import Input, Kernel
from jnorm._rows.graph import Node, as_inputs, constant, input_node, node, substitute, walk
from jnorm._rows.reductions import SUM


def with_gathers(kernel: Kernel, operands: Sequence[Array]) -> tuple[Kernel, list[Array]]:
    """The kernel computes the picked value from the gathered elements, as it does for any other."""
    arrays, inputs, picks = as_inputs(operands), list(kernel.inputs), {}
    for total in kernel.nodes:
        if not (pick := _as_pick(kernel, total)):
            continue
        position, value = pick
        elements = {node("index", (), np.int32): position}
        for leaf in walk([value]):
            if leaf.op == "input" and leaf not in kernel.per_row:
                spans_rows = inputs[leaf.param].spans_rows or inputs[position.param].spans_rows
                elements[leaf] = input_node(len(inputs), leaf.dtype)
                inputs.append(Input(leaf.dtype, spans_width=False, spans_rows=spans_rows))
                found = jnp.take_along_axis(arrays[leaf], arrays[position], -1, mode="clip")
                arrays[elements[leaf]] = found
        bounds = {"ge": constant(0, np.int32), "lt": constant(kernel.width, np.int32)}
        is_inside = node("and", [node(op, [position, n], bool) for op, n in bounds.items()], bool)
        choices = constant(0, value.dtype), *substitute([value], elements)
        picks[total] = node("select_n", [is_inside, *choices], value.dtype)
    outputs = [
        dataclasses.replace(output, nodes=tuple(substitute(output.nodes, picks)))
        for output in kernel.outputs
    ]
    gathered = dataclasses.replace(kernel, inputs=tuple(inputs), outputs=tuple(outputs))
    return gathered, list(arrays.values())


def _as_pick(kernel: Kernel, total: Node) -> tuple[Node, Node] | None:
    """The position and the value, if `total` is `sum(where(index == position, value, -0.0))`."""
    if total.op != "part" or total.args[0].param is not SUM:
        return None
    (chosen,) = total.args[0].args
    if chosen.op != "select_n" or chosen.args[0].op != "eq":
        return None
    condition, otherwise, value = chosen.args
    index, position = condition.args
    is_pick = index.op == "index" and otherwise is constant(-0.0, value.dtype)
    is_given = position.op == "input" and position in kernel.per_row
    waits = any(step.op == "reduce" for step in walk([value]))
    return (position, value) if is_pick and is_given and not waits else None
