"""Runs a row function on a back end directly, with no op around it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gpu_support import gpu_backend

from jnorm._backends import plan
from jnorm._backends.cpu import CpuBackend
from jnorm._backends.layout import Target
from jnorm._rows import graph, tracing
from jnorm._rows.row import ArrayRow

CPU = CpuBackend()


def approximates(backend):
    """A GPU's division, roots, exp and log are approximate, and so are the emulator's."""
    return backend is not CPU


def on_gpu(*values, marks=(), id="gpu", style=None):
    """A test's parameters, after the GPU back end."""
    return pytest.param(gpu_backend(style), *values, marks=[pytest.mark.gpu, *marks], id=id)


def on_cpu(*values, marks=(), id="cpu"):
    return pytest.param(CPU, *values, marks=marks, id=id)


def _row_of(arrays, axis):
    return ArrayRow(np.broadcast_shapes(*(x.shape for x in arrays)), (axis,))


def with_kernels(backend, fn, *arrays, axis=1):
    """`fn(row, *arrays)`, a dictionary. Entries named "row ..." have one value a row."""
    row = _row_of(arrays, axis)
    dtypes = tuple(x.dtype for x in arrays)
    nodes = tracing.trace_tree(lambda *args: fn(tracing.TracedRow(), *args), dtypes)
    targets = [
        Target((value,), row.reduced_shape if name.startswith("row ") else row.shape)
        for name, value in nodes.items()
    ]

    def run(*arrays):
        job = plan.Job(row, graph.as_inputs(arrays), targets)
        backend.check(job, forced=True)
        return dict(zip(nodes, plan.run(job, backend.launch), strict=True))

    with jax.default_device(jax.devices("cpu" if backend is CPU else None)[0]):
        return jax.device_get(jax.jit(run)(*arrays))


def with_xla(fn, *arrays, axis=1):
    row = _row_of(arrays, axis)

    def run(*arrays):
        return {
            name: jnp.broadcast_to(x, row.reduced_shape if name.startswith("row ") else row.shape)
            for name, x in fn(row, *arrays).items()
        }

    with jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(jax.jit(run)(*arrays))
