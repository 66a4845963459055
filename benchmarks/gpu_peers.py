"""The ops that tokamax and Liger have kernels for. Both take the last axis, without a mask."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

_EPSILON = 1e-6


def tokamax_ops(tokamax: ModuleType) -> dict[str, Callable[..., Any]]:
    norm = tokamax.layer_norm
    return {
        "layer_norm": lambda x, scale, bias: norm(x, scale, bias),
        "rms_norm": lambda x, scale: norm(x, scale, None, subtract_mean=False),
        "deep_norm": lambda x, gx, scale, bias, alpha: norm(alpha * x + gx, scale, bias),
    }


def liger_ops(liger: ModuleType) -> dict[str, Callable[..., Any]]:
    def layer_norm(x: Any, scale: Any, bias: Any) -> Any:
        return liger.liger_layer_norm(x, scale, bias, _EPSILON)

    # Working in place moves the same bytes, but would overwrite the next call's cotangent.
    return {
        "layer_norm": layer_norm,
        "rms_norm": lambda x, scale: liger.liger_rms_norm(x, scale, _EPSILON, in_place=False),
        "deep_norm": lambda x, gx, scale, bias, alpha: layer_norm(
            gx.add(x, alpha=alpha), scale, bias
        ),
        "add_rms_norm": lambda x, residual, scale: liger.liger_fused_add_rms_norm(
            x, residual, scale, _EPSILON, in_place=False
        ),
        "softmax": lambda x: liger.liger_softmax(x),
        "cross_entropy": lambda logits, labels: liger.liger_cross_entropy(logits, labels),
        "linear_cross_entropy": lambda hidden, kernel, labels: (
            liger.liger_fused_linear_cross_entropy(hidden, kernel.T, labels)
        ),
    }
