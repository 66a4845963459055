"""The CPU back end: vectorised loops made with llvmlite, run on XLA's thread pool."""

import contextlib
from collections.abc import Iterator, Sequence
from types import ModuleType

from jax import Array

from jnorm._backends.cpu.settings import limited_to_avx2
from jnorm._backends.plan import Job
from jnorm._backends.schedule import Grid, Kernel, View
from jnorm._rows.graph import Unsupported, is_slow, walk

# On fewer elements than this, XLA is faster than a kernel for each pass, or for a light op.
_LARGE = 1 << 15


class CpuBackend:
    can_branch = True

    def check(self, job: Job, forced: bool) -> None:
        if not forced and job.size < _LARGE and (job.is_light or job.fused_split is None):
            raise Unsupported("XLA is faster on an array this small")
        if not forced and job.is_light and _is_float_arithmetic(job):
            raise Unsupported("XLA fuses these few steps into the code around them")
        limited_to_avx2()  # A wrong setting is the user's to mend, so its error must get through.
        with _failure_means_xla("CPU kernels cannot run here"):
            _native().check()

    def launch(self, kernel: Kernel, grid: Grid, operands: Sequence[View]) -> Sequence[Array]:
        with _failure_means_xla("the CPU kernel cannot be compiled or registered"):
            return _native().launch(kernel, grid, operands)


def _is_float_arithmetic(job: Job) -> bool:
    """Whether there is no reduction, no slow function, and no image of integers to convert."""
    is_slow_or_sum = any(is_slow(x) or x.op == "reduce" for x in walk(job.roots))
    has_integers = any(x.size == job.size and x.dtype.kind in "iu" for x in job.arrays.values())
    return not (is_slow_or_sum or has_integers or any(x.reduction for x in job.targets))


@contextlib.contextmanager
def _failure_means_xla(what: str) -> Iterator[None]:
    """A release of llvmlite or jaxlib that we have not seen may fail in any way."""
    try:
        yield
    except Unsupported:
        raise
    except Exception as error:
        raise Unsupported(f"{what}: {error!r}") from error


def _native() -> ModuleType:
    with _failure_means_xla("llvmlite cannot be loaded"):
        import llvmlite.binding  # noqa: F401
    from jnorm._backends.cpu import launch

    return launch
