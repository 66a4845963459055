"""What a benchmark case is, and the arrays that it runs on."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jnorm
from benchmarks.recipes import RECIPES

FORWARD, BOTH = "forward", "forward+backward"
Arrays = dict[str, Any]


class Op(NamedTuple):
    """How to call an op. Its peers take the same argument names as jnorm's function."""

    family: str
    peer: str
    operands: tuple[str, ...]
    defaults: Mapping[str, Any] = {}
    # How many arrays of the input's size no backward can avoid reading again.
    rereads: int = 1


_AFFINE = ("x", "scale", "bias")
_IMAGENET = {"mean": jnorm.IMAGENET_MEAN, "std": jnorm.IMAGENET_STD, "max_value": 255}
OPS = {
    "layer_norm": Op("norm", "Flax", _AFFINE),
    "rms_norm": Op("norm", "Flax", ("x", "scale")),
    "deep_norm": Op("norm", "Flax", ("x", "gx", "scale", "bias"), {"alpha": 2.5}, rereads=2),
    "add_layer_norm": Op("norm", "Flax", ("x", "residual", "scale", "bias")),
    "add_rms_norm": Op("norm", "Flax", ("x", "residual", "scale")),
    "l2_normalize": Op("norm", "jax.numpy", ("x",)),
    "group_norm": Op("norm", "Flax", _AFFINE, {"num_groups": 32}),
    "instance_norm": Op("norm", "Flax", _AFFINE),
    "batch_norm": Op("norm", "Flax", _AFFINE),
    "softmax": Op("softmax", "jax.nn", ("x",)),
    "log_softmax": Op("softmax", "jax.nn", ("x",)),
    "logsumexp": Op("softmax", "jax.nn", ("a",), {"axis": -1}),
    "cross_entropy": Op("softmax", "optax", ("logits", "labels")),
    "log_probs": Op("softmax", "jax.nn", ("logits", "labels")),
    "divergence": Op("softmax", "optax", ("logits", "target_logits"), rereads=2),
    "linear_cross_entropy": Op("matmul", "optax", ("hidden", "kernel", "labels")),
    "mean": Op("plain", "jax.numpy", ("x",), {"axis": -1}, rereads=0),
    "normalize": Op("plain", "jax.numpy", ("image",), _IMAGENET),
}
OPS |= {
    name: Op("recipe", "plain JAX", recipe.operands, rereads=recipe.rereads)
    for name, recipe in RECIPES.items()
}
# The residual's gradient is the array that x gets. Asking for both would time a copy of it.
_WITHOUT_GRADIENT = ("labels", "where", "image", "residual", "key")
# Drawing a GPU's arrays would take longer than timing them. With a prime period, no row repeats.
_MOST_DRAWN = 16_777_259


@dataclasses.dataclass(frozen=True)
class Case:
    """One op at one size. `linear_cross_entropy`'s shape is (rows, hidden, vocabulary)."""

    op: str
    shape: tuple[int, ...]
    dtype: str = "float32"
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    masked: bool = False
    float32_parameters: bool = False
    off_centre: bool = False  # x lies three deviations from 0, which costs jnorm a pass.
    interface: str = "function"

    @property
    def name(self) -> str:
        words = [self.op, "x".join(map(str, self.shape)), self.dtype]
        words += [f"{key}={value}" for key, value in self.options.items()]
        flags = "masked", "float32_parameters", "off_centre"
        words += [flag for flag in flags if getattr(self, flag)]
        return " ".join(words if self.interface == "function" else [*words, self.interface])

    @property
    def keywords(self) -> dict[str, Any]:
        return {**OPS[self.op].defaults, **self.options}

    @property
    def phases(self) -> tuple[str, ...]:
        forward_only = self.op == "normalize" or self.interface == "eager"
        return (FORWARD,) if forward_only else (FORWARD, BOTH)

    def describe(self) -> dict[str, Any]:
        """The fields that tables and plots select rows by."""
        op = OPS[self.op]
        derived = {"family": op.family, "peer": op.peer, "elements": math.prod(self.shape)}
        return {"case": self.name, **dataclasses.asdict(self), **derived}

    def abstract_operands(self) -> Arrays:
        names = OPS[self.op].operands + (("where",) if self.masked else ())
        features = self.shape[self.options.get("axis", self.options.get("channel_axis", -1))]
        parameter = (features,), "float32" if self.float32_parameters else self.dtype
        special = {
            "scale": parameter,
            "bias": parameter,
            "where": (self.shape, "bool"),
            "hidden": (self.shape[:2], self.dtype),
            "kernel": (self.shape[1:], self.dtype),
            "labels": (self.shape[: 1 if "hidden" in names else -1], "int32"),
        }
        if self.op in RECIPES:
            small = RECIPES[self.op].small(self.shape)
            special |= {name: (shape, self.dtype) for name, shape in small.items()}
            special["key"] = (2,), "uint32"
        whole = self.shape, self.dtype
        return {name: jax.ShapeDtypeStruct(*special.get(name, whole)) for name in names}

    def operands(self, rng: np.random.Generator) -> Arrays:
        def draw(name: str, like: jax.ShapeDtypeStruct) -> np.ndarray | jax.Array:
            if name in ("labels", "image", "key"):
                stop = 256 if name == "image" else self.shape[-1]
                return rng.integers(stop, size=like.shape, dtype=like.dtype)
            if name == "where":
                return rng.random(like.shape, np.float32) < 0.75
            if name == "x" and self.off_centre:
                return normal(rng, like) + 3
            return normal(rng, like, like.shape[0] ** -0.5 if name == "kernel" else 1.0)

        return {k: jnp.asarray(draw(k, like)) for k, like in self.abstract_operands().items()}


def normal(rng: np.random.Generator, like: jax.ShapeDtypeStruct, std: float = 1.0) -> jax.Array:
    drawn = rng.standard_normal(min(like.size, _MOST_DRAWN), np.float32) * std
    return jnp.resize(np.asarray(drawn, like.dtype), like.shape)


def differentiable(operands: Arrays) -> Arrays:
    """The operands that get a gradient, in the order of a JAX tree's leaves."""
    return {name: operands[name] for name in sorted(operands) if name not in _WITHOUT_GRADIENT}


def floats_of(outputs: Any) -> Any:
    """The outputs that take a cotangent, with `None` for the others."""
    return jax.tree.map(lambda y: y if jnp.issubdtype(y.dtype, jnp.floating) else None, outputs)


def count_bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
