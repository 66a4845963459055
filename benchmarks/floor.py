"""The floor: a step that reads and writes the arrays that an op must, and only adds them."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jnorm
from benchmarks.case import OPS, Arrays, Case, differentiable
from benchmarks.timing import Contestant


def traffic(case: Case, operands: Arrays, outputs: Any, cotangents: Any) -> list[tuple[Any, Any]]:
    """The large arrays that the forward reads and writes, and then those of any backward."""
    shape = operands[OPS[case.op].operands[0]].shape

    def large(*trees: Any) -> list[Any]:
        return [x for x in jax.tree.leaves(trees) if x.shape == shape]

    inputs, mask = large([operands[name] for name in OPS[case.op].operands]), operands.get("where")
    forward = large(inputs, mask), large(outputs)
    if cotangents is None:
        return [forward]
    saved = inputs[: OPS[case.op].rereads]
    return [forward, (large(saved, mask, cotangents), large(differentiable(operands)))]


def contestants(case: Case, operands: Arrays, outputs: Any, cotangents: Any) -> list[Contestant]:
    """The traffic through XLA and, on a CPU, through jnorm's loops. The faster is the floor."""

    def contestant(move: Any) -> Contestant:
        def step(arrays: Any, _: Any) -> list[list[Array]]:
            results = []
            for half in range(1 if cotangents is None else 2):
                reads, writes = traffic(case, arrays[0], outputs, arrays[1])[half]
                mover = move if reads else _move  # A kernel would first make an array to read.
                results.append(mover(arrays[2], reads, [(x.shape, x.dtype) for x in writes]))
                results, arrays = jax.lax.optimization_barrier((results, arrays))
            return results

        arrays = operands, cotangents, jnp.float32(1)
        # Each call writes over the last one's results, so that the floor has no page faults.
        compiled = jax.jit(step, donate_argnums=1, keep_unused=True)
        latest = [jax.tree.map(jnp.zeros_like, jax.eval_shape(step, arrays, None))]

        def call() -> Any:
            latest.append(compiled(arrays, latest.pop()))
            return latest[0]

        return Contestant(call)

    if jax.default_backend() != "cpu":
        return [contestant(_move)]
    return [contestant(_move), contestant(jnorm.fuse(_move, implementation="kernel"))]


def _move(start: Array, reads: Sequence[Array], writes: Sequence[Any]) -> list[Array]:
    total = functools.reduce(operator.add, [x.astype(jnp.float32) for x in reads], start)
    if not writes:
        return [total.sum(-1)]
    return [
        jnp.broadcast_to((total + i).astype(x), shape) for i, (shape, x) in enumerate(writes, 1)
    ]
