"""The precisions that results are held to, the caller's own tolerances, and the table for plain arrays."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from .dtypes import BFLOAT16, FLOAT32, is_inexact, limits, unit_roundoff
from .errors import UsageError, unknown_name


class Bounds(NamedTuple):
    """For a comparison with no function to rerun, in units of the unit roundoff."""

    relative: float
    """Of each element's own magnitude."""
    absolute: float
    """Of the array's typical magnitude."""
    aggregate: float
    """On the root mean square of the scaled errors."""


class Row(NamedTuple):
    unit_roundoff: float
    rtol: float
    """What goes with a caller's `atol`."""
    output: Bounds
    gradient: Bounds


# Half types allow a chain of about twenty roundings. float32 allows a serial sum of some ten thousand terms.
# float64 allows what its reference gets wrong too, and stays 200 times below one float32 rounding.
# A float8 value is rounded once, from arithmetic that is bfloat16 at worst.
_HALF = Bounds(6, 6, 2), Bounds(10, 10, 2)
_SINGLE = Bounds(256, 256, 64), Bounds(256, 256, 64)
_DOUBLE = Bounds(2**22, 2**22, 2**20), Bounds(2**22, 2**22, 2**20)
_QUARTER = Bounds(1.4, 0.4, 1), Bounds(1.4, 0.4, 1)
# The nearest power of two is at most a third away, and the next one down a half.
_POWERS = Bounds(0.7, 1e-9, 1), Bounds(0.7, 1e-9, 1)

TOLERANCES: Mapping[str, Row] = MappingProxyType(
    {
        "float64": Row(2**-53, 1e-7, *_DOUBLE),
        "complex128": Row(2**-53, 1e-7, *_DOUBLE),
        "float32": Row(2**-24, 1e-5, *_SINGLE),
        "complex64": Row(2**-24, 1e-5, *_SINGLE),
        "tf32": Row(2**-11, 1e-3, *_HALF),
        "float16": Row(2**-11, 1e-3, *_HALF),
        "bfloat16": Row(2**-8, 1e-2, *_HALF),
        "float8_e4m3fn": Row(2**-4, 2**-3, *_QUARTER),
        "float8_e4m3fnuz": Row(2**-4, 2**-3, *_QUARTER),
        "float8_e5m2": Row(2**-3, 2**-2, *_QUARTER),
        "float8_e5m2fnuz": Row(2**-3, 2**-2, *_QUARTER),
        "float4_e2m1fn": Row(2**-2, 2**-1, *_QUARTER),
        "float8_e8m0fnu": Row(2**-1, 2**-1, *_POWERS),
    }
)
# float32 functions may be fast intrinsics, and a float64 reference is no more exact than its kernel.
_ROUNDINGS_PER_STEP = {2**-24: 16, 2**-53: 2**19}


def coarsest(dtypes: Iterable[np.dtype], declared: str | None = None) -> str:
    """The name of the least precise of `dtypes` and of the precision that a contract declares."""
    if declared is not None and declared not in TOLERANCES:
        raise unknown_name("precision", declared, TOLERANCES, "Contract")
    names = [dtype.name for dtype in dtypes if is_inexact(dtype)]
    return max([*names, declared or "float64"], key=lambda name: TOLERANCES[name].unit_roundoff)


def step_error(precision: str) -> float:
    """The largest relative error of one step of arithmetic in this precision."""
    unit = TOLERANCES[precision].unit_roundoff
    return unit * _ROUNDINGS_PER_STEP.get(unit, 1)


def flushable(dtype: np.dtype) -> bool:
    """Whether hardware and compilers commonly flush this type's subnormals to zero."""
    return dtype in (FLOAT32, BFLOAT16)


@dataclass(frozen=True)
class Tolerance:
    """What the caller asked for. Normally nothing.

    A dict gives a value for some results: an output by its position, and a gradient by its input's name.
    """

    rtol: Any = None
    atol: Any = None
    max_relative_error: Any = None
    max_ulp: Any = None

    def __post_init__(self) -> None:
        if self.singled_out():
            for key in self.singled_out():
                self.of(key)
            return
        for name, value in self.given().items():
            if not isinstance(value, int | float | np.floating) or not 0 <= value < math.inf:
                raise UsageError(f"{name}={value!r} is not a tolerance: give a finite number, 0 or more.")
        if self.max_ulp is not None and len(self.given()) > 1:
            raise UsageError("max_ulp replaces rtol and atol: give one or the other.")

    def singled_out(self) -> set[int | str]:
        return {key for value in vars(self).values() if isinstance(value, dict) for key in value}

    def of(self, result: int | str) -> "Tolerance":
        if not self.singled_out():
            return self
        return Tolerance(**{n: x.get(result) if isinstance(x, dict) else x for n, x in vars(self).items()})

    @property
    def fixes_limits(self) -> bool:
        """Whether it leaves simulated rounding no say in any element's limit."""
        return self.max_ulp is not None or (self.atol is not None and self.max_relative_error is None)

    def given(self) -> dict[str, float]:
        return {name: value for name, value in vars(self).items() if value is not None}


@dataclass(frozen=True)
class Standard:
    """What one array is held to."""

    storage: np.dtype
    precision: str
    """The coarsest that its arithmetic may have."""
    tolerance: Tolerance = Tolerance()
    keeps_subnormals: bool = False
    gradient: bool = False

    @property
    def bounds(self) -> Bounds:
        """The table's, as plain fractions."""
        row = TOLERANCES[coarsest([self.storage], self.precision)]
        return Bounds(
            *(limit * row.unit_roundoff for limit in (row.gradient if self.gradient else row.output))
        )

    @property
    def smallest_normal(self) -> float:
        return float(limits(self.storage if is_inexact(self.storage) else FLOAT32).smallest_normal)

    @property
    def may_flush(self) -> bool:
        return not self.keeps_subnormals and flushable(self.storage)

    def loosened(self) -> list[str]:
        """The caller's tolerances that can accept what the default would not."""
        default = self.bounds.relative
        most = {"rtol": default, "max_relative_error": default, "atol": 0.0}
        most["max_ulp"] = default / (2 * unit_roundoff(self.storage) or 1)
        return [f"{name}={value:g}" for name, value in self.tolerance.given().items() if value > most[name]]
