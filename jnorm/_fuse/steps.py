"""The steps of a fused function, each with its value and its derivative.

A function is a graph of nodes: inputs, constants, and "step" nodes whose `param` is a `Step`. It
holds no shapes, and computes every float in the working dtype.
"""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive

from jnorm._rows import graph
from jnorm._rows.graph import Node
from jnorm._rows.op import Gradient, Product, RowOp, Values, is_float, multiplied_out
from jnorm._rows.reductions import MAX, SUM, Reduction
from jnorm._rows.row import Row
from jnorm._rows.varying import vary, varying_axes

_ROUNDINGS = {"abs": 0, "neg": 0, "mul": 1, "square": 1, "div": 3}
_MOST_ROUNDINGS = 8  # Elements this close to an extreme share its gradient, as ties do.


@dataclasses.dataclass(frozen=True)
class Context:
    """What a step may ask for. `value` computes a node the first time that it is needed."""

    row: Row
    dtype: np.dtype
    value: Callable[[Node], Any]

    def values(self, nodes: Sequence[Node]) -> list[Any]:
        return [self.value(node) for node in nodes]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Step(abc.ABC):
    """`is_per_row` marks a statistic, whose cotangent is one total for the whole row.

    Every other value has a cotangent for each element, even if it is broadcast.
    """

    is_per_row: bool = False

    @abc.abstractmethod
    def compute(self, context: Context, node: Node) -> Any: ...

    def differentiable_args(self, node: Node) -> Sequence[int]:
        """The positions of the arguments that a cotangent flows back to."""
        return range(len(node.args)) if is_float(node.dtype) else ()

    def reads(self, node: Node, position: int) -> Sequence[Node]:
        """The values that `pull` needs for the argument at `position`."""
        return node.args

    @abc.abstractmethod
    def pull(
        self, context: Context, node: Node, cotangent: Any, positions: Sequence[int]
    ) -> Sequence[Gradient | None]:
        """The cotangents of the arguments at `positions`."""

    @property
    def pulls_totals(self) -> bool:
        """Whether `pull` gives a total for the row, and not a term for each element."""
        return self.is_per_row


def step(action: Step, args: Sequence[Node], dtype: Any) -> Node:
    return graph.node("step", args, dtype, action)


def is_per_row(node: Node) -> bool:
    return node.op == "step" and node.param.is_per_row


def is_zero(node: Node) -> bool:
    return node.op == "constant" and node.param == 0


def is_step(node: Node, kind: type[Step]) -> bool:
    return node.op == "step" and isinstance(node.param, kind)


def broadcast_together(*arrays: Array) -> list[Array]:
    """A bare primitive needs operands that agree in shape, and in the devices they vary over."""
    axes = varying_axes(arrays)
    return [vary(array, axes) for array in jnp.broadcast_arrays(*arrays)]


