"""The output check."""

from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from ..numerics.blocks import quantile
from ..numerics.compare import Comparison, Leeway, accepts_zeros, compare
from ..numerics.dtypes import FLOAT64, convert, is_inexact, limits, widen, widest
from ..numerics.sensitivity import Values
from ..numerics.tolerances import Standard, coarsest, computing_dtypes, flushable
from .conditioning import Conditioning, proves_nothing
from .fairness import judged_elements, where_it_binds
from .findings import Finding, Unfair, cannot_fail, outside_domain, value_finding
from .form import form_findings
from .hazards import run_trials
from .problem import Problem

_MIXED_MARGIN = 8
"""A half result is rounded by its size, which may be several times its sensitivity."""
_FEW = 64
"""Fewer values than this do not show an output's typical size."""


def check_outputs(problem: Problem) -> list[Finding]:
    """Judge the kernel by the problem's wide function."""
    judge = OutputJudge(problem)
    if problem.generated:
        judge.require_fair()
    return run_trials(problem, judge)


def check_stated_outputs(problem: Problem, stated: Values, originals: Values | None) -> list[Finding]:
    """Judge the kernel by values that the test states, which it may have made from unrounded `originals`."""
    return run_trials(problem, _StatedJudge(problem, stated, originals))


class OutputJudge:
    def __init__(self, problem: Problem, stated: Values | None = None) -> None:
        self.problem, self.stated = problem, stated

    @cached_property
    def expected(self) -> Values:
        if self.stated is not None:
            return self.stated
        assert self.problem.wide
        with outside_domain() if self.problem.generated else nullcontext():
            return self.problem.wide(self.problem.args)

    def require_fair(self) -> None:
        if any(e is not None and e.size for e in self.expected) and not any(
            np.any(bound) for bound in self._binding
        ):
            raise Unfair("out of domain")

    def at(self, args: Values) -> "OutputJudge | None":
        wide = self.problem.wide
        if wide is None or self.problem.is_kernel(wide):
            return None
        judge = OutputJudge(self.problem.with_args(args))
        judge.require_fair()
        return judge

    def __call__(self, results: Values) -> list[Finding]:
        findings = form_findings(self.problem, results, self.expected, from_reference=self.stated is None)
        if findings and len(results) != len(self.expected):
            return findings
        misshapen, unfair = {finding.subject for finding in findings}, None
        for k, (actual, expected) in enumerate(zip(results, self.expected, strict=True)):
            judged = k not in self.problem.ignored and self.problem.subject(k) not in misshapen
            if judged and actual is not None and expected is not None:
                try:
                    findings.extend(self.value_findings(k, actual, expected))
                except Unfair as error:
                    unfair = error
        if unfair and not findings:
            raise unfair
        return findings

    def value_findings(self, k: int, actual: np.ndarray, expected: np.ndarray) -> Iterator[Finding]:
        problem = self.problem
        standard = problem.standard(actual.dtype, expected.dtype)
        binding = (
            judged_elements(problem, self._binding[k], actual, expected) if problem.generated else np.True_
        )
        if not binding.all():
            actual, expected = (np.where(binding, x, x.dtype.type(0)) for x in (actual, expected))
            if problem.exhaustive:
                problem.record.note(
                    f"Not judged: {np.count_nonzero(~binding):,} values with no finite reference."
                )
        result = compare(actual, expected, standard)
        if not result.passed and problem.wide and self._flushed:
            expected = self._or_flushed(k, actual, expected)
            result = compare(actual, expected, standard)
        if not result.passed and problem.wide and problem.tolerance.uses_sensitivity:
            result = self._with_leeway(k, actual, expected, standard, result)
        if result.passed and (finer := self._at_own_precision(k, actual, expected, standard)):
            result, standard = finer
        problem.record.count(result.used, standard.loosened())
        if not result.passed:
            yield value_finding(problem.subject(k), actual, expected, result, standard)
        elif problem.typical and accepts_zeros(expected, standard):
            yield cannot_fail(problem.subject(k), standard)

    def _at_own_precision(
        self, k: int, actual: np.ndarray, expected: np.ndarray, standard: Standard
    ) -> tuple[Comparison, Standard] | None:
        """A half input may blur only its own share of a float32 output, such as an optimiser's step."""
        problem = self.problem
        own = replace(standard, row=coarsest([actual.dtype, expected.dtype], problem.contract.precision))
        mixed = own.row < standard.row and actual.dtype in computing_dtypes(problem.args)
        if not mixed or problem.tolerance.given() or not problem.wide or not problem.typical:
            return None
        result = compare(actual, expected, own)
        if not result.passed and self._conditioning:
            gain = _MIXED_MARGIN * standard.limits.aggregate / own.limits.aggregate
            self._conditioning.weights = [
                weight and max(weight, 1 / gain) for weight in self._conditioning.weights
            ]

            def compare_with(leeway: Leeway) -> Comparison:
                scaled = None if leeway.sensitivity is None else gain * leeway.sensitivity
                return compare(actual, expected, own, Leeway(scaled))

            result = self._conditioning.settle(k, compare_with)[0]
        return None if result.passed else (result, own)

    def _with_leeway(
        self, k: int, actual: np.ndarray, expected: np.ndarray, standard: Standard, plain: Comparison
    ) -> Comparison:
        floor = self._usual_size(k) if expected.size < _FEW else 0.0

        def compare_with(leeway: Leeway) -> Comparison:
            return compare(actual, expected, standard, leeway._replace(least_floor=floor))

        result, leeway = plain, Leeway()
        if self._conditioning is None:
            return plain
        if is_inexact(actual.dtype):
            result, leeway = self._conditioning.settle(k, compare_with)
        if result.wrong and (self.problem.generated or actual.dtype.kind in "iu"):
            expected = np.where(self._across_a_jump(k, actual, expected, leeway), actual, expected)
            result = compare_with(leeway)
        if result.passed and proves_nothing(self.problem, actual, expected, standard, leeway):
            return plain
        return result

    @cached_property
    def _conditioning(self) -> Conditioning | None:
        wide = self.problem.wide
        assert wide
        base = self.expected if self.stated is None else wide(self.problem.args)
        return Conditioning(self.problem, wide, wide, base) if len(base) == len(self.expected) else None

    def _run_wide(self, args: Values) -> Values:
        """The results for other values, with None for any that these make impossible or misshapen."""
        assert self.problem.wide
        with suppress(Exception):
            pairs = zip(self.problem.wide(args), self.expected, strict=True)
            return [new if np.asarray(new).shape == np.asarray(old).shape else None for new, old in pairs]
        return [None] * len(self.expected)

    @cached_property
    def _binding(self) -> list[np.ndarray]:
        return where_it_binds(self.problem, self.expected, self._run_wide)

    @cached_property
    def _flushed(self) -> Values:
        """The results with subnormal inputs taken as zero, if there are any such."""
        args = self.problem.args
        tiny = {
            k: (arg != 0) & (np.abs(arg) < limits(arg.dtype).smallest_normal)
            for k, arg in enumerate(args)
            if arg is not None and flushable(arg.dtype) and not self.problem.contract.subnormals
        }
        if not any(where.any() for where in tiny.values()):
            return []
        zeroed = [np.where(tiny[k], np.multiply(x, 0), x) if k in tiny else x for k, x in enumerate(args)]  # type: ignore[arg-type]
        return self._run_wide(zeroed)

    @np.errstate(all="ignore")
    def _or_flushed(self, k: int, actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
        other = self._flushed[k]
        if other is None:
            return expected
        found, kept, other = (widen(x) * 1.0 for x in (actual, expected, other))
        # Where flushing leaves the domain (0 / 0), anything may follow.
        other = np.where(np.isfinite(kept) & ~np.isfinite(other), found, other)
        closer = (
            (np.abs(found - other) < np.abs(found - kept))
            | (found == other)
            | np.isnan(found) & np.isnan(other)
        )
        return np.where(closer, convert(other, widest(expected.dtype)), widen(expected))

    def _usual_size(self, k: int) -> float:
        if self.problem.redraw is None:
            return 0.0
        others = [self._run_wide(self.problem.redraw())[k] for _ in range(24)]
        sizes = [np.abs(widen(other) * 1.0).reshape(-1) for other in others if other is not None]
        return quantile(np.concatenate(sizes), 0.75) if sizes else 0.0

    @np.errstate(all="ignore")
    def _across_a_jump(self, k: int, actual: np.ndarray, expected: np.ndarray, leeway: Leeway) -> np.ndarray:
        """The elements that are within a rounding of a jump, not on it, and out by no more than that jump."""
        conditioning = self._conditioning
        assert conditioning
        wanted = widen(expected) * 1.0
        error = np.abs(widen(actual) * 1.0 - wanted)
        on, near = np.zeros(wanted.shape), np.zeros(wanted.shape)
        # With the caller's own inputs, a quantiser is allowed float32's rounding and no more.
        reach = conditioning.reach if self.problem.generated else min(conditioning.reach, 2.0**-18)
        for _ in range(12):
            results_at = conditioning.ray()
            for movement, distance in ((on, 2.0**-44), (near, 2 * reach)):
                for other in (results_at(distance)[k], results_at(-distance)[k]):
                    if other is not None and other.shape == expected.shape:
                        np.fmax(movement, np.abs(widen(other) - wanted), out=movement)
        smooth = 0.0 if leeway.sensitivity is None else 8 * conditioning.reach * leeway.sensitivity
        across = (near > smooth) & (error <= 2 * near)
        # A few exact midpoints are settled by the reference's own rounding, which is no better.
        midpoints = (
            actual.dtype.kind in "iu" and np.mean(across & (on > 0) & (error > 0)) < 0.01 and error == 1
        )
        return np.asarray(across & ((on < error / 4) | midpoints))


class _StatedJudge:
    """Rounding an input can move a result a long way, so stated values are reached by two links."""

    def __init__(self, problem: Problem, stated: Values, originals: Values | None) -> None:
        self.problem, self.stated, self.originals = problem, stated, originals
        self.direct, self.by_wide = OutputJudge(problem, stated), OutputJudge(problem)

    def at(self, args: Values) -> OutputJudge | None:
        return self.direct.at(args)

    def __call__(self, results: Values) -> list[Finding]:
        return self.by_wide(results) if self._wide_kernel_agrees else self.direct(results)

    @cached_property
    def _wide_kernel_agrees(self) -> bool:
        """If not, the values were made from the rounded inputs, or the test or that kernel is wrong."""
        problem, wide = self.problem, self.originals and self.problem.wide
        if not wide or not self.originals or wide.precision is None:
            return False
        record = replace(problem.record, loosened=[])
        first = replace(
            problem,
            kernel=replace(wide, record=record),
            args=self.originals,
            result_dtypes=(),
            reference=wide,
            contract=replace(problem.contract, precision=None if wide.precision == FLOAT64 else "float32"),
        )
        return not OutputJudge(first, self.stated)(wide(self.originals))
