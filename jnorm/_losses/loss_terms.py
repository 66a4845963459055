"""Checks the arguments that the heads share, and works out all that does not need the logits."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jnorm._arguments.checks import ArrayInput, AxisName, Checks, Number, concrete, fits
from jnorm._losses.head import Head, first_class, is_integer, nan_unless
from jnorm._rows.op import Values
from jnorm._rows.row import Shape
from jnorm._transforms import sharding


def check_labels_of_logits(
    function: str, logits: Array | None = None, axis: int = -1, **arguments: Any
) -> None:
    """The `check_values` of a public function that takes logits and labels."""
    if logits is not None:
        check, shape = Checks(function), np.shape(logits)
        check_label_range(check, shape[check.axis("axis", axis, shape)], **arguments)


def check_label_range(
    check: Checks,
    classes: Any,
    labels: Array | None = None,
    ignore_index: int | None = -100,
    axis_name: AxisName | None = None,
    **_: object,
) -> None:
    """Raises if concrete labels are out of range. Traced ones give NaN."""
    # Under jax.export the count may be symbolic, and with `axis_name` others hold further classes.
    if labels is None or not isinstance(classes, int) or axis_name is not None:
        return
    values = concrete(labels) if jnp.issubdtype(jnp.result_type(labels), np.integer) else None
    if values is not None:
        stray = values[((values < 0) | (values >= classes)) & (values != ignore_index)]
        if stray.size:
            raise check.error(
                f"labels holds {stray[0]}, but there are {classes} classes. Use 0 to "
                f"{classes - 1}, or ignore_index ({ignore_index}) for tokens that do not count."
            )


def loss_terms(
    head: Head,
    shape: Shape,
    labels: Array | None,
    *,
    temperature: Number,
    softcap: Number | None,
    where: ArrayInput | None,
    ignore_index: int | None = None,
    weights: ArrayInput | None = None,
    class_weights: ArrayInput | None = None,
    label_smoothing: Number = 0.0,
    z_loss: Number = 0.0,
) -> Values:
    """The arrays that `Head.per_token` needs beside logits of `shape`, all at the logits' rank.

    Args:
        labels: The result of `checked_labels`, for a head that has labels.

    Returns:
        "labels", "where", "class_weights", "z_loss" and "softcap", where they have an effect, and:

        - "live": whether a token's logits matter. If not, they may hold anything.
        - "token_weight": the factor of a token's loss in the result, with a mean's divisor in it.
        - "scale": one over the temperature, unless that is 1.
        - "label_weight": the factor of the label's part of that loss, unless it is 1.
        - "smoothing_per_class": the probability that smoothing gives each class, if any.
    """
    check = Checks(head.function)
    terms, by_token = {} if labels is None else {"labels": labels}, {}
    if labels is not None and is_integer(labels):
        by_token["labels"] = labels
    if weights is not None:
        by_token["weights"] = _checked_weights(check, weights, shape, head)
    if (mask := check.mask_for(where, "logits", shape)) is not None:
        terms["where"] = jnp.expand_dims(mask, range(len(shape) - mask.ndim))
        by_token["classes_left"] = _classes_left(terms["where"], shape, head)
    by_token = sharding.sharded_alike(by_token) if by_token else {}
    if ignore_index is not None:
        ignore_index = check.integer("ignore_index", ignore_index)

    one = jnp.ones((1,) * len(shape), head.dtype)
    weight = by_token.get("weights", one)
    is_ignored = _is_ignored(by_token.get("labels", one), ignore_index)
    classes_left = by_token.get("classes_left", one * _count_of_classes(shape, head))
    terms["live"] = ~is_ignored & (weight != 0)
    if mask is not None:
        terms["live"] &= classes_left > 0

    if class_weights is not None:
        table = check.real("class_weights", class_weights).astype(head.dtype)
        check.same_shape("class_weights", table, "the class axis", (shape[head.axis],))
        terms["class_weights"] = jnp.expand_dims(table, _token_axes(shape, head.axis))
        if "labels" in by_token:
            terms["label_weight"] = _look_up(table, by_token["labels"], head)
    if head.reduction == "mean":
        counted = jnp.where(is_ignored, 0, weight * terms.get("label_weight", 1))
        may_cancel = weights is not None or class_weights is not None
        weight = _divided_by_total(weight, counted, shape, head.axis, may_cancel)
    terms["token_weight"] = jnp.where(is_ignored, 0, weight)

    smoothing = check.number("label_smoothing", label_smoothing, head.dtype, low=0, high=1)
    if not _is_static(label_smoothing, 0):
        terms["label_weight"] = terms.get("label_weight", one) * (1 - smoothing)
        terms["smoothing_per_class"] = smoothing / jnp.maximum(classes_left, 1)
    z_factor = check.number("z_loss", z_loss, head.dtype, low=0)
    if not _is_static(z_loss, 0):
        terms["z_loss"] = z_factor * one
    if softcap is not None:
        terms["softcap"] = _checked_softcap(check, softcap, head.dtype) * one
    if not _is_static(temperature, 1):
        terms["scale"] = _checked_scale(check, temperature, head.dtype) * one
    return terms


def _is_static(number: Number, value: float) -> bool:
    return not isinstance(number, jax.Array) and number == value


def _token_axes(shape: Shape, class_axis: int) -> list[int]:
    return [axis for axis in range(len(shape)) if axis != class_axis]


def _token_shape(shape: Shape, class_axis: int) -> Shape:
    return shape[:class_axis] + shape[class_axis + 1 :]


def checked_labels(
    head: Head, labels: ArrayInput, shape: Shape, allows_probabilities: bool = True
) -> Array:
    """The labels, at the rank of logits of `shape`."""
    check, tokens = Checks(head.function), _token_shape(shape, head.axis)
    labels = check.array("labels", labels)
    is_float = allows_probabilities and jnp.issubdtype(labels.dtype, jnp.floating)
    if is_integer(labels) and labels.shape == tokens:
        return jnp.expand_dims(labels, head.axis)
    if is_float and labels.shape == shape:
        return labels
    is_dtype_wrong = labels.shape in (tokens, shape) or not (is_integer(labels) or is_float)
    soft = f", or float probabilities with the logits' shape, {shape}"
    raise check.error(
        f"labels has dtype {labels.dtype} and shape {labels.shape}, but must be integer classes "
        f"of shape {tokens}{soft if allows_probabilities else ''}.",
        TypeError if is_dtype_wrong else ValueError,
    )


def _checked_weights(check: Checks, weights: ArrayInput, shape: Shape, head: Head) -> Array:
    weights = check.real("weights", weights).astype(head.dtype)
    tokens = _token_shape(shape, head.axis)
    if weights.ndim not in (0, len(tokens)) or not fits(weights.shape, tokens):
        raise check.error(
            f"weights has shape {weights.shape}, but needs one entry a token: {tokens}."
        )
    return jnp.expand_dims(weights, head.axis if weights.ndim else range(len(shape)))


def _checked_softcap(check: Checks, softcap: Number, dtype: np.dtype) -> Array:
    """XLA flushes subnormal numbers to 0, so neither the cap nor its reciprocal may be one."""
    smallest = float(np.finfo(dtype).tiny)
    is_valid_number = isinstance(softcap, (int, float)) and 0 < softcap <= 1 / smallest
    if not (is_valid_number or isinstance(softcap, jax.Array)):
        raise check.error(
            f"softcap is {softcap!r}, but must be a positive number up to {1 / smallest:.1e}, "
            "or None for no cap."
        )
    return jnp.maximum(abs(check.number("softcap", softcap, dtype)), smallest)


def _checked_scale(check: Checks, temperature: Number, dtype: np.dtype) -> Array:
    """A traced temperature cannot raise, so one that is not positive gives NaN."""
    if isinstance(temperature, (int, float)) and not 1e-37 <= temperature <= 1e37:
        raise check.error(
            f"temperature is {temperature!r}, but must be a positive number from 1e-37 to 1e37."
        )
    value = check.number("temperature", temperature, dtype)
    return nan_unless(value > 0, dtype) / value


def _count_of_classes(shape: Shape, head: Head) -> Array:
    count = shape[head.axis] * head.named.size
    return jnp.asarray(float(count) if isinstance(count, int) else count).astype(head.dtype)


def _classes_left(mask: Array, shape: Shape, head: Head) -> Array:
    """How many classes `mask` leaves to each token, over all devices."""
    count = mask.sum(head.axis, np.int32, keepdims=True)
    if mask.shape[head.axis] == 1:
        count = count * shape[head.axis]
    return head.named.join(lax.psum, count).astype(head.dtype)


def _is_ignored(labels: Array, ignore_index: int | None) -> Array:
    """Probabilities are never ignored, nor are labels whose dtype cannot hold `ignore_index`."""
    if is_integer(labels) and ignore_index is not None:
        limits = jnp.iinfo(labels.dtype)
        if limits.min <= ignore_index <= limits.max:
            return labels == labels.dtype.type(ignore_index)
    return jnp.zeros((1,) * labels.ndim, bool)


def _look_up(table: Array, labels: Array, head: Head) -> Array:
    """`table[labels]`, where the table may be split over `head.named`. A stray label gives 0."""
    if table.size == 0:
        return jnp.zeros_like(labels, table.dtype)
    local = labels.astype(np.int32) - first_class(head.named, table.size)
    found = sharding.take(table, jnp.clip(local, 0, table.size - 1))
    return head.named.join(lax.psum, jnp.where((local >= 0) & (local < table.size), found, 0))


def _divided_by_total(
    weight: Array, counted: Array, shape: Shape, class_axis: int, may_cancel: bool
) -> Array:
    """The weights of a mean. Dividing before the sum keeps a mean of huge losses in range.

    If nothing is counted, the mean is 0. Weights that merely cancel have no mean, so they are
    divided by their total of 0.
    """
    by_token = tuple(1 if axis == class_axis else n for axis, n in enumerate(shape))
    counted = jnp.broadcast_to(counted, by_token)
    total = counted.sum()
    is_any_counted = (counted != 0).any() if may_cancel else total > 0
    return jnp.where(is_any_counted, weight, 0) / jnp.where(is_any_counted, total, 1)
