"""The place onednn: fc, conv2d and relu on arrays in oneDNN's own memory formats."""

from importlib import import_module

from optest import register_framework, register_kernel, register_library, register_place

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

for _op_type, _forward, _backward in (
    ("fc", fc, fc_grad),
    ("conv2d", conv2d, conv2d_grad),
    ("depthwise_conv2d", conv2d, conv2d_grad),
    ("relu", relu, lambda grad_out, x: (relu_grad(grad_out, x),)),
):
    register_kernel(
        _op_type,
        place="onednn",
        library="oneDNN",
        dtypes=["float32", "bfloat16", "float16"],
        forward=_forward,
        backward=_backward,
    )
