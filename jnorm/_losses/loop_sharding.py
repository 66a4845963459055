"""Gives each device its own tokens and its own classes, as far as their sharding is known."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, lax

from jnorm._losses import chunks
from jnorm._losses.chunks import Target
from jnorm._losses.loop import Loop, Operands
from jnorm._rows.row import NamedAxes
from jnorm._rows.varying import varying_axes
from jnorm._transforms import sharding
from jnorm._transforms.call import Slot


def result_spec(loop: Loop, slot: Slot, mesh: Any) -> jax.P:
    """A result's sharding over the Explicit axes, which is part of its type."""
    split = loop.split_of(slot.name, slot.shape, mesh)
    return sharding.spec_of([tuple(x for x in axes if x in mesh.explicit_axes) for axes in split])


def on_each_shard(loop: Loop, target: Target, operands: Operands) -> list[Array]:
    """For lowering, when `vmap` no longer hides an axis. `target` has all of XLA's devices."""
    mesh = loop.placement.mesh_with(jax.tree.leaves(operands))
    token_axes = sharding.all_axes(loop.placement.tokens)
    # A hint says nothing of the kernel, so the Auto axes that it leaves out stay with XLA.
    manual = tuple(dict.fromkeys((*token_axes, *mesh.explicit_axes)))
    devices = 1 if loop.placement.is_hinted else target.devices // sharding.shards(mesh, manual)
    target = target._replace(devices=max(devices, 1))
    if not sharding.is_split(mesh, manual):
        return partitioned_by_xla(loop, target, operands)

    def spec(name: str, shape: tuple[int, ...]) -> jax.P:
        return sharding.spec_of(loop.split_of(name, shape, mesh))

    def local(slots: Sequence[Slot]) -> tuple[Slot, ...]:
        def shape(slot: Slot) -> tuple[int, ...]:
            pairs = zip(slot.shape, loop.split_of(slot.name, slot.shape, mesh), strict=True)
            return tuple(n // sharding.shards(mesh, axes) for n, axes in pairs)

        return tuple(slot._replace(shape=shape(slot)) for slot in slots)

    class_axes = tuple(name for name in loop.placement.classes if mesh.shape[name] > 1)
    head = dataclasses.replace(loop.head, named=NamedAxes(loop.head.named.names + class_axes))
    own = dataclasses.replace(
        loop, head=head, outputs=local(loop.outputs), gradients=local(loop.gradients)
    )

    def on_shard(operands: Operands) -> list[Array]:
        results = _run_and_sum(loop, own, target, operands)
        kept = [sharding.all_axes(loop.split_of(x.name, x.shape, mesh)) for x in loop.results]
        return [
            _summed_over(x, set(manual) - set(axes)) for x, axes in zip(results, kept, strict=True)
        ]

    specs = jax.tree.map_with_path(lambda path, x: spec(path[-1].key, x.shape), operands)
    out_specs = [spec(slot.name, slot.shape) for slot in loop.results]
    return sharding.shard_map(on_shard, mesh, manual, operands, specs, out_specs)


def partitioned_by_xla(loop: Loop, target: Target, operands: Operands) -> list[Array]:
    """Runs the loop as on an Auto mesh, so that it needs no care for sharding types."""
    mesh = loop.placement.mesh_with(jax.tree.leaves(operands))

    def run(operands: Operands) -> list[Array]:
        return _run_and_sum(loop, loop, target, operands)

    if not mesh.explicit_axes:
        return run(operands)
    specs = [result_spec(loop, slot, mesh) for slot in loop.results]
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=specs)(operands)


def _run_and_sum(loop: Loop, own: Loop, target: Target, operands: Operands) -> list[Array]:
    """Runs `own`, and adds up the gradients of what the caller's `axis_name` does not split."""
    results = chunks.run(own, target, operands)
    avals = {name: jax.typeof(x) for name, x in operands.arrays.items()}
    named = set(loop.head.named.names) - loop.varying_by_token(avals)
    for i, slot in enumerate(loop.gradients, len(loop.outputs)):
        unsplit = named - varying_axes([operands.arrays[slot.name]])
        results[i] = _summed_over(results[i], unsplit)
    return results


def _summed_over(x: Array, axes: set) -> Array:
    across = sorted(axes & varying_axes([x]), key=str)
    return lax.psum(x, tuple(across)) if across else x
