"""What every hazard starts from: a first call that was right."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ...calls.call import Call
from ...calls.memory import NAN_GUARD
from ...calls.routine import Routine
from ...calls.stage import Stage
from ...errors import UsageError, is_out_of_memory, tolerated
from ...inputs.layouts import Layout
from ...numerics.arrays import Values, same_bits
from ...results.findings import Fault, Finding, one_line, raised
from ..judge import Verdicts


class Trial(NamedTuple):
    """How a hazard's findings are worded."""

    hazard: str
    circumstance: str
    remedy: str


class Refused(Exception):
    """The kernel raised, where it may."""


class _Raised(Exception):
    """Carries the kernel's own exception."""


@dataclass(frozen=True)
class Baseline:
    call: Call
    judge: Verdicts
    stage: Stage
    cold: Values

    @contextmanager
    def running(self) -> Iterator[None]:
        """Round a call of the kernel. What is raised anywhere else is not the kernel's doing."""
        try:
            yield
        except (Fault, UsageError):
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise _Raised(error) from error

    def run(
        self, args: Values, guard: int = NAN_GUARD, layouts: Sequence[Layout | None] | None = None
    ) -> Values:
        """In the first call's buffers, or in new ones with these `layouts`."""
        with self.running():
            return (self.stage if layouts is None else Stage(self.call, layouts)).run(args, guard)

    def same_answer(self, results: Values) -> list[Finding]:
        return [] if identical(results, self.cold) else self.judge.findings(results)

    def attempt(
        self, trial: Trial, run: Callable[[], list[Finding]], may_refuse: bool = False
    ) -> list[Finding]:
        try:
            findings = run()
        except Fault as fault:
            findings = [fault.finding]
        except _Raised as wrapped:
            if may_refuse and device_works(self.call.kernel):
                raise Refused(one_line(wrapped.args[0])) from None
            findings = [raised(wrapped.args[0])]
        return [
            f
            if f.hazard == "redraws"
            else replace(f, **trial._replace(remedy=f.remedy or trial.remedy)._asdict())
            for f in findings
        ]


def identical(first: Values, second: Values) -> bool:
    return len(first) == len(second) and all(
        a is b if a is None or b is None else same_bits(a, b) for a, b in zip(first, second, strict=True)
    )


def device_works(kernel: Routine) -> bool:
    """False after an illegal access, which is no refusal."""
    with tolerated(), kernel.active([]):
        kernel.framework.to_numpy(kernel.zeros((1,), np.dtype("float32")))
        return True
    return False
