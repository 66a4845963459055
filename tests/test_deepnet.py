"""DeepNet's constants and initialiser (arXiv 2203.00555)."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jnorm


@pytest.mark.parametrize(
    ("encoder_layers", "decoder_layers", "encoder", "decoder"),
    [
        (12, 0, (2.2134, 0.3195), None),
        (0, np.int64(1000), None, (6.6874, 0.1057)),
        (16, 1, (1.62, 0.435), (1.3161, 0.5373)),
        (1, 27, (0.9953, 0.7080), (3.0, 0.2357)),
    ],
)
def test_constants(encoder_layers, decoder_layers, encoder, decoder):
    got = jnorm.deepnet_constants(encoder_layers=encoder_layers, decoder_layers=decoder_layers)
    for stack, want in [(got.encoder, encoder), (got.decoder, decoder)]:
        assert (stack and (stack.alpha, stack.gain)) == pytest.approx(want, abs=5e-5)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_initialiser_scales_xavier_normal(dtype):
    key, shape = jax.random.key(0), (3, 20, 30)
    want = jax.nn.initializers.xavier_normal()(key, shape, dtype) / 4
    got = jnorm.deepnet_init(np.float32(0.25))(key, shape, dtype)
    np.testing.assert_array_equal(got, want, strict=True)


def test_only_the_value_third_of_fused_weights_gets_the_gain():
    weights = jnorm.deepnet_init(0.25, fused_qkv=True)(jax.random.key(0), (300, 3 * 100))
    thirds = np.split(np.asarray(weights), 3, axis=-1)
    deviations = np.sqrt(2 / (300 + 100)) * np.array([1, 1, 0.25])
    np.testing.assert_allclose([third.std() for third in thirds], deviations, rtol=0.02)
    np.testing.assert_allclose(np.corrcoef([x.ravel() for x in thirds]), np.eye(3), atol=0.03)
