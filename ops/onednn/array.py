"""The oneDNN array: a buffer with its memory descriptor."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from optest import Unsupported, UsageError

from ..conv.geometry import check_like
from . import descriptors
from .descriptors import Descriptor, Shape
from .library import engine, requiring_support
from .memory import address_of, allocate
from .primitives import Primitive, Role, cached

_BINARY_ADD = 0x1FFF0
_DLPACK_CPU = 1
_NUMPY_TYPES = (np.ndarray, np.generic)


class Conversion(NamedTuple):
    """One copy of an array from one format to another."""

    shape: Shape
    source: str
    target: str


_conversions: ContextVar[list[Conversion] | None] = ContextVar("conversions", default=None)


@contextmanager
def record_conversions() -> Iterator[list[Conversion]]:
    """Gives a list that gains each conversion made while this is open."""
    conversions: list[Conversion] = []
    token = _conversions.set(conversions)
    try:
        yield conversions
    finally:
        _conversions.reset(token)


class OneDNNArray:
    """Made by `asarray` and by the operators. `shape` is logical: it is the same in every format."""

    __slots__ = ("address", "descriptor", "dtype", "memory", "shape")

    def __init__(self, shape: Shape, descriptor: Descriptor, memory: np.ndarray, address: int) -> None:
        self.shape, self.descriptor, self.address = shape, descriptor, address
        self.dtype = descriptor.dtype
        self.memory = memory
        """The NumPy array that starts at `address` and keeps the buffer alive."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def format(self) -> str:
        """Such as "nc", "nchw", "nhwc" or "nChw8c"."""
        return self.descriptor.format

    def to_format(self, format: str) -> "OneDNNArray":
        """The same values in that format. Memory is shared if the format matches already."""
        return self.converted(descriptors.of_format(self.descriptor.shape, self.dtype, format))

    def to_numpy(self) -> np.ndarray:
        """The values as a row-major NumPy array. Memory is shared if this one is row-major too."""
        return self.row_major()._view()

    def row_major(self) -> "OneDNNArray":
        return self if self.descriptor.is_row_major else self.converted(self.descriptor.row_major())

    def converted(self, target: Descriptor) -> "OneDNNArray":
        if target is self.descriptor:
            return self
        if target.placement == self.descriptor.placement or not target.nbytes:
            return OneDNNArray(self.shape, target, self.memory, self.address)
        result = empty(target, self.shape)
        _reorder(self.descriptor, target).execute([self.address, result.address])
        if (conversions := _conversions.get()) is not None:
            conversions.append(Conversion(self.shape, self.format, result.format))
        return result

    def transposed(self, axes: Shape) -> "OneDNNArray":
        """A view with its axes permuted, as by `numpy.transpose`."""
        descriptor = descriptors.transposed(self.descriptor, axes)
        return OneDNNArray(descriptor.shape, descriptor, self.memory, self.address)

    def reshaped(self, shape: Shape) -> "OneDNNArray":
        """A view in another shape, or a row-major copy where the format cannot express that shape."""
        if shape == self.shape:
            return self
        if descriptor := descriptors.reshaped(self.descriptor, shape):
            return OneDNNArray(shape, descriptor, self.memory, self.address)
        return self.row_major().reshaped(shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if not self.descriptor.blocks:
            return np.array(self._view(), dtype, copy=copy)
        if copy is False:
            raise ValueError(
                f"An array in the format {self.format} cannot become a NumPy array without a copy."
            )
        return np.asarray(self.to_numpy(), dtype)

    def __add__(self, other: Any) -> "OneDNNArray":
        """The sum with an array of the same shape and dtype in any format, as when gradients meet."""
        other = operand("add", "the right operand", other)
        check_like("add", "the right operand", other, self.shape, self.dtype)
        return elementwise("add", _add, self, other)

    def __reduce__(self) -> tuple[Any, ...]:
        # An address must not outlive its buffer in a pickle or a deep copy.
        return asarray, (self.to_numpy(),)

    def __repr__(self) -> str:
        return f"OneDNNArray(shape={self.shape}, dtype={self.dtype}, format={self.format!r})"

    def _view(self) -> np.ndarray:
        """For formats without blocks."""
        if self.descriptor.is_row_major and self.memory.flags.c_contiguous:
            return self.memory.reshape(self.shape)
        strides = [stride * self.dtype.itemsize for stride in self.descriptor.strides[: self.ndim]]
        return np.lib.stride_tricks.as_strided(self.memory, self.shape, strides)


def asarray(array: Any, format: str | None = None) -> OneDNNArray:
    """A NumPy or oneDNN array as a oneDNN array, in `format` if given. Memory is shared where it can be."""
    result = operand("asarray", "array", array)
    return result if format is None else result.to_format(format)


def operand(op_type: str, name: str, value: Any) -> OneDNNArray:
    """The argument `name` as a oneDNN array, or a `UsageError` that says why it cannot be one."""
    if isinstance(value, OneDNNArray):
        return value
    if not isinstance(value, _NUMPY_TYPES):
        on_device = hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] != _DLPACK_CPU
        problem = "is on a GPU: copy it to the host first" if on_device else f"is a {type(value).__name__}"
        raise UsageError(f"{op_type} on onednn takes NumPy or oneDNN arrays, but {name} {problem}.")
    array = np.asarray(value)
    descriptor = descriptors.of_numpy(array.shape, array.dtype, array.strides)
    if descriptor is None or not array.flags.aligned:
        array, descriptor = array.copy(), descriptors.row_major(array.shape, array.dtype)
    return OneDNNArray(array.shape, descriptor, array, address_of(array))


