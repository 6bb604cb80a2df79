"""The dtypes that optest knows, and what it needs to know of each."""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from .errors import unknown_name

FLOAT64, FLOAT32, FLOAT16 = np.dtype("float64"), np.dtype("float32"), np.dtype("float16")
COMPLEX128, COMPLEX64 = np.dtype("complex128"), np.dtype("complex64")
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT4, EXPONENT = np.dtype(ml_dtypes.float4_e2m1fn), np.dtype(ml_dtypes.float8_e8m0fnu)
MINIFLOATS = (
    *(np.dtype(getattr(ml_dtypes, f"float8_{name}")) for name in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz")),
    EXPONENT,
    FLOAT4,
)
"""Floats of 8 bits or fewer. Values are stored in them, and never computed in them."""
_INEXACT: tuple[np.dtype, ...] = (FLOAT64, FLOAT32, FLOAT16, BFLOAT16, *MINIFLOATS, COMPLEX128, COMPLEX64)
_INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = {dtype.name: dtype for dtype in (*_INEXACT, *_INTEGERS, np.dtype(bool))}
_KNOWN, _INEXACT_SET = frozenset(DTYPES.values()), frozenset(_INEXACT)


def as_dtype(dtype: Any) -> np.dtype:
    """The NumPy dtype for a dtype of NumPy, CuPy, torch or JAX, or for its name."""
    if isinstance(dtype, np.dtype) and dtype in _KNOWN:
        return dtype
    name = np.dtype(dtype).name if isinstance(dtype, type | np.dtype) else str(dtype).removeprefix("torch.")
    name = FLOAT4.name if name == "float4_e2m1fn_x2" else name  # torch holds two in each byte.
    if name not in DTYPES:
        raise unknown_name("dtype", name, DTYPES)
    return DTYPES[name]


def is_inexact(dtype: np.dtype) -> bool:
    """Whether this is a float or complex type. NumPy's own test says no for bfloat16 and float8."""
    return dtype in _INEXACT_SET


def widest(dtype: np.dtype) -> np.dtype:
    """float64 for floats, complex128 for complex; integers and bool stay as they are."""
    if not is_inexact(dtype):
        return dtype
    return COMPLEX128 if dtype.kind == "c" else FLOAT64


@cache
def limits(dtype: np.dtype) -> Any:
    return ml_dtypes.finfo(dtype)


@cache
def unit_roundoff(dtype: np.dtype) -> float:
    """The largest relative error of rounding to `dtype`; zero for integers and bool."""
    return float(limits(dtype).eps) / 2 if is_inexact(dtype) else 0.0


def convert(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """`array` in `dtype`, rounded once, with no warning of overflow or NaN. It may be `array` itself."""
    if array.dtype == dtype:
        return array
    # For blocks that fit in cache, these two are several times as fast as astype.
    if array.dtype == FLOAT16 and dtype in (FLOAT32, FLOAT64) and 2**12 <= array.size <= 2**17:
        return _every_float16(dtype).take(array.view(np.uint16), mode="wrap")
    if array.dtype == BFLOAT16 and dtype == FLOAT32 and 2**12 <= array.size <= 2**17:
        words = array.view(np.uint16).astype(np.uint32)
        return np.left_shift(words, 16, out=words).view(FLOAT32)
    with np.errstate(all="ignore"):
        return array.astype(dtype)


@cache
def _every_float16(dtype: np.dtype) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.arange(2**16, dtype=np.uint16).view(FLOAT16).astype(dtype)


def widen(array: np.ndarray) -> np.ndarray:
    return convert(array, widest(array.dtype))


def with_precision(dtype: np.dtype, precision: np.dtype) -> np.dtype:
    """`dtype` changed to the float type `precision`. Complex stays complex; integers and bool stay."""
    if not is_inexact(dtype):
        return dtype
    if dtype.kind == "c":
        return COMPLEX128 if precision in (FLOAT64, COMPLEX128) else COMPLEX64
    return precision


@cache
def holds(dtype: np.dtype, value: float) -> bool:
    """Whether a float type has this special value: an infinity, NaN or zero."""
    return fits(np.array(value), dtype)


def fits(values: np.ndarray, dtype: np.dtype) -> bool:
    """Whether `dtype` holds every one of the wide `values` exactly."""
    return np.array_equal(widen(convert(values, dtype)), values, equal_nan=True)
