"""The calls that every check makes: cold, again, with other values, in other layouts, on another stream."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from time import perf_counter
from typing import Protocol
from unittest import SkipTest

import numpy as np

from ..errors import UsageError
from ..inputs.changes import slightly_changed
from ..inputs.layouts import LAYOUTS, Layout, broadcast, differs_from_dense
from ..numerics.blocks import root_mean_square
from ..numerics.compare import Leeway, compare
from ..numerics.dtypes import same_bits
from ..numerics.sensitivity import Values
from .findings import Fault, Finding, Unfair, value_finding
from .memory import HIGH_GUARD, LOW_GUARD
from .problem import Problem
from .routine import Routine
from .staging import Stage

LATER_MARGIN = 2
"""For changed inputs: a stale value is far out, and a near miss would be a second chance of bad luck."""
_ALONE = 8
"""How many arguments get a call in which they alone are transposed."""
_REMEDIES = {
    "repeat": "A race, state kept between calls, or a read outside the inputs can do this.",
    "changed inputs": "If it keeps values from its first call on purpose, declare Contract(stateful=True).",
    "layout": "Use the strides or raise an error; or declare Contract(contiguous=True).",
    "stream": "Launch on the caller's current stream; or declare Contract(default_stream=True).",
}


class Judge(Protocol):
    def __call__(self, results: Values) -> list[Finding]:
        """What is wrong with these results of the problem's arguments."""

    def at(self, args: Values) -> "Judge | None":
        """The judge for other arguments, or None if nothing can say what is right there."""


def run_trials(problem: Problem, judge: Judge) -> list[Finding]:
    """The findings of the first call that has any."""
    stage = Stage(problem, problem.layouts)
    try:
        cold = stage.call(problem.args)
    except Fault as fault:
        return [fault.finding]
    except Exception as error:
        if not problem.generated or isinstance(error, UsageError):
            raise
        return [raised(error)]
    _note_what_is_unwatched(problem)
    return judge(cold) or next(filter(None, _Trials(problem, judge, stage, cold).all()), [])


def raised(error: Exception) -> Finding:
    if isinstance(error, SkipTest):
        raise error
    return Finding("exception", "the kernel", f"raised {_one_line(error)}")


def device_works(kernel: Routine) -> bool:
    """False after an illegal access, which is no refusal."""
    with suppress(Exception), kernel.active([]):
        kernel.framework.to_numpy(kernel.zeros((1,), np.dtype("float32")))
        return True
    return False


def _one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200].rstrip('.')}"


def _note_what_is_unwatched(problem: Problem) -> None:
    framework = problem.kernel.framework
    if not framework.has_views:
        problem.record.note(f"Not checked: fences, layouts and streams, which {framework.name} hides.")
    elif framework.unfenced and problem.contract.fenced:
        problem.record.note(f"Not fenced: {framework.unfenced}.")


def _identical(first: Values, second: Values) -> bool:
    return len(first) == len(second) and all(
        a is b if a is None or b is None else same_bits(a, b) for a, b in zip(first, second, strict=True)
    )


