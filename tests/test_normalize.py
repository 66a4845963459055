"""Image normalisation."""

import numpy as np
import pytest
import reference
from agreement import assert_agrees
from samples import noise

import jnorm

IMAGENET = jnorm.IMAGENET_MEAN, jnorm.IMAGENET_STD


def pixels(*shape, dtype="uint8"):
    return np.random.default_rng(0).integers(0, 256, shape).astype(dtype)


@pytest.mark.parametrize(
    ("image", "options"),
    [
        (pixels(2, 75, 77, 3), {"channel_axis": -1, "max_value": 255}),
        (pixels(2, 5, 9, 11, dtype="int16"), {"channel_axis": 1, "dtype": "float16"}),
        (pixels(9, 11, 4), {"channel_axis": 2, "max_value": 255, "dtype": "bfloat16"}),
        (noise(2, 2, 1, 9, 11, dtype="bfloat16"), {"channel_axis": -3}),
        (noise(9, 11, 3), {"channel_axis": -1, "max_value": np.array(2, np.float32)}),
    ],
)
def test_values_and_gradients(image, options, implementation):
    channels = image.shape[options["channel_axis"]]
    mean, std = noise(channels, offset=0.5, spread=0.1), noise(channels, offset=0.25, spread=0.02)
    assert_agrees(
        "normalize", image=image, mean=mean, std=std, **options, implementation=implementation
    )


@pytest.mark.parametrize("width", [12, 44, 60])
def test_a_bfloat16_result_with_a_ragged_end(width, implementation):
    statistics = {"mean": noise(width), "std": noise(width, offset=9), "channel_axis": -1}
    assert_agrees(
        "normalize",
        image=pixels(9, width),
        **statistics,
        dtype="bfloat16",
        implementation=implementation,
    )


def test_float64(implementation, x64):
    mean, std = map(np.array, IMAGENET)
    options = {"max_value": 255, "dtype": "float64", "implementation": implementation}
    assert_agrees("normalize", image=pixels(4, 5, 3), mean=mean, std=std, **options)


@pytest.mark.parametrize(
    ("shape", "channel_axis", "mean", "std"),
    [
        ((2, 4, 5, 3), -1, *IMAGENET),
        ((2, 3, 4, 5), 1, list(jnorm.CLIP_MEAN), list(jnorm.CLIP_STD)),
        ((3, 4, 5), 0, jnorm.IMAGENET_MEAN, 0.5),
        ((4, 5), -1, 0.5, 0.25),
        ((3, 4, 3), -1, np.reshape(jnorm.IMAGENET_MEAN, (3, 1, 1)), 1),
    ],
)
def test_the_channel_axis_is_found(shape, channel_axis, mean, std):
    image = pixels(*shape)
    (want,), _ = reference.normalize(image, mean, std, channel_axis=channel_axis, max_value=255)
    reference.assert_close(jnorm.normalize(image, mean, std, max_value=255), want)


@pytest.mark.parametrize(
    ("mean", "std", "options"), [(127.5, 64, {}), (0.5, 0.25, {"max_value": 1})]
)
def test_an_integer_image_need_not_be_scaled(mean, std, options):
    image = pixels(4, 5)
    reference.assert_close(jnorm.normalize(image, mean, std, **options), (image - mean) / std)


def test_the_published_statistics():
    assert IMAGENET == ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    np.testing.assert_allclose(jnorm.CLIP_MEAN, [0.4815, 0.4578, 0.4082], atol=5e-5)
    np.testing.assert_allclose(jnorm.CLIP_STD, [0.2686, 0.2613, 0.2758], atol=5e-5)
