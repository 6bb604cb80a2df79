"""The names that PaddlePaddle's operator tests import from its harness, with Paddle's own signatures.

Import from here in place of `op_test`, `testsuite` and `paddle.base.core`. A name that `optest` has too is
the same object, except for `get_numeric_gradient`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from .api.boundary import entry_point
from .api.explicit.checks import Names
from .api.explicit.slots import read_arguments
from .api.explicit.vocabulary import Class, CPUPlace, CUDAPlace, OneDNNPlace, OpTestTool, skip_check_grad_ci
from .api.factories import (
    create_test_bf16_class,
    create_test_channel_last_class,
    create_test_cudnn_bf16_class,
    create_test_cudnn_channel_last_class,
    create_test_cudnn_channel_last_fp16_class,
    create_test_cudnn_class,
    create_test_cudnn_fp16_class,
    create_test_cudnn_padding_SAME_class,
    create_test_cudnn_padding_VALID_class,
    create_test_fp16_class,
    create_test_padding_SAME_class,
    create_test_padding_VALID_class,
)
from .api.numeric_gradient import operator_gradient
from .api.op_test import OpTest
from .numerics.bfloat16 import convert_float_to_uint16, convert_uint16_to_float
from .numerics.errors import Unsupported, UsageError
from .registry.operators import Operator, get_operator
from .registry.places import Place, as_place, require_place, selected_place

__all__ = [
    "CPUPlace",
    "CUDAPlace",
    "OneDNNPlace",
    "OpTest",
    "OpTestTool",
    "Scope",
    "convert_float_to_uint16",
    "convert_uint16_to_float",
    "copy_bits_from_float_to_uint16",
    "create_op",
    "create_test_bf16_class",
    "create_test_channel_last_class",
    "create_test_cudnn_bf16_class",
    "create_test_cudnn_channel_last_class",
    "create_test_cudnn_channel_last_fp16_class",
    "create_test_cudnn_class",
    "create_test_cudnn_fp16_class",
    "create_test_cudnn_padding_SAME_class",
    "create_test_cudnn_padding_VALID_class",
    "create_test_fp16_class",
    "create_test_padding_SAME_class",
    "create_test_padding_VALID_class",
    "get_device_place",
    "get_numeric_gradient",
    "get_places",
    "is_custom_device",
    "paddle_static_guard",
    "randomize_probability",
    "skip_check_grad_ci",
    "skip_check_inplace_ci",
]


class Scope:
    """Where Paddle keeps an op's variables. Here every call gets its own arrays, so a scope holds nothing."""


@dataclass(frozen=True)
class Op:
    """A registered operator with a test's slots and attributes."""

    operator: Operator
    inputs: Mapping[str, Any]
    outputs: Mapping[str, Any]
    attrs: Mapping[str, Any]


@entry_point
def create_op(
    scope: Scope,
    op_type: str,
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Any],
    attrs: Mapping[str, Any] | None,
    cache_list: Sequence[str] | None = None,
) -> Op:
    """The op that `get_numeric_gradient` takes, from a test's `op_type`, `inputs`, `outputs` and `attrs`.

    `scope` and `cache_list` are not used. An unknown operator, input or attribute raises `UsageError`.
    """
    operator = get_operator(op_type)
    read_arguments(operator, inputs, attrs, bfloat16_bits=True)
    return Op(operator, inputs, outputs, attrs or {})


@entry_point
def get_numeric_gradient(
    place: Place | str,
    scope: Scope,
    op: Op,
    inputs: Mapping[str, Any],
    input_to_check: str,
    output_names: Names,
    delta: float = 0.005,
    in_place: bool = False,
) -> np.ndarray:
    """The float64 gradient of the average of the means of `output_names`, in the shape of `input_to_check`.

    It is taken at `inputs`, by differences of the operator's widest kernel. Each step is chosen by
    measurement and each run gets new copies, so `delta` and `in_place` are not used. Raises `Unsupported`
    if `place` cannot run the operator.

        op = create_op(scope, self.op_type, self.inputs, self.outputs, self.attrs)
        grad = get_numeric_gradient(place, scope, op, self.inputs_fp32, "Input", ["Output"])
        self.check_grad_with_place(place, ["Input"], "Output", user_defined_grads=[grad])
    """
    if not isinstance(op, Op):
        raise UsageError(f"get_numeric_gradient needs an op that create_op made, but op={op!r}.")
    if not isinstance(inputs, Mapping):
        raise UsageError(f"get_numeric_gradient needs inputs to be a dict by slot, but inputs={inputs!r}.")
    arguments = read_arguments(op.operator, {**op.inputs, **inputs}, op.attrs, bfloat16_bits=True)
    where = selected_place(as_place(place), op.attrs)
    return operator_gradient(op.operator, arguments, where, input_to_check, op.outputs, output_names)


def get_places() -> list[Place]:
    """The CPU, and the first GPU if this machine has one."""
    places: list[Place] = [CPUPlace()]
    with suppress(Unsupported):
        places.append(require_place(CUDAPlace(0)))
    return places


def get_device_place(device_id: int = 0) -> Place:
    """That GPU, or the CPU on a machine that has none."""
    return CUDAPlace(device_id) if CUDAPlace(0) in get_places() else CPUPlace()


def is_custom_device() -> bool:
    """False: Paddle's plug-in devices are not places here."""
    return False


@contextmanager
def paddle_static_guard() -> Iterator[None]:
    """Changes nothing, because optest has one way to run a kernel."""
    yield


def skip_check_inplace_ci(reason: str) -> Callable[[Class], Class]:
    """Leaves the class as it is, because optest never runs a kernel in place unasked."""
    return lambda cls: cls


def copy_bits_from_float_to_uint16(f: float) -> int:
    """The bfloat16 bits of one number, rounded as `convert_float_to_uint16` rounds."""
    return int(convert_float_to_uint16(f))


def randomize_probability(batch_size: int, class_num: int, dtype: Any = "float32") -> np.ndarray:
    """Rows of probabilities, drawn from `np.random`."""
    least_weight = 0.1  # Keeps every probability away from 0, where a logarithm is steep.
    weights = np.random.uniform(least_weight, 1, (batch_size, class_num)).astype(dtype)
    return weights / weights.sum(axis=1, keepdims=True)
