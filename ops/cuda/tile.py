"""A tile of tile.cuh, and how each operand is accessed in it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from math import gcd, prod
from typing import NamedTuple

from .layout import Layout, Operand, ceil_divide
from .source import working_dtype

WARP = 32
RUN_AXES = 3
"""How many of the innermost axes a run may span."""
SECTOR_BYTES = 32
WHOLE, REPEATED, STILL, TURNED, SUMMED, PARTIAL, UNWANTED, STRETCHES, STREAMED = (1 << k for k in range(9))
"""The `Access` flags of tile.cuh."""
_TERMS_EACH = 6
"""Threads share a sum while each has this many terms: fewer would cost more in shuffles than in adds."""


class Loop(NamedTuple):
    length: int = 1
    stride: int = 1


class Sums(NamedTuple):
    """An output's sums in one tile. Loops are over positions in a run."""

    near: Loop
    far: Loop
    rows_kept: int
    """These three count the sums, and the next three the terms of each."""
    inner: Loop
    outer: Loop
    rows_summed: int

    @property
    def number(self) -> int:
        return self.near.length * self.far.length * self.rows_kept

    @property
    def sharers(self) -> int:
        """The threads that split the inner loop of one sum: a power of two."""
        terms = self.inner.length * self.outer.length * self.rows_summed
        return 1 << max(min(WARP, self.inner.length, terms // _TERMS_EACH), 1).bit_length() - 1


@dataclass(frozen=True)
class Tile:
    layout: Layout
    top: int
    length: int
    """A run covers `length` of axis `top`, and all of the axes inside it."""
    row_axis: int
    rows: int
    step_axis: int
    sharers: int
    """The blocks that share the tiles along `step_axis`."""
    in_turn: bool = False
    """Whether they take those tiles in turn, rather than a stretch each."""

    @cached_property
    def extents(self) -> list[int]:
        sizes = self.layout.sizes
        extents = [*sizes[: self.top], self.length] + [1] * (len(sizes) - self.top - 1)
        extents[self.row_axis] *= self.rows
        return extents

    @cached_property
    def run(self) -> int:
        return prod(self.layout.sizes[: self.top]) * self.length

    @cached_property
    def grid(self) -> list[int]:
        """The number of blocks along each axis."""
        grid = list(map(ceil_divide, self.layout.sizes, self.extents))
        grid[self.step_axis] = self.sharers
        return grid

    @cached_property
    def steps(self) -> int:
        return ceil_divide(self.layout.sizes[self.step_axis], self.extents[self.step_axis] * self.sharers)

    @property
    def fewer_steps(self) -> int:
        """Those of the blocks that reach the end early."""
        tiles = ceil_divide(self.layout.sizes[self.step_axis], self.extents[self.step_axis])
        return self.steps - 1 if self.in_turn else tiles % self.steps

    @cached_property
    def phase(self) -> tuple[int, ...]:
        """Where packs begin: as suits the most operands. Outputs win a tie, since stores cannot be cached."""
        phases = Counter(filter(None, map(self._phases.get, reversed(self.layout.operands))))
        # In a very short run, shifted packs would be mostly masked.
        if not phases or self.run < 2 * self.layout.pack:
            return (0,) * (2 + len(self.grid))
        return phases.most_common(1)[0][0]

    @cached_property
    def lanes(self) -> int:
        """The threads of a row."""
        (start, *moves), pack = self.phase, self.layout.pack
        spacing = gcd(pack, *moves)
        return ceil_divide(self.run + start % spacing + pack - spacing, pack)

    @property
    def is_ragged(self) -> bool:
        """Whether the packs at the ends of its runs are masked in part."""
        return any(self.phase) or self.run % self.layout.pack != 0

    @property
    def warps(self) -> int:
        return ceil_divide(self.rows * self.lanes, WARP)

    @cached_property
    def accesses(self) -> list[int]:
        return [*map(self._reading, self.layout.inputs), *map(self._writing, self.layout.outputs)]

    def moves(self, strides: Sequence[int]) -> list[int]:
        """How far something with these strides moves with the row, the step, and the block on each axis."""
        blocks = [stride * extent for stride, extent in zip(strides, self.extents, strict=True)]
        step = blocks[self.step_axis] * (self.sharers if self.in_turn else 1)
        blocks[self.step_axis] *= 1 if self.in_turn else self.steps
        return [
            strides[self.row_axis] * (self.rows > 1),
            step,
            *(move * (count > 1) for move, count in zip(blocks, self.grid, strict=True)),
        ]

    def splits(self, output: Operand) -> int:
        """Among how many blocks each sum of `output` is shared."""
        return prod(blocks for blocks, stride in zip(self.grid, output.strides, strict=True) if not stride)

    def partial_bytes(self, output: Operand) -> int:
        """The size of the partial sums that a further launch has to add up."""
        if not output.wanted or self.splits(output) == 1:
            return 0
        return self.splits(output) * self.layout.bytes_of(output, working_dtype(output.dtype))

    def sums(self, output: Operand) -> Sums:
        kept, summed, stride = list[Loop](), list[Loop](), 1
        for is_kept, axes in groupby(range(self.top + 1), key=lambda axis: output.strides[axis] != 0):
            length = prod(self.extents[axis] for axis in axes)
            (kept if is_kept else summed).append(Loop(length, stride))
            stride *= length
        # Where a whole run goes to one sum, each thread first adds up its own pack.
        summed = sorted(summed, reverse=True) if kept else [Loop(self.lanes, 1)]
        (near, far, *_), (inner, outer, *_) = ([*loops, Loop(), Loop()] for loops in (kept, summed))
        rows_kept = self.rows if output.strides[self.row_axis] else 1
        return Sums(near, far, rows_kept, inner, outer, self.rows // rows_kept)

    @cached_property
    def _phases(self) -> dict[Operand, tuple[int, ...] | None]:
        return {operand: self._phase_of(operand) for operand in set(self.layout.operands)}

    def _phase_of(self, operand: Operand) -> tuple[int, ...] | None:
        """How many elements past an aligned address its runs begin: at first, and more for each move."""
        itemsize, sizes = operand.dtype.itemsize, self.layout.sizes
        if any(operand.strides[axis] != itemsize * prod(sizes[:axis]) for axis in range(self.top + 1)):
            return None
        offsets = (operand.misalignment, *self.moves(operand.strides))
        start, row, step, *blocks = (offset // itemsize % self.layout.pack for offset in offsets)
        return None if step and self.steps > 1 else (start, row, *blocks)

    def _following(self, operand: Operand) -> int:
        repeated = not any(operand.strides[: self.top + 1])
        return REPEATED * repeated | STILL * (not operand.strides[self.step_axis])

    def _reading(self, operand: Operand) -> int:
        along, across = abs(operand.strides[0]), abs(operand.strides[self.row_axis])
        axes = zip(operand.strides, self.extents, self.layout.sizes, strict=True)
        streamed = STREAMED * all(stride or extent == size for stride, extent, size in axes)
        is_turned = self.top == 0 and self.rows > 1 and 0 < across < min(along, SECTOR_BYTES)
        if is_turned and operand.strides[self.step_axis]:
            return streamed | TURNED | WHOLE * self._has_packs_of_rows(operand)
        return streamed | self._following(operand) | WHOLE * (self._phases[operand] == self.phase)

    def _writing(self, operand: Operand) -> int:
        if not operand.wanted:
            return UNWANTED
        if all(operand.strides):
            return WHOLE * (self._phases[operand] == self.phase)
        stretches = self.top == self.rows == 1 and not operand.strides[0] and operand.strides[1] != 0
        return (
            SUMMED | self._following(operand) | PARTIAL * (self.splits(operand) > 1) | STRETCHES * stretches
        )

    def _has_packs_of_rows(self, operand: Operand) -> bool:
        layout, axis = self.layout, self.row_axis
        across = operand._replace(strides=operand.strides[axis:] + operand.strides[:axis])
        in_packs = not (self.rows % layout.pack or layout.sizes[axis] % layout.pack)
        return in_packs and layout.has_whole_packs(across, across.strides[1:])
