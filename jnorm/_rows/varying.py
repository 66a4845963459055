"""The axes of `shard_map` along which an array may differ between devices."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array


def varying_axes(arrays: Sequence[Array]) -> frozenset:
    return frozenset().union(*(jax.typeof(array).manual_axis_type.varying for array in arrays))


def vary(array: Array, axes: Any) -> Array:
    missing = set(axes) - varying_axes([array])
    return jax.lax.pcast(array, tuple(sorted(missing, key=str)), to="varying") if missing else array
