"""From the shapes and strides of a call's arrays to what it allocates and launches. No GPU is needed."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

import numpy as np

from .broadcasting import Broadcast, Shape
from .flat import flat_walk
from .layout import Layout, Operand, Walk, dense_strides
from .source import Functor, Instantiation
from .tiled import tiled_walk

ADD_UP = Functor("add_up", ("share",), ("share",))
"""The functor of the launches that finish sums."""
LARGE = 1 << 19
"""From this many elements a kernel is compiled for its accesses. Below, a launch costs more than its work."""


class View(NamedTuple):
    """What planning needs to know of an array."""

    shape: Shape
    strides: tuple[int, ...]
    dtype: np.dtype
    misalignment: int = 0
    device: int = 0


class Launch(NamedTuple):
    instantiation: Instantiation
    walk: Walk
    arrays: tuple[int, ...]
    """Positions in the call's arrays: the inputs, the outputs, then the scratch memory."""


@dataclass
class Schedule:
    arrays: int
    """How many inputs and outputs the call has."""
    is_large: bool
    scratch_bytes: list[int] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)

    def add(self, functor: Functor, layout: Layout, arrays: Sequence[int]) -> None:
        layout, arrays = layout.merged(), list(arrays)
        walk = flat_walk(layout)
        walk, partials = (walk, {}) if walk else tiled_walk(layout)
        further = []
        for number, partial in partials.items():
            output, scratch = len(layout.inputs) + number, self.arrays + len(self.scratch_bytes)
            self.scratch_bytes.append(partial.nbytes)
            further.append((partial.layout, (scratch, arrays[output])))
            arrays[output] = scratch
        accesses = walk.accesses if self.is_large else ()
        instantiation = Instantiation(functor, layout.dtypes, walk.structure, walk.rank, accesses)
        self.launches.append(Launch(instantiation, walk, tuple(arrays)))
        for shares, shares_and_totals in further:
            self.add(ADD_UP, shares, shares_and_totals)


def axis_order(frame: Broadcast, views: Sequence[View]) -> list[int]:
    """The axes, innermost first: as all full-size `views` have them, or row-major if they disagree."""
    row_major = list(reversed(range(len(frame.shape))))
    moving = [axis for axis in row_major if frame.shape[axis] > 1]
    orders = set()
    for view in views:
        strides = _aligned_strides(frame, view)
        if all(strides[axis] for axis in moving):
            orders.add(tuple(sorted(moving, key=lambda axis: abs(strides[axis]))))
    if len(orders) != 1:
        return row_major
    return [*orders.pop(), *(axis for axis in row_major if axis not in moving)]


def new_view(frame: Broadcast, order: Sequence[int], shape: Shape, dtype: np.dtype) -> View:
    """A dense array of `shape` with its axes in `order`."""
    aligned = frame.align(shape)
    by_axis = dict(zip(order, dense_strides([aligned[axis] for axis in order], dtype.itemsize), strict=True))
    first = frame.first_axis(len(shape))
    strides = tuple(by_axis.get(first + axis, 0) for axis in range(len(shape)))
    return View(shape, strides, dtype)


def schedule(
    functor: Functor,
    frame: Broadcast,
    order: Sequence[int],
    inputs: Sequence[View],
    outputs: Sequence[View],
    wanted: Sequence[bool],
) -> Schedule:
    """The launches that apply `functor` over `frame`. Outputs smaller than the frame get sums."""

    def operand(view: View, is_wanted: bool = True) -> Operand:
        strides = _aligned_strides(frame, view)
        return Operand(view.dtype, tuple(strides[a] * is_wanted for a in order), view.misalignment, is_wanted)

    result = Schedule(len(inputs) + len(outputs), prod(frame.shape) >= LARGE)
    if 0 not in frame.shape and any(wanted):
        sizes = tuple(frame.shape[axis] for axis in order)
        layout = Layout(sizes, tuple(map(operand, inputs)), tuple(map(operand, outputs, wanted)))
        result.add(functor, layout, range(result.arrays))
    return result


def _aligned_strides(frame: Broadcast, view: View) -> tuple[int, ...]:
    strides = tuple(stride * (size != 1) for size, stride in zip(view.shape, view.strides, strict=True))
    return frame.align(strides, fill=0)
