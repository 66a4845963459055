"""The CPU back end's own parts: XLA's C interface, other processors and falling back."""

import ctypes
import gc
import re
import shutil
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from lowering import kernels_in
from op_table import OPS, value_and_gradients

import jnorm
from jnorm._backends.cpu import codegen, ffi_abi, launch, machine, runtime
from jnorm._backends.schedule import Input, Kernel, Kind, Output
from jnorm._rows import graph, tracing


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_structs_match_the_installed_header():
    structs = [x for x in vars(ffi_abi).values() if isinstance(x, type(ctypes.Structure))]
    claims = [f"XLA_FFI_Extension_Metadata == {ffi_abi.METADATA_EXTENSION}"]
    for struct in structs:
        for name, *_ in struct._fields_:
            field = name
            if struct is ffi_abi.Api and name[0].isupper():
                field = f"XLA_FFI_{name}"
            elif struct is ffi_abi.Metadata_Extension and name != "metadata":
                field = f"extension_base.{name}"
            if not name.startswith("unused"):
                offset = ffi_abi.offset(struct, name)
                claims.append(f"offsetof(XLA_FFI_{struct.__name__}, {field}) == {offset}")
        if struct.__name__.endswith("_Args"):
            claims.append(f"sizeof(XLA_FFI_{struct.__name__}) == {ctypes.sizeof(struct)}")
    source = f'#include "{ffi_abi.header()}"\n' + "".join(f"static_assert({c});\n" for c in claims)
    command = ["cc", "-x", "c++", "-std=c++17", "-w", "-fsyntax-only", "-"]
    result = subprocess.run(command, input=source, text=True, capture_output=True)
    assert len(claims) > 60
    assert result.returncode == 0, result.stderr


def test_code_generates_for_aarch64(monkeypatch):
    kernels, original = set(), launch.launch
    monkeypatch.setattr(
        launch, "launch", lambda kernel, *rest: kernels.add(kernel) or original(kernel, *rest)
    )
    for name, dtype in [
        ("deep_norm", jnp.bfloat16),
        ("group_norm", np.float16),
        ("cross_entropy", np.float32),
    ]:
        f = value_and_gradients(
            lambda *args, name=name: OPS[name].ours(*args, implementation="kernel")
        )
        jax.jit(f).lower(*OPS[name].arguments(dtype))
    arm = machine.Machine("aarch64-unknown-linux-gnu", "generic", ("+neon",))
    assert len(kernels) >= 6
    for source in [runtime.source(), *(codegen.source(kernel, arm, "k") for kernel in kernels)]:
        code = arm.object_code(source)
        assert code[:4] == b"\x7fELF" and code[18] == 183  # EM_AARCH64
        assert not re.search(rb"\0__(trunc|extend|gnu_)", code)  # Helpers that the JIT would lack.


def hide_features(monkeypatch, triple, cpu, reported):
    """The machine that jnorm makes of a host with this name and these features."""
    monkeypatch.delenv("JNORM_CPU", raising=False)
    monkeypatch.setattr(machine.llvm, "get_process_triple", lambda: triple)
    monkeypatch.setattr(machine.llvm, "get_host_cpu_name", lambda: cpu)
    monkeypatch.setattr(machine.llvm, "get_host_cpu_features", lambda: reported)
    return machine.host.__wrapped__()


@pytest.mark.parametrize(
    ("triple", "cpu", "reported", "used", "hidden"),
    [
        ("aarch64-linux-gnu", "neoverse-v1", {"neon": True, "sve": False}, r"\.4s", r"\bz\d+\."),
        (
            "x86_64-linux-gnu",
            "sapphirerapids",
            dict.fromkeys(["avx", "avx2", "fma", "f16c", "avx512bw", "avx512bf16"], True)
            | {"avx512f": False},
            "%ymm",
            r"%zmm|%k\d",
        ),
    ],
)
def test_hidden_features_stay_unused(monkeypatch, triple, cpu, reported, used, hidden):
    x, n = graph.input_node(0, np.float32), graph.input_node(1, np.int32)
    # NEON cannot divide integers, so LLVM does that with SVE wherever it may.
    nodes = tracing.inline(lambda x, n: (jnp.exp(x), jax.lax.div(n + 9, n)), [x, n])
    inputs = tuple(Input(value.dtype, True, True) for value in (x, n))
    kernel = Kernel(199, inputs, tuple(Output(Kind.ELEMENT, (value,)) for value in nodes))

    def assembly(host):
        module = machine.llvm.parse_assembly(codegen.source(kernel, host, "k"))
        return machine._new_target_machine(host).emit_assembly(module)

    assert re.search(hidden, assembly(machine.Machine(triple, cpu, ())))
    code = assembly(hide_features(monkeypatch, triple, cpu, reported))
    assert re.search(used, code) and not re.search(hidden, code)


