"""Computes a graph of steps, and pulls cotangents back through it."""

import collections
import functools
import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jnorm._fuse.steps import Context, Core, Elementwise, is_per_row, is_step
from jnorm._rows.graph import Node, walk
from jnorm._rows.op import Gradient, is_float, multiplied_out
from jnorm._rows.row import Row


class Evaluation:
    """The values of a graph's nodes, each computed when it is first needed.

    Args:
        known: The inputs, and in a backward all that the forward saved.
        pinned: See `shared_products`.
        stored: Results that the steps after them may read back. See `Row.stored`.
        restores: Whether a core makes its outputs from what it saved, with no reduction.
    """

    def __init__(
        self,
        row: Row,
        dtype: np.dtype,
        known: Mapping[Node, Any],
        pinned: Collection[Node] = (),
        stored: Mapping[Node, np.dtype] | None = None,
        restores: bool = False,
    ) -> None:
        self.context = Context(row, dtype, self.value)
        self._known, self._restores = dict(known), restores
        self._pinned, self._stored = pinned, stored or {}

    def value(self, wanted: Node) -> Any:
        if wanted not in self._known:
            # Computing the arguments first keeps a long chain from nesting calls.
            for node in sources_of([wanted], self._known, self._restores):
                if node not in self._known:
                    self._known[node] = self._compute(node)
        return self._known[wanted]

    def _compute(self, node: Node) -> Any:
        context = self.context
        if node.op == "constant":
            return jnp.asarray(node.param, context.dtype if is_float(node.dtype) else node.dtype)
        if self._restores and is_step(node, Core):
            return node.param.op.restore(context.row, **node.param.arrays(context, node))
        value = node.param.compute(context, node)
        value = context.row.pinned(value) if node in self._pinned else value
        return context.row.stored(value, self._stored[node]) if node in self._stored else value


def sources_of(wanted: Iterable[Node], known: Collection[Node], restores: bool) -> list[Node]:
    """The nodes that computing `wanted` takes, arguments first, down to those that are known."""
    order: dict[Node, None] = {}
    pending = [(node, False) for node in wanted]
    while pending:
        node, is_ready = pending.pop()
        if is_ready or node in known:
            order[node] = None
        elif node not in order:
            args = node.param.reads(node, 0) if restores and is_step(node, Core) else node.args
            pending += [(node, True), *((arg, False) for arg in reversed(args))]
    return list(order)


def shared_products(roots: Sequence[Node]) -> frozenset[Node]:
    """Products that are used more than once, and so must be rounded the same way each time."""
    uses: collections.Counter[Node] = collections.Counter()
    for node in walk(roots):
        # A core reads each of its arguments in several passes.
        uses.update(node.args * 2 if is_step(node, Core) else node.args)
    return frozenset(
        node
        for node, count in uses.items()
        if count > 1 and is_step(node, Elementwise) and node.param.primitive.name == "mul"
    )


def flows(roots: Sequence[Node], sources: Collection[Node]) -> dict[Node, list[int]]:
    """The nodes that have a derivative by `sources`, in order, and the arguments that carry it."""
    moving: dict[Node, list[int]] = {}
    for node in walk(roots):
        if node in sources:
            moving[node] = []
        elif node.op == "step":
            positions = [i for i in node.param.differentiable_args(node) if node.args[i] in moving]
            if positions:
                moving[node] = positions
    return moving


def read_by_backward(roots: Sequence[Node], sources: Collection[Node]) -> list[Node]:
    """The values that `pull_back` asks for, if each of `roots` has a cotangent."""
    reached, read = set(roots), []
    for node, positions in reversed(flows(roots, sources).items()):
        for position in positions if node in reached else ():
            reached.add(node.args[position])
            read += node.param.reads(node, position)
    return read


def pull_back(
    context: Context,
    cotangents: Sequence[tuple[Node, Array]],
    sources: Collection[Node],
    stored: Mapping[Node, np.dtype] | None = None,
) -> dict[Node, Gradient]:
    """Each element's term of the gradient of every one of `sources` that the cotangents reach.

    The cotangents of the `stored` results may be read back, in the dtypes that JAX gives them.
    """
    # A node collects terms for each element and totals for each row, and joins them in its turn.
    terms: dict[Node, list[Any]] = collections.defaultdict(list)
    totals: dict[Node, list[Any]] = collections.defaultdict(list)
    for node, cotangent in cotangents:
        (totals if is_per_row(node) else terms)[node].append(cotangent)
    gradients: dict[Node, Gradient] = {}
    for node, positions in reversed(flows([node for node, _ in cotangents], sources).items()):
        if node not in terms and node not in totals:
            continue
        cotangent = _joined(context, node, terms[node], totals[node])
        if stored and node in stored:
            cotangent = context.row.stored(multiplied_out(cotangent), stored[node])
        if node in sources:
            gradients[node] = cotangent
            continue
        pulled = node.param.pull(context, node, cotangent, positions)
        for position, gradient in zip(positions, pulled, strict=True):
            if gradient is not None:
                (totals if node.param.pulls_totals else terms)[node.args[position]].append(gradient)
    return gradients


def _joined(context: Context, node: Node, terms: list[Any], totals: list[Any]) -> Any:
    row = context.row
    if is_step(node, Core):  # Each `Part` has sent a cotangent under its name.
        return functools.reduce(operator.or_, terms + totals)
    if is_per_row(node):
        return _added([*totals, row.sum(multiplied_out(_added(terms)))] if terms else totals)
    if totals:
        return _added([*terms, multiplied_out(_added(totals)) / row.width(context.dtype)])
    return _added(terms)


def _added(gradients: list[Gradient]) -> Gradient:
    if len(gradients) == 1:
        return gradients[0]
    return functools.reduce(operator.add, map(multiplied_out, gradients))
