"""A Llama-style decoder: pre-norm RMSNorm, rotary positions, SwiGLU and a large vocabulary."""

import functools
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from examples.deepnet_model import stacked

_HEAD_WIDTH = 64
_linear = functools.partial(nn.Dense, use_bias=False)


def _rotate(x: Array) -> Array:
    frequencies = 10000.0 ** -jnp.linspace(0, 1, _HEAD_WIDTH // 2, endpoint=False)
    angles = jnp.arange(x.shape[1])[:, None, None] * frequencies
    (first, second), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def _add_and_norm(module: Any, name: str, branch: Array, stream: Array) -> tuple[Array, Array]:
    scale = module.param(name, nn.initializers.ones, stream.shape[-1:])
    return module.ops.add_rms_norm(branch, stream, scale)


class _Block(nn.Module):
    """Carries the last branch beside the stream, so that each add can join the next norm."""

    ops: Any

    @nn.compact
    def __call__(self, carry: tuple[Array, Array]) -> tuple[tuple[Array, Array], None]:
        x, stream = _add_and_norm(self, "attention_scale", *carry)
        batch, length, width = x.shape
        query, key, value = (
            _linear(width)(x).reshape(batch, length, -1, _HEAD_WIDTH) for _ in range(3)
        )
        scores = jnp.einsum("bqhd,bkhd->bhqk", _rotate(query) * _HEAD_WIDTH**-0.5, _rotate(key))
        weights = self.ops.softmax(scores, where=jnp.tri(length, dtype=bool))
        branch = _linear(width)(jnp.einsum("bhqk,bkhd->bqhd", weights, value).reshape(x.shape))
        x, stream = _add_and_norm(self, "feed_forward_scale", branch, stream)
        gate, up = (_linear(3 * width)(x) for _ in range(2))
        return (_linear(width)(nn.silu(gate) * up), stream), None


class Llama(nn.Module):
    """Maps windows of tokens to the mean loss. `ops` holds the norm, the softmax and the loss."""

    layers: int
    width: int
    vocabulary: int
    ops: Any

    @nn.compact
    def __call__(self, windows: Array) -> Array:
        x = nn.Embed(self.vocabulary, self.width)(windows[:, :-1])
        carry, _ = stacked(_Block, self.layers)(self.ops)((x, jnp.zeros_like(x)))
        x, _ = _add_and_norm(self, "final_scale", *carry)
        head = self.param("head", nn.initializers.lecun_normal(), (self.width, self.vocabulary))
        return self.ops.linear_cross_entropy(x, head, windows[:, 1:])
