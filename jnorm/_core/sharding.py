"""Runs an op on each device's own shard, wherever the sharding is known while tracing."""

import contextlib
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jnorm._core.op import Values
from jnorm._kernels.row import NamedAxes, Shape

MeshAxes = tuple[Hashable, ...]
_hint = jax.make_user_context()  # Part of jit's cache key, unlike a plain context variable.


def activation_sharding(
    sharding: NamedSharding | PartitionSpec | None,
) -> contextlib.AbstractContextManager[None]:
    """Tells jnorm how activations are sharded on an Auto mesh, so that kernels run there too.

    Under an Auto mesh only the compiler knows the sharding, so jnorm uses plain XLA. Ops traced
    inside this context run their kernels on each shard. A wrong hint moves data between devices,
    but never changes a result. Explicit meshes and `shard_map` need no hint.

    Args:
        sharding: How the leading axes of each op's main input are sharded; the other axes count
            as whole. A `PartitionSpec` refers to the mesh of `jax.set_mesh`. An input that it does
            not fit is left to XLA. `None` switches an outer hint off.

    Example:
        >>> mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,))
        >>> x = jnp.ones((8 * jax.device_count(), 64))
        >>> with jax.set_mesh(mesh), jnorm.activation_sharding(jax.P("data")):
        ...     y = jnorm.rms_norm(x)
    """
    if not isinstance(sharding, NamedSharding | PartitionSpec | None):
        raise TypeError(
            f"activation_sharding: sharding is {sharding!r}; pass a PartitionSpec, such as "
            "jax.P('data'), or a NamedSharding."
        )
    return _hint(sharding)


def mesh_of(arrays: Sequence[Array]) -> Any:
    """The mesh in force, which is empty on one device."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def axes_of(spec: Any, rank: int) -> list[MeshAxes]:
    """The mesh axes that each of an array's axes is split over."""
    entries = [*spec, *[None] * (rank - len(spec))]
    return [
        () if entry is None else entry if isinstance(entry, tuple) else (entry,)
        for entry in entries
    ]


def spec_of(axes: Sequence[MeshAxes]) -> PartitionSpec:
    return PartitionSpec(*(entry or None for entry in axes))


def spec_for(shape: Shape, whole: Shape, split: Sequence[MeshAxes]) -> PartitionSpec:
    """The spec of an array that broadcasts to one of shape `whole`, which is split so."""
    return spec_of(
        [entry if n == m else () for n, m, entry in zip(shape, whole, split, strict=True)]
    )


def mesh_axes(named: NamedAxes) -> frozenset:
    """The names that belong to `shard_map`, not to `vmap`."""
    return frozenset(named.names) & frozenset(jax.sharding.get_abstract_mesh().manual_axes)


def known_sharding(arrays: Sequence[Array]) -> tuple[Any, list[MeshAxes], frozenset]:
    """The mesh, how the first array is split, and the mesh axes for which that is known."""
    mesh, lead, hint = mesh_of(arrays), arrays[0], _hint.value
    split = axes_of(jax.typeof(lead).sharding.spec, lead.ndim)
    if isinstance(hint, NamedSharding):
        mesh, hint = hint.mesh if mesh.empty else mesh, hint.spec
    if hint is None or not mesh.auto_axes or len(hint) > lead.ndim:
        return mesh, split, frozenset(mesh.explicit_axes)
    hinted = axes_of(hint, lead.ndim)
    if unknown := [name for entry in hinted for name in entry if name not in mesh.axis_names]:
        raise ValueError(
            f"activation_sharding: {hint} names {unknown[0]!r}, but the mesh has the axes "
            f"{mesh.axis_names}."
        )
    hinted = [
        own + tuple(name for name in entry if name in mesh.auto_axes)
        for own, entry in zip(split, hinted, strict=True)
    ]
    shards = [math.prod(mesh.shape[name] for name in entry) for entry in hinted]
    if any(n % count != 0 for n, count in zip(lead.shape, shards, strict=True)):
        return mesh, split, frozenset(mesh.explicit_axes)
    return mesh, hinted, frozenset(mesh.explicit_axes + mesh.auto_axes)


def shard_map(
    fn: Callable[..., Any], mesh: Any, manual: frozenset, arrays: Any, specs: Any, out_specs: Any
) -> Any:
    """`jax.shard_map`, after moving any array whose explicit sharding is not the one in `specs`."""

    def move(array: Array, spec: PartitionSpec) -> Array:
        wanted = [
            tuple(n for n in entry if n in mesh.explicit_axes)
            for entry in axes_of(spec, array.ndim)
        ]
        if wanted == axes_of(jax.typeof(array).sharding.spec, array.ndim):
            return array
        return jax.reshard(array, NamedSharding(mesh, spec_of(wanted)))

    mapped = jax.shard_map(fn, mesh=mesh, in_specs=(specs,), out_specs=out_specs, axis_names=manual)
    return mapped(jax.tree.map(move, arrays, specs))


def on_each_shard(
    fn: Callable[[Values, NamedAxes], tuple[Values, Values]],
    inputs: Mapping[str, Array | None],
    axes: Sequence[int],
    named: NamedAxes,
) -> Values:
    """Calls `fn(local inputs, named axes of a row)`, and merges the two dicts that it returns.

    The inputs broadcast to the shape of the first, and reach `fn` with its rank. Of the results,
    the first dict has that shape, and the second has 1 along `axes`.
    """
    given = {name: x for name, x in inputs.items() if x is not None}
    lead = next(iter(given.values()))
    arrays = {name: jnp.expand_dims(x, range(lead.ndim - x.ndim)) for name, x in given.items()}
    mesh, split, manual = known_sharding(list(arrays.values()))
    if not manual:
        elements, per_row = fn(arrays, named)
        return elements | per_row
    across = named.names + tuple(name for axis in axes for name in split[axis])
    elements, per_row = shard_map(
        lambda local: fn(local, NamedAxes(across, named.groups)),
        mesh,
        manual,
        {name: x if x.shape == lead.shape else widen(x) for name, x in arrays.items()},
        {name: spec_for(x.shape, lead.shape, split) for name, x in arrays.items()},
        (
            spec_of(split),
            spec_of([() if axis in axes else entry for axis, entry in enumerate(split)]),
        ),
    )
    return elements | per_row


def widen(parameter: Array) -> Array:
    """Makes the devices add up a half-precision parameter's gradient in float32."""
    is_narrow = jnp.issubdtype(parameter.dtype, jnp.floating) and parameter.dtype.itemsize < 4
    return parameter.astype(jnp.float32) if is_narrow else parameter
