"""A rough model of the time that a tile takes, which is only good for ranking tiles.

Its figures were fitted to the times of about 6,000 tilings of 80 layouts on an H200.
"""

from math import hypot, log2, prod
from typing import NamedTuple

from .layout import Operand, ceil_divide
from .tile import REPEATED, SECTOR_BYTES, STILL, SUMMED, TURNED, WARP, WHOLE, Tile

# In instructions of one warp.
_SETUP = 310
_ELEMENT = 10
_MASKED_ELEMENT = 6
_SINGLE_ACCESS = 8
_BARRIER = 9
"""For each warp that waits at it."""
_SUM = 120
_TERM = 14
"""The rest of the block waits for it."""
# In bytes of bandwidth.
_READ_PIECE = 25
"""For each contiguous piece of an input's tile."""
_WRITTEN_SPLIT = 70
"""For each piece of an output's tile that ends within a sector."""
_MASKED_ROW = 90
"""For the single stores at the ends of a row."""
_SKIPPED_BYTE = 0.04
"""For each byte between a tile's elements."""
_DRIFT = 0.05
"""The share of the bandwidth that is lost each time the steps double, as blocks drift apart in memory."""
# In microseconds.
_STEP_LATENCY = 0.5
_TERM_LATENCY = 0.015
_LAUNCH = 3.0
_INSTRUCTIONS_PER_MICROSECOND, _BYTES_PER_MICROSECOND = 924e3, 4.3e6
_PARTIAL_PASSES = 4
"""Partial sums are written, and read again at a third of the usual speed."""
_PARTIAL_SHARE = 1 / 8
"""Partial sums may take this share of the bytes of a full-size operand, if any tile allows that."""


class Price(NamedTuple):
    oversize: int
    """The bytes of partial sums that are too large."""
    time: float


def price(tile: Tile) -> Price:
    layout, pack, warps = tile.layout, tile.layout.pack, tile.warps
    blocks, tiles = prod(tile.grid), prod(map(ceil_divide, layout.sizes, tile.extents))
    instructions: float = blocks * _SETUP + tiles * pack * (_ELEMENT + _MASKED_ELEMENT * tile.is_ragged)
    traffic, latency, oversize = 0.0, tile.steps * _STEP_LATENCY, 0
    for number, (operand, access) in enumerate(zip(layout.operands, tile.accesses, strict=True)):
        times = blocks if access & STILL else tiles
        if access & SUMMED:
            passes, terms = _summing(tile, operand)
            in_series = ceil_divide(passes, warps) * terms
            instructions += times * (_BARRIER * warps + _SUM * passes / warps + _TERM * in_series)
            latency += times / blocks * in_series * _TERM_LATENCY
            if partial := tile.partial_bytes(operand):
                traffic, latency = traffic + _PARTIAL_PASSES * partial, latency + _LAUNCH
                oversize += partial * (partial > _PARTIAL_SHARE * layout.size * operand.dtype.itemsize)
        elif operand.wanted:
            is_turned, is_single = bool(access & TURNED), not access & (WHOLE | REPEATED)
            instructions += times * (is_single + is_turned) * pack * _SINGLE_ACCESS
            instructions += times * is_turned * _BARRIER * warps
            traffic += layout.bytes_of(operand, operand.dtype)
            traffic += tiles * _lost_bytes(tile, operand, number >= len(layout.inputs))
    issuing = instructions * warps / _INSTRUCTIONS_PER_MICROSECOND
    moving = traffic * (1 + _DRIFT * log2(tile.steps)) / _BYTES_PER_MICROSECOND
    # The two overlap, but not perfectly.
    return Price(oversize, hypot(issuing**2, moving**2) ** 0.5 + latency)


def _summing(tile: Tile, output: Operand) -> tuple[int, int]:
    """The warps that add up a tile's sums, and the terms that each of their threads adds."""
    sums = tile.sums(output)
    # Entering the inner loop costs as much as two terms.
    terms = sums.rows_summed * sums.outer.length * (ceil_divide(sums.inner.length, sums.sharers) + 2)
    return ceil_divide(sums.number * sums.sharers, WARP), terms


def _lost_bytes(tile: Tile, operand: Operand, is_output: bool) -> float:
    """In one tile. A repeated operand stays in the cache."""
    if not all(operand.strides):
        return 0
    piece, pieces, splits = operand.dtype.itemsize, 1, False
    for stride, extent in sorted(zip(map(abs, operand.strides), tile.extents, strict=True)):
        if stride <= max(piece, SECTOR_BYTES) and pieces == 1:
            piece += stride * (extent - 1)
        elif extent > 1:
            pieces, splits = pieces * extent, splits or stride % SECTOR_BYTES != 0
    skipped = _SKIPPED_BYTE * (pieces * piece - tile.run * tile.rows * operand.dtype.itemsize)
    if not is_output:
        return skipped + pieces * _READ_PIECE
    splits = splits or piece % SECTOR_BYTES != 0
    return skipped + pieces * splits * _WRITTEN_SPLIT + tile.is_ragged * tile.rows * _MASKED_ROW
