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
    unfenced = "memory that the oneDNN library allocates for itself"

    def owns(self, value: object) -> bool:
        return isinstance(value, OneDNNArray)

    def to_numpy(self, array: OneDNNArray) -> np.ndarray:
        return np.asarray(array)

    def from_numpy(self, array: np.ndarray, device: Device) -> OneDNNArray:
        return asarray(array)

    def devices(self, place: str) -> Sequence[str]:
        return [f"CPU with {instruction_set()}"]

    def view(
        self, memory: OneDNNArray, dtype: np.dtype, shape: Sequence[int], strides: Sequence[int], start: int
    ) -> OneDNNArray:
        byte_strides = [stride * dtype.itemsize for stride in strides]
        return asarray(np.ndarray(shape, dtype, memory.to_numpy(), start, byte_strides))

    def layout(self, array: OneDNNArray) -> tuple[Sequence[int], int]:
        # Strides cannot describe blocks, so a blocked array counts as row-major.
        descriptor = array.descriptor.row_major() if array.descriptor.blocks else array.descriptor
        return [stride * array.dtype.itemsize for stride in descriptor.strides[: array.ndim]], array.address

    def overwrite(self, memory: OneDNNArray, source: OneDNNArray) -> None:
        memory.to_numpy()[...] = source.to_numpy()

    @contextmanager
    def intercept_allocations(
        self, device: Device, allocate: Callable[[int], tuple[OneDNNArray, int]]
    ) -> Iterator[None]:
        def poisoned(nbytes: int) -> tuple[np.ndarray, int]:
            block, start = allocate(nbytes)
            return block.to_numpy(), start

        token = memory.allocator.set(poisoned)
        try:
            yield
        finally:
            memory.allocator.reset(token)
