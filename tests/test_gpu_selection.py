"""When a GPU kernel runs, in which launch shape, and the reason when it does not."""

import contextlib
import re
import subprocess
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gpu_support import HAS_MOSAIC, lower_for_cuda, needs_mosaic, recorded_tilings
from lowering import kernels_in

import jnorm
from benchmarks.gpu_figures import Recorder, using
from jnorm import __main__ as self_check
from jnorm._backends.gpu import GpuBackend
from jnorm._backends.gpu import card as cards
from jnorm._backends.gpu.card import H100, Card
from jnorm._backends.layout import Target
from jnorm._backends.plan import Job
from jnorm._backends.schedule import Grid, Input, Kernel, Kind, Output, View
from jnorm._rows import graph
from jnorm._rows.row import ArrayRow
from jnorm._transforms import dispatch


def array(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def norm(rows, width):
    return jnorm.layer_norm, array(rows, width), *[array(width, dtype=np.float32)] * 2


def loss(rows, width, **options):
    labels = np.arange(rows, dtype=np.int32) % width
    return lambda x: jnorm.cross_entropy(x, labels, **options), array(rows, width)


def decisions(backend, fn, *args):
    """Those for the forward and the backward, and the program that is lowered."""

    def both(*args):
        y, pull = jax.vjp(fn, *args)
        return y, pull(y)

    log = dispatch.Log()
    with using(backend), dispatch.log(log):
        return log.decisions, lower_for_cuda(both, *args)


def by_default(fn, *args, card=H100):
    recorder = Recorder(card)
    log, _ = decisions(recorder, fn, *args)
    assert len(recorder.calls) == sum(row.implementation == "kernel" for row in log)
    return log


@needs_mosaic
def test_the_kernels_that_are_reported_are_in_the_program():
    log, lowered = decisions(GpuBackend(H100), *loss(8192, 32000))
    assert [row.implementation for row in log] == ["kernel", "xla"]
    assert len(kernels_in(lowered)) == 1


@needs_mosaic
@pytest.mark.parametrize(
    ("call", "forward", "backward"),
    [
        (norm(1 << 20, 128), "TILED", "TILED"),
        (norm(65536, 576), "TILED", "TILED"),
        (norm(32768, 1280), "TILED", "RESIDENT"),
        (norm(32768, 4096), "RESIDENT", "RESIDENT"),
        (norm(4096, 16384), "RESIDENT", "STREAMED"),
        ((jnorm.log_softmax, array(8192, 32000)), "STREAMED", None),
        (loss(16384, 50257), "STREAMED", None),
        (loss(1024, 262400), "STREAMED", None),
        (loss(8192, 128256, label_smoothing=0.1), "STREAMED", None),
    ],
)
def test_large_arrays_get_kernels(call, forward, backward):
    with recorded_tilings() as tilings:
        log = by_default(*call)
    assert [row.implementation for row in log] == ["kernel", "kernel" if backward else "xla"]
    assert [tiling.style.name for tiling in tilings] == [forward, backward][: len(tilings)]


@needs_mosaic
@pytest.mark.parametrize(("width", "at_once"), [(1024, 6), (4096, 2), (8192, 3), (14336, 1)])
def test_parameter_gradients_take_as_many_blocks_as_fit_on_the_card(width, at_once):
    with recorded_tilings() as tilings:
        by_default(*norm(32768, width), card=Card("10.0", 148))
    assert [tiling.blocks < tiling.tiles for tiling in tilings] == [False, True]
    assert tilings[1].blocks == at_once * 148


@needs_mosaic
@pytest.mark.parametrize("width", [576, 999, 1152, 1280, 1600, 2304, 5120, 9000, 50257])
def test_a_ragged_end_repeats_little_of_a_row(width):
    with recorded_tilings() as tilings:
        decisions(Recorder(H100), *requested(*norm(8192, width)[:3]))
    assert [tiling.chunks * tiling.chunk < 1.3 * width for tiling in tilings] == [True, True]


def requested(fn, *args):
    return lambda *args: fn(*args, implementation="kernel"), *args


@needs_mosaic
@pytest.mark.parametrize(
    ("call", "forward", "backward"),
    [
        (norm(1024, 1024), "this small", "this small"),
        (loss(64, 262144), "too few rows", "too few rows"),
        ((lambda x: jnorm.mean(x, -1), array(8192, 4096)), "fuse", "fuse"),
        ((jnorm.batch_norm, array(8192, 4096)), "one piece", "one piece"),
        ((jnorm.softmax, array(8192, 4096)), "one kernel itself", "one kernel itself"),
        ((lambda x: jnorm.softmax(x, where=x > 0), array(8192, 32000)), "bytes", "bytes"),
        (loss(8192, 128256, softcap=30.0), "instructions", "bytes"),
        (norm(1 << 20, 33), "instructions", "instructions"),
    ],
)
def test_xla_keeps_what_kernels_are_not_expected_to_win(call, forward, backward):
    log = by_default(*call)
    assert [row.implementation for row in log] == ["xla", "xla"]
    assert forward in log[0].reason
    assert backward in log[1].reason


@needs_mosaic
def test_a_card_with_faster_memory_has_time_for_fewer_instructions():
    call = loss(8192, 128256, label_smoothing=0.1)
    assert "has time for 19" in by_default(*call, card=Card("10.0", 148))[0].reason


@needs_mosaic
@pytest.mark.parametrize(
    ("card", "reason"),
    [(Card("8.0", 108), "only on request"), (Card("12.0", 170), "not 12.0"), (None, "can see")],
)
def test_other_cards_take_xla(card, reason):
    assert [reason in row.reason for row in by_default(*norm(8192, 4096), card=card)] == [True] * 2


def devices(*capabilities):
    return [SimpleNamespace(compute_capability=capability) for capability in capabilities]


def any_job():
    x = graph.input_node(0, np.float32)
    shape, y = (8192, 4096), graph.node("exp", [x], x.dtype)
    return Job(ArrayRow(shape, (1,)), {x: array(*shape, dtype=x.dtype)}, [Target((y,), shape)])


@needs_mosaic
@pytest.mark.parametrize(
    ("local", "target", "reason"),
    [
        (["9.0", "10.0"], None, "10.0 and 9.0"),
        (["9.0", "7.5"], None, "not 7.5"),
        (["9.0"], ["10.0"], "10.0 and 9.0"),
        (["10.0"], ["10.3"], "10.0 and 10.3"),
        (["9.0"], ["8.0"], "8.0 and 9.0"),
        (["8.6"], None, None),
        (["10.0", "10.0"], ["10.0"], None),
    ],
)
def test_kernels_need_one_kind_of_card(monkeypatch, local, target, reason):
    monkeypatch.setattr(cards, "_local_devices", lambda: devices(*local))
    monkeypatch.setattr(cards, "get_default_device", lambda: devices(*local)[0])
    client = SimpleNamespace(devices=lambda: devices(*target)) if target else None
    refusal = pytest.raises(graph.Unsupported, match=reason) if reason else contextlib.nullcontext()
    with cards.lowering_for(client), refusal:
        GpuBackend(Card(local[0], 132)).check(any_job(), forced=True)


@needs_mosaic
def test_xla_keeps_long_formulas_by_default():
    def after_a_norm(function):
        return jnorm.fuse(lambda x, s: function(jnorm.rms_norm(x, s))), *norm(8192, 4096)[1:3]

    assert by_default(*after_a_norm(jnp.tanh))[0].implementation == "kernel"
    assert "instructions an element" in by_default(*after_a_norm(jnp.sin))[0].reason


@needs_mosaic
@pytest.mark.parametrize(
    ("card", "widest"), [(H100, 28672), (Card("8.0", 108), 20480), (Card("8.6", 84), 12288)]
)
def test_parameter_gradients_must_fit_in_the_shared_memory_of_the_card(card, widest):
    log, _ = decisions(Recorder(card), *requested(*norm(8, widest)))
    assert [row.implementation for row in log] == ["kernel", "kernel"]
    with pytest.raises(ValueError, match="shared memory"):
        decisions(Recorder(card), *requested(*norm(8, widest + 1024)))


@needs_mosaic
def test_float64_takes_xla(x64):
    log = by_default(jnorm.rms_norm, array(8192, 32768, dtype=np.float64))
    assert [row.reason for row in log] == ["GPU kernels do not have the dtype float64"] * 2


@needs_mosaic
def test_a_pallas_that_cannot_be_imported_means_xla(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.mosaic_gpu", None)
    assert ["cannot be loaded" in row.reason for row in by_default(*norm(8191, 4096))] == [True] * 2


@needs_mosaic
def test_a_primitive_that_does_not_lower_is_refused_in_time():
    flag = graph.input_node(0, bool)
    output = Output(Kind.ELEMENT, (graph.node("select_n", [flag] * 4, bool),))
    kernel = Kernel(128, (Input(flag.dtype, True, True),), (output,))
    with pytest.raises(graph.Unsupported, match="Mosaic cannot lower"):
        GpuBackend(H100).launch(kernel, Grid((16,), 0), [View.of(np.zeros((16, 128), bool))])


@pytest.mark.skipif(HAS_MOSAIC, reason="needs a JAX older than 0.11")
def test_an_old_jax_takes_xla():
    assert ["JAX 0.11" in row.reason for row in by_default(*norm(8192, 4096))] == [True] * 2


def test_a_refusal_is_an_error_when_a_kernel_was_asked_for():
    with using(GpuBackend(Card("7.5", 40))), pytest.raises(ValueError, match="GPU kernels need"):
        lower_for_cuda(lambda x: jnorm.rms_norm(x, implementation="kernel"), array(4, 128))


@needs_mosaic
@pytest.mark.parametrize("name", ["layer_norm", "deep_norm", "cross_entropy", "fuse"])
def test_the_self_check_is_large_enough_for_kernels(name):
    case = self_check.CASES[name]
    arrays = [
        array(*shape, dtype=np.float32) for shape in case.shapes_for(self_check.BATCHES["gpu"])
    ]
    assert by_default(case.ours, *arrays)[0].implementation == "kernel"


def test_the_self_check_goes_on_with_xla_on_a_card_without_kernels(monkeypatch, capsys):
    monkeypatch.setattr(self_check, "CASES", {"mean": self_check.CASES["mean"]})
    monkeypatch.setattr(sys, "argv", ["jnorm"])
    with using(GpuBackend(Card("7.5", 40))):
        assert self_check.main() == 0
    output = capsys.readouterr().out
    assert re.search(r"mean +XLA +- +\de-\d+ +- +[\d.]+ +[\d.]+", output)
    assert "XLA ran in place of a kernel: GPU kernels need" in output


def test_importing_jnorm_does_not_import_pallas():
    script = (
        "import sys, jnorm, jnorm._backends.gpu; print('jax.experimental.pallas' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
