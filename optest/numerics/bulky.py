"""Arrays so large that they are made again when they are needed, where smaller ones are kept."""

import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .arrays import Array, Values, cast
from .dtypes import FLOAT32

_BULKY = 2**20
"""Elements. A check of fewer takes a few hundred MB at most, and is better off with the time."""
_NARROW_RANGE = 2.0**-106, 2.0**90
"""Of sizes that stay normal in float32 when they are scaled to limits."""

Maker = Callable[[], Array]


def is_bulky(array: Array) -> bool:
    """Never on a GPU, where a check's time counts for more."""
    return isinstance(array, np.ndarray) and array.size > _BULKY


def spare(*arrays: Array) -> Values:
    """For `blockwise` to write over, if they are bulky, and so are in no cache."""
    return arrays if all(map(is_bulky, arrays)) else ()


def narrowed(sizes: Array) -> Array:
    """Bulky `sizes` in float32, if that has the range for them. A limit needs no more digits."""
    if not is_bulky(sizes) or sizes.dtype == FLOAT32:
        return sizes
    least, most = _NARROW_RANGE
    return cast(sizes, FLOAT32) if least < sizes.min() and sizes.max() < most else sizes


class SmallArrays(dict[Hashable, Array]):
    """A cache that keeps no bulky array."""

    def made(self, key: Hashable, make: Maker) -> Array:
        if (array := self.get(key)) is None and not is_bulky(array := make()):
            self[key] = array
        return array


def replaced(args: Values, makers: Mapping[int, Maker]) -> Values:
    """`args` with some made anew. Those that replace bulky ones are made each time that they are read.

    A function's arguments are copied for it, and then the copy is the only one that lives while it runs.
    """
    if isinstance(args, _MadeWhenRead) or any(is_bulky(args[k]) for k in makers):
        return _MadeWhenRead(args, makers)
    return [makers[k]() if k in makers else x for k, x in enumerate(args)]


class _MadeWhenRead(Sequence[Array]):
    def __init__(self, args: Values, makers: Mapping[int, Maker]) -> None:
        self._args, self._makers = args, makers

    def __len__(self) -> int:
        return len(self._args)

    def __getitem__(self, k: Any) -> Array:
        position = range(len(self))[operator.index(k)]
        return self._makers[position]() if position in self._makers else self._args[position]

    def __iter__(self) -> Iterator[Array]:
        return map(self.__getitem__, range(len(self)))
