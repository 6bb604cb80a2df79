"""Chooses the tile of tiled.cuh: its run, its rows and its steps.

The choice depends on the layout alone, so sums are added in the same order on every run and every card.
"""

from collections.abc import Iterator
from dataclasses import replace
from heapq import nsmallest
from math import gcd, prod

from .layout import INDEX_LIMIT, Layout, Operand, ceil_divide
from .pricing import price
from .source import TILE_THREADS
from .tile import RUN_AXES, SECTOR_BYTES, Tile

_LANES = (4, 8, 16, 32, 64, 128, 256)
_THREADS = (TILE_THREADS // 2, TILE_THREADS)
_USUAL_STEPS, _STEPS = 4, (1, 2, 8, 16, 64, 256)
"""The last also bounds the terms that one accumulator adds in a row, and so its rounding error."""
_AXES_TRIED, _FINALISTS = 2, 4


def choose_tile(layout: Layout) -> Tile:
    """Every shape is priced with the usual steps, and the best few with others."""
    finalists = nsmallest(_FINALISTS, stepped(layout, (_USUAL_STEPS,)), key=price)
    others = (_with_steps(tile, tile.step_axis, steps) for tile in finalists for steps in _STEPS)
    best = min(dict.fromkeys([*finalists, *filter(_fits, others)]), key=price)
    # Another shape may leave smaller partial sums, given enough steps.
    return min([best, *stepped(layout, _STEPS)], key=price) if price(best).oversize else best


def stepped(layout: Layout, step_counts: tuple[int, ...]) -> list[Tile]:
    axes = _promising_axes(layout)
    tiles = (
        _with_steps(shape, axis, steps)
        for shape in dict.fromkeys(_shapes(layout, axes))
        for axis in (shape.top, *(axis for axis in axes if axis > shape.top))
        for steps in step_counts
    )
    return list(filter(_fits, dict.fromkeys(tiles)))


def _shapes(layout: Layout, axes: list[int]) -> Iterator[Tile]:
    """Tiles that are yet to be given their steps."""
    for run in dict.fromkeys(_runs(layout)):
        outer = [axis for axis in axes if axis > run.top]
        for threads in _THREADS:
            most = threads // run.lanes
            if most == 1 or not outer:
                yield run
            for axis in outer if most > 1 else ():
                yield replace(run, row_axis=axis, rows=_even_share(layout.sizes[axis], most, layout.pack))


def _runs(layout: Layout) -> Iterator[Tile]:
    sizes, pack = layout.sizes, layout.pack
    for top in range(min(RUN_AXES, len(sizes))):
        inner, longest = prod(sizes[:top]), min(_reach(sizes, operand, top) for operand in layout.operands)
        # A run spans several axes only to fill a block.
        for lanes in _THREADS if top else _LANES:
            # Shifted packs take one more lane.
            for packs in (lanes, lanes - 1):
                if (most := min(packs * pack // inner, longest)) > bool(top):
                    run = _run(layout, top, _even_share(sizes[top], most, pack // gcd(pack, inner)))
                    if run.lanes <= lanes:
                        yield run
                        break


def _run(layout: Layout, top: int, length: int) -> Tile:
    return Tile(layout, top, length, top, 1, top, ceil_divide(layout.sizes[top], length))


def _with_steps(shape: Tile, axis: int, steps: int) -> Tile:
    layout = shape.layout
    tiles = ceil_divide(layout.sizes[axis], shape.extents[axis])
    if tiles <= steps == _STEPS[-1]:
        # One block then needs no partial sums, though it may have to do without whole packs.
        return replace(shape, step_axis=axis, sharers=1)
    # A block's packs must stay aligned from step to step.
    unit = layout.pack // gcd(layout.pack, prod(layout.sizes[:axis]) * shape.extents[axis])
    sharers = min(ceil_divide(tiles, steps * unit) * unit, tiles)
    return replace(shape, step_axis=axis, sharers=sharers, in_turn=unit > 1)


def _fits(tile: Tile) -> bool:
    return tile.lanes * tile.rows <= TILE_THREADS


def _reach(sizes: tuple[int, ...], operand: Operand, top: int) -> int:
    """How much of axis `top` a run can cover, since its offsets have 32 bits."""
    inside = sum(abs(stride) * size for stride, size in zip(operand.strides, sizes[:top], strict=False))
    across = SECTOR_BYTES * TILE_THREADS  # The offsets of a turned input reach over its rows too.
    return ceil_divide(INDEX_LIMIT - inside - across, abs(operand.strides[top]) or 1)


def _promising_axes(layout: Layout) -> list[int]:
    """The longest axes, and for each operand the one along which it is closest to contiguous."""
    axes = range(len(layout.sizes))
    longest = sorted(axes, key=lambda axis: -layout.sizes[axis])[:_AXES_TRIED]
    finest = [min(axes, key=lambda axis: abs(o.strides[axis]) or 1 << 63) for o in layout.operands]
    summed = [max(axes, key=lambda axis: (not o.strides[axis], layout.sizes[axis])) for o in layout.outputs]
    return sorted({*axes[:RUN_AXES], *longest, *finest, *summed})


def _even_share(length: int, limit: int, unit: int) -> int:
    """The smallest share that cuts `length` into as few pieces as `limit` does, in units if it can be."""
    if length <= limit:
        return length
    share = ceil_divide(length, ceil_divide(length, limit))
    rounded = ceil_divide(share, unit) * unit
    return rounded if rounded <= limit else limit // unit * unit or share
