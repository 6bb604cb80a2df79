"""The gradient check, of any order."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from ..errors import Unsupported
from ..numerics.blocks import norm
from ..numerics.compare import compare
from ..numerics.dtypes import as_pairs, widen
from ..numerics.sensitivity import Values
from ..numerics.tolerances import Standard, Tolerance, coarsest
from .cotangents import backward_problem
from .findings import Fault, Finding, Unfair, mismatch, outside_domain
from .form import inferred_finding, require_wide
from .hazards import LATER_MARGIN, run_trials
from .input_gradient import Blurred, InputGradient
from .partial import Loss, Partial, needs_reference
from .problem import Problem
from .routine import Routine
from .ties import tie_finding
from .wide_backward import Agreement, WideBackward, find_wide_backward

_LATER_EFFORT = 2.0**-12
"""Of the first call's: a stale value shows in any few elements."""


def check_gradients(
    problem: Problem, wrt: Sequence[int], order: int = 1, cotangents: Values | None = None
) -> list[Finding]:
    """Judge the backward for the inputs `wrt`. Outputs in `problem.ignored` get a cotangent of zero."""
    if not wrt:
        raise Unsupported(f"{problem.record.operator} has no float input, so it has no gradient to check.")
    try:
        backward = backward_problem(problem, wrt, cotangents)
        judge = GradientJudge(problem, backward, wrt)
        if problem.generated:
            judge.require_fair()
    except Fault as fault:
        return [fault.finding]
    findings = run_trials(backward, judge)
    if findings or order == 1:
        return findings
    # The backward is now the operator. Its own wide form has just been verified, if the reference has none.
    wide = judge.wide_backward
    trusted = backward.reference if wide and wide.independent and all(wide.verified) else None
    second = replace(backward, reference=trusted, result_dtypes=(), result_shapes=())
    varied = [k for k in second.differentiable() if k < backward.cotangents or k - backward.cotangents in wrt]
    return check_gradients(second, varied, order - 1)


def _direction_finding(gradient: InputGradient, found: Agreement) -> Finding:
    times = found.gap / found.allowed
    complaint = (
        f"disagrees with the forward's differences along one direction, by {times:.0f} times their noise"
    )
    return Finding(
        "values", gradient.subject, complaint, remedy="A float64 reference= would name the elements."
    )


def _require_something_judged(backward: Problem, judged: Sequence[InputGradient]) -> None:
    if judged and all(gradient.excused.all() for gradient in judged):
        raise Unsupported(
            f"{backward.record.operator} has no derivative at any of these inputs: choose others."
        )
    for gradient in judged:
        if count := np.count_nonzero(gradient.excused):
            backward.record.note(
                f"Not checked singly: {count:,} elements of {gradient.subject}, at jumps, poles or ties."
            )


