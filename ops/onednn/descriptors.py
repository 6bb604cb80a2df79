"""Memory descriptors: where each element of an array lies in its buffer."""

import ctypes
import re
from collections.abc import Sequence
from functools import cache, cached_property, lru_cache
from itertools import count, takewhile
from math import prod
from string import ascii_lowercase
from typing import Any
from weakref import WeakValueDictionary

import ml_dtypes
import numpy as np

from optest import Unsupported, UsageError

from .library import Handle, InvalidArguments, api

Shape = tuple[int, ...]

MAX_RANK = 12
DATA_TYPES = {
    np.dtype(np.float16): 1,
    np.dtype(ml_dtypes.bfloat16): 2,
    np.dtype(np.float32): 3,
    np.dtype(np.int32): 4,
    np.dtype(np.int8): 5,
    np.dtype(np.uint8): 6,
    np.dtype(np.float64): 7,
}
_DTYPES = {code: dtype for dtype, code in DATA_TYPES.items()}
_ANY_FORMAT = 1
# Values of dnnl_query_t.
_STRIDES, _RANK, _DIMS, _DATA_TYPE, _BLOCK_COUNT, _BLOCK_SIZES, _BLOCK_AXES = 14, 256, 257, 258, 263, 264, 265
# By rank, the letter of each axis in a format's name. Other ranks use a, b, c and so on, as oneDNN does.
_AXIS_LETTERS = {2: "nc", 3: "ncw", 4: "nchw", 5: "ncdhw"}

Dims = ctypes.c_int64 * MAX_RANK


