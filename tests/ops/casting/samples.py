"""Hard inputs for cast, and their right results, worked out in exact arithmetic."""

from fractions import Fraction
from functools import cache
from math import copysign, inf, isfinite, isnan, nan

import ml_dtypes
import numpy as np

from optest import as_dtype

FLOATS = [as_dtype(n) for n in ("float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64")]


def every_value(dtype):
    return np.arange(2 if dtype.kind == "b" else 256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)


@cache
@np.errstate(all="ignore")
def hard_values(dtype):
    """Every value of a type of 16 bits or fewer. Of the others, those at and beside midpoints and limits."""
    if dtype.itemsize <= 2:
        return every_value(dtype)
    if dtype.kind == "c":
        parts = hard_values(np.zeros((), dtype).real.dtype)
        return np.stack([parts, np.roll(parts, 5)], axis=-1).view(dtype).ravel()
    if dtype.kind in "iu":
        # Every float type has a midpoint, or a limit, among the sums of these powers of two.
        bits, limits = range(8 * dtype.itemsize + 1), np.iinfo(dtype)
        centres = {(1 << high) + k * (1 << low) for high in bits for low in range(high) for k in (0, 1, 3)}
        near = {sign * centre + step for centre in centres for sign in (1, -1) for step in (-1, 0, 1)}
        return np.array(sorted(value for value in near if limits.min <= value <= limits.max), dtype)
    centres = np.concatenate([*map(_midpoints, FLOATS[:-1]), 2.0 ** np.arange(65), [0, inf, nan, 0.5, 127.5]])
    centres = np.concatenate([centres, -centres]).astype(dtype)
    return np.concatenate([centres, np.nextafter(centres, inf), np.nextafter(centres, -inf)])


def _midpoints(dtype):
    """Between all neighbours of a narrow type, or a sample of float32's; and at the edge of overflow."""
    wide = dtype.itemsize > 2
    bits = np.arange(0, 0x7F7FFFFF, 1_000_003) if wide else np.arange(256**dtype.itemsize // 2 - 1)
    lower, upper = (b.astype(f"u{dtype.itemsize}").view(dtype).astype(np.float64) for b in (bits, bits + 1))
    info = ml_dtypes.finfo(dtype)
    edge = float(info.max) + 2.0 ** (info.maxexp - 2 - info.nmant)
    return np.append(((lower + upper) / 2)[np.isfinite(upper)], edge)


def exact_cast(value, dtype):
    """The Python number that the Python number `value` becomes in `dtype`."""
    if dtype.kind == "b":
        return value != 0
    if dtype.kind == "c":
        part = np.zeros((), dtype).real.dtype
        return complex(exact_cast(value.real, part), exact_cast(value.imag, part))
    value = value.real
    if dtype.kind not in "iu":
        return _rounded(value, dtype)
    limits = np.iinfo(dtype)
    if isinstance(value, float):
        return 0 if isnan(value) else int(min(max(value, limits.min), limits.max))
    return (value - limits.min) % (1 << limits.bits) + limits.min


def _rounded(value, dtype):
    info, overflow = ml_dtypes.finfo(dtype), nan if dtype.name == "float8_e4m3fn" else inf
    if not isfinite(value):
        return value * overflow
    size = abs(Fraction(value))
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    step = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    # Python rounds a fraction to the nearest integer, ties to even.
    rounded = round(size / step) * step
    return copysign(overflow if rounded > float(info.max) else float(rounded), value)
