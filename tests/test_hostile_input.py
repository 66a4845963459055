"""Values that break textbook formulas: huge, tiny, far from zero, spiked, tied and very many.

Each test fixes a shape, which costs one compilation, and draws many rows of data for it.
"""

import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from agreement import assert_agrees, values_and_gradients
from hypothesis import given, settings
from samples import classes_for, noise
from xla_forms import OTHER_FORMS

import jnorm
from jnorm._backends.xla import rows as xla_rows

PATTERNS = {
    "noise": lambda z: z,
    "constant": np.ones_like,
    "ties": np.round,
    "spike": lambda z: np.where(z == z.max(), 1, z / 1e4),
    "heavy tails": lambda z: z**9,
    "positive": abs,
}
many = settings(max_examples=30)
pytestmark = pytest.mark.grid
too_large_to_emulate = pytest.mark.parametrize(
    "every_backend", ["xla", "kernel", *OTHER_FORMS], indirect=True
)


@pytest.fixture
def implementation(every_backend):
    return every_backend


@st.composite
def row_of(draw, width, dtype, specials):
    """Finite values from 1e-30 to 1e37, or as far as float16 goes, and maybe some `specials`."""
    random = np.random.default_rng(draw(st.integers(0, 99)))
    row = PATTERNS[draw(st.sampled_from(sorted(PATTERNS)))](random.standard_normal(width))
    row = row / (abs(row).max() or 1) + draw(st.sampled_from([0, 0, 1, -100, 1e4, 1e6]))
    low, high = (-3, 4.8) if dtype == "float16" else (-30, 37)
    exponent = draw(st.floats(low, high) | st.floats(-1, 3) | st.sampled_from([low, high]))
    row *= 10**exponent / (abs(row).max() or 1)
    row[abs(row) < 1e-36] = 0  # XLA reads subnormal numbers as 0.
    if specials and draw(st.booleans()):
        share = draw(st.sampled_from([0.1, 0.9, 1]))
        row[random.random(width) < share] = draw(st.sampled_from(specials))
    return row


def rows(shape, dtype, specials=(), axis=-1):
    """Arrays whose every line along `axis` is drawn on its own."""
    others = list(shape)
    width = others.pop(axis)
    count = int(np.prod(others))

    def assembled(lines):
        return np.moveaxis(np.reshape(lines, (*others, width)), -1, axis).astype(jnp.dtype(dtype))

    return st.lists(row_of(width, dtype, specials), min_size=count, max_size=count).map(assembled)


def hidden_from(data, x):
    """`x` with NaN in some entries, and the mask that hides them."""
    threshold = data.draw(st.sampled_from([-9, -1, 0, 1.5]))
    where = noise(*x.shape, seed=data.draw(st.integers(0, 99))) > threshold
    return np.where(where, x, np.nan).astype(x.dtype), where


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "options"),
    [
        ("layer_norm", (3, 96), "float32", {"return_stats": True}),
        ("layer_norm", (2, 199), "float32", {}),
        ("layer_norm", (1, 7), "bfloat16", {}),
        ("layer_norm", (37, 2), "float16", {"axis": 0}),
        ("rms_norm", (1, 4), "float32", {"return_stats": True}),
        ("rms_norm", (3, 1), "bfloat16", {}),
        ("rms_norm", (2, 4096), "float16", {}),
        ("l2_normalize", (2, 4096), "float32", {}),
        ("l2_normalize", (1, 9), "float16", {}),
        ("batch_norm", (67, 1), "float32", {"return_stats": True}),
        ("batch_norm", (67, 2), "float32", {"return_stats": True}),
        ("group_norm", (1, 48, 4), "float32", {"num_groups": 2, "activation": "silu"}),
    ],
)
@many
@given(data=st.data())
def test_norms(name, shape, dtype, options, implementation, data):
    axis = {"batch_norm": 0, "group_norm": 1}.get(name, options.get("axis", -1))
    x, where = hidden_from(data, data.draw(rows(shape, dtype, axis=axis)))
    arrays = {"x": x, "where": where} if "return_stats" in options else {"x": np.nan_to_num(x)}
    if name != "l2_normalize":  # Real checkpoints hold scales of 0.
        arrays["scale"] = np.round(noise(shape[options.get("axis", -1)], offset=1))
    epsilon = data.draw(st.sampled_from([1e-6, 1e-12, 0]))
    assert_agrees(
        name,
        **arrays,
        **options,
        epsilon=np.array(epsilon, np.float32),
        implementation=implementation,
    )


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@many
@given(data=st.data())
def test_deep_norm(dtype, implementation, data):
    x, gx = data.draw(rows((2, 64), dtype)), data.draw(rows((2, 64), dtype))
    alpha = np.array(data.draw(st.sampled_from([0, 0.3, 6.6874])), np.float32)
    assert_agrees("deep_norm", x=x, gx=gx, alpha=alpha, implementation=implementation)


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "axis"),
    [
        ("logsumexp", (3, 199), "float32", 1),
        ("logsumexp", (4096, 1), "bfloat16", 0),
        ("logsumexp", (3, 5), "float32", 1),
        ("softmax", (1, 4), "float32", 1),
        ("softmax", (2, 70000), "float16", 1),
        ("log_softmax", (2, 67), "float32", 1),
        ("log_softmax", (2, 1), "bfloat16", 1),
        ("mean", (3, 199), "float32", 1),
        ("mean", (4096, 1), "bfloat16", 0),
    ],
)
@many
@given(data=st.data())
def test_reductions(name, shape, dtype, axis, implementation, data):
    limits = jnp.finfo(dtype)
    specials = -np.inf, np.inf, float(limits.min), float(limits.max)
    x, where = hidden_from(data, data.draw(rows(shape, dtype, specials, axis)))
    arrays = {"a" if name == "logsumexp" else "x": x, "where": where}
    assert_agrees(name, **arrays, axis=axis, implementation=implementation)