@dataclasses.dataclass(frozen=True)
class Elementwise(Step):
    """A primitive of JAX, with JAX's own derivative.

    Attributes:
        own_dtypes: The dtypes that the operands must have, if the working dtype will not do.
    """

    primitive: Primitive
    params: tuple[tuple[str, Any], ...]
    own_dtypes: tuple[np.dtype, ...] = ()

    def _bind(self, context: Context, *args: Array) -> Array:
        if self.own_dtypes:
            args = tuple(x.astype(dtype) for x, dtype in zip(args, self.own_dtypes, strict=True))
        result = self.primitive.bind(*broadcast_together(*args), **dict(self.params))
        return result.astype(context.dtype) if is_float(result.dtype) else result

    def compute(self, context: Context, node: Node) -> Array:
        return self._bind(context, *context.values(node.args))

    def differentiable_args(self, node: Node) -> Sequence[int]:
        # A cotangent of 0 would not do, since an infinite slope further back makes it NaN.
        is_flat = self.primitive.name in ("floor", "ceil", "round", "sign")
        return () if is_flat else super().differentiable_args(node)

    def reads(self, node: Node, position: int) -> Sequence[Node]:
        match self.primitive.name:
            case "add" | "add_any" | "sub" | "neg":
                return ()
            case "mul":
                return (node.args[1 - position],)
            case "select_n":
                return node.args[:1]
            case "div" if position == 0:
                return node.args[1:]
        return node.args

    def pull(
        self, context: Context, node: Node, cotangent: Gradient, positions: Sequence[int]
    ) -> list[Gradient]:
        return [self._pull_one(context, node, cotangent, position) for position in positions]

    def _pull_one(
        self, context: Context, node: Node, cotangent: Gradient, position: int
    ) -> Gradient:
        name = self.primitive.name
        if name in ("add", "add_any") or (name == "sub" and position == 0):
            return cotangent
        if name == "mul":
            other = context.value(node.args[1 - position])
            if not isinstance(cotangent, Product):
                return cotangent * other
            rest = None if cotangent.rest is None else cotangent.rest * other
            return Product(cotangent.factor * other, cotangent.value, rest)

        # An elementwise Jacobian is diagonal, so pushing a cotangent through it is pulling it back.
        needed, zero = self.reads(node, position), jnp.zeros((), context.dtype)
        args = [context.value(arg) if arg in needed else zero for arg in node.args]
        primal, tangent, *_ = broadcast_together(args[position], multiplied_out(cotangent), *args)
        if name in ("max", "min"):
            # JAX's rule compares with the result, for which XLA may round the operand otherwise.
            other = args[1 - position]
            wins = primal > other if name == "max" else primal < other
            return tangent * jnp.where(primal == other, 0.5, wins.astype(tangent.dtype))

        def of_one(value: Array) -> Array:
            return self._bind(context, *args[:position], value, *args[position + 1 :])

        return jax.jvp(of_one, (primal,), (tangent,))[1]


@dataclasses.dataclass(frozen=True)
class _Unary(Step):
    """A step whose slope is 1, if it has one."""

    def reads(self, node: Node, position: int) -> Sequence[Node]:
        return ()

    def pull(
        self, context: Context, node: Node, cotangent: Gradient, positions: Sequence[int]
    ) -> list[Gradient]:
        return [cotangent]


@dataclasses.dataclass(frozen=True)
class Cast(_Unary):
    """A cast that may change a value. A float is rounded, and stays in the working dtype."""

    def compute(self, context: Context, node: Node) -> Array:
        value = context.value(node.args[0])
        if not is_float(node.dtype):
            return value.astype(node.dtype)
        return context.row.round_to(value.astype(context.dtype), node.dtype)


@dataclasses.dataclass(frozen=True)
class Spread(_Unary):
    """A statistic, repeated for each element of its row."""

    def compute(self, context: Context, node: Node) -> Array:
        return context.value(node.args[0])


@dataclasses.dataclass(frozen=True)
class StopGradient(_Unary):
    def compute(self, context: Context, node: Node) -> Array:
        return lax.stop_gradient(context.value(node.args[0]))

    def differentiable_args(self, node: Node) -> Sequence[int]:
        return ()


