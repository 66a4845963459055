"""Usage: distributed.py PROCESSES RANK PORT. Prints the losses of a few training steps."""

import sys

import jax
import jax.numpy as jnp
import numpy as np

import jnorm

processes, rank, port = map(int, sys.argv[1:])
if processes > 1:
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, processes, rank, coordinator_bind_address=address)
mesh = jax.make_mesh(
    (processes, processes), ("data", "model"), (jax.sharding.AxisType.Explicit,) * 2
)
random = np.random.default_rng(0)


def sharded(array, *spec):
    sharding = jax.NamedSharding(mesh, jax.P(*spec))
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def loss(parameters, x, labels):
    scale, kernel = parameters
    hidden = jnorm.deep_norm(x, jnp.sin(x), scale, alpha=1.5, implementation="kernel")
    return jnorm.linear_cross_entropy(hidden, kernel, labels, chunk_size=4, implementation="kernel")


@jax.jit
def step(parameters, x, labels):
    value, gradients = jax.value_and_grad(loss)(parameters, x, labels)
    return jax.tree.map(lambda p, g: p - 0.5 * g, parameters, gradients), value


x = sharded(random.normal(size=(16, 32)).astype(np.float32), "data")
labels = sharded(random.integers(0, 10, 16, np.int32), "data")
parameters = (
    sharded(np.ones(32, np.float32)),
    sharded(np.zeros((32, 10), np.float32), None, "model"),
)
with jax.set_mesh(mesh):
    for _ in range(4):
        parameters, value = step(parameters, x, labels)
        print("loss", float(value))
