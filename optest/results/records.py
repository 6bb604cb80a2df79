"""What each check did, as plain data, for whoever listens."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal


@dataclass
class Record:
    """One check of one operator in one dtype on one place. Functions return it when the check passes.

    Attributes:
        operator, check, place, dtype, library: What ran.
        status, message: How it ended, and the failure or the reason for a skip.
        tolerance_used: The errors as a share of their limit: over 1 fails. It may be infinite.
        resolution: For a pass, about the smallest relative error that would have failed, were it the same in
            every element of a result. Of several results the bluntest counts, and of cases the sharpest.
        loosened: Each tolerance of yours that is wider than the default, and each contract field in force.
        notes: What the check could not cover, as sentences.
        cases: Generated cases by outcome: "passed", "uninformative", "out of domain" and "unsupported".
        runs: Calls of the kernel and of its reference, forward and backward.
        error_map: For a failure, error over limit across the first failing array, in at most 48 by 96 cells.
        layers: For two modules, the share of its limit that each paired submodule used, by name.

    Example:
        >>> record = check_output(np.square, (x,), reference=lambda x: x * x)
        >>> assert record.tolerance_used < 0.5 and not record.loosened
    """

    operator: str
    check: Literal["output", "grad", "double_grad", "fuzz", "close"]
    place: str
    dtype: str
    library: str | None = None
    status: Literal["passed", "failed", "skipped"] = "passed"
    message: str = ""
    tolerance_used: float = 0.0
    loosened: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    cases: dict[str, int] = field(default_factory=dict)
    runs: int = 0
    error_map: list[list[float]] | None = None
    resolution: float | None = None
    layers: dict[str, float] = field(default_factory=dict)

    def count(self, tolerance_used: float, loosened: list[str], resolution: float | None = None) -> None:
        self.tolerance_used = max(self.tolerance_used, tolerance_used)
        if resolution is not None:
            self.resolution = min(resolution, self.resolution or resolution)
        self.loosened.extend(entry for entry in loosened if entry not in self.loosened)

    def note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)


record_listeners: list[Callable[[Record], None]] = []
progress_hint: ContextVar[str] = ContextVar("progress_hint", default="")
"""Follows the name of each activity."""
progress_listeners: list[Callable[[str, int, int], None]] = []


def publish(record: Record) -> None:
    for listener in record_listeners:
        listener(record)


def show_progress(activity: str, done: int, total: int) -> None:
    for listener in progress_listeners:
        listener(activity + progress_hint.get(), done, total)
