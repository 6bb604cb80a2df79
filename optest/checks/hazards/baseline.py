"""What every hazard starts from: a first call that was right."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ...calls.call import Call
from ...calls.routine import Routine
from ...calls.stage import Stage
from ...errors import UsageError, is_out_of_memory, tolerated
from ...numerics.arrays import Values, same_bits
from ...results.findings import Fault, Finding, Unfair, one_line, raised
from ..judge import Verdicts


class Trial(NamedTuple):
    """How a hazard's findings are worded."""

    hazard: str
    circumstance: str
    remedy: str


class Refused(Exception):
    """The kernel raised, where it may."""


@dataclass(frozen=True)
class Baseline:
    call: Call
    judge: Verdicts
    stage: Stage
    cold: Values

    def same_answer(self, results: Values) -> list[Finding]:
        return [] if identical(results, self.cold) else self.judge.findings(results)

    def attempt(
        self, trial: Trial, run: Callable[[], list[Finding]], may_refuse: bool = False
    ) -> list[Finding]:
        try:
            findings = run()
        except Fault as fault:
            findings = [fault.finding]
        except (UsageError, Unfair):
            raise
        except Exception as error:
            if may_refuse and not is_out_of_memory(error) and device_works(self.call.kernel):
                raise Refused(one_line(error)) from None
            findings = [raised(error)]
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
