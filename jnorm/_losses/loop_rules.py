"""The primitive that keeps a loop over chunks in one piece while JAX transforms the program.

So `vmap` only gives the loop more tokens, `jax.checkpoint` finds no logits to save, and the loop is
planned at lowering, when the platform and the devices are known.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir
from jax.interpreters.batching import fancy_primitive_batchers

from jnorm._losses import loop_sharding
from jnorm._losses.chunking import summed_to
from jnorm._losses.chunks import Target
from jnorm._losses.loop import Loop, Operands, by_name
from jnorm._losses.one_chunk import OneChunk, without_removed_classes
from jnorm._rows.op import Values, is_float
from jnorm._rows.row import summed_axes
from jnorm._rows.varying import vary, varying_axes
from jnorm._transforms import phases, sharding
from jnorm._transforms.call import Slot
from jnorm._transforms.primitives import devices_at, drop_unused_results, with_64_bits_if_used

_loop_p = Primitive("jnorm_chunks")
_loop_p.multiple_results = True


def run(loop: Loop, operands: Operands) -> Values:
    """The outputs of a loop that makes no gradients."""
    named = loop.head.named
    # With an axis of `vmap` in `axis_name`, the collectives must be traced while that `vmap` lasts.
    if sharding.mesh_axes(named) != set(named.names):
        return by_name(loop.outputs, _in_plain_jax(loop, operands))
    return _bind(loop, operands)[0]


def _bind(loop: Loop, operands: Operands) -> tuple[Values, Values]:
    leaves, tree = jax.tree.flatten(operands)
    results, count = _loop_p.bind(*leaves, loop=loop, tree=tree), len(loop.outputs)
    return by_name(loop.outputs, results[:count]), by_name(loop.gradients, results[count:])


def _in_plain_jax(loop: Loop, operands: Operands) -> list[Array]:
    """The same results from a loop that JAX can differentiate, and that suits any platform."""
    mesh = loop.placement.mesh_with(jax.tree.leaves(operands))
    devices = sharding.shards(mesh, (*mesh.explicit_axes, *mesh.auto_axes))
    if devices > 1 and loop.head.implementation == "kernel":  # XLA cannot split a kernel.
        loop = dataclasses.replace(loop, head=dataclasses.replace(loop.head, implementation=None))
    target = Target(None, devices, is_differentiated=True)
    return loop_sharding.partitioned_by_xla(loop, target, operands)


@_loop_p.def_abstract_eval
def _abstract_eval(*avals: Any, loop: Loop, tree: Any) -> list[Any]:
    arrays = tree.unflatten(avals).arrays
    like = next((aval for aval in avals if not aval.sharding.mesh.empty), avals[0])
    mesh = like.sharding.mesh if loop.placement.mesh.empty else loop.placement.mesh
    by_token = loop.varying_by_token(arrays)

    def result(slot: Slot, varying: frozenset) -> Any:
        return like.update(
            shape=slot.shape,
            dtype=slot.dtype,
            weak_type=False,
            sharding=like.sharding.update(spec=loop_sharding.result_spec(loop, slot, mesh)),
            manual_axis_type=like.manual_axis_type.update(varying=varying),
        )

    return [result(slot, by_token) for slot in loop.outputs] + [
        result(slot, by_token | arrays[slot.name].manual_axis_type.varying)
        for slot in loop.gradients
    ]


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, loop: Loop, tree: Any) -> Any:
    operands = tree.unflatten(primals)
    moving = {
        i: tangent
        for i, tangent in enumerate(tangents)
        if type(tangent) is not ad.Zero and is_float(primals[i].dtype)
    }
    given = tree.unflatten(moving.get(i) for i in range(len(primals))).arrays
    given = {name: tangent for name, tangent in given.items() if tangent is not None}

    def through(fn: Any) -> Any:
        def of_moving(values: dict[int, Array]) -> list[Array]:
            return fn(loop, tree.unflatten(values.get(i, x) for i, x in enumerate(primals)))

        return jax.jvp(of_moving, ({i: primals[i] for i in moving},), (moving,))

    with with_64_bits_if_used(loop.head.dtype, primals):
        if loop.gradients or operands.tangents:  # This is a second or higher derivative.
            return through(_in_plain_jax)
        if _is_smaller_whole(loop, operands, given):
            return through(_all_at_once)
        outputs, slopes = _first_derivative(loop, operands.arrays, given)
    zeros = {name: ad.Zero(jax.typeof(x).to_tangent_aval()) for name, x in outputs.items()}
    return list(outputs.values()), list((zeros | slopes).values())


def _is_smaller_whole(loop: Loop, operands: Operands, tangents: Values) -> bool:
    """Whether all the logits take less room than a float32 sum for a narrower kernel's gradient."""
    hidden, kernel, _ = loop.projections[0].names
    arrays = operands.arrays
    if loop.chunk_size or kernel not in tangents or not _is_on_one_device(loop, arrays):
        return False
    tokens = math.prod(loop.token_shape(operands))
    is_narrow = arrays[kernel].dtype != loop.head.dtype
    return is_narrow and isinstance(tokens, int) and tokens <= arrays[hidden].shape[-1]


