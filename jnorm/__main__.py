"""`python -m jnorm`: checks every op on this machine, and exits non-zero on a wrong result."""

import argparse
import importlib.metadata
import platform
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jnorm
from jnorm._self_check import CASES, Case

_TOLERANCE = 1e-4  # Of the largest true magnitude, in float32.
_ROW = "{:<22}{:<16}{:>12}{:>16}{:>10}{:>14}{:>9}"


def _with_gradients(fn: Callable[..., Any]) -> Callable[..., Any]:
    def run(*arrays: Array) -> Any:
        with jax.default_matmul_precision("highest"):
            outputs, pull = jax.vjp(fn, *arrays)
            outputs = jax.lax.optimization_barrier(outputs)
            # Any cotangent will do, as long as it is not parallel to a norm's output.
            return outputs, pull(jax.tree.map(lambda y: 1 + jnp.abs(y), outputs))

    return jax.jit(run)


def _largest_error(got: Any, want: Any) -> float:
    pairs = zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True)
    errors = [abs(np.asarray(a, np.float64) - b).max() / abs(b).max() for a, b in pairs]
    return float(np.max(errors))


def _milliseconds(
    contestants: Sequence[Callable[..., Any]], arrays: Sequence[Array]
) -> list[float]:
    times: list[list[float]] = [[] for _ in contestants]
    for _ in range(9):
        for fn, own in zip(contestants, times, strict=True):
            start = time.perf_counter()
            jax.block_until_ready(fn(*arrays))
            own.append(time.perf_counter() - start)
    return [1e3 * statistics.median(own) for own in times]


def _check(name: str, case: Case, reasons: set[str]) -> bool:
    """Prints one row of the table, and says whether the op is right."""
    random = np.random.default_rng(0)
    values = [random.standard_normal(shape, np.float32) for shape in case.shapes]
    arrays = [jnp.asarray(value) for value in values]
    ours, plain = _with_gradients(case.ours), _with_gradients(case.plain)
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        want = jax.device_get(plain(*(value.astype(np.float64) for value in values)))
    errors = [_largest_error(got, true) for got, true in zip(ours(*arrays), want, strict=True)]
    decisions = jnorm.explain(ours, *arrays)
    reasons.update(row.reason for row in decisions if row.implementation == "xla")
    chosen = "+".join(sorted({row.implementation for row in decisions}))
    own, other = _milliseconds([ours, plain], arrays)
    is_right = all(error <= _TOLERANCE for error in errors)
    figures = (
        *(f"{error:.0e}" for error in errors),
        f"{own:.2f}",
        f"{other:.2f}",
        f"{other / own:.1f}x",
    )
    print(_ROW.format(name, chosen, *figures) + ("" if is_right else "  WRONG"), flush=True)
    return is_right


def main() -> int:
    argparse.ArgumentParser(prog="python -m jnorm", description=__doc__).parse_args()
    packages = ", ".join(
        f"{found.name} {found.version}"
        for name in ("jax", "jaxlib", "llvmlite")
        for found in importlib.metadata.distributions(name=name)
    )
    print(f"jnorm {jnorm.__version__}, {packages}, Python {platform.python_version()}")
    print(f"{jax.device_count()} x {jax.devices()[0].device_kind} on {platform.platform()}")
    print("Forward and backward in float32. Errors are against float64.\n")
    columns = "op", "implementation", "value error", "gradient error", "jnorm ms", "plain JAX ms"
    print(_ROW.format(*columns, "speed"))
    reasons: set[str] = set()
    wrong = [name for name, case in CASES.items() if not _check(name, case, reasons)]
    print()
    for reason in sorted(reasons):
        print(f"XLA ran in place of a kernel: {reason}")
    print(f"Wrong results: {', '.join(wrong)}" if wrong else f"All {len(CASES)} ops are right.")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
