"""The one table of limits, and the standard that an array is held to."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from ..errors import UsageError, unknown_name
from .dtypes import BFLOAT16, FLOAT8, FLOAT32, is_inexact, limits, unit_roundoff


class Limits(NamedTuple):
    """In units of the unit roundoff."""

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
    output: Limits
    gradient: Limits


# Half types allow a chain of about twenty roundings. float32 allows a serial sum of some ten thousand terms.
# float64 allows what its reference gets wrong too, and stays 200 times below one float32 rounding.
# A float8 value is rounded once, from arithmetic that is bfloat16 at worst.
_HALF = Limits(6, 6, 2), Limits(10, 10, 2)
_SINGLE = Limits(256, 256, 64), Limits(256, 256, 64)
_DOUBLE = Limits(2**22, 2**22, 2**20), Limits(2**22, 2**22, 2**20)
_QUARTER = Limits(1.4, 0.4, 1), Limits(1.4, 0.4, 1)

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
        "float8_e5m2": Row(2**-3, 2**-2, *_QUARTER),
    }
)


@dataclass(frozen=True)
class Tolerance:
    """What the caller asked for. Normally nothing."""

    rtol: float | None = None
    atol: float | None = None
    max_relative_error: float | None = None
    max_ulp: float | None = None

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            if not isinstance(value, int | float | np.floating) or not 0 <= value < math.inf:
                raise UsageError(f"{name}={value!r} is not a tolerance: give a finite number, 0 or more.")
        if self.max_ulp is not None and len(self.given()) > 1:
            raise UsageError("max_ulp replaces rtol and atol: give one or the other.")

    @property
    def uses_sensitivity(self) -> bool:
        """False where the caller has fixed each element's limit."""
        return self.max_ulp is None and (self.atol is None or self.max_relative_error is not None)

    def given(self) -> dict[str, float]:
        return {name: value for name, value in vars(self).items() if value is not None}


@dataclass(frozen=True)
class Standard:
    """How closely one array must agree."""

    row: Row
    """Of the coarsest precision that went into the array."""
    storage: np.dtype
    gradient: bool = False
    tolerance: Tolerance = Tolerance()
    keeps_subnormals: bool = False

    @property
    def limits(self) -> Limits:
        """The row's limits as plain fractions."""
        units = self.row.gradient if self.gradient else self.row.output
        return Limits(*(limit * self.row.unit_roundoff for limit in units))

    @property
    def smallest_normal(self) -> float:
        return float(limits(self.storage).smallest_normal)

    @property
    def may_flush(self) -> bool:
        return not self.keeps_subnormals and flushable(self.storage)

    def loosened(self) -> list[str]:
        """The caller's tolerances that can accept what the table would not."""
        default = self.limits.relative
        bounds = {"rtol": default, "max_relative_error": default, "atol": 0.0}
        bounds["max_ulp"] = default / (2 * unit_roundoff(self.storage) or 1)
        return [f"{name}={value:g}" for name, value in self.tolerance.given().items() if value > bounds[name]]


def flushable(dtype: np.dtype) -> bool:
    """Whether hardware and compilers commonly flush this type's subnormals to zero."""
    return dtype in (FLOAT32, BFLOAT16)


def coarsest(dtypes: Iterable[np.dtype], declared: str | None = None) -> Row:
    """The row of the least precise of `dtypes` and of the precision that a contract declares."""
    if declared is not None and declared not in TOLERANCES:
        raise unknown_name("precision", declared, TOLERANCES, "Contract")
    rows = [TOLERANCES[dtype.name] for dtype in set(dtypes) if is_inexact(dtype)]
    return max([*rows, TOLERANCES[declared or "float64"]])


def computing_dtypes(arrays: Iterable[np.ndarray | None]) -> list[np.dtype]:
    """The dtypes among `arrays` that a kernel may compute in: float8 is only stored."""
    return [array.dtype for array in arrays if array is not None and array.dtype not in FLOAT8]
