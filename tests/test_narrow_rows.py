"""Rows of a few elements, which CPU kernels turn so that each lane of a vector holds a row."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agreement import assert_agrees
from samples import classes_for, every_loss_option, mask_that_keeps, noise

import jnorm

pytestmark = pytest.mark.grid
ROWS = 37  # Whole groups of rows and a short one, whatever the size of a vector.


@pytest.mark.parametrize("width", range(1, 14))
@pytest.mark.parametrize("name", ["log_softmax", "l2_normalize"])
def test_every_width(name, width, implementation):
    dtype = ("float32", "bfloat16", "float16")[width % 3]
    where = noise(ROWS, width, seed=1) > -1
    x = np.where(where, noise(ROWS, width, spread=4), np.nan).astype(jnp.dtype(dtype))
    assert_agrees(name, x=x, where=where, implementation=implementation)


@pytest.mark.parametrize("classes", [2, 3, 10])
def test_a_loss_with_every_option(classes, implementation):
    labels = classes_for(ROWS, classes)
    assert_agrees(
        "cross_entropy",
        logits=noise(ROWS, classes, spread=4),
        labels=labels,
        where=mask_that_keeps(labels, classes),
        **every_loss_option((ROWS,), classes),
        implementation=implementation,
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_only_some_rows_need_careful_statistics(dtype, implementation, x64):
    x = noise(ROWS, 5, dtype=dtype)
    x[[3, 35]] += 1e5
    x[20] *= 1e30
    scale, bias = noise(5, dtype=dtype, offset=1), noise(5, dtype=dtype, seed=1)
    assert_agrees("layer_norm", x=x, scale=scale, bias=bias, implementation=implementation)


@pytest.mark.parametrize("name", ["softmax", "logsumexp"])
def test_rows_that_are_not_neighbours(name, implementation):
    """The mask keeps the first two axes apart, and a kernel goes along the longer one."""
    logits = {"a" if name == "logsumexp" else "x": noise(ROWS, 3, 6, spread=4)}
    assert_agrees(name, **logits, axis=-1, where=noise(3, 6) > -1, implementation=implementation)


@pytest.mark.parametrize("width", [3, 7])
def test_a_row_has_the_same_bits_in_any_batch(width):
    x, where = noise(ROWS, 3, width), noise(3, width) > -1
    with jax.default_device(jax.devices("cpu")[0]):
        whole = jnorm.log_softmax(x, where=where)
        np.testing.assert_array_equal(whole[20:22], jnorm.log_softmax(x[20:22], where=where))
