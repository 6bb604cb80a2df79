"""The engine's few uses of CuPy, which is imported only once a caller has brought a CuPy array."""

import sys
from collections.abc import Callable
from functools import partial
from operator import itemgetter

import numpy as np

from .arrays import Array
from .compiler import load_kernel
from .layout import dense_strides
from .planning import Launch, View


def current() -> int:
    return sys.modules["cupy"].cuda.runtime.getDevice()


def allocator(view: View) -> Callable[[], Array]:
    """Makes an array like `view`, which is dense."""
    import cupy

    if view.dtype.name.startswith("float8"):
        # CuPy does not allocate float8, but it lets bytes be viewed as that.
        allocate_bytes = allocator(view._replace(dtype=np.dtype(np.uint8)))
        return lambda: allocate_bytes().view(view.dtype)
    if 0 in view.shape or view.strides[::-1] == dense_strides(view.shape[::-1], view.dtype.itemsize):
        return partial(cupy.ndarray, view.shape, view.dtype)
    order = np.argsort(view.strides)[::-1]
    stored, back = tuple(view.shape[axis] for axis in order), tuple(np.argsort(order).tolist())
    return lambda: cupy.ndarray(stored, view.dtype).transpose(back)


def launcher(launch: Launch) -> Callable[[list[Array]], None]:
    """Runs `launch` on the current stream, given all of the call's arrays."""
    instantiation, walk, positions = launch
    # RawKernel looks this function up again at each call.
    function = load_kernel(instantiation.source(), instantiation.entry).kernel
    grid, block = (walk.blocks,), (walk.threads,)
    # CuPy passes an array of one structured element by value.
    geometry = np.array([(walk.geometry,)], [("words", np.int64, (len(walk.geometry),))])
    pick = itemgetter(*positions)
    return lambda arrays: function(grid, block, (*pick(arrays), geometry))


def clear(array: Array) -> None:
    """Set every element to zero."""
    (array.view(f"u{array.itemsize}") if array.itemsize < 4 else array).fill(0)
