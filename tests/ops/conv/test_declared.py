"""conv2d and depthwise_conv2d on generated sizes, attributes and values."""

from optest import OneOf, OpTest, Size, Tensor

from . import reference

DTYPES = ["float64", "float32", "float16", "bfloat16"]
# No window spans more than 5 pixels, so every case has an output.
SPACE = {
    "batch": Size(0, 4),
    "height": Size(5, 18),
    "width": Size(5, 18),
    "rows": Size(1, 3),
    "columns": Size(1, 3),
}
STEPS = {
    "strides": OneOf([1, 1], [2, 2], [1, 3]),
    "paddings": OneOf([0, 0], [1, 1], [3, 0], [0, 1, 2, 0]),
    "dilations": OneOf([1, 1], [2, 2], [1, 2]),
    "padding_algorithm": OneOf("EXPLICIT", "SAME", "VALID"),
}


class TestConv2D(OpTest):
    op_type = "conv2d"
    inputs = {
        "Input": Tensor("batch", "channels", "height", "width"),
        "Filter": Tensor("outs", "ins", "rows", "columns"),
    }
    sizes = {
        **SPACE,
        "group_count": Size(1, 3),
        "ins": Size(1, 17),
        "outs_in_group": Size(1, 17),
        "channels": lambda group_count, ins: group_count * ins,
        "outs": lambda group_count, outs_in_group: group_count * outs_in_group,
    }
    attrs = {**STEPS, "groups": lambda group_count: group_count}
    dtypes = DTYPES
    order = 2
    reference = staticmethod(reference.conv2d)


class TestDepthwiseChannelsLast(OpTest):
    op_type = "depthwise_conv2d"
    inputs = {
        "Input": Tensor("batch", "height", "width", "channels"),
        "Filter": Tensor("outs", 1, "rows", "columns"),
    }
    sizes = {
        **SPACE,
        "channels": Size(1, 17),
        "multiplier": Size(1, 2),
        "outs": lambda channels, multiplier: channels * multiplier,
    }
    attrs = {
        **STEPS,
        "groups": lambda channels: channels,
        "data_format": "NHWC",
        "fuse_relu_before_depthwise_conv": OneOf(False, True),
    }
    dtypes = ["float32", "bfloat16"]
    reference = staticmethod(reference.conv2d)
