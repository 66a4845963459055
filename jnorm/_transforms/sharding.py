"""Runs an op on each device's own shard, wherever the sharding is known."""

import contextlib
import dataclasses
import functools
import importlib
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jnorm._rows.op import Values
from jnorm._rows.row import ArrayRow, NamedAxes, Shape, summed_axes
from jnorm._transforms.call import Call, Slot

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


def explicit_sharding(array: Array) -> NamedSharding | None:
    """An `out_sharding` like that of `array`, which only an Explicit mesh needs."""
    own = jax.typeof(array).sharding
    return own if own.mesh.explicit_axes else None


def axes_of(spec: Any, rank: int) -> list[MeshAxes]:
    """The mesh axes that each of an array's axes is split over."""
    entries = [*spec.partitions, *[None] * (rank - len(spec))]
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


def explicit_split(avals: Sequence[Any], last_axes: Sequence[MeshAxes] = ()) -> list[MeshAxes]:
    """How an array is split if it is as sharded as any of these, which have its rank.

    `last_axes` says how its last axes are split where none of them does.
    """
    splits = [axes_of(aval.sharding.spec, aval.ndim) for aval in avals]
    if last_axes:
        splits.append([*[()] * (avals[0].ndim - len(last_axes)), *last_axes])
    merged: list[MeshAxes] = []
    for entries in zip(*splits, strict=True):
        unused = (entry for entry in entries if entry and not set(entry) & set(all_axes(merged)))
        merged.append(next(unused, ()))
    return merged


def all_axes(split: Sequence[MeshAxes]) -> MeshAxes:
    return tuple(name for entry in split for name in entry)


def moved(array: Array, mesh: Any, spec: PartitionSpec) -> Array:
    """`array`, sharded over the Explicit axes of `mesh` as `spec` says."""
    if not mesh.explicit_axes:
        return array
    wanted = [
        tuple(name for name in entry if name in mesh.explicit_axes)
        for entry in axes_of(spec, array.ndim)
    ]
    own = jax.typeof(array).sharding.spec
    if wanted == axes_of(own, array.ndim) and not (own.reduced or own.unreduced):
        return array
    return jax.reshard(array, NamedSharding(mesh, spec_of(wanted)))


def sharded_alike(arrays: Values) -> Values:
    """Arrays of one rank, moved so that plain JAX can combine them on an Explicit mesh.

    Where they disagree, the earlier one stays as it is.
    """
    mesh = mesh_of(list(arrays.values()))
    shape = jnp.broadcast_shapes(*(x.shape for x in arrays.values()))
    split = explicit_split([jax.typeof(x) for x in arrays.values()])
    return {name: moved(x, mesh, spec_for(x.shape, shape, split)) for name, x in arrays.items()}


def take(table: Array, positions: Array) -> Array:
    """`table[positions]` for a vector, sharded like `positions`."""
    mesh = mesh_of([positions, table])
    if not mesh.explicit_axes:
        return table[positions]
    out_sharding = NamedSharding(mesh, jax.typeof(positions).sharding.spec)

    def look_up(table: Array, positions: Array) -> Array:
        return table.at[positions].get(out_sharding=out_sharding)

    # Inside a shard_map, JAX 0.10 saves the positions with a type that its backward then refuses.
    gather = jax.checkpoint(look_up) if mesh.manual_axes else look_up
    return gather(moved(table, mesh, PartitionSpec()), positions)


def _axes_of_vmap() -> frozenset:
    """The mesh axes that an enclosing `vmap(spmd_axis_name=)` has taken for its batch.

    JAX has no public way to ask. If this way goes, only calls under such a `vmap` are affected.
    """
    try:
        return importlib.import_module("jax._src.core").get_axis_env().spmd_axis_names
    except (ImportError, AttributeError):
        return frozenset()


