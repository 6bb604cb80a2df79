"""Memory with guard bands: what a kernel reads from, and what it is given to write into."""

import math
import sys
from collections import deque
from typing import NamedTuple

import numpy as np

from ..frameworks import Array, Device, Framework
from ..frameworks.base import aligned_copy
from ..frameworks.transfers import settled
from ..inputs.layouts import Layout, dense
from ..numerics.arrays import dtype_of, namespace, same_bits, words
from ..results.settings import settings

# Repeated, each of these words is a NaN in every float type of 16 bits or more.
POISON, NAN_GUARD = 0xFFF9, 0xFFFF
# A maximum or a minimum drops NaN, so later calls are fenced with huge values of either sign.
HIGH_GUARD, LOW_GUARD = 0x7B7B, 0xFBFB
_HELD_BYTES, _HELD_BLOCKS = 1 << 30, 256
_LARGEST_GUARD = 1 << 18
_BYTE = np.dtype(np.uint8)


def _aligned(size: int) -> int:
    return -(-size // 512) * 512


def _guard_size(size: int) -> int:
    return _aligned(min(max(size // 2, 1024), _LARGEST_GUARD))


def zeros(framework: Framework, device: Device, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """Made on the device, since a copy from the host would wait for the stream."""
    memory = framework.filled(_aligned(math.prod(shape) * dtype.itemsize + 1), 0, device)
    return framework.view(memory, dtype, shape, dense(shape).strides, 0)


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
        self.intercepted = False
        """Whether the kernel has allocated for itself."""

    def intercept(self, size: int) -> tuple[Array, int]:
        self.intercepted = True
        return self.allocate(size)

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
        pattern = POISON.to_bytes(2, sys.byteorder) * (guard // 2 + 1)
        # Each read from a GPU is a wait, so a small block is fetched whole.
        whole = self.framework.to_numpy(memory) if size <= _LARGEST_GUARD else None
        for side, start in (("before the start", 0), ("past the end", guard + size)):
            if whole is None:
                band = self.framework.to_numpy(self.framework.view(memory, _BYTE, (guard,), (1,), start))
            else:
                band = whole[start : start + guard]
            if band.tobytes() != pattern[start % 2 : start % 2 + guard]:
                self._breaches.append(f"{side} of a buffer of {size:,} bytes")


class Slab:
    """One argument in a given layout, between guard bands. It keeps its address from call to call."""

    def __init__(
        self, framework: Framework, device: Device, like: Array, layout: Layout, may_grow: bool = False
    ) -> None:
        self.framework, self.device, self.layout = framework, device, layout
        self.shape, self.dtype = tuple(like.shape), dtype_of(like)
        low, high = layout.extent(self.shape)
        # A sanitizer sees only what lies outside an allocation.
        guard = 0 if settings.sanitize else _guard_size(like.nbytes)
        self.start = guard + _aligned(-low * like.itemsize) + layout.offset * like.itemsize
        end = self.start + high * like.itemsize
        self.size = _aligned(end) + guard if guard else max(2, end + end % 2)
        self.memory: Array = None
        self._may_grow = may_grow
        """Torch cannot resize memory that NumPy has made or seen, and its own takes longer to set up."""

    def load(self, values: Array, word: int) -> Array:
        """Returns an image of the memory, to compare it with afterwards."""
        image = self._image(values, word)
        on_host = namespace(image) is np
        if self.memory is None and on_host and not self._may_grow:
            self.memory = self.framework.from_numpy(aligned_copy(image), self.device)
            return image
        if self.memory is None:
            self.memory = self.framework.filled(self.size, word, self.device)
        self.framework.overwrite(
            self.memory, self.framework.from_numpy(image, self.device) if on_host else image
        )
        return image

    def array(self) -> Array:
        return self.framework.view(self.memory, self.dtype, self.shape, self.layout.strides, self.start)

    def damage(self, image: Array, word: int) -> tuple[Array, bool]:
        """The values, if anything has changed, and whether the memory around them has."""
        memory = (
            self.framework.view(self.memory, _BYTE, (self.size,), (1,), 0) if self._may_grow else self.memory
        )
        now = self.framework.to_numpy(memory) if namespace(image) is np else memory
        if same_bits(now, image):
            return None, False
        values = settled(self.array(), copy=True)
        return values, not same_bits(now, self._image(values, word))

    def _image(self, values: Array, word: int) -> Array:
        if namespace(values) is np:
            image = np.full(self.size // 2, word, np.uint16).view(_BYTE)
            self.layout.over(image, self.shape, self.dtype, self.start)[...] = values
            return image
        image, bits = self.framework.filled(self.size, word, self.device), words(values)
        # Where a stride is 0, one element stands for the whole axis.
        once = tuple(slice(None if stride else 1) for stride in self.layout.strides)
        self.framework.view(image, dtype_of(bits), self.shape, self.layout.strides, self.start)[once] = bits[
            once
        ]
        return image
