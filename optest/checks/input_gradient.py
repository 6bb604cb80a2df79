"""Judges the gradient of one input, against a wide backward or against measurements of the forward."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial as bind

import numpy as np

from ..numerics.compare import Comparison, Leeway, accepts_zeros, compare, scale_of
from ..numerics.dtypes import FLOAT64, limits
from ..numerics.probing import Bounds, Prober, as_columns
from ..numerics.screening import group_size, screen_groups
from ..numerics.sensitivity import Values
from ..numerics.tolerances import Standard
from ..records import show_progress
from .conditioning import Conditioning, proves_nothing
from .findings import Finding, Unfair, cannot_fail, value_finding
from .hidden_terms import HiddenTerms
from .partial import Partial, work_of_one_run
from .problem import Problem
from .wide_backward import WideBackward

_COLUMNS = 96
"""How many elements of each independent part are measured singly."""
_FEW, _MESSAGE_COLUMNS = 16, 512
_WORK = 2**30
"""Elements that the probes of one input's groups may read and write in all."""


class Blurred(Exception):
    pass


class InputGradient:
    """One judgement. All arrays are real, with a complex number's two parts on a last axis."""

    def __init__(
        self, problem: Problem, partial: Partial, subject: str, actual: np.ndarray, standard: Standard
    ) -> None:
        """`problem` is the backward's. `actual` keeps its own dtype."""
        self.problem, self.partial, self.subject, self.standard = problem, partial, subject, standard
        self.stored, self.actual = actual, actual.astype(float, copy=False)
        self.expected = self.actual
        self.judged: np.ndarray | None = None
        """The flat indices of the elements that have an expected value, if not all do."""
        self.kinked = np.zeros(actual.shape, bool)
        self.excused = np.zeros(actual.shape, bool)
        self.floor = self.least_floor = 0.0
        """The second keeps the first where subgradients of zero have replaced the wide values."""

    def afresh(self) -> "InputGradient":
        return InputGradient(self.problem, self.partial, self.subject, self.stored, self.standard)

    def against_wide(self, backward: WideBackward, j: int) -> Finding | None:
        """By the wide gradient `j`, a hair's breadth from the inputs."""
        self.expected = wide = backward.away(j, 1)
        result = self._compare()
        if not result.passed:
            # Where the true gradient is zero, the hair itself is all there is to see.
            with np.errstate(invalid="ignore"):
                drift = 2 * np.abs(backward.away(j, 2) - wide)
                self.expected = wide = np.where(np.abs(self.actual - wide) <= drift, self.actual, wide)
            result = self._compare()
        if not result.passed or not np.isfinite(wide).all():
            self.expected, other = wide.copy(), backward.away(j, -2.5)
            self.floor = scale_of(wide, self.standard, Leeway()).floor
            # Ties of three or more can look the same from two sides, but not in many places at once.
            few = 0 < result.wrong <= _FEW
            if few or not compare(other, wide, self.standard).passed or not np.isfinite(wide).all():
                self.least_floor = self.floor
                self._settle_kinks(wide, other)
                result = self._compare()
        return self._conclude(result, wide, bind(backward.gradient, j))

    def by_probing(self, effort: float = 1.0, may_blur: bool = True) -> Finding | None:
        """Raises `Blurred`, unless `may_blur`, if rounding in the forward hides most elements."""
        partial, size = self.partial, self.actual.size
        prober = partial.prober(size)
        self.floor = scale_of(self.actual, self.standard, Leeway()).floor
        most = max(4, int(effort * _WORK / 2 / work_of_one_run(partial.x, partial.loss.shapes)))
        limit, progress = self.standard.limits.aggregate, bind(show_progress, f"probing {self.subject}")
        found = screen_groups(prober, self.actual.reshape(-1), self.floor, limit, most, partial.rng, progress)
        columns = as_columns(prober.structure, found.chosen * 1.0, _COLUMNS)
        finding = self._plain_fault(prober, columns) if found.unexplained.mean() > 0.5 else None
        if finding is None:
            bounds = prober.measure(columns)
            finding = self._judge_measured(prober, bounds)
        if finding and self.judged is not None and 2 * finding.wrong > self.judged.size:
            return self._with_every_element(prober) or finding
        if finding or effort < 1:
            return finding
        self._note_coverage(bounds, found.group_size if self.floor else 1, may_blur)
        # Kinks make whole groups doubtful. Generated cases are many, so each need not be followed to its end.
        return self._follow_up(prober, found.unexplained, 0 if self.problem.generated else most // 16)

    def _plain_fault(self, prober: Prober, columns: np.ndarray) -> Finding | None:
        """Judge a few columns first, which is enough for a gradient that is wrong nearly everywhere."""
        count = max(2, math.ceil(64 / columns.shape[1]))
        if 2 * count > len(columns):
            return None
        used = self.problem.record.tolerance_used
        with suppress(Unfair):
            finding = self._judge_measured(prober, prober.measure(columns[:count]))
            if finding and self.judged is not None and 2 * finding.wrong > self.judged.size:
                return finding
        self.problem.record.tolerance_used = used
        return None

    def _follow_up(self, prober: Prober, pending: np.ndarray, budget: int) -> Finding | None:
        """Measure singly, in batches, up to `budget` of each part's `pending` elements."""
        for _ in range(budget // _COLUMNS):
            if not pending.any():
                break
            bounds = prober.measure(as_columns(prober.structure, pending * 1.0, _COLUMNS))
            pending[bounds.indices] = False
            if finding := self._judge_measured(prober, bounds):
                return finding
        if pending.any() and not self.problem.generated:
            self.problem.record.note(
                f"To bound the work, only some doubtful elements of {self.subject} were measured singly."
            )
        return None

    def _judge_measured(self, prober: Prober, bounds: Bounds) -> Finding | None:
        self.expected = self.actual.copy()
        self.judged = None if len(bounds.indices) == self.actual.size else bounds.indices
        self._accept(prober, bounds)
        self.floor = scale_of(self.expected, self.standard, Leeway()).floor
        result = self._compare()
        if not result.passed and self._look_closely(prober):
            result = self._compare()
        return self._conclude(result, *self._remeasurement(prober, bounds), differenced=True)

    def _with_every_element(self, prober: Prober) -> Finding | None:
        """A plainly wrong gradient's pattern shows only in the whole array, if that is cheap to measure."""
        if prober.structure.members.shape[1] > _MESSAGE_COLUMNS or self.actual.size > 2**14:
            return None
        self._accept(
            prober, prober.measure(as_columns(prober.structure, np.ones(self.actual.size), _MESSAGE_COLUMNS))
        )
        self.judged = None
        result = self._compare()
        return (
            None
            if result.passed
            else value_finding(self.subject, self.stored, self.expected, result, self.standard)
        )

    def _compare(self, leeway: Leeway | None = None) -> Comparison:
        leeway = leeway or Leeway()
        leeway = leeway._replace(least_floor=max(leeway.least_floor, self.least_floor))
        result = compare(self.stored, self.expected, self.standard, leeway)
        if self.judged is not None:
            # The elements that were not measured must not dilute the errors of those that were.
            floor = scale_of(self.expected, self.standard, leeway).floor
            parts = [None if part is None else part.reshape(-1)[self.judged] for part in leeway[:2]]
            found, wanted = (array.reshape(-1)[self.judged] for array in (self.stored, self.expected))
            some = compare(found, wanted, self.standard, Leeway(parts[0], parts[1], floor))
            result.aggregate, result.aggregate_limit = some.aggregate, some.aggregate_limit
            result.signature, result.judged = some.signature, some.judged
        return result

    @np.errstate(all="ignore")
    def _suspicion(self) -> np.ndarray:
        """Flat: each element's error over a typical honest one, if that is more than 1, else 0."""
        usual = self.standard.limits.aggregate * np.maximum(np.abs(self.expected), self.floor)
        ratio = np.nan_to_num(np.abs(self.actual - self.expected) / usual, nan=1e300, posinf=1e300)
        return np.where((ratio > 1) & (self.actual != self.expected) & ~self.excused, ratio, 0).reshape(-1)

    def _accept(self, prober: Prober, bounds: Bounds) -> None:
        """Take as expected, for each measured element, the valid value nearest to the kernel's."""
        indices, low, high = bounds.indices, bounds.low - bounds.noise, bounds.high + bounds.noise
        actual = self.actual.reshape(-1)[indices]
        finite = np.isfinite(actual) & np.isfinite(prober.x.reshape(-1)[indices])
        excused = ~(np.isfinite(low) & np.isfinite(high))
        if not finite.all():
            excused |= ~finite & prober.tainted()[indices]
        with np.errstate(invalid="ignore"):
            nearest = np.where(np.isnan(actual), (low + high) / 2, np.clip(actual, low, high))
            kinked = (
                bounds.high - bounds.low > 0.01 * np.maximum(np.abs(nearest), self.floor) + 4 * bounds.noise
            )
        self.expected.reshape(-1)[indices] = np.where(excused, actual, nearest)
        self.kinked.reshape(-1)[indices] = kinked | excused
        self.excused.reshape(-1)[indices] = excused

    def _look_closely(self, prober: Prober) -> bool:
        """Measure the suspects again, looking for jumps, poles and ties of three or more."""
        columns = as_columns(prober.structure, self._suspicion(), _COLUMNS)
        if len(columns):
            self._accept(prober, prober.measure(columns, self.floor))
        return bool(len(columns))

    def _settle_kinks(self, wide: np.ndarray, other: np.ndarray) -> None:
        suspicion = self._suspicion() + ~np.isfinite(wide).reshape(-1)
        prober = self.partial.prober(int(np.count_nonzero(suspicion)))
        # Those that the two sides do not account for come first.
        between = np.clip(self.actual, np.fmin(wide, other), np.fmax(wide, other))
        explained = np.abs(self.actual - between) < np.abs(self.actual - wide) / 16
        columns = as_columns(
            prober.structure, np.where(explained.reshape(-1), suspicion > 0, suspicion), _COLUMNS
        )
        if not len(columns):
            return
        self.expected[explained], self.kinked[explained] = between[explained], True
        bounds = prober.measure(columns)
        self._accept(prober, bounds)
        if not self._compare().passed:
            self._look_closely(prober)
        left = (self._suspicion() > 0).reshape(wide.shape)
        left.reshape(-1)[bounds.indices] = False
        if left.any() and self.kinked.reshape(-1)[bounds.indices].mean() >= 0.9:
            self.expected[left] = self.actual[left]
            self.kinked |= left
            self.problem.record.note(f"Not checked singly: some elements of {self.subject} that lie at ties.")

    def _remeasurement(
        self, prober: Prober, bounds: Bounds
    ) -> tuple[np.ndarray, Callable[[Values], np.ndarray]]:
        """The measured gradient, and the means to measure its doubtful elements again at other inputs."""
        base = self.expected.copy()
        base.reshape(-1)[bounds.indices] = (bounds.low + bounds.high) / 2
        columns = as_columns(prober.structure, self._suspicion() + self._biased(bounds), _COLUMNS)

        def evaluate(args: Values) -> np.ndarray:
            count, gradient = self.problem.cotangents, base.copy()
            if len(columns):
                near = self.partial.elsewhere(prober, args[count:], args[:count]).measure(columns)
                gradient.reshape(-1)[near.indices] = (near.low + near.high) / 2
            return gradient

        return base, evaluate

    def _biased(self, bounds: Bounds) -> np.ndarray:
        """Flat: the small entries that are far out in proportion, which the test for a bias looks at."""
        with np.errstate(invalid="ignore"):
            far = np.abs(self.actual - self.expected) > self.standard.limits.relative * np.abs(self.expected)
        return (far & (far.reshape(-1)[bounds.indices].mean() > 0.5)).reshape(-1)

    def _conclude(
        self,
        result: Comparison,
        base: np.ndarray,
        evaluate: Callable[[Values], np.ndarray],
        differenced: bool = False,
    ) -> Finding | None:
        problem = self.problem
        if not result.passed and problem.tolerance.uses_sensitivity:
            conditioning = Conditioning(
                problem, self.partial.loss.wide, lambda args: [evaluate(args)], [base], differenced
            )
            conditioning.weights[problem.cotangents + self.partial.k] *= self.hidden_terms().amplification()
            lenient, leeway = conditioning.settle(0, self._compare_leniently)
            fair = (
                not lenient.passed
                or self.hidden_terms().vanishing_floor()
                or not proves_nothing(
                    problem,
                    self.stored,
                    self.expected,
                    self.standard,
                    self._fitted(leeway)._replace(jumps=None),
                )
            )
            result = lenient if fair else result
        problem.record.count(result.used, self.standard.loosened())
        if result.passed:
            vacuous = problem.typical and accepts_zeros(self.expected, self.standard)
            return cannot_fail(self.subject, self.standard) if vacuous else None
        finding = value_finding(self.subject, self.stored, self.expected, result, self.standard, self.judged)
        if finding.index is not None and result.wrong and self.kinked[finding.index]:
            return replace(
                finding, remedy="That element is at a kink; the value shown is its nearest subgradient."
            )
        return finding

    def _compare_leniently(self, leeway: Leeway) -> Comparison:
        overflowed = ~np.isfinite(self.actual)
        if self.problem.generated and overflowed.any() and leeway.sensitivity is not None:
            # A term may overflow before the cotangent, or other terms, bring it back into range.
            terms = np.maximum(np.abs(self.expected), leeway.sensitivity)
            overflowed &= terms > float(limits(self.standard.storage).max) / 2
            self.expected = np.where(overflowed, self.actual, self.expected)
        return self._compare(self._fitted(leeway))

    def _fitted(self, leeway: Leeway) -> Leeway:
        """An element that is exactly at a kink has had its leeway: any subgradient."""
        sensitivity, jumps = (None if part is None else np.where(self.kinked, 0, part) for part in leeway[:2])
        hidden = self.hidden_terms()
        floor = hidden.vanishing_floor() or hidden.saturated_floor(sensitivity)
        return Leeway(hidden.raised(sensitivity, self.standard), jumps, floor)

    def hidden_terms(self) -> HiddenTerms:
        return HiddenTerms(self.problem, self.partial, self.expected)

    def _note_coverage(self, bounds: Bounds, size: int, may_blur: bool) -> None:
        record = self.problem.record
        if size > group_size(self.standard.limits.aggregate):
            record.note(
                f"To bound the work, {self.subject} was probed in groups of {size:,}: "
                "a small error in a single element could hide in one."
            )
        blurred = bounds.noise > np.maximum(np.abs(self.expected.reshape(-1)[bounds.indices]), self.floor) / 4
        if not may_blur and blurred.mean() > 0.5 and self.partial.loss.dtype != FLOAT64:
            raise Blurred
        if blurred.any() and not self.hidden_terms().vanishing_floor():
            if self.problem.generated and blurred.all():
                raise Unfair("uninformative")
            record.note(f"Not checked: some elements of {self.subject}, which rounding in the forward hides.")
