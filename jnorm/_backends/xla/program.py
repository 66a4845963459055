"""A phase of a row op, traced so that it can be handed to XLA in another arrangement."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import Array, lax

from jnorm._backends.xla.rows import STORED, XlaRow
from jnorm._rows.elementwise import PRIMITIVES
from jnorm._rows.equations import Equation, Listing, Value
from jnorm._rows.op import Values


@dataclasses.dataclass(frozen=True)
class Program:
    """Its *steps* make arrays of the whole shape, and its *readers* make smaller ones of those.

    Attributes:
        saved: In a backward, the arrays that come from the forward.
    """

    listing: Listing
    results: list[Value]
    saved: list[Value]
    row: XlaRow

    @classmethod
    def trace(
        cls, phase: Callable[..., list[Array]], operands: Sequence[Values], row: XlaRow
    ) -> "Program":
        """`operands` is (inputs,) or (saved, cotangents)."""
        leaves, tree = jax.tree.flatten(operands)
        listing = Listing(inlines=lambda eqn: eqn.primitive.name == "jit")
        inputs = [listing.value_of(leaf, jax.typeof(leaf)) for leaf in leaves]
        results = listing.trace(lambda *arrays: phase(*jax.tree.unflatten(tree, arrays)), inputs)
        results = [_as_stored(value) for value in results]
        saved = inputs[: len(operands[0])] if len(operands) > 1 else []
        # A constant such as epsilon must stay in XLA's sight, which drops the sums it makes moot.
        return cls(listing, results, list(filter(is_array, saved)), row)

    def as_traced(self) -> list[Array]:
        """The results, with the whole arrangement left to XLA."""
        arrays = self.listing.compute(self.results, self.listing.arrays)
        return [arrays[value] for value in self.results]

    def rewritten(self, results: Callable[[dict[Value, Any]], list[Array]]) -> "Program":
        """The program whose results are `results(arrays)`, of the arrays that this starts from."""
        inputs = list(self.listing.arrays)
        listing = dataclasses.replace(self.listing, equations=[])
        values = listing.trace(lambda *xs: results(dict(zip(inputs, xs, strict=True))), inputs)
        return Program(listing, list(map(_as_stored, values)), self.saved, self.row)

    @functools.cached_property
    def equations(self) -> list[Equation]:
        return self.listing.needed_for(self.results)

    @functools.cached_property
    def users(self) -> dict[Value, list[Equation]]:
        users = collections.defaultdict(list)
        for equation in self.equations:
            for value in dict.fromkeys(equation.inputs):
                users[value].append(equation)
        return users

    def is_whole(self, value: Value) -> bool:
        return value.shape == self.row.shape

    def is_step(self, equation: Equation) -> bool:
        return any(map(self.is_whole, equation.outputs))

    def is_reader(self, equation: Equation) -> bool:
        return not self.is_step(equation) and any(map(self.is_whole, equation.inputs))

    @functools.cached_property
    def has_slow_steps(self) -> bool:
        return any(is_slow(equation) and self.is_step(equation) for equation in self.equations)

    @functools.cached_property
    def merged(self) -> list[Value]:
        """Sums such as DeepNorm's, which passes can read in place of twice as many bytes."""
        reduced = [x for reader in filter(self.is_reader, self.equations) for x in reader.inputs]
        merged: list[Value] = []
        for step in reversed(self.listing.needed_for(reduced)):
            if step.name not in ("add", "sub") or not all(map(self.is_whole, step.inputs)):
                continue
            (total,), before = step.outputs, self.listing.needed_for(step.outputs)
            spared = self._bytes_read(merged) - self._bytes_read([*merged, total])
            is_cheap = not any(self.is_reader(x) or is_slow(x) for x in before)
            if is_cheap and spared >= 2 * total.dtype.itemsize:
                merged.append(total)
        return merged

    def _bytes_read(self, known: Sequence[Value]) -> int:
        """For one element of each whole operand that the results need besides `known`."""
        inputs = {x for step in self.listing.needed_for(self.results, known) for x in step.inputs}
        return sum(x.dtype.itemsize for x in inputs if self.is_whole(x) and not x.source)

    def hidden(self, values: Sequence[Value], known: Mapping[Value, Any]) -> dict[Value, Any]:
        """The same arrays, which XLA takes for new ones. So it shares no step on them."""
        return dict(zip(values, lax.optimization_barrier([known[x] for x in values]), strict=True))


def is_array(value: Value) -> bool:
    return any(n != 1 for n in value.shape)


def is_slow(equation: Equation) -> bool:
    return equation.name in PRIMITIVES and PRIMITIVES[equation.name].is_slow


def is_stored(equation: Equation) -> bool:
    return equation.name == "name" and equation.params["name"] == STORED


def _as_stored(result: Value) -> Value:
    """The stored array itself, if `result` only casts it there and back."""
    value = result
    while value.source and value.source.name == "convert_element_type":
        (value,) = value.source.inputs
    is_same = value.source and is_stored(value.source) and value.dtype == result.dtype
    return value if is_same else result