class _Trials:
    def __init__(self, problem: Problem, judge: Judge, stage: Stage, cold: Values) -> None:
        self.problem, self.judge, self.stage, self.cold = problem, judge, stage, cold
        self.contract = problem.contract
        self.duration = 0.0

    def all(self) -> Iterator[list[Finding]]:
        if self.contract.deterministic is not False:
            yield self._trial("repeat", "on a second call with the same inputs", self._repeat)
        if not self.contract.stateful:
            yield self._trial("changed inputs", "on a later call with other values", self._changed)
        if not self.contract.contiguous and self.problem.kernel.framework.has_views:
            yield from self._layouts()
        if not self.contract.default_stream and self.problem.kernel.device.place != "cpu":
            yield self._trial("stream", "on a side stream, behind a slow producer", self._side_stream)

    def _trial(self, hazard: str, circumstance: str, attempt: Callable[[], list[Finding]]) -> list[Finding]:
        try:
            findings = attempt()
        except Fault as fault:
            findings = [fault.finding]
        except (UsageError, Unfair):
            raise
        except Exception as error:
            if hazard == "layout" and device_works(self.problem.kernel):
                raise _Refused(_one_line(error)) from None
            findings = [raised(error)]
        return [
            replace(f, hazard=hazard, circumstance=circumstance, remedy=f.remedy or _REMEDIES[hazard])
            for f in findings
        ]

    def _same_answer(self, results: Values) -> list[Finding]:
        return [] if _identical(results, self.cold) else self.judge(results)

    def _repeat(self) -> list[Finding]:
        started = perf_counter()
        results = self.stage.call(self.problem.args, HIGH_GUARD)
        self.duration = perf_counter() - started
        findings = self._same_answer(results)
        if findings or not self.contract.deterministic:
            return findings
        remedy = "The contract declares deterministic=True."
        return [
            Finding("unrepeatable", self.problem.subject(k), "differs in its bits", remedy=remedy)
            for k, pair in enumerate(zip(results, self.cold, strict=True))
            if not _identical(pair[:1], pair[1:])
        ]

    def _changed(self) -> list[Finding]:
        record = self.problem.record
        count, coherent = self.problem.cotangents, self.problem.coherent
        args = [*coherent, *slightly_changed(self.problem.args[count:], within_range=self.problem.generated)]
        if _identical(args, self.problem.args):
            return []
        with suppress(Unfair):
            if judge := self.judge.at(args):
                used, findings = record.tolerance_used, judge(self.stage.call(args, LOW_GUARD))
                record.tolerance_used = used
                return [finding for finding in findings if finding.tolerance_used > LATER_MARGIN]
            record.note("Not checked: changed inputs, for want of a reference or a wider kernel.")
        return []

    def _layouts(self) -> Iterator[list[Finding]]:
        args = self.problem.args
        for name, lay_out in LAYOUTS.items():
            layouts = {k: lay_out(arg.shape) for k, arg in enumerate(args) if arg is not None}
            layouts = {k: x for k, x in layouts.items() if differs_from_dense(x, np.asarray(args[k]).shape)}
            findings = self._in_layout(name, layouts) if layouts else []
            yield findings or []
            # A refusal may concern one argument only. And arrays that are all transposed alike can pass.
            if len(layouts) > 1 and (findings is None or name == "transposed"):
                for k in list(layouts)[:_ALONE]:
                    yield self._in_layout(name, {k: layouts[k]}) or []
        if any(arg is not None and arg.size > 1 for arg in args[: self.problem.cotangents]):
            yield self._unless_refused("a stride-0 cotangent", self._stride_zero) or []

    def _in_layout(self, name: str, layouts: dict[int, Layout]) -> list[Finding] | None:
        stage = Stage(self.problem, [layouts.get(k) for k in range(len(self.problem.args))])
        which = f"{', '.join(self.problem.names[k] for k in layouts)} {name}"
        return self._unless_refused(which, lambda: self._same_answer(stage.call(self.problem.args)))

    def _unless_refused(self, which: str, attempt: Callable[[], list[Finding]]) -> list[Finding] | None:
        try:
            return self._trial("layout", f"with {which}", attempt)
        except _Refused as refusal:
            self.problem.record.note(f"The kernel refused {which} ({refusal}).")
            return None

    def _stride_zero(self) -> list[Finding]:
        """The cotangent that the gradient of a sum sends back: one value, repeated by its strides."""
        problem, count = self.problem, self.problem.cotangents
        constant = [
            c if c is None or not c.size else np.full_like(c, c.flat[0]) for c in problem.args[:count]
        ]
        args = [*constant, *problem.args[count:]]
        layouts: Sequence[Layout | None] = [
            broadcast(arg.shape) if k < count and arg is not None else None for k, arg in enumerate(args)
        ]
        wanted, found = Stage(problem).call(args), Stage(problem, layouts).call(args)
        findings = []
        for k, (actual, expected, cold) in enumerate(zip(found, wanted, self.cold, strict=True)):
            if actual is not None and expected is not None and not same_bits(actual, expected):
                standard = problem.standard(expected.dtype)
                # The true gradient may vanish for a constant cotangent, and leave only rounding.
                leeway = Leeway(least_floor=4 * root_mean_square(np.asarray(cold)))
                result = compare(actual, expected, standard, leeway)
                if result.wrong:
                    findings.append(value_finding(problem.subject(k), actual, expected, result, standard))
        with suppress(Unfair):
            judge = self.judge.at(args) if findings else None
            return findings if judge is None or judge(found) else []
        return []

    def _side_stream(self) -> list[Finding]:
        delay = min(max(2 * self.duration, 0.003), 0.2) if self.duration else 0.02
        results = Stage(self.problem).call_on_side_stream(self.problem.args, delay)
        return [] if results is None else self._same_answer(results)


class _Refused(Exception):
    pass
