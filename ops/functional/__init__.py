"""The core operators, on torch tensors or CuPy arrays.

Each returns the kind of array that it was given, and runs on that library's current stream. `layout` names
the order of the axes, "NCHW" or "NHWC". In memory, a result has its channels where its input had them.
"""

from warpfeed.ops.functional.batch import batch_norm
from warpfeed.ops.functional.convolution import conv2d, conv2d_backward, conv_transpose2d, depthwise_conv2d
from warpfeed.ops.functional.crop import crop_mirror_normalize
from warpfeed.ops.functional.instance import instance_norm

__all__ = [
    "batch_norm",
    "conv2d",
    "conv2d_backward",
    "conv_transpose2d",
    "crop_mirror_normalize",
    "depthwise_conv2d",
    "instance_norm",
]
