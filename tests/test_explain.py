"""`explain`, the environment switch and the self-check command."""

import functools
import sys

import jax
import numpy as np
import pytest
from lowering import kernel_count

import jnorm
from jnorm import __main__ as self_check

X = np.ones((8, 64), np.float32)


def loss(x, scale, *, how):
    y = jnorm.rms_norm(x, scale, implementation=how)
    return jnorm.mean(jnorm.softmax(y, implementation="xla"))


def test_explain_lists_every_op_and_phase():
    table = jnorm.explain(
        jax.value_and_grad(loss), X, jax.ShapeDtypeStruct((64,), "f"), how="kernel"
    )
    assert [(row.function, row.phase, row.implementation) for row in table] == [
        ("rms_norm", "forward", "kernel"),
        ("softmax", "forward", "xla"),
        ("mean", "forward", "xla"),
        ("mean", "backward", "xla"),
        ("softmax", "backward", "xla"),
        ("rms_norm", "backward", "kernel"),
    ]
    assert {row.shape for row in table} == {X.shape}
    assert str(table).splitlines()[1].split()[:2] == ["rms_norm", "forward"]


@pytest.mark.parametrize("options", [None, {"xla_embed_ir_in_executable": True}])
def test_explain_sees_through_a_function_that_is_compiled_already(options):
    f = jax.jit(jnorm.rms_norm, compiler_options=options)
    f(X)
    assert len(jnorm.explain(f, X)) == len(jnorm.explain(f, X)) == 1
    assert str(jnorm.explain(jax.numpy.sin, X)) == "No jnorm op runs in this function."


def test_explain_takes_a_function_and_not_its_result():
    with pytest.raises(TypeError, match="explain: fn is a ndarray, but must be a function"):
        jnorm.explain(X)


def test_forward_mode_and_empty_arrays_take_xla_even_if_a_kernel_is_forced():
    forced = functools.partial(jnorm.rms_norm, implementation="kernel")
    table = [
        *jnorm.explain(lambda x: jax.jvp(forced, (x,), (x,)), X),
        *jnorm.explain(forced, X[:0]),
    ]
    reasons = [row.reason for row in table if row.implementation == "xla"]
    assert reasons == ["forward mode has no kernels", "the array is empty"]


def test_the_switch_overrides_a_forced_kernel(monkeypatch):
    monkeypatch.setenv("JNORM_IMPLEMENTATION", "xla")
    assert kernel_count(lambda x: loss(x, x[0], how="kernel"), X) == 0
    monkeypatch.setenv("JNORM_IMPLEMENTATION", "off")
    with pytest.raises(ValueError, match="JNORM_IMPLEMENTATION is 'off'"):
        kernel_count(lambda x: loss(x, x[0], how=None), X)


def test_a_forced_kernel_says_why_there_is_none():
    traced = jax.jit(lambda x: jnorm.rms_norm(x, implementation="kernel")).trace(X)
    with pytest.raises(ValueError, match=r"rms_norm.*CPUs and NVIDIA GPUs only"):
        traced.lower(lowering_platforms=("tpu",))


def test_the_self_check_has_every_op():
    functions = {
        name for name in jnorm.__all__ if callable(getattr(jnorm, name)) and name.islower()
    }
    helpers = {"activation_sharding", "deepnet_constants", "deepnet_init", "explain"}
    assert set(self_check.CASES) == functions - helpers


@pytest.mark.parametrize(
    ("error", "path", "status"),
    [(0, "xla", 0), (1e-3, "xla", 1), (1e-3, "kernel", 1), (np.nan, "kernel", 1)],
)
def test_the_self_check_fails_on_a_wrong_result(monkeypatch, capsys, error, path, status):
    def mean(x, implementation=None):
        factor = 1 + error if implementation == path else 1
        return jnorm.mean(x, -1, implementation=implementation) * factor

    case = self_check.CASES["mean"]._replace(ours=mean)
    monkeypatch.setattr(self_check, "CASES", {"mean": case})
    monkeypatch.setattr(sys, "argv", ["jnorm"])
    assert self_check.main() == status
    output = capsys.readouterr().out
    assert f"jax {jax.__version__}" in output
    assert ("WRONG" in output) == bool(status)
