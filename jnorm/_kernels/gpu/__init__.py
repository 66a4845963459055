"""The GPU back end: Pallas Mosaic GPU kernels for NVIDIA cards."""

from collections.abc import Sequence

from jax import Array

from jnorm._kernels.graph import Unsupported
from jnorm._kernels.plan import Job
from jnorm._kernels.schedule import Grid, Kernel


class GpuBackend:
    def check(self, job: Job, forced: bool) -> None:
        raise Unsupported("GPU kernels do not cover this job")

    def launch(self, kernel: Kernel, grid: Grid, operands: Sequence[Array]) -> Sequence[Array]:
        raise Unsupported("GPU kernels do not cover this job")
