"""What every hazard starts from: a first call that was right."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...calls.call import Call
from ...calls.memory import NAN_GUARD
from ...calls.routine import Flat, Routine
from ...calls.stage import Stage
from ...inputs.changes import redrawn
from ...inputs.layouts import Layout
from ...numerics.arrays import Values, same_bits
from ...numerics.errors import UsageError, is_out_of_memory, tolerated
from ...results.findings import Fault, Finding, one_line, raised
from ..changes import changed_inputs
from ..judge import Verdicts

_FAR = 2.0**-8
"""A rounding for which changed values move as far as they ever do."""
_NEAR_MISS, _PLAINLY = 1.5, 3
"""Times its limit."""


class Hazard(NamedTuple):
    """One more way of calling a kernel. Each module beside this one has one, as `HAZARD`."""

    name: str
    """What its findings give, and what `Contract(skip=...)` takes."""
    remedy: str
    trials: Callable[["Baseline"], Iterator["Trial"]]
    """It yields none where it does not apply."""


@dataclass
class Trial:
    circumstance: str
    """The end of a sentence about a wrong result."""
    run: Callable[[], list[Finding]]
    may_refuse: bool = True
    """Whether a kernel that raises passes, with a note."""
    refused: bool = False


class _Raised(Exception):
    """Carries the kernel's own exception."""


@dataclass(frozen=True)
class Baseline:
    call: Call
    judge: Verdicts
    stage: Stage
    cold: Values
    make_judge: Callable[[Call], Verdicts]
    learnt: set[str] = field(default_factory=set)
    """What one hazard has found out for a later one."""

    def findings(self, hazard: Hazard) -> list[Finding]:
        if hazard.name in self.call.contract.skip or self.call.hurried:
            return []
        return next(filter(None, (self._attempt(hazard, trial) for trial in hazard.trials(self))), [])

    @cached_property
    def own_rules(self) -> set[str]:
        """Those of the forward that its author wrote. The framework's own can have none of their faults."""
        forward = self.call.origin
        kernel, wrt = (
            forward.kernel,
            self.call.wrt if self.call.forward is forward else forward.differentiable(),
        )
        if kernel.framework.modes.names:
            with tolerated(), kernel.active(forward.args):
                arrays = kernel.copies(forward.args)
                function = kernel.of_some(arrays, wrt, kernel.zeros)
                kernel.record.runs += 1
                return kernel.framework.modes.own_rules(
                    function, [arrays[k] for k in wrt], self.call is forward
                )
        return set()

    @property
    def is_first_backward(self) -> bool:
        return self.call.forward is self.call.origin

    def other_values(self) -> Values:
        """Arguments that the kernel would accept as well."""
        call = self.call
        cotangents = redrawn(call.args[: call.cotangents], _FAR, 1, within_range=False)
        with self.running():
            return [*cotangents, *changed_inputs(call, _FAR, call.seed % 64)]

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

    def run_as(self, function: Flat) -> Values:
        """The first call again, with the kernel reached in another way."""
        with self.running():
            return self.stage.run(self.call.args, function=function)

    def same_answer(self, results: Values) -> list[Finding]:
        """Each call that rounds otherwise would be one more chance of bad luck, so a near miss is let go."""
        findings = [] if identical(results, self.cold) else self.judge.findings(results)
        return [finding for finding in findings if not 1 < finding.tolerance_used <= _NEAR_MISS]

    def _attempt(self, hazard: Hazard, trial: Trial) -> list[Finding]:
        try:
            findings = trial.run()
        except Fault as fault:
            findings = [fault.finding]
        except _Raised as wrapped:
            slipped = isinstance(wrapped.args[0], NameError) or "'NoneType'" in str(wrapped.args[0])
            if trial.may_refuse and not slipped and device_works(self.call.kernel):
                self.call.record.note(
                    f"The kernel refused a call {trial.circumstance} ({one_line(wrapped.args[0])})."
                )
                trial.refused = True
                return []
            findings = [raised(wrapped.args[0])]

        def labelled(finding: Finding) -> Finding:
            # Just past its limit, a result shows a small error that the first call had too.
            remedy = finding.remedy or (hazard.remedy if finding.tolerance_used > _PLAINLY else "")
            return replace(finding, hazard=hazard.name, circumstance=trial.circumstance, remedy=remedy)

        return [finding if finding.hazard == "redraws" else labelled(finding) for finding in findings]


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