def known_sharding(mesh: Any, alike: Sequence[Array]) -> tuple[Any, list[MeshAxes], bool]:
    """The mesh, how arrays of one shape are split, and whether the hint covers the Auto axes."""
    lead, hint = alike[0], _hint.value
    split = explicit_split([jax.typeof(x) for x in alike])
    if isinstance(hint, NamedSharding):
        mesh, hint = hint.mesh if mesh.empty else mesh, hint.spec
    if hint is None or not mesh.auto_axes or len(hint) > lead.ndim:
        return mesh, split, False
    hinted = axes_of(hint, lead.ndim)
    if unknown := [name for name in all_axes(hinted) if name not in mesh.axis_names]:
        raise ValueError(
            f"activation_sharding: {hint} names {unknown[0]!r}, but the mesh has the axes "
            f"{mesh.axis_names}."
        )
    free = set(mesh.auto_axes) - _axes_of_vmap()
    hinted = [
        own + tuple(name for name in entry if name in free)
        for own, entry in zip(split, hinted, strict=True)
    ]
    fits = all(n % shards(mesh, entry) == 0 for n, entry in zip(lead.shape, hinted, strict=True))
    return mesh, hinted if fits else split, fits


def shards(mesh: Any, names: MeshAxes) -> int:
    return math.prod(mesh.shape[name] for name in names)


def is_split(mesh: Any, names: MeshAxes) -> bool:
    """Whether these axes hold several devices. If not, XLA rejects a `shard_map`'s collectives."""
    return shards(mesh, names) > 1


def shard_map(
    fn: Callable[..., Any],
    mesh: Any,
    manual: MeshAxes,
    arrays: Any,
    specs: Any,
    out_specs: Any,
    **options: Any,
) -> Any:
    """`jax.shard_map` over `manual`, if any, after moving explicitly sharded arrays to `specs`."""
    if mesh.empty:
        return fn(arrays)
    arrays = jax.tree.map(lambda x, spec: moved(x, mesh, spec), arrays, specs)
    if not manual:
        return fn(arrays)
    if mesh.manual_axes:
        # JAX cannot lower the residuals that a nested shard_map makes, so save only its inputs.
        fn = jax.checkpoint(fn)
    names = set(manual)
    if batch_axes := _axes_of_vmap() & set(mesh.auto_axes):
        # vmap adds these to the specs, where they must be manual. It then fails to mark unbatched
        # values as varying over them, so JAX's check of varying axes has to be off.
        names, options = names | batch_axes, options | {"check_vma": False}
        # Without that check, JAX sums gradients over devices in the dtype of the arguments.
        fn = functools.partial(_with_dtypes, fn, jax.tree.map(lambda x: x.dtype, arrays))
        arrays = jax.tree.map(widen, arrays)
    return jax.shard_map(
        fn, mesh=mesh, in_specs=(specs,), out_specs=out_specs, axis_names=names, **options
    )(arrays)


def _with_dtypes(fn: Callable[..., Any], dtypes: Any, arrays: Any) -> Any:
    return fn(jax.tree.map(lambda x, dtype: x.astype(dtype), arrays, dtypes))


