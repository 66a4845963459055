"""The cases of each mode, by section."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from benchmarks.case import OPS, Case
from benchmarks.model_times import ModelCase
from benchmarks.recipes import RECIPES

F32, BF16, F16 = "float32", "bfloat16", "float16"
_SILU, _CHANNELS_FIRST = {"activation": "silu"}, {"channel_axis": 1}

# One case for every op, at about four million elements.
_EVERY_OP = [
    Case("layer_norm", (4096, 1024), F32),
    Case("rms_norm", (4096, 1024), BF16),
    Case("deep_norm", (4096, 1024), F32),
    Case("add_layer_norm", (4096, 1024), F32),
    Case("add_rms_norm", (4096, 1024), BF16),
    Case("l2_normalize", (5462, 768), F32),
    Case("group_norm", (4, 64, 64, 256), F32, _SILU),
    Case("instance_norm", (16, 64, 64, 64), F32),
    Case("batch_norm", (32, 32, 32, 128), F32),
    Case("softmax", (4096, 1024), F32),
    Case("log_softmax", (128, 32000), F32),
    Case("logsumexp", (128, 32000), F32),
    Case("cross_entropy", (128, 50257), F32),
    Case("log_probs", (128, 32000), BF16),
    Case("divergence", (128, 32000), F32),
    Case("linear_cross_entropy", (512, 128, 32000), F32),
    Case("mean", (4096, 1024), F32),
    Case("normalize", (32, 224, 224, 3), "uint8"),
]
_SMALL = [Case("rms_norm", (1, 4096), BF16), Case("layer_norm", (512, 768), F32)]
_MORE = [
    # From one decoding row up.
    Case("layer_norm", (1, 768), F32),
    Case("softmax", (1, 128256), F32),
    Case("deep_norm", (8, 2560), BF16),
    Case("rms_norm", (64, 576), F32),
    Case("cross_entropy", (512, 256), F32),
    # Arrays that fit the cache.
    Case("layer_norm", (700, 1152), F32),
    Case("rms_norm", (700, 1152), BF16),
    Case("softmax", (700, 1152), F32),
    # Widths of real models.
    Case("rms_norm", (65536, 64), BF16),
    Case("layer_norm", (32768, 128), F32),
    Case("rms_norm", (8192, 576), F32),
    Case("layer_norm", (8192, 768), F16),
    Case("deep_norm", (2048, 2560), BF16),
    Case("rms_norm", (512, 8192), F16),
    Case("layer_norm", (256, 16384), BF16, float32_parameters=True),
    Case("softmax", (32768, 128), BF16),
    # Far beyond the cache.
    Case("layer_norm", (2100, 5120), F32),
    Case("softmax", (2100, 5120), F32),
    Case("layer_norm", (4096, 4096), BF16),
    Case("deep_norm", (4096, 4096), F32),
    Case("rms_norm", (8192, 4096), F32),
    Case("cross_entropy", (256, 128256), BF16),
    Case("cross_entropy", (512, 32000), F32),
    Case("linear_cross_entropy", (2048, 256, 32000), F32),
    # Other axes, layouts and masks.
    Case("layer_norm", (16, 256, 1024), F32, {"axis": 1}),
    Case("softmax", (1024, 4096), F32, {"axis": 0}),
    Case("mean", (4096, 1024), BF16, {"axis": 0}),
    Case("group_norm", (4, 256, 64, 64), F32, _CHANNELS_FIRST),
    Case("group_norm", (4, 64, 64, 320), BF16, _SILU),
    Case("batch_norm", (32, 128, 32, 32), F32, _CHANNELS_FIRST),
    Case("normalize", (32, 3, 224, 224), "uint8", _CHANNELS_FIRST),
    Case("layer_norm", (4096, 1024), F32, masked=True),
    Case("softmax", (16, 512, 512), F32, masked=True),
    Case("logsumexp", (4096, 1024), F16, masked=True),
    # Rows that fail the one-pass check.
    Case("layer_norm", (4096, 1024), F32, off_centre=True),
    Case("batch_norm", (32, 32, 32, 128), F32, off_centre=True),
]
_GPU = [
    Case("rms_norm", (32768, 4096), BF16),
    Case("layer_norm", (32768, 4096), BF16),
    Case("deep_norm", (32768, 4096), BF16),
    Case("cross_entropy", (8192, 128256), BF16),
]
_MORE_GPU = [
    *(
        Case(op, (2**27 // width, width), BF16)
        for op in ("rms_norm", "layer_norm")
        for width in (128, 576, 768, 1024, 8192, 16384)
    ),
    *(Case(op, (32768, 4096), BF16) for op in ("add_rms_norm", "softmax", "logsumexp")),
    Case("cross_entropy", (16384, 50257), BF16),
    Case("linear_cross_entropy", (16384, 2048, 128256), BF16),
]

_INTERFACES = [
    Case("layer_norm", (4096, 1024), F32, interface="linen"),
    Case("rms_norm", (4096, 1024), BF16, interface="nnx"),
    Case("deep_norm", (4096, 1024), F32, interface="ascend"),
    Case("rms_norm", (8, 512, 1024), BF16, interface="vmap"),
    Case("rms_norm", (1, 4096), F32, interface="eager"),
]
_MORE_INTERFACES = [
    Case("rms_norm", (4096, 1024), BF16, interface="linen"),
    Case("deep_norm", (4096, 1024), F32, interface="linen"),
    Case("group_norm", (4, 64, 64, 256), F32, interface="linen"),
    Case("instance_norm", (16, 64, 64, 64), F32, interface="linen"),
    Case("batch_norm", (32, 32, 32, 128), F32, interface="linen"),
    Case("layer_norm", (4096, 1024), F32, interface="nnx"),
    Case("rms_norm", (4096, 1024), BF16, interface="ascend"),
    Case("logsumexp", (128, 32000), F32, interface="ascend"),
    Case("mean", (4096, 1024), F32, interface="ascend"),
    Case("normalize", (32, 3, 224, 224), "uint8", _CHANNELS_FIRST, interface="ascend"),
    Case("cross_entropy", (4, 32, 32000), F32, interface="vmap"),
    Case("softmax", (1, 1024), F32, interface="eager"),
    Case("cross_entropy", (8, 256), F32, interface="eager"),
    Case("layer_norm", (4096, 1024), F32, interface="eager"),
]

_RECIPES = [
    Case("gated_norm", (4096, 1024), BF16),
    Case("adaptive_norm", (16, 256, 1152), F32),
    Case("attention_weights", (4, 8, 384, 384), BF16),
]
_MORE_RECIPES = [
    Case("gated_norm", (32768, 128), F32),
    Case("mamba_norm", (2048, 2048), BF16),
    Case("mamba_norm", (1024, 4096), F32),
    Case("adaptive_norm", (16, 256, 1152), BF16),
    Case("sandwich_norm", (2048, 2304), BF16),
    Case("sandwich_norm", (4096, 1152), F32),
    Case("dropout_norm", (5462, 768), F32),
    Case("dropout_norm", (4096, 1024), BF16),
    Case("residual_batch_norm", (32, 28, 28, 192), F32),
    Case("residual_batch_norm", (32, 32, 32, 128), BF16),
    Case("attention_weights", (2, 8, 512, 512), F32),
    Case("int8_norm", (1024, 4096), BF16),
    Case("float8_norm", (1024, 4096), BF16),
    Case("additive_l2_norm", (32768, 128), BF16),
    Case("additive_l2_norm", (16384, 256), F32),
    Case("poly_norm", (1024, 4096), BF16),
    Case("poly_norm", (2048, 2048), F32),
    Case("focal_loss", (4096, 1000), F32),
    Case("focal_loss", (128, 32000), BF16),
]

# Never run: the compiler reports what they would need.
MEMORY = [
    Case("layer_norm", (32768, 4096), BF16),
    Case("rms_norm", (32768, 4096), BF16),
    Case("deep_norm", (32768, 4096), BF16),
    Case("cross_entropy", (8192, 128256), BF16),
    Case("linear_cross_entropy", (16384, 2048, 128256), BF16),
    Case("linear_cross_entropy", (16384, 2048, 128256), F32),
]
_ROWS, _IMAGES, _LOGITS = (32768, 4096), (128, 56, 56, 256), (8192, 128256)
_wide = functools.partial(Case, dtype=BF16, float32_parameters=True)
# Never run either: XLA's GPU compiler reports what they would move.
GPU_COMPILER = [
    *(_wide(op, _ROWS) for op in ("rms_norm", "layer_norm", "deep_norm", "l2_normalize")),
    *(_wide(op, _ROWS) for op in ("add_rms_norm", "add_layer_norm", "softmax", "mean")),
    _wide("rms_norm", (1 << 20, 128)),
    _wide("layer_norm", (131072, 999)),
    _wide("rms_norm", (8192, 16384)),
    _wide("layer_norm", (8192, 16384)),
    _wide("softmax", (8192, 16384)),
    _wide("layer_norm", (4096, 32768)),
    _wide("layer_norm", _ROWS, masked=True),
    _wide("softmax", (128, 1024, 1024), masked=True),
    *(_wide(op, _LOGITS) for op in ("log_softmax", "logsumexp", "cross_entropy")),
    *(_wide(op, _LOGITS) for op in ("log_probs", "divergence")),
    *(_wide(op, _IMAGES) for op in ("batch_norm", "group_norm", "instance_norm")),
    _wide("batch_norm", (128, 256, 56, 56), options=_CHANNELS_FIRST),
    _wide("group_norm", (128, 256, 56, 56), options=_CHANNELS_FIRST),
    _wide("group_norm", _IMAGES, options=_SILU),
    # With few images or few rows, a sum down the columns has too few of them to fill a card.
    _wide("group_norm", (4, 256, 256, 128), options=_SILU),
    _wide("group_norm", (16, 64, 64, 320)),
    _wide("group_norm", (32, 320, 64, 64), options=_CHANNELS_FIRST | _SILU),
    _wide("instance_norm", (16, 128, 128, 64)),
    _wide("batch_norm", (99, 37, 51, 96)),
    _wide("layer_norm", (4096, 4096)),
    # With many rows or a padded width, the compiler is quicker to store a step.
    _wide("log_softmax", (65536, 576)),
    _wide("deep_norm", (262144, 1024)),
    Case("layer_norm", (262144, 1152), F32),
    *(Case(op, _ROWS, F32) for op in ("layer_norm", "deep_norm", "softmax")),
    Case("group_norm", _IMAGES, F32, _SILU),
    Case("normalize", (256, 224, 224, 3), "uint8"),
    *(Case(op, _ROWS, BF16) for op in ("gated_norm", "mamba_norm", "sandwich_norm", "int8_norm")),
    *(Case(op, _ROWS, BF16) for op in ("dropout_norm", "additive_l2_norm", "poly_norm")),
    Case("mamba_norm", (8192, 8192), BF16),
    Case("adaptive_norm", (32, 1024, 1152), BF16),
    Case("attention_weights", (8, 16, 1024, 1024), BF16),
    Case("focal_loss", _LOGITS, BF16),
    Case("residual_batch_norm", _IMAGES, BF16),
    *(Case(op, _ROWS, F32) for op in ("dropout_norm", "mamba_norm")),
]
GPU_COMPILER_BLOCKS = [
    ModelCase("transformer", (32, 1024, 2048), BF16),
    ModelCase("rms_transformer", (32, 1024, 2048), BF16),
    ModelCase("resnet_block", (128, 56, 56, 256), BF16),
]


def ops(full: bool, gpu: bool) -> list[Case]:
    cases = _EVERY_OP + _SMALL + (_MORE if full else [])
    return cases + (_GPU + (_MORE_GPU if full else []) if gpu else [])


def interfaces(full: bool) -> list[Case]:
    return _INTERFACES + (_MORE_INTERFACES if full else [])


def recipes(full: bool) -> list[Case]:
    return _RECIPES + (_MORE_RECIPES if full else [])


def models(full: bool, gpu: bool) -> list[ModelCase]:
    batch = 32 if gpu else 1
    cases = [
        ModelCase("transformer", (4 * batch, 256, 256)),
        ModelCase("resnet", (16 * batch, 64, 64, 3), "uint8"),
        ModelCase("unet", (4 * batch, 32, 32, 4)),
    ]
    return cases if full else cases[:1]


def neighbours(full: bool) -> list[ModelCase]:
    cases = [
        ModelCase("conv_norm_relu", (16, 32, 32, 32)),
        ModelCase("resnet_block", (8, 28, 28, 64)),
        ModelCase("image_stem", (16, 224, 224, 3), "uint8"),
        ModelCase("norm_silu_conv", (4, 48, 48, 64)),
        ModelCase("feed_forward", (8, 256, 128)),
        ModelCase("attention", (4, 384, 128)),
        ModelCase("pooled_relu", (64, 196, 64)),
        ModelCase("squared_error", (16384, 64)),
    ]
    return cases if full else cases[:1]


def compilation(full: bool) -> list[Case]:
    """Widths that no other section has compiled a kernel for."""
    more = ("rms_norm", "deep_norm", "add_rms_norm", "softmax", "logsumexp") if full else ()
    return [Case(op, (2048, 1400), BF16) for op in ("layer_norm", "cross_entropy", *more)]


def random_ops(rng: np.random.Generator, gpu: bool) -> list[Case]:
    """Every op at a small and at a large shape that nobody has tuned for."""

    def between(low: float, high: float) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    def draw(op: str, elements: int) -> Case:
        dtype, side = str(rng.choice([F32, BF16, F16])), between(8, 64)
        inner: tuple[int, ...]
        if op == "normalize":
            inner, dtype = (4 * side, 4 * side, 3), "uint8"
        elif op == "attention_weights":
            inner = (between(2, 8), 4 * side, 4 * side)
        elif op in ("adaptive_norm", "mamba_norm"):
            inner = (side, 8 * between(8, 512))
        elif op in ("group_norm", "instance_norm", "batch_norm", "residual_batch_norm"):
            inner = (side, side, 32 * between(1, 10))
        elif "cross_entropy" in op or op in ("focal_loss", "log_probs", "divergence"):
            # The gradient of a mean over many tokens underflows in float16.
            inner, dtype = (between(1000, 128256),), BF16 if dtype == F16 else dtype
        else:
            inner = (between(48, 16384),)
        if op in RECIPES and dtype == F16:  # Plain JAX's powers and sums overflow there.
            dtype = BF16
        hidden = (between(64, 256),) if op == "linear_cross_entropy" else ()
        return Case(op, (math.ceil(elements / math.prod(inner)), *hidden, *inner), dtype)

    large = (2**26, 2**28) if gpu else (2**22, 2**24)
    return [draw(op, between(*sizes)) for op in OPS for sizes in ((2**12, 2**20), large)]


def random_gpu_compiler(seeds: Sequence[int]) -> list[Case]:
    """The large ones of `random_ops`, without the loop that the count of bytes cannot see into."""
    drawn = [case for seed in seeds for case in random_ops(np.random.default_rng(seed), True)[1::2]]
    return [case for case in drawn if case.op != "linear_cross_entropy"]
