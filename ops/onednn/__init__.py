"""The place onednn: fc, conv2d and relu on arrays in oneDNN's own memory formats."""

from functools import partial
from importlib import import_module

from optest import Contract, register_framework, register_kernel, register_library, register_place

from .activation import relu, relu_grad
from .adapter import Adapter
from .array import Conversion, OneDNNArray, asarray, record_conversions
from .convolution import conv2d, conv2d_grad
from .inner_product import fc, fc_grad
from .library import OneDNNError, version

__all__ = [
    "Conversion",
    "OneDNNArray",
    "OneDNNError",
    "asarray",
    "conv2d",
    "conv2d_grad",
    "fc",
    "fc_grad",
    "record_conversions",
    "relu",
    "relu_grad",
]

# These register the operators that gain kernels here.
for _family in ("conv", "dense", "elementwise"):
    import_module(f"..{_family}", __name__)

_adapter = Adapter()
register_framework(_adapter)
register_place(
    "onednn", framework="onednn", devices=lambda: _adapter.devices("onednn"), selected_by="use_mkldnn"
)
register_library("oneDNN", place="onednn", version=version)

_add_kernel = partial(register_kernel, place="onednn", library="oneDNN")
_HALVES = ["bfloat16", "float16"]
_add_kernel("fc", dtypes=["float32", *_HALVES], forward=fc, backward=fc_grad)
_add_kernel(
    "relu", dtypes=["float32", *_HALVES], forward=relu, backward=lambda grad_out, x: (relu_grad(grad_out, x),)
)
for _op_type in ("conv2d", "depthwise_conv2d"):
    _add_kernel(_op_type, dtypes=["float32"], forward=conv2d, backward=conv2d_grad)
    # An odd channel is paired with the next element in memory, times zero, so a NaN can spread by a pixel.
    _add_kernel(
        _op_type, dtypes=_HALVES, forward=conv2d, backward=conv2d_grad, contract=Contract(finite=True)
    )
