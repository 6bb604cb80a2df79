"""The few operations in which NumPy, CuPy, torch and JAX differ, and large arrays in blocks and samples."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from .dtypes import BFLOAT16, FLOAT32, FLOAT64, MINIFLOATS, as_dtype, convert, limits, widest

Array = Any
Values = Sequence[Array]
"""A function's arguments or results, with None for each that is absent or is no array."""
Index = tuple[Any, ...]

PERIOD = 262_139
"""Of random values that are repeated to fill a large array. No row keeps in step with a prime."""
_SAMPLE_SIZE = 4096
# A block's temporaries stay in a CPU's cache. On a GPU, a block must outlast the launch of its kernels.
_HOST_BLOCK, _DEVICE_BLOCK = 2**16, 2**26
_KEPT_INDICES = 256
_MODULES = {"torch": "torch", "cupy": "cupy", "jax": "jax.numpy", "jaxlib": "jax.numpy"}


def namespace(array: Array) -> Any:
    """The module whose functions take this array."""
    return _namespace_of(type(array))  # type: ignore[arg-type]


@cache
def _namespace_of(kind: type) -> Any:
    roots = (base.__module__.partition(".")[0] for base in kind.__mro__)
    return next((sys.modules[_MODULES[root]] for root in roots if root in _MODULES), np)


def is_mutable(array: Array) -> bool:
    return namespace(array).__name__ != "jax.numpy" and not isinstance(array, np.generic)


def size_of(array: Array) -> int:
    return math.prod(array.shape)


def dtype_of(array: Array) -> np.dtype:
    return _known_dtype(array.dtype)


_known_dtype = cache(as_dtype)


def cast(array: Array, dtype: np.dtype, copy: bool = False) -> Array:
    """With `copy`, the result is row-major and shares no memory."""
    xp = namespace(array)
    if xp is np:
        converted = convert(np.asarray(array), dtype)
        return np.array(converted, order="C", copy=converted is array or None) if copy else converted
    if xp.__name__ == "torch":
        layout = xp.contiguous_format if copy else xp.preserve_format
        return array.to(getattr(xp, dtype.name), copy=copy, memory_format=layout)
    if xp.__name__ == "cupy":
        return array.astype(dtype, order="C" if copy else "K", copy=copy)
    return array.astype(dtype, copy=copy)


def widened(array: Array) -> Array:
    return cast(array, widest(dtype_of(array)))


def working_dtype(*arrays: Array) -> np.dtype:
    """The narrowest float type of 32 bits or more that holds the values of all."""
    dtypes = map(dtype_of, arrays)
    return np.result_type(*(FLOAT32 if d.itemsize < 4 else FLOAT64 if d.kind in "iu" else d for d in dtypes))


def on_host(array: Array) -> np.ndarray:
    """The values as a NumPy array, in the same dtype."""
    name, dtype = namespace(array).__name__, dtype_of(array)
    if name != "torch":
        return array.get() if name == "cupy" else np.asarray(array)
    if dtype != BFLOAT16 and dtype not in MINIFLOATS:
        return array.numpy(force=True)
    return words(array.detach().resolve_neg()).numpy(force=True).view(dtype)


def beside(array: Array, other: Array) -> Array:
    """The values of `array`, in the framework and on the device of `other`."""
    xp = namespace(other)
    if namespace(array) is xp and (xp is np or array.device == other.device):
        return array
    values = on_host(array)
    if xp.__name__ != "torch":
        return xp.asarray(values)
    return xp.asarray(words(np.array(values)), device=other.device).view(getattr(xp, values.dtype.name))


def words(array: Array) -> Array:
    """A view in which equal elements have equal bits. No integer is as wide as a complex128."""
    if array.itemsize > 8:
        return array
    return array.view(getattr(namespace(array), f"int{8 * array.itemsize}"))


def same_bits(first: Array, second: Array) -> bool:
    if (tuple(first.shape), dtype_of(first)) != (tuple(second.shape), dtype_of(second)):
        return False
    if first.itemsize > 8 or first.nbytes <= _HOST_BLOCK:
        return on_host(first).tobytes() == on_host(second).tobytes()
    return bool((words(beside(first, second)) == words(second)).all())


def blocks(array: Array, size: int | None = None) -> Iterator[Index]:
    """Indices that cut an array into views of at most `size` elements, whatever its strides."""
    shape, size = tuple(array.shape), size or (_HOST_BLOCK if namespace(array) is np else _DEVICE_BLOCK)
    if math.prod(shape) <= size:
        yield (...,)
        return
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= size)
    step = size // math.prod(shape[axis + 1 :])
    for outer in np.ndindex(shape[:axis]):
        for start in range(0, shape[axis], step):
            yield (*outer, slice(start, start + step))