@pytest.mark.parametrize(
    ("owner", "name", "width"),
    [(jax.ffi, "register_ffi_target", 1231), (machine.Machine, "object_code", 1237)],
)
def test_a_failure_to_compile_or_register_means_xla(monkeypatch, owner, name, width):
    def refuse(*args, **kwargs):
        raise RuntimeError("refused for the test")

    x = np.full((2, width), 3, np.float32)  # No other test has made a kernel of this width.
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, refuse)
        assert re.search("xla .*refused for the test", str(jnorm.explain(jnorm.rms_norm, x)))
        np.testing.assert_allclose(jnorm.rms_norm(x), 1, rtol=1e-6)
    np.testing.assert_allclose(jnorm.rms_norm(x, implementation="kernel"), 1, rtol=1e-6)


def test_one_kernel_serves_every_batch_size():
    def kernels(rows):
        def f(x, scale):
            y = jnorm.batch_norm(jnorm.layer_norm(x, scale), scale, implementation="kernel")
            overall = jnorm.mean(y * y, implementation="kernel")
            return overall**2 + jnorm.cross_entropy(y, jnp.zeros(rows, int))

        shapes = (jax.ShapeDtypeStruct(shape, np.float32) for shape in [(rows, 40), (40,)])
        return set(kernels_in(jax.jit(jax.grad(f, (0, 1))).lower(*shapes)))

    one_block, many_blocks = kernels(2), kernels(1_000_003)
    gc.collect()
    nodes = len(graph._nodes)
    assert one_block
    for rows in (3, 41, 1000, 77_777, 5_000_000):
        assert one_block <= kernels(rows) <= many_blocks
    gc.collect()
    assert len(graph._nodes) <= nodes


def test_past_the_bound_on_kernels_a_new_width_runs_on_xla(monkeypatch):
    known, new = (np.full((2, width), 3, np.float32) for width in (1249, 1259))
    jnorm.rms_norm(known)
    monkeypatch.setattr(launch, "MOST_KERNELS", len(launch._registered))
    assert "already has" in jnorm.explain(jnorm.rms_norm, new)[0].reason
    assert jnorm.explain(jnorm.rms_norm, np.tile(known, (2, 1)))[0].implementation == "kernel"
    np.testing.assert_allclose(jnorm.rms_norm(new), 1, rtol=1e-6)


@pytest.mark.parametrize("width", [16, 1040])
def test_a_result_that_is_written_past_the_cache_has_the_same_bits(width):
    x = np.random.default_rng(0).standard_normal((2**22 // width + 1, width), np.float32)
    np.testing.assert_array_equal(jnorm.layer_norm(x)[-40:], jnorm.layer_norm(x[-40:]))


def test_a_row_has_the_same_bits_in_any_batch():
    x = np.random.default_rng(0).normal(size=(700, 199)).astype(np.float32)
    for op in (jnorm.layer_norm, jnorm.log_softmax):
        np.testing.assert_array_equal(op(x)[333:336], op(x[333:336]))


@pytest.mark.parametrize("width", [8, 200])
def test_two_summaries_of_a_scattered_row_share_its_peak(width):
    def both(x):
        y = jnp.exp(x)
        return jnorm.softmax(y, (0, 2)), jnorm.log_softmax(y, (0, 2))

    x = np.random.default_rng(0).uniform(size=(3, 5, width)).astype(np.float32)
    p, logp = jax.jit(jnorm.fuse(both, implementation="kernel"))(x)
    weights = np.exp(np.exp(x.astype(np.float64)))
    exact = weights / weights.sum((0, 2), keepdims=True)
    np.testing.assert_allclose(p, exact, rtol=1e-5)
    np.testing.assert_allclose(logp, np.log(exact), rtol=1e-5)


@pytest.mark.huge
def test_more_than_two_billion_elements():
    rows, width = 2**19 + 3, 4096
    pattern = np.random.default_rng(0).normal(size=(7, width)).astype(jnp.bfloat16)
    x = jax.jit(lambda: jnp.asarray(pattern)[jnp.arange(rows) % 7])()
    last = pattern[np.arange(rows - 9, rows) % 7].astype(np.float64)
    assert x.size > 2**31

    @jax.jit
    def run(x, scale):
        y, pull = jax.vjp(lambda x, s: jnorm.rms_norm(x, s, implementation="kernel"), x, scale)
        dx, dscale = pull(x)
        return y[-9:], dx[-9:], dscale

    y, dx, dscale = run(x, jnp.ones(width))
    unit = last / np.sqrt((last**2).mean(-1, keepdims=True) + 1e-6)
    np.testing.assert_allclose(np.asarray(y, np.float64), unit, rtol=2**-8)
    np.testing.assert_allclose(np.asarray(dx, np.float64), 0, atol=1e-4)
    np.testing.assert_allclose(dscale, (unit * last)[:7].mean(0) * rows, rtol=1e-4)
    whole = np.log(np.exp(last[:7]).sum() * rows / 7)
    assert jnorm.logsumexp(x, dtype=np.float32, implementation="kernel") == pytest.approx(
        whole, rel=1e-6
    )
