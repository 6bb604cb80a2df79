"""What the engine refuses, in a kernel's definition and in a call."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from optest import UsageError

from .arrays import Array, is_cupy, type_name
from .broadcasting import Shape
from .planning import View
from .source import C_TYPES, PACK_BYTES, Functor

MAX_OPERANDS = 32
"""Inputs and outputs together. With this many, a kernel that sums takes seconds to compile."""


def texts(name: str, argument: str, values: Sequence[str]) -> tuple[str, ...]:
    if not isinstance(values, tuple | list) or not values or not all(isinstance(v, str) for v in values):
        raise UsageError(f"{name} needs {argument} to be a list of one or more strings, not {values!r}.")
    return tuple(values)


def check_definition(functor: Functor, sum_to: Sequence[str] | None) -> None:
    name, inputs, outputs = functor.name, functor.inputs, functor.outputs
    for identifier in (name, *inputs):
        if not isinstance(identifier, str) or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", identifier):
            raise UsageError(f"ElementwiseKernel needs names that are C++ identifiers, not {identifier!r}.")
    if len(set(inputs)) < len(inputs):
        raise UsageError(f"{name} needs a different name for each input, but inputs={list(inputs)}.")
    if len(inputs) + len(outputs) > MAX_OPERANDS:
        raise UsageError(
            f"{name} has {len(inputs)} inputs and {len(outputs)} outputs, "
            f"but a kernel can have at most {MAX_OPERANDS} in all."
        )
    if sum_to and (len(sum_to) != len(outputs) or not set(sum_to) <= set(inputs)):
        raise UsageError(
            f"{name} needs sum_to to name one of {list(inputs)} for each of its {len(outputs)} outputs, "
            f"but sum_to={list(sum_to)}."
        )


def per_output(functor: Functor, argument: str, values: Any) -> tuple[Any, ...]:
    if isinstance(values, (tuple, list)) and len(values) == len(functor.outputs):
        return tuple(values)
    found = f"has {len(values)}" if isinstance(values, tuple | list) else f"is of type {type_name(values)}"
    raise UsageError(
        f"{functor.name} needs {argument} to be a list of {len(functor.outputs)}, but it {found}."
    )


def operand_names(functor: Functor, inputs: int) -> list[str]:
    """The names of the inputs and then of the buffers, in a call with this many inputs."""
    if inputs != len(functor.inputs):
        raise UsageError(
            f"{functor.name} takes the inputs {', '.join(functor.inputs)}, but got {inputs} arrays."
        )
    return [*functor.inputs, *(f"out[{number}]" for number in range(len(functor.outputs)))]


def check_array_types(functor: Functor, inputs: int, arrays: Sequence[object]) -> None:
    for operand, array in zip(operand_names(functor, inputs), arrays, strict=False):
        if not is_cupy(array):
            raise UsageError(
                f"{functor.name} needs {operand} to be a CuPy array, but it is of type {type_name(array)}."
            )


def check_view(name: str, operand: str, view: View, device: int) -> None:
    dtype = view.dtype
    if dtype.name not in C_TYPES or not dtype.isnative:
        raise UsageError(f"{name} cannot take {operand} of dtype {dtype}. Use one of: {', '.join(C_TYPES)}.")
    if view.device != device:
        raise UsageError(
            f"{name} runs on the current device, {device}, but {operand} is on device {view.device}. "
            f"Call it inside `with {operand}.device:`."
        )
    strides = [stride for size, stride in zip(view.shape, view.strides, strict=True) if size > 1]
    if any(offset % dtype.itemsize for offset in (view.misalignment, *strides)):
        raise UsageError(
            f"{name} needs each element of {operand} at a multiple of its {dtype.itemsize} bytes, "
            f"but it starts {view.misalignment} bytes past a multiple of {PACK_BYTES} "
            f"and has strides {view.strides}. Copy it."
        )


def check_buffer_views(name: str, buffers: Sequence[View], shapes: Sequence[Shape]) -> None:
    """Each buffer must have its output's shape, and a place of its own for each element."""
    for number, (buffer, shape) in enumerate(zip(buffers, shapes, strict=True)):
        if buffer.shape != shape:
            raise UsageError(f"{name} needs out[{number}] to have shape {shape}, but it has {buffer.shape}.")
        covered = buffer.dtype.itemsize
        for stride, size in sorted(zip(map(abs, buffer.strides), shape, strict=True)):
            if size > 1 and stride < covered and 0 not in shape:
                raise UsageError(
                    f"{name} cannot write to out[{number}], whose strides {buffer.strides} "
                    "let its elements overlap."
                )
            covered += stride * (size - 1)


def check_buffer_memory(name: str, inputs: Mapping[str, Array], buffers: Sequence[Array]) -> None:
    """A buffer may be an input itself, element for element. Any other overlap would be a race."""
    others = dict(inputs)
    for number, buffer in enumerate(buffers):
        for other_name, other in others.items():
            in_place = other_name in inputs and _identity(other) == _identity(buffer)
            if _may_overlap(buffer, other) and not in_place:
                raise UsageError(
                    f"{name} cannot write to out[{number}], whose memory overlaps that of {other_name}. "
                    "Copy one of them."
                )
        others[f"out[{number}]"] = buffer


def _identity(array: Array) -> tuple[object, ...]:
    return array.data.ptr, array.shape, array.strides, array.dtype.itemsize


def _may_overlap(first: Array, second: Array) -> bool:
    (start, end), (other_start, other_end) = _bounds(first), _bounds(second)
    return start < other_end and other_start < end and 0 not in first.shape + second.shape


def _bounds(array: Array) -> tuple[int, int]:
    reaches = [stride * (size - 1) for stride, size in zip(array.strides, array.shape, strict=True)]
    start = array.data.ptr + sum(reach for reach in reaches if reach < 0)
    return start, start + sum(map(abs, reaches)) + array.dtype.itemsize
