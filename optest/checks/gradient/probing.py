"""Judges gradients against measurements of a forward that nothing differentiates."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import count

import numpy as np

from ...numerics.arrays import Array, Values, beside, dtype_of, finite_or, namespace, on_host, sample, size_of
from ...numerics.bulky import is_bulky
from ...numerics.compare import Comparison, Limits, allowed_error, compare, errors, unexplained
from ...numerics.differences import draw, inward, step_sizes
from ...numerics.dtypes import MINIFLOATS
from ...numerics.errors import tolerated
from ...numerics.limits import WORST, table_limits, unit_spread, widened_by
from ...numerics.tolerances import Standard, Tolerance, step_error
from ...results.findings import Finding, value_finding
from ..judge import Judge, Rerun, Verdicts
from ..simulation import UNSEEN_STEPS, Expected, Simulator
from .leeway import HURRIED, across_kinks, is_excused, with_unseen_rounding
from .loss import Survey
from .probes import Measurements, Plan, Probes
from .ties import probed_tie_findings
from .wide_backward import nudged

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
_PLAIN, _WITNESS_RUNS = 4, 4
"""Times its limit, after so many simulated runs. The runs that are left seldom double a spread."""
_FIXED_RUNS, _PATIENCE = 12, 16
_LEAST_KINK = 1 / 16
"""In spreads."""
_GROWING = 1 + 2.0**-13
"""Far more than curvature does to a slope, at the usual step."""
_INSIDE_A_TOOTH, _MATCH = (2.0**-5, 2.0**-9, 2.0**-15, 2.0**-21), 2.0**-7
"""Shares of the change seen that a step inside one tooth may climb, and how well its slope must agree."""
_SHORTEST = 2.0**-42
"""The least step, beside a typical element, that float64 still takes to three digits."""
_CLEAR_OF_NOISE = 16
"""Times its uncertainty, from which a measurement counts as being there at all."""
_SHORTER, _OFF_TIES = (61, 2903), 16
"""Than the usual step: those that show jumps and poles, and a move that leaves a tie behind."""


class _MeasuredJudge(Judge):
    """The rule, on one set of measurements."""

    truth: Measurements

    def __init__(self, truth: Measurements, at: Callable[[Values], Verdicts], chosen: bool = False) -> None:
        """Elements that were `chosen` for their errors say nothing of the average one."""
        super().__init__(truth.survey.call, truth, at, averages=not chosen)
        self._draws = count()

    def standard(self, k: int, storage: np.dtype) -> Standard:
        standard = _real(self.call.standard(k, storage))
        # A measurement adds up many elements, so a float8's one rounding is no longer bounded by half a step.
        return replace(standard, precision=storage.name) if storage in MINIFLOATS else standard

    def begin(self, k: int, actual: Array, standard: Standard, base: Array = None) -> None:
        super().begin(k, actual, standard, base)
        if is_bulky(self.expected[k].values):
            # They are in the limits now, and a plain pass does not ask for them again.
            self.expected[k] = self.expected[k]._replace(terms=None, noise=None, count=None)

    def in_full(self, k: int) -> Expected:
        """The expected result, with the sizes that go with it."""
        if (expected := self.expected[k]).terms is None:
            sizes = self.truth.measured(k, self.truth.survey.loss)
            self.expected[k] = expected._replace(terms=sizes.terms, noise=sizes.noise, count=sizes.count)
        return self.expected[k]

    def exempt(self, k: int, actual: Array, bounds: Limits) -> Limits:
        """A part that reaches an output which is not finite may have no finite gradient."""
        probes, xp = self.truth.plans[k][0], namespace(actual)
        if xp.isfinite(actual).all():
            return bounds
        base = probes.loss.base
        tainted = probes.structure.sum_by_part(1.0 * ~namespace(base).isfinite(base)) > 0
        return bounds.excusing(beside(tainted, actual) & ~xp.isfinite(actual))

    def unseen_rounding(self, k: int, actual: Array) -> Limits:
        def size_at(args: Values) -> Array:
            measured = self._measured(k, args)
            return measured.terms * (measured.terms > _CLEAR_OF_NOISE * measured.noise)

        bounds = self._with_fixed_maxima(k)
        return with_unseen_rounding(
            actual, bounds, size_at, self.call, self.call.cotangents + self.truth.plans[k][0].k
        )

    def other_answers(self, k: int, actual: Array) -> Limits:
        (probes, plan), bounds = self.truth.plans[k], self.limits[k]

        def nearby(_: Array) -> list[Array]:
            sizes = _OFF_TIES * step_sizes(probes.x, probes.ray.step, probes.ray.typical)
            move = inward(probes.x, sizes, draw(self.call.rng(f"kinks {next(self._draws)}")), least=0.1)
            args, at = self.call.args, self.call.cotangents + probes.k
            return [
                self._measured(k, [*args[:at], nudged(args[at], side * move), *args[at + 1 :]]).values
                for side in (1, -1)
            ]

        if not unexplained(actual, bounds).any():
            return bounds
        for factor in _SHORTER:
            bounds = _at_jumps(actual, bounds, self.in_full(k), probes.measure(probes.loss, plan, 1 / factor))
        if (wrong := unexplained(actual, bounds)).any():
            bounds = self._on_fine_teeth(k, actual, bounds, wrong)
        if not _has_ties(probes.x):
            return bounds
        wider = across_kinks(actual, bounds, nearby, HURRIED if self.spreads.is_large else _PATIENCE)[0]
        if (
            wider.low is None
            or not (unexplained(wider.low, bounds) | unexplained(wider.high, bounds))[
                ~is_excused(wider)
            ].any()
        ):
            return wider
        # Slopes that neither side shows come from ties of many, as in a sort. Their total is still checked.
        return wider.excusing(
            unexplained(actual, wider) & namespace(actual).isfinite(actual) & (wider.low < wider.high)
        )

    def _on_fine_teeth(self, k: int, actual: Array, bounds: Limits, wrong: Array) -> Limits:
        """A step across a sawtooth sees its height, not its slope. The kernel's slope suggests a step."""
        (probes, plan), heights = self.truth.plans[k], self.in_full(k).terms
        unseen = wrong & (heights > 0) & (heights < abs(actual) * _MATCH)
        if not unseen.any():
            return bounds
        tooth = float((heights[unseen] / abs(actual[unseen])).min())
        shortest = _SHORTEST * probes.ray.typical / probes.ray.step
        for scale in (*(share * tooth for share in _INSIDE_A_TOOTH), shortest):
            slopes = probes.measure(probes.loss, plan, scale, values_only=True).values
            # Noise does not match the kernel so well by chance.
            bounds = bounds.excusing(unseen & (abs(slopes - actual) < abs(slopes) * _MATCH))
        return bounds

    def _fixed_runs(self, k: int, runs: int) -> Iterator[tuple[Array, Array]]:
        """The measurements of simulated runs whose maxima are fixed, each with what it scatters about."""
        args, precision = self.call.args, self.limits[k].standard.precision
        fixed = [replace(self.spreads.rounding(precision, n), fixed_maxima=True) for n in range(runs)]
        if base := self.spreads.run(args, precision, replace(fixed[0], unit=0, subnormal_step=0)):
            for run in filter(None, (self.spreads.run(args, precision, rounding) for rounding in fixed)):
                yield run[k], base[k]

    def _with_fixed_maxima(self, k: int) -> Limits:
        bounds = self.limits[k]
        for run, base in self._fixed_runs(k, _FIXED_RUNS):
            bounds, before = widened_by(bounds, run, base, UNSEEN_STEPS), bounds
            if before is self.limits[k] and not (bounds.magnitude > UNSEEN_STEPS * before.magnitude).any():
                return before  # No maximum has cancelled anything.
            if self.latest[k][1].used > 1 and compare(self.latest[k][0], bounds).passed:
                break
        return bounds

    def _measured(self, k: int, args: Values) -> Expected:
        probes, plan = self.truth.plans[k]
        with tolerated():
            return probes.measure(self.truth.loss_at(args), plan)
        return self.in_full(k)

    def finding(self, k: int, actual: Array, result: Comparison, complaint: str = "") -> Finding:
        """In terms of the gradient's own elements, if they were measured singly."""
        (probes, plan), bounds, subject = self.truth.plans[k], self.limits[k], self.call.results.name(k)
        if plan.size > 1:
            complaint = (
                complaint or "disagrees with the forward's differences, for some elements moved together"
            )
            return Finding("values", subject, complaint, tolerance_used=max(result.used, 1.001))
        gradient, positions = (
            on_host(probes.structure.unrows(probes.rows(probes.gradient))),
            _positions(probes, plan),
        )

        def spread_out(measured: Array, rest: np.ndarray) -> np.ndarray:
            full = np.array(rest, order="C")
            full.reshape(-1)[positions] = on_host(measured)
            return full

        gradient = spread_out(actual, gradient)
        low, high = (None if x is None else spread_out(x, gradient) for x in (bounds.low, bounds.high))
        expected, magnitude = (
            spread_out(bounds.expected, gradient),
            spread_out(bounds.magnitude, abs(gradient) + 1),
        )
        full = replace(bounds, expected=expected, magnitude=magnitude, low=low, high=high)
        judged = np.unique(positions)
        if probes.x.ndim > len(self.call.results.shapes[k]):
            subject += " (real and imaginary parts on a last axis)"
        result = result._replace(wrong=compare(gradient, full).wrong)
        return value_finding(
            subject, gradient, full, result, complaint, None if judged.size == gradient.size else judged
        )


