"""Reads a row function into a graph, by tracing it with JAX."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal, Primitive
from jax.typing import DTypeLike

from jnorm._rows.elementwise import PRIMITIVES, Formula
from jnorm._rows.formulas import casts, powers
from jnorm._rows.formulas.instructions import instruction_p
from jnorm._rows.graph import (
    KERNEL_DTYPES,
    Node,
    as_inputs,
    constant,
    evaluate,
    input_node,
    node,
    reduced,
    substitute,
    walk,
    widened,
)
from jnorm._rows.reductions import HIGHEST, Reduction, State
from jnorm._rows.row import Row

# Row functions are traced on arrays of one element, with this primitive for what needs the row.
_row_p = Primitive("row")
_row_p.multiple_results = True
_row_p.def_abstract_eval(
    lambda *_, what, dtypes: [jax.core.ShapedArray((1,), dtype) for dtype in dtypes]
)


@dataclasses.dataclass(frozen=True)
class TracedRow(Row):
    can_branch: bool = False

    def shortcut(self, is_safe: Array, quick: State, careful: Callable[[], State]) -> State:
        if not self.can_branch:
            return careful()
        pairs = zip(quick, careful(), strict=True)
        return tuple(
            _row_p.bind(is_safe, *pair, what="shortcut", dtypes=(pair[0].dtype,))[0]
            for pair in pairs
        )

    def reduce(self, reduction: Reduction, *values: Array) -> State:
        dtypes = (values[0].dtype,) * len(reduction.identity)
        return tuple(_row_p.bind(*values, what=reduction, dtypes=dtypes))

    def width(self, dtype: DTypeLike) -> Array:
        return _row_p.bind(what="width", dtypes=(np.dtype(dtype),))[0]

    def index(self) -> Array:
        return _row_p.bind(what="index", dtypes=(np.dtype(np.int32),))[0]

    def pinned(self, value: Array) -> Array:
        return _row_p.bind(value, what="pinned", dtypes=(value.dtype,))[0]

    def settled(self, value: Array) -> Array:
        return _row_p.bind(value, what="settled", dtypes=(value.dtype,))[0]

    def round_to(self, value: Array, dtype: DTypeLike) -> Array:
        return value.astype(dtype).astype(value.dtype)


def trace_tree(fn: Callable[..., Any], dtypes: tuple[np.dtype, ...]) -> Any:
    """`fn`'s results as nodes, over one "input" node for each of `dtypes`."""
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        jaxpr, shapes = jax.make_jaxpr(lambda *args: fn(*args), return_shape=True)(
            *(jax.ShapeDtypeStruct((1,), dtype) for dtype in dtypes)
        )
    results = _read(jaxpr, [input_node(i, dtype) for i, dtype in enumerate(dtypes)])
    if jaxpr.effects:
        results = [_unknown("side effects", value.dtype) for value in results]
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


@functools.cache
def trace(fn: Callable[..., Any], dtypes: tuple[np.dtype, ...]) -> tuple[Node, ...]:
    """`trace_tree`, flattened and remembered, for formulas and the steps of reductions."""
    # The result is shared between callers, so it must not depend on the settings of the first.
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
        return tuple(jax.tree.leaves(trace_tree(fn, dtypes)))


def inline(fn: Callable[..., Any], args: Sequence[Node]) -> list[Node]:
    """The nodes of `fn(*args)`."""
    return substitute(trace(fn, tuple(value.dtype for value in args)), as_inputs(args))


def with_plain_reductions(roots: Sequence[Node]) -> list[Node]:
    """`roots` through `Reduction.in_passes`: more reads of the row, but less arithmetic."""

    def rebuild(value: Node, args: list[Node]) -> Node:
        if value.op == "part":
            return inline(_in_passes(args[0].param), args[0].args)[value.param]
        return node(value.op, args, value.dtype, value.param)

    return evaluate(roots, {}, rebuild)


class _PeakFolds(TracedRow):
    def max(self, value: Array) -> Array:
        """The sums of a softmax's summary pass a NaN on, so its peak is spared the test."""
        return self.reduce(HIGHEST, value)[0]


@functools.cache
def _in_passes(reduction: Reduction) -> Callable[..., State]:
    is_summary = len(reduction.identity) > 1
    return functools.partial(reduction.in_passes, _PeakFolds() if is_summary else TracedRow())


def _unknown(what: str, dtype: Any) -> Node:
    # NumPy has no dtype for a random key. Nothing computes with this node, so any will do.
    return node("unknown", (), dtype if isinstance(dtype, np.dtype) else bool, what)


