"""What `fuse` takes, what it leaves to plain JAX, and what it says when it leaves everything."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax_layers import needs_nnx, nnx
from jax import P, lax
from lowering import kernel_count
from op_table import assert_close, gradients, scalar, value_and_gradients
from samples import noise

import jnorm
from jnorm._fuse import vocabulary

X, Y, SCALE, MATRIX = noise(6, 24), noise(6, 24, seed=1), noise(24, offset=1), noise(24, 24) / 5
forced = functools.partial(jnorm.fuse, implementation="kernel")


def rms(x):
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)


def assert_fused(f, *args, tolerance=1e-5):
    """`fuse(f)` is one op, with a kernel each way, and has the values and gradients of `f`."""
    both = jax.jit(value_and_gradients(forced(f)))
    rows = {(row.function, row.phase, row.implementation) for row in jnorm.explain(both, *args)}
    name = getattr(f, "__name__", type(f).__name__)
    assert rows == {(name, "forward", "kernel"), (name, "backward", "kernel")}
    assert_close(both(*args), jax.jit(value_and_gradients(f))(*args), tolerance)


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.3, 0.3),))


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x)


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), tangents[0]))


@jax.custom_vjp
def fake_quantize(x, step):
    return jnp.round(x / step) * step


fake_quantize.defvjp(lambda *args: (fake_quantize(*args), None), lambda _, g: (g, None))

FUSABLE = {
    "true shapes": lambda x, y: x - x.sum(-1, keepdims=True) / x.shape[-1] + y * len(x),
    "no keepdims": lambda x, y: (x - x.mean(-1)[:, None], y.var(-1), x.min(1)),
    "down the rows": lambda x, y: (x - x.max(0)) * y.std(0),
    "all axes": lambda x, y: x / abs(y).max(),
    "no reduction": lambda x, y: jax.nn.gelu(x, approximate=False) * y,
    "pytrees": lambda x, y: {"a": [rms(x), None], "b": (y, x + y)},
    "a closure": lambda x, y: rms(x + y) * SCALE,
    "products around it": lambda x, y: rms(jnp.tanh(x) @ MATRIX + y) @ MATRIX,
    "a sum of everything last": lambda x, y: (jnorm.layer_norm(x) * y).sum(),
    "a reshaped parameter": lambda x, y: rms(x) * y[0].reshape(2, 12).T.ravel(),
    "an outer product": lambda x, y: rms(x[:, :1] * y[0]),
    "stop_gradient": lambda x, y: x * lax.stop_gradient(rms(x + y)) + y,
    "jax.nn.softmax": lambda x, y: jax.nn.softmax(x * y, where=y > -1),
    "jax.nn.logsumexp": lambda x, y: jnp.exp(x - jax.nn.logsumexp(x + y, -1, keepdims=True)),
    "jnorm's reductions": lambda x, y: (
        jnorm.softmax(x) * jnorm.mean(y, -1, keepdims=True) / jnorm.logsumexp(y, -1, keepdims=True)
    ),
    "ties": lambda x, y: jnp.round(x) + (x - lax.stop_gradient(x) + jnp.round(y)).max(-1)[:, None],
    "any and counts": lambda x, y: x * (y > 2).any(-1, keepdims=True) + (x > 0).sum(-1)[:, None],
    "positions": lambda x, y: rms(jnp.tril(x) + y),
    "sums spread the other way": lambda x, y: x[:, :6] - x[:, :6].sum(-1) * y[:, :6],
    "a checkpoint": lambda x, y: jax.checkpoint(rms)(x) * y,
    "a nested fuse": lambda x, y: jnorm.fuse(rms)(x) * y,
    "vmap inside": lambda x, y: jax.vmap(jnorm.layer_norm)(x) * jax.vmap(rms)(y),
    "a broadcast custom_jvp": lambda x, y: jnp.logaddexp(rms(x), y[0]),
    "custom_jvps with two results": lambda x, y: rms(jnp.hypot(rms(x), jax.nn.soft_sign(y))),
    "a custom_vjp that is not linear": lambda x, y: clip_gradient(rms(x)) * y * 3,
    "a custom_vjp with a statistic": lambda x, y: (
        y * fake_quantize(x, x.max(-1, keepdims=True) / 7)
    ),
    "a cast that rounds": lambda x, y: (rms(x) - lax.reduce_precision(rms(x), 8, 3)) + y,
}


@pytest.mark.grid
@pytest.mark.parametrize("name", FUSABLE)
def test_it_is_one_op_with_the_functions_values_and_gradients(name):
    assert_fused(FUSABLE[name], X, Y)


@pytest.mark.parametrize("shape", [(24,), (1, 24), (6, 1), (1,)])
def test_one_row_and_rows_of_one(shape):
    def f(x, y):
        return jnorm.rms_norm(x, epsilon=1.0) * y + (x * y).sum(-1, keepdims=True)

    assert_fused(f, noise(*shape), noise(*shape, seed=1))


@pytest.mark.grid
@pytest.mark.parametrize(
    "f",
    [
        lambda x: straight_through(3 * rms(x)) ** 3,
        lambda x: jax.nn.softplus(x * x.sum()) + jnp.sinc(x),
        lambda x: jax.nn.squareplus(x * x.sum()) + jnp.hypot(x, 1 + x.max()),
        lambda x: jax.nn.softmax(jnp.sin(x)) * jax.nn.relu(x + 0.5),
    ],
)
def test_custom_rules_hold_in_higher_derivatives(f, implementation):
    x = np.array([0.0, 0.3, -0.8], np.float32)

    def derivatives(f):
        return jax.jit(lambda x: (jax.hessian(scalar(f))(x), jax.jacrev(jax.hessian(scalar(f)))(x)))

    assert_close(derivatives(jnorm.fuse(f, implementation=implementation))(x), derivatives(f)(x))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x * jnp.maximum(jnp.floor(jnp.log2(abs(x).max(-1, keepdims=True))), 1),
        lambda x: fake_quantize(x, 1 + jnp.sqrt((x * x).sum(-1, keepdims=True))),
    ],
)
def test_no_gradient_reaches_an_infinite_slope_behind_a_flat_step(f):
    assert_fused(f, X * (np.arange(6) != 2)[:, None])


EXTREMES = {
    "input": lambda x, axis: x.min(axis, keepdims=True),
    "product": lambda x, axis: (jnorm.rms_norm(x, axis=axis) * 0.3 / 7).max(axis, keepdims=True),
    "sum": lambda x, axis: (jnorm.rms_norm(x, axis=axis) + x / 3).max(axis, keepdims=True),
    "square of a sum": lambda x, axis: ((jnp.tanh(x) * x + x / 3) ** 2).max(axis, keepdims=True),
}


@pytest.mark.grid
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("name", EXTREMES)
def test_ties_share_the_gradient_of_an_extreme_however_it_is_rounded(name, axis, every_backend):
    x = np.tile(noise(16, 32), (2, 2))

    def f(x):
        return EXTREMES[name](x, axis) * x

    got = jax.jit(gradients(jnorm.fuse(f, implementation=every_backend)))(x)
    with jax.enable_x64():  # Under jit, JAX itself may miss an extreme that it computes twice.
        want = gradients(f)(x.astype(np.float64))
    np.testing.assert_allclose(got[0], want[0], 1e-4, 1e-4)


@pytest.mark.grid
@pytest.mark.parametrize(
    ("choose", "margin"), [(jnp.maximum, 0.37), (jnp.minimum, -0.37), (jnp.maximum, 0)]
)
def test_the_gradient_of_a_choice_between_sums_of_products(choose, margin, every_backend):
    """XLA may round such a sum one way for the result, and another to compare it with that."""

    def f(x):
        p = jax.nn.softmax(x.max((0, 2), keepdims=True) + x / 3, (0, 2))
        return choose(p, p + margin)

    def value_and_gradient(f, x):
        y, pull = jax.vjp(f, x)
        return y, *pull(noise(*x.shape, seed=1).astype(y.dtype))

    x, fused = noise(12, 33, 100), jnorm.fuse(f, implementation=every_backend)
    _, got = jax.jit(lambda x: value_and_gradient(fused, x))(x)
    with jax.enable_x64():
        _, want = value_and_gradient(f, x.astype(np.float64))
    np.testing.assert_allclose(got, want, atol=1e-6)


def test_a_function_that_changes_its_arguments_still_does():
    def f(x, state):
        state["peak"] = x.max(-1)
        return rms(x)

    @jax.jit
    def peak(x):
        state = {"peak": jnp.zeros(6)}
        jnorm.fuse(f)(x, state)
        return state["peak"]

    np.testing.assert_array_equal(peak(X), X.max(-1))


def test_a_cast_to_half_precision_rounds(implementation):
    def f(x):
        return x - x.astype(jnp.bfloat16).astype(jnp.float32) + 0 * x.sum(-1, keepdims=True)

    got = jnorm.fuse(f, implementation=implementation)(X)
    np.testing.assert_array_equal(got, X - X.astype(jnp.bfloat16).astype(np.float32))


def test_half_precision_is_rounded_once(implementation):
    x, y = X.astype(jnp.bfloat16), Y.astype(jnp.bfloat16)
    got = jnorm.fuse(lambda x, y: (x * y + x) * y.max(-1)[:, None], implementation=implementation)
    wide, other = x.astype(np.float64), y.astype(np.float64)
    want = (wide * other + wide) * other.max(-1)[:, None]
    np.testing.assert_allclose(got(x, y).astype(np.float32), want, rtol=2**-8)


def test_gradients_from_inside_and_outside_the_kernel_are_added_before_they_are_rounded():
    def f(scale):
        wide = scale.astype(jnp.float32)
        return (X * wide - X.max(-1, keepdims=True)).sum() - wide @ X.sum(0) + wide.sum() / 64

    got = jax.jit(jax.grad(forced(f)))(SCALE.astype(jnp.bfloat16))
    np.testing.assert_array_equal(got.astype(np.float32), 1 / 64)


def test_flaxs_layer_norm_as_it_is():
    layer = pytest.importorskip("flax.linen").LayerNorm()
    assert_fused(layer.apply, {"params": {"scale": SCALE, "bias": Y[0]}}, X)


def test_equinoxs_layer_norm_as_it_is():
    layer = pytest.importorskip("equinox").nn.LayerNorm(24)
    got = jax.vmap(forced(layer))(X)
    assert_close(got, jax.vmap(layer)(X))


@needs_nnx
def test_a_layer_that_changes_between_calls_is_seen_to():
    layer = nnx.RMSNorm(24, rngs=nnx.Rngs(0))
    fused = forced(layer)
    before = fused(X)
    layer.scale[...] *= 2
    assert_close(fused(X), 2 * before)


def test_gemmas_rms_norm_as_it_is():
    def gemma(x, scale):
        variance = jnp.mean(jnp.square(x.astype(jnp.float32)), axis=-1, keepdims=True)
        normed = x * jnp.reciprocal(jnp.sqrt(variance + 1e-6))
        return (normed * (1 + jnp.expand_dims(scale, range(x.ndim - 1)))).astype(x.dtype)

    assert_fused(gemma, X, SCALE)
    assert_fused(gemma, X.astype(jnp.bfloat16), SCALE, tolerance=2e-2)


def test_leaves_that_are_not_arrays_stay_as_they_are():
    def f(x, axis, *, mode):
        return x - getattr(x, mode)(axis, keepdims=True), mode, axis

    y, *rest = forced(f)(X, 0, mode="max")
    assert rest == ["max", 0]
    np.testing.assert_array_equal(y, X - X.max(0))
    assert inspect.signature(jnorm.fuse(implementation="xla")(f)) == inspect.signature(f)


def long_chain(x):
    for _ in range(1200):
        x = x * 0.999 + 0.001
    return rms(x)


def logged(x):
    jax.debug.callback(lambda: None)
    return rms(x)


UNFUSABLE = {
    "sort": lambda x: rms(jnp.sort(x)),
    "cumsum": lambda x: jnp.cumsum(x, -1) / abs(x).sum(-1, keepdims=True),
    "reduce_max": lambda x: rms(x) - x.max(0),
    "dot_general": lambda x: rms(rms(x) @ MATRIX),
    "debug_callback": logged,
    "400 steps": long_chain,
}


@pytest.mark.parametrize("cause", UNFUSABLE)
def test_what_cannot_be_fused_runs_as_it_is_and_explain_says_why(cause):
    f = UNFUSABLE[cause]
    np.testing.assert_array_equal(jax.jit(jnorm.fuse(f))(X), jax.jit(f)(X))
    (row,) = jnorm.explain(jnorm.fuse(f), X)
    assert (row.phase, row.implementation) == ("unfused", "xla")
    assert cause in row.reason
    assert "test_fuse.py:" in row.reason
    with pytest.raises(ValueError, match=f"implementation='kernel' is not possible.*{cause}"):
        forced(f)(X)


def test_a_function_that_needs_values_runs_as_it_is():
    large = jnp.ones((1024, 4096))
    assert jnorm.fuse(lambda x: x.sum(-1) if x[0, 0] > 0 else x)(large).shape == (1024,)


def test_a_functions_own_error_reaches_its_caller():
    with pytest.raises(TypeError, match="broadcast"):
        forced(lambda x: x + x.T)(X)


def test_bad_arguments():
    with pytest.raises(TypeError, match="fuse: fn is a str"):
        jnorm.fuse("kernel")
    with pytest.raises(ValueError, match="fuse: implementation is 'fast'"):
        jnorm.fuse(rms, implementation="fast")


def test_no_rows():
    assert forced(rms)(X[:0]).shape == (0, 24)


def test_an_op_inside_can_refuse_kernels():
    fused = jnorm.fuse(lambda x: 2 * jnorm.rms_norm(x, implementation="xla"))
    assert kernel_count(fused, X) == 0


def test_a_jax_with_other_primitives_costs_only_the_fusion(monkeypatch):
    monkeypatch.setattr(vocabulary, "JNORM_OP", None)
    monkeypatch.setattr(vocabulary, "is_known", None)

    def f(x, gx):
        return jnorm.deep_norm(x, gx, SCALE[:23], alpha=2.0)

    def plain(x, gx):
        return jax.nn.standardize(2 * x + gx, epsilon=1e-6) * SCALE[:23]

    args = X[:, :23], Y[:, :23]
    assert_close(gradients(jnorm.fuse(f))(*args), gradients(plain)(*args))


@pytest.mark.parametrize("manner", ["shard_map", "hint"])
def test_dropout_and_a_shared_parameter_on_a_mesh(manner):
    def f(x, scale):
        keep = jax.random.bernoulli(jax.random.key(0), 1.0, x.shape) & (x > -1)
        return rms(jnp.where(keep, x, 0)) * scale

    mesh = jax.make_mesh(
        (2,), ("data",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2]
    )
    want, sharded = gradients(f)(X, SCALE), forced(f)
    if manner == "shard_map":
        sharded = jax.shard_map(sharded, in_specs=(P("data"), P()), out_specs=P("data"))
    with jax.set_mesh(mesh), jnorm.activation_sharding(P("data") if manner == "hint" else None):
        assert_close(jax.jit(gradients(sharded))(jax.device_put(X, P("data")), SCALE), want)


@pytest.mark.parametrize("spec", [P("data"), P(None, "data")], ids=["rows", "features"])
def test_a_reshape_into_groups_on_an_explicit_mesh(spec):
    def f(x, scale):
        return rms(jnp.tanh(x).reshape(6, 4, 6)).reshape(x.shape) * scale

    want = gradients(f)(X, SCALE)
    with jax.set_mesh(jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])):
        args = jax.device_put((X, SCALE), (spec, P(*spec[1:])))
        assert_close(jax.jit(gradients(forced(f)))(*args), want)
        assert jax.jit(forced(f))(*args).sharding == jax.jit(f)(*args).sharding
