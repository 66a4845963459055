"""Checks the values of one case's contestants, then times them beside the floor."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import floor, gpu_peers, interfaces, steps
from benchmarks.case import BOTH, OPS, Arrays, Case, floats_of, normal
from benchmarks.recipes import RECIPES
from benchmarks.run import Row, Run
from benchmarks.timing import Contestant, race

_TOLERANCES = {"float32": 1e-3, "uint8": 1e-5, "float16": 1e-2, "bfloat16": 5e-2}
# A GPU's float32 matrix products keep ten bits.
MATMUL_TOLERANCE = 1e-2
# A value next to a tie may be quantized either way.
_ONE_STEP = {"int8_norm": 1.01 / 127, "float8_norm": 32.1 / 448}


class WrongValues(Exception):
    """jnorm disagrees with the reference, so its time would mean nothing."""


def check(run: Run, case: str, name: str, error: float, tolerance: float) -> None:
    """Stops the run for jnorm. An inaccurate peer is still timed, with a note."""
    if not error <= tolerance:
        problem = f"{name} is off by {error:.2g} of the largest value in {case}."
        if name.startswith("jnorm"):
            raise WrongValues(problem)
        run.note(problem)


def measure(run: Run, case: Case) -> Iterator[Row]:
    if case.interface == "nnx" and not run.optional("flax.nnx"):
        return
    functions = interfaces.jax_functions(case) | _tokamax(run, case)
    rng = np.random.default_rng(0)
    operands = case.operands(rng)
    outputs = jax.eval_shape(functions["jnorm"], **operands)
    for phase in (phase for phase in case.phases if phase in run.phases):
        draw = jax.tree.map(functools.partial(normal, rng), floats_of(outputs))
        if case.op == "residual_batch_norm":  # At the ReLU's kink, either slope is right.
            draw = jnp.where(functions["jax"](**operands) > 0.1, draw, 0)
        args = operands, draw if phase == BOTH else None
        row: Row = {**case.describe(), "phase": phase}
        yield row | _race_phase(run, case, phase, functions, args)


def _race_phase(
    run: Run, case: Case, phase: str, functions: dict[str, Any], args: tuple[Arrays, Any]
) -> Row:
    jitted = {name: steps.jitted_step(function, phase) for name, function in functions.items()}
    expected = _expected(case, jitted["jax"], args)
    entries = {name: Contestant(functools.partial(step, *args)) for name, step in jitted.items()}
    if case.interface == "eager":
        for name in ("jnorm", "jax"):
            entries[f"{name}-eager"] = Contestant(functools.partial(functions[name], **args[0]))
    entries = run.chosen(entries)
    values = {name: entry.call for name, entry in entries.items()}
    for name, entry, as_arrays in _torch_entries(run, case, phase, args):
        entries[name], values[name] = entry, as_arrays

    facts: dict[str, dict[str, Any]] = {}
    has_matmul = case.op == "linear_cross_entropy"
    tolerance = max(_TOLERANCES[case.dtype], MATMUL_TOLERANCE if has_matmul else 0)
    tolerance = max(tolerance, _ONE_STEP.get(case.op, 0))
    for name, compute in values.items():
        facts[name] = {"error": steps.largest_error(compute(), expected)}
        check(run, f"{case.name}, {phase}", name, facts[name]["error"], tolerance)
        if name in jitted:
            facts[name] |= steps.memory(jitted[name], *args)
    del expected

    # Memory does not bound a matrix product, and a tiny array times only the dispatch.
    if "floor" in run.contestants and not has_matmul and math.prod(case.shape) >= 2**18:
        outputs = jax.eval_shape(functions["jax"], **args[0])
        movers = floor.contestants(case, args[0], outputs, args[1])
        entries |= {f"floor {i}": mover for i, mover in enumerate(movers)}
    times = race(entries, run.rounds)
    floors = [timed["seconds"] for name, timed in times.items() if name not in facts]
    return {
        "results": {name: times[name] | facts[name] for name in facts},
        "implementations": steps.implementations(jitted["jnorm"], *args),
    } | ({"floor_seconds": min(floors)} if floors else {})


def _expected(case: Case, peer: Callable[..., Any], args: tuple[Arrays, Any]) -> Any:
    """The peer's results in a wider dtype. In float32, Flax's variance cancels on short rows."""
    is_double = OPS[case.op].peer == "Flax" and jax.default_backend() == "cpu"
    wide = jnp.float64 if is_double else jnp.float32

    def widened(array: jax.Array) -> jax.Array:
        return array.astype(wide) if jnp.issubdtype(array.dtype, jnp.floating) else array

    with jax.enable_x64(is_double):
        return jax.tree.map(jnp.float32, peer(*jax.tree.map(widened, args)))


def _suits_gpu_peers(run: Run, case: Case, peer: str) -> bool:
    is_plain = case.interface == "function" and not case.options and not case.masked
    return peer in run.contestants and jax.default_backend() == "gpu" and is_plain


def _tokamax(run: Run, case: Case) -> dict[str, Any]:
    tokamax = _suits_gpu_peers(run, case, "tokamax") and run.optional("tokamax")
    function = tokamax and gpu_peers.tokamax_ops(tokamax).get(case.op)
    return {"tokamax": functools.partial(function, **case.keywords)} if function else {}


def _torch_entries(
    run: Run, case: Case, phase: str, args: tuple[Arrays, Any]
) -> Iterator[tuple[str, Contestant, Callable[[], Any]]]:
    """Each PyTorch contestant's name, itself, and a function that gives its values."""
    is_wanted = any(name in run.contestants for name in ("torch", "torch.compile", "liger"))
    has_peer = case.interface in ("function", "eager") and case.op not in RECIPES
    if not is_wanted or not has_peer or not run.optional("torch"):
        return
    from benchmarks import torch_peers, torch_steps

    if not torch_steps.sees_device():
        run.note("Left out torch, whose build does not support this device.")
        return
    functions = {"torch": getattr(torch_peers, case.op)}
    is_worth_compiling = run.compile_every_case or phase == BOTH
    if "torch.compile" in run.contestants and is_worth_compiling:
        functions["torch.compile"] = torch_steps.compiled(functions["torch"])
    if _suits_gpu_peers(run, case, "liger"):
        liger = run.optional("liger_kernel.transformers.functional")
        if liger and case.op in (ops := gpu_peers.liger_ops(liger)):
            functions["liger"] = ops[case.op]
    for name, function in run.chosen(functions).items():
        entry = torch_steps.contestant(functools.partial(function, **case.keywords), phase, *args)
        yield name, entry, functools.partial(torch_steps.values, entry)
