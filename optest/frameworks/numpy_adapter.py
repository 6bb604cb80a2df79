import numpy as np

from .base import Array, Device, Framework


class Adapter(Framework):
    name = "numpy"

    def owns(self, value: object) -> bool:
        return isinstance(value, np.ndarray | np.generic)

    def to_numpy(self, array: Array) -> np.ndarray:
        return np.asarray(array)

    def from_numpy(self, array: np.ndarray, device: Device) -> Array:
        return array
