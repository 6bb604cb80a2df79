from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache, partial
from typing import Any

import cupy
import numpy as np

from ..numerics.dtypes import MINIFLOATS
from ..numerics.errors import Unsupported
from .array_tracer import trace
from .base import Allocate, Array, Device, Framework, Tracer
from .gate import Gate
from .modes import Modes, Replay
from .streams import held


class CuPyModes(Modes):
    names = frozenset(["graph"])

    @contextmanager
    def graph(self, number: int, run: Callable[[], Sequence[Array]], small: bool) -> Iterator[Replay]:
        # Its temporaries go back to this stream's own part of the pool, which nothing else uses meanwhile.
        stream, synchronize = _side_stream(number), cupy.cuda.runtime.deviceSynchronize
        synchronize()
        try:
            with stream:
                run()
                stream.begin_capture()
                try:
                    results = run()
                except Exception:
                    with suppress(cupy.cuda.runtime.CUDARuntimeError):
                        stream.end_capture()
                    raise
                graph = stream.end_capture()
        finally:
            synchronize()
        yield results, graph.launch
        synchronize()


class Adapter(Framework):
    modes = CuPyModes()
    name = "cupy"
    has_views = True
    unfenced = ""

    def owns(self, value: object) -> bool:
        return isinstance(value, cupy.ndarray)

    def to_numpy(self, array: Array) -> np.ndarray:
        if array.flags.c_contiguous or not array.size:
            return array.get()
        # CuPy has no copy kernel for float8, so the bits travel as integers.
        return array.view(f"u{array.itemsize}" if array.itemsize < 4 else array.dtype).get().view(array.dtype)

    def from_numpy(self, array: np.ndarray, device: Device) -> Array:
        # CuPy refuses to allocate float8, but takes memory that is there already.
        result = cupy.ndarray(array.shape, array.dtype, cupy.cuda.alloc(array.nbytes))
        result.set(np.asarray(array, order="C"))
        return result

    def devices(self, place: str) -> Sequence[str]:
        runtime = cupy.cuda.runtime
        try:
            count = runtime.getDeviceCount()
        except runtime.CUDARuntimeError as error:
            raise Unsupported(f"No CUDA device was found ({error}).") from None
        return [runtime.getDeviceProperties(index)["name"].decode() for index in range(count)]

    def device_of(self, array: Array) -> Device:
        return Device("cuda", array.device.id)

    def activate(self, device: Device, *, wide: bool) -> AbstractContextManager[object]:
        return cupy.cuda.Device(device.number)

    def view(
        self, memory: Array, dtype: np.dtype, shape: Sequence[int], strides: Sequence[int], start: int
    ) -> Array:
        return cupy.ndarray(shape, dtype, memory.data + start, tuple(s * dtype.itemsize for s in strides))

    def layout(self, array: Array) -> tuple[Sequence[int], int]:
        return array.strides, array.data.ptr

    def filled(self, size: int, word: int, device: Device) -> Array:
        return cupy.full(size // 2, word, np.uint16).view(np.uint8)

    def intercept_allocations(self, device: Device, allocate: Allocate) -> AbstractContextManager[object]:
        outer = cupy.cuda.get_allocator()

        def allocator(size: int) -> Any:
            with cupy.cuda.using_allocator(outer):
                if not size:
                    return outer(size)
                memory, start = allocate(size)
            return memory.data + start

        return cupy.cuda.using_allocator(allocator)

    @contextmanager
    def side_stream(self, device: Device, delay: float) -> Iterator[Gate]:
        stream = _side_stream(device.number)
        cupy.cuda.get_current_stream().synchronize()
        try:
            with stream, held(stream.ptr, device.number, delay) as gate:
                yield gate
        finally:
            cupy.cuda.runtime.deviceSynchronize()

    def computes_on(self, array: Array) -> bool:
        return array.dtype not in MINIFLOATS

    def computing(self, device: Device) -> AbstractContextManager[object]:
        return cupy.cuda.Device(device.number)

    def free_memory(self, device: Device) -> int:
        return cupy.cuda.Device(device.number).mem_info[0] + cupy.get_default_memory_pool().free_bytes()

    def tracer(self, function: Callable[[Sequence[Array]], Sequence[Array]]) -> Tracer:
        return partial(trace, function)


@cache
def _side_stream(number: int) -> Any:
    """One for each device, made while that device is current."""
    return cupy.cuda.Stream(non_blocking=True)