class _WitnessJudge(_MeasuredJudge):
    """Tries every excuse on one probe, with few runs. So it can show a plain failure, but never a pass."""

    def is_plainly_wrong(self, k: int, results: Values) -> bool:
        if not self.findings(results):
            return False
        actual, bounds = self.latest[k][0], self.limits[k]
        far = abs(errors(actual, bounds)) > _PLAIN * allowed_error(bounds)
        # The excuses for a kink need more measurements than these.
        return bool(on_host(far & bounds.has_one_answer()).mean() > 1 / 2)

    def _more_runs(self, k: int, counts: tuple[int, ...]) -> Iterator[None]:
        return super()._more_runs(k, tuple(count for count in counts if count <= _WITNESS_RUNS))

    def _with_fixed_maxima(self, k: int) -> Limits:
        # One run of so few measurements may miss a cancellation by chance.
        bounds = self.limits[k]
        for run, base in self._fixed_runs(k, _WITNESS_RUNS):
            bounds = widened_by(bounds, run, base, UNSEEN_STEPS)
        return bounds

    def finding(self, k: int, actual: Array, result: Comparison, complaint: str = "") -> Finding:
        return Finding("values", self.call.results.name(k), complaint)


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
        self._judge: _MeasuredJudge

    @property
    def limits(self) -> dict[int, Limits]:
        return self._judge.limits

    def findings(self, results: Values) -> list[Finding]:
        if self._accepted and all(map(self._is_close, results, self._accepted)):
            return []
        survey = self.survey
        inputs = {
            j: Probes(survey.loss, k, survey.rays[k], self.call, results[j])
            for j, k in enumerate(survey.wrt)
            if k in survey.rays and results[j] is not None
        }
        if self.doubted and not self._accepted:
            plain = (self._plain_finding(j, probes, results) for j, probes in inputs.items())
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

    def _judging(self, plans: Mapping[int, tuple[Probes, Plan]], chosen: bool = False) -> _MeasuredJudge:
        return _MeasuredJudge(Measurements(self.survey, self.forward, plans), self.at, chosen)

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
        if not scores[typical] > _PLAIN * WORST:
            return None
        alone = Measurements(self.survey, self.forward, {j: (probes, Plan(plan.starts[[typical]], 1))})
        witness = _WitnessJudge(alone, self.at, chosen=True)
        if not witness.is_plainly_wrong(j, results):
            return None
        _raise_to_usual(spots, j, witness.limits[j])
        return spots.finding(j, actual, Comparison(0, aggregate=witness.latest[j][1].used))

    def _is_close(self, new: Array, old: Array) -> bool:
        if new is None or old is None or not size_of(old):
            return new is old or old is not None
        return (
            compare(
                new, table_limits(old, replace(self.call.standard(0, dtype_of(old)), tolerance=Tolerance()))
            ).used
            <= 0.5
        )

    def _with_elements(self, finding: Finding, judge: _MeasuredJudge, results: Values) -> Finding:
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

    def _singles(self, judge: _MeasuredJudge, j: int, failed: bool) -> Plan | None:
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
            starts.append(np.argwhere(_positions(probes, None) == self.hints[j])[:1, 1:])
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

    def _tie_findings(self, judges: list[_MeasuredJudge], inputs: Mapping[int, Probes]) -> list[Finding]:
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