def blockwise(function: Callable[..., Any], first: Array, *others: Array, spare: Values = ()) -> Any:
    """An elementwise `function`, with temporaries of bounded size. It gives an array, or a tuple of them.

    The `others` broadcast to `first`. The leading results may be written over the `spare` arrays, which have
    their shape and dtype.
    """
    # Most calls are for small arrays, and end at the first test.
    if size_of(first) <= _HOST_BLOCK or not is_mutable(first) or len(pieces := list(blocks(first))) == 1:
        return function(first, *others)
    xp, results = namespace(first), list(spare)
    operands = [first, *(xp.broadcast_to(x, first.shape) for x in others)]
    for block in pieces:
        returned = function(*(x[block] for x in operands))
        parts = returned if isinstance(returned, tuple) else (returned,)
        results += [xp.empty_like(first, dtype=part.dtype) for part in parts[len(results) :]]
        for result, part in zip(results, parts, strict=True):
            result[block] = part
    return tuple(results) if isinstance(returned, tuple) else results[0]


def repeated(pattern: Array, shape: Sequence[int]) -> Array:
    """An array of this shape, filled with a flat pattern over and over."""
    size = math.prod(shape)
    if size > len(pattern):
        pattern = namespace(pattern).tile(pattern, (-(-size // len(pattern)),))
    return pattern[:size].reshape(tuple(shape))


def with_ending(array: Array, ending: np.ndarray) -> Array:
    """A row-major array with its last elements replaced, in place where it allows that."""
    flat = array.reshape(-1)
    if not is_mutable(array):
        return flat.at[-len(ending) :].set(ending).reshape(array.shape)
    words(flat)[-len(ending) :] = beside(words(ending), array)
    return array


@lru_cache(maxsize=128)
def sample_positions(total: int, count: int = _SAMPLE_SIZE) -> np.ndarray:
    """Flat positions spread over an array: all of a small one."""
    stretch = np.arange(min(total, count))
    if total <= count:
        return stretch
    # One from each stretch, at golden-ratio offsets, which no row length keeps in step with.
    return ((stretch + stretch * 0.6180339887 % 1) * (total / count)).astype(np.int64)


def sample(array: Array, positions: np.ndarray | None = None) -> np.ndarray:
    """The elements at some flat positions, on the host."""
    total = size_of(array)
    positions = sample_positions(total) if positions is None else positions
    if total <= max(len(positions), _SAMPLE_SIZE):
        return on_host(array).reshape(-1)[positions]
    if namespace(array) is np and array.flags.c_contiguous:
        return array.reshape(-1).take(positions)
    if not is_mutable(array):
        # JAX takes milliseconds to work out any other kind of index.
        return on_host(array.take(positions))
    if namespace(array) is np:
        return array[np.unravel_index(positions, array.shape)]
    key = id(positions), type(array), str(array.device)
    if key not in _INDICES:
        if len(_INDICES) >= _KEPT_INDICES:
            _INDICES.clear()
        _INDICES[key] = positions, beside(positions, array)
    # As integers, since not every float type has a kernel for it.
    return on_host(words(array).take(_INDICES[key][1])).view(dtype_of(array))


_INDICES: dict[Any, tuple[np.ndarray, Array]] = {}
"""Positions, by identity, and their copies on a device. Sending them takes longer than using them."""


def finite_or(array: Array, value: float) -> Array:
    """It may be `array` itself."""
    xp = namespace(array)
    if xp.__name__ == "torch" and array.is_floating_point():
        return array.nan_to_num(value, value, value)
    finite = xp.isfinite(array)
    return array if xp is np and finite.all() else xp.where(finite, array, value)


def norm(values: Array) -> float:
    """The Euclidean norm of wide values, safe from overflow and underflow of the squares."""
    xp, flat = namespace(values), values.reshape(-1)
    squares = float(xp.vdot(flat, flat).real)
    if 1e-280 < squares < 1e280 or not len(flat):
        return math.sqrt(squares)
    largest = float(abs(flat).max())
    return largest * float(xp.linalg.norm(flat / largest)) if 0 < largest < math.inf else largest


def quantile(values: np.ndarray, share: float) -> float:
    """The value below which `share` of the positive, finite `values` lie; 0 if there is none."""
    kept = values[(values > 0) & (values < np.inf)]
    if not kept.size:
        return 0.0
    position = int(share * kept.size)
    kept.partition(position)
    return float(kept[position])


def as_pairs(array: Array) -> Array:
    """A float array as it is, and a complex one as floats, its two parts on a last axis."""
    return namespace(array).stack([array.real, array.imag], -1) if dtype_of(array).kind == "c" else array


def from_pairs(pairs: Array, like: np.dtype) -> Array:
    return pairs[..., 0] + 1j * pairs[..., 1] if like.kind == "c" else pairs


def ulp(values: Array, dtype: np.dtype) -> Array:
    """The spacing of `dtype` at each of the wide `values`."""
    xp, info = namespace(values), limits(dtype)
    size = xp.clip(abs(values), float(info.smallest_normal), None)
    return size / xp.frexp(size)[0] * (float(info.eps) / 2)