@dataclasses.dataclass(frozen=True)
class Reduce(Step):
    """A plain sum, maximum or minimum over the row."""

    reduction: Reduction

    def compute(self, context: Context, node: Node) -> Array:
        return context.row.reduce(self.reduction, context.value(node.args[0]))[0]

    def reads(self, node: Node, position: int) -> Sequence[Node]:
        if self.reduction is SUM:
            return ()
        return node.args if _roundings_in(node.args[0]) is None else (*node.args, node)

    def pull(
        self, context: Context, node: Node, cotangent: Gradient, positions: Sequence[int]
    ) -> list[Gradient]:
        if self.reduction is SUM:
            return [cotangent]
        hits = self._is_extreme(context, node).astype(context.dtype)
        if _roundings_in(node.args[0]) != 0:
            hits = context.row.stored(hits, np.int8)  # Every pass must see the same ones.
        return [hits * (multiplied_out(cotangent) / context.row.sum(hits))]

    def _is_extreme(self, context: Context, node: Node) -> Array:
        """The elements may be rounded otherwise than in the forward, and still one must be hit."""
        x, roundings = lax.stop_gradient(context.value(node.args[0])), _roundings_in(node.args[0])
        if roundings is None:
            x = context.row.settled(x)
            return x == context.row.reduce(self.reduction, x)[0]
        extreme = lax.stop_gradient(context.value(node))
        slack = jnp.where(jnp.isfinite(extreme), abs(extreme), 0) * (
            roundings * float(jnp.finfo(context.dtype).eps)
        )
        return x >= extreme - slack if self.reduction is MAX else x <= extreme + slack

    @property
    def pulls_totals(self) -> bool:
        return False


@dataclasses.dataclass(frozen=True)
class Core(Step):
    """One of jnorm's ops, with its own backward. `Part` nodes read its outputs.

    Attributes:
        inputs: The name of each argument.
        statistics: The name and dtype of each output that has a value for each row.
    """

    op: RowOp
    inputs: tuple[str, ...]
    statistics: tuple[tuple[str, np.dtype], ...]

    def compute(self, context: Context, node: Node) -> Values:
        inputs = dict(zip(self.inputs, context.values(node.args), strict=True))
        elements, per_row = self.op.forward(context.row, **inputs)
        return elements | per_row

    def saved(self, node: Node, names: Sequence[str]) -> dict[str, Node]:
        """The nodes of those inputs and statistics that `names` lists."""
        nodes = dict(zip(self.inputs, node.args, strict=True))
        for name, dtype in self.statistics:
            nodes[name] = step(Part(name, is_per_row=True), [node], dtype)
        return {name: nodes[name] for name in names if name in nodes}

    def reads(self, node: Node, position: int) -> Sequence[Node]:
        return list(self.saved(node, self.op.saves).values())

    def pull(
        self, context: Context, node: Node, cotangent: Values, positions: Sequence[int]
    ) -> list[Gradient | None]:
        gradients = self.op.backward(context.row, cotangent, **self.arrays(context, node))
        return [gradients.get(self.inputs[position]) for position in positions]

    def arrays(self, context: Context, node: Node) -> Values:
        """What `backward` and `restore` take. A spare that was not saved is `None`."""
        saved = self.saved(node, self.op.saves + self.op.spares)
        return {name: context.value(source) for name, source in saved.items()}


@dataclasses.dataclass(frozen=True)
class Part(Step):
    """One output of a `Core`."""

    name: str

    def compute(self, context: Context, node: Node) -> Array:
        value = context.value(node.args[0])[self.name]
        return value.astype(context.dtype) if is_float(value.dtype) else value

    def differentiable_args(self, node: Node) -> Sequence[int]:
        is_constant = self.name in node.args[0].param.op.constants
        return () if is_constant else super().differentiable_args(node)

    def reads(self, node: Node, position: int) -> Sequence[Node]:
        return ()

    def pull(
        self, context: Context, node: Node, cotangent: Gradient, positions: Sequence[int]
    ) -> list[Any]:
        return [{self.name: multiplied_out(cotangent)}]


def _roundings_in(product: Node) -> int | None:
    """Bounds a value's error in units of `eps`, unless it may hold a sum that cancels."""
    counts: dict[Node, int] = {}
    for node in graph.walk([product]):
        if is_step(node, Elementwise) and node.param.primitive.name in _ROUNDINGS:
            own = _ROUNDINGS[node.param.primitive.name]
        elif is_step(node, Core) and node.param.op.only_scales:
            own = 2
        elif node.op != "step" or is_step(node, Part):
            own = 0
        else:
            return None
        counts[node] = own + sum(counts[arg] for arg in node.args)
    return counts[product] if counts[product] <= _MOST_ROUNDINGS else None
