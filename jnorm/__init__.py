"""Fast, robust normalisation and reduction ops for JAX.

`jnorm.linen` and `jnorm.nnx` hold the Flax layers, and are imported on request.
"""

from jnorm import ascend
from jnorm._core.explain import Explanation, explain
from jnorm._core.sharding import activation_sharding
from jnorm._ops.add_norms import add_layer_norm, add_rms_norm
from jnorm._ops.channel_norms import BatchStats, batch_norm, group_norm, instance_norm
from jnorm._ops.cross_entropy import cross_entropy
from jnorm._ops.deepnet import DeepNetConstants, StackConstants, deepnet_constants, deepnet_init
from jnorm._ops.image import CLIP_MEAN, CLIP_STD, IMAGENET_MEAN, IMAGENET_STD, normalize
from jnorm._ops.linear_cross_entropy import linear_cross_entropy
from jnorm._ops.logsumexp import logsumexp
from jnorm._ops.mean import mean
from jnorm._ops.norm_call import Stats
from jnorm._ops.norms import deep_norm, l2_normalize, layer_norm, rms_norm
from jnorm._ops.softmax import log_softmax, softmax
from jnorm._ops.token_losses import Aux

__version__ = "0.1.0"

__all__ = [
    "CLIP_MEAN",
    "CLIP_STD",
    "IMAGENET_MEAN",
    "IMAGENET_STD",
    "Aux",
    "BatchStats",
    "DeepNetConstants",
    "Explanation",
    "StackConstants",
    "Stats",
    "activation_sharding",
    "add_layer_norm",
    "add_rms_norm",
    "ascend",
    "batch_norm",
    "cross_entropy",
    "deep_norm",
    "deepnet_constants",
    "deepnet_init",
    "explain",
    "group_norm",
    "instance_norm",
    "l2_normalize",
    "layer_norm",
    "linear_cross_entropy",
    "log_softmax",
    "logsumexp",
    "mean",
    "normalize",
    "rms_norm",
    "softmax",
]
