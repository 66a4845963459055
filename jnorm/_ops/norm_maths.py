"""The one forward and backward behind every norm. docs/numerics.md derives them."""

import dataclasses
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jnorm._core.op import RowOp, Values
from jnorm._kernels.row import Row
from jnorm._ops.masks import count_of, keep


def _rescaling(magnitude: Array) -> Array:
    """A power of two that keeps the squares of this magnitude, and their sum, in range."""
    limit, factor = (2.0**40, 2.0**80) if magnitude.dtype == np.float32 else (2.0**400, 2.0**700)
    small = jnp.where(magnitude < 1 / limit, factor, jnp.ones_like(magnitude))
    return jnp.where(magnitude > limit, 1 / factor, small)


@dataclasses.dataclass(frozen=True)
class Norm(RowOp):
    """`activation(unit * scale + bias)`, where `unit` is the normalised `alpha * x + addend`.

    Attributes:
        kind: "layer" divides by the deviation around the mean, "rms" by the root mean square,
            and "l2" by the length or by `epsilon`, whichever is larger. One over a length can
            underflow, so "l2" keeps it as the product of `rstd` and `gain`.
        dtype: The dtype of `y`.
        total_dtype: If given, the sum is rounded to it and returned, and saved for the backward.
        unit_dtype: If given, `unit` is rounded to it before it is scaled.
        mask_hides: Whether `y` is 0 where `mask` is off, or the mask only affects the statistics.
        silu: Whether the activation is SiLU, or nothing.
        with_variance: Whether the variance is an output too.
    """

    kind: Literal["layer", "rms", "l2"]
    dtype: str
    total_dtype: str | None = None
    unit_dtype: str | None = None
    mask_hides: bool = True
    silu: bool = False
    with_variance: bool = False
    constants = ("gain",)

    @property
    def saves(self) -> tuple[str, ...]:
        source = ("total",) if self.total_dtype else ("x", "addend", "alpha")
        optional = ("bias",) * self.silu + ("epsilon", "gain") * (self.kind == "l2")
        return *source, "scale", "mask", "mean", "rstd", *optional

    def forward(
        self,
        row: Row,
        x: Array,
        epsilon: Array,
        addend: Array | None = None,
        alpha: Array | None = None,
        scale: Array | None = None,
        bias: Array | None = None,
        mask: Array | None = None,
    ) -> tuple[Values, Values]:
        total, elements = affine(x, alpha, addend), {}
        if self.total_dtype:
            elements["total"] = total.astype(self.total_dtype)
            total = row.round_to(total, self.total_dtype)
        unit, statistics = self._normalise(row, total, epsilon, mask)
        if self.unit_dtype:
            unit = row.round_to(unit, self.unit_dtype)
        y = affine(unit, statistics.get("gain", scale), bias)
        y = y * lax.logistic(y) if self.silu else y
        return elements | {"y": keep(self._hiding(mask), y).astype(self.dtype)}, statistics

    def _hiding(self, mask: Array | None) -> Array | None:
        return mask if self.mask_hides else None

    def _normalise(
        self, row: Row, x: Array, epsilon: Array, mask: Array | None
    ) -> tuple[Array, Values]:
        share = 1 / jnp.maximum(count_of(row, mask, x.dtype), 1)
        statistics = {"gain": jnp.sqrt(share)} if self.kind == "l2" else {}
        floor = epsilon * statistics["gain"] if self.kind == "l2" else jnp.sqrt(epsilon)
        if self.kind == "layer":
            low, high = row.min(keep(mask, x, np.inf)), row.max(keep(mask, x, -np.inf))
            width = jnp.maximum(row.width(x.dtype), 1)  # Unlike a mask's count, it takes no pass.
            rough = row.sum(keep(mask, x) * (1 / width)) * (width * share)
            # The clamp makes the centre of a constant row exact.
            rough = jnp.where(low <= high, jnp.clip(rough, low, high), rough)
            x, magnitude = x - rough, high - low
        else:
            magnitude = row.max(abs(keep(mask, x)))
        factor = _rescaling(jnp.maximum(magnitude, floor))
        x = x * factor
        # The minimum does not bind. It stops XLA from squaring `factor` first, which overflows.
        floor = jnp.minimum(floor * factor, float(jnp.finfo(x.dtype).max))
        variance = row.sum(jnp.square(keep(mask, x))) * share
        if self.kind == "layer":
            drift = row.sum(keep(mask, x)) * share  # What rounding `rough` lost.
            x, variance = x - drift, jnp.maximum(variance - drift * drift, 0)
            statistics["mean"] = rough + drift / factor
        if self.with_variance:
            statistics["variance"] = variance * (1 / factor) * (1 / factor)
        combine = jnp.maximum if self.kind == "l2" else jnp.add
        square = combine(variance, floor * floor)
        inverse = jnp.where(square == 0, 0, lax.rsqrt(square))
        rstd = inverse * factor
        # Past 8e37 this underflows, and the backward must not take the row for a constant one.
        lost = (inverse > 0) & (rstd < float(jnp.finfo(x.dtype).tiny))
        return x * inverse, statistics | {"rstd": jnp.where(lost, np.nan, rstd)}

    def backward(
        self,
        row: Row,
        cotangents: Values,
        rstd: Array,
        mean: Array | None = None,
        mask: Array | None = None,
        scale: Array | None = None,
        **saved: Any,
    ) -> Values:
        x, alpha, hiding = saved.get("x"), saved.get("alpha"), self._hiding(mask)
        total = saved["total"] if x is None else affine(keep(hiding, x), alpha, saved.get("addend"))
        share = 1 / jnp.maximum(count_of(row, mask, total.dtype), 1)
        centred = keep(hiding, total if mean is None else keep(hiding, total) - mean)
        rough = centred * rstd
        # The saved mean is rounded. Correcting it needs no pass of its own.
        drift = None if mean is None else row.sum(keep(mask, rough)) * share
        unit = rough if drift is None else rough - drift

        dy = keep(hiding, cotangents.get("y", jnp.zeros_like(total)))
        if self.silu:
            dy = dy * silu_slope(affine(unit, scale, saved.get("bias")))
        dunit = affine(dy, saved.get("gain", scale), None)

        # The gradient is rstd * (dunit - level - unit * slope), for two numbers a row.
        slope, level = row.sum(dunit * rough), None
        if drift is not None:
            level = row.sum(dunit)
            slope = slope - drift * level
        if "rstd" in cotangents:
            slope = slope + cotangents["rstd"] * rstd
        slope = slope * share
        if self.kind == "l2":
            floor = saved["epsilon"] * saved["gain"]
            is_floored = rstd * floor >= 1 - 4 * float(jnp.finfo(rstd.dtype).eps)
            depsilon = jnp.where(is_floored, -slope * (rstd * saved["gain"]), 0)
            slope = jnp.where(is_floored, 0, slope)
        else:
            depsilon = -0.5 * (slope * rstd) * rstd
        pull = unit * slope if level is None else unit * slope + level * share
        dtotal = rstd * (dunit - keep(mask, pull))

        if "mean" in cotangents:
            dtotal = dtotal + keep(mask, cotangents["mean"] * share)
        if "variance" in cotangents:
            deviation = centred - row.sum(keep(mask, centred)) * share
            dtotal = dtotal + keep(mask, deviation) * (cotangents["variance"] * (2 * share))
        if "total" in cotangents:
            dtotal = dtotal + cotangents["total"]
        gradients = {"x": dtotal, "addend": dtotal, "scale": dy * unit, "bias": dy}
        if alpha is not None:
            gradients |= {"x": dtotal * alpha, "alpha": dtotal * keep(hiding, saved["x"])}
        return gradients | {"epsilon": keep(mask, depsilon)}


def affine(x: Array, scale: Array | None, bias: Array | None) -> Array:
    x = x if scale is None else x * scale
    return x if bias is None else x + bias


def silu_slope(x: Array) -> Array:
    gate = lax.logistic(x)
    return gate * (1 + x * (1 - gate))
