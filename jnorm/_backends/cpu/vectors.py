"""Graph nodes as portable LLVM vector instructions."""

import collections
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from jnorm._backends.cpu.builder import I1, I8, I16, I32, I64, POINTER, VOID, Builder, Value
from jnorm._backends.cpu.elementary import FUNCTIONS, exp_of_negative
from jnorm._backends.cpu.machine import Machine, require_c_function
from jnorm._rows.elementwise import PRIMITIVES, Formula
from jnorm._rows.formulas.casts import HALVES, NARROW_FLOATS
from jnorm._rows.graph import (
    Node,
    Unsupported,
    constant,
    evaluate,
    formula_of,
    input_node,
    is_slow,
    walk,
)
from jnorm._rows.tracing import trace

CACHE_LINE = 64
F32, F64 = np.dtype(np.float32), np.dtype(np.float64)
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_FLOAT_METHODS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "neg": "fneg"}
_FLOAT_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "round_to_even": "roundeven"}
_INTEGER_METHODS = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "neg": "neg",
    "and": "and_",
    "or": "or_",
    "xor": "xor",
    "not": "not_",
    "shift_up": "shl",
    "shift_down_unsigned": "lshr",
    "shift_down_signed": "ashr",
}
_SIGNED_METHODS = _INTEGER_METHODS | {"quotient": "sdiv", "remainder": "srem"}
_UNSIGNED_METHODS = _INTEGER_METHODS | {"quotient": "udiv", "remainder": "urem"}


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


def element_type(dtype: np.dtype) -> ir.Type:
    """Floats below 32 bits are only ever moved and converted, so they travel as their bits."""
    if dtype in (F32, F64):
        return ir.FloatType() if dtype == F32 else ir.DoubleType()
    if dtype in NARROW_FLOATS or dtype.kind in "iu":
        return ir.IntType(8 * dtype.itemsize)
    if dtype.kind == "b":
        return I1
    raise Unsupported(f"CPU kernels do not take {dtype}")


def _stored_type(dtype: np.dtype) -> ir.Type:
    return I8 if dtype.kind == "b" else element_type(dtype)


def _suffix(vector: ir.VectorType) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


class _Splat(ir.Constant):
    """A vector constant that names its value once, which keeps the IR short."""

    def __init__(self, scalar: ir.Constant, lanes: int) -> None:
        self.type, self.constant = ir.VectorType(scalar.type, lanes), scalar

    def _get_reference(self) -> str:
        return f"splat ({self.constant})"


def filled(element: ir.Type, value: Any, lanes: int) -> Value:
    return _Splat(element(value), lanes)


def sequence(values: Sequence[int], element: ir.Type = I32) -> Value:
    return ir.VectorType(element, len(values))(list(values))


def fusable_products(nodes: Sequence[Node]) -> frozenset[Node]:
    """The products that may become part of a multiply-add: those with a single user.

    A product with several users would be rounded for some of them and not for others.
    """
    users = collections.Counter(arg for value in nodes for arg in value.args)
    return frozenset(v for v in nodes if v.op == "mul" and v.dtype in (F32, F64) and users[v] == 1)


def _is_at_most_zero(value: Node) -> bool:
    """Recognises `-abs(a)` and `where(a >= b, 0, a - b)`, whose exp cannot overflow."""
    if value.op == "neg":
        return value.args[0].op == "abs"
    if value.op != "select_n" or len(value.args) != 3:
        return False
    condition, otherwise, then = value.args
    is_gap = (condition.op, otherwise.op) == ("ge", "sub") and condition.args == otherwise.args
    return is_gap and then is constant(0, value.dtype)