@many
@given(a=rows((2, 67), "float32", (-np.inf,)), b=rows((2, 67), "float32", (0,)))
def test_weighted_logsumexp(implementation, a, b):
    """The sum of the weights must be in range too."""
    assert_agrees(
        "logsumexp", a=a, b=np.minimum(abs(b), 1e37 / 67), axis=1, implementation=implementation
    )


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((3, 4096), "float32", {"reduction": "none"}),
        ((1, 2), "bfloat16", {}),
        ((2, 199), "float16", {"label_smoothing": 0.1, "z_loss": 1e-4}),
        ((2, 67), "float32", {"softcap": 30.0}),
    ],
)
@many
@given(data=st.data())
def test_cross_entropy(shape, dtype, options, implementation, data):
    specials = () if "label_smoothing" in options else (-np.inf, -1e9)
    logits = data.draw(rows(shape, dtype, specials))
    logits[:, 0] = np.nan_to_num(logits[:, 0].astype(np.float32), neginf=0)
    labels = data.draw(st.sampled_from([logits.argmax(-1), classes_for(*shape)])).astype(np.int32)
    assert_agrees(
        "cross_entropy", logits=logits, labels=labels, **options, implementation=implementation
    )


@many
@given(logits=rows((3, 67), "float32", (-np.inf,)), weights=rows((3, 67), "float32", (0,)))
def test_cross_entropy_with_probabilities(implementation, logits, weights):
    weights = np.where(logits == -np.inf, 0, abs(weights.astype(np.float64)))
    labels = (weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300)).astype(np.float32)
    assert_agrees("cross_entropy", logits=logits, labels=labels, implementation=implementation)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("shape", [(2, 64), (99, 3)])
def test_logits_that_xla_may_compute_twice(name, shape, implementation):
    """Fused into each pass, the product can round differently from the peak that was found."""
    x = noise(*shape, spread=1e12)
    y = jax.jit(lambda x: getattr(jnorm, name)(0.3 * x + 1, implementation=implementation))(x)
    np.testing.assert_array_equal(y if name == "softmax" else np.exp(y), x == x.max(-1)[:, None])


def test_a_peak_that_xla_rounds_down_the_second_time(implementation):
    def log_softmax(x):
        return jnorm.log_softmax(jnorm.softmax(x, 0) + x / 3, 0)

    got = jax.jit(jnorm.fuse(log_softmax, implementation=implementation))(noise(10, 64))
    np.testing.assert_allclose(np.exp(got).sum(0), 1, 1e-5)


