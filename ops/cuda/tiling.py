"""Chooses the tile of tiled.cuh: which axes its lanes, rows and steps lie along, and how many of each.

A few candidates are priced with a rough model. Its unit is the time that a full GPU takes for one step.
The choice depends on the layout alone, so sums are added in the same order on every run and every card.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import prod

from .layout import Layout, Operand, ceil_divide
from .source import THREADS, working_dtype

WARP = 32
RESIDENT_WARPS = 132 * 32
"""About what an H100 or H200 holds of this kernel."""
WAVES = 8
"""Blocks should fill the GPU this many times over, so that little time goes to the last, partial wave."""
MAX_STEPS = 256
"""This also bounds the terms that one accumulator adds in a row, and so its rounding error."""
_SECTOR_BYTES = 32
_AXES_TRIED = 4
_LATENCY = 0.3
_SETUP_COST, _LANE_SUM_COST, _ROW_SUM_COST, _LAUNCH_COST = 1.0, 0.2, 1.0, 2.5
# Partial sums may take this share of the bytes of a full-size operand, if any tile allows that.
_PARTIAL_SHARE = 1 / 8


@dataclass(frozen=True)
class Tile:
    layout: Layout
    lanes: int
    """These lie along axis 0."""
    row_axis: int
    rows: int
    step_axis: int
    steps: int

    @property
    def warps(self) -> int:
        return ceil_divide(self.rows, WARP // self.lanes)

    @cached_property
    def step_extents(self) -> list[int]:
        """How much of each axis a block covers in one step."""
        extents = [self.lanes * self.layout.pack] + [1] * (len(self.layout.sizes) - 1)
        extents[self.row_axis] *= self.rows
        return extents

    @cached_property
    def extents(self) -> list[int]:
        """How much of each axis a block covers in all."""
        return [n * self.steps if axis == self.step_axis else n for axis, n in enumerate(self.step_extents)]

    @cached_property
    def grid(self) -> list[int]:
        """The number of blocks along each axis."""
        return list(map(ceil_divide, self.layout.sizes, self.extents))

    def splits(self, output: Operand) -> int:
        """Among how many blocks each sum of `output` is shared."""
        return prod(blocks for blocks, stride in zip(self.grid, output.strides, strict=True) if not stride)

    def partial_bytes(self, output: Operand) -> int:
        """The size of the partial sums that a further launch has to add up."""
        if not output.wanted or self.splits(output) == 1:
            return 0
        kept = prod(size for size, stride in zip(self.layout.sizes, output.strides, strict=True) if stride)
        return kept * self.splits(output) * working_dtype(output.dtype).itemsize


def choose_tile(layout: Layout) -> Tile:
    return min(_candidates(layout), key=_price)


def _candidates(layout: Layout) -> Iterator[Tile]:
    packs = ceil_divide(layout.sizes[0], layout.pack)
    widest = ceil_divide(packs, ceil_divide(packs, WARP))
    axes = _promising_axes(layout)
    for lanes, row_axis, step_axis in product(
        {min(n, packs) for n in (widest, WARP, 16, 8, 4, 1)}, axes, axes
    ):
        length = ceil_divide(packs, lanes) if row_axis == 0 else layout.sizes[row_axis]
        rows = _even_share(length, WARP // lanes * THREADS // WARP)
        single = Tile(layout, lanes, row_axis, rows, step_axis, 1)
        filling = prod(single.grid) * single.warps // (RESIDENT_WARPS * WAVES)
        limits = (max(filling, 1), max(filling, 16), MAX_STEPS)
        for steps in {_even_share(single.grid[step_axis], min(limit, MAX_STEPS)) for limit in limits}:
            yield Tile(layout, lanes, row_axis, rows, step_axis, steps)


def _promising_axes(layout: Layout) -> list[int]:
    """The longest axes, and for each operand the one along which it is closest to contiguous."""
    axes = range(len(layout.sizes))
    longest = sorted(axes, key=lambda axis: -layout.sizes[axis])[:_AXES_TRIED]
    finest = [min(axes, key=lambda axis: abs(o.strides[axis]) or 1 << 63) for o in layout.operands]
    summed = [max(axes, key=lambda axis: (not o.strides[axis], layout.sizes[axis])) for o in layout.outputs]
    return sorted({*longest, *finest, *summed})


def _even_share(length: int, limit: int) -> int:
    """The smallest share that cuts `length` into as few pieces as `limit` does."""
    return ceil_divide(length, ceil_divide(length, limit))


def _price(tile: Tile) -> tuple[int, float]:
    """The bytes of partial sums that are too large, then the time."""
    layout = tile.layout
    step_bytes = WARP * layout.pack * sum(operand.dtype.itemsize for operand in layout.operands)
    traffic = sum(_traffic(tile, operand) for operand in layout.operands if operand.wanted)
    step, once = 0.5 + 0.5 * traffic / (step_bytes * tile.warps), _SETUP_COST
    further, oversize = 0.0, 0
    for output in layout.outputs:
        if not output.wanted:
            continue
        summing = _LANE_SUM_COST * (not output.strides[0])
        summing += _ROW_SUM_COST * (tile.rows > 1 and not output.strides[tile.row_axis])
        if output.strides[tile.step_axis]:
            step += summing
        else:
            once += summing
        if partial := tile.partial_bytes(output):
            further += _LAUNCH_COST + 4 * partial / (step_bytes * RESIDENT_WARPS)
            oversize += partial * (partial > _PARTIAL_SHARE * layout.size * output.dtype.itemsize)
    waves = prod(tile.grid) * tile.warps / RESIDENT_WARPS
    # A lone block is still slow, and the last blocks finish while the rest of the GPU is idle.
    return oversize, waves * (tile.steps * step + once) + _LATENCY * (tile.steps + once) + further


def _traffic(tile: Tile, operand: Operand) -> int:
    """The bytes that one step of a block moves, with one sector lost for each contiguous run."""
    run, runs = operand.dtype.itemsize, 1
    covered = map(min, tile.step_extents, tile.layout.sizes)
    for stride, count in sorted(zip(map(abs, operand.strides), covered, strict=True)):
        if stride and stride <= max(run, _SECTOR_BYTES):
            run += stride * (count - 1)
        elif stride:
            runs *= count
    return runs * (run + _SECTOR_BYTES)
