"""What plain XLA is handed on an accelerator. The hostile inputs check the values of each form."""

import functools
import math
import re

import jax
import numpy as np
import pytest
from agreement import assert_agrees
from jax import P
from jax.sharding import AxisType
from op_table import assert_close, value_and_gradients
from samples import noise
from xla_forms import OTHER_FORMS, in_form

import jnorm

group_norm_with_silu = functools.partial(jnorm.group_norm, num_groups=4, activation="silu")


def longest_chain_of_reads(fn, x, platform):
    """How many reductions over all of `x` wait for one another, in the lowered program."""
    lowered = jax.jit(fn).trace(x).lower(lowering_platforms=(platform,))
    body = max(lowered.as_text().split("func.func"), key=lambda text: text.count("reduce("))
    whole, depths = f"(tensor<{'x'.join(map(str, x.shape))}xf32>", {}
    for name, rest in re.findall(r"^\s+(%\w+) = (.*)", body, re.MULTILINE):
        before = max((depths.get(operand, 0) for operand in re.findall(r"%\w+", rest)), default=0)
        depths[name] = before + ("stablehlo.reduce(" in rest and whole in rest)
    return max(depths.values())


@pytest.mark.parametrize(
    "norm", [jnorm.layer_norm, jnorm.rms_norm, jnorm.l2_normalize, jnorm.batch_norm]
)
def test_a_norm_reads_its_input_once_for_its_statistics_on_a_tpu(norm):
    x = jax.ShapeDtypeStruct((64, 32, 256), np.float32)
    assert longest_chain_of_reads(norm, x, "tpu") == 1


def test_the_count_of_reads_sees_two():
    x = jax.ShapeDtypeStruct((64, 256), np.float32)
    assert longest_chain_of_reads(lambda x: (x - x.mean(0)).max(0), x, "tpu") == 2


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
@pytest.mark.parametrize("norm", [jnorm.instance_norm, jnorm.batch_norm, group_norm_with_silu])
def test_the_backward_of_a_channel_norm_makes_two_long_sums(norm, platform):
    x, scale = noise(2, 8, 8, 16), noise(16)
    y, pull = jax.vjp(functools.partial(norm, implementation="xla"), x, scale, scale)
    traced = jax.jit(lambda pull, dy: pull(dy)).trace(pull, y)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    summed = re.findall(r"stablehlo.reduce\(.*: \(tensor<([\dx]+)xf32>", text)
    assert [math.prod(map(int, shape.split("x"))) for shape in summed].count(x.size) == 2


@pytest.mark.grid
@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("group_norm", (2, 20, 24, 12), {"num_groups": 4, "activation": "silu"}),
        ("batch_norm", (60, 12, 2, 3), {"channel_axis": 1}),
        ("layer_norm", (480, 12), {}),
        ("layer_norm", (2, 40000), {}),
    ],
)
def test_sums_that_a_gpu_takes_in_pieces(name, shape, options):
    channels = shape[options.get("channel_axis", -1)]
    arrays = {"scale": noise(channels, seed=1), "bias": noise(channels, seed=2)}
    with in_form("xla_for_gpus"):
        assert_agrees(name, x=noise(*shape, offset=50), **arrays, **options, implementation="xla")


def test_integers_that_are_summed_in_pieces_keep_their_dtype(x64):
    def f(x):
        return x / (x > 0).sum(0, np.int32, keepdims=True)

    x = noise(480, 12)
    with in_form("xla_for_gpus"):
        assert_close(jnorm.fuse(f, implementation="xla")(x), f(jax.numpy.asarray(x)))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    ("norm", "spec"), [(jnorm.layer_norm, P(None, "data")), (jnorm.batch_norm, P("data"))]
)
@pytest.mark.parametrize("form", OTHER_FORMS)
def test_each_shard_makes_its_own_sums(form, norm, spec, kind):
    x = noise(64, 512, offset=100)
    f = value_and_gradients(lambda x: norm(x, implementation="xla"))
    want = jax.jit(f)(x)
    mesh = jax.make_mesh((4,), ("data",), (kind,), devices=jax.devices("cpu")[:4])
    with in_form(form), jax.set_mesh(mesh):
        sharded = jax.device_put(x, spec)
        compiled = jax.jit(f).lower(sharded).compile()
        assert_close(compiled(sharded), want)
    assert not re.search("all-gather|all-to-all|collective-permute", compiled.as_text())


@pytest.mark.parametrize("devices", [2, 6, 8])
def test_a_constant_row_that_is_split_between_devices(devices):
    mesh = jax.make_mesh(
        (devices,), ("model",), (AxisType.Auto,), devices=jax.devices("cpu")[:devices]
    )
    x = np.broadcast_to(noise(64, 1, spread=1e30), (64, 3072))
    with in_form("xla_for_tpus"), jax.set_mesh(mesh):
        y = jnorm.layer_norm(jax.device_put(x, P(None, "model")), implementation="xla")
    np.testing.assert_array_equal(y, 0)


def test_a_large_array_on_an_auto_mesh_of_cpus_branches_to_the_careful_passes():
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,), devices=jax.devices("cpu")[:4])
    x = noise(1024, 1024)
    x[-1] = x[-1] * 1e30
    want = jnorm.layer_norm(x)
    with jax.set_mesh(mesh):
        assert_close(jnorm.layer_norm(jax.device_put(x, P("data"))), want)


def test_sharded_features_take_one_collective_more_than_flax():
    """Flax has one in the forward and one in the backward, and ours one more for the centre."""
    mesh = jax.make_mesh((4,), ("model",), (AxisType.Auto,), devices=jax.devices("cpu")[:4])
    f = value_and_gradients(lambda x: jnorm.layer_norm(x, implementation="xla"))
    with in_form("xla_for_tpus"), jax.set_mesh(mesh):
        x = jax.device_put(noise(64, 1024), P(None, "model"))
        text = jax.jit(f).lower(x).compile().as_text()
    assert len(re.findall(r"= [^=]*f32\[64[^=]* all-reduce\(", text)) == 3
