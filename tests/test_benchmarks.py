"""The benchmark command: what it compares, counts and sums up. No test depends on a time."""

import json
import sys

import jax
import numpy as np
import pytest

pytest.importorskip("flax.linen")
pytest.importorskip("optax")

import jnorm
from benchmarks import (
    costs,
    floor,
    heads,
    model_times,
    op_times,
    recipes,
    sections,
    steps,
    suites,
    summary,
    timing,
    training,
)
from benchmarks.__main__ import main
from benchmarks.case import BOTH, FORWARD, OPS, Case, count_bytes
from benchmarks.run import Run


def run_of(*contestants, phases=(BOTH,)):
    return Run(contestants, phases, rounds=1)


def test_every_public_op_is_in_every_mode():
    helpers = {"activation_sharding", "deepnet_constants", "deepnet_init", "explain", "ascend"}
    public = {name for name in jnorm.__all__ if name.islower()} - helpers - {"fuse"}
    for mode in ("quick", "full", "random"):
        names = [job.name for job in sections.jobs(mode, seed=1) if job.section == "ops"]
        assert {name.split()[0] for name in names} | set(heads.HEADS) == public


@pytest.mark.parametrize("mode", ["full", "random"])
def test_every_recipe_of_the_manual_is_timed(mode):
    names = [job.name for job in sections.jobs(mode, seed=1) if job.section == "recipes"]
    assert {name.split()[0] for name in names} == set(recipes.fused())


def test_random_shapes_follow_the_seed():
    def draw(seed):
        return suites.random_ops(np.random.default_rng(seed), gpu=False)

    assert draw(1) == draw(1) != draw(2)


def test_the_command_saves_results_that_it_can_report_again(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    first, second = tmp_path / "first", tmp_path / "second"
    main(["add_rms_norm", "--shape", "512x512", "--phase", BOTH, "--out", str(first)])
    (row,) = json.loads((first / "results.json").read_text())["rows"]
    assert set(row["results"]) == {"jnorm", "jnorm-xla", "jnorm-unfused", "jax"}
    assert row["floor_seconds"] > 0
    printed = capsys.readouterr().out
    assert "Left out torch" in printed and "multiple of the floor" in printed

    main(["--from-json", str(first / "results.json"), "--out", str(second)])
    assert (second / "results.md").read_text() == (first / "results.md").read_text()
    assert (second / "forward-backward.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "argv",
    [["no_such_op"], ["--contestant", "numpy"], ["mean", "--shape", "4x0"], ["--shape", "4"]],
)
def test_a_bad_selection_is_refused(argv, capsys):
    with pytest.raises(SystemExit):
        main(argv)
    assert "error:" in capsys.readouterr().err


@pytest.mark.parametrize(
    "case",
    [
        Case("layer_norm", (4, 24), masked=True),
        Case("group_norm", (2, 3, 3, 64), options={"activation": "silu"}),
        Case("cross_entropy", (4, 24), "bfloat16"),
    ],
    ids=lambda case: case.name,
)
def test_pytorch_computes_the_same_values_and_gradients(case):
    pytest.importorskip("torch")
    run = run_of("torch")
    (row,) = op_times.measure(run, case)
    assert row["results"]["torch"]["error"] < (0.02 if case.dtype == "bfloat16" else 1e-5)


@pytest.mark.parametrize("interface", ["linen", "ascend"])
def test_other_interfaces_reach_jnorm(interface):
    (row,) = op_times.measure(run_of("jnorm"), Case("deep_norm", (4, 24), interface=interface))
    assert len(row["implementations"]) >= 2 and row["results"]["jnorm"]["error"] < 1e-5


def test_a_wrong_gradient_is_never_timed(monkeypatch):
    def without_gradient(x, **_):
        return jax.lax.stop_gradient(jax.nn.softmax(x))

    monkeypatch.setattr(jnorm, "softmax", without_gradient)
    rows = op_times.measure(run_of("jnorm", phases=(FORWARD, BOTH)), Case("softmax", (4, 24)))
    assert next(rows)["phase"] == FORWARD
    with pytest.raises(op_times.WrongValues, match="jnorm is off by 1 "):
        next(rows)


@pytest.mark.parametrize("position", [0, 2500, 4999])
def test_one_nan_makes_the_error_too_large(position):
    expected = np.ones(5000, np.float32)
    result = np.where(np.arange(5000) == position, np.float32("nan"), expected)
    assert steps.largest_error([expected, result], [expected, expected]) == np.inf


@pytest.mark.parametrize(
    ("op", "forward", "both"),
    [("rms_norm", 2, 5), ("deep_norm", 3, 8), ("cross_entropy", 1, 3), ("mean", 1, 2)],
)
def test_the_floor_counts_each_pass_over_the_data(op, forward, both):
    case = Case(op, (4096, 4096), "bfloat16")
    function = getattr(jnorm, op)
    outputs = jax.eval_shape(lambda x: function(**x, **OPS[op].defaults), case.abstract_operands())
    passes = [
        count_bytes(floor.traffic(case, case.abstract_operands(), outputs, dy)) / (2 * 4096**2)
        for dy in (None, outputs)
    ]
    assert passes == pytest.approx([forward, both], rel=0.01)


def test_saved_memory_is_the_inputs_and_one_statistic():
    (row,) = costs.memory(run_of("jnorm"), Case("rms_norm", (64, 32)))
    assert row["results"]["jnorm"]["saved_bytes"] == 4 * (64 * 32 + 32 + 1 + 64)


@pytest.mark.slow
def test_a_training_step_has_the_gradient_of_flax_and_optax():
    (row,) = training.measure(run_of("jnorm"), training.Training("llama", 1, 64, 2, 4, 50))
    assert row["results"]["jnorm"]["error"] < 1e-4


@pytest.mark.slow
def test_a_model_has_the_values_and_gradients_of_flax():
    case = model_times.ModelCase("conv_norm_relu", (2, 4, 4, 8))
    for row in model_times.measure(run_of("jnorm", phases=(FORWARD, BOTH)), case):
        assert row["implementations"] and row["results"]["jnorm"]["error"] < 1e-5


def test_rounds_alternate(monkeypatch):
    monkeypatch.setattr(timing, "_MOST_CALLS", 1)
    calls = []
    timing.race({x: timing.Contestant(lambda x=x: calls.append(x)) for x in "abc"}, rounds=2)
    assert "".join(calls) == "aabbcc" + "abc" + "cba"


def timed_row(case, **seconds):
    results = {name: {"seconds": value} for name, value in seconds.items()}
    return case.describe() | {"section": "ops", "phase": BOTH, "results": results}


def test_the_summary_compares_with_the_best_peer_of_each_kind():
    rows = [
        timed_row(Case("rms_norm", (4096, 1024)), jnorm=1, jax=32, torch=4),
        timed_row(Case("layer_norm", (4096, 1024)), jnorm=2, jax=8, torch=9, liger=1),
        timed_row(Case("layer_norm", (8, 1024)), jnorm=1, jax=0.96),
    ]
    lines = {(line.cases, line.ratio): line for line in summary.lines(rows)}
    norms = lines[f"norms from 4M, {BOTH}", "speed-up over JAX"]
    assert norms.geometric_mean == pytest.approx(128**0.5)
    assert lines[f"all ops, {BOTH}", "speed-up over PyTorch"].lowest == (0.5, rows[1]["case"])
    assert lines[f"ops under 1M, {BOTH}", "speed-up over JAX"].highest == (0.96, rows[2]["case"])
