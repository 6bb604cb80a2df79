"""cast in NumPy. `astype` does the work, once the cases that it leaves to the processor are settled."""

import numpy as np


@np.errstate(all="ignore")
def convert(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.kind == "b":
        return np.asarray(x != np.zeros((), x.dtype))
    if dtype.kind == "c":
        result = np.zeros_like(x, dtype)
        result.real = convert(x.real if x.dtype.kind == "c" else x, result.real.dtype)
        if x.dtype.kind == "c":
            result.imag = convert(x.imag, result.real.dtype)
        return result
    if x.dtype.kind in "biu":
        return (
            x.astype(dtype) if dtype.kind in "iu" or dtype.itemsize >= 4 else _rounded_to_odd(x).astype(dtype)
        )
    real = x.real if x.dtype.kind == "c" else x
    # This is exact, and ml_dtypes converts between some of its types only by way of float32.
    real = real.astype(np.float32) if real.itemsize < 4 else real
    if dtype.kind in "iu":
        return _saturated(real, dtype)
    result = real.astype(dtype)
    # Processors differ in what they keep of a NaN. Every bit but the sign is what CUDA's conversions set.
    bits = result.view(f"u{dtype.itemsize}")
    np.copyto(bits, np.iinfo(bits.dtype).max >> 1, where=np.isnan(real))
    return result


def _rounded_to_odd(x: np.ndarray) -> np.ndarray:
    """Integers as float64, with the last bit set where any is lost, so that a second rounding is harmless."""
    if x.itemsize < 8:
        return x.astype(np.float64)
    lost = x & x.dtype.type(0x7FF)
    coarse = (x - lost) | (lost != 0).astype(x.dtype) << 11
    return np.where(np.abs(x.astype(np.float64)) < 2.0**53, x, coarse).astype(np.float64)


def _saturated(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    limits = np.iinfo(dtype)
    result = x.astype(dtype)
    np.copyto(result, limits.max, where=x >= float(limits.max))
    np.copyto(result, limits.min, where=x <= float(limits.min))
    np.copyto(result, 0, where=np.isnan(x))
    return result
