"""Checks the arguments of a convolution and works out its sizes, for the kernels of every place."""

import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from optest import UsageError

Array = Any
Pair = tuple[int, int]
Shape = tuple[int, ...]

DTYPES = tuple(np.dtype(dtype) for dtype in (np.float64, np.float32, np.float16, ml_dtypes.bfloat16))
ATTRS: dict[str, Any] = {
    "strides": (1, 1),
    "paddings": (0, 0),
    "padding_algorithm": "EXPLICIT",
    "dilations": (1, 1),
    "groups": 1,
    "data_format": "NCHW",
    "exhaustive_search": False,
    "fuse_relu_before_depthwise_conv": False,
    "allow_tf32": False,
}
LARGEST_STEP = 65535
"""Of a stride, a dilation or a padding."""


class Geometry(NamedTuple):
    """One valid convolution. Shapes are in NCHW order whatever the data format; pairs are (height, width)."""

    dtype: np.dtype
    input_shape: Shape
    filter_shape: Shape
    output_shape: Shape
    strides: Pair
    dilations: Pair
    pad_before: Pair
    pad_after: Pair
    groups: int
    channels_last: bool
    fuse_relu: bool
    exhaustive_search: bool
    allow_tf32: bool

    @property
    def is_empty(self) -> bool:
        """Whether there is nothing to multiply, so that every result is empty or zero."""
        return 0 in self.input_shape or 0 in self.filter_shape

    def stored(self, shape: Shape) -> Shape:
        """An NCHW shape in the order of the data format."""
        return (shape[0], shape[2], shape[3], shape[1]) if self.channels_last else shape


_CACHE_SIZE = 4096
_cache: dict[tuple[Any, ...], Geometry] = {}


def conv_geometry(op_type: str, input: Array, filter: Array, attrs: Mapping[str, Any]) -> Geometry:
    """The geometry of a call, or a `UsageError` that names the bad argument. Missing attributes default."""
    arrays = (input.shape, input.dtype, filter.shape, filter.dtype)
    key = (arrays, attrs_key(attrs))
    geometry = _cache.get(key)
    if geometry is None:
        if len(_cache) >= _CACHE_SIZE:
            _cache.clear()
        geometry = _cache[key] = _geometry(op_type, *arrays, _Attributes(op_type, attrs))
    return geometry


def attrs_key(attrs: object) -> object:
    """A cheap cache key that takes lists, and tells a stride of 1 from one of 1.0, which is an error."""
    try:
        return pickle.dumps(attrs)
    except (pickle.PicklingError, TypeError, AttributeError):
        return object()


def check_like(op_type: str, name: str, array: Array, shape: Shape, dtype: np.dtype) -> None:
    """Raise a `UsageError` unless the cotangent `name` has this shape and dtype."""
    if array.shape != shape or array.dtype != dtype:
        raise UsageError(
            f"{op_type} needs {name} to be {dtype} of shape {shape}, "
            f"but it is {array.dtype} of shape {array.shape}."
        )


