"""The engine's few uses of CuPy, which is imported only once a caller has brought a CuPy array."""

from collections.abc import Callable
from functools import partial
from math import prod

import numpy as np

from .arrays import Array
from .compiler import load_kernel
from .launching import Launcher, bind
from .layout import dense_strides
from .planning import Launch, View


def maker(view: View) -> tuple[int, Callable[[object], Array]]:
    """The bytes of an array like `view`, which is dense, and what makes that array of some memory."""
    import cupy

    nbytes = prod(view.shape) * view.dtype.itemsize
    if view.dtype.name.startswith("float8"):
        # CuPy does not make float8 arrays, but it lets bytes be viewed as that.
        _, make_bytes = maker(view._replace(dtype=np.dtype(np.uint8)))
        return nbytes, lambda memory: make_bytes(memory).view(view.dtype)
    moving = tuple(stride * (size != 1) for size, stride in zip(view.shape, view.strides, strict=True))
    if not nbytes or moving[::-1] == dense_strides(view.shape[::-1], view.dtype.itemsize):
        return nbytes, partial(cupy.ndarray, view.shape, view.dtype)
    order = np.argsort(moving)[::-1]
    stored, back = tuple(view.shape[axis] for axis in order), tuple(np.argsort(order).tolist())
    return nbytes, lambda memory: cupy.ndarray(stored, view.dtype, memory).transpose(back)


def launcher(launch: Launch, arrays: int) -> Launcher:
    """Runs `launch`, given the addresses of all of the call's arrays, of which there are this many."""
    instantiation, walk, positions = launch
    kernel = load_kernel(instantiation.source(), instantiation.entry)
    run = bind(kernel, (walk.blocks,), walk.threads, len(positions), np.array(walk.geometry, np.int64))
    if positions == tuple(range(arrays)):
        return run
    return lambda stream, addresses: run(stream, [addresses[position] for position in positions])


def clear(array: Array) -> None:
    """Set every element to zero."""
    (array.view(f"u{array.itemsize}") if array.itemsize < 4 else array).fill(0)
