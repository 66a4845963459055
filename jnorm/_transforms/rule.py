"""Ties an op's forward and backward together with `jax.custom_vjp`, and keeps forward mode."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike

from jnorm._arguments.checks import AxisName, Checks
from jnorm._rows.op import RowOp, Values, mixed_dtypes_allowed
from jnorm._rows.row import ArrayRow, NamedAxes
from jnorm._rows.varying import vary, varying_axes
from jnorm._transforms import phases, sharding
from jnorm._transforms.call import Call, Implementation, Slot
from jnorm._transforms.primitives import bind, differentiates_forward


def promoted(*dtypes: DTypeLike | Array) -> np.dtype:
    """The dtype of a sum or product."""
    with mixed_dtypes_allowed():
        return jnp.result_type(*dtypes)


def working_dtype(*dtypes: DTypeLike | None) -> np.dtype:
    """The dtype of sums and statistics: float64 if any of `dtypes` is, else float32."""
    is_double = any(dtype is not None and np.dtype(dtype) == np.float64 for dtype in dtypes)
    return np.dtype(np.float64 if is_double else np.float32)


def apply(
    check: Checks,
    op: RowOp,
    inputs: Mapping[str, Array | None],
    axes: Sequence[int],
    dtype: np.dtype,
    axis_name: AxisName | None = None,
    implementation: Implementation = None,
    result_dtypes: Mapping[str, np.dtype] | None = None,
) -> Values:
    """Runs `op` over `axes` of the inputs, under any JAX transformation and sharding.

    Args:
        check: Holds the public function's name, for messages.
        op: The maths.
        inputs: Arrays that broadcast to the shape of the first. A `None` is left out.
        axes: The axes of a row, in increasing order.
        dtype: The working dtype.
        axis_name: As in the public functions.
        implementation: As in the public functions.
        result_dtypes: The outputs that are rounded to another dtype than the working one.

    Returns:
        The outputs by name. Those with a value for each row keep `axes` with size 1.
    """
    check.implementation(implementation)

    def on_shard(arrays: Values, named: NamedAxes) -> tuple[Values, Values]:
        row = ArrayRow(
            jnp.broadcast_shapes(*(x.shape for x in arrays.values())), tuple(axes), named
        )
        input_types = tuple((name, x.dtype) for name, x in arrays.items())
        types = tuple(
            output._replace(dtype=(result_dtypes or {}).get(output.name, output.dtype))
            for output in op.output_types(input_types, dtype)
        )
        split = tuple(sharding.explicit_split([jax.typeof(x) for x in arrays.values()]))
        call = Call(check.function, op, row, dtype, tuple(arrays), types, implementation, split)
        varying = varying_axes(list(arrays.values())) | sharding.mesh_axes(named)

        def on_every_device(x: Array) -> Array:
            # JAX transposes this into the sum over devices that a parameter's gradient needs.
            is_parameter = x.shape != row.shape and varying_axes([x]) != varying
            return vary(sharding.widen(x) if is_parameter else x, varying)

        outputs = bind(phases.forward, call, call.slots, jax.tree.map(on_every_device, arrays))
        return (
            {slot.name: outputs[slot.name] for slot in call.slots if not slot.is_per_row},
            {slot.name: outputs[slot.name] for slot in call.slots if slot.is_per_row},
        )

    named = check.named_axes(axis_name)
    return sharding.on_each_shard(on_shard, inputs, axes, named, only_if_hinted=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_backward(call: Call, inputs: Values) -> Values:
    return bind(phases.forward, call, call.slots, inputs)


@jax.tree_util.register_static
class _Wanted(tuple[Slot, ...]):
    """The gradients that somebody asked for. Static, so it adds nothing to the residuals."""


def _forward_rule(call: Call, primals: dict[str, Any]) -> Any:
    inputs = {name: primal.value for name, primal in primals.items()}
    results = bind(phases.forward, call, call.slots, inputs)
    saved = {name: x for name, x in (inputs | results).items() if name in call.op.saves}
    moving = {name: x for name, x in inputs.items() if primals[name].perturbed}
    return results, (saved, _Wanted(phases.slots_of(moving)), dict.fromkeys(inputs))


def _backward_rule(call: Call, residuals: Any, cotangents: Values) -> Any:
    saved, wanted, no_gradients = residuals
    named, varying = call.row.named, sharding.mesh_axes(call.row.named)
    given = {}
    for slot in call.slots:
        cotangent = cotangents[slot.name]
        if slot.name not in call.op.constants and not isinstance(cotangent, SymbolicZero):
            given[slot.name] = (
                _on_each_part(cotangent, named) if slot.is_per_row and named.names else cotangent
            )
    saved = {name: vary(x, varying) for name, x in saved.items()}
    gradients = bind(phases.backward, call, tuple(wanted), saved, given) if given else {}
    return (no_gradients | gradients,)


def _on_each_part(cotangent: Array, named: NamedAxes) -> Array:
    """Hands a row's cotangent to every device that holds part of the row, as JAX does for psum."""
    local = vary(jnp.zeros_like(cotangent), sharding.mesh_axes(named))
    return jax.linear_transpose(lambda x: named.join(lax.psum, x), local)(cotangent)[0]


_with_backward.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)


@differentiates_forward
def _tangent_rule(call: Call, inputs: Values, tangents: Values) -> tuple[Values, Values]:
    """A `custom_vjp` alone has no forward mode, so transpose its backward.

    This is the primitive's own rule. JAX 0.10 drops a `custom_jvp` when it splits a `scan`.
    """

    def of_moving(values: Values) -> tuple[Values, Values]:
        results = _with_backward(call, inputs | values)
        return {name: x for name, x in results.items() if name not in call.op.constants}, results

    # Leaving out the other inputs keeps their gradients uncomputed.
    moving = {name: inputs[name] for name in tangents}
    smooth, pull, results = jax.vjp(of_moving, moving, has_aux=True)
    return results, jax.linear_transpose(pull, smooth)((tangents,))[0]
