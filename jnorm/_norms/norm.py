"""What all norms share: standardize, then scale and shift, fused with the steps around them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jnorm._arguments.checks import AxisName, Checks, Number
from jnorm._fuse.fuse import run_fused
from jnorm._norms.standardize import Standardize
from jnorm._rows.masks import keep
from jnorm._rows.op import Values
from jnorm._rows.row import NamedAxes
from jnorm._transforms.call import Implementation
from jnorm._transforms.rule import apply, working_dtype

# Maps a norm and arrays by name to "y", the statistics, and perhaps a "total" like `y`.
Formula = Callable[..., Values]


class Stats(NamedTuple):
    """A norm's statistics: float32 (float64 for float64), with the reduced axes kept as 1.

    Attributes:
        mean: The mean of each row, or `None` for a norm that does not centre.
        rstd: What the row was multiplied by: `1 / sqrt(variance + epsilon)`, or 0 if that sum is 0.
    """

    mean: Array | None
    rstd: Array


@dataclasses.dataclass(frozen=True, kw_only=True)
class Norm:
    """A norm with checked arguments. Its arrays broadcast to the input.

    Attributes:
        working_dtype: The dtype of sums and statistics.
        dtype: The dtype of `y`.
    """

    check: Checks
    core: Standardize
    axes: tuple[int, ...]
    named: NamedAxes
    scale: Array | None
    bias: Array | None
    mask: Array | None
    epsilon: Array
    working_dtype: np.dtype
    dtype: np.dtype
    implementation: Implementation

    def __call__(self, x: Array, round_to: np.dtype | None = None) -> Values:
        """`y` in the working dtype, and the statistics. `round_to` rounds before the scale."""
        inputs = {"x": self.widen(x), "epsilon": self.epsilon, "mask": self.mask}
        statistics = apply(
            self.check,
            self.core,
            inputs,
            self.axes,
            self.working_dtype,
            self.named,
            self.implementation,
        )
        y = statistics.pop("unit")
        if round_to is not None:
            y = self.widen(y.astype(round_to))
        if self.scale is not None or self.bias is not None:
            y = self.hide(scale_and_shift(y, self.scale, self.bias))
        return {"y": y, **statistics}

    def widen(self, x: Array) -> Array:
        return x.astype(self.working_dtype)

    def hide(self, x: Array) -> Array:
        """`x` with 0 where the mask hides it, so that a NaN there reaches no gradient."""
        return keep(self.mask, x) if self.core.mask_hides else x

    def fused(self, formula: Formula, *, is_linear_after: bool = True, **arrays: Array) -> Values:
        """`formula(self, **arrays)` as one op, with `y` in its dtype. The input comes first.

        Args:
            is_linear_after: Whether the steps after the norm are linear. If not, their backward
                needs the exact normalized row at once, so one more number a row is saved.
        """

        def on_shard(
            named: NamedAxes,
            epsilon: Array,
            scale: Array | None = None,
            bias: Array | None = None,
            mask: Array | None = None,
            **local: Array,
        ) -> Values:
            norm = dataclasses.replace(
                self, named=named, epsilon=epsilon, scale=scale, bias=bias, mask=mask
            )
            outputs = formula(norm, **local)
            return outputs | {"y": outputs["y"].astype(self.dtype)}

        own = {"scale": self.scale, "bias": self.bias, "mask": self.mask, "epsilon": self.epsilon}
        # Unless the rows are the last axis, measuring that number again would take a pass too.
        is_last_axis = self.axes == (next(iter(arrays.values())).ndim - 1,)
        return run_fused(
            self.check,
            on_shard,
            arrays | own,
            axes=self.axes,
            named=self.named,
            implementation=self.implementation,
            statistics=("mean", "drift", "rstd", "gain", "variance", "count"),
            saves_spares=not (is_last_axis and is_linear_after),
        )


def scale_and_shift(x: Array, scale: Array | None, bias: Array | None) -> Array:
    x = x if scale is None else x * scale.astype(x.dtype)
    return x if bias is None else x + bias.astype(x.dtype)


def offset_scale(
    check: Checks, scale: Array | None, offset: Number, dtype: np.dtype
) -> Array | None:
    if isinstance(offset, (int, float)) and offset == 0:
        return scale
    if scale is None:
        raise check.error("scale_offset is added to scale, which is None; pass a scale too.")
    return scale.astype(dtype) + check.number("scale_offset", offset, dtype)


def checked_norm(
    check: Checks,
    core: Standardize,
    x: Array,
    axes: tuple[int, ...],
    *,
    epsilon: Number,
    scale: Array | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    scale_offset: Number = 0.0,
    dtype: DTypeLike | None = None,
    axis_name: AxisName | None = None,
    implementation: Implementation = None,
    other_dtypes: Sequence[np.dtype] = (),
) -> Norm:
    """Checks the options that every norm has. A float64 in `other_dtypes` widens the maths."""
    result = check.float_dtype("dtype", dtype, x.dtype)
    wide = working_dtype(x.dtype, result, *other_dtypes)
    return Norm(
        check=check,
        core=core,
        axes=axes,
        named=check.named_axes(axis_name),
        scale=offset_scale(check, scale, scale_offset, wide),
        bias=bias,
        mask=mask,
        epsilon=check.number("epsilon", epsilon, wide, low=0),
        working_dtype=wide,
        dtype=result,
        implementation=check.implementation(implementation),
    )


def stats_of(outputs: Values) -> Stats:
    return Stats(outputs.get("mean"), outputs["rstd"])
