"""What a check found wrong, as data."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import SkipTest

import numpy as np

from ..numerics.arrays import Array, dtype_of, sample, size_of, ulp
from ..numerics.bits import crude_rounding
from ..numerics.compare import Comparison, Limits, find_worst
from ..numerics.dtypes import is_inexact, widen
from ..numerics.errors import UsageError, is_out_of_memory
from ..numerics.tolerances import Standard
from .patterns import describe_pattern, error_map


@dataclass(frozen=True)
class Finding:
    """One fault, from `KernelError.findings`.

    Attributes:
        kind: "values", "shape", "dtype", "place", "missing", "subgradient", "overwritten", "out of bounds",
            "unrepeatable", "frequencies", "schema", "exception" or "tolerance".
        subject: What is wrong, such as "output 0" or "the gradient of x".
        complaint: The rest of a sentence that starts with the subject.
        hazard: "first call", "redraws" (an error that lasts), or a name that `Contract(skip=...)` takes.
        wrong, total: For wrong values, how many elements are over their limit, and out of how many.
        index, actual, expected, limit: The worst element, its two values, and the error that was allowed.
        pattern: What the errors have in common, in words.
        cause: What the kernel raised.
    """

    kind: str
    subject: str
    complaint: str
    hazard: str = "first call"
    circumstance: str = ""
    remedy: str = ""
    wrong: int = 0
    total: int = 0
    shape: tuple[int, ...] = ()
    index: tuple[int, ...] | None = None
    actual: Any = None
    expected: Any = None
    limit: float = 0.0
    ulp: float = 0.0
    tolerance_used: float = float("inf")
    pattern: str = ""
    error_map: list[list[float]] | None = field(default=None, repr=False)
    cause: BaseException | None = field(default=None, repr=False, compare=False)


class Fault(Exception):
    """Carries a finding out of a call that cannot go on."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding.complaint)
        self.finding = finding


class Unfair(Exception):
    """Inputs that optest made say nothing about the kernel. The argument is the name they are counted by."""


@contextmanager
def outside_domain() -> Iterator[None]:
    """A reference that raises on generated inputs is outside its domain, unless the error is a slip."""
    try:
        yield
    except (Fault, UsageError, NameError, AttributeError, ImportError):
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise Unfair("out of domain") from error


def value_finding(
    subject: str,
    actual: Array,
    bounds: Limits,
    result: Comparison,
    complaint: str = "",
    judged: np.ndarray | None = None,
) -> Finding:
    """`judged` holds the flat positions of the elements that have an expected value, if not all do."""
    standard, worst = bounds.standard, find_worst(actual, bounds)
    if result.wrong:
        some = "" if judged is None else "at least "
        complaint = f"is wrong in {some}{result.wrong:,} of {size_of(actual):,} elements"
    elif not complaint:
        complaint = f"is wrong as a whole: its errors are {result.aggregate:.3g} times what rounding allows"
    there = bounds.at(np.array([worst.position]))
    found, wanted = widen(sample(actual, np.array([worst.position]))), there.expected
    if there.low is not None and there.low[0] < there.high[0] and np.isfinite(found[0]):
        wanted = np.clip(found, there.low, there.high)
    noise = standard.bounds.aggregate if is_inexact(standard.storage) else 0.0
    if judged is None:
        pattern = describe_pattern(actual, bounds.expected, worst.shares > 1 if result.wrong else None, noise)
    else:
        pattern = describe_pattern(sample(actual, judged), sample(bounds.expected, judged), None, noise)
    return Finding(
        "values",
        subject,
        complaint,
        wrong=result.wrong,
        total=size_of(actual),
        shape=tuple(actual.shape),
        index=tuple(map(int, np.unravel_index(worst.position, actual.shape))),
        actual=found.item(),
        expected=wanted.item(),
        limit=worst.limit,
        ulp=float(ulp(np.nan_to_num(np.abs(wanted) * 1.0), standard.storage)[0])
        if is_inexact(standard.storage)
        else 0.0,
        tolerance_used=max(result.used, 1.001),
        pattern=pattern,
        error_map=error_map(worst.shares),
    )


def rounding_finding(subject: str, actual: Array, bounds: Limits, result: Comparison) -> Finding | None:
    """For a result that is inside its limits."""
    standard = bounds.standard
    if standard.tolerance.given() or dtype_of(actual) != standard.storage or actual.itemsize > 2:
        return None
    if not (crude := crude_rounding(sample(actual), sample(bounds.expected), standard)):
        return None
    complaint = "is inside the limits, but has an error that rounding does not explain"
    return replace(value_finding(subject, actual, bounds, result, complaint), pattern=crude)


def cannot_fail(subject: str, standard: Standard) -> Finding:
    given = ", ".join(f"{name}={value:g}" for name, value in standard.tolerance.given().items())
    complaint = f"is not zero, but {given} would accept all zeros for it, so this test cannot fail"
    return Finding(
        "tolerance", subject, complaint, remedy="Remove the tolerance: the default suits the data."
    )


def mismatch(kind: str, subject: str, actual: object, expected: object, remedy: str = "") -> Finding:
    complaint = f"has {kind} {actual} but should have {kind} {expected}"
    return Finding(kind, subject, complaint, remedy=remedy, actual=actual, expected=expected)


def raised(error: Exception) -> Finding:
    if isinstance(error, SkipTest) or is_out_of_memory(error):
        raise error
    return Finding("exception", "the kernel", f"raised {one_line(error)}", cause=error)


def one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200].rstrip('.')}"
