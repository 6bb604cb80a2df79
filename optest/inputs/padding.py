"""Elements of an input that the kernel must not read."""

from typing import Any

import numpy as np

from ..frameworks import Array, framework_of
from ..numerics.arrays import beside, dtype_of, namespace, on_host, words
from ..numerics.dtypes import is_inexact
from ..numerics.errors import UsageError


class Padded:
    """An input with padding: `Padded(keys, where=positions >= lengths[:, None])`.

    Where `where` is true the kernel finds NaN, or huge values, so it fails if they reach a result. The
    reference gets `values` as they are, so it may read them and mask them afterwards.

    Args:
        values: A float array of any framework.
        where: Flags that broadcast to the shape of `values`.

    Raises:
        UsageError: `values` is no float array, or `where` does not fit it.
    """

    def __init__(self, values: Any, where: Any) -> None:
        if not framework_of(values) or not is_inexact(dtype_of(values)):
            raise UsageError(
                "Padded takes a float array. Pad indices with the values that the kernel expects."
            )
        flags = on_host(where) if framework_of(where) else np.asarray(where)
        shape = tuple(values.shape)
        sizes = zip(flags.shape[::-1], shape[::-1], strict=False)
        if flags.dtype != bool or flags.ndim > len(shape) or any(n not in (1, full) for n, full in sizes):
            raise UsageError(
                f"Padded has where={flags.dtype}{list(flags.shape)}: "
                f"give bools that broadcast to {list(shape)}."
            )
        self.values, self.where = values, flags


def poisoned(values: Array, where: np.ndarray, word: int) -> Array:
    """With the bits of `word`, over and over, in the flagged elements."""
    xp, bits = namespace(values), words(values)
    poison = words(np.full(8, word, np.uint16).view(dtype_of(values))[:1])
    return xp.where(beside(where, values), beside(poison, values).reshape(()), bits).view(values.dtype)
