"""A graph of steps as one row op."""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jnorm._fuse import evaluation
from jnorm._fuse.evaluation import Evaluation
from jnorm._fuse.steps import Cast, Core, Elementwise, Part, Reduce, is_per_row, is_step
from jnorm._rows.graph import Node, walk
from jnorm._rows.op import Gradients, InputTypes, OutputType, RowOp, Values, is_float
from jnorm._rows.row import Row

# Each of the statistics' many sums may repeat these steps.
_MOST_REPEATED_STEPS = 4


class Result(NamedTuple):
    node: Node
    dtype: np.dtype

    @property
    def before_rounding(self) -> "Result":
        """The same result without a last cast to its dtype, since storing it rounds it anyway."""
        is_cast = is_step(self.node, Cast) and self.node.dtype == self.dtype
        if is_cast and is_float(self.dtype) and is_float(self.node.args[0].dtype):
            return Result(self.node.args[0], self.dtype)
        return self


@dataclasses.dataclass(frozen=True)
class Fused(RowOp):
    """Its backward makes the steps' values again, from the inputs and the saved statistics.

    Attributes:
        dtype: The working dtype.
        saves_spares: Whether the cores' `spares` are saved too.
        saved_results: Results that are saved in place of the inputs that they come from.
        rounded_cotangents: Residual sums whose cotangents may be stored, in the sums' dtypes.
    """

    results: tuple[Result, ...]
    dtype: np.dtype
    saves_spares: bool
    saved_results: tuple[Result, ...] = ()
    rounded_cotangents: tuple[Result, ...] = ()

    @functools.cached_property
    def nodes(self) -> list[Node]:
        return walk(result.node for result in self.results)

    @functools.cached_property
    def inputs(self) -> dict[str, Node]:
        return {input_name(node): node for node in self.nodes if node.op == "input"}

    @functools.cached_property
    def _statistics(self) -> list[Result]:
        """The values that would take a pass over the row to make again."""
        nodes = [
            x for x in self.nodes if is_step(x, Reduce) or (is_step(x, Part) and is_per_row(x))
        ]
        for node in self.nodes:
            if is_step(node, Core):
                op = node.param.op
                saved = node.param.saved(node, op.saves + (op.spares if self.saves_spares else ()))
                nodes += [part for part in saved.values() if part not in node.args]
        return [Result(node, self.dtype if is_float(node.dtype) else node.dtype) for node in nodes]

    @functools.cached_property
    def names(self) -> dict[Result, str]:
        """The name of every output. A statistic that is also a result is returned once."""
        distinct = dict.fromkeys([*self.results, *self._statistics])
        return {result: f"output{i}" for i, result in enumerate(distinct)}

    @functools.cached_property
    def outputs(self) -> dict[str, Node]:
        return {name: result.node for result, name in self.names.items()}

    def output_types(self, inputs: InputTypes, working_dtype: np.dtype) -> tuple[OutputType, ...]:
        return tuple(
            OutputType(name, dtype, is_per_row(node)) for (node, dtype), name in self.names.items()
        )

    @functools.cached_property
    def _float_inputs(self) -> list[Node]:
        return [node for node in self.inputs.values() if is_float(node.dtype)]

    @functools.cached_property
    def _pinned(self) -> frozenset[Node]:
        return evaluation.shared_products([result.node for result in self.results])

    @functools.cached_property
    def saved(self) -> dict[str, Node]:
        """What the backward starts from, by name."""
        names = {node: name for name, node in self.inputs.items()}
        names |= {x.node: self.names[x] for x in [*self._statistics, *self.saved_results]}
        read = evaluation.read_by_backward(list(self.outputs.values()), self._float_inputs)
        needed = evaluation.sources_of([*read, *self._spares], names, restores=True)
        return {names[node]: node for node in needed if node in names and node not in self._unsaved}

    @functools.cached_property
    def _spares(self) -> list[Node]:
        cores = [node for node in self.nodes if is_step(node, Core)]
        return [part for x in cores for part in x.param.saved(x, x.param.op.spares).values()]

    @property
    def _unsaved(self) -> list[Node]:
        return [] if self.saves_spares else self._spares

    @property
    def saves(self) -> tuple[str, ...]:
        return tuple(self.saved)

    @functools.cached_property
    def constants(self) -> tuple[str, ...]:  # type: ignore[override]
        moving = evaluation.flows(list(self.outputs.values()), self._float_inputs)
        return tuple(name for name, node in self.outputs.items() if node not in moving)

    @functools.cached_property
    def reductions(self) -> list[Node]:
        return [node for node in self.nodes if is_step(node, Reduce) or is_step(node, Core)]

    @property
    def is_light(self) -> bool:
        return all(is_step(node, Core) and node.param.op.is_light for node in self.reductions)

    @property
    def takes_means(self) -> bool:
        return any(is_step(node, Core) and node.param.op.takes_means for node in self.reductions)

    @property
    def needs_two_passes(self) -> bool:
        before = walk(arg for node in self.reductions for arg in node.args)
        cores = [node.param.op for node in self.reductions if is_step(node, Core)]
        return any(x in self.reductions for x in before) or any(x.needs_two_passes for x in cores)

    @functools.cached_property
    def can_remake_statistics(self) -> bool:  # type: ignore[override]
        """It can if its one reduction starts near what is saved, and no cotangent waits for it."""
        if len(self.reductions) != 1:
            return False
        saved = set(self.saved.values())
        before = [x for x in walk(self.reductions[0].args, saved) if x not in saved]
        steps = [node for node in before if node.op != "constant"]
        if len(steps) > _MOST_REPEATED_STEPS or not all(map(_is_cheap, steps)):
            return False
        after = evaluation.flows([result.node for result in self.results], self.reductions)
        return not any(
            read in after
            for node, positions in after.items()
            for position in (() if is_per_row(node) else positions)
            for read in node.param.reads(node, position)
        )

    def forward(self, row: Row, **inputs: Array) -> tuple[Values, Values]:
        known = {node: inputs[name] for name, node in self.inputs.items()}
        stored = dict(self.saved_results)
        values = Evaluation(row, self.dtype, known, self._pinned, stored)
        elements: Values = {}
        per_row: Values = {}
        for result, name in self.names.items():
            outputs = per_row if is_per_row(result.node) else elements
            outputs[name] = values.value(
                (result if result in self.saved_results else result.before_rounding).node
            )
        return elements, per_row

    def backward(self, row: Row, cotangents: Values, **saved: Array) -> Gradients:
        known: dict[Node, Array | None] = dict.fromkeys(self._unsaved)
        known |= {self.saved[name]: array for name, array in saved.items()}
        return self._pull_back(
            Evaluation(row, self.dtype, known, self._pinned, restores=True), cotangents
        )

    def backward_afresh(self, row: Row, cotangents: Values, /, **inputs: Array) -> Gradients:
        known = {self.saved[name]: array for name, array in inputs.items()}
        return self._pull_back(Evaluation(row, self.dtype, known, self._pinned), cotangents)

    def _pull_back(self, values: Evaluation, cotangents: Values) -> Gradients:
        seeds = [(self.outputs[name], cotangent) for name, cotangent in cotangents.items()]
        stored = dict(self.rounded_cotangents)
        gradients = evaluation.pull_back(values.context, seeds, self._float_inputs, stored)
        zero = jnp.zeros((), self.dtype)
        return {input_name(node): gradients.get(node, zero) for node in self._float_inputs}


