"""Plans a launch of tiled.cuh, the kernel for sums, transposed inputs and strided outputs."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

from .layout import Layout, Operand, Walk, dense_strides, divisor_word, paired
from .source import MIN_RANK, Structure, working_dtype
from .tile import RUN_AXES, SUMMED, WARP, Sums, Tile
from .tiling import choose_tile


class Partial(NamedTuple):
    """Each block's share of an output's sums, kept in memory for a further launch to add up."""

    nbytes: int
    layout: Layout
    """Of that launch: the shares are its input, and the output is its output."""


def tiled_walk(layout: Layout) -> tuple[Walk, dict[int, Partial]]:
    """The walk, and the outputs in whose place it writes partial sums, by their number."""
    tile = choose_tile(layout)
    partials = {i: _partial(tile, o) for i, o in enumerate(layout.outputs) if tile.partial_bytes(o)}
    sums = any(access & SUMMED for access in tile.accesses)
    rank = max(MIN_RANK, len(layout.sizes))
    geometry = _Geometry(tile, rank).words(partials)
    for output in layout.outputs if sums else layout.outputs[:1]:
        geometry += _sum_words(tile.sums(output))
    structure = Structure.SUMMING if sums else Structure.TILED
    accesses = tuple(tile.accesses)
    return Walk(structure, rank, prod(tile.grid), tile.warps * WARP, geometry, accesses), partials


def _partial(tile: Tile, output: Operand) -> Partial:
    kept = [size if stride else 1 for size, stride in zip(tile.layout.sizes, output.strides, strict=True)]
    sizes, dtype = (*kept, tile.splits(output)), working_dtype(output.dtype)
    shares = Operand(dtype, dense_strides(sizes, dtype.itemsize))
    totals = output._replace(strides=(*output.strides, 0))
    return Partial(tile.partial_bytes(output), Layout(sizes, (shares,), (totals,)))


def _sum_words(sums: Sums) -> list[int]:
    """The `Sum` struct of tile.cuh."""
    near, far = sums.near, sums.far
    in_row = near.length * far.length
    return [
        *(paired(sums.number, in_row), paired(near.stride, far.stride - near.stride * near.length)),
        *(divisor_word(in_row), divisor_word(near.length)),
        *(paired(sums.sharers.bit_length() - 1, sums.rows_summed), paired(*sums.outer), paired(*sums.inner)),
    ]


class _Geometry:
    """The `Geometry` struct of tile.cuh, up to its sums."""

    def __init__(self, tile: Tile, rank: int) -> None:
        self.tile, self.layout, self.rank = tile, tile.layout, rank
        self.grid_axes = [axis for axis, blocks in enumerate(tile.grid) if blocks > 1]
        self.periods = [prod(self.layout.sizes[: min(axis, tile.top)]) for axis in range(1, RUN_AXES)]

    def words(self, partials: dict[int, Partial]) -> list[int]:
        tile, layout = self.tile, self.layout
        words = [
            *(paired(tile.warps * WARP, tile.lanes), paired(tile.rows, tile.run)),
            *(paired(len(self.grid_axes), tile.steps), tile.fewer_steps),
            *map(divisor_word, (tile.lanes, tile.rows, *self.periods)),
        ]
        for axis in self.grid_axes:
            words += [tile.grid[axis], divisor_word(tile.grid[axis])]
        words += [0, 0] * (self.rank - len(self.grid_axes))
        words += self._countdown(tile.top, tile.run // tile.length)
        words += self._countdown(tile.row_axis) if tile.rows > 1 else [1, *self._walk([0] * (2 + self.rank))]
        words += self._countdown(tile.step_axis)
        start, row, *blocks = tile.phase
        words += [start, *self._walk([row, 0, *blocks])]
        for number, (operand, access) in enumerate(zip(layout.operands, tile.accesses, strict=True)):
            partial = partials.get(number - len(layout.inputs))
            strides = partial.layout.inputs[0].strides[:-1] if partial else operand.strides
            moves = self._partial_moves(partial) if partial else tile.moves(strides)
            words += [paired(access, strides[0]), paired(*self._jumps(strides))]
            words += [*self._pack_bounds(operand), *self._walk(moves)]
        return words

    def _countdown(self, counted: int, unit: int = 1) -> list[int]:
        """A counter of what is left of an axis."""
        strides = [-unit * (axis == counted) for axis in range(len(self.layout.sizes))]
        return [unit * self.layout.sizes[counted], *self._walk(self.tile.moves(strides))]

    def _jumps(self, strides: Sequence[int]) -> Iterable[int]:
        """How much further than its stride an operand moves where a run goes on to the next axis."""
        for axis in range(1, RUN_AXES):
            yield (
                strides[axis] - strides[axis - 1] * self.layout.sizes[axis - 1]
                if axis <= self.tile.top
                else 0
            )

    def _pack_bounds(self, operand: Operand) -> tuple[int, int]:
        """The offsets of the first and the last pack that lie within its memory."""
        reaches = [
            stride * (size - 1) for stride, size in zip(operand.strides, self.layout.sizes, strict=True)
        ]
        last = sum(reach for reach in reaches if reach > 0)
        return sum(reaches) - last, last - (self.layout.pack - 1) * operand.dtype.itemsize

    def _walk(self, moves: Sequence[int]) -> list[int]:
        row, step, *blocks = moves
        return [
            row,
            step,
            *(blocks[axis] for axis in self.grid_axes),
            *[0] * (self.rank - len(self.grid_axes)),
        ]

    def _partial_moves(self, partial: Partial) -> list[int]:
        *strides, share_stride = partial.layout.inputs[0].strides
        row, step, *blocks = self.tile.moves(strides)
        for axis, stride in enumerate(strides):
            if not stride:
                blocks[axis] = share_stride
                share_stride *= self.tile.grid[axis]
        return [row, step, *blocks]
