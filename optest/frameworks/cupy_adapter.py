from collections.abc import Sequence

import cupy
import numpy as np

from ..errors import Unsupported
from .base import Array, Device, Framework


class Adapter(Framework):
    name = "cupy"
    places = ("cuda",)

    def owns(self, value: object) -> bool:
        return isinstance(value, cupy.ndarray)

    def to_numpy(self, array: Array) -> np.ndarray:
        return array.get()

    def from_numpy(self, array: np.ndarray, device: Device) -> Array:
        return cupy.asarray(array)

    def devices(self, place: str) -> Sequence[str]:
        runtime = cupy.cuda.runtime
        try:
            count = runtime.getDeviceCount()
        except runtime.CUDARuntimeError as error:
            raise Unsupported(f"No CUDA device was found ({error}).") from None
        return [runtime.getDeviceProperties(index)["name"].decode() for index in range(count)]
