"""Graphs that jnorm's own ops do not make: long ones, odd reductions, and those with no kernel."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agreement import noise
from jax import lax
from row_functions import CPU, on_cpu, on_gpu, with_kernels, with_xla

from jnorm._backends.cpu import codegen, machine
from jnorm._backends.gpu.tiling import Style
from jnorm._backends.schedule import Input, Kernel, Kind, Output
from jnorm._rows import graph, tracing

F32 = np.dtype(np.float32)


def odd_results(row, x, scale, mask):
    peak = row.max(x)
    return {
        "input": x,
        "input of the row": scale,
        "statistic": peak,
        "constant": jnp.full_like(x, 3),
        "int8": jnp.round(x * (127 / row.max(abs(x)))).astype(np.int8),
        "float8": jnp.where(mask, x, 0).astype(jnp.float8_e4m3fn),
        "row input": scale,
        "row constant": jnp.full_like(scale, 7),
        "row sum of a statistic": row.sum(peak),
        "row sum of an input": row.sum(scale),
        "row sum of a constant": row.sum(jnp.ones_like(x)),
        "row count": row.sum(mask.astype(np.int32)),
        "row first": row.min(jnp.where(mask, row.index(), 10**6)),
        "row any": row.max((x > 2).astype(np.uint8)),
        "row halves": row.max(x.astype(jnp.bfloat16)),
        "row power": lax.exp2(lax.ceil(peak)),
        "row float8": scale.astype(jnp.float8_e5m2),
        "row flag": peak > 2,
    }


@pytest.mark.parametrize(
    ("backend", "shape", "axis"),
    [
        on_cpu((5, 37), 1, id="cpu"),
        on_cpu((37, 5), 0, id="cpu-scattered"),
        on_cpu((5, 1), 1, id="cpu-one-column"),
        on_gpu((5, 37), 1, marks=[pytest.mark.slow], id="gpu-tiled", style=Style.TILED),
        on_gpu((2, 257), 1, id="gpu-resident", style=Style.RESIDENT),
        on_gpu((2, 700), 1, marks=[pytest.mark.slow], id="gpu-streamed", style=Style.STREAMED),
        on_gpu((37, 5), 0, marks=[pytest.mark.slow], id="gpu-scattered"),
    ],
)
def test_values_that_are_constant_along_the_row(backend, shape, axis):
    x = noise(*shape)
    arrays = x, x.mean(axis, keepdims=True), noise(*shape, seed=1) > 0
    got = with_kernels(backend, odd_results, *arrays, axis=axis)
    for name, want in with_xla(odd_results, *arrays, axis=axis).items():
        assert got[name].dtype == want.dtype
        np.testing.assert_allclose(got[name].astype(F32), want.astype(F32), 2e-5, err_msg=name)


def test_a_long_chain_needs_no_recursion():
    def chain(row, x):
        for _ in range(1500):
            x = x + 1
        return {"y": x}

    assert with_kernels(CPU, chain, np.zeros((1, 1), F32))["y"] == 1500


def kernel_with_exps(count, width):
    """Two passes that both need every one of `count` exps."""
    x = graph.input_node(0, F32)
    total = x
    for i in range(count):
        term = graph.node("exp", [graph.node("add", [x, graph.constant(i, F32)], F32)], F32)
        total = graph.node("add", [total, term], F32)
    (y,) = tracing.inline(lambda x: x / tracing.TracedRow().sum(x), [total])
    return Kernel(width, (Input(F32, True, True),), (Output(Kind.ELEMENT, (y,)),))


def test_values_kept_between_passes_take_a_bounded_stack():
    source = codegen.source(kernel_with_exps(20, 8192), machine.host(), "k")
    reserved = sum(map(int, re.findall(r"alloca i8, i32 (\d+)", source)))
    assert 128 << 10 < reserved < 200 << 10  # Keeping all twenty would take 640 KiB.


def test_planning_visits_each_node_a_bounded_number_of_times(monkeypatch):
    def visits(count):
        kernel, calls = kernel_with_exps(count, 8), []
        with monkeypatch.context() as patch:
            patch.setattr(graph.Node, "__hash__", lambda v: calls.append(1) or object.__hash__(v))
            codegen.source(kernel, machine.host(), "k")
        return len(calls)

    assert visits(160) < 4.5 * visits(40)


def printing(x):
    jax.debug.print("{}", x)
    return x


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lax.lgamma, "the primitive lgamma"),
        (lambda x: lax.exp(x, accuracy=lax.Tolerance(ulps=1)), "the parameter accuracy of exp"),
        (lambda x: x.astype(jnp.float8_e4m3fnuz), "the dtype float8_e4m3fnuz"),
        (lambda x: abs(x.astype(np.complex64)), "the dtype complex64"),
        (lambda x: lax.bitcast_convert_type(x, np.int8).sum(-1), "the primitive"),
        (lambda x: jax.random.normal(jax.random.key(0), x.shape), "the dtype key"),
        (printing, "side effects"),
    ],
)
def test_what_kernels_lack_is_refused_with_a_reason(function, reason):
    with pytest.raises(graph.Unsupported, match=f"kernels do not have {reason}"):
        with_kernels(CPU, lambda row, x: {"y": function(x)}, np.ones((2, 3), F32))
