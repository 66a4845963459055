"""Prints how many KiB the process grows by over 100,000 calls of a kernel that uses threads."""

import resource

import jax
import jax.numpy as jnp

import jnorm


@jax.jit
def repeat(x, count):
    return jax.lax.fori_loop(0, count, lambda _, x: jnorm.rms_norm(x, implementation="kernel"), x)


def peak_after(calls):
    for _ in range(calls // 1000):
        assert abs(repeat(jnp.full((128, 256), 3.0), 1000)[0, 0] - 1) < 1e-5
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


before = peak_after(10_000)
print(peak_after(100_000) - before)