def _all_at_once(loop: Loop, operands: Operands) -> list[Array]:
    shape = loop.token_shape(operands)
    arrays = without_removed_classes(loop, operands.arrays)
    hidden = {one.names[0]: arrays[one.names[0]] for one in loop.projections}
    spread = {name: jnp.broadcast_to(x, (*shape, x.shape[-1])) for name, x in hidden.items()}
    head = dataclasses.replace(loop.head, axis=loop.rank)
    outputs = OneChunk(dataclasses.replace(loop, head=head)).outputs(arrays | spread)
    return [summed_to(outputs[slot.name], slot.shape) for slot in loop.outputs]


def _first_derivative(loop: Loop, arrays: Values, tangents: Values) -> tuple[Values, Values]:
    """The outputs and their tangents. Reverse mode transposes the latter."""
    if not tangents:
        return _bind(loop, Operands(arrays, {}, {}))[0], {}
    by_token = loop.varying_by_token({name: jax.typeof(x) for name, x in arrays.items()})
    narrow = {name: x for name, x in tangents.items() if _is_never_summed(loop, name, arrays)}
    # In this order, the transpose adds a gradient up over devices before it rounds it.
    tangents = {
        name: vary(_placed(loop, name, x.astype(loop.head.dtype)), by_token)
        for name, x in tangents.items()
    }
    slopes = {}
    loss = next((slot for slot in loop.outputs if slot.name == "loss"), None)
    if loss and _can_make_gradients_early(loop, loss, arrays, tangents):
        one = jnp.ones((1,) * len(loss.shape), loss.dtype)
        early = dataclasses.replace(loop, gradients=phases.slots_of(tangents))
        outputs, gradients = _bind(early, Operands(arrays, {"loss": one}, {}))
        parts = [_dot(gradients[name], x, outputs["loss"]) for name, x in tangents.items()]
        slopes["loss"] = functools.reduce(jnp.add, parts)
    else:
        outputs, _ = _bind(loop, Operands(arrays, {}, {}))
    # Reverse mode drops this second loop unless one of its outputs gets a cotangent.
    if others := tuple(x for x in loop.outputs if is_float(x.dtype) and x.name not in slopes):
        late = dataclasses.replace(loop, outputs=others)
        slopes |= _bind(late, Operands(arrays, {}, tangents | narrow))[0]
    return outputs, slopes


def _is_never_summed(loop: Loop, name: str, arrays: Values) -> bool:
    """Whether a chunk has its part of this gradient complete, so that it may round it at once."""
    is_own = arrays[name].shape[: loop.rank] == loop.token_shape(Operands(arrays, {}, {}))
    is_hidden = name not in loop.shared and loop.projection_of(name) is not None
    return is_own and is_hidden and _is_on_one_device(loop, arrays)


def _is_on_one_device(loop: Loop, arrays: Values) -> bool:
    mesh = loop.placement.mesh_with(list(arrays.values()))
    return mesh.size <= 1 and not (mesh.explicit_axes or mesh.manual_axes)


def _placed(loop: Loop, name: str, x: Array) -> Array:
    """`x`, sharded like the gradient that the loop would give the array of that name."""
    mesh = loop.placement.mesh_with([x])
    return sharding.moved(x, mesh, sharding.spec_of(loop.split_of(name, x.shape, mesh)))


def _can_make_gradients_early(loop: Loop, loss: Slot, arrays: Values, tangents: Values) -> bool:
    """Whether each entry of a gradient waits for one entry of the loss's cotangent only.

    The forward can then make the gradients from its own logits, and the backward just scales them.
    """
    # Only with shard_map's varying axes is each device's gradient that of one shared loss.
    by_token = loop.varying_by_token({name: jax.typeof(x) for name, x in arrays.items()})
    by_class = varying_axes(list(arrays.values())) - by_token
    if not (loop.head.trains_on_loss_alone and set(loop.head.named.names) <= by_class):
        return False
    own_axes = [axis for axis in range(loop.rank) if loss.shape[axis] != 1]
    return all(x.shape[axis] != 1 for x in tangents.values() for axis in own_axes)


def _dot(gradient: Array, tangent: Array, loss: Array) -> Array:
    """The sum of their products, for each entry of `loss`."""
    product = (gradient * tangent).sum(range(loss.ndim - 1, gradient.ndim))[..., None]
    product = product.sum(summed_axes(product.shape, loss.shape), keepdims=True)
    across = sorted(varying_axes([product]) - varying_axes([loss]), key=str)
    return lax.psum(product, tuple(across)) if across else product


