"""Judges gradients against measurements of a forward that nothing differentiates."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from ...frameworks.transfers import settled
from ...numerics.arrays import Array, Values, beside, dtype_of, finite_or, namespace, on_host, sample, size_of
from ...numerics.compare import Comparison, Limits, compare, errors
from ...numerics.errors import tolerated
from ...numerics.limits import WORST, table_limits, unit_spread
from ...numerics.tolerances import Standard, Tolerance, step_error
from ...results.findings import Finding
from ..changes import changed_inputs
from ..judge import Rerun, Verdicts
from ..simulation import LARGE, Expected, Simulator
from .leeway import is_excused
from .loss import Survey
from .measured import PLAIN, MeasuredJudge, WitnessJudge, measured_standard
from .probes import Measurements, Plan, Probes
from .ties import probed_tie_findings

_MEASUREMENTS, _FEWEST_PROBES, _MOST_PROBES = 160, 2, 16
"""For the rule's averages, each part is cut into as many groups as give this many measurements in all."""
_GROUP_ERROR, _LEAST_GROUP = 1 / 8, 32
"""Groups that look for single faults are so small that rounding does not hide an error of this share."""
_WORK, _DEVICE_WORK, _CALL_WORK = 2**29, 2**31, 2**15
"""Elements that those groups' runs may read and write for one input, and what a call costs by itself."""
_SUSPECT, _SUSPECTS, _BRANCHES = 3, 2, 6
"""From how many usual errors a group is looked into, how many of a part are, and how it is cut."""
_MESSAGE_PROBES, _MESSAGE_ELEMENTS = 512, 2**14
_SPOT_CHECKS = 6
"""Elements of each part that are measured first in a doubted gradient: enough to show a pattern."""
_LEAST_KINK = 1 / 16
"""In spreads."""


