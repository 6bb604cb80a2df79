"""Unit tests for numerical operators."""

from importlib import import_module
from typing import Any

# Names load on first use: pytest imports this package for its plugin even in suites that never use it.
_EXPORTS = {
    "binding": ["Saved"],
    "checks.findings": ["Finding"],
    "contract": ["Contract"],
    "functions": ["assert_close", "check_grad", "check_output"],
    "messages": ["KernelError"],
    "numerics.bfloat16": ["convert_float_to_uint16", "convert_uint16_to_float"],
    "numerics.tolerances": ["TOLERANCES"],
    "records": ["Record"],
    "op_test": ["OpTest"],
    "declared.cases": ["Case", "Choice", "load_case"],
    "inputs.tensor": ["Between", "OneOf", "Size", "Tensor"],
    "explicit.numeric_gradient": ["get_numeric_gradient"],
    "explicit.vocabulary": ["CPUPlace", "CUDAPlace", "OneDNNPlace", "OpTestTool", "skip_check_grad_ci"],
    "explicit.factories": [
        "create_test_class",
        *(
            f"create_test_{kind}_class"
            for kind in (
                "fp16 bf16 cudnn cudnn_fp16 cudnn_bf16 channel_last cudnn_channel_last cudnn_channel_last_fp16 padding_SAME padding_VALID cudnn_padding_SAME cudnn_padding_VALID"
            ).split()
        ),
    ],
    "errors": ["Unsupported", "UsageError"],
    "frameworks": ["Device", "Framework", "register_framework"],
    "numerics.dtypes": ["as_dtype"],
    "places": ["Place", "register_library", "register_place", "require_place"],
    "registry": [
        "REQUIRED",
        "ArraySpec",
        "Slot",
        "get_operator",
        "operators",
        "register_kernel",
        "register_operator",
    ],
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f".{_MODULES[name]}", __name__), name)
    return globals()[name]
