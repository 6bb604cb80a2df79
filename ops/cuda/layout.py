"""Where the operands of one launch keep their elements, over as few axes as possible."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from .source import PACK_BYTES, Structure, pack_length

INDEX_LIMIT = 1 << 31


class Operand(NamedTuple):
    dtype: np.dtype
    strides: tuple[int, ...]
    """In bytes, innermost axis first. An input is repeated, and an output is summed, where this is 0."""
    misalignment: int = 0
    """Its address, modulo `PACK_BYTES`."""
    wanted: bool = True
    """An output that is not wanted has no memory, and all of its strides are 0."""


class Layout(NamedTuple):
    sizes: tuple[int, ...]
    """Innermost axis first."""
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.inputs + self.outputs

    @property
    def dtypes(self) -> tuple[np.dtype, ...]:
        return tuple(operand.dtype for operand in self.operands)

    @property
    def size(self) -> int:
        return prod(self.sizes)

    @property
    def pack(self) -> int:
        return pack_length(self.dtypes)

    def bytes_of(self, operand: Operand, dtype: np.dtype) -> int:
        """What the distinct elements of `operand` would take in `dtype`."""
        return dtype.itemsize * prod(
            size for size, stride in zip(self.sizes, operand.strides, strict=True) if stride
        )

    def merged(self) -> "Layout":
        """The same elements with no axis of size 1, and with neighbours joined where every operand allows."""
        axes: list[int] = []
        sizes: list[int] = []
        for axis, size in enumerate(self.sizes):
            if size == 1:
                continue
            if axes and all(o.strides[axis] == o.strides[axes[-1]] * sizes[-1] for o in self.operands):
                sizes[-1] *= size
            else:
                axes.append(axis)
                sizes.append(size)

        def kept(operand: Operand) -> Operand:
            strides = tuple(operand.strides[axis] for axis in axes)
            return operand._replace(strides=strides or (operand.dtype.itemsize * operand.wanted,))

        return Layout(tuple(sizes) or (1,), tuple(map(kept, self.inputs)), tuple(map(kept, self.outputs)))

    def has_whole_packs(self, operand: Operand, jumps: Iterable[int]) -> bool:
        """Whether packs are contiguous in `operand`, and stay aligned when it moves by `jumps` bytes."""
        pack_bytes = min(self.pack * operand.dtype.itemsize, PACK_BYTES)
        aligned = not any(offset % pack_bytes for offset in (operand.misalignment, *jumps))
        return aligned and operand.strides[0] == operand.dtype.itemsize


class Walk(NamedTuple):
    """How one kernel covers a layout."""

    structure: Structure
    rank: int
    blocks: int
    threads: int
    geometry: list[int]
    """The kernel's `Geometry` struct, as 64-bit words."""
    accesses: tuple[int, ...] = ()
    """How it accesses each operand, if it can be compiled for that."""


def dense_strides(sizes: Sequence[int], itemsize: int) -> tuple[int, ...]:
    """The strides of a dense array whose innermost axis comes first, with 0 for each axis of size 1."""
    return tuple(itemsize * prod(sizes[:axis]) * (size != 1) for axis, size in enumerate(sizes))


def divisor_word(divisor: int) -> int:
    """The `Divisor` of packs.cuh."""
    shift = 31 + (divisor - 1).bit_length()
    return (1 << shift) // divisor + 1 | shift << 32


def paired(first: int, second: int) -> int:
    """Two 32-bit fields as one word. Each wraps around."""
    return int(np.array([first, second]).astype(np.int32).view(np.int64)[0])


def ceil_divide(numerator: int, divisor: int) -> int:
    return -(-numerator // divisor)
