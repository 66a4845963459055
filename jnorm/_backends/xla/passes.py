"""Gives each pass over the rows its own copy of the elementwise steps that it needs.

XLA computes a step that two passes share only once, and stores it as a whole float32 array. It is
cheaper to compute it again from the inputs, as a kernel does.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax import Array

from jnorm._backends.xla.program import Program
from jnorm._rows.equations import Equation, Value


@dataclasses.dataclass
class Passes:
    """Runs one pass after another.

    Attributes:
        known: What every later pass may use: the inputs, small values, and stored arrays.
        copies: The latest hidden copy of each value.
    """

    program: Program
    known: dict[Value, Any]
    copies: dict[Value, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, program: Program) -> "Passes":
        return cls(program, dict(program.listing.arrays))

    def equations_for(self, wanted: Sequence[Value]) -> list[Equation]:
        """The steps and readers of the pass that makes `wanted`."""
        program, equations = self.program, []
        missing = {value for value in wanted if value not in self.known}
        for equation in reversed(program.equations):
            if not missing.isdisjoint(equation.outputs):
                equations.append(equation)
                wholes = filter(program.is_whole, equation.inputs)
                missing.update(value for value in wholes if value not in self.known)
        return equations[::-1]

    def sources_of(self, wanted: Sequence[Value]) -> list[Value]:
        equations = self.equations_for(wanted)
        made = {value for equation in equations for value in equation.outputs}
        return list(dict.fromkeys(x for step in equations for x in step.inputs if x not in made))

    def arrays_read(self, wanted: Sequence[Value]) -> list[Value]:
        return list(filter(self.program.is_whole, self.sources_of(wanted)))

    def keep(
        self, wanted: Sequence[Value], hidden: Sequence[Value] = (), apart: Sequence[Value] = ()
    ) -> None:
        """Runs the pass that makes `wanted`, on its own copies of the `hidden` sources.

        Each of `wanted` gets a further copy of the sources in `apart`, and of the steps on them.
        """
        listing = self.program.listing
        self.known = listing.compute(self.sources_of(wanted), self.known)
        # Each copy is made from the last, or XLA could take two of them for the same.
        own = self.program.hidden(hidden, self.known | self.copies)
        self.copies |= own
        arrays = self.known | own
        for value in wanted if apart else ():
            arrays |= self.program.hidden(apart, arrays)
            arrays[value] = listing.compute([value], arrays)[value]
        arrays = listing.compute(wanted, arrays)
        self.known = {value: arrays[value] for value in wanted} | self.known

    def hide(self, values: Sequence[Value]) -> None:
        """From here on, XLA cannot see where `values` come from."""
        self.known |= self.program.hidden(values, self.known)

    def results(self) -> list[Array]:
        """Makes whatever the passes so far have left."""
        arrays = self.program.listing.compute(self.program.results, self.known)
        return [arrays[value] for value in self.program.results]