def _real(standard: Standard) -> Standard:
    return (
        replace(standard, storage=np.empty(0, standard.storage).real.dtype)
        if standard.storage.kind == "c"
        else standard
    )


def _is_measured_in_full(probes: Probes) -> bool:
    """Whether a failure's message can afford every element."""
    return probes.ranks.shape[1] <= _MESSAGE_PROBES and size_of(probes.ranks) <= _MESSAGE_ELEMENTS


def _raise_to_usual(judge: _MeasuredJudge, j: int, simulated: Limits) -> None:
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


def _positions(probes: Probes, plan: Plan | None) -> np.ndarray:
    """The flat position of each single measurement; for None, of each part's elements in order."""
    rows = probes.structure.rows(np.arange(size_of(probes.ranks)).reshape(probes.structure.shape))
    ordered = np.take_along_axis(rows, on_host(probes.order), 1)
    return ordered if plan is None else ordered[np.arange(len(ordered)), plan.starts]


def _kinked_values(probes: Probes, plan: Plan, bounds: Limits) -> np.ndarray:
    """The noise of a short step gives a range too, but a far narrower one than rounding does.

    Elements of equal value are moved together, so the rounding that counts is that of the largest of them.
    """
    xp, widths = (
        namespace(probes.ranks),
        (bounds.high - bounds.low) / (_LEAST_KINK * unit_spread(bounds.standard)),
    )
    kinked = on_host((widths > bounds.magnitude) & ~is_excused(bounds))
    values = sample(probes.x, _positions(probes, plan)[kinked])
    if not values.size:
        return values
    gradient = abs(finite_or(probes.structure.unrows(probes.rows(probes.gradient)), 0))
    largest = float((gradient * xp.isin(probes.x, beside(values, probes.x))).max())
    return values[on_host(widths)[kinked] > largest]


def _has_ties(x: Array) -> bool:
    values = sample(x)
    return np.unique(values).size < values.size


def _at_jumps(actual: Array, bounds: Limits, usual: Expected, shorter: Expected) -> Limits:
    """A shorter step shows the usual one's error. It is steeper at a jump or a pole, where anything goes."""
    xp, change = namespace(usual.values), abs(shorter.values - usual.values)
    changed = change > 2 * shorter.noise
    steeper = shorter.terms > 1.25 * usual.terms + 2 * shorter.noise
    # At the edge of the domain a slope may converge too slowly for any step, as that of x ** 1.1 does.
    slow = changed & (change > usual.terms / 64) & (shorter.terms > usual.terms / 4)
    # That of x ** 0.999 at 0 is infinite, but grows too slowly for any step to show more than that it grows.
    slow |= (
        changed & (shorter.terms > _GROWING * usual.terms) & xp.isinf(actual) & (actual * usual.values > 0)
    )
    ends = [xp.where(changed, shorter.values + side * change / 16, usual.values) for side in (-1, 1)]
    return bounds.allowing(*ends).excusing(steeper | slow) if (changed | steeper).any() else bounds
