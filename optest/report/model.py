"""A run's results. These fields are the JSON format: add to them freely, but change none within a version."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields
from typing import Any

from ..results.records import Record

FORMAT, VERSION = "optest-report", 1
UNBOUNDED = 1e300
"""Stands for an infinite or NaN ratio, which JSON cannot hold, and still compares as over the limit."""


@dataclass(frozen=True)
class Subject:
    """One thing that can be checked."""

    operator: str
    check: str
    place: str
    library: str | None
    dtype: str

    @property
    def where(self) -> str:
        says_more = self.library and self.library.lower() != self.place
        return f"{self.place} ({self.library})" if says_more else self.place

    def __str__(self) -> str:
        return f"{self.operator} {self.check} on {self.where} in {self.dtype}"


@dataclass
class Check(Record):
    """The records of one test that have the same subject and status."""

    # Any text, unlike a record's: a later release may write kinds that this one does not know.
    check: str  # type: ignore[assignment]
    status: str = "passed"  # type: ignore[assignment]
    """A record's, or "xfailed" for a failure that its test expected."""
    count: int = 1  # type: ignore[assignment]
    """How many records were merged. 0 stands for a test that ended before its check did."""

    def __post_init__(self) -> None:
        if len({len(row) for row in self.error_map or ()}) > 1:
            raise ValueError("The rows of error_map differ in length")

    @classmethod
    def from_record(cls, record: Record) -> "Check":
        check = cls(**{part.name: _storable(getattr(record, part.name)) for part in fields(Record)})
        check.place = check.place.partition(":")[0]
        return check

    @property
    def subject(self) -> Subject:
        return Subject(self.operator, self.check, self.place, self.library, self.dtype)

    @property
    def key(self) -> tuple[Any, ...]:
        return self.subject, self.status, self.message if self.status == "skipped" else ""

    def absorb(self, earlier: "Check") -> None:
        """Add in an earlier check. The later message stays: a shrinker's last failure is its smallest."""
        self.count += earlier.count
        self.runs += earlier.runs
        self.tolerance_used = max(self.tolerance_used, earlier.tolerance_used)
        self.resolution = max(filter(None, [self.resolution, earlier.resolution]), default=None)
        self.loosened = list(dict.fromkeys(earlier.loosened + self.loosened))
        self.notes = list(dict.fromkeys(earlier.notes + self.notes))
        self.cases = dict(Counter(earlier.cases) + Counter(self.cases))


@dataclass
class Outcome:
    """What became of one pytest test."""

    id: str
    status: str = "not run"
    """"passed", "failed", "skipped", "xfailed" or "not run"."""
    message: str = ""
    duration: float = 0.0
    worker: str | None = None
    checks: list[Check] = field(default_factory=list)
    raised_at: str | None = None
    """The user's file and line of a failure."""
    cause: str | None = None
    """What a check found, without its figures, so that it is the same in every dtype and at every size."""
    traceback: str | None = None
    """Of an exception in the kernel or the reference."""


@dataclass
class Host:
    name: str
    devices: dict[str, list[str]] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)
    """Why each absent place or library is absent."""


@dataclass
class Report:
    started: str
    duration: float
    options: dict[str, Any]
    hosts: list[Host]
    problems: list[str]
    """What fails the run without failing a test."""
    warnings: list[str]
    tests: list[Outcome]
    never_tested: list[Subject]


def each_check(tests: Iterable[Outcome]) -> Iterator[tuple[Outcome, Check]]:
    return ((test, check) for test in tests for check in test.checks)


def to_json(value: Any) -> str:
    """Strict JSON, in ASCII, of data that may hold these dataclasses."""
    return json.dumps(value, default=vars, allow_nan=False)


def _storable(value: Any) -> Any:
    """A copy that holds only what JSON can: a record may have NumPy scalars and infinities."""
    match value.tolist() if hasattr(value, "tolist") else value:
        case float(ratio):
            return _bounded(ratio)
        case dict(parts):
            return {str(key): _storable(part) for key, part in parts.items()}
        case list(parts) | tuple(parts):
            return [_storable(part) for part in parts]
        case None | int() as plain:
            return plain
    return str(value)


def _bounded(ratio: float) -> float:
    if not ratio < UNBOUNDED:
        return UNBOUNDED
    rounded = float(f"{ratio:.4g}")
    # Rounding must not bring a failure back to its limit.
    return ratio if rounded == 1 else rounded