def _transpose(cotangents: Sequence[Any], *leaves: Any, loop: Loop, tree: Any) -> list[Any]:
    """A loop of tangents and a loop of gradients are each other's transposes."""
    operands = tree.unflatten(leaves)
    given = {
        slot.name: x
        for slot, x in zip(loop.results, cotangents, strict=True)
        if type(x) is not ad.Zero
    }
    linear = operands.tangents or operands.cotangents
    avals = {name: x.aval for name, x in linear.items() if ad.is_undefined_primal(x)}
    results: Values = {}
    if given and operands.tangents:
        reverse = dataclasses.replace(loop, outputs=(), gradients=phases.slots_of(avals))
        _, results = _bind(reverse, Operands(operands.arrays, given, {}))
    elif given:
        forward = dataclasses.replace(loop, outputs=phases.slots_of(avals), gradients=())
        results, _ = _bind(forward, Operands(operands.arrays, {}, given))
    for name, x in results.items():
        own = avals[name].sharding
        results[name] = sharding.moved(x, own.mesh, own.spec)
    others = len(leaves) - len(linear)
    return [None] * others + [results.get(name) for name in linear]


def _batch(
    axis: Any, leaves: Sequence[Array], dims: Sequence[int | None], *, loop: Loop, tree: Any
) -> tuple[list[Array], list[int | None]]:
    """A batch is one more axis of tokens."""
    if all(dim is None for dim in dims):
        return _loop_p.bind(*leaves, loop=loop, tree=tree), [None] * len(loop.results)

    def batched(slots: Sequence[Slot]) -> tuple[Slot, ...]:
        return tuple(slot._replace(shape=(axis.size, *slot.shape)) for slot in slots)

    leaves = [
        x[None] if dim is None else jnp.moveaxis(x, dim, 0)
        for x, dim in zip(leaves, dims, strict=True)
    ]
    loop = dataclasses.replace(
        loop,
        placement=_with_batch_axis(loop, axis, leaves),
        outputs=batched(loop.outputs),
        gradients=batched(loop.gradients),
    )
    return _loop_p.bind(*leaves, loop=loop, tree=tree), [0] * len(loop.results)


def _with_batch_axis(loop: Loop, axis: Any, leaves: Sequence[Array]) -> Any:
    """The placement of the tokens, given the mesh axes that `vmap` splits its batch over."""
    placement, mesh = loop.placement, loop.placement.mesh_with(leaves)
    typed = (sharding.axes_of(jax.typeof(x).sharding.spec, x.ndim)[0] for x in leaves)
    names = next(filter(None, typed), ())
    if not names and placement.is_hinted:
        names = tuple(name for name in axis.spmd_name or () if name in mesh.auto_axes)
    if axis.size % sharding.shards(mesh, names):
        names = ()
    others = (tuple(name for name in axes if name not in names) for axes in placement.tokens)
    return dataclasses.replace(placement, tokens=(names, *others))


def _used_results(is_used: list[bool], params: dict[str, Any]) -> dict[str, Any]:
    """A forward that is only run to be run again then makes no gradients."""
    loop = params["loop"]
    outputs = tuple(itertools.compress(loop.outputs, is_used))
    gradients = tuple(itertools.compress(loop.gradients, is_used[len(loop.outputs) :]))
    return {"loop": dataclasses.replace(loop, outputs=outputs, gradients=gradients)}


def _lower(platform: str | None, ctx: Any, *values: Any, loop: Loop, tree: Any) -> Any:
    target = Target(platform, devices_at(ctx))

    def compute(*leaves: Array) -> list[Array]:
        with jax.named_scope(f"jnorm_{loop.head.function}"):
            return loop_sharding.on_each_shard(loop, target, tree.unflatten(leaves))

    with with_64_bits_if_used(loop.head.dtype, ctx.avals_in):
        return mlir.lower_fun(compute, multiple_results=True)(ctx, *values)


_compiled = jax.jit(_loop_p.bind, static_argnames=("loop", "tree"))


@_loop_p.def_impl
def _run_eagerly(*leaves: Array, loop: Loop, tree: Any) -> Any:
    # With any of these settings on, jit would call this function again, and so on for ever.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        return _compiled(*leaves, loop=loop, tree=tree)


for _platform in (None, "cpu"):
    mlir.register_lowering(_loop_p, functools.partial(_lower, _platform), _platform)
ad.primitive_jvps[_loop_p] = _jvp
ad.primitive_transposes[_loop_p] = _transpose
fancy_primitive_batchers[_loop_p] = _batch
drop_unused_results(_loop_p, _used_results)
