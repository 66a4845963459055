"""The GPU back end: one Pallas Mosaic GPU evaluator for every row function."""

import dataclasses
import importlib
import math
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING

import jax
from jax import Array

from jnorm._backends.gpu import choice, selection
from jnorm._backends.gpu.card import H100, Card, capabilities_in_play, local_card
from jnorm._backends.gpu.gathers import with_gathers
from jnorm._backends.gpu.packing import Packing
from jnorm._backends.gpu.tiling import Tiling
from jnorm._backends.plan import Job
from jnorm._backends.schedule import Grid, Kernel, View
from jnorm._rows.graph import Unsupported

if TYPE_CHECKING:  # It imports Pallas, which is slow to load.
    from jnorm._backends.gpu.launch import MosaicCall

_MOST_POSITIONS = 1 << 30  # Rows and columns are counted in int32, with room to round up.


@dataclasses.dataclass(frozen=True)
class GpuBackend:
    """A refusal that is a limit of the design starts with "GPU kernels".

    Attributes:
        card: The GPU to run on. With none, kernels that are asked for are laid out for an H100.
    """

    card: Card | None = dataclasses.field(default_factory=local_card)
    can_branch = False

    def check(self, job: Job, forced: bool) -> None:
        if jax.__version_info__ < (0, 11):
            raise Unsupported(f"GPU kernels need JAX 0.11 or later, not {jax.__version__}")
        in_play = sorted(capabilities_in_play())
        for capability in [self.card.capability, *in_play] if self.card else in_play:
            if not capability.startswith(("8.", "9.", "10.")):
                raise Unsupported(
                    f"GPU kernels need compute capability 8.x, 9.x or 10.x, not {capability}"
                )
        if len(in_play) > 1:
            raise Unsupported(
                "GPU kernels need the default device and the target to be one kind of card, "
                f"but there are the compute capabilities {' and '.join(in_play)}"
            )
        if not forced:
            selection.require_a_win(job, self.card, self._prepare)
        _mosaic()

    def launch(self, kernel: Kernel, grid: Grid, operands: Sequence[View]) -> Sequence[Array]:
        packing, arrays = self._prepare(kernel, grid, operands)
        packed = packing.pack(arrays)
        types = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in packed)
        return packing.unpack(self.run(_mosaic().MosaicCall(packing, types), packed))

    def _prepare(
        self, kernel: Kernel, grid: Grid, operands: Sequence[View]
    ) -> tuple[Packing, Sequence[Array]]:
        if foreign := [value.dtype for value in kernel.nodes if value.dtype.itemsize > 4]:
            raise Unsupported(f"GPU kernels do not have the dtype {foreign[0]}")
        if max(math.prod(grid.shape), kernel.width) > _MOST_POSITIONS:
            raise Unsupported(
                f"GPU kernels take at most {_MOST_POSITIONS} rows, and as many columns"
            )
        kernel, arrays = with_gathers(kernel, [operand.reshaped() for operand in operands])
        return Packing(kernel, grid, self.tiling(kernel, grid)), arrays

    def tiling(self, kernel: Kernel, grid: Grid) -> Tiling:
        return choice.choose(kernel, grid, self.card or H100)

    def run(self, call: "MosaicCall", packed: Sequence[Array]) -> Sequence[Array]:
        _mosaic().check_that_it_lowers(call)
        return call(*packed)


def _mosaic() -> ModuleType:
    try:
        importlib.import_module("jax.experimental.pallas.mosaic_gpu")
    except Exception as error:  # A jaxlib or plugin that does not match fails in many ways.
        raise Unsupported(f"GPU kernels need Pallas, which cannot be loaded: {error}") from error
    return importlib.import_module("jnorm._backends.gpu.launch")
