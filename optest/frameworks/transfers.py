"""Where the harness keeps its arrays: large ones on their GPU, and all others in NumPy."""

from collections.abc import Sequence

import numpy as np

from ..numerics.arrays import Array, cast, dtype_of, namespace, on_host, repeated, size_of, words
from . import Device, Framework, framework_of

ON_DEVICE_FROM = 2**16
"""Elements. NumPy is done with fewer before a GPU has been given its kernels."""


def stays(framework: Framework, array: Array) -> bool:
    return size_of(array) >= ON_DEVICE_FROM and framework.computes_on(array)


def settled(value: Array, copy: bool = False) -> Array:
    """Any framework's array, or a number, as the harness keeps it."""
    owner = framework_of(value)
    if owner is None:
        return value if value is None else np.array(value)
    array = owner.detached(value) if stays(owner, value) else owner.to_numpy(value)
    return cast(array, dtype_of(array), copy=True) if copy else array


def handed_to(framework: Framework, device: Device, array: Array) -> Array:
    """A kept array as the framework's own. It may share memory."""
    if namespace(array) is not np and framework.owns(array) and framework.device_of(array) == device:
        return array
    return framework.from_numpy(on_host(array), device)


def kept_for(framework: Framework, device: Device, pattern: np.ndarray, shape: Sequence[int]) -> Array:
    """An array of `pattern` over and over, kept where the same array from that framework would be."""
    if int(np.prod(shape)) >= ON_DEVICE_FROM:
        with framework.computing(device):
            there = framework.from_numpy(np.array(pattern, order="C").reshape(-1), device)
            if framework.computes_on(there):
                # As integers, since not every float type has a copy kernel.
                return repeated(words(there), shape).view(there.dtype)
    return repeated(pattern.reshape(-1), shape)