class GradientJudge:
    def __init__(
        self, forward: Problem, backward: Problem, wrt: Sequence[int], first: "GradientJudge | None" = None
    ) -> None:
        """`first` is the judge of the first call, if this is for a later one."""
        self.forward, self.backward, self.wrt, self.first = forward, backward, wrt, first
        self.cotangents = backward.args[: backward.cotangents]
        self.accepted: Values | None = None

    def at(self, args: Values) -> "GradientJudge":
        forward = self.forward.with_args(args[self.backward.cotangents :])
        backward = replace(self.backward, args=args, generated=True, typical=False)
        judge = GradientJudge(forward, backward, self.wrt, self.first or self)
        judge.require_fair()
        return judge

    def require_fair(self) -> None:
        with outside_domain():
            base = self.loss.base
        # The kernel's own outputs may have overflowed, in which case they have no cotangent.
        usable = np.isfinite(base) & (self.loss.cotangent != 0)
        if self.first is None and not self.forward.ignored and not usable.all():
            raise Unfair("out of domain")

    @cached_property
    def loss(self) -> Loss:
        forward, wide = self.forward, self.forward.wide
        if wide is None:
            raise needs_reference(forward.record.operator, "does not run in float64 or float32")
        outputs = wide(forward.args)
        if len(outputs) != len(self.cotangents):
            complaint = f"returned {len(self.cotangents)} array(s) but should return {len(outputs)}"
            raise Fault(Finding("missing", "the kernel", complaint))
        for k, (output, cotangent) in enumerate(zip(outputs, self.cotangents, strict=True)):
            if output is not None and cotangent is not None:
                if forward.reference:
                    require_wide(forward, k, output, np.dtype(bool))
                if output.shape != cotangent.shape:
                    raise Fault(mismatch("shape", forward.subject(k), cotangent.shape, output.shape))
        return Loss(wide, forward.args, self.cotangents, outputs)

    @cached_property
    def partials(self) -> list[Partial]:
        known = [p.structure for p in self.first.partials] if self.first else [None] * len(self.wrt)
        return [Partial(self.loss, k, self.forward.rng, s) for k, s in zip(self.wrt, known, strict=True)]

    @cached_property
    def wide_backward(self) -> WideBackward | None:
        earlier = self.first.wide_backward if self.first else None
        if self.first:
            routine = earlier.routine if earlier else None
        else:
            routine = find_wide_backward(self.forward, self.backward, self.wrt)
        if routine is None:
            return None
        return WideBackward(routine, self.partials, routine is self.backward.reference, earlier)

    def __call__(self, results: Values) -> list[Finding]:
        try:
            return self._findings(results)
        except Fault as fault:
            return [fault.finding]

    def _findings(self, results: Values) -> list[Finding]:
        backward = self.backward
        if self.accepted is not None and self._agrees_with_accepted(results):
            return []
        absent = [backward.subject(j) for j, result in enumerate(results) if result is None]
        if absent and backward.needs_every_gradient:
            return [Finding("missing", subject, "is None but should be an array") for subject in absent]
        if len(absent) == len(results):
            if len(self.wrt) < len(self.forward.differentiable()) and backward.generated:
                raise Unfair("out of domain")
            raise Unsupported(f"The backward of {backward.record.operator} returns None for every input.")
        findings, judged, unfair = [], [], None
        for j, result in enumerate(results):
            if result is None:
                backward.record.note(
                    f"Not checked: {backward.subject(j)}, for which the backward gives None."
                )
            elif finding := inferred_finding(backward, j, result):
                findings.append(finding)
            elif result.size and self.loss.cotangent.size:
                stored = as_pairs(result, widened=False)
                standard = backward.standard(stored.dtype)
                judged.append(InputGradient(backward, self.partials[j], self._subject(j), stored, standard))
                try:
                    findings.extend(filter(None, [self._judge(j, judged[-1])]))
                except Unfair as error:
                    unfair = error
            elif widen(result).any():
                findings.append(
                    Finding("values", backward.subject(j), "should be zero: the outputs are empty")
                )
        if not findings and not backward.generated:
            _require_something_judged(backward, judged)
        if not findings and any(gradient.kinked.any() for gradient in judged):
            findings.extend(filter(None, [tie_finding(judged)]))
        if unfair and not findings:
            raise unfair
        if not findings and self.accepted is None:
            self.accepted = results
        return findings

    def _subject(self, j: int) -> str:
        is_complex = self.backward.result_dtypes[j].kind == "c"  # type: ignore[union-attr]
        return self.backward.subject(j) + (" (real and imaginary parts on a last axis)" if is_complex else "")

    def _agrees_with_accepted(self, results: Values) -> bool:
        return all(
            new is old
            if new is None or old is None
            else (new.shape, new.dtype) == (old.shape, old.dtype)
            and compare(new, old, self.backward.standard(old.dtype)).used <= 0.5
            for new, old in zip(results, self.accepted or (), strict=True)
        )

    def _judge(self, j: int, gradient: InputGradient) -> Finding | None:
        wide, effort = self.wide_backward, _LATER_EFFORT if self.first else 1.0
        if not self.first:
            self.partials[j].require_measurable(own=self.forward.reference is None)
        if wide and wide.verified[j]:
            return gradient.against_wide(wide, j)
        try:
            finding = gradient.by_probing(effort, may_blur=not wide or self.forward.reference is not None)
        except Blurred:
            assert wide
            return self._judge_as_a_whole(j, gradient.afresh(), wide)
        if not wide or (finding and (not self.first or finding.tolerance_used > LATER_MARGIN)):
            return finding
        return self._explain_disagreement(j, gradient, wide, effort)

    def _explain_disagreement(
        self, j: int, gradient: InputGradient, wide: WideBackward, effort: float
    ) -> Finding | None:
        """The kernel's elements pass, but the operator must answer for its own wide backward too."""
        is_kernel = self.backward.is_kernel(wide.routine)
        claimed = is_kernel or self.forward.reference is None or self.backward.wide_trust == "declared"
        if wide.independent or not claimed:
            return None
        found, ray = wide.agreement(j), self.partials[j].ray
        if found.gap <= found.allowed:
            return None
        if not is_kernel and (finding := self._probe_wide(j, wide.routine, effort)):
            return finding
        # Rounding to float32 inside can hide, from each element, a term that they show together.
        rounds = ray.signal * 2**-22 < ray.noise and norm(ray.errors) < norm(ray.slopes) / 256
        gross = found.gap > found.total / 16 + 8 * found.allowed
        return _direction_finding(gradient, found) if rounds and gross else None

    def _judge_as_a_whole(self, j: int, gradient: InputGradient, wide: WideBackward) -> Finding | None:
        """No single element can be measured, which leaves the one direction."""
        found = wide.agreement(j)
        if found.gap > 2 * found.allowed:
            return _direction_finding(gradient, found)
        if not found.allowed < found.size / 4:
            if self.backward.generated:
                raise Unfair("uninformative")
            raise needs_reference(self.forward.record.operator, "rounds too much to show its gradient")
        self.backward.record.note(f"Checked only as a whole: {gradient.subject}, for want of a reference.")
        return gradient.against_wide(wide, j)

    def _probe_wide(self, j: int, wide: Routine, effort: float) -> Finding | None:
        """Find the elements in which the operator's wide backward disagrees with its wide forward."""
        assert wide.precision is not None
        result = wide(self.backward.args)[j]
        if result is None or result.shape != self.backward.result_shapes[j]:
            return None
        stored = as_pairs(result, widened=False)
        # A function that makes no claim to float64 may work in float32 inside.
        precision = self.backward.contract.precision or (
            None if self.backward.wide_trust == "declared" else "float32"
        )
        standard = Standard(coarsest([stored.dtype], precision), stored.dtype, True)
        subject = f"{self._subject(j)} in {wide.precision}"
        problem = replace(self.backward, tolerance=Tolerance(), args=[*self.cotangents, *self.loss.args])
        return InputGradient(problem, self.partials[j], subject, stored, standard).by_probing(effort)
