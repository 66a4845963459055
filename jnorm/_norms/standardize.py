"""The core of every norm, and its closed-form backward. docs/numerics.md derives it."""

import dataclasses
from typing import Literal

import jax.numpy as jnp
from jax import Array

from jnorm._norms.moments import Sample, normalized_sum, pivot
from jnorm._rows.masks import count_of, keep
from jnorm._rows.op import Gradients, Product, RowOp, Values
from jnorm._rows.row import Row, at_least

NormKind = Literal["layer", "rms", "l2"]


@dataclasses.dataclass(frozen=True)
class Standardize(RowOp):
    """`unit = (x - mean) * rstd - drift`, where `drift` is what rounding took from the mean.

    Attributes:
        kind: "layer" divides by the deviation around the mean, "rms" by the root mean square,
            and "l2" by the length or by `epsilon`, whichever is larger. One over a length can
            underflow, so "l2" keeps it as the product of `rstd` and `gain`.
        mask_hides: Whether `unit` is 0 where `mask` is off. If not, the mask only picks the
            entries that the statistics count, as in Flax.
    """

    kind: NormKind
    mask_hides: bool = True
    constants = ("drift", "gain", "count")
    spares = ("drift",)
    reads_positions = False

    @property
    def saves(self) -> tuple[str, ...]:
        return ("x", "mask", "epsilon", "rstd", "gain" if self.kind == "l2" else "mean")

    @property
    def only_scales(self) -> bool:
        return not self.takes_means

    @property
    def takes_means(self) -> bool:
        return self.kind == "layer"

    def forward(
        self, row: Row, x: Array, epsilon: Array, mask: Array | None = None
    ) -> tuple[Values, Values]:
        count = count_of(row, mask, x.dtype)
        weight = 1 / jnp.maximum(count, 1)
        if self.kind == "l2":
            gain = jnp.sqrt(weight)
            moments = Sample(row, x, mask, weight, epsilon * gain, at_least, False).moments()
            statistics = {"rstd": moments.rstd, "gain": gain}
        else:
            has_mean = self.kind == "layer"
            moments = Sample(row, x, mask, weight, jnp.sqrt(epsilon), jnp.add, has_mean).moments()
            statistics = {"rstd": moments.rstd}
            statistics |= {"mean": moments.mean, "drift": moments.drift} if has_mean else {}
        if mask is not None and not self.mask_hides:
            statistics["rstd"] = jnp.where(count > 0, moments.rstd, 0)
        elements = self.restore(row, x=x, mask=mask, **statistics)
        return elements, statistics | {"variance": moments.variance, "count": count}

    def _shown(self, mask: Array | None, rstd: Array) -> Array | None:
        """The entries that are normalized. The others give 0, even if they hold NaN."""
        return mask if mask is None or self.mask_hides else rstd != 0

    def _before_drift(
        self, row: Row, x: Array, shown: Array | None, mean: Array | None, rstd: Array
    ) -> Array:
        x = keep(shown, x)
        return (x if mean is None else row.deviation(x, mean)) * rstd

    def restore(
        self,
        row: Row,
        x: Array,
        rstd: Array,
        mask: Array | None = None,
        mean: Array | None = None,
        drift: Array | None = None,
        gain: Array | None = None,
        epsilon: Array | None = None,
    ) -> Values:
        shown = self._shown(mask, rstd)
        unit = self._before_drift(row, x, shown, mean, rstd)
        if mean is not None:
            unit = unit - (_average(row, unit, mask) if drift is None else drift)
        return {"unit": keep(shown, unit if gain is None else unit * gain)}

    def backward(
        self,
        row: Row,
        cotangents: Values,
        x: Array,
        epsilon: Array,
        rstd: Array,
        mask: Array | None = None,
        mean: Array | None = None,
        drift: Array | None = None,
        gain: Array | None = None,
    ) -> Gradients:
        """The gradient is `rstd * (dunit - level - unit * slope)`, for two numbers a row."""
        shown, weight = self._shown(mask, rstd), _weight(row, mask, x)
        rough = self._before_drift(row, x, shown, mean, rstd)
        dunit = keep(shown, cotangents.get("unit", jnp.zeros_like(x)))
        dunit = dunit if gain is None else dunit * gain

        unit, level = rough, row.sum(dunit)
        is_afresh = row.remakes_statistics and row.passes_are_costly
        knows_drift = drift is not None and not is_afresh
        if mean is not None:
            drift = _average(row, rough, mask) if drift is None else drift
            unit = rough - drift
        # While the drift is being measured, a sum over `rough` can share that pass.
        if not is_afresh:
            slope = row.sum(dunit * keep(shown, unit if knows_drift else rough))
        elif mean is None:
            slope = normalized_sum(row, keep(shown, x), dunit, rstd, epsilon)
        else:
            centre = pivot(row, x, mask, weight)
            slope = normalized_sum(row, keep(shown, row.deviation(x, centre)), dunit, rstd, epsilon)
            slope = slope + ((centre - mean) * rstd) * level
        if drift is not None and not knows_drift:
            slope = slope - drift * level
        if "rstd" in cotangents:
            slope = slope + cotangents["rstd"] * rstd
        slope = slope * weight
        if gain is None:
            depsilon = -0.5 * (slope * rstd) * rstd
        else:
            is_floored = rstd * (epsilon * gain) >= 1 - 4 * float(jnp.finfo(rstd.dtype).eps)
            depsilon = jnp.where(is_floored, -slope * (rstd * gain), 0)
            slope = jnp.where(is_floored, 0, slope)
        through_statistics = unit * slope if mean is None else unit * slope + level * weight

        direct = None
        if "mean" in cotangents:
            direct = keep(mask, cotangents["mean"] * weight)
        if "variance" in cotangents:
            deviation = keep(mask, x)
            if mean is not None:
                deviation = row.deviation(deviation, mean)
                deviation = deviation - _average(row, deviation, mask)
            by_variance = keep(mask, deviation * (cotangents["variance"] * (2 * weight)))
            direct = by_variance if direct is None else direct + by_variance
        dx = Product(keep(shown, rstd), dunit - keep(mask, through_statistics), direct)
        return {"x": dx, "epsilon": keep(mask, depsilon)}


def _weight(row: Row, mask: Array | None, like: Array) -> Array:
    return 1 / jnp.maximum(count_of(row, mask, like.dtype), 1)


def _average(row: Row, value: Array, mask: Array | None) -> Array:
    return row.sum(keep(mask, value)) * _weight(row, mask, value)
