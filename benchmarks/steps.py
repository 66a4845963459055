"""Turns a JAX function into the step that is timed, and inspects that step."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jnorm
from benchmarks.case import FORWARD, Arrays, differentiable, floats_of


def forward_with_pullback(function: Callable[..., Any], operands: Arrays) -> tuple[Any, Any]:
    def of_varied(varied: Arrays) -> tuple[Any, Any]:
        outputs = function(**operands | varied)
        return floats_of(outputs), outputs

    _, pullback, outputs = jax.vjp(of_varied, differentiable(operands), has_aux=True)
    return outputs, pullback


def jitted_step(function: Callable[..., Any], phase: str) -> Any:
    """A jitted function of the operands and the cotangent: the outputs, then any gradients."""

    def step(operands: Arrays, cotangent: Any) -> Any:
        if phase == FORWARD:
            return function(**operands)
        outputs, pullback = forward_with_pullback(function, operands)
        # The rest of a model stands here, and keeps XLA from fusing the two halves.
        outputs, cotangent = jax.lax.optimization_barrier((outputs, cotangent))
        return outputs, pullback(cotangent)

    return jax.jit(step)


def memory(step: Any, *args: Any) -> dict[str, int]:
    """What the compiler sets aside for a jitted step. The peak includes inputs and outputs."""
    sizes = step.lower(*args).compile().memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    temporary = sizes.temp_size_in_bytes
    return {"temporary_bytes": temporary, "peak_bytes": held + temporary}


def implementations(step: Any, *args: Any) -> list[str]:
    """For each distinct phase of each jnorm op in a jitted step, "kernel" or "xla"."""
    return [row.implementation for row in jnorm.explain(step, *args)]


def largest_error(results: Any, expected: Any) -> float:
    """The largest difference in any array, as a share of that array's largest expected value."""
    errors = []
    for result, target in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        if result.shape != target.shape:
            return np.inf
        errors.append(_error(result, target))
    return float(np.max(errors))


@jax.jit
def _error(result: jax.Array, target: jax.Array) -> jax.Array:
    result, target = result.astype(jnp.float32), target.astype(jnp.float32)
    difference = jnp.abs(result - target)
    # XLA's maximum on a CPU can pass over a NaN.
    return jnp.where(jnp.isnan(difference), jnp.inf, difference).max() / jnp.abs(target).max()
