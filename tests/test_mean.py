"""`mean`, against the reference and as a stand-in for `jnp.mean`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from agreement import assert_agrees
from samples import noise

import jnorm


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((37, 199), "float32", {}),
        ((3, 50257), "float16", {"axis": -1, "keepdims": True}),
        ((1031, 37), "bfloat16", {"axis": 0, "dtype": "float32"}),
        ((9, 33, 131), "float32", {"axis": (2, 0), "where": noise(33, 131) > 0}),
        ((5, 1), "float32", {"axis": 1, "dtype": "bfloat16"}),
    ],
)
def test_values_and_gradients(shape, dtype, options, implementation):
    x = noise(*shape, dtype=dtype, offset=3)
    assert_agrees("mean", x=x, **options, implementation=implementation)


def test_float64(implementation, x64):
    assert_agrees("mean", x=noise(7, 199, dtype="float64"), axis=1, implementation=implementation)


@pytest.mark.parametrize(
    ("x", "options"),
    [
        (np.arange(200, 212, dtype=np.uint8).reshape(3, 4), {"axis": 1}),
        (np.full(5, 2**31 - 1, np.int32), {}),
        (noise(3, 4) > 0, {"axis": 0, "where": noise(3, 1) > -9}),
        (noise(3, 4) + 1j * noise(3, 4, seed=1), {"axis": -1, "keepdims": True}),
        (noise(3, 4), {"dtype": jnp.complex64}),
        (noise(3, 4), {"axis": ()}),
        (np.array(2.5, np.float32), {}),
        (noise(4), {"where": True}),
    ],
)
def test_it_stands_in_for_jnp_mean(x, options, implementation):
    got, want = jnorm.mean(x, **options, implementation=implementation), jnp.mean(x, **options)
    np.testing.assert_allclose(got, want, rtol=1e-6, strict=True)


@pytest.mark.parametrize(("own", "dtype"), [("int32", "int32"), ("float8_e4m3fn", "float32")])
def test_dtypes_that_have_no_kernel(own, dtype):
    x = np.array([1, 2, 4, 8], own)
    np.testing.assert_array_equal(jnorm.mean(x, dtype=dtype), jnp.mean(x, dtype=dtype), strict=True)


def test_the_complex_gradient_is_that_of_jnp_mean():
    z = noise(5) + 1j * noise(5, seed=1)
    got, want = (jax.jit(jax.grad(lambda z, f=f: abs(f(z))))(z) for f in (jnorm.mean, jnp.mean))
    np.testing.assert_allclose(got, want, rtol=1e-6)