class Descriptor:
    """A shape, a dtype and a format. Equal descriptors are one object, so they compare and hash quickly."""

    def __init__(self, handle: Handle) -> None:
        self.handle = handle
        rank, blocks = _query_number(handle, _RANK), _query_number(handle, _BLOCK_COUNT)
        self.shape = _query_dims(handle, _DIMS, rank)
        self.dtype = _DTYPES[_query_number(handle, _DATA_TYPE)]
        self.strides = _query_dims(handle, _STRIDES, rank)
        """In elements; along a blocked axis, from one block to the next."""
        self.blocks = tuple(
            zip(*(_query_dims(handle, what, blocks) for what in (_BLOCK_AXES, _BLOCK_SIZES)), strict=True)
        )
        """The axis and the size of each block, the outermost first."""
        self.nbytes: int = api().memory_desc_get_size(handle)

    @cached_property
    def placement(self) -> tuple[Any, ...]:
        """Equal for descriptors that put each element at one offset, as nchw and nhwc do for 1x1 images."""
        steps = [stride * (size > 1) for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.shape, self.dtype, self.blocks, steps

    @cached_property
    def is_dense(self) -> bool:
        """Whether the array owns all of its buffer: there are no gaps, except to fill a block."""
        return bool(self.blocks) or self.placement == ordered(self.shape, self.dtype, self.order).placement

    @cached_property
    def is_row_major(self) -> bool:
        return self.placement == self.row_major().placement

    @cached_property
    def order(self) -> Shape:
        """The axes, from the slowest to the fastest."""
        return tuple(sorted(range(len(self.shape)), key=lambda a: (-self.strides[a], self.shape[a] == 1)))

    @cached_property
    def format(self) -> str:
        """The format's name, such as "nchw" or "nChw8c"; "strided" if there are gaps."""
        letters = _axis_letters(len(self.shape))
        if self.is_row_major:
            return letters
        if not self.is_dense:
            return "strided"
        blocked = {axis for axis, _ in self.blocks}
        outer = [letters[axis].upper() if axis in blocked else letters[axis] for axis in self.order]
        return "".join(outer + [f"{size}{letters[axis]}" for axis, size in self.blocks])

    def row_major(self) -> "Descriptor":
        return row_major(self.shape, self.dtype)


_KNOWN: WeakValueDictionary[tuple[Any, ...], Descriptor] = WeakValueDictionary()


def describe(create: str, *arguments: Any) -> Descriptor:
    """The descriptor that the oneDNN function `create` makes."""
    made = Descriptor(Handle("memory_desc", create, *arguments))
    return _KNOWN.setdefault((made.shape, made.dtype, made.strides, made.blocks, made.nbytes), made)


def any_format(shape: Shape, dtype: np.dtype) -> Handle:
    """A placeholder that lets a primitive choose the format."""
    arguments = len(shape), Dims(*shape), DATA_TYPES[dtype], _ANY_FORMAT
    return Handle("memory_desc", "memory_desc_create_with_tag", *arguments)


@lru_cache(maxsize=1024)
def row_major(shape: Shape, dtype: np.dtype) -> Descriptor:
    """oneDNN has no 0-d arrays: one of them is described as a single element."""
    return ordered(shape or (1,), dtype, tuple(range(len(shape) or 1)))


@lru_cache(maxsize=1024)
def ordered(shape: Shape, dtype: np.dtype, order: Shape) -> Descriptor:
    """A dense array without blocks, whose axes run from the slowest to the fastest in `order`."""
    sizes = [max(shape[axis], 1) for axis in order]
    return _strided(shape, dtype, [prod(sizes[order.index(axis) + 1 :]) for axis in range(len(shape))])


@lru_cache(maxsize=1024)
def of_numpy(shape: Shape, dtype: np.dtype, byte_strides: Shape) -> Descriptor | None:
    """The descriptor of a NumPy view, or None if it is reversed, broadcast or overlapping."""
    dense = row_major(shape, dtype)
    if 0 in shape:
        return dense
    strides, reach = list(dense.strides), 1
    for axis in sorted(range(len(shape)), key=byte_strides.__getitem__):
        if shape[axis] > 1:
            strides[axis], remainder = divmod(byte_strides[axis], dtype.itemsize)
            if remainder or strides[axis] < reach:
                return None
            reach = strides[axis] * shape[axis]
    if tuple(strides) == dense.strides:
        return dense
    # NumPy leaves any stride on an axis of size 1, but oneDNN counts it in the size of the buffer.
    return _strided(shape, dtype, [reach if n == 1 else s for n, s in zip(shape, strides, strict=True)])


@lru_cache(maxsize=1024)
def of_format(shape: Shape, dtype: np.dtype, format: str) -> Descriptor:
    """The descriptor of an array in the format of that name."""
    letters, text = _axis_letters(len(shape)), str(format)
    if sorted(text) == sorted(letters):
        return ordered(shape, dtype, tuple(map(letters.index, text)))
    generic = ascii_lowercase[: len(shape)]
    name = text.translate(str.maketrans(letters + letters.upper(), generic + generic.upper()))
    outer = re.split(r"\d", text)[0].lower()
    if sorted(outer) != sorted(letters) or name not in _format_tags():
        raise UsageError(
            f"oneDNN has no format {format!r} for an array of shape {shape}. A format lists the axes "
            f"{letters!r} from the slowest to the fastest, with any blocks last, as in 'nhwc' or 'nChw8c'."
        )
    tag = _format_tags()[name]
    return describe("memory_desc_create_with_tag", len(shape), Dims(*shape), DATA_TYPES[dtype], tag)


@lru_cache(maxsize=1024)
def transposed(descriptor: Descriptor, axes: Shape) -> Descriptor:
    """The same memory with its axes permuted, as by `numpy.transpose`."""
    destinations = (ctypes.c_int * len(axes))(*map(axes.index, range(len(axes))))
    return describe("memory_desc_permute_axes", descriptor.handle, destinations)


@lru_cache(maxsize=1024)
def reshaped(descriptor: Descriptor, shape: Shape) -> Descriptor | None:
    """The same memory in another shape, or None if the format cannot express that."""
    if descriptor.is_row_major:
        return row_major(shape, descriptor.dtype)
    try:
        return describe("memory_desc_reshape", descriptor.handle, len(shape), Dims(*shape))
    except InvalidArguments:
        return None


def _strided(shape: Shape, dtype: np.dtype, strides: Sequence[int]) -> Descriptor:
    if dtype not in DATA_TYPES:
        raise Unsupported(f"oneDNN has no arrays of {dtype}. It has {', '.join(map(str, DATA_TYPES))}.")
    if len(shape) > MAX_RANK:
        raise Unsupported(f"A oneDNN array has at most {MAX_RANK} dimensions, but the shape is {shape}.")
    arguments = len(shape), Dims(*shape), DATA_TYPES[dtype], Dims(*strides)
    return describe("memory_desc_create_with_strides", *arguments)


@cache
def _format_tags() -> dict[str, int]:
    """Asked of the library, because the numbers differ between its versions."""
    names = (api().fmt_tag2str(tag).decode() for tag in count())
    return {name: tag for tag, name in enumerate(takewhile(lambda name: name != "format_tag_last", names))}


def _axis_letters(rank: int) -> str:
    return _AXIS_LETTERS.get(rank, ascii_lowercase[:rank])


def _query_number(handle: Handle, what: int) -> int:
    result = ctypes.c_int()
    api().memory_desc_query(handle, what, ctypes.byref(result))
    return result.value


def _query_dims(handle: Handle, what: int, length: int) -> Shape:
    result = ctypes.POINTER(ctypes.c_int64)()
    api().memory_desc_query(handle, what, ctypes.byref(result))
    return tuple(result[:length])
