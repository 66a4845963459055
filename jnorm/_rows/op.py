"""A row op: one forward and one backward, written over a `Row`."""

import abc
import contextlib
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jnorm._rows.row import ArrayRow, Row

Values = dict[str, Array]


class Product(NamedTuple):
    """The gradient `factor * value + rest`, kept in pieces because the product may underflow.

    A huge row has a tiny `factor`. If the row came from `alpha * x`, the gradient of `alpha` is
    still of ordinary size, provided that `factor` meets `x` before it meets `value`.
    """

    factor: Array
    value: Array
    rest: Array | None = None


Gradient = Array | Product
Gradients = dict[str, Gradient]


InputTypes = tuple[tuple[str, np.dtype], ...]


class OutputType(NamedTuple):
    name: str
    dtype: np.dtype
    is_per_row: bool


class RowOp(abc.ABC):
    """The maths of an op, in elementwise `jax.numpy` and the reductions of `Row`.

    A subclass is a frozen dataclass of the op's static options. Its methods get their arrays by
    name, with every float in the working dtype (float32 or float64), and leave them so.
    """

    @property
    @abc.abstractmethod
    def saves(self) -> tuple[str, ...]:
        """The inputs and outputs that `backward` and `restore` take. Absent ones are left out."""

    @property
    def spares(self) -> tuple[str, ...]:
        """Outputs that need not be saved, but spare `restore` a pass over the row if they are."""
        return ()

    @property
    def constants(self) -> tuple[str, ...]:
        """Outputs with no derivative.

        `backward` must be right for any value of a float among them, as it is for the shift in a
        softmax.
        """
        return ()

    @property
    def is_light(self) -> bool:
        """Whether XLA can usually fuse the op into its neighbours."""
        return False

    @property
    def only_scales(self) -> bool:
        """Whether its result is its input times numbers that it saves."""
        return False

    @property
    def takes_means(self) -> bool:
        """Whether it measures the spread around a row's mean, the longest kind of statistics."""
        return False

    @property
    def reads_positions(self) -> bool:
        """Whether it may use `Row.index`, so that its rows cannot be reshaped."""
        return True

    @property
    def needs_two_passes(self) -> bool:
        """Whether its statistics wait for one another in plain XLA, whatever their form."""
        return False

    @property
    def can_remake_statistics(self) -> bool:
        """Whether `backward_afresh` works, and takes no more passes than XLA can fuse."""
        return False

    @property
    def inside_fuse(self) -> "RowOp":
        """The same op in a form that saves no result, since a fused function stores none."""
        return self

    def output_types(self, inputs: InputTypes, working_dtype: np.dtype) -> tuple[OutputType, ...]:
        return _traced_output_types(self, inputs, working_dtype)

    @abc.abstractmethod
    def forward(self, row: Row, /, *args: Any, **inputs: Any) -> tuple[Values, Values]:
        """The outputs that have a value for each element, and those with one for each row."""

    def restore(self, row: Row, /, *args: Any, **saved: Any) -> Values:
        """The outputs for each element again, for the backward of the steps that follow the op."""
        return {}

    @abc.abstractmethod
    def backward(self, row: Row, cotangents: Values, /, *args: Any, **saved: Any) -> Any:
        """`Gradients`: each element's term of every input's gradient. Broadcast inputs get the sum.

        It must be linear in `cotangents`, which lacks the outputs that nobody used. Second
        derivatives flow through saved outputs, so any output may have a cotangent.
        """

    def backward_afresh(self, row: Row, cotangents: Values, /, **inputs: Array) -> Gradients:
        """`backward` from the saved inputs alone, making the statistics again."""
        known = inputs | self.forward(row, **inputs)[1]
        return self.backward(row, cotangents, **{x: known[x] for x in self.saves if x in known})


@functools.lru_cache(maxsize=1024)
def _traced_output_types(
    op: RowOp, inputs: InputTypes, working_dtype: np.dtype
) -> tuple[OutputType, ...]:
    examples = {
        name: jax.ShapeDtypeStruct((1,), working_dtype if is_float(dtype) else dtype)
        for name, dtype in inputs
    }
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())), mixed_dtypes_allowed():
        kinds = jax.eval_shape(functools.partial(op.forward, ArrayRow((1,), (0,))), **examples)
    return tuple(
        OutputType(name, value.dtype, is_per_row)
        for outputs, is_per_row in zip(kinds, (False, True), strict=True)
        for name, value in outputs.items()
    )


def mixed_dtypes_allowed() -> contextlib.AbstractContextManager[None]:
    """The ops promise to take mixed dtypes, even where the user has made promotion strict."""
    return jax.numpy_dtype_promotion("standard")


def multiplied_out(gradient: Gradient) -> Array:
    if not isinstance(gradient, Product):
        return gradient
    product = gradient.factor * gradient.value
    return product if gradient.rest is None else product + gradient.rest


def is_float(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)
