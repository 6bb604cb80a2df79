"""Plans a launch of flat.cuh, the kernel for dense outputs."""

from math import prod

from .layout import INDEX_LIMIT, Layout, Operand, Walk, ceil_divide, dense_strides, divisor_word
from .source import MIN_RANK, THREADS, UNROLL, Structure

_WHOLE, _REPEATED, _GATHERED = range(3)
# A block gathers from about this many cache lines at no cost, since its neighbours reuse them.
_LINES_IN_REACH = 64
_DIVISIONS_HIDDEN, _WORTH_TILES = 8, 1 << 23
"""Memory hides this many for each pack. Tiles divide once for several packs, but take longer to start."""


def flat_walk(layout: Layout) -> Walk | None:
    """The walk, or None if this kernel cannot do the job or would do it slowly."""
    if not all(_is_dense(layout, output) for output in layout.outputs if output.wanted):
        return None
    if all(_is_dense(layout, operand) for operand in layout.inputs):
        return _walk(layout, Structure.DENSE, MIN_RANK, [0] * (3 + 2 * MIN_RANK))
    if layout.size >= INDEX_LIMIT or any(
        _is_far(layout, o) or _is_transposed(layout, o) for o in layout.inputs
    ):
        return None
    rank = max(MIN_RANK, len(layout.sizes))
    indexers = [_indexer(layout, operand, rank) for operand in layout.inputs]
    divisions = layout.pack * sum(terms for access, _, terms, *_ in indexers if access == _GATHERED)
    if divisions > _DIVISIONS_HIDDEN and layout.size >= _WORTH_TILES:
        return None
    return _walk(layout, Structure.STRIDED, rank, [word for indexer in indexers for word in indexer])


def _walk(layout: Layout, structure: Structure, rank: int, indexers: list[int]) -> Walk:
    full_blocks, rest = divmod(layout.size, THREADS * layout.pack * UNROLL)
    blocks = full_blocks + ceil_divide(rest, THREADS)
    return Walk(structure, rank, blocks, THREADS, [layout.size, full_blocks, *indexers])


def _is_dense(layout: Layout, operand: Operand) -> bool:
    in_order = layout.size == 1 or operand.strides == dense_strides(layout.sizes, operand.dtype.itemsize)
    return in_order and layout.has_whole_packs(operand, ())


def _is_far(layout: Layout, operand: Operand) -> bool:
    span = sum(abs(stride) * (size - 1) for stride, size in zip(operand.strides, layout.sizes, strict=True))
    return span // operand.dtype.itemsize >= INDEX_LIMIT


def _is_transposed(layout: Layout, operand: Operand) -> bool:
    """Whether many other elements are visited between two that are neighbours in memory."""
    moving = [(abs(stride), axis) for axis, stride in enumerate(operand.strides) if stride]
    finest = min(moving)[1] if moving else 0
    return prod(layout.sizes[axis] for _, axis in moving if axis < finest) > _LINES_IN_REACH


def _indexer(layout: Layout, operand: Operand, rank: int) -> list[int]:
    sizes, strides, itemsize = layout.sizes, operand.strides, operand.dtype.itemsize
    jumps = {
        prod(sizes[:axis]): jump
        for axis in range(1, len(sizes))
        if (jump := strides[axis] - strides[axis - 1] * sizes[axis - 1])
    }
    access = _GATHERED
    if not any(period % layout.pack for period in jumps):
        if strides[0] == 0:
            access = _REPEATED
        elif layout.has_whole_packs(operand, jumps.values()):
            access = _WHOLE
    terms = [word for period, jump in jumps.items() for word in (divisor_word(period), jump // itemsize)]
    return [access, strides[0] // itemsize, len(jumps), *terms, *[0] * (2 * rank - len(terms))]