def _geometry(
    op_type: str,
    input_shape: Shape,
    dtype: np.dtype,
    filter_shape: Shape,
    filter_dtype: np.dtype,
    attrs: "_Attributes",
) -> Geometry:
    _check_arrays(op_type, input_shape, dtype, filter_shape, filter_dtype)
    data_format = attrs.choice("data_format", "NCHW", "NHWC", "AnyLayout")
    if data_format == "NHWC":
        input_shape = (input_shape[0], input_shape[3], input_shape[1], input_shape[2])
    groups = attrs.count("groups")
    _check_channels(op_type, input_shape[1], filter_shape, groups, data_format)

    strides, dilations = attrs.integers("strides", 1, 2), attrs.integers("dilations", 1, 2)
    algorithm = attrs.choice("padding_algorithm", "EXPLICIT", "SAME", "VALID")
    sizes, windows = input_shape[2:], filter_shape[2:]
    pads = [(0, 0), (0, 0)]
    if algorithm == "SAME":
        dilations = (1, 1)
        pads = list(map(_same_padding, sizes, windows, strides))
    elif algorithm == "EXPLICIT":
        given = attrs.integers("paddings", 0, 2, 4)
        pads = [(pad, pad) for pad in given] if len(given) == 2 else [given[:2], given[2:]]

    output_shape = [input_shape[0], filter_shape[0]]
    for axis, name in enumerate(("height", "width")):
        padded, reach = sizes[axis] + sum(pads[axis]), (windows[axis] - 1) * dilations[axis] + 1
        if padded < reach and algorithm != "SAME":
            raise UsageError(
                f"{op_type} has no output: filter of shape {filter_shape} with dilations={list(dilations)} "
                f"spans a {name} of {reach}, but that of input is {padded} with its paddings."
            )
        output_shape.append((padded - reach) // strides[axis] + 1 if padded >= reach else 0)
    before, after = zip(*pads, strict=True)
    return Geometry(
        dtype,
        input_shape,
        filter_shape,
        tuple(output_shape),
        strides,
        dilations,
        before,
        after,
        groups,
        channels_last=data_format == "NHWC",
        fuse_relu=attrs.flag("fuse_relu_before_depthwise_conv"),
        exhaustive_search=attrs.flag("exhaustive_search"),
        allow_tf32=attrs.flag("allow_tf32"),
    )


def _same_padding(size: int, window: int, stride: int) -> Pair:
    total = max((-(-size // stride) - 1) * stride + window - size, 0)
    return total // 2, total - total // 2


def _check_arrays(
    op_type: str, input_shape: Shape, dtype: np.dtype, filter_shape: Shape, filter_dtype: np.dtype
) -> None:
    if dtype not in DTYPES:
        raise UsageError(
            f"{op_type} takes input in float64, float32, float16 or bfloat16, but its dtype is {dtype}."
        )
    if filter_dtype != dtype:
        raise UsageError(
            f"{op_type} needs filter in the dtype of input, {dtype}, but its dtype is {filter_dtype}."
        )
    for name, shape in (("input", input_shape), ("filter", filter_shape)):
        if len(shape) != 4:
            raise UsageError(f"{op_type} needs {name} to have 4 dimensions, but its shape is {shape}.")
    if 0 in filter_shape[2:]:
        raise UsageError(
            f"{op_type} needs filter to be at least 1 high and 1 wide, but its shape is {filter_shape}."
        )


def _check_channels(op_type: str, channels: int, filter_shape: Shape, groups: int, data_format: str) -> None:
    if filter_shape[1] * groups != channels:
        raise UsageError(
            f"{op_type} got input with {channels} channels (data_format={data_format!r}), but filter of "
            f"shape {filter_shape} with groups={groups} takes {filter_shape[1] * groups}. "
            "A filter is [out, in/groups, height, width] in every data format."
        )
    if filter_shape[0] % groups:
        raise UsageError(
            f"{op_type} needs groups={groups} to divide the {filter_shape[0]} output channels "
            f"of filter, whose shape is {filter_shape}."
        )


class _Attributes:
    """Reads each attribute as the kind of value that it must be."""

    def __init__(self, op_type: str, given: Mapping[str, Any]) -> None:
        for name in given:
            if name not in ATTRS:
                raise UsageError(f"{op_type} has no attribute {name!r}. Choose from: {', '.join(ATTRS)}.")
        self.op_type, self.values = op_type, {**ATTRS, **given}

    def choice(self, name: str, *choices: str) -> str:
        value = self.values[name]
        if not isinstance(value, str) or value not in choices:
            raise self._error(name, f"one of {', '.join(map(repr, choices))}")
        return value

    def flag(self, name: str) -> bool:
        value = self.values[name]
        if not isinstance(value, int | np.bool_) or value not in (0, 1):
            raise self._error(name, "True or False")
        return bool(value)

    def count(self, name: str) -> int:
        if not _is_integer(self.values[name], 1):
            raise self._error(name, "an integer of at least 1")
        return int(self.values[name])

    def integers(self, name: str, lowest: int, *lengths: int) -> Any:
        value = self.values[name]
        items = value.tolist() if isinstance(value, np.ndarray) else value
        fits = isinstance(items, list | tuple) and len(items) in lengths
        if not fits or not all(_is_integer(item, lowest) and item <= LARGEST_STEP for item in items):
            raise self._error(
                name, f"{' or '.join(map(str, lengths))} integers from {lowest} to {LARGEST_STEP}"
            )
        return tuple(map(int, items))

    def _error(self, name: str, wanted: str) -> UsageError:
        return UsageError(
            f"{self.op_type} needs {name} to be {wanted}, but got {name}={self.values[name]!r}."
        )


def _is_integer(value: Any, lowest: int) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and bool(value >= lowest)
