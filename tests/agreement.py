"""Holds an op's values and all its gradients, from one compiled call, to its reference."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import reference
from samples import noise

import jnorm


def is_float(array):
    return jnp.issubdtype(array.dtype, jnp.floating)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(name, options, arrays, cotangents):
    def differentiated(floats):
        outputs = jax.tree.leaves(getattr(jnorm, name)(**arrays | floats, **dict(options)))
        smooth = filter(is_float, outputs)
        return [y for y, dy in zip(smooth, cotangents, strict=True) if dy is not None], outputs

    floats = {key: array for key, array in arrays.items() if is_float(array)}
    used, pull, outputs = jax.vjp(differentiated, floats, has_aux=True)
    pairs = zip(used, jax.tree.leaves(cotangents), strict=True)
    return outputs, pull([jnp.broadcast_to(dy, y.shape).astype(y.dtype) for y, dy in pairs])[0]


def values_and_gradients(name, cotangents, **arguments):
    """The leaves of `jnorm.<name>(**arguments)`, and the gradient of each float array by name.

    NumPy arrays are traced, and the rest is static. There is a cotangent for each float output,
    and `None` leaves that output unused.
    """
    arrays = {key: value for key, value in arguments.items() if isinstance(value, np.ndarray)}
    options = tuple(item for item in arguments.items() if item[0] not in arrays)
    return jax.tree.map(np.asarray, _run(name, options, arrays, list(cotangents)))


@np.errstate(all="ignore")
def assert_agrees(name, *, only_output=None, cotangent_offset=0.0, **arguments):
    """Compares `jnorm.<name>` with `reference.<name>`, under random cotangents.

    Args:
        only_output: The position of the one output to differentiate, in place of all.
        cotangent_offset: Keeps the terms of a long sum from cancelling, which hides its error.
    """
    wanted, pull = getattr(reference, name)(**arguments)
    cotangents = [
        noise(*np.shape(y.value), dtype=y.dtype, offset=cotangent_offset, seed=100 + i)
        for i, y in enumerate(wanted)
        if jnp.issubdtype(y.dtype, jnp.floating)
    ]
    used = [dy if only_output in (None, i) else None for i, dy in enumerate(cotangents)]
    outputs, gradients = values_and_gradients(name, used, **arguments)
    for i, (got, want) in enumerate(zip(outputs, wanted, strict=True)):
        reference.assert_close(got, want, f"output {i} of {name}")
    pairs = zip(cotangents, used, strict=True)
    exact = pull(*(np.zeros_like(dy) if given is None else dy for dy, given in pairs))
    for key, got in gradients.items():
        want = exact[key]._replace(dtype=arguments[key].dtype)
        reference.assert_close(got, want, f"the gradient of {name}'s {key}")
