"""On many devices every op gives the one-device result, and never gathers its activations."""

import contextlib
import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from jax import P
from jax.sharding import AxisType
from lowering import kernels_in
from op_table import FEATURES, OPS, SHAPE, assert_close, gradients, labels_for, scalar
from samples import noise

import jnorm

pytestmark = pytest.mark.grid
Auto, Explicit = AxisType.Auto, AxisType.Explicit
ROWS, SPLIT_FEATURES = P("data", "model"), P("data", None, "model")


def mesh(*types):
    return jax.make_mesh((2, 2), ("data", "model"), types, devices=jax.devices("cpu")[:4])


def with_gradients(f):
    """Seeds the backward with the outputs, which have the right sharding on any mesh."""

    def run(*args):
        outputs, pull = jax.vjp(f, *args)
        return outputs, pull(jax.tree.map(jnp.cos, outputs))

    return run


@functools.cache
def on_one_device(op):
    return jax.jit(with_gradients(op.plain))(*op.arguments())


def place(op, devices, activations, parameters):
    def spec(x):
        return (
            activations if x.ndim == 3 else P(*[None] * (x.ndim - 1), parameters) if x.ndim else P()
        )

    return [jax.device_put(x, jax.NamedSharding(devices, spec(x))) for x in op.arguments()]


def largest_transfer(compiled):
    """The most floats that any step other than a sum moves between devices."""
    pattern = r"= \(?f32\[([\d,]*)\].* (?:all-gather|all-to-all|collective-permute)\S*\("
    shapes = re.findall(pattern, compiled.as_text())
    return max((math.prod(map(int, filter(None, shape.split(",")))) for shape in shapes), default=0)


def run(f, args, kernels, gathers=0):
    lowered = jax.jit(f).lower(*args)
    compiled = lowered.compile()
    assert kernels is None or bool(kernels_in(lowered)) == kernels
    assert largest_transfer(compiled) <= gathers
    return compiled(*args)


