"""Compiles a kernel for this processor, and calls it through XLA's foreign function interface."""

import ctypes
import dataclasses
import functools
import hashlib
import math
import threading
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array

from jnorm._backends.cpu import codegen, ffi_abi, machine, runtime
from jnorm._backends.cpu.row_loops import row_bytes
from jnorm._backends.schedule import Grid, Input, Kernel, Kind, Output, View, launch_distinct
from jnorm._rows.graph import Unsupported, input_node
from jnorm._rows.reductions import SUM
from jnorm._rows.row import Shape
from jnorm._rows.tracing import with_plain_reductions

_PLACEHOLDER = "jnorm_kernel"
_SMALLEST_BLOCK = 256 << 10  # Bytes. Less work does not pay for waking a thread.
_MOST_BLOCKS, _FEWEST_BLOCKS = 128, 8
# Each block writes its own column sums. Larger blocks write fewer of them, but a longer sum has a
# larger rounding error, so the rows of a block are kept between these bounds.
_FEWEST_SUMMED_ROWS, _MOST_SUMMED_ROWS = 128, 256
_CACHED_WIDTH = 16384  # A row up to this wide is still in cache when the next pass reads it.
_SHORT_WIDTH = 32
_CACHE_BYTES = 32 << 20
# Machine code is never unloaded, and each kernel takes two of Linux's 65,530 memory mappings.
MOST_KERNELS = 4096
_lock = threading.Lock()
_addresses: dict[str, int] = {}
_registered: set[str] = set()


def check() -> None:
    machine.host()
    ffi_abi.require_known_version()


def launch(kernel: Kernel, grid: Grid, operands: Sequence[View]) -> Sequence[Array]:
    is_huge = math.prod(grid.shape) * row_bytes(kernel) >= _CACHE_BYTES
    kernel = dataclasses.replace(_with_one_exp(kernel), outgrows_cache=is_huge)
    # Two summaries of one row may now share a part, such as its peak.
    results = launch_distinct(_run, kernel, grid, operands)
    return [array for output in kernel.outputs for array in results[output]]


def _run(kernel: Kernel, grid: Grid, operands: Sequence[View]) -> list[Array]:
    results = _call(kernel, grid, operands, _block_rows(kernel, grid))
    outputs = [output for output in kernel.outputs for _ in output.dtypes]
    sums = [i for i, output in enumerate(outputs) if output.reduction is SUM]
    if sums and (blocks := results[sums[0]].shape[grid.row_axis]) > 1:
        # XLA would wake its threads to add up the blocks, which costs more than a small kernel.
        dtypes = [results[i].dtype for i in sums]
        adder = Kernel(
            kernel.width,
            tuple(Input(dtype, spans_width=True, spans_rows=True) for dtype in dtypes),
            tuple(Output(Kind.COLUMN, (input_node(*pair),), SUM) for pair in enumerate(dtypes)),
        )
        partials = [View.of(results[i]) for i in sums]
        totals = _call(
            adder, Grid(grid.with_rows(blocks), grid.row_axis), partials, _MOST_SUMMED_ROWS
        )
        for i, total in zip(sums, totals, strict=True):
            results[i] = total
    return results


def _with_one_exp(kernel: Kernel) -> Kernel:
    """Splits a softmax's reduction into a maximum and a sum, if the row stays in cache.

    That reads the row once more, but the sum's exps are then the ones that a later pass needs, so
    they are computed once and kept. A short row gains anyway, as joining its lanes takes no exp.
    """
    shares_exps = any(value.op == "exp" for value in kernel.nodes)
    if kernel.width > (_CACHED_WIDTH if shares_exps else _SHORT_WIDTH):
        return kernel
    outputs = [
        dataclasses.replace(output, nodes=tuple(with_plain_reductions(output.nodes)))
        for output in kernel.outputs
    ]
    return dataclasses.replace(kernel, outputs=tuple(outputs))


def _call(kernel: Kernel, grid: Grid, operands: Sequence[View], block_rows: int) -> list[Array]:
    counts = grid.with_rows(math.ceil(grid.rows / block_rows))
    shapes = {
        Kind.ELEMENT: (*grid.shape, kernel.width),
        Kind.ROW: (*grid.shape, 1),
        Kind.COLUMN: (*counts, kernel.width),
    }
    results = [(output.kind, dtype) for output in kernel.outputs for dtype in output.dtypes]
    if len(operands) + len(results) > runtime.MAX_BUFFERS:
        raise Unsupported(f"CPU kernels take at most {runtime.MAX_BUFFERS} arrays")

    def strides(shape: Shape, dtype: np.dtype, kind: Kind | None = None) -> runtime.Strides:
        steps = [
            dtype.itemsize * math.prod(shape[i + 1 :]) if n > 1 else 0
            for i, n in enumerate(shape[:-1])
        ]
        row = steps[grid.row_axis]
        steps[grid.row_axis] *= 1 if kind is Kind.COLUMN else block_rows
        return runtime.Strides(row, tuple(steps), dtype.itemsize * math.prod(shape) if kind else 0)

    buffers = [strides(operand.shape, operand.dtype) for operand in operands]
    buffers += [strides(shapes[kind], dtype, kind) for kind, dtype in results]
    call = jax.ffi.ffi_call(
        target_name(kernel), [jax.ShapeDtypeStruct(shapes[kind], dtype) for kind, dtype in results]
    )
    sizes = runtime.table(counts, grid.row_axis, grid.rows, block_rows, buffers)
    return list(call(*(operand.array for operand in operands), sizes=sizes))


def _block_rows(kernel: Kernel, grid: Grid) -> int:
    """Depends on the shapes alone, so that the number of threads cannot change a sum."""
    all_rows = math.prod(grid.shape)
    rows = max(all_rows // _MOST_BLOCKS, _SMALLEST_BLOCK // row_bytes(kernel), 1)
    if any(output.kind is Kind.COLUMN for output in kernel.outputs):
        fewest = min(_FEWEST_SUMMED_ROWS, all_rows // _FEWEST_BLOCKS)
        rows = min(max(rows, fewest), _MOST_SUMMED_ROWS)
    blocks = max(1, round(grid.rows / rows))
    return math.ceil(grid.rows / blocks)


@functools.cache
def target_name(kernel: Kernel) -> str:
    """Registers the kernel under a hash of its code, which keeps JAX's persistent cache right."""
    source = codegen.source(kernel, machine.host(), _PLACEHOLDER)
    digest = hashlib.sha256((_runtime_source() + source).encode()).hexdigest()
    name = f"jnorm_{digest[:24]}"
    with _lock:
        if name not in _registered:
            if len(_registered) >= MOST_KERNELS:
                raise Unsupported(f"this process already has {MOST_KERNELS} CPU kernels")
            _load_once(_runtime_source(), runtime.DISPATCH)
            address = _load_once(source.replace(_PLACEHOLDER, name), name)
            handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(address)
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler), platform="cpu")
            _registered.add(name)
    return name


def _load_once(source: str, symbol: str) -> int:
    """A registration that XLA refuses may be tried again, and must not define the symbol twice."""
    if symbol not in _addresses:
        _addresses[symbol] = machine.load(source, symbol)
    return _addresses[symbol]


_runtime_source = functools.cache(runtime.source)
