"""Loops and byte addressing on top of llvmlite's instruction builder."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from llvmlite import ir

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
POINTER, VOID = ir.PointerType(), ir.VoidType()
Value: TypeAlias = ir.Value


def as_i64(value: int | Value) -> Value:
    return I64(value) if isinstance(value, int) else value


class Builder(ir.IRBuilder):
    """Writes the body of one function."""

    def __init__(self, module: ir.Module, name: str, result: ir.Type, *arguments: ir.Type) -> None:
        function = ir.Function(module, ir.FunctionType(result, arguments), name)
        function.attributes.add("nounwind")
        self._entry = function.append_basic_block()
        super().__init__(function.append_basic_block())
        ir.IRBuilder(self._entry).branch(self.block)

    def stack(self, size: int) -> Value:
        """`size` bytes on the stack, reserved once however often the code around them runs."""
        entry = ir.IRBuilder()
        entry.position_at_start(self._entry)
        slot = entry.alloca(I8, size)
        slot.align, slot.type = 64, POINTER
        return slot

    def at(self, pointer: Value, offset: int | Value, scale: int | Value = 1) -> Value:
        return self.gep(pointer, [self.mul(as_i64(offset), as_i64(scale))], source_etype=I8)

    def read(self, pointer: Value, kind: ir.Type = I64) -> Value:
        return self.load(pointer, typ=kind, align=1)

    def write(self, pointer: Value, value: Value) -> None:
        self.store(value, pointer, align=1)

    def smaller(self, a: Value, b: Value) -> Value:
        return self.select(self.icmp_signed("<", a, b), a, b)

    def either(self, *arrivals: tuple[Value, ir.Block]) -> Value:
        """Where branches meet, the value that goes with the block that was run."""
        result = self.phi(arrivals[0][0].type)
        for value, block in arrivals:
            result.add_incoming(value, block)
        return result

    def external(self, name: str, result: ir.Type, *arguments: Value) -> Value:
        """Calls an LLVM intrinsic or a function defined elsewhere."""
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return self.call(function, arguments)

    def call_address(self, address: Value, result: ir.Type, *arguments: Value) -> Value:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.call(self.inttoptr(address, signature.as_pointer()), arguments)

    def loop(
        self,
        start: int | Value,
        stop: int | Value,
        body: Callable[..., Sequence[Value] | None],
        carried: Sequence[Value] = (),
        step: int = 1,
    ) -> list[Value]:
        """`carried = body(i, *carried)` for `i` in the range, which must not be empty."""
        before, head = self.block, self.append_basic_block()
        self.branch(head)
        self.position_at_end(head)
        initial = [as_i64(start), *carried]
        current = [self.phi(value.type) for value in initial]
        results = list(body(*current) or ())
        following = self.add(current[0], I64(step))
        for phi, first, later in zip(current, initial, [following, *results], strict=True):
            phi.add_incoming(first, before)
            phi.add_incoming(later, self.block)
        after = self.append_basic_block()
        self.cbranch(self.icmp_signed("<", following, as_i64(stop)), head, after)
        self.position_at_end(after)
        return results
