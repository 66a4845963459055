"""What the forward, the backward and the tangent of a call compute, with XLA or with kernels."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jnorm._backends.layout import Target
from jnorm._backends.plan import Job
from jnorm._rows import graph, tracing
from jnorm._rows.op import RowOp, Values, is_float, mixed_dtypes_allowed, multiplied_out
from jnorm._rows.reductions import SUM
from jnorm._rows.row import ArrayRow, Row, summed_axes
from jnorm._rows.varying import vary, varying_axes
from jnorm._transforms.call import Call, Slot

# The forward takes (inputs,), the backward (saved, cotangents) and the tangent (saved, tangents).
Operands = tuple[Values, ...]


def _run_op(op: RowOp, working_dtype: np.dtype, row: Row, operands: Operands) -> Values:
    """The forward's outputs, or each element's terms of the backward's gradients."""
    wide = jax.tree.map(lambda x: x.astype(working_dtype) if is_float(x.dtype) else x, operands)
    with mixed_dtypes_allowed():
        if len(wide) == 1:
            elements, per_row = op.forward(row, **wide[0])
            return elements | per_row
        saved, cotangents = wide
        backward = op.backward_afresh if row.remakes_statistics else op.backward
        gradients = backward(row, cotangents, **saved)
        return {name: multiplied_out(gradient) for name, gradient in gradients.items()}


def forward(call: Call, results: Sequence[Slot], inputs: Values) -> list[Array]:
    outputs = _run_op(call.op, call.working_dtype, call.row, (inputs,))
    return [jnp.broadcast_to(outputs[x.name].astype(x.dtype), x.shape) for x in results]


def backward(call: Call, results: Sequence[Slot], saved: Values, cotangents: Values) -> list[Array]:
    if call.row.remakes_statistics:
        statistics = {output.name for output in call.outputs if output.is_per_row}
        saved = {name: x for name, x in saved.items() if name not in statistics}
    terms = _run_op(call.op, call.working_dtype, call.row, (saved, cotangents))

    def summed(slot: Slot) -> Array:
        term, axes = terms[slot.name], summed_axes(call.row.shape, slot.shape)
        total = jnp.broadcast_to(term, call.row.shape)
        if term.shape == call.row.reduced_shape and set(call.row.axes) <= set(axes):
            # XLA would add up a row's equal terms one by one, and lose digits.
            total = term * ArrayRow(call.row.shape, call.row.axes).width(term.dtype)
        return (total.sum(axes, keepdims=True) if axes else total).astype(slot.dtype)

    return [summed(slot) for slot in results]


def tangent(call: Call, results: Sequence[Slot], saved: Values, tangents: Values) -> list[Array]:
    """Forward mode is the backward, transposed."""
    inputs = slots_of(tangents)
    varying = tuple(varying_axes([*saved.values(), *tangents.values()]))
    examples = [vary(jnp.zeros(slot.shape, slot.dtype), varying) for slot in results]

    def pull(cotangents: list[Array]) -> list[Array]:
        named = {slot.name: value for slot, value in zip(results, cotangents, strict=True)}
        return backward(call, inputs, saved, named)

    return jax.linear_transpose(pull, examples)(list(tangents.values()))[0]


def slots_of(values: dict[str, Any]) -> tuple[Slot, ...]:
    return tuple(Slot(name, value.shape, value.dtype) for name, value in values.items())


def kernel_job(call: Call, results: Sequence[Slot], operands: Operands) -> Job:
    """The forward or the backward, as work for a kernel. Sums are left in the working dtype."""
    is_forward, nodes = len(operands) == 1, _graphs(call, operands)

    def target(slot: Slot) -> Target:
        if is_forward or slot.shape == call.row.shape:
            return Target((graph.node("convert", [nodes[slot.name]], slot.dtype),), slot.shape)
        return Target((nodes[slot.name],), slot.shape, SUM)

    arrays = graph.as_inputs(jax.tree.leaves(operands))
    return Job(call.row, arrays, [target(slot) for slot in results], call.op.is_light)


def _graphs(call: Call, operands: Operands) -> Any:
    leaves, tree = jax.tree.flatten(operands)
    row = tracing.TracedRow(call.row.can_branch)
    return _trace_op(call.op, call.working_dtype, row, tree, tuple(leaf.dtype for leaf in leaves))


@functools.lru_cache(maxsize=1024)
def _trace_op(
    op: RowOp, working_dtype: np.dtype, row: Row, tree: Any, dtypes: tuple[np.dtype, ...]
) -> Any:
    return tracing.trace_tree(
        lambda *leaves: _run_op(op, working_dtype, row, tree.unflatten(leaves)),
        dtypes,
    )
