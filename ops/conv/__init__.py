"""conv2d and depthwise_conv2d, with their gradients and the gradients of those."""

from functools import partial
from typing import Any

import numpy as np

from optest import ArraySpec, register_kernel, register_operator

from .geometry import ATTRS, DTYPES, Array, conv_geometry
from .kernel import ConvKernel
from .unfolded import Unfolded

__all__: list[str] = []


def _infer(op_type: str, input: Array, filter: Array, **attrs: Any) -> list[ArraySpec]:
    geometry = conv_geometry(op_type, input, filter, attrs)
    return [ArraySpec(geometry.stored(geometry.output_shape), geometry.dtype)]


for _op_type in ("conv2d", "depthwise_conv2d"):
    register_operator(
        _op_type, inputs=["Input", "Filter"], outputs=["Output"], attrs=ATTRS, infer=partial(_infer, _op_type)
    )
    _kernel = ConvKernel(_op_type, lambda: Unfolded(np))
    register_kernel(
        _op_type,
        place="cpu",
        dtypes=DTYPES,
        forward=_kernel.forward,
        backward=_kernel.backward,
        double_backward=_kernel.double_backward,
    )
