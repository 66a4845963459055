"""Each token's log-probability and entropy, from logits and from hidden states."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jnorm._arguments.checks import ArrayInput, AxisName, Checks, Number
from jnorm._arguments.entry import jitted
from jnorm._losses.linear import check_labels_of_projection, checked_linear, in_chunks
from jnorm._losses.loss_terms import check_labels_of_logits, checked_labels, loss_terms
from jnorm._losses.token_losses import LabelHead
from jnorm._rows.op import Values
from jnorm._transforms.call import Implementation
from jnorm._transforms.rule import working_dtype


@jitted(
    "logits",
    "labels",
    "where",
    numbers=("temperature", "softcap"),
    check_values=check_labels_of_logits,
)
def log_probs(
    logits: ArrayInput,
    labels: ArrayInput,
    *,
    axis: int = -1,
    temperature: Number = 1.0,
    softcap: Number | None = None,
    where: ArrayInput | None = None,
    ignore_index: int | None = -100,
    return_entropy: bool = False,
    axis_name: AxisName | None = None,
    implementation: Implementation = None,
) -> Array | tuple[Array, Array]:
    """`log_softmax(logits)[label]` for each token, from one read of the logits.

    An ignored token, and one with no class left by `where`, has a log-probability and an entropy
    of 0. The arguments that are not listed are those of `cross_entropy`.

    Args:
        logits: The scores of the classes.
        labels: Integer classes.
        return_entropy: Whether to append each token's entropy, in nats. It is differentiable, and
            a logit of -inf adds nothing to it.

    Returns:
        The log-probabilities in float32 (float64 for float64 logits), or `(those, entropy)`.

    Example:
        >>> logits = jnp.array([[0.0, 0.0, -jnp.inf], [1.0, 2.0, 3.0]])
        >>> logp, entropy = jnorm.log_probs(logits, jnp.array([1, -100]), return_entropy=True)
        >>> print(logp.round(3), entropy.round(3))
        [-0.693  0.   ] [0.693 0.   ]
    """
    check = Checks("log_probs")
    logits = check.real("logits", logits)
    axis, dtype = check.axis("axis", axis, logits.shape), working_dtype(logits.dtype)
    head = _head(check, axis, dtype, return_entropy, axis_name, implementation)
    terms = loss_terms(
        head,
        logits.shape,
        checked_labels(head, labels, logits.shape, allows_probabilities=False),
        temperature=temperature,
        softcap=softcap,
        where=where,
        ignore_index=ignore_index,
    )
    return _result(head, head.on_whole_logits({"logits": logits} | terms))


@jitted(
    "hidden",
    "kernel",
    "labels",
    "bias",
    "where",
    numbers=("temperature", "softcap"),
    check_values=check_labels_of_projection,
)
def linear_log_probs(
    hidden: ArrayInput,
    kernel: ArrayInput,
    labels: ArrayInput,
    *,
    bias: ArrayInput | None = None,
    transpose_kernel: bool = False,
    chunk_size: int | None = None,
    precision: lax.PrecisionLike = None,
    logits_dtype: DTypeLike | None = jnp.float32,
    temperature: Number = 1.0,
    softcap: Number | None = None,
    where: ArrayInput | None = None,
    ignore_index: int | None = -100,
    return_entropy: bool = False,
    axis_name: AxisName | None = None,
    implementation: Implementation = None,
) -> Array | tuple[Array, Array]:
    """`log_probs(hidden @ kernel + bias, labels)`, a chunk of tokens at a time.

    Ignored tokens are skipped. The backward makes each chunk's logits again. The arguments that
    are not listed are those of `linear_cross_entropy` and `log_probs`.

    Args:
        logits_dtype: What the logits are rounded to. The default is float32, because these
            results often go into an `exp`. `None` rounds them as `hidden @ kernel` would.

    Returns:
        The log-probabilities in float32 (float64 for float64), or `(those, entropy)`.

    Example:
        >>> hidden, kernel = jnp.ones((2, 8), jnp.bfloat16), jnp.zeros((8, 100), jnp.bfloat16)
        >>> print(jnorm.linear_log_probs(hidden, kernel, jnp.array([7, -100])).round(3))
        [-4.605  0.   ]
    """
    check = Checks("linear_log_probs")
    linear = checked_linear(check, hidden, kernel, bias, transpose_kernel, precision, logits_dtype)
    axis = len(linear.shape) - 1
    head = _head(check, axis, linear.dtype, return_entropy, axis_name, implementation)
    terms = loss_terms(
        head,
        linear.shape,
        checked_labels(head, labels, linear.shape, allows_probabilities=False),
        temperature=temperature,
        softcap=softcap,
        where=where,
        ignore_index=ignore_index,
    )
    return _result(head, in_chunks(head, [linear], terms, chunk_size))


def _head(
    check: Checks,
    axis: int,
    dtype: np.dtype,
    return_entropy: bool,
    axis_name: AxisName | None,
    implementation: Implementation,
) -> LabelHead:
    how = check.implementation(implementation), check.named_axes(axis_name)
    return LabelHead(check.function, axis, dtype, "none", *how, return_entropy=return_entropy)


def _result(head: LabelHead, outputs: Values) -> Array | tuple[Array, Array]:
    results = head.finished(outputs)
    logp = 0 - results["loss"]  # A negation would give an ignored token -0.
    return (logp, results["entropy"]) if head.return_entropy else logp
