"""Runs the GPU kernels on a CPU, in Mosaic's interpreter."""

import contextlib

import jax
import pytest

from jnorm._core import dispatch
from jnorm._kernels.gpu import GpuBackend

HAS_MOSAIC = jax.__version_info__ >= (0, 11)
_backend = jax.make_user_context()  # Part of jit's cache key, so no cached program is reused.


@contextlib.contextmanager
def using(backend):
    with pytest.MonkeyPatch.context() as patch, _backend(backend):
        patch.setattr(dispatch, "backend_for", lambda platform: backend)
        yield


INTERPRETER = GpuBackend()
