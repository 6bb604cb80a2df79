"""Memory with guard bands: what a kernel reads from, and what it is given to write into."""

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from ..frameworks import Array, Device, Framework
from ..frameworks.base import aligned_copy
from ..inputs.layouts import Layout, dense
from ..numerics.dtypes import same_bits

# Repeated, each of these words is a NaN in every float type of 16 bits or more.
POISON, NAN_GUARD = 0xFFF9, 0xFFFF
# A maximum or a minimum drops NaN, so later calls are fenced with huge values of either sign.
HIGH_GUARD, LOW_GUARD = 0x7B7B, 0xFBFB
_HELD_BYTES, _HELD_BLOCKS = 1 << 30, 256
_BYTE = np.dtype(np.uint8)


def _aligned(size: int) -> int:
    return -(-size // 512) * 512


def _guard_size(size: int) -> int:
    return _aligned(min(max(size // 2, 1024), 1 << 20))


class _Block(NamedTuple):
    memory: Array
    guard: int
    size: int


class Arena:
    """Hands out poisoned, fenced memory during one call."""

    def __init__(self, framework: Framework, device: Device) -> None:
        self.framework, self.device = framework, device
        self._blocks: deque[_Block] = deque()
        self._held = 0
        self._breaches: list[str] = []

    def allocate(self, size: int) -> tuple[Array, int]:
        # A kernel with many temporaries must not need room for all of them at once.
        while self._blocks and (self._held > _HELD_BYTES or len(self._blocks) >= _HELD_BLOCKS):
            self._inspect_oldest()
        guard = _guard_size(size)
        memory = self.framework.filled(_aligned(size) + 2 * guard, POISON, self.device)
        self._blocks.append(_Block(memory, guard, size))
        self._held += size
        return memory, guard

    def new_array(self, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        memory, start = self.allocate(math.prod(shape) * dtype.itemsize)
        return self.framework.view(memory, dtype, shape, dense(shape).strides, start)

    def breaches(self) -> list[str]:
        """Where the kernel wrote outside what it was given, in words."""
        while self._blocks:
            self._inspect_oldest()
        return self._breaches

    def _inspect_oldest(self) -> None:
        memory, guard, size = self._blocks.popleft()
        self._held -= size
        pattern = POISON.to_bytes(2, "little") * (guard // 2 + 1)
        # Each read from a GPU is a wait, so a small block is fetched whole.
        whole = self.framework.to_numpy(memory) if size <= 2**16 else None
        for side, start in (("before the start", 0), ("past the end", guard + size)):
            if whole is None:
                band = self.framework.to_numpy(self.framework.view(memory, _BYTE, (guard,), (1,), start))
            else:
                band = whole[start : start + guard]
            if band.tobytes() != pattern[start % 2 : start % 2 + guard]:
                self._breaches.append(f"{side} of a buffer of {size:,} bytes")


class Slab:
    """One argument in a given layout, between guard bands. It keeps its address from call to call."""

    def __init__(self, framework: Framework, device: Device, like: np.ndarray, layout: Layout) -> None:
        self.framework, self.device, self.layout = framework, device, layout
        self.shape, self.dtype = like.shape, like.dtype
        low, high = layout.extent(like.shape)
        guard = _guard_size(like.nbytes)
        self.start = guard + _aligned(-low * like.itemsize) + layout.offset * like.itemsize
        self.size = _aligned(self.start + high * like.itemsize) + guard
        self.memory: Array = None

    def load(self, values: np.ndarray, word: int) -> None:
        self.values, self.word = values, word
        self.image = self._image(values)
        source = self.framework.from_numpy(aligned_copy(self.image), self.device)
        if self.memory is None:
            self.memory = source
        else:
            self.framework.overwrite(self.memory, source)

    def array(self) -> Array:
        return self.framework.view(self.memory, self.dtype, self.shape, self.layout.strides, self.start)

    def damage(self) -> tuple[np.ndarray | None, bool]:
        """The values, if they have changed, and whether the memory around them has."""
        image = self.framework.to_numpy(self.memory)
        if same_bits(image, self.image):
            return None, False
        values = self.layout.over(image, self.shape, self.dtype, self.start).copy()
        return None if same_bits(values, self.values) else values, not same_bits(image, self._image(values))

    def _image(self, values: np.ndarray) -> np.ndarray:
        image = np.full(self.size // 2, self.word, np.uint16).view(_BYTE)
        self.layout.over(image, self.shape, self.dtype, self.start)[...] = values
        return image
