"""The output shapes of reshape2 and flatten_contiguous_range."""

from math import prod
from numbers import Integral
from typing import Any

from optest import UsageError

Shape = tuple[int, ...]
MAX_RANK = 63
"""NumPy and CuPy allow 64 axes, and XShape has one more than the input."""


def requested_shape(x_shape: Shape, shape: Any) -> Shape:
    """`shape` with each 0 and its -1 filled in."""
    asked = _integers(shape)
    problem = f"reshape2 cannot give x of shape {x_shape} the shape {asked}"
    if asked.count(-1) > 1 or min(asked, default=0) < -1:
        raise UsageError(f"{problem}: one size may be -1, and no other may be negative.")
    size = prod(x_shape)
    if size and 0 in asked[len(x_shape) :]:
        raise UsageError(f"{problem}: a 0 copies a size of x, which has only {len(x_shape)} axes.")
    sizes = [x_shape[axis] if n == 0 and axis < len(x_shape) else n for axis, n in enumerate(asked)]
    if -1 in sizes:
        # Where a copied size is 0, the other sizes of x say what is left.
        known = prod(n for n in sizes if n > 0)
        left = prod(n for n in x_shape if n) if 0 in sizes else size
        if left % known:
            raise UsageError(f"{problem}: {left} elements do not divide by {known}.")
        sizes[sizes.index(-1)] = left // known
    if prod(sizes) != size:
        raise UsageError(f"{problem}: that has {prod(sizes)} elements, and x has {size}.")
    return tuple(sizes)


def flattened_shape(x_shape: Shape, start_axis: int, stop_axis: int) -> Shape:
    if not x_shape:
        return (1,)
    rank = len(x_shape)
    for name, axis in (("start_axis", start_axis), ("stop_axis", stop_axis)):
        if not isinstance(axis, Integral) or not -rank <= axis < rank:
            raise UsageError(
                f"flatten_contiguous_range needs {name} to be an integer from {-rank} to {rank - 1} "
                f"for x of shape {x_shape}, but {name}={axis!r}."
            )
    start, stop = start_axis % rank, stop_axis % rank + 1
    if start >= stop:
        raise UsageError(
            f"flatten_contiguous_range needs start_axis={start_axis} not to come after stop_axis={stop_axis} "
            f"for x of shape {x_shape}."
        )
    return (*x_shape[:start], prod(x_shape[start:stop]), *x_shape[stop:])


def _integers(shape: Any) -> list[int]:
    is_list = isinstance(shape, tuple | list) or getattr(shape, "ndim", 0) == 1
    if is_list and len(shape) > MAX_RANK:
        raise UsageError(f"reshape2 takes at most {MAX_RANK} sizes, but shape has {len(shape)}.")
    if is_list:
        listed = shape.tolist() if hasattr(shape, "tolist") else shape
        sizes = [size.item() if getattr(size, "size", 0) == 1 else size for size in listed]
        if all(type(size) is int for size in sizes):
            return sizes
    raise UsageError(f"reshape2 needs shape to be a list or an array of integers, but shape={shape!r}.")
