"""Unit tests for numerical operators."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from . import strategies as strategies
    from .api.explicit.vocabulary import (
        CPUPlace as CPUPlace,
        CUDAPlace as CUDAPlace,
        OneDNNPlace as OneDNNPlace,
        OpTestTool as OpTestTool,
        skip_check_grad_ci as skip_check_grad_ci,
    )
    from .api.factories import (
        create_test_bf16_class as create_test_bf16_class,
        create_test_channel_last_class as create_test_channel_last_class,
        create_test_class as create_test_class,
        create_test_cudnn_bf16_class as create_test_cudnn_bf16_class,
        create_test_cudnn_channel_last_class as create_test_cudnn_channel_last_class,
        create_test_cudnn_channel_last_fp16_class as create_test_cudnn_channel_last_fp16_class,
        create_test_cudnn_class as create_test_cudnn_class,
        create_test_cudnn_fp16_class as create_test_cudnn_fp16_class,
        create_test_cudnn_padding_SAME_class as create_test_cudnn_padding_SAME_class,
        create_test_cudnn_padding_VALID_class as create_test_cudnn_padding_VALID_class,
        create_test_fp16_class as create_test_fp16_class,
        create_test_padding_SAME_class as create_test_padding_SAME_class,
        create_test_padding_VALID_class as create_test_padding_VALID_class,
    )
    from .api.functions import (
        assert_close as assert_close,
        check_grad as check_grad,
        check_output as check_output,
    )
    from .api.numeric_gradient import get_numeric_gradient as get_numeric_gradient
    from .api.op_test import OpTest as OpTest
    from .api.real.storing import replay as replay
    from .api.watching import watch as watch
    from .calls.contract import Contract as Contract
    from .calls.signatures import Saved as Saved
    from .frameworks import Device as Device, Framework as Framework, register_framework as register_framework
    from .inputs.padding import Padded as Padded
    from .inputs.tensor import Between as Between, OneOf as OneOf, Size as Size, Tensor as Tensor
    from .numerics.bfloat16 import (
        convert_float_to_uint16 as convert_float_to_uint16,
        convert_uint16_to_float as convert_uint16_to_float,
    )
    from .numerics.dtypes import as_dtype as as_dtype
    from .numerics.errors import Unsupported as Unsupported, UsageError as UsageError
    from .numerics.tolerances import TOLERANCES as TOLERANCES
    from .registry.operators import (
        REQUIRED as REQUIRED,
        ArraySpec as ArraySpec,
        Slot as Slot,
        get_operator as get_operator,
        operators as operators,
        register_kernel as register_kernel,
        register_operator as register_operator,
    )
    from .registry.places import (
        Place as Place,
        register_library as register_library,
        register_place as register_place,
        require_place as require_place,
    )
    from .results.cases import Case as Case, Choice as Choice, load_case as load_case
    from .results.findings import Finding as Finding
    from .results.messages import KernelError as KernelError
    from .results.records import Record as Record

# Names load on first use: pytest imports this package for its plugin even in suites that never use it.
_EXPORTS = {
    "calls.signatures": "Saved",
    "results.findings": "Finding",
    "calls.contract": "Contract",
    "results.cases": "Case Choice load_case",
    "numerics.errors": "Unsupported UsageError",
    "api.explicit.vocabulary": "CPUPlace CUDAPlace OneDNNPlace OpTestTool skip_check_grad_ci",
    "api.factories": """
        create_test_class create_test_fp16_class create_test_bf16_class
        create_test_cudnn_class create_test_cudnn_fp16_class create_test_cudnn_bf16_class
        create_test_channel_last_class create_test_cudnn_channel_last_class
        create_test_cudnn_channel_last_fp16_class
        create_test_padding_SAME_class create_test_padding_VALID_class
        create_test_cudnn_padding_SAME_class create_test_cudnn_padding_VALID_class
    """,
    "frameworks": "Device Framework register_framework",
    "api.functions": "assert_close check_grad check_output",
    "api.real.storing": "replay",
    "api.watching": "watch",
    "inputs.padding": "Padded",
    "inputs.tensor": "Between OneOf Size Tensor",
    "results.messages": "KernelError",
    "api.numeric_gradient": "get_numeric_gradient",
    "numerics.bfloat16": "convert_float_to_uint16 convert_uint16_to_float",
    "numerics.dtypes": "as_dtype",
    "numerics.tolerances": "TOLERANCES",
    "api.op_test": "OpTest",
    "registry.places": "Place register_library register_place require_place",
    "results.records": "Record",
    "registry.operators": "REQUIRED ArraySpec Slot get_operator operators register_kernel register_operator",
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names.split()}

# A type checker that saw these would take any misspelt name for one of ours.
if not TYPE_CHECKING:
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> object:
        if name == "strategies":
            return import_module(".strategies", __name__)
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(import_module(f".{_MODULES[name]}", __name__), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, "strategies"]
