"""Runs one of our layers beside Flax's own, and compares everything that comes out."""

import dataclasses
import importlib
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

try:
    from flax import nnx
except ImportError:
    nnx = None

needs_nnx = pytest.mark.skipif(nnx is None, reason="flax.nnx does not work with this JAX")
both_apis = pytest.mark.parametrize("api", ["linen", pytest.param("nnx", marks=needs_nnx)])
NAMES = "LayerNorm", "RMSNorm", "GroupNorm", "InstanceNorm", "BatchNorm"


@dataclasses.dataclass
class Case:
    """A layer and a call. `counted` indexes entries that the mask leaves on, one in each row."""

    name: str
    options: dict
    shape: tuple
    features: int
    dtype: type = jnp.float32
    call: dict = dataclasses.field(default_factory=dict)
    mask_shape: tuple | None = None
    counted: tuple = ()
    has_metadata: bool = False

    @property
    def tolerance(self):
        dtypes = self.dtype, self.options.get("dtype"), self.options.get("param_dtype")
        return 4e-2 if jnp.bfloat16 in dtypes else 6e-3 if jnp.float16 in dtypes else 2e-5

    def inputs(self):
        rng = np.random.default_rng(0)
        x, cotangent = rng.normal(0.25, 1, (2, *self.shape))
        if jnp.issubdtype(self.dtype, jnp.complexfloating):
            x = x + 1j * cotangent
        mask = None
        if self.mask_shape is not None:
            mask = rng.random(self.mask_shape) < 0.6
            mask[self.counted] = True
        return x.astype(self.dtype), mask, cotangent.astype(np.float32)


def ours_and_flax(api):
    return [importlib.import_module(f"{package}.{api}") for package in ("jnorm", "flax")]


def keyed_init(key, shape, dtype):
    """Depends on the key like a random initializer, and compiles much faster."""
    phase = jax.random.key_data(key)[0] % 100
    return (1 + jnp.sin(phase + jnp.arange(math.prod(shape))) / 2).reshape(shape).astype(dtype)


def parameter_names(case):
    return ["scale"] if case.name == "RMSNorm" else ["scale", "bias"]


def moved(stats):
    """Running statistics that are no longer the initial zeros and ones."""
    return jax.tree.map(
        lambda s: s + (jnp.arange(s.size) % 3 / 4).reshape(s.shape).astype(s.dtype), stats
    )


def run_linen(layers, case, x, mask, cotangent):
    init = linen.with_partitioning(keyed_init, ("model",)) if case.has_metadata else keyed_init
    inits = {f"{name}_init": init for name in parameter_names(case)}
    layer = getattr(layers, case.name)(**case.options, **inits)
    initial = layer.init(jax.random.key(0), x, mask=mask, **case.call)

    def forward(params, x):
        variables = {"params": params, "batch_stats": moved(initial.get("batch_stats", {}))}
        return layer.apply(variables, x, mask=mask, mutable="batch_stats", **case.call)

    return initial, with_gradients(forward, initial.get("params", {}), x, cotangent)


def run_nnx(layers, case, x, mask, cotangent):
    options = case.options | {f"{name}_init": keyed_init for name in parameter_names(case)}
    if case.has_metadata:
        options |= {f"{name}_metadata": {"tag": name} for name in parameter_names(case)}
    layer = getattr(layers, case.name)(case.features, **options, rngs=nnx.Rngs(0))
    graph, params, stats, rest = nnx.split(layer, nnx.Param, nnx.BatchStat, ...)

    def forward(params, x):
        layer = nnx.merge(graph, params, moved(stats), rest)
        return layer(x, mask=mask, **case.call), nnx.state(layer, nnx.BatchStat)

    return (params, stats), with_gradients(forward, params, x, cotangent)


def with_gradients(forward, params, x, cotangent):
    """The loss takes in the new running statistics, to compare where gradients stop."""

    def loss(params, x):
        y, stats = forward(params, x)
        total = jnp.sum(y.real * cotangent) + sum(s.real.sum() for s in jax.tree.leaves(stats))
        return total, (y, stats)

    wanted = (0, 1) if jnp.issubdtype(x.dtype, jnp.inexact) else 0
    return jax.grad(loss, wanted, has_aux=True)(params, x)


def assert_same_trees(ours, theirs, tolerance=0):
    """The structure holds the names, the kinds of variable and their metadata."""
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    pairs = zip(jax.tree.leaves_with_path(ours), jax.tree.leaves(theirs), strict=True)
    for (path, got), wanted in pairs:
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), path
        got, wanted = np.asarray(got, np.complex128), np.asarray(wanted, np.complex128)
        bound = tolerance * np.abs(wanted).max(initial=1)
        np.testing.assert_allclose(got, wanted, 0, bound, equal_nan=False, err_msg=str(path))


def assert_parity(api, case, transform=lambda fn: fn, tolerance=None):
    run = run_linen if api == "linen" else run_nnx

    def both(*inputs):
        return [run(layers, case, *inputs) for layers in ours_and_flax(api)]

    quickly = {"xla_backend_optimization_level": 0}
    ours, theirs = jax.jit(transform(both), compiler_options=quickly)(*case.inputs())
    assert_same_trees(ours[0], theirs[0])
    assert_same_trees(ours[1], theirs[1], tolerance or case.tolerance)
