"""conv2d and depthwise_conv2d, with their gradients and the gradients of those."""

from .functions import (
    conv2d,
    conv2d_double_grad,
    conv2d_grad,
    depthwise_conv2d,
    depthwise_conv2d_double_grad,
    depthwise_conv2d_grad,
)

__all__ = [
    "conv2d",
    "conv2d_double_grad",
    "conv2d_grad",
    "depthwise_conv2d",
    "depthwise_conv2d_double_grad",
    "depthwise_conv2d_grad",
]
