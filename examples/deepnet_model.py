"""A byte-level Transformer decoder, with DeepNorm or with plain Post-LN, and its training step."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array

import jnorm

VOCABULARY, HEAD_WIDTH = 256, 16


class Block(nn.Module):
    """Attention, then a feed-forward network, each followed by its residual add and norm."""

    alpha: float | None  # None is plain Post-LN.
    gain: float
    ops: Any

    @nn.compact
    def __call__(self, x: Array) -> tuple[Array, None]:
        x = self.add_and_norm("attention", x, self.attend(x))
        init, width = jnorm.deepnet_init(self.gain), x.shape[-1]
        hidden = nn.relu(nn.Dense(4 * width, kernel_init=init)(x))
        return self.add_and_norm("feed_forward", x, nn.Dense(width, kernel_init=init)(hidden)), None

    def attend(self, x: Array) -> Array:
        batch, length, width = x.shape
        qkv = nn.Dense(3 * width, kernel_init=jnorm.deepnet_init(self.gain, fused_qkv=True))(x)
        query, key, value = jnp.unstack(qkv.reshape(batch, length, 3, -1, HEAD_WIDTH), axis=2)
        scores = jnp.einsum("bqhd,bkhd->bhqk", query * HEAD_WIDTH**-0.5, key)
        weights = self.ops.softmax(scores, where=jnp.tri(length, dtype=bool))
        mixed = jnp.einsum("bhqk,bkhd->bqhd", weights, value).reshape(x.shape)
        return nn.Dense(width, kernel_init=jnorm.deepnet_init(self.gain))(mixed)

    def add_and_norm(self, name: str, x: Array, branch: Array) -> Array:
        scale = self.param(f"{name}_scale", nn.initializers.ones, x.shape[-1:])
        bias = self.param(f"{name}_bias", nn.initializers.zeros, x.shape[-1:])
        if self.alpha is None:
            return self.ops.layer_norm(x + branch, scale, bias)
        return self.ops.deep_norm(x, branch, scale, bias, alpha=self.alpha)


class Transformer(nn.Module):
    """Maps windows of bytes to the mean loss, in nats, of predicting each from those before it.

    `ops` holds the norms, the softmax and the loss, so that a benchmark can swap them.
    """

    layers: int
    width: int
    use_deep_norm: bool = True
    ops: Any = jnorm

    @nn.compact
    def __call__(self, windows: Array) -> Array:
        tokens, labels = windows[:, :-1], windows[:, 1:]
        unit_normal = nn.initializers.normal(1.0)
        x = nn.Embed(VOCABULARY, self.width, embedding_init=unit_normal)(tokens)
        x += self.param("positions", unit_normal, x.shape[1:])
        constants: Any = jnorm.deepnet_constants(decoder_layers=self.layers).decoder
        alpha, gain = constants if self.use_deep_norm else (None, 1.0)
        x, _ = stacked(Block, self.layers)(alpha, gain, self.ops)(x)
        head = self.param("head", nn.initializers.lecun_normal(), (self.width, VOCABULARY))
        return self.ops.linear_cross_entropy(x, head, labels)


def stacked(block: type[nn.Module], layers: int) -> Any:
    """Repeats a block in a loop, so that compile time does not grow with depth."""
    return nn.scan(block, variable_axes={"params": 0}, split_rngs={"params": True}, length=layers)


def training_step(model: nn.Module, optimiser: optax.GradientTransformation) -> Callable[..., Any]:
    """A jitted `step((params, optimiser_state), windows)`: the new pair, and the loss."""

    def step(state: tuple[Any, Any], windows: Array) -> tuple[tuple[Any, Any], Array]:
        params, optimiser_state = state
        loss, gradients = jax.value_and_grad(model.apply)(params, windows)
        updates, optimiser_state = optimiser.update(gradients, optimiser_state, params)
        return (optax.apply_updates(params, updates), optimiser_state), loss

    return jax.jit(step, donate_argnums=0)
