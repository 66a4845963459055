"""The head of cross-entropy and of log-probabilities: each token's loss from its logits."""

import dataclasses
from collections.abc import Collection
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jnorm._losses.cross_entropy_maths import CrossEntropy
from jnorm._losses.head import Head, first_class, is_integer, nan_unless, weighted
from jnorm._rows.masks import keep
from jnorm._rows.op import Values


class Aux(NamedTuple):
    """What a loss learns about each token on the way.

    Attributes:
        logsumexp: Of the logits, after any soft cap and `where`. It is differentiable.
        predicted: The int32 class with the largest logit; the first, if several tie.
    """

    logsumexp: Array
    predicted: Array


@dataclasses.dataclass(frozen=True)
class LabelHead(Head):
    """The loss of "logits" against "labels". It may also give the fields of `Aux`, or "entropy"."""

    return_aux: bool = False
    return_entropy: bool = False

    @property
    def outputs(self) -> dict[str, np.dtype]:
        outputs = super().outputs
        if self.return_aux:
            outputs |= {"logsumexp": self.dtype, "predicted": np.dtype(np.int32)}
        return outputs | {"entropy": self.dtype} if self.return_entropy else outputs

    @property
    def trains_on_loss_alone(self) -> bool:
        return not self.return_entropy

    def can_skip(self, differentiated: Collection[str]) -> bool:
        return not self.return_aux and super().can_skip(differentiated)

    def per_token(self, arrays: Values) -> Values:
        labels, live = arrays["labels"], arrays["live"]
        classes = arrays["logits"].shape[self.axis]
        first = first_class(self.named, classes)
        label = None
        if is_integer(labels):
            wide = labels.astype(np.int32) if labels.dtype.itemsize < 4 else labels
            all_classes = jnp.asarray(classes * self.named.size).astype(wide.dtype)
            is_in_range = (wide >= 0) & (wide < all_classes)
            label = wide.astype(np.int32) - first
            if wide.dtype.itemsize > 4:  # The cast could bring a stray label into range.
                label = jnp.where(is_in_range, label, -1)
        inputs = {
            "logits": arrays["logits"],
            "label": label,
            "targets": self._targets(arrays),
            "first_class": first if self.return_aux else None,
        }
        outputs = self._apply(CrossEntropy(self.return_entropy), inputs, arrays)

        loss = outputs.get("target_loss", jnp.zeros((), self.dtype))
        if is_integer(labels):
            loss = loss + _times_weight(outputs["label_loss"], arrays.get("label_weight"))
        if "z_loss" in arrays:
            loss = loss + _z_term(arrays["z_loss"], outputs["logsumexp"], live)
        if is_integer(labels):
            weight = _spoiled_unless(is_in_range | ~live, arrays["token_weight"])
            arrays = arrays | {"token_weight": weight}
        outputs["loss"] = weighted(loss, arrays)
        if self.return_entropy:
            outputs["entropy"] = keep(live, outputs["entropy"])
        return {name: outputs[name] for name in self.outputs}

    def _targets(self, terms: Values) -> Array | None:
        """The weight of each class's log-probability, apart from that of an integer label."""
        labels, targets = terms["labels"], terms.get("smoothing_per_class")
        if not is_integer(labels):
            if targets is None and "class_weights" not in terms:
                return labels
            # The labels of removed classes may be NaN, which would reach the factors' gradients.
            shown = keep(terms.get("where"), labels).astype(self.dtype)
            targets = shown if targets is None else shown * terms["label_weight"] + targets
        if targets is not None and "class_weights" in terms:
            return targets * terms["class_weights"]
        return targets

    def loss_and_aux(self, outputs: Values) -> Array | tuple[Array, Aux]:
        results = self.finished(outputs)
        loss = results.pop("loss")
        return (loss, Aux(**results)) if self.return_aux else loss


def _spoiled_unless(is_valid: Array, weight: Array) -> Array:
    """The `where` changes no value. It keeps a CPU from making the NaN, slowly, inside the sum."""
    return jnp.where(is_valid, weight, weight * nan_unless(is_valid, weight.dtype))


def _times_weight(label_loss: Array, weight: Array | None) -> Array:
    """A weight of 0 silences a label whose logit is -inf, as it does for a probability."""
    if weight is None:
        return label_loss
    return jnp.where((weight == 0) & jnp.isinf(label_loss), 0, label_loss) * weight


def _z_term(z_loss: Array, logsumexp: Array, live: Array) -> Array:
    """`z_loss * logsumexp**2`, multiplied from the left because the square alone may overflow."""
    # Where the term counts for nothing, keep it finite, since 0 times infinity is NaN.
    is_silent = ~live | (z_loss == 0)
    logsumexp = jnp.where(is_silent & ~jnp.isfinite(jnp.square(logsumexp)), 0, logsumexp)
    return (z_loss * logsumexp) * logsumexp
