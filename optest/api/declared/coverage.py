"""Counts a test's cases, and refuses a pass that rests on too few of them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ...calls.call import Call
from ...inputs.plan import resampled
from ...inputs.space import Draft, Space
from ...inputs.tensor import OneOf
from ...numerics.errors import UsageError
from ...results.findings import Finding
from ...results.records import Record

_LEAST_SHARE, _FEW_CASES = 1 / 5, 10
"""Of a test's cases, where it has that many. A narrow domain that is not declared leaves about a third."""


class Attempt(NamedTuple):
    status: str
    """"passed", "failed", "uninformative", "out of domain" or "unsupported"."""
    findings: Sequence[Finding] = ()
    call: Call | None = None
    cause: BaseException | None = None


class Coverage:
    def __init__(self, space: Space, record: Record) -> None:
        self.space, self.record = space, record
        self._judged: list[Draft] = []
        self._causes: dict[str, BaseException] = {}
        self._compared = False

    def count(self, attempt: Attempt, draft: Draft | None = None) -> Attempt:
        if not attempt.findings:
            self.record.cases[attempt.status] = self.record.cases.get(attempt.status, 0) + 1
        if attempt.cause:
            self._causes.setdefault(attempt.status, attempt.cause)
        if attempt.status == "unsupported":
            self.record.note(f"Some cases were skipped: {self._causes['unsupported']}")
        if attempt.call and not attempt.findings:
            self._compared |= any(attempt.call.kernel.result_sizes)
            self._judged += [draft] if draft else []
        return attempt

    def unjudged(self) -> Iterator[tuple[str, Any]]:
        """The values of a `OneOf` that no case has had so far."""
        for name, rule in (*self.space.free.items(), *self.space.sampled.items()):
            for value in rule.values if isinstance(rule, OneOf) else ():
                chosen = (d.sizes[name] if name in self.space.free else d.attrs[name] for d in self._judged)
                if not any(own is value or (type(own) is int and own == value) for own in chosen):
                    yield name, value

    def drafts_with(self, name: str, value: Any, typical: Draft) -> Iterator[Draft]:
        """In turn with other sizes and attributes, in case those were what did not suit it."""
        for draft in resampled(self.space, typical):
            table = "sizes" if name in self.space.free else "attrs"
            yield replace(draft, **{table: {**getattr(draft, table), name: value}})  # type: ignore[arg-type]

    def require_enough(self) -> None:
        cases = self.record.cases
        passed, refused = cases.get("passed", 0), cases.get("unsupported", 0)
        tried = sum(cases.values()) - refused
        # A kernel that takes only its few trivial cases, such as sums of no terms, has not been tested.
        if refused and (not self._compared or tried < _LEAST_SHARE * (tried + refused)):
            raise self._causes["unsupported"]
        counts = ", ".join(f"{number} {status}" for status, number in cases.items())
        if not passed or (tried >= _FEW_CASES and passed < _LEAST_SHARE * tried):
            raise UsageError(
                f"{'Too few' if passed else 'No'} generated cases could be judged ({counts}): give each "
                "Tensor its low= and high=, declare the sizes that suit, or make valid inputs in prepare."
            ) from self._causes.get("out of domain")
        if not self._compared:
            raise UsageError(
                f"Every case that could be judged was empty ({counts}), so nothing was compared. "
                "Allow sizes above 0, and give each Tensor a domain inside the reference's."
            )


def unjudged_value(name: str, value: Any, attempt: Attempt) -> UsageError:
    error = UsageError(
        f"{name}={value!r} is listed, but no case with it could be judged ({attempt.status}). "
        "Mend the reference or the domain, or take it out of its OneOf."
    )
    error.__cause__ = attempt.cause
    return error
