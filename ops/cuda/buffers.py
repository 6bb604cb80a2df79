"""Checks on the arrays that a caller hands the engine to write into."""

from collections.abc import Mapping, Sequence

from optest import UsageError

from .arrays import Array
from .broadcasting import Shape
from .planning import View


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