@pytest.mark.parametrize(
    ("name", "width"),
    [("layer_norm", 8), ("layer_norm", 5), ("instance_norm", 8), ("batch_norm", 8)],
)
def test_a_constant_row_that_comes_out_of_a_product(name, width, implementation):
    """XLA may subtract the mean from the product before it rounds that."""

    def norm(x, gain):
        return getattr(jnorm, name)(x * gain, implementation=implementation)

    for function in (norm, jnorm.fuse(norm)):
        y = jax.jit(function)(np.full((4, 8, width), 1234.567, np.float32), np.float32(777.77))
        np.testing.assert_array_equal(y, 0)


@pytest.mark.parametrize("step", [1e4, 1e30])
def test_a_row_whose_first_eighth_is_unlike_the_rest(step, implementation):
    x = noise(2, 4096) + np.float32(step) * (np.arange(4096) < 512)
    assert_agrees("layer_norm", x=x, return_stats=True, implementation=implementation)


def test_the_gradient_of_alpha_where_that_of_x_underflows(implementation):
    x, gx = noise(2, 64, spread=1e35), noise(2, 64, spread=1e35, seed=1)
    dy, arrays = noise(2, 64, spread=1e-6), {"x": x, "gx": gx, "alpha": np.array(2, np.float32)}
    _, gradients = values_and_gradients("deep_norm", [dy], **arrays, implementation=implementation)
    reference.assert_close(gradients["alpha"], reference.deep_norm(**arrays)[1](dy)["alpha"])


def test_a_huge_weight_beside_a_huge_entry(implementation):
    a, b = np.full((2, 67), 1e8, np.float32), np.zeros((2, 67), np.float32)
    b[:, 0] = 1e37, 1e-37
    assert_agrees("logsumexp", a=a, b=b, axis=1, implementation=implementation)


@pytest.mark.parametrize("spread", [1e-17, 1e17, 1e25])
def test_the_gradients_of_given_statistics_stay_in_range(spread, implementation):
    x, mean, std = (
        noise(5, 3, spread=spread),
        noise(3, spread=spread),
        np.full(3, spread, "float32"),
    )
    options = {"mean": mean, "channel_axis": -1, "implementation": implementation}
    assert_agrees("normalize", image=x, std=std, **options)
    if spread < 1e19:
        assert_agrees("batch_norm", x=x, variance=std**2, epsilon=0.0, **options)


LONG = 2**21 + 3


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "options"),
    [
        ("mean", (LONG,), "float32", {}),
        ("mean", (LONG, 2), "float32", {"axis": 0}),
        ("layer_norm", (1, LONG), "float32", {}),
        ("layer_norm", (LONG // 2, 2), "float32", {"scale": noise(2), "bias": noise(2)}),
        ("rms_norm", (8192, 128), "bfloat16", {"scale": noise(128, dtype="bfloat16")}),
        ("batch_norm", (LONG // 2, 2), "float32", {"bias": noise(2)}),
        ("log_softmax", (LONG,), "float32", {}),
    ],
)
@too_large_to_emulate
def test_sums_of_millions(name, shape, dtype, options, implementation, monkeypatch):
    # A GPU adds up a pair in a tree, as it does one array. A CPU would add it in a single chain.
    monkeypatch.setattr(xla_rows, "sum_together", lambda a, b, axes: (a.sum(axes), b.sum(axes)))
    x = noise(*shape, dtype=dtype, offset=1000 if dtype == "float32" else 1)
    assert_agrees(name, x=x, **options, cotangent_offset=9, implementation=implementation)


@pytest.mark.parametrize(
    "name", ["softmax", "log_softmax", "logsumexp", "layer_norm", "rms_norm", "l2_normalize"]
)
@pytest.mark.parametrize("width", [8, 4])
@too_large_to_emulate
def test_special_values_in_arrays_that_xla_hands_to_a_library(name, width, implementation):
    """From 4096 elements, a CPU's reductions have their own rules for NaN."""
    x = noise(4096, width)
    x[0, 3], x[1, 0], x[2, :2], x[3] = np.nan, np.nan, np.inf, -np.inf
    x[4, :2] = np.inf, np.finfo(np.float32).max
    function = getattr(jnorm, name)
    large, small = (function(rows, axis=-1, implementation=implementation) for rows in (x, x[:6]))
    assert np.isnan(large[:2]).all()
    np.testing.assert_allclose(large[:6], small, rtol=1e-5, atol=1e-6)
    if name == "softmax":
        np.testing.assert_array_equal(large[2:5, :2], [[0.5, 0.5], [0, 0], [1, 0]])