def _read(jaxpr: Any, inputs: Sequence[Node]) -> list[Node]:
    def read_constant(value: Any, aval: Any) -> Node:
        if isinstance(value, jax.core.Tracer) or aval.size != 1 or aval.dtype not in KERNEL_DTYPES:
            return _unknown(f"constants of type {aval.str_short()}", aval.dtype)
        return constant(value, aval.dtype)

    def lookup(atom: Any) -> Node:
        return read_constant(atom.val, atom.aval) if isinstance(atom, Literal) else known[atom]

    known = dict(zip(jaxpr.invars, inputs, strict=True))
    for var, value in zip(jaxpr.constvars, jaxpr.consts, strict=True):
        known[var] = read_constant(value, var.aval)
    for eqn in jaxpr.eqns:
        results = _read_equation(eqn, [lookup(atom) for atom in eqn.invars])
        known.update(zip(eqn.outvars, results, strict=True))
    return [lookup(atom) for atom in jaxpr.outvars]


def _read_equation(eqn: Any, args: list[Node]) -> Sequence[Node]:
    name, params = eqn.primitive.name, eqn.params
    dtypes = [getattr(var.aval, "dtype", None) for var in eqn.outvars]

    def refuse(what: str) -> list[Node]:
        return [_unknown(what, dtype) for dtype in dtypes]

    if name == "jit" and "jaxpr" in params:
        return _read(params["jaxpr"], args)
    if name in ("custom_jvp_call", "custom_vjp_call") and "call_jaxpr" in params:
        return _read(params["call_jaxpr"], args)
    if lacking := [arg for arg in args if arg.op == "unknown"]:
        return refuse(lacking[0].param)
    for dtype in [*dtypes, *(arg.dtype for arg in args)]:
        if dtype not in KERNEL_DTYPES:
            return refuse(f"the dtype {dtype}")
    if any(var.aval.size != 1 for var in eqn.outvars):
        return refuse(f"the primitive {name} where it changes a shape")
    if name in PRIMITIVES:
        known = PRIMITIVES[name].parameters + PRIMITIVES[name].ignored
        if others := [key for key in params if key not in known and _is_set(params[key])]:
            return refuse(f"the parameter {others[0]} of {name}")
        return [_elementwise(name, args, np.dtype(dtypes[0]), params)]
    match name:
        case "row" if isinstance(params["what"], Reduction):
            return reduced(params["what"], args)
        case "row" if params["what"] == "settled":
            return [_with_pinned_products(args[0])]
        case "row":
            return [node(params["what"], args, params["dtypes"][0])]
        case instruction_p.name:
            return [node(params["name"], args, params["dtype"])]
        case "broadcast_in_dim" | "reshape" | "squeeze" | "copy" | "stop_gradient":
            return args[:1]
    return refuse(f"the primitive {name}")


def _with_pinned_products(root: Node) -> Node:
    """Whether a product joins a multiply-add depends on its other users, which differ by kernel."""

    def rebuild(value: Node, args: list[Node]) -> Node:
        same = node(value.op, args, value.dtype, value.param)
        return node("pinned", [same], value.dtype) if value.op == "mul" else same

    reductions = {value: value for value in walk([root]) if value.op in ("part", "shortcut")}
    return evaluate([root], reductions, rebuild)[0]


def _is_set(option: Any) -> bool:
    """JAX leaves unused options at None. A mode of accuracy, unlike a tolerance, is only a wish."""
    return option is not None and not isinstance(option, lax.AccuracyMode)


def _elementwise(name: str, args: list[Node], dtype: np.dtype, params: Mapping[str, Any]) -> Node:
    entry = PRIMITIVES[name]
    if name == "convert_element_type":
        return node("convert", args, dtype)
    if name == "bitcast_convert_type":
        return node("bitcast", args, dtype)
    if name == "select_n" and len(args) == 2:
        return args[1]
    if args[0].dtype in casts.NARROW_FLOATS and not entry.depends_on_format:
        args = [widened(arg) if arg.dtype in casts.NARROW_FLOATS else arg for arg in args]
        wide = dtype if dtype == np.bool_ else np.dtype(np.float32)
        return node("convert", [_elementwise(name, args, wide, params)], dtype)
    if args[0].dtype in casts.FLOAT8:
        return _unknown(f"the primitive {name} for {dtype}", dtype)
    if name == "pow":
        args = [args[0], node("convert", args[1:], dtype)]
        if args[1].op == "constant" and (cheap := powers.for_constant_exponent(args[1].param)):
            return inline(cheap, args[:1])[0]
    if entry.on_integers and args[0].dtype.kind in "iu":
        return inline(entry.on_integers, args)[0]
    if entry.formula and not entry.is_slow:
        options = tuple((key, params[key]) for key in entry.parameters)
        return inline(_with_options(entry.formula, options), args)[0]
    return node(name, args, dtype)


@functools.cache
def _with_options(formula: Formula, options: tuple[tuple[str, Any], ...]) -> Formula:
    """The same object for the same options, so that `trace` remembers it."""
    return functools.partial(formula, **dict(options))