def on_each_shard(
    fn: Callable[[Values, NamedAxes], tuple[Values, Values]],
    inputs: Mapping[str, Array | None],
    axes: Sequence[int],
    named: NamedAxes,
    only_if_hinted: bool = False,
) -> Values:
    """Calls `fn(local inputs, named axes of a row)`, and merges the two dicts that it returns.

    The inputs broadcast to the shape of the first, and reach `fn` with its rank. Of the results,
    the first dict has that shape, and the second has 1 along `axes`. With `only_if_hinted`,
    `fn` gets whole arrays on an Explicit mesh, all sharded alike.
    """
    given = {name: x for name, x in inputs.items() if x is not None}
    lead = next(iter(given.values()))
    # Outside jit, a reshape that changes nothing is free, where expand_dims would copy the array.
    arrays = {name: x.reshape((1,) * (lead.ndim - x.ndim) + x.shape) for name, x in given.items()}
    whole = [x for x in arrays.values() if x.shape == lead.shape]
    mesh, split, is_hinted = known_sharding(mesh_of(list(arrays.values())), whole)
    element_spec, row_spec = _result_specs(split, axes)
    if not is_split(mesh, all_axes(split)):
        split = [()] * lead.ndim
    specs = {name: spec_for(x.shape, lead.shape, split) for name, x in arrays.items()}
    manual: MeshAxes = ()
    across = named.names
    if is_hinted or not only_if_hinted:
        manual = all_axes(split) + (mesh.auto_axes if is_hinted else ())
        across += all_axes([split[axis] for axis in axes])
    elements, per_row = shard_map(
        lambda local: fn(local, NamedAxes(across, named.groups)),
        mesh,
        manual,
        {name: widen(x) if manual and x.shape != lead.shape else x for name, x in arrays.items()},
        specs,
        _result_specs(split, axes),
    )
    results = {name: moved(x, mesh, element_spec) for name, x in elements.items()}
    return results | {name: moved(x, mesh, row_spec) for name, x in per_row.items()}


def _result_specs(
    split: Sequence[MeshAxes], axes: Sequence[int]
) -> tuple[PartitionSpec, PartitionSpec]:
    """The specs of the results with a value for each element, and with one for each row."""
    per_row = [() if axis in axes else entry for axis, entry in enumerate(split)]
    return spec_of(split), spec_of(per_row)


def widen(parameter: Array) -> Array:
    """Makes the devices add up a half-precision parameter's gradient in float32."""
    is_narrow = jnp.issubdtype(parameter.dtype, jnp.floating) and parameter.dtype.itemsize < 4
    return parameter.astype(jnp.float32) if is_narrow else parameter


def over_explicit_axes(
    fn: Callable[[Call, Sequence[Slot], Any], list[Array]],
    call: Call,
    results: Sequence[Slot],
    operands: Any,
) -> list[Array]:
    """`fn` on each shard of an Explicit mesh. For lowering, when vmap no longer hides an axis."""
    leaves, row = jax.tree.leaves(operands), call.row
    mesh, split = mesh_of(leaves), explicit_split([jax.typeof(x) for x in leaves], call.split)

    def local(shape: Shape) -> Shape:
        return tuple(
            max(1, n // shards(mesh, entry)) for n, entry in zip(shape, split, strict=True)
        )

    def on_shard(arrays: Any) -> list[Array]:
        names = row.named.names + all_axes([split[axis] for axis in row.axes])
        own = ArrayRow(local(row.shape), row.axes, NamedAxes(names, row.named.groups))
        slots = [slot._replace(shape=local(slot.shape)) for slot in results]
        outputs = fn(dataclasses.replace(call, row=own), slots, arrays)
        summed = [() if slot.is_per_row else summed_axes(row.shape, slot.shape) for slot in results]
        return [
            NamedAxes(all_axes([split[axis] for axis in axes])).join(jax.lax.psum, output)
            for output, axes in zip(outputs, summed, strict=True)
        ]

    specs = jax.tree.map(lambda x: spec_for(x.shape, row.shape, split), operands)
    out_specs = [spec_for(slot.shape, row.shape, split) for slot in results]
    return shard_map(
        on_shard, mesh, mesh.explicit_axes, operands, specs, out_specs, check_vma=False
    )


def partitioned_by_xla(
    phase: Callable[..., list[Array]], call: Call, results: Sequence[Slot], operands: Any
) -> list[Array]:
    """Runs plain maths as on an Auto mesh, so that it needs no care for sharding types."""
    leaves = jax.tree.leaves(operands)
    mesh, compute = mesh_of(leaves), functools.partial(phase, call, results)
    if not mesh.explicit_axes:
        return compute(*operands)
    split = explicit_split([jax.typeof(x) for x in leaves], call.split)
    specs = [spec_for(slot.shape, call.row.shape, split) for slot in results]
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(compute, axes=mesh.explicit_axes, out_sharding=specs)(
            *operands
        )