class Vectors:
    def __init__(self, builder: Builder, machine: Machine) -> None:
        self.builder, self.machine = builder, machine

    def constant(self, value: Any, dtype: np.dtype, lanes: int) -> Value:
        scalar = np.asarray(value, dtype)
        scalar = scalar.view(f"i{dtype.itemsize}") if dtype in NARROW_FLOATS else scalar
        return filled(element_type(dtype), scalar.item(), lanes)

    def splat(self, scalar: Value, lanes: int) -> Value:
        single = self.builder.insert_element(
            ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, I32(0)
        )
        return self.pick(single, [0] * lanes)

    def pick(self, vector: Value, lanes: Sequence[int]) -> Value:
        return self.builder.shuffle_vector(vector, vector.type(ir.Undefined), sequence(lanes))

    def load(self, pointer: Value, dtype: np.dtype, lanes: int, mask: Value | None = None) -> Value:
        """Reads nothing where `mask` is off. A vector of pointers gives one address a lane."""
        kind = ir.VectorType(_stored_type(dtype), lanes)
        if mask is None:
            stored = self.builder.read(pointer, kind)
        else:
            name = self._masked("load" if pointer.type == POINTER else "gather", kind, pointer)
            stored = self.builder.external(name, kind, pointer, I32(1), mask, kind(None))
        return self.builder.icmp_unsigned("!=", stored, kind(None)) if dtype.kind == "b" else stored

    def load_splat(self, pointer: Value, dtype: np.dtype, lanes: int) -> Value:
        return self.pick(self.load(pointer, dtype, 1), [0] * lanes)

    def store(self, pointer: Value, value: Value, mask: Value | None = None) -> None:
        if value.type.element == I1:
            value = self.builder.zext(value, ir.VectorType(I8, value.type.count))
        if mask is None:
            self.builder.write(pointer, value)
        else:
            name = self._masked(
                "store" if pointer.type == POINTER else "scatter", value.type, pointer
            )
            self.builder.external(name, VOID, value, pointer, I32(1), mask)

    def store_past_cache(self, pointer: Value, value: Value) -> None:
        """Spares the read of the memory that is written over, if `pointer` starts a cache line."""
        build = self.builder
        offset = build.and_(build.ptrtoint(pointer, I64), I64(CACHE_LINE - 1))
        with build.if_else(build.icmp_unsigned("==", offset, I64(0))) as (aligned, otherwise):
            with aligned:
                store = build.store(value, pointer, align=CACHE_LINE)
                store.set_metadata("nontemporal", build.module.add_metadata([I32(1)]))
            with otherwise:
                build.write(pointer, value)

    def _masked(self, verb: str, kind: ir.VectorType, pointer: Value) -> str:
        pointers = "p0" if pointer.type == POINTER else f"v{kind.count}p0"
        return f"llvm.masked.{verb}.{_suffix(kind)}.{pointers}"

    def any_lane(self, flags: Value) -> Value:
        bits = ir.IntType(flags.type.count)
        return self.builder.icmp_unsigned("!=", self.builder.bitcast(flags, bits), bits(0))

    def call(self, fn: Callable[..., Any], dtype: np.dtype, *args: Value) -> list[Value]:
        """Inlines an elementwise `jax.numpy` function whose arguments all have `dtype`."""
        roots = trace(fn, (dtype,) * len(args))
        known = {input_node(i, dtype): arg for i, arg in enumerate(args)}
        return self.compute(roots, known, args[0].type.count, fusable_products(walk(roots)))

    def compute(
        self,
        roots: Sequence[Node],
        known: MutableMapping[Node, Value],
        lanes: int,
        fusable: frozenset[Node],
    ) -> list[Value]:
        factors: dict[Node, list[Value]] = {}

        def rule(value: Node, args: list[Value]) -> Value:
            if value.op == "constant":
                return self.constant(value.param, value.dtype, lanes)
            if value in fusable:
                factors[value] = args
            if value.op in ("add", "sub"):
                left, right = value.args
                if left in factors:
                    addend = self.builder.fneg(args[1]) if value.op == "sub" else args[1]
                    return self._intrinsic("fmuladd", *factors[left], addend)
                if right in factors:
                    a, b = factors[right]
                    a = self.builder.fneg(a) if value.op == "sub" else a
                    return self._intrinsic("fmuladd", a, b, args[0])
            return self._instruction(value, args)

        return evaluate(roots, known, rule)

    def _intrinsic(self, name: str, *args: Value) -> Value:
        return self.builder.external(f"llvm.{name}.{_suffix(args[0].type)}", args[0].type, *args)

    def _instruction(self, value: Node, args: list[Value]) -> Value:
        build, op, dtype = self.builder, value.op, value.args[-1].dtype
        result = ir.VectorType(element_type(value.dtype), args[0].type.count)
        if op == "rem":
            # The C library's loop stops early, where the formula must take every step.
            require_c_function("fmod" if dtype == F64 else "fmodf")
            return build.frem(*args)
        if op == "exp" and _is_at_most_zero(value.args[0]):
            return self.call(exp_of_negative, dtype, *args)[0]
        if formula := FUNCTIONS.get(op) or formula_of(value):
            if is_slow(value) and (quick := PRIMITIVES[op].quick):
                return self._quick_if_possible(*quick, formula, dtype, args[0])
            return self.call(formula, dtype, *args)[0]
        match op:
            case "pinned":
                return args[0]
            case "convert":
                return self._convert(args[0], dtype, value.dtype)
            case "truncate":
                return (build.fptosi if value.dtype.kind == "i" else build.fptoui)(args[0], result)
            case "bitcast":
                return build.bitcast(args[0], result)
            case "select_n":
                return build.select(args[0], args[2], args[1])
        if dtype in (F32, F64):
            return self._on_floats(op, args)
        return self._on_integers(op, args, dtype)

    def _quick_if_possible(
        self, test: Formula, quick: Formula, general: Formula, dtype: np.dtype, x: Value
    ) -> Value:
        """Runs the general formula only when some lane fails the test."""
        build = self.builder
        (passes,), (usual,) = self.call(test, dtype, x), self.call(quick, dtype, x)
        before = build.block
        with build.if_then(self.any_lane(build.not_(passes)), likely=False):
            # The lanes that pass keep their bits, so that no value depends on its neighbours.
            mixed = build.select(passes, usual, self.call(general, dtype, x)[0])
            after = build.block
        return build.either((usual, before), (mixed, after))

    def _on_floats(self, op: str, args: list[Value]) -> Value:
        build = self.builder
        if op in _FLOAT_METHODS:
            return getattr(build, _FLOAT_METHODS[op])(*args)
        if op in _FLOAT_INTRINSICS:
            return self._intrinsic(_FLOAT_INTRINSICS[op], *args)
        if op in _COMPARISONS:
            compare = build.fcmp_unordered if op == "ne" else build.fcmp_ordered
            return compare(_COMPARISONS[op], *args)
        if op in ("max", "min"):  # llvm.maximum also orders the zeros, which is slow on x86.
            a, b = args
            chosen = build.select(build.fcmp_ordered(">" if op == "max" else "<", b, a), b, a)
            return build.select(build.fcmp_unordered("uno", b, b), b, chosen)
        raise Unsupported(f"CPU kernels do not have {op} for floats")

    def _on_integers(self, op: str, args: list[Value], dtype: np.dtype) -> Value:
        build, is_signed = self.builder, dtype.kind == "i"
        methods = _SIGNED_METHODS if is_signed else _UNSIGNED_METHODS
        if dtype.kind in "biu":
            if op in methods:
                return getattr(build, methods[op])(*args)
            if op in _COMPARISONS:
                compare = build.icmp_signed if is_signed else build.icmp_unsigned
                return compare(_COMPARISONS[op], *args)
            if op in ("max", "min"):
                return self._intrinsic(("s" if is_signed else "u") + op, *args)
        raise Unsupported(f"CPU kernels do not have {op} for {dtype}")

    def _convert(self, value: Value, source: np.dtype, target: np.dtype) -> Value:
        build, kind = self.builder, ir.VectorType(element_type(target), value.type.count)
        if source == target:
            return value
        if source in HALVES:
            return self._convert(self._widen_half(value, source), F32, target)
        if target in HALVES:
            return self._narrow_to_half(self._convert(value, source, F32), target)
        if source.kind == target.kind == "f":
            return (build.fpext if target == F64 else build.fptrunc)(value, kind)
        if target.kind == "f":
            return (build.sitofp if source.kind == "i" else build.uitofp)(value, kind)
        if target.itemsize < source.itemsize:
            return build.trunc(value, kind)
        return (build.sext if source.kind == "i" else build.zext)(value, kind)

    def _widen_half(self, bits: Value, dtype: np.dtype) -> Value:
        build, lanes = self.builder, bits.type.count
        floats = ir.VectorType(ir.FloatType(), lanes)
        if dtype == np.float16:
            return build.fpext(build.bitcast(bits, ir.VectorType(ir.HalfType(), lanes)), floats)
        wide = build.zext(bits, ir.VectorType(I32, lanes))
        return build.bitcast(build.shl(wide, filled(I32, 16, lanes)), floats)

    def _narrow_to_half(self, value: Value, dtype: np.dtype) -> Value:
        build, lanes = self.builder, value.type.count
        halves = ir.VectorType(I16, lanes)
        if dtype == np.float16:
            return build.bitcast(build.fptrunc(value, ir.VectorType(ir.HalfType(), lanes)), halves)
        if self.machine.converts_bfloat16 and lanes > 32:
            sides = (
                self.pick(value, range(first, first + lanes // 2)) for first in (0, lanes // 2)
            )
            low, high = (self._narrow_to_half(side, dtype) for side in sides)
            return build.shuffle_vector(low, high, sequence(range(lanes)))
        if self.machine.converts_bfloat16 and lanes in (8, 16, 32):
            # The instruction is called by name, because LLVM aborts on a plain fptrunc when the
            # ragged end of a row leaves its upper lanes unused.
            name, parts = f"cvtneps2bf16.{32 * lanes}", [value]
            if lanes == 32:
                name = "cvtne2ps2bf16.512"
                parts = [self.pick(value, range(first, first + 16)) for first in (16, 0)]
            kind = ir.VectorType(_BFloat(), lanes)
            return build.bitcast(
                build.external(f"llvm.x86.avx512bf16.{name}", kind, *parts), halves
            )
        bits, sixteen = build.bitcast(value, ir.VectorType(I32, lanes)), filled(I32, 16, lanes)
        odd = build.and_(build.lshr(bits, sixteen), filled(I32, 1, lanes))
        nearest = build.lshr(build.add(build.add(bits, filled(I32, 0x7FFF, lanes)), odd), sixteen)
        is_nan = build.fcmp_unordered("uno", value, value)
        return build.trunc(build.select(is_nan, filled(I32, 0x7FC0, lanes), nearest), halves)
