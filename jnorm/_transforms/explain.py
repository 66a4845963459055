"""Shows which implementation every jnorm op in a function gets, and why."""

from collections.abc import Callable
from typing import Any

import jax

from jnorm._arguments.checks import Checks
from jnorm._arguments.trees import split_arrays
from jnorm._transforms import dispatch
from jnorm._transforms.dispatch import Decision


class Explanation(tuple[Decision, ...]):
    """The rows of `explain`'s table. Each has the columns as attributes."""

    def __repr__(self) -> str:
        if not self:
            return "No jnorm op runs in this function."
        lines = [Decision._fields, *(tuple(map(str, decision)) for decision in self)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Lists every jnorm op in `fn`, its shapes, what will run and why.

    `fn` is lowered as `jax.jit` would lower it for these arguments, but not run. Calls that are
    alike share a row. Under a mesh, the shapes are those of one shard where kernels run. A layer
    that ran Flax's own code has the phase "flax", and a function that `fuse` left as it is has
    the phase "unfused".

    Args:
        fn: Any function that `jax.jit` accepts. Pass `jax.grad(loss)` to see the backward too.
        *args: Its arguments. Arrays and `jax.ShapeDtypeStruct`s are traced, and the rest is static.
        **kwargs: Its keyword arguments, likewise.

    Returns:
        A tuple of rows that prints as a table. A row has `function`, `phase`, `shape`, `dtype`,
        `axes`, `implementation` ("kernel" or "xla") and `reason`.

    Example:
        >>> jnorm.explain(jnorm.rms_norm, jnp.ones((8, 64)), implementation="xla")
        function  phase    shape    dtype    axes  implementation  reason
        rms_norm  forward  (8, 64)  float32  (1,)  xla             requested
    """
    if not callable(fn):
        raise Checks("explain").error(
            f"fn is a {type(fn).__name__}, but must be a function; pass its arguments after it.",
            TypeError,
        )
    arrays, arguments_from = split_arrays((args, kwargs))

    def fn_of_arrays(traced: list[Any]) -> list[Any]:
        args, kwargs = arguments_from(traced)
        # A module that updates itself, as nnx's BatchNorm does, must be a copy made in this trace.
        copy = jax.tree.map(lambda leaf: leaf, fn)
        return split_arrays(copy(*args, **kwargs))[0]

    log = dispatch.Log()
    with dispatch.log(log):
        if isinstance(fn, jax.stages.Wrapped):  # One with compiler options cannot be nested.
            fn.lower(*args, **kwargs)
        else:
            jax.jit(fn_of_arrays).lower(arrays)
    return Explanation(dict.fromkeys(log.decisions))
