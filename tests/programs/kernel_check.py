"""Holds a few CPU kernels to NumPy. It is short enough to run on an emulated processor."""

import platform

import jax
import jax.numpy as jnp
import numpy as np
from llvmlite import binding as llvm

import jnorm

# The width leaves a ragged end, whose masked loads are where LLVM would reach for SVE.
x = np.random.default_rng(0).normal(size=(19, 199)).astype(np.float32)
centred = x - x.mean(-1, keepdims=True, dtype=np.float64)
normalized = centred / np.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5)
probabilities = np.exp(centred) / np.exp(centred).sum(-1, keepdims=True)


@jax.jit
def run(x):
    def loss(x):
        return jnorm.cross_entropy(x, jnp.arange(19), reduction="sum", implementation="kernel")

    half = x.astype(jnp.bfloat16)
    y = jnorm.layer_norm(half, epsilon=1e-5, implementation="kernel")
    return y, jax.grad(loss)(x), jnorm.softmax(x[:, :3], implementation="kernel")


y, gradient, of_three = run(x)
np.testing.assert_allclose(np.asarray(y, np.float64), normalized, rtol=2**-6, atol=2**-9)
np.testing.assert_allclose(gradient, probabilities - np.eye(19, 199), rtol=1e-5)
first_three = probabilities[:, :3]
np.testing.assert_allclose(of_three, first_three / first_three.sum(-1, keepdims=True), rtol=1e-5)
print(f"The kernels are right on {platform.machine()} ({llvm.get_host_cpu_name()}).")
