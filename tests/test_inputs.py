"""Arguments as people have them: NumPy arrays, lists, integers and traced scalars."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from reference import assert_close
from samples import noise

import jnorm

X = np.array([[1, 2, 7], [0, 5, 3]])
(NORMALISED,), _ = reference.layer_norm(X)


class Wrapper:
    def __jax_array__(self):
        return jnp.asarray(X, jnp.float32)


@pytest.mark.parametrize(
    "x",
    [
        pytest.param(X.astype(np.float64), id="float64"),
        pytest.param(X.astype(">f4"), id="big-endian"),
        pytest.param(np.asfortranarray(X, np.float32), id="column-major"),
        pytest.param(X.astype(np.uint8), id="uint8"),
        pytest.param(X.tolist(), id="lists"),
        pytest.param(tuple(X), id="tuple of arrays"),
        pytest.param(Wrapper(), id="__jax_array__"),
    ],
)
def test_anything_like_an_array(x):
    assert_close(jnorm.layer_norm(x), NORMALISED)


def test_lists_for_every_array():
    where = [True, False, True]
    (want,), _ = reference.deep_norm(X, X**2, X[0], X[1], alpha=2, where=where)
    got = jnorm.deep_norm(X.tolist(), (X**2).tolist(), *X.tolist(), alpha=2, where=where)
    assert_close(got, want)
    (want,), _ = reference.cross_entropy(X, np.array([2, 0]), weights=[1, 0.5], class_weights=X[0])
    got = jnorm.cross_entropy(X.tolist(), [2, 0], weights=[True, 0.5], class_weights=[1, 2, 7])
    assert_close(got, want)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "l2_normalize"])
def test_booleans_count_as_float32(name):
    (want,), _ = getattr(reference, name)(X > 2)
    assert_close(getattr(jnorm, name)(X > 2), want)


def test_a_list_of_traced_scalars():
    assert_close(jax.grad(lambda a: jnorm.logsumexp([a, 2 * a, 0.0]))(0.0), 1)


def test_python_scalars():
    assert jnorm.mean(3) == jnorm.logsumexp(3.0) == 3
    assert_close(jnorm.cross_entropy([0.0, 0.0], 1), np.log(2))


@pytest.mark.parametrize(
    "options",
    [
        {"axis": np.int64(-1), "epsilon": np.float32(1e-6), "return_stats": np.False_},
        {"axis": np.array([1]), "epsilon": np.array(1e-6), "dtype": np.dtype("float32")},
        {"axis": range(1, 2), "epsilon": np.array([1e-6]), "dtype": float},
        {"axis": [1], "epsilon": jnp.array(1e-6), "return_stats": 0},
    ],
)
def test_numpy_values_as_options(options):
    assert_close(jnorm.layer_norm(X, **options), NORMALISED)


def test_numpy_scalars_as_loss_options():
    options = {"ignore_index": np.int8(1), "softcap": np.float32(4), "z_loss": np.float64(0.5)}
    (want,), _ = reference.cross_entropy(X, np.array([2, 1]), **options)
    got = jnorm.linear_cross_entropy(X, np.eye(3), [2, 1], chunk_size=np.int32(1), **options)
    assert_close(got, want)


def test_a_traced_epsilon_is_read_at_run_time():
    norm, x = jax.jit(lambda x, epsilon: jnorm.rms_norm(x, epsilon=epsilon)), noise(2, 3)
    for epsilon in (0.0, 0.5):
        assert_close(norm(x, epsilon), reference.rms_norm(x, epsilon=epsilon)[0][0])


def test_traced_statistics_skip_the_checks_of_their_values():
    assert_close(jax.jit(jnorm.normalize)(X, 0.5, 0.25), (X - 0.5) / 0.25)
