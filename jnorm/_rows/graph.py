"""A row function as a graph of elementwise primitives and reductions, free of any shape."""

import dataclasses
import threading
import weakref
from collections.abc import Callable, Container, Iterable, Mapping, MutableMapping, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jnorm._rows import constants
from jnorm._rows.elementwise import PRIMITIVES, Formula
from jnorm._rows.formulas import casts
from jnorm._rows.formulas.instructions import INSTRUCTIONS
from jnorm._rows.reductions import Reduction

T = TypeVar("T")
KERNEL_DTYPES = frozenset(
    [np.dtype(f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
    + [np.dtype(bool), np.dtype(np.float32), np.dtype(np.float64), *casts.NARROW_FLOATS]
)


class Unsupported(Exception):
    """There is no kernel for this job, or XLA would be faster. The message says why."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One value. Equal nodes are the same object, so build them with `node`.

    `op` is a key of `PRIMITIVES` or `INSTRUCTIONS`, or one of:

    - "input" (`param` is its position), "constant" (its value), "width" and "index";
    - "convert", "truncate" and "bitcast", to `dtype`;
    - "reduce" (`param` is the `Reduction`), whose state is read through "part" (a position);
    - "shortcut", of (is_safe, quick, careful), and "pinned": see those methods of `Row`;
    - "unknown" (`param` says what kernels lack), which leaves the whole job to XLA.
    """

    op: str
    args: tuple["Node", ...]
    dtype: np.dtype
    param: Any


_nodes: weakref.WeakValueDictionary[tuple, Node] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def node(op: str, args: Sequence[Node], dtype: DTypeLike, param: Any = None) -> Node:
    dtype = np.dtype(dtype)
    if op in ("convert", "bitcast") and args[0].dtype == dtype:
        return args[0]
    if op == "select_n" and args[0].op == "constant":
        return args[2] if args[0].param else args[1]
    if args and all(arg.op == "constant" for arg in args):
        folded = constants.fold(op, [np.asarray(arg.param, arg.dtype) for arg in args], dtype)
        if folded is not None:
            return constant(folded, dtype)
    # repr keeps 0.0 and -0.0 apart, and makes NaN equal to itself.
    key = op, tuple(args), dtype, repr(param) if op == "constant" else param
    with _lock:
        return _nodes.setdefault(key, Node(op, tuple(args), dtype, param))


def constant(value: Any, dtype: DTypeLike) -> Node:
    return node("constant", (), dtype, np.asarray(value).astype(dtype).item())


def input_node(position: int, dtype: DTypeLike) -> Node:
    return node("input", (), dtype, position)


def as_inputs(values: Sequence[Any]) -> dict[Node, Any]:
    """Each of `values`, under the "input" node of its position and dtype."""
    return {input_node(i, value.dtype): value for i, value in enumerate(values)}


def reduced(reduction: Reduction, args: Sequence[Node]) -> tuple[Node, ...]:
    """The parts of a reduction's state, in the dtype of its arguments."""
    wide = [widened(arg) for arg in args]
    whole = node("reduce", wide, wide[0].dtype, reduction)
    parts = (node("part", [whole], whole.dtype, i) for i in range(len(reduction.identity)))
    return tuple(node("convert", [part], args[0].dtype) for part in parts)


def widened(value: Node) -> Node:
    """`value` in 32 bits or more, which is what kernels reduce in."""
    if value.dtype.itemsize >= 4:
        return value
    return node("convert", [value], np.float32 if value.dtype in casts.NARROW_FLOATS else np.int32)


def is_slow(value: Node) -> bool:
    return value.op in PRIMITIVES and PRIMITIVES[value.op].is_slow


def formula_of(value: Node) -> Formula | None:
    """The formula of a slow primitive or a cast, for a back end with no form of its own."""
    if value.op == "convert":
        return casts.formula(value.args[0].dtype, value.dtype)
    return PRIMITIVES[value.op].formula if is_slow(value) else None


def require_known(nodes: Iterable[Node]) -> None:
    for value in nodes:
        if value.op == "unknown":
            raise Unsupported(f"kernels do not have {value.param}")
        if value.dtype not in KERNEL_DTYPES:
            raise Unsupported(f"kernels do not have the dtype {value.dtype}")


def apply_elementwise(value: Node, args: Sequence[Array]) -> Array:
    """Computes a constant, a cast or an elementwise node with JAX."""
    match value.op:
        case "constant":
            return jnp.asarray(np.asarray(value.param, value.dtype))
        case "pinned":
            return args[0]
        case "convert" | "truncate":
            return args[0].astype(value.dtype)
        case "bitcast":
            return lax.bitcast_convert_type(args[0], value.dtype)
        case "and" | "or" | "xor" | "not":
            function = getattr(lax, f"bitwise_{value.op}")
        case name:
            function = INSTRUCTIONS.get(name) or getattr(lax, name)
    return function(*jnp.broadcast_arrays(*args))


def walk(roots: Iterable[Node], stop: Container[Node] = (), careful: bool = True) -> list[Node]:
    """Every node that `roots` need, arguments first.

    Nodes in `stop` count as leaves. `careful=False` leaves out the careful side of shortcuts.
    """
    ordered: dict[Node, None] = {}
    # A stack of its own, since a long chain of steps would exceed Python's limit on recursion.
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        value, has_its_arguments = pending.pop()
        if has_its_arguments or value in stop:
            ordered[value] = None
        elif value not in ordered:
            args = value.args[:2] if value.op == "shortcut" and not careful else value.args
            pending.append((value, True))
            pending.extend((arg, False) for arg in reversed(args))
    return list(ordered)


def evaluate(
    roots: Sequence[Node], known: MutableMapping[Node, T], rule: Callable[[Node, list[T]], T]
) -> list[T]:
    """Computes `roots` with `rule(node, arguments)`, and adds all that it computes to `known`."""
    for value in walk(roots, known):
        if value not in known:
            known[value] = rule(value, [known[arg] for arg in value.args])
    return [known[root] for root in roots]


def substitute(roots: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    return evaluate(roots, dict(replacements), lambda v, args: node(v.op, args, v.dtype, v.param))
