"""What optest needs to know of oneDNN arrays."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from optest import Device, Framework

from . import memory
from .array import OneDNNArray, asarray
from .library import instruction_set


class Adapter(Framework):
    name = "onednn"
    places = ("onednn",)
    has_views = True
    fences = "results, converted copies and scratchpads"

    def owns(self, value: object) -> bool:
        return isinstance(value, OneDNNArray)

    def to_numpy(self, array: OneDNNArray) -> np.ndarray:
        return np.asarray(array)

    def from_numpy(self, array: np.ndarray, device: Device) -> OneDNNArray:
        return asarray(array)

    def devices(self, place: str) -> Sequence[str]:
        return [f"CPU with {instruction_set()}"]

    def view(
        self, flat: OneDNNArray, shape: tuple[int, ...], strides: tuple[int, ...], offset: int
    ) -> OneDNNArray:
        size = flat.dtype.itemsize
        byte_strides = [stride * size for stride in strides]
        return asarray(np.lib.stride_tricks.as_strided(flat.to_numpy()[offset:], shape, byte_strides))

    def layout(self, array: OneDNNArray) -> tuple[tuple[int, ...], int]:
        strides = array.descriptor.strides[: array.ndim]
        return tuple(stride * array.dtype.itemsize for stride in strides), array.address

    @contextmanager
    def intercept_allocations(
        self, device: Device, allocate: Callable[[tuple[int, ...], np.dtype], OneDNNArray]
    ) -> Iterator[None]:
        token = memory.allocator.set(lambda length, dtype: allocate((length,), dtype).to_numpy())
        try:
            yield
        finally:
            memory.allocator.reset(token)