class ProbingJudge:
    """Groups cover every element, and give the averages. Smaller ones lead to single suspects."""

    def __init__(
        self,
        survey: Survey,
        forward: Simulator,
        at: Callable[[Values], Verdicts],
        hints: Mapping[int, int],
        doubted: bool,
    ) -> None:
        """`hints` has the flat position of an element that is already suspected, for some gradients.

        A backward is `doubted` if differences have contradicted its wide form.
        """
        self.doubted = doubted
        self.survey, self.call, self.forward, self.at, self.hints = survey, survey.call, forward, at, hints
        self._accepted: Values = ()
        self._judge: MeasuredJudge

    @property
    def limits(self) -> dict[int, Limits]:
        return self._judge.limits

    def findings(self, results: Values) -> list[Finding]:
        if self._accepted and all(map(self._is_close, results, self._accepted)):
            return []
        survey = self.survey
        inputs = {
            j: Probes(survey.loss, k, survey.rays[k], self.call, results[j], self._guide(j, results))
            for j, k in enumerate(survey.wrt)
            if k in survey.rays and results[j] is not None
        }
        if self.doubted and not self._accepted:
            plain = (
                self._plain_finding(j, probes, results) or self._lone_finding(j, probes, results)
                for j, probes in inputs.items()
            )
            if found := list(filter(None, plain)):
                return found
        judge = self._judging({j: (probes, _broad_plan(probes)) for j, probes in inputs.items()})
        found = judge.findings(results)
        if found:
            return [self._with_elements(finding, judge, results) for finding in found]
        plans = {
            j: (probes, plan) for j, probes in inputs.items() if (plan := self._singles(judge, j, False))
        }
        singles = self._judging(plans, chosen=True)
        found = singles.findings(results)
        if not self._accepted:
            self._accepted, self._judge = results, judge
        return found or self._tie_findings([judge, singles], inputs)

    def later(self, args: Values, results: Values) -> list[Finding]:
        return self._judge.later(args, results)

    def redrawn(self, cold: Values, rerun: Rerun) -> list[Finding]:
        return [self._with_elements(f, self._judge, cold) for f in self._judge.redrawn(cold, rerun)]

    def conclude(self) -> list[Finding]:
        return self._judge.conclude()

    def _guide(self, j: int, results: Values) -> Array:
        if not self.survey.rays[self.survey.wrt[j]].is_coarse:
            return None
        contract = self.call.contract
        may_change = not contract.stateful and "changed inputs" not in contract.skip
        return (self._nearby_gradients if may_change else results)[j]

    @cached_property
    def _nearby_gradients(self) -> Values:
        """The kernel's at other values. Its signs at the point itself would add up its own rounding."""
        call = self.call
        with tolerated():
            gradients = call.kernel([*call.args[: call.cotangents], *changed_inputs(call, 0, 1)])
            return [settled(gradient, copy=True) for gradient in gradients]
        return [None] * len(self.survey.wrt)

    def _judging(self, plans: Mapping[int, tuple[Probes, Plan]], chosen: bool = False) -> MeasuredJudge:
        return MeasuredJudge(Measurements(self.survey, self.forward, plans), self.at, chosen)

    def _plain_finding(self, j: int, probes: Probes, results: Values) -> Finding | None:
        """A pass needs every element, but a failure only a witness, if most others are as far out."""
        if _is_measured_in_full(probes) or (width := probes.ranks.shape[1]) <= _SPOT_CHECKS:
            return None
        plan = Plan(np.linspace(0, width - 1, _SPOT_CHECKS).astype(int)[:, None], 1)
        spots = self._judging({j: (probes, plan)}, chosen=True)
        actual = spots.truth.comparable(results)[j]
        spots.begin(j, actual, spots.standard(j, dtype_of(results[j])))
        scores = np.median(_in_spreads(actual, spots.limits[j]), 1)
        # Not the worst, which is the likeliest to have an excuse of its own.
        typical = np.argsort(scores)[_SPOT_CHECKS // 2]
        if not scores[typical] > PLAIN * WORST:
            return None
        alone = Measurements(self.survey, self.forward, {j: (probes, Plan(plan.starts[[typical]], 1))})
        witness = WitnessJudge(alone, self.at, chosen=True)
        if not witness.is_plainly_wrong(j, results):
            return None
        _raise_to_usual(spots, j, witness.limits[j])
        return spots.finding(j, actual, Comparison(0, aggregate=witness.latest[j][1].used))

    def _lone_finding(self, j: int, probes: Probes, results: Values) -> Finding | None:
        """An element that stands out is judged before the groups, which need many more simulated runs."""
        parts, width = probes.ranks.shape
        if parts * width < LARGE or width <= _BRANCHES:
            return None
        standard = measured_standard(self.call, j, dtype_of(results[j]))
        few = _narrowed(probes, Plan(np.zeros((1, parts), int), width), standard)
        few = Plan(np.minimum(few.starts, width - 1), 1)
        scores = _scores(probes, few, None, standard)
        if not scores.max() > PLAIN * WORST:
            return None
        worst = Plan(np.take_along_axis(few.starts, scores.argmax(0)[None], 0), 1)
        return next(iter(self._judging({j: (probes, worst)}, chosen=True).findings(results)), None)

    def _is_close(self, new: Array, old: Array) -> bool:
        if new is None or old is None or not size_of(old):
            return new is old or old is not None
        return (
            compare(
                new, table_limits(old, replace(self.call.standard(0, dtype_of(old)), tolerance=Tolerance()))
            ).used
            <= 0.5
        )

    def _with_elements(self, finding: Finding, judge: MeasuredJudge, results: Values) -> Finding:
        """The verdict is in, so the elements that show it need no runs of their own."""
        names = self.call.results.names
        j = names.index(finding.subject) if finding.subject in names else None
        if j is None or finding.index is not None or not (plan := self._singles(judge, j, True)):
            return finding
        singles = self._judging({j: (judge.truth.plans[j][0], plan)}, chosen=True)
        actual, groups = singles.truth.comparable(results)[j], judge.limits[j]
        singles.begin(j, actual, groups.standard)
        _raise_to_usual(singles, j, groups)
        shown = singles.finding(j, actual, Comparison(0, aggregate=finding.tolerance_used), finding.complaint)
        return replace(shown, hazard=finding.hazard)

    def _singles(self, judge: MeasuredJudge, j: int, failed: bool) -> Plan | None:
        """The elements that deserve a measurement of their own. After a failure, there are always some."""
        (probes, plan), standard = judge.truth.plans[j], judge.limits[j].standard
        parts, width = probes.ranks.shape
        if plan.size == 1 or (self.call.hurried and not failed):
            return None
        if failed and _is_measured_in_full(probes):
            return probes.covering(1)
        scores = _scores(probes, plan, judge.in_full(j), standard)
        if not failed and (size := self._group_size(j, probes, standard)) < plan.size:
            scores = _scores(probes, plan := probes.covering(size), None, standard)
        starts = [np.linspace(0, width - 1, _MOST_PROBES).astype(int)[:, None]] * failed
        if j in self.hints:
            starts.append(np.argwhere(probes.positions(None) == self.hints[j])[:1, 1:])
        usual = _SUSPECT * max(1, float(np.median(scores)))
        for rank in np.argsort(-scores, 0)[: _SUSPECTS if failed or scores.max() > usual else 0]:
            starts.append(_narrowed(probes, Plan(plan.starts[rank].T, plan.size), standard).starts)
        columns = [np.broadcast_to(rows, (len(rows), parts)) for rows in starts]
        return Plan(np.minimum(np.concatenate(columns), width - 1), 1) if columns else None

    def _group_size(self, j: int, probes: Probes, standard: Standard) -> int:
        wanted = max(_LEAST_GROUP, int(_GROUP_ERROR / step_error(standard.precision)))
        work = _WORK if namespace(probes.ranks) is np else _DEVICE_WORK
        most = max(_MOST_PROBES, work // (size_of(probes.ranks) + probes.loss.size + _CALL_WORK))
        size = max(wanted, math.ceil(probes.ranks.shape[1] / most))
        if size > wanted:
            self.call.record.note(
                f"To bound the work, {self.call.results.name(j)} was probed in groups of {size:,}: "
                "a small error in a single element could hide in one."
            )
        return size

    def _tie_findings(self, judges: list[MeasuredJudge], inputs: Mapping[int, Probes]) -> list[Finding]:
        values = [np.zeros(0)]
        for judge in judges:
            for j, (probes, plan) in judge.truth.plans.items():
                if plan.size == 1 and (bounds := judge.limits[j]).low is not None:
                    values.append(_kinked_values(probes, plan, bounds))
        tied = np.unique(np.concatenate(values))
        if not np.isfinite(tied).any():
            return []
        gradients = [p.structure.unrows(p.rows(p.gradient)) for p in inputs.values()]
        # No element's own spread is known, so each has its size and that of a usual measurement.
        usual = {j: float(np.median(sample(b.magnitude))) for j, b in judges[0].limits.items()}
        spreads = [
            unit_spread(judges[0].limits[j].standard) * (abs(g) + usual[j])
            for j, g in zip(inputs, gradients, strict=True)
        ]
        subjects = [self.call.results.name(j) for j in inputs]
        return probed_tie_findings(
            list(inputs.values()), subjects, gradients, spreads, tied[np.isfinite(tied)]
        )


def _is_measured_in_full(probes: Probes) -> bool:
    """Whether a failure's message can afford every element."""
    return probes.ranks.shape[1] <= _MESSAGE_PROBES and size_of(probes.ranks) <= _MESSAGE_ELEMENTS


def _raise_to_usual(judge: MeasuredJudge, j: int, simulated: Limits) -> None:
    """Measurements that had no simulated runs get at least the usual spread of those that had."""
    bounds, usual = judge.limits[j], float(np.median(sample(simulated.magnitude)))
    judge.limits[j] = replace(
        bounds, magnitude=namespace(bounds.magnitude).clip(bounds.magnitude, usual, None)
    )


def _in_spreads(actual: Array, bounds: Limits) -> np.ndarray:
    return on_host(abs(errors(actual, bounds)) / bounds.magnitude) / unit_spread(bounds.standard)


def _broad_plan(probes: Probes) -> Plan:
    parts, width = probes.ranks.shape
    return probes.covering(
        math.ceil(width / np.clip(_MEASUREMENTS // parts, _FEWEST_PROBES, _MOST_PROBES))
        if width > _BRANCHES
        else 1
    )


def _scores(probes: Probes, plan: Plan, measured: Expected | None, standard: Standard) -> np.ndarray:
    """Each group's error in its least spreads. A kink may hide a fault, so it makes a suspect too."""
    measured = measured or probes.measure(probes.loss, plan)
    own = namespace(probes.ranks).nan_to_num(probes.project(probes.gradient, plan, power=2) ** 0.5, posinf=0)
    bounds = measured._replace(terms=measured.terms + own).least_limits(standard)
    scores = _in_spreads(probes.project(probes.gradient, plan), bounds)
    return scores if bounds.low is None else scores + 2 * _SUSPECT * on_host(bounds.low < bounds.high)


def _narrowed(probes: Probes, plan: Plan, standard: Standard) -> Plan:
    """From one group of each part to the few elements in it that are most likely to be wrong."""
    while plan.size > _BRANCHES:
        size = math.ceil(plan.size / _BRANCHES)
        branches = Plan(plan.starts + size * np.arange(_BRANCHES)[:, None], size)
        plan = Plan(plan.starts + size * _scores(probes, branches, None, standard).argmax(0), size)
    return Plan(plan.starts + np.arange(plan.size)[:, None], 1)


def _kinked_values(probes: Probes, plan: Plan, bounds: Limits) -> np.ndarray:
    """The noise of a short step gives a range too, but a far narrower one than rounding does.

    Elements of equal value are moved together, so the rounding that counts is that of the largest of them.
    """
    xp, widths = (
        namespace(probes.ranks),
        (bounds.high - bounds.low) / (_LEAST_KINK * unit_spread(bounds.standard)),
    )
    kinked = on_host((widths > bounds.magnitude) & ~is_excused(bounds))
    values = sample(probes.x, probes.positions(plan)[kinked])
    if not values.size:
        return values
    gradient = abs(finite_or(probes.structure.unrows(probes.rows(probes.gradient)), 0))
    largest = float((gradient * xp.isin(probes.x, beside(values, probes.x))).max())
    return values[on_host(widths)[kinked] > largest]