def _is_cheap(node: Node) -> bool:
    cheap = "add", "sub", "mul", "div", "select_n"
    return is_step(node, Cast) or (
        is_step(node, Elementwise) and node.param.primitive.name in cheap
    )


def input_name(node: Node) -> str:
    return f"input{node.param}"


@functools.lru_cache(maxsize=1024)
def fused_op(
    results: tuple[Result, ...], dtype: np.dtype, saves_spares: bool, large_inputs: Collection[Node]
) -> Fused:
    """Saves the results that feed a reduction, such as a residual sum, if that takes less room."""
    from_inputs = Fused(results, dtype, saves_spares)
    reduced = set(walk(from_inputs.reductions))
    sums = tuple(
        result
        for result in results
        if result.node in reduced
        and not is_per_row(result.node)
        and _is_stored_whole(result, dtype)
    )

    def large_arrays(op: Fused) -> int:
        large: Sequence[Node] = [*large_inputs, *(result.node for result in sums)]
        return sum(node in large for node in op.saved.values())

    op = from_inputs
    if sums:
        op = min(Fused(results, dtype, saves_spares, sums), from_inputs, key=large_arrays)
    # The gradient of a wider array would lose digits to a rounded cotangent.
    rounded = tuple(
        total
        for total in (*op.saved_results, *_shortcut_sums(op, large_inputs))
        if all(x.dtype.itemsize <= total.dtype.itemsize for x in large_inputs)
    )
    return dataclasses.replace(op, rounded_cotangents=rounded) if rounded else op


def _shortcut_sums(op: Fused, large_inputs: Collection[Node]) -> list[Result]:
    """Sums of an input and a reduction's result, such as a ResNet's, that another step follows."""
    others = {*walk(op.reductions), *(result.before_rounding.node for result in op.results)}
    return [
        Result(node, node.dtype)
        for node in evaluation.flows(op.nodes, op.reductions)
        if is_step(node, Elementwise)
        and node.param.primitive.name == "add"
        and node not in others
        and any(arg in large_inputs for arg in node.args)
    ]


def _is_stored_whole(result: Result, working_dtype: np.dtype) -> bool:
    node = result.node
    return result.dtype == working_dtype or (is_step(node, Cast) and node.dtype == result.dtype)
