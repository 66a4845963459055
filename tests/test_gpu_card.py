"""What only a real GPU can show: large grids, large offsets and repeatable sums."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from agreement import assert_agrees, noise, values_and_gradients

import jnorm

pytestmark = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")


@pytest.mark.parametrize("width", [64, 130])
def test_more_than_65536_rows(width):
    x = noise(70001, width, dtype="bfloat16")
    assert_agrees("layer_norm", x=x, scale=noise(width), implementation="kernel")


@pytest.mark.parametrize("width", [128, 4096, 50257])
def test_more_than_two_to_the_31_elements(width):
    """Rows repeat with a prime period, so an offset that wraps reads or writes the wrong one."""
    period = 7
    pattern, seeds = (noise(period, width, dtype="bfloat16", seed=seed) for seed in (1, 2))
    repeats = (1 << 31) // pattern.size + 2

    @jax.jit
    def run(pattern, seeds):
        x, dy = (jnp.tile(rows, (repeats, 1)) for rows in (pattern, seeds))
        y, pull = jax.vjp(functools.partial(jnorm.rms_norm, implementation="kernel"), x)
        results = (result.reshape(repeats, period, width) for result in (y, *pull(dy)))
        return [(result.min(0), result.max(0)) for result in results]

    (y,), pull = reference.rms_norm(pattern)
    wanted = y, pull(seeds)["x"]._replace(dtype=pattern.dtype)
    for extremes, want in zip(run(pattern, seeds), wanted, strict=True):
        for got in extremes:
            reference.assert_close(got, want)


@pytest.mark.parametrize("width", [128, 768, 8192])
def test_parameter_gradients_are_bit_identical(width):
    rows = (1 << 24) // width + 3
    arguments = {"x": noise(rows, width), "scale": noise(width), "bias": noise(width)}
    cotangents = [noise(rows, width, seed=1)]
    first, *others = (
        values_and_gradients("layer_norm", cotangents, **arguments, implementation="kernel")[1]
        for _ in range(5)
    )
    for gradients in others:
        for name in ("scale", "bias"):
            np.testing.assert_array_equal(gradients[name].view("u4"), first[name].view("u4"))