LAYOUTS = {
    "rows": (ROWS, None),
    "features": (SPLIT_FEATURES, "model"),
    "parameters": (P("data"), "data"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("name", OPS)
def test_meshes(name, kind, layout):
    op, (activations, parameters) = OPS[name], LAYOUTS[layout]
    if name.startswith("linear_") and layout == "features":
        activations = P("data")  # Its "features" are the vocabulary, on the kernel.
    if (name, kind, layout) == ("fuse", "explicit", "parameters"):
        pytest.skip("a fused function takes the shardings that JAX takes, and JAX rejects these")
    devices = mesh(*[Auto if kind == "auto" else Explicit] * 2)
    f = functools.partial(op.ours, implementation="kernel" if kind == "explicit" else None)
    args = place(op, devices, activations, parameters)
    parameter_size = max((x.size for x in args if x.ndim < 3), default=0)
    with jax.set_mesh(devices):
        got = run(
            with_gradients(f), args, kind == "explicit", parameter_size * (layout == "parameters")
        )
    assert_close(got, on_one_device(op))


@pytest.mark.parametrize("name", OPS)
def test_plain_xla_and_second_derivatives_on_an_explicit_mesh(name):
    op, devices = OPS[name], mesh(Explicit, Explicit)

    def second(f):
        return lambda *args: jax.jvp(with_gradients(f), args, args)

    activations = P("data") if name.startswith("linear_") else SPLIT_FEATURES
    with jax.set_mesh(devices):
        f = second(functools.partial(op.ours, implementation="xla"))
        got = run(f, place(op, devices, activations, "model"), False)
    assert_close(got, jax.jit(second(op.plain))(*op.arguments()))


@pytest.mark.parametrize("name", OPS)
def test_a_hint_keeps_kernels_on_an_auto_mesh(name):
    op, devices = OPS[name], mesh(Auto, Auto)
    f = with_gradients(functools.partial(op.ours, implementation="kernel"))
    with jnorm.activation_sharding(jax.NamedSharding(devices, ROWS)):
        assert_close(run(f, place(op, devices, ROWS, None), True), on_one_device(op))


def test_hints_that_are_wrong_or_do_not_fit_change_no_result():
    op, devices = OPS["layer_norm"], mesh(Auto, Auto)
    args, f = place(op, devices, ROWS, None), jax.jit(with_gradients(op.ours))
    hints = [
        (None, False),
        (P("model"), True),
        (P(None, ("data", "model")), False),
        (ROWS, True),
    ]
    with jax.set_mesh(devices):
        for hint, has_kernels in hints:
            with jnorm.activation_sharding(hint):
                assert bool(kernels_in(f.lower(*args))) == has_kernels
                assert_close(f(*args), on_one_device(op))
        with pytest.raises(ValueError, match="'batch'"), jnorm.activation_sharding(P("batch")):
            f(*args)
        with pytest.raises(ValueError, match=r"rms_norm.*activation_sharding"):
            jnorm.rms_norm(args[0], implementation="kernel")


@pytest.mark.parametrize("types", [(Explicit, Explicit), (Explicit, Auto)])
@pytest.mark.parametrize("name", ["layer_norm", "linear_cross_entropy"])
def test_eager_with_and_without_a_mesh_in_force(name, types):
    op, devices = OPS[name], mesh(*types)
    args = place(op, devices, ROWS, None)
    assert_close(op.ours(*args), on_one_device(op)[0])
    with jax.set_mesh(devices):
        assert_close(with_gradients(op.ours)(*args), on_one_device(op))


@pytest.mark.parametrize("layout", ["rows", "features"])
@pytest.mark.parametrize("name", ["layer_norm", "log_softmax"])
def test_other_transformations_on_an_explicit_mesh(name, layout):
    op, devices = OPS[name], mesh(Explicit, Explicit)

    def transformed(f):
        over_examples = (0,) + (None,) * (len(op.shapes) - 1)
        return lambda *args: (
            jax.jvp(gradients(jax.checkpoint(f)), args, args),
            gradients(jax.vmap(f, over_examples))(*args),
            jax.vmap(gradients(f), over_examples)(*args),
        )

    want = jax.jit(transformed(op.plain))(*op.arguments())
    with jax.set_mesh(devices):
        assert_close(
            run(
                transformed(functools.partial(op.ours, implementation="kernel")),
                place(op, devices, *LAYOUTS[layout]),
                True,
            ),
            want,
        )


ACROSS_ROWS = "batch_norm", "cross_entropy", "linear_cross_entropy", "linear_divergence"
ROW_WISE = [name for name in OPS if name not in ACROSS_ROWS]


@pytest.mark.parametrize("name", ROW_WISE)
def test_shard_map_over_rows(name):
    op, devices = OPS[name], mesh(Auto, Auto)
    specs = tuple(P(("data", "model")) if len(shape) == 3 else P() for shape in op.shapes)
    f = functools.partial(op.ours, implementation="kernel")
    mapped = jax.shard_map(f, mesh=devices, in_specs=specs, out_specs=specs[0])
    assert_close(
        run(with_gradients(mapped), place(op, devices, specs[0], None), True), on_one_device(op)
    )


def plain_losses(logits):
    picked = jax.nn.one_hot(labels_for(logits), FEATURES) * jax.nn.log_softmax(logits)
    return -picked.sum(-1)


# Name: (function of local arrays and axis_name, of whole arrays, axis to split, output is split).
NAMED = {
    "layer_norm": (
        lambda x, **how: jnorm.layer_norm(x, **how),
        lambda x: OPS["layer_norm"].plain(x, 1, 0)[0],
        2,
        True,
    ),
    "rstd": (
        lambda x, **how: jnorm.layer_norm(x, return_stats=True, **how)[1].rstd,
        lambda x: OPS["layer_norm"].plain(x, 1, 0)[1][1],
        2,
        False,
    ),
    "batch variance": (
        lambda x, **how: jnorm.batch_norm(x, return_stats=True, **how)[1].variance,
        lambda x: x.var((0, 1), keepdims=True),
        0,
        False,
    ),
    "mean": (lambda x, **how: jnorm.mean(x, 0, **how), lambda x: x.mean(0), 0, False),
    "logsumexp": (OPS["logsumexp"].ours, OPS["logsumexp"].plain, 2, False),
    "softmax": (jnorm.softmax, jax.nn.softmax, 2, True),
    "cross_entropy": (OPS["cross_entropy"].ours, OPS["cross_entropy"].plain, 2, False),
    "linear_cross_entropy": (
        lambda k, **how: OPS["linear_cross_entropy"].ours(
            np.ones((4, 6, 24), "f") / 9, k.reshape(24, -1), **how
        ),
        lambda k: OPS["linear_cross_entropy"].plain(
            np.ones((4, 6, 24), "f") / 9, k.reshape(24, -1)
        ),
        2,
        False,
    ),
}


@pytest.mark.parametrize("mapper", ["vmap", "shard_map", "shard_map without check_vma"])
@pytest.mark.parametrize("name", NAMED)
def test_axis_name(name, mapper):
    local, whole, axis, is_split = NAMED[name]
    local = functools.partial(local, axis_name="model", implementation="kernel")
    spec = P(*[None] * axis, "model")

    def with_vmap(x):
        parts = jax.vmap(local, out_axes=0 if is_split else None, axis_name="model")(
            jnp.stack(jnp.split(x, 2, axis))
        )
        return jnp.concatenate(list(parts), axis) if is_split else parts

    mapped = jax.shard_map(
        local,
        mesh=mesh(Auto, Auto),
        in_specs=spec,
        out_specs=spec if is_split else P(),
        check_vma=mapper == "shard_map",
    )

    def transformed(f):
        return lambda x: (f(x), jax.jvp(jax.grad(scalar(f)), (x,), (jnp.cos(x),)))

    (x,) = OPS["mean"].arguments()
    with jax.default_device(jax.devices("cpu")[0]):
        got = jax.jit(transformed(with_vmap if mapper == "vmap" else mapped))(x)
    assert_close(got, jax.jit(transformed(whole))(x))


def test_pmap_with_groups_of_devices():
    from jnorm._rows.row import NamedAxes

    (x,) = OPS["mean"].arguments()
    named = NamedAxes(("i",), ((0, 1), (2, 3)))
    f = gradients(lambda x: jnorm.batch_norm(x, axis_name=named, implementation="kernel"))
    (got,) = jax.pmap(f, "i", devices=jax.devices("cpu")[:4])(x)
    want = [
        gradients(lambda x: OPS["batch_norm"].plain(x, 1)[0])(half)[0] for half in (x[:2], x[2:])
    ]
    assert_close(got, np.concatenate(want))


@pytest.mark.parametrize("types", [(Auto, Auto), (Explicit, Explicit)])
def test_loss_options_with_a_sharded_vocabulary(types):
    hidden, kernel = OPS["linear_cross_entropy"].arguments()
    bias, labels = np.cos(kernel[0]), np.asarray(labels_for(hidden))
    weights, class_weights = 1 + hidden[..., 0] ** 2, 1 + kernel[1] ** 2

    def losses(hidden, kernel, bias, weights, class_weights, logits):
        options = {
            "weights": weights,
            "class_weights": class_weights,
            "softcap": 5.0,
            "return_aux": True,
        }
        fused = jnorm.linear_cross_entropy(
            hidden, kernel, labels, bias=bias, chunk_size=5, **options
        )
        each = jnorm.linear_cross_entropy(
            hidden, kernel.T, labels, transpose_kernel=True, chunk_size=5, reduction="none"
        )
        loss, aux = jnorm.cross_entropy(logits, labels, label_smoothing=0.1, **options)
        return fused[0] + fused[1].logsumexp.mean() + jnp.sin(each).sum() + loss, (fused[1], aux)

    f = jax.value_and_grad(losses, range(6), has_aux=True)
    args = hidden, kernel, bias, weights, class_weights, hidden @ kernel
    specs = P("data"), P(None, "model"), P("model"), P("data"), P("model"), SPLIT_FEATURES
    want, devices = jax.jit(f)(*args), mesh(*types)
    placed = [
        jax.device_put(x, jax.NamedSharding(devices, s)) for x, s in zip(args, specs, strict=True)
    ]
    with jax.set_mesh(devices):
        assert_close(run(f, placed, None, gathers=FEATURES), want)


@pytest.mark.parametrize("kind", ["auto", "hinted", "explicit"])
@pytest.mark.parametrize("spec", [ROWS, P(("data", "model"))])
def test_the_linear_loss_chunks_each_devices_own_tokens(kind, spec):
    devices = mesh(*[Explicit if kind == "explicit" else Auto] * 2)
    batch, tokens, features, classes = 16, 4096, 64, 8192
    args = [
        jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(devices, own))
        for shape, dtype, own in [
            ((batch, tokens, features), np.float32, spec),
            ((features, classes), np.float32, P()),
            ((batch, tokens), np.int32, spec),
        ]
    ]
    hint = jnorm.activation_sharding(spec) if kind == "hinted" else contextlib.nullcontext()
    with jax.set_mesh(devices), hint:
        compiled = jax.jit(jax.grad(jnorm.linear_cross_entropy, (0, 1))).lower(*args).compile()
    own_logits = 4 * batch * tokens * classes / devices.size
    assert compiled.memory_analysis().temp_size_in_bytes < own_logits / 3
    assert largest_transfer(compiled) == 0


def test_the_check_for_gathers_sees_one():
    devices = mesh(Auto, Auto)
    (x,) = place(OPS["mean"], devices, ROWS, None)
    gather = jax.jit(lambda x: x + 1, out_shardings=jax.NamedSharding(devices, P()))
    assert largest_transfer(gather.lower(x).compile()) == math.prod(SHAPE)


@pytest.mark.parametrize("spec", [P(), P("data")])
def test_kernels_run_when_an_explicit_axis_is_idle(spec):
    op, devices = OPS["layer_norm"], mesh(Explicit, Explicit)
    with jax.set_mesh(devices):
        got = run(with_gradients(op.ours), place(op, devices, spec, None), True)
    assert_close(got, on_one_device(op))


def test_batch_norm_with_given_vectors_that_are_sharded_unalike():
    def f(x, scale, bias, mean, variance):
        return jnorm.batch_norm(x, scale, bias, mean=mean, variance=variance)

    x, scale, bias = OPS["layer_norm"].arguments()
    args = x, scale, bias, np.cos(scale), 1 + bias**2
    specs = P("data"), P("data"), P("model"), P(("data", "model")), P("model")
    want = jax.jit(with_gradients(f))(*args)
    with jax.set_mesh(mesh(Explicit, Explicit)):
        assert_close(jax.jit(with_gradients(f))(*jax.device_put(args, specs)), want)


def test_class_weights_under_vmap_over_an_explicit_axis():
    (logits,) = OPS["cross_entropy"].arguments()
    labels, weights = np.asarray(labels_for(logits)), 1 + logits[0, 0] ** 2
    f = jax.vmap(jax.grad(functools.partial(jnorm.cross_entropy, class_weights=weights)))
    want = f(logits, labels)
    with jax.set_mesh(mesh(Explicit, Explicit)):
        assert_close(run(f, jax.device_put((logits, labels), P("data")), True), want)


@pytest.mark.parametrize("axis", [None, 0])
def test_the_gradient_of_a_mean_over_a_sharded_axis(axis):
    (x,) = OPS["mean"].arguments()
    with jax.set_mesh(mesh(Explicit, Explicit)):
        f = gradients(lambda x: jnorm.mean(x, axis, implementation="kernel"))
        (got,) = run(f, [jax.device_put(x, P("data"))], True)
    assert got.sharding.spec == P("data", None, None)
    assert_close(got, jax.jit(gradients(lambda x: x.mean(axis)))(x))


@pytest.mark.parametrize("name", ["cross_entropy", "linear_cross_entropy"])
def test_a_loss_in_a_shard_map_over_one_of_two_explicit_axes(name):
    op, devices = OPS[name], mesh(Explicit, Explicit)
    activations = SPLIT_FEATURES if name == "cross_entropy" else P("data")
    mapped = jax.shard_map(
        lambda *args: jax.lax.pmean(op.ours(*args, implementation="kernel"), "data"),
        in_specs=(P("data"), P())[: len(op.shapes)],
        out_specs=P(),
        axis_names={"data"},
    )
    with jax.set_mesh(devices):
        args = place(op, devices, activations, "model")
        # JAX 0.10 gathers the arguments of any shard_map over the Explicit axes that it leaves out.
        gathers = math.prod(SHAPE) if jax.__version_info__ < (0, 11) else 0
        got = run(with_gradients(mapped), args, True, gathers)
    assert_close(got, on_one_device(op))


@pytest.mark.parametrize(
    ("name", "hint"), [("rms_norm", P("data")), ("linear_cross_entropy", P("model"))]
)
def test_a_hint_under_vmap_with_spmd_axis_name(name, hint):
    op = OPS[name]
    x, parameter = op.arguments()
    args = np.stack([x, np.cos(x)]), parameter
    ours = jax.vmap(op.ours, (0, None), spmd_axis_name="data")
    with jax.set_mesh(mesh(Auto, Auto)), jnorm.activation_sharding(hint):
        got = jax.jit(gradients(ours))(*args)
    assert_close(got, jax.jit(gradients(jax.vmap(op.plain, (0, None))))(*args))


def test_the_gradient_of_class_weights_inside_a_partial_shard_map():
    mesh = jax.make_mesh((2, 2), ("a", "b"), (Explicit, Explicit), devices=jax.devices("cpu")[:4])
    logits, labels, weights = noise(2, 4, 6), np.arange(4, dtype=np.int32), 1 + noise(6) ** 2

    @functools.partial(
        jax.shard_map, in_specs=(P(), P("a"), P()), out_specs=P("a"), axis_names={"a"}
    )
    def losses(weights, logits, labels):
        return jnorm.cross_entropy(logits[0], labels, class_weights=weights)[None]

    with jax.set_mesh(mesh):
        sharded = jax.device_put((logits, labels), (P("a", "b"), P("b")))
        got = jax.jit(jax.grad(lambda *args: losses(*args).sum()))(weights, *sharded)
    first, second = (
        reference.cross_entropy(x, labels, class_weights=weights)[1](1)["class_weights"]
        for x in logits
    )
    want = reference.Exact(first.value + second.value, first.size + second.size)
    reference.assert_close(got, want)


def test_the_gradient_of_class_weights_beside_an_idle_axis():
    hidden, kernel = OPS["linear_cross_entropy"].arguments()
    labels, weights = np.asarray(labels_for(hidden)), 1 + kernel[0] ** 2

    @jax.jit
    @jax.grad
    def gradient(weights, hidden):
        return jnorm.linear_cross_entropy(hidden, kernel, labels, class_weights=weights)

    with jax.set_mesh(mesh(Explicit, Explicit)):
        got = gradient(weights, jax.device_put(hidden, P("data")))
    want = reference.linear_cross_entropy(hidden, kernel, labels, class_weights=weights)[1](1)
    reference.assert_close(got, want["class_weights"])


@pytest.mark.parametrize(
    ("reduction", "chunk_size"), [("sum", None), pytest.param("none", 2, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("kind", [Auto, Explicit])
def test_devices_add_the_gradients_of_the_linear_loss_in_float32(kind, reduction, chunk_size):
    """Each device's part needs more digits than bfloat16 has, and the parts nearly cancel."""
    arrays = {
        "hidden": np.array([[256, 0], [1, 0], [256, 0], [0, 0]], "bfloat16"),
        "kernel": np.array([[0, 0, 0, 0], [256, 1, 256, 0]], "bfloat16"),
        "bias": np.zeros(4, "bfloat16"),
    }
    options = {"labels": np.array([0, 0, 2, 2]), "weights": np.array([1, 1 / 256, -1, 0], "f")}
    specs = {"hidden": P("data"), "kernel": P(None, "model"), "bias": P("model")}

    def loss(arrays):
        return jnorm.linear_cross_entropy(
            **arrays, **options, reduction=reduction, chunk_size=chunk_size
        ).sum()

    with jax.set_mesh(mesh(kind, kind)):
        got = jax.jit(jax.grad(loss))(jax.device_put(arrays, specs))
    want = reference.linear_cross_entropy(**arrays, **options, reduction="sum")[1](1)
    for name, gradient in got.items():
        np.testing.assert_array_equal(gradient, want[name].value.astype("bfloat16"), name)


@pytest.mark.parametrize("name", ["rms_norm", "linear_cross_entropy"])
def test_a_reduced_parameter_gets_an_unreduced_gradient(name):
    op = OPS[name]
    with jax.set_mesh(mesh(Explicit, Explicit)):
        x, parameter = map(jax.device_put, op.arguments(), (P("data"), P(reduced={"data"})))
        _, (_, gradient) = jax.jit(with_gradients(op.ours))(x, parameter)
        assert gradient.sharding.spec.unreduced == {"data"}
        assert_close(jax.reshard(gradient, P()), on_one_device(op)[1][1])