def empty(descriptor: Descriptor, shape: Shape) -> OneDNNArray:
    return OneDNNArray(shape, descriptor, *allocate(descriptor.nbytes, descriptor.dtype))


def zeros(shape: Shape, dtype: np.dtype) -> OneDNNArray:
    return asarray(np.zeros(shape, dtype))


def run(primitive: Primitive, *inputs: OneDNNArray) -> list[OneDNNArray]:
    """The primitive's outputs. Each input is converted first, unless it has the format wanted."""
    arrays = list(map(OneDNNArray.converted, inputs, primitive.inputs))
    outputs = [empty(descriptor, descriptor.shape) for descriptor in primitive.outputs]
    primitive.execute([array.address for array in arrays + outputs])
    return outputs


def elementwise(op_type: str, make: Callable[[Descriptor], Primitive], *arrays: OneDNNArray) -> OneDNNArray:
    """Run `make(vector)` over whole buffers, in the format of the first array that is not row-major.

    The zeros that fill a block are included, so the primitive must map them to zeros.
    """
    first = arrays[0]
    if first.dtype.kind in "iu":
        raise Unsupported(
            f"{op_type} has no {first.dtype} kernel on onednn, which would round it to float32."
        )
    formats = (array.descriptor for array in arrays)
    common = next((f for f in formats if f.is_dense and not f.is_row_major), first.descriptor.row_major())
    result = empty(common, first.shape)
    if common.nbytes:
        with requiring_support(op_type, first.dtype):
            primitive = make(descriptors.row_major(result.memory.shape, first.dtype))
        converted = {array: array.converted(common) for array in dict.fromkeys(arrays)}
        primitive.execute([*(converted[array].address for array in arrays), result.address])
    return result


@cached
def _reorder(source: Descriptor, target: Descriptor) -> Primitive:
    with requiring_support("reorder", source.dtype):
        return Primitive("reorder", [Role.SRC], [Role.DST], [source, engine(), target, engine()])


@cached
def _add(vector: Descriptor) -> Primitive:
    arguments = [engine(), _BINARY_ADD, vector, vector, vector]
    return Primitive("binary", [Role.SRC, Role.SRC_1], [Role.DST], arguments)
