"""How operands of different shapes line up. The NumPy kernels and the CUDA engine share these rules."""

from collections.abc import Mapping
from numbers import Integral
from typing import NamedTuple

from optest import UsageError

Shape = tuple[int, ...]


class Broadcast(NamedTuple):
    shape: Shape
    """Of the result."""
    axis: int

    def align(self, values: tuple[int, ...], fill: int = 1) -> tuple[int, ...]:
        """An operand's shape or strides, with one value for each axis of the result."""
        before = self.first_axis(len(values))
        return ((fill,) * before + values + (fill,) * len(self.shape))[: len(self.shape)]

    def first_axis(self, rank: int) -> int:
        """The axis of the result at which an operand of this rank starts."""
        missing = len(self.shape) - rank
        return self.axis if missing and self.axis >= 0 else missing


def broadcast(name: str, shapes: Mapping[str, Shape], axis: int) -> Broadcast:
    """Line up `shapes`: at their ends if `axis` is -1, otherwise those of lower rank from `axis` on."""
    rank = max(map(len, shapes.values()))
    if not -1 <= checked_axis(name, axis) <= rank:
        raise UsageError(f"{name} needs axis to be from -1 to {rank}, but axis={axis!r}.")
    frame = Broadcast((1,) * rank, int(axis))
    sizes = [set(column) - {1} for column in zip(*map(frame.align, shapes.values()), strict=True)]
    overhang = {size for shape in shapes.values() for size in shape[rank - frame.first_axis(len(shape)) :]}
    if overhang - {1} or any(len(column) > 1 for column in sizes):
        operands = " and ".join(f"{operand} of shape {shape}" for operand, shape in shapes.items())
        raise UsageError(f"{name} cannot broadcast {operands} with axis={axis}.")
    return frame._replace(shape=tuple(column.pop() if column else 1 for column in sizes))


def checked_axis(name: str, axis: object) -> int:
    if not isinstance(axis, Integral):
        raise UsageError(f"{name} needs axis to be an integer, but axis={axis!r}.")
    return int(axis)
