"""Turns a PyTorch function into a contestant that does the same work as a JAX step."""

from collections.abc import Callable
from typing import Any

import jax
import torch

from benchmarks.case import FORWARD, Arrays, differentiable
from benchmarks.timing import Contestant

_SPIN_SECONDS = 0.02


def contestant(
    function: Callable[..., Any], phase: str, operands: Arrays, cotangent: Any
) -> Contestant:
    tensors, cotangent = jax.tree.map(_to_tensor, (operands, cotangent))
    if phase == FORWARD:
        return Contestant(lambda: function(**tensors), _wait, _SPIN_SECONDS)
    inputs = [tensor.requires_grad_() for tensor in differentiable(tensors).values()]

    def step() -> Any:
        outputs = function(**tensors)
        return outputs, torch.autograd.grad(outputs, inputs, cotangent)

    return Contestant(step, _wait, _SPIN_SECONDS)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    # Past its limit of recompiles a function would run eagerly, so forget the earlier cases.
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=False)


def values(entry: Contestant) -> Any:
    return [jax.dlpack.from_dlpack(x.detach().contiguous()) for x in jax.tree.leaves(entry.call())]


def sees_device() -> bool:
    """Whether this build of PyTorch can run where JAX does."""
    return jax.default_backend() == "cpu" or torch.cuda.is_available()


def _to_tensor(array: jax.Array) -> torch.Tensor:
    tensor = torch.from_dlpack(array).clone()
    return tensor.long() if tensor.dtype == torch.int32 else tensor


def _wait(_: Any) -> None:
    if jax.default_backend() != "cpu":
        torch.cuda.synchronize()
