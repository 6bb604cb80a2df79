"""What a check found wrong, as data."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..errors import UsageError
from ..numerics.compare import Comparison
from ..numerics.dtypes import is_inexact, ulp, widen
from ..numerics.patterns import describe_pattern, error_map
from ..numerics.tolerances import Standard


@dataclass(frozen=True)
class Finding:
    """One fault. The figures are filled in where it lies in an array's values."""

    kind: str
    """"values", "shape", "dtype", "place", "missing", "subgradient", "overwritten", "out of bounds",
    "unrepeatable", "exception" or "tolerance"."""
    subject: str
    """What is wrong, such as "output 0" or "the gradient of x"."""
    complaint: str
    """The rest of a sentence that starts with the subject."""
    hazard: str = "first call"
    """"first call", "repeat", "changed inputs", "layout" or "stream"."""
    circumstance: str = ""
    remedy: str = ""
    wrong: int = 0
    total: int = 0
    shape: tuple[int, ...] = ()
    index: tuple[int, ...] | None = None
    """Of the worst element, which the next four describe."""
    actual: Any = None
    expected: Any = None
    limit: float = 0.0
    ulp: float = 0.0
    tolerance_used: float = float("inf")
    pattern: str = ""
    error_map: list[list[float]] | None = field(default=None, repr=False)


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
        raise Unfair("out of domain") from error


def value_finding(
    subject: str,
    actual: np.ndarray,
    expected: np.ndarray,
    result: Comparison,
    standard: Standard,
    judged: np.ndarray | None = None,
) -> Finding:
    """`judged` holds the flat indices of the elements that have an expected value, if not all do."""
    if result.wrong:
        some = "" if judged is None else "at least "
        complaint = f"is wrong in {some}{result.wrong:,} of {result.total:,} elements"
    elif result.signature:
        complaint = "is inside the limits, but has an error that rounding does not explain"
    else:
        complaint = (
            f"is wrong as a whole: its root mean square relative error is "
            f"{result.aggregate * result.aggregate_limit:.3g}, and {result.aggregate_limit:.3g} is allowed"
        )
    shape, index = expected.shape, result.worst_index or (0,) * expected.ndim
    found, wanted = widen(np.asarray(actual[index])), widen(np.asarray(expected[index]))
    wrong = None if result.excess is None else result.excess > 1
    noise = standard.limits.aggregate if is_inexact(standard.storage) else 0.0
    if judged is not None:
        actual, expected, wrong = actual.reshape(-1)[judged], expected.reshape(-1)[judged], None
    pattern = result.signature or describe_pattern(actual, expected, wrong, noise)
    return Finding(
        "values",
        subject,
        complaint,
        wrong=result.wrong,
        total=result.total,
        shape=shape,
        index=index,
        actual=found.item(),
        expected=wanted.item(),
        limit=result.worst_limit,
        ulp=float(ulp(np.abs(wanted), standard.storage)) if is_inexact(standard.storage) else 0.0,
        tolerance_used=max(result.used, 1.001),
        pattern=pattern,
        error_map=None if result.excess is None else error_map(result.excess),
    )


def cannot_fail(subject: str, standard: Standard) -> Finding:
    given = ", ".join(f"{name}={value:g}" for name, value in standard.tolerance.given().items())
    complaint = f"is not zero, but {given} would accept all zeros for it, so this test cannot fail"
    return Finding(
        "tolerance", subject, complaint, remedy="Remove the tolerance: the default suits the data."
    )


def mismatch(kind: str, subject: str, actual: object, expected: object, remedy: str = "") -> Finding:
    complaint = f"has {kind} {actual} but should have {kind} {expected}"
    return Finding(kind, subject, complaint, remedy=remedy, actual=actual, expected=expected)
