"""Usage: under_load.py CORES PYTHON_THREADS. Prints a digest of kernel results for each thread."""

import concurrent.futures
import hashlib
import os
import sys

cores, threads = map(int, sys.argv[1:])
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])  # Before XLA sizes its pool.

import jax  # noqa: E402
import numpy as np  # noqa: E402

import jnorm  # noqa: E402

KERNEL = {"implementation": "kernel"}
OPS = [
    lambda x, s: jnorm.deep_norm(x, x[::-1], s, s, alpha=s[0], **KERNEL),
    lambda x, s: jnorm.batch_norm(x, s, **KERNEL),
    lambda x, s: jnorm.logsumexp(x, b=s * s, **KERNEL),
]
x = np.random.default_rng(0).normal(size=(3001, 199)).astype(np.float32)


def digest(thread):
    arrays = jax.device_put((x, x[0]), jax.devices()[thread % jax.device_count()])
    results = {}
    for turn in range(len(OPS)):
        index = (turn + thread) % len(OPS)  # So that threads compile the same and other kernels.

        @jax.jit
        def gradients(*arrays, op=OPS[index]):
            y, pull = jax.vjp(op, *arrays)
            return y, *pull(y + 1)

        runs = {b"".join(np.asarray(y).tobytes() for y in gradients(*arrays)) for _ in range(8)}
        (results[index],) = runs
    return hashlib.sha256(b"".join(results[index] for index in sorted(results))).hexdigest()


with concurrent.futures.ThreadPoolExecutor(threads) as pool:
    print(*pool.map(digest, range(threads)))
