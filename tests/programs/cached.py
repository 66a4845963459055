"""Usage: cached.py FOLDER [warm]. Prints the persistent cache's hits, then a result."""

import sys

import jax
import numpy as np

import jnorm

jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_num_cpu_devices", 2)
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))

x = np.random.default_rng(0).normal(size=(8, 48)).astype(np.float32)
if "warm" in sys.argv:  # Other kernels come first, so a name made by counting would be wrong.
    jax.jit(jnorm.softmax).lower(x)


def loss(x):
    return jnorm.logsumexp(jnorm.layer_norm(x, implementation="kernel"), -1).sum()


mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
rows = jax.NamedSharding(mesh, jax.P("data"))
alone = jax.jit(jax.grad(loss))(x)
with jnorm.activation_sharding(rows):
    sharded = jax.jit(jax.grad(loss), in_shardings=rows)(x)
print(sum(event.endswith("cache_hits") for event in events))
print(*np.asarray(alone)[3], *np.asarray(sharded)[3])
