"""Runs a loop over the chunks of one device's tokens. It knows no loss."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jnorm._losses.chunking import TOKEN_MULTIPLE, Chunking, default_size, summed_to
from jnorm._losses.loop import Loop, Operands
from jnorm._losses.one_chunk import OneChunk, without_removed_classes
from jnorm._rows.op import Values
from jnorm._rows.row import Shape
from jnorm._rows.varying import vary, varying_axes
from jnorm._transforms import sharding
from jnorm._transforms.call import Slot

_State = tuple[Values, Values]  # The outputs and the gradients so far.


class Target(NamedTuple):
    """What a loop is traced for.

    Attributes:
        devices: How many XLA may shard the tokens over, in a way that nothing tells us.
        is_differentiated: Whether JAX may differentiate it. It then cannot skip any tokens, since
            reverse mode needs a fixed number of turns.
    """

    platform: str | None
    devices: int
    is_differentiated: bool = False


def run(loop: Loop, target: Target, operands: Operands) -> list[Array]:
    """One array for each of `loop.results`. Sums over devices are left to the caller."""
    arrays, shape = operands.arrays, loop.token_shape(operands)
    by_token = loop.varying_by_token({name: jax.typeof(x) for name, x in arrays.items()})
    everywhere = by_token | sharding.mesh_axes(loop.head.named)

    def varied(values: Values) -> Values:
        # JAX sums a gradient over devices where its array starts to vary between them. That
        # point now precedes the loop, so that no chunk does such a sum for a large array.
        return {
            name: vary(x, everywhere if loop.projection_of(name) else by_token)
            for name, x in values.items()
        }

    if target.is_differentiated or operands.tangents:
        loop = loop.widened()
        arrays = {
            name: x.astype(loop.head.dtype) if loop.projection_of(name) else x
            for name, x in arrays.items()
        }
    arrays = varied(without_removed_classes(loop, arrays))
    operands = Operands(arrays, varied(operands.cotangents), varied(operands.tangents))
    if 0 in shape:
        return [_zeros(x.shape, x.dtype, arrays.get(x.name, arrays["live"])) for x in loop.results]
    chunking = _choose_chunking(loop, target, operands, shape)
    head = dataclasses.replace(loop.head, axis=len(chunking.lane_shape) + 1)
    with sharding.activation_sharding(None):  # A hint describes the hidden states, not a chunk.
        return _Chunks(dataclasses.replace(loop, head=head), target, chunking).run(operands)


def _zeros(shape: Shape, dtype: np.dtype, like: Array) -> Array:
    return vary(jnp.zeros(shape, dtype), varying_axes([like]))


def _choose_chunking(loop: Loop, target: Target, operands: Operands, shape: Shape) -> Chunking:
    listed: list[tuple[str, Any]] = [*operands.arrays.items(), *operands.tangents.items()]
    listed += [(slot.name, slot) for slot in loop.gradients]

    def axes_of(names: frozenset[str]) -> set[int]:
        shapes = [x.shape[: loop.rank] for name, x in listed if name in names]
        return {axis for own in shapes for axis, n in enumerate(own) if n != 1}

    chunking = Chunking.in_lanes(shape, axes_of(loop.shared), target.devices)
    # Examples with a kernel or a gradient of their own each need a chunk's worth of tokens.
    kernels = frozenset(one.names[1] for one in loop.projections)
    copies = math.prod(shape[axis] for axis in axes_of(kernels))
    tokens = math.prod(shape) // copies
    tokens = tokens // target.devices if copies == 1 else tokens
    logit_bytes = sum(one.logits_dtype.itemsize for one in loop.projections)
    classes = loop.classes(operands.arrays)
    size = loop.chunk_size or default_size(tokens, classes, logit_bytes, target.platform)
    return chunking.sized(tokens, size, 1 if loop.chunk_size else TOKEN_MULTIPLE)


@dataclasses.dataclass(frozen=True)
class _Chunks:
    """The loop itself. Its state has an array for each result, in the layout of `chunking`."""

    loop: Loop
    target: Target
    chunking: Chunking

    def run(self, operands: Operands) -> list[Array]:
        loop, chunking = self.loop, self.chunking
        laid_out = Operands(*map(self._laid_out, operands))
        for _, kernel, _ in (one.names for one in loop.projections):
            copies = self._shape_on_devices(operands.arrays[kernel].shape)
            laid_out.arrays[kernel] = jnp.broadcast_to(laid_out.arrays[kernel], copies)
        over = self._over_live_tokens if self._can_skip(operands) else self._over_every_token
        outputs, gradients = over(laid_out, self._first_state(laid_out.arrays))
        gradients = self._with_token_axis(gradients)

        def finished(x: Array, name: str, shape: Shape) -> Array:
            if name in loop.shared:
                return summed_to(x, chunking.shared_shape(shape)).reshape(shape)
            return chunking.join(x, shape)

        return [chunking.join(outputs[slot.name], slot.shape) for slot in loop.outputs] + [
            finished(gradients[slot.name], slot.name, slot.shape) for slot in loop.gradients
        ]

    def _laid_out(self, values: Values) -> Values:
        chunking = self.chunking
        return {
            name: x.reshape(chunking.shared_shape(x.shape))
            if name in self.loop.shared
            else chunking.split(x)
            for name, x in values.items()
        }

    def _first_state(self, arrays: Values) -> _State:
        def zeros(slot: Slot, like: Array) -> Array:
            shape = (*self.chunking.lane_shape, self.chunking.padded, slot.shape[-1])
            is_sum = slot.name in self.loop.shared
            return _zeros(self._shape_on_devices(slot.shape) if is_sum else shape, slot.dtype, like)

        outputs = {slot.name: zeros(slot, arrays["live"]) for slot in self.loop.outputs}
        gradients = {slot.name: zeros(slot, arrays[slot.name]) for slot in self.loop.gradients}
        return outputs, self._without_token_axis(gradients)

    def _without_token_axis(self, gradients: Values) -> Values:
        """XLA scales a sum in place only if the loop holds it in the caller's own shape."""
        axis = len(self.chunking.lane_shape)
        return {n: x.squeeze(axis) if n in self.loop.shared else x for n, x in gradients.items()}

    def _with_token_axis(self, gradients: Values) -> Values:
        axis = len(self.chunking.lane_shape)
        return {
            n: jnp.expand_dims(x, axis) if n in self.loop.shared else x
            for n, x in gradients.items()
        }

    def _shape_on_devices(self, shape: Shape) -> Shape:
        """The shape in which the loop holds a kernel, or the sum that is a shared gradient.

        On an Auto mesh, XLA would gather one kernel and scatter one sum for every chunk. With one
        for each of the first lanes, up to one a device, it does so before and after the loop.
        """
        sums = list(self.chunking.shared_shape(shape))
        if self.target.devices > 1 and self.chunking.chunks != 1:
            for axis, lanes in enumerate(self.chunking.lane_shape):
                if math.prod(sums[:axis]) * lanes <= self.target.devices:
                    sums[axis] = lanes
        return tuple(sums)

    def _can_skip(self, operands: Operands) -> bool:
        if self.target.is_differentiated or self.chunking.chunks == 1:
            return False
        gradients = [slot.name for slot in self.loop.gradients]
        return self.loop.head.can_skip([*operands.tangents, *gradients])

    def _over_every_token(self, operands: Operands, state: _State) -> _State:
        chunking = self.chunking

        def step(state: _State, turn: Array) -> tuple[_State, None]:
            shape, start = (*chunking.lane_shape, chunking.size), turn * chunking.size
            positions = lax.broadcasted_iota(np.int32, shape, len(shape) - 1) + start
            return self._step(operands, start, positions, state), None

        body = jax.checkpoint(step, prevent_cse=False) if self.target.is_differentiated else step
        state, _ = lax.scan(body, state, lax.iota(np.int32, chunking.chunks))
        return self._for_tokens(chunking.unpadded, state)

    def _over_live_tokens(self, operands: Operands, state: _State) -> _State:
        chunking, live = self.chunking, operands.arrays["live"][..., 0]
        places = chunking.places(live)
        order, done = chunking.order(places), jnp.int32(0)

        def step(size: int, first: Array, turn: Array, state: _State) -> _State:
            start = first + turn * size
            positions = lax.dynamic_slice_in_dim(order, start, size, -1)
            return self._step(operands, start, positions, state)

        for size, turns in chunking.turns(self._most_in_a_lane(live)):
            state = lax.fori_loop(np.int32(0), turns, functools.partial(step, size, done), state)
            done = done + turns * size
        return self._for_tokens(lambda x: chunking.take(x, places, or_zero=True), state)

    def _for_tokens(self, fn: Callable[[Array], Array], state: _State) -> _State:
        outputs, gradients = (
            {name: x if name in self.loop.shared else fn(x) for name, x in values.items()}
            for values in state
        )
        return outputs, gradients

    def _most_in_a_lane(self, live: Array) -> Array:
        most = live.sum(-1, np.int32).max()
        mesh = jax.sharding.get_abstract_mesh()
        if self.loop.head.named.names or sharding.is_split(mesh, mesh.auto_axes):
            # A chunk has collectives, so every device must take the same number of turns.
            axes = varying_axes([most]) or mesh.manual_axes
            axes = tuple(name for name in mesh.manual_axes if name in axes and mesh.shape[name] > 1)
            most = lax.pmax(most, axes) if axes else most
        return most

    def _work(self) -> OneChunk:
        on_cpu, mesh = self.target.platform == "cpu", jax.sharding.get_abstract_mesh()
        # XLA would move a slice between devices if it had sharded the classes.
        is_local = self.target.devices == 1 and not sharding.is_split(mesh, mesh.auto_axes)
        return OneChunk(self.loop, on_cpu, on_cpu and is_local and self.chunking.chunks != 1)

    def _step(self, operands: Operands, start: Array, positions: Array, state: _State) -> _State:
        """Takes the tokens at `positions`, and writes their results from the place `start` on."""
        loop, chunking, work = self.loop, self.chunking, self._work()

        def chunk_of(values: Values, or_zero: bool = False) -> Values:
            return {
                name: x
                if name in loop.shared
                else chunking.take(x, positions, or_zero or name == "live")
                for name, x in values.items()
            }

        arrays, (outputs, gradients) = chunk_of(operands.arrays), state
        gradients = self._with_token_axis(gradients)
        new_gradients: Values = {}
        if operands.tangents:
            new_outputs = work.tangents(arrays, chunk_of(operands.tangents))
        elif gradients:
            cotangents = chunk_of(operands.cotangents, or_zero=True)
            new_outputs, new_gradients = work.with_gradients(arrays, cotangents, gradients)
        else:
            new_outputs = work.outputs(arrays)

        def put(whole: Array, part: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(whole, part, start, -2)

        def updated(whole: Values, new: Values) -> Values:
            return {
                name: new[name] if name in loop.shared else put(x, new[name])
                for name, x in whole.items()
            }

        gradients = self._without_token_axis(updated(gradients, new_gradients))
        return updated(outputs, new_outputs), gradients
