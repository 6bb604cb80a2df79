"""Plans a launch of tiled.cuh, the kernel for sums, transposed inputs and strided outputs."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from .layout import Layout, Operand, Walk, dense_strides, divisor_word
from .source import MIN_RANK, Structure, working_dtype
from .tiling import WARP, Tile, choose_tile

_WHOLE, _OVER_LANES, _OVER_ROWS, _OVER_STEPS, _PARTIAL = 1, 2, 4, 8, 16


class Partial(NamedTuple):
    """Each block's share of an output's sums, kept in memory for a further launch to add up."""

    nbytes: int
    layout: Layout
    """Of that launch: the shares are its input, and the output is its output."""


def tiled_walk(layout: Layout) -> tuple[Walk, dict[int, Partial]]:
    """The walk, and the outputs in whose place it writes partial sums, by their number."""
    tile = choose_tile(layout)
    partials = {i: _partial(tile, o) for i, o in enumerate(layout.outputs) if tile.partial_bytes(o)}
    sums = any(output.wanted and 0 in output.strides for output in layout.outputs)
    rank = max(MIN_RANK, len(layout.sizes))
    geometry = _Geometry(tile, rank).words(partials)
    structure = Structure.SUMMING if sums else Structure.TILED
    return Walk(structure, rank, prod(tile.grid), tile.warps * WARP, geometry), partials


def _partial(tile: Tile, output: Operand) -> Partial:
    kept = [size if stride else 1 for size, stride in zip(tile.layout.sizes, output.strides, strict=True)]
    sizes, dtype = (*kept, tile.splits(output)), working_dtype(output.dtype)
    shares = Operand(dtype, dense_strides(sizes, dtype.itemsize))
    totals = output._replace(strides=(*output.strides, 0))
    return Partial(tile.partial_bytes(output), Layout(sizes, (shares,), (totals,)))


class _Geometry:
    """The `Geometry` struct of tiled.cuh."""

    def __init__(self, tile: Tile, rank: int) -> None:
        self.tile, self.layout, self.rank = tile, tile.layout, rank
        self.grid_axes = [axis for axis, blocks in enumerate(tile.grid) if blocks > 1]
        # If no large operand can move in whole packs, single accesses coalesce best when lanes take turns.
        large = [operand for operand in self.layout.operands if all(operand.strides)]
        self.spacing = 1 if any(map(self._is_whole, large)) else tile.lanes

    def words(self, partials: dict[int, Partial]) -> list[int]:
        tile, layout = self.tile, self.layout
        elements_per_step = tile.step_extents[0] // self.spacing if tile.step_axis == 0 else 0
        words = [
            tile.lanes,
            tile.rows,
            tile.steps,
            WARP // tile.lanes,
            len(self.grid_axes),
            elements_per_step,
        ]
        words += [divisor_word(tile.lanes), divisor_word(self.spacing)]
        for axis in self.grid_axes:
            words += [tile.grid[axis], divisor_word(tile.grid[axis])]
        words += [0, 0] * (self.rank - len(self.grid_axes))
        # An axis of None has one element, and nothing moves along it.
        for bounded in (0, tile.row_axis or None, tile.step_axis or None):
            size = 1 if bounded is None else layout.sizes[bounded]
            words += [size, *self._walk([axis == bounded for axis in range(len(layout.sizes))])]
        for operand in layout.inputs:
            words += [self._access(operand), *self._walk(operand.strides)]
        for number, output in enumerate(layout.outputs):
            if number in partials:
                words += [self._sums(output) | _PARTIAL, *self._partial_walk(partials[number])]
            else:
                words += [self._sums(output) | self._access(output), *self._walk(output.strides)]
        return words

    def _is_whole(self, operand: Operand) -> bool:
        return self.layout.has_whole_packs(operand, operand.strides[1:])

    def _access(self, operand: Operand) -> int:
        return _WHOLE * (self.spacing == 1 and self._is_whole(operand))

    def _sums(self, output: Operand) -> int:
        tile = self.tile
        return (
            _OVER_LANES * (not output.strides[0])
            | _OVER_ROWS * (tile.rows > 1 and not output.strides[tile.row_axis])
            | _OVER_STEPS * (not output.strides[tile.step_axis])
        )

    def _walk(self, strides: Sequence[int], block_strides: Sequence[int] | None = None) -> list[int]:
        """A `Walk`: how far something with these strides moves with each index of a thread."""
        tile, pack = self.tile, self.layout.pack
        element, lane = self.spacing, pack if self.spacing == 1 else 1
        row = tile.lanes * pack if tile.row_axis == 0 else 1
        step = tile.step_extents[tile.step_axis]
        block_strides = block_strides or [s * extent for s, extent in zip(strides, tile.extents, strict=True)]
        return [
            *(strides[0] * element, strides[0] * lane),
            *(strides[tile.row_axis] * row, strides[tile.step_axis] * step),
            *(block_strides[axis] for axis in self.grid_axes),
            *[0] * (self.rank - len(self.grid_axes)),
        ]

    def _partial_walk(self, partial: Partial) -> list[int]:
        *strides, share_stride = partial.layout.inputs[0].strides
        block_strides = []
        for stride, extent, blocks in zip(strides, self.tile.extents, self.tile.grid, strict=True):
            block_strides.append(stride * extent or share_stride)
            share_stride *= 1 if stride else blocks
        return self._walk(strides, block_strides)
