"""Reads kernels off a lowered program, since falling back to XLA is silent."""

import re

import jax


def kernels_in(lowered):
    """The name of each jnorm kernel in a lowered program, CPU or GPU."""
    return re.findall(r"custom_call @(jnorm_\w+|mosaic_gpu\w*)", lowered.as_text())


def kernel_count(fn, *args):
    return len(kernels_in(jax.jit(fn).lower(*args)))
