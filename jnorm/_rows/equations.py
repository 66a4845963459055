"""A traced function as one flat list of equations, which can be run in parts."""

import dataclasses
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params


@dataclasses.dataclass(eq=False)
class Value:
    """An array of the traced function.

    Attributes:
        source: The equation that makes it, unless it is an argument or a constant.
        literal: Its value, if it is a number that stands in the program.
    """

    aval: Any
    source: "Equation | None" = None
    literal: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.aval.shape

    @property
    def dtype(self) -> Any:
        return self.aval.dtype


@dataclasses.dataclass(eq=False)
class Equation:
    """One primitive. `call_site` is the outermost call around it, which the user's code holds."""

    original: JaxprEqn
    call_site: JaxprEqn
    inputs: list[Value]
    outputs: list[Value] = dataclasses.field(default_factory=list)

    @property
    def name(self) -> str:
        return self.original.primitive.name

    @property
    def params(self) -> dict[str, Any]:
        return self.original.params

    @property
    def nested(self) -> Iterator[JaxprEqn]:
        return nested_equations(self.original)

    @property
    def line(self) -> str:
        return source_info_util.summarize(self.call_site.source_info)

    def __str__(self) -> str:
        return f"{self.params.get('call') or self.params.get('name') or self.name} at {self.line}"

    def run(self, *arrays: Any) -> list[Any]:
        primitive, source = self.original.primitive, self.original.source_info
        names = source_info_util.current_name_stack() + source.name_stack
        with (
            source_info_util.user_context(source.traceback, name_stack=names),
            self.original.ctx.manager,
        ):
            results = primitive.bind(*arrays, **primitive.get_bind_params(self.params))
        return results if primitive.multiple_results else [results]


@dataclasses.dataclass
class Listing:
    """Equations in an order that runs, and the arrays that they start from.

    Attributes:
        inlines: Whether a call is replaced by the equations of its body.
        rules: By a primitive's name, what `compute` calls in its place, with the same arguments.
    """

    inlines: Callable[[JaxprEqn], bool]
    equations: list[Equation] = dataclasses.field(default_factory=list)
    arrays: dict[Value, Any] = dataclasses.field(default_factory=dict)
    rules: Mapping[str, Callable[..., list[Any]]] = dataclasses.field(default_factory=dict)

    def trace(self, fn: Callable[..., Any], inputs: Sequence[Value]) -> list[Value]:
        """Adds the equations of `fn(*inputs)`, and gives the leaves of its result."""
        return self.add(jax.make_jaxpr(fn)(*(value.aval for value in inputs)), inputs)

    def add(
        self, jaxpr: Any, inputs: Sequence[Value], call_site: JaxprEqn | None = None
    ) -> list[Value]:
        """Adds the equations of a jaxpr, and gives its results."""
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, array in zip(jaxpr.constvars, getattr(jaxpr, "consts", ()), strict=True):
            values[variable] = self.value_of(array, variable.aval)

        def look_up(atom: Any) -> Value:
            if not isinstance(atom, Literal):
                return values[atom]
            value = self.value_of(atom.val, atom.aval)
            value.literal = None if value.shape else atom.val
            return value

        for eqn in jaxpr.eqns:
            operands = [look_up(atom) for atom in eqn.invars]
            if self.inlines(eqn):
                outputs = self.add(eqn.params["jaxpr"], operands, call_site or eqn)
            else:
                equation = Equation(eqn, call_site or eqn, operands)
                outputs = equation.outputs = [Value(var.aval, equation) for var in eqn.outvars]
                self.equations.append(equation)
            values.update(zip(eqn.outvars, outputs, strict=True))
        return [look_up(atom) for atom in jaxpr.outvars]

    def value_of(self, array: Any, aval: Any) -> Value:
        value = Value(aval)
        self.arrays[value] = array
        return value

    def needed_for(self, wanted: Iterable[Value], known: Container[Value] = ()) -> list[Equation]:
        """The equations that make `wanted` out of `known`, in order."""
        missing, needed = {value for value in wanted if value not in known}, []
        for equation in reversed(self.equations):
            if not missing.isdisjoint(equation.outputs):
                needed.append(equation)
                missing.update(value for value in equation.inputs if value not in known)
        return needed[::-1]

    def compute(self, wanted: Sequence[Value], known: Mapping[Value, Any]) -> dict[Value, Any]:
        """`known`, with `wanted` and all that it needs computed by plain JAX."""
        arrays = dict(known)
        for equation in self.needed_for(wanted, known):
            operands, rule = [arrays[x] for x in equation.inputs], self.rules.get(equation.name)
            results = rule(*operands, **equation.params) if rule else equation.run(*operands)
            for value, array in zip(equation.outputs, results, strict=True):
                arrays.setdefault(value, array)
        return arrays


def operand_types(eqn: JaxprEqn) -> list[Any]:
    return [atom.aval for atom in eqn.invars]


def nested_equations(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """`eqn`, and all that stands inside it."""
    yield eqn
    for jaxpr in jaxprs_in_params(eqn.params):
        for inner in jaxpr.eqns:
            yield from nested_equations(inner)
