"""Finds the axes along which a function's slices are independent, so that they can be probed at once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .arrays import Array, beside, namespace
from .differences import Forward

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Structure:
    """An input cut into parts, each of which reaches only its own part of the outputs."""

    shape: Shape
    axes: Shape
    output_shapes: Sequence[Shape]
    output_axes: Sequence[Shape | None]
    """For each output, its axis for each of `axes`; None if the input does not reach it."""

    def rows(self, array: Array) -> Array:
        """An array of the input's shape, with a row for each part."""
        return _rows(array, self.axes)

    def unrows(self, rows: Array) -> Array:
        order = [*self.axes, *(axis for axis in range(len(self.shape)) if axis not in self.axes)]
        array = rows.reshape([self.shape[axis] for axis in order])
        return (
            array
            if order == sorted(order)
            else namespace(rows).moveaxis(array, tuple(range(len(self.axes))), self.axes)
        )

    def sum_by_part(self, terms: Array) -> Array:
        """Add up a flat vector with one term for each output element. The result may be a view of it."""
        pieces = zip(split(terms, self.output_shapes), self.output_axes, strict=True)
        totals = [row_totals(_rows(piece, axes)) for piece, axes in pieces if axes is not None]
        return sum(totals[1:], totals[0])


def row_totals(rows: Array) -> Array:
    """A view, if each row has one element."""
    return rows[:, 0] if rows.shape[1] == 1 else rows.sum(1)


def _rows(array: Array, axes: Shape) -> Array:
    parts, leading = math.prod(array.shape[axis] for axis in axes), tuple(range(len(axes)))
    return (array if axes == leading else namespace(array).moveaxis(array, axes, leading)).reshape(parts, -1)


def whole(shape: Shape, output_shapes: Sequence[Shape]) -> Structure:
    """All of the input as one part, which is right for any function."""
    return Structure(shape, (), output_shapes, [()] * len(output_shapes))


def split(vector: Array, shapes: Sequence[Shape]) -> list[Array]:
    pieces, start = [], 0
    for shape in shapes:
        size = math.prod(shape)
        pieces.append(vector[start : start + size].reshape(shape))
        start += size
    return pieces


def find_structure(forward: Forward, x: Array, output_shapes: Sequence[Shape], move: Array) -> Structure:
    """Move the slices of each axis by the bits of their index, and see which outputs change.

    Any two slices differ in some bit, so a link between them cannot go unseen.
    """

    def along(axis: int, flags: np.ndarray, array: Array) -> Array:
        return beside(flags.reshape([-1 if a == axis else 1 for a in range(array.ndim)]), array)

    base = forward(x)
    defined = namespace(base).isfinite(base)
    reached = [False] * len(output_shapes)
    matches: dict[int, list[set[int]]] = {}
    for axis, length in enumerate(x.shape):
        candidates = [{a for a, n in enumerate(shape) if n == length} for shape in output_shapes]
        index = np.arange(length)
        halves = [(index >> bit) & 1 == side for bit in range((length - 1).bit_length()) for side in (0, 1)]
        for chosen in halves:
            changes = split((forward(x + move * along(axis, chosen, x)) != base) & defined, output_shapes)
            for k, changed in enumerate(changes):
                reached[k] |= bool(changed.any())
                candidates[k] = {a for a in candidates[k] if not (changed & along(a, ~chosen, changed)).any()}
            if any(hit and not left for hit, left in zip(reached, candidates, strict=True)):
                break
        else:
            if halves:
                matches[axis] = candidates
    if not any(reached):
        return whole(tuple(x.shape), output_shapes)
    axes: list[int] = []
    taken: list[list[int]] = [[] for _ in output_shapes]
    for axis, candidates in matches.items():
        free = [left - set(used) for left, used in zip(candidates, taken, strict=True)]
        if all(left or not hit for left, hit in zip(free, reached, strict=True)):
            axes.append(axis)
            for used, left in zip(taken, free, strict=True):
                used.append(min(left, default=-1))
    output_axes = [tuple(used) if hit else None for used, hit in zip(taken, reached, strict=True)]
    return Structure(tuple(x.shape), tuple(axes), output_shapes, output_axes)
