"""Group, instance and batch normalisation, against the reference."""

import numpy as np
import pytest
from agreement import assert_agrees
from samples import noise

import jnorm

pytestmark = pytest.mark.grid


def inputs_of(shape, channel_axis, dtype="float32"):
    channels = shape[channel_axis]
    return {
        "x": noise(*shape, dtype=dtype, offset=3),
        "scale": noise(channels, offset=1, seed=1),
        "bias": noise(channels, seed=2),
        "channel_axis": channel_axis,
    }


@pytest.mark.parametrize(
    ("name", "shape", "channel_axis", "dtype", "options"),
    [
        ("group_norm", (3, 17, 19, 40), -1, "bfloat16", {"num_groups": 4, "activation": "silu"}),
        ("group_norm", (3, 40, 17, 19), 1, "float32", {"num_groups": 8, "activation": "silu"}),
        ("group_norm", (5, 12), -1, "float16", {"num_groups": 1, "dtype": "float32"}),
        ("group_norm", (6, 5, 7), 0, "float32", {"num_groups": 3, "scale_offset": 1.0}),
        ("instance_norm", (3, 61, 67, 3), -1, "float32", {}),
        ("instance_norm", (2, 5, 199), 1, "float16", {"epsilon": 0.1}),
        ("instance_norm", (40, 4, 5, 24), -1, "float32", {}),
        ("group_norm", (2, 3, 75, 24), -1, "float32", {"num_groups": 8}),
        ("batch_norm", (1031, 37), -1, "bfloat16", {}),
        ("batch_norm", (7, 24, 15, 15), 1, "float32", {"epsilon": np.array(0.1, np.float32)}),
    ],
)
def test_layouts_and_options(name, shape, channel_axis, dtype, options, implementation):
    arrays = inputs_of(shape, channel_axis, dtype)
    assert_agrees(name, **arrays, **options, return_stats=True, implementation=implementation)


@pytest.mark.parametrize(
    ("name", "options"), [("group_norm", {"num_groups": 2}), ("batch_norm", {})]
)
def test_padded_sequences_with_a_scale_an_example(name, options, implementation):
    assert_agrees(
        name,
        x=noise(3, 21, 6),
        scale=noise(3, 1, 6, seed=1),
        where=np.arange(21)[:, None] < np.array([21, 5, 1])[:, None, None],
        **options,
        return_stats=True,
        implementation=implementation,
    )


def test_channels_at_every_distance_from_zero(implementation):
    """A variance from the mean square loses digits long before the offset looks large."""
    x = noise(1031, 37, dtype="bfloat16", offset=np.linspace(0, 6, 37))
    assert_agrees("batch_norm", x=x, dtype="float32", implementation=implementation)


def test_float64(implementation, x64):
    arrays = inputs_of((2, 9, 12), -1, "float64")
    assert_agrees(
        "group_norm", **arrays, num_groups=3, activation="silu", implementation=implementation
    )


@pytest.mark.parametrize(
    ("channel_axis", "dtype", "options"),
    [(-1, "float32", {"where": noise(9, 1) > 0}), (1, "bfloat16", {"scale_offset": 1.0})],
)
def test_batch_norm_with_running_statistics(channel_axis, dtype, options, implementation):
    arrays = inputs_of((4, 9, 33), channel_axis, dtype)
    arrays |= {"mean": 3 + arrays["bias"][::-1], "variance": arrays["scale"][::-1] ** 2}
    epsilon = np.array(1e-3, np.float32)
    assert_agrees("batch_norm", **arrays, **options, epsilon=epsilon, implementation=implementation)


def test_running_statistics_far_from_zero_do_not_cancel(implementation):
    assert_agrees(
        "batch_norm",
        x=noise(8, 5, offset=1e6),
        mean=noise(5, offset=1e6),
        variance=noise(5, offset=2, spread=0.1),
        implementation=implementation,
    )


def test_batch_norm_returns_the_running_statistics_it_was_given():
    _, stats = jnorm.batch_norm(noise(3, 2), mean=[1, 2], variance=[3, 4], return_stats=True)
    assert stats.mean.tolist() == [[1, 2]]
    assert stats.variance.tolist() == [[3, 4]]
