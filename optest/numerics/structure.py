"""Finds the axes along which a function's slices are independent, so that they can be probed at once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .differences import Forward


@dataclass(frozen=True)
class Structure:
    """An input cut into parts, each of which reaches only its own part of the outputs."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]
    output_shapes: Sequence[tuple[int, ...]]
    output_axes: Sequence[tuple[int, ...] | None]
    """For each output, its axis for each of `axes`; None if the input does not reach it."""

    @cached_property
    def members(self) -> np.ndarray:
        """The flat index of every element, in a row for each part."""
        indices = np.arange(math.prod(self.shape)).reshape(self.shape)
        parts = math.prod(self.shape[axis] for axis in self.axes)
        return np.moveaxis(indices, self.axes, range(len(self.axes))).reshape(parts, -1)

    def sum_by_part(self, terms: np.ndarray) -> np.ndarray:
        """Add up a flat vector with one term for each output element."""
        if not self.axes:
            return terms.sum(keepdims=True)
        total = np.zeros([self.shape[axis] for axis in self.axes])
        for piece, axes in zip(split(terms, self.output_shapes), self.output_axes, strict=True):
            if axes is not None:
                kept = len(axes)
                total += np.moveaxis(piece, axes, range(kept)).sum(axis=tuple(range(kept, piece.ndim)))
        return total.reshape(-1)


def whole(shape: tuple[int, ...], output_shapes: Sequence[tuple[int, ...]]) -> Structure:
    """All of the input as one part, which is right for any function."""
    return Structure(shape, (), output_shapes, [()] * len(output_shapes))


def split(vector: np.ndarray, shapes: Sequence[tuple[int, ...]]) -> list[np.ndarray]:
    pieces, start = [], 0
    for shape in shapes:
        size = math.prod(shape)
        pieces.append(vector[start : start + size].reshape(shape))
        start += size
    return pieces


def find_structure(
    forward: Forward, x: np.ndarray, output_shapes: Sequence[tuple[int, ...]], move: np.ndarray
) -> Structure:
    """Move the slices of each axis by the bits of their index, and see which outputs change.

    Any two slices differ in some bit, so a link between them cannot go unseen.
    """
    base = forward(x)
    defined = np.isfinite(base)
    reached = [False] * len(output_shapes)
    matches: dict[int, list[set[int]]] = {}
    for axis, length in enumerate(x.shape):
        candidates = [{a for a, n in enumerate(shape) if n == length} for shape in output_shapes]
        index = np.arange(length)
        halves = [(index >> bit) & 1 == side for bit in range((length - 1).bit_length()) for side in (0, 1)]
        for chosen in halves:
            mask = chosen.reshape([-1 if a == axis else 1 for a in range(x.ndim)])
            changes = split((forward(x + move * mask) != base) & defined, output_shapes)
            for k, changed in enumerate(changes):
                reached[k] |= bool(changed.any())
                candidates[k] = {a for a in candidates[k] if not changed.compress(~chosen, axis=a).any()}
            if any(hit and not left for hit, left in zip(reached, candidates, strict=True)):
                break
        else:
            if halves:
                matches[axis] = candidates
    if not any(reached):
        return whole(x.shape, output_shapes)
    axes: list[int] = []
    taken: list[list[int]] = [[] for _ in output_shapes]
    for axis, candidates in matches.items():
        free = [left - set(used) for left, used in zip(candidates, taken, strict=True)]
        if all(left or not hit for left, hit in zip(free, reached, strict=True)):
            axes.append(axis)
            for used, left in zip(taken, free, strict=True):
                used.append(min(left, default=-1))
    output_axes = [tuple(used) if hit else None for used, hit in zip(taken, reached, strict=True)]
    return Structure(x.shape, tuple(axes), output_shapes, output_axes)
