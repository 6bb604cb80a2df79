"""The rule for measurements of a gradient, with the excuses that only differences need."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count

import numpy as np

from ...calls.call import Call
from ...numerics.arrays import Array, Values, beside, namespace, on_host, sample
from ...numerics.bulky import is_bulky
from ...numerics.compare import Comparison, Limits, allowed_error, compare, errors, unexplained
from ...numerics.differences import CURVED, draw, inward, step_sizes
from ...numerics.dtypes import MINIFLOATS
from ...numerics.errors import tolerated
from ...numerics.limits import widened_by
from ...numerics.tolerances import Standard
from ...results.findings import Finding, value_finding
from ..judge import Judge, Verdicts
from ..simulation import UNSEEN_STEPS, Expected
from .leeway import HURRIED, across_kinks, is_excused, with_unseen_rounding
from .probes import Measurements
from .wide_backward import nudged

PLAIN, _WITNESS_RUNS = 4, 4
"""Times its limit, after so many simulated runs. The runs that are left seldom double a spread."""
_FIXED_RUNS, _PATIENCE = 12, 16
_GROWING = 1 + 2.0**-13
"""Far more than curvature does to a slope, at the usual step."""
_INSIDE_A_TOOTH, _MATCH = (2.0**-5, 2.0**-9, 2.0**-15, 2.0**-21), 2.0**-7
"""Shares of the change seen that a step inside one tooth may climb, and how well its slope must agree."""
_SHORTEST = 2.0**-42
"""The least step, beside a typical element, that float64 still takes to three digits."""
_CLEAR_OF_NOISE = 16
"""Times its uncertainty, from which a measurement counts as being there at all."""
_TREND = 4
"""Times its next change, over the same distance, from which a slope's change counts as sudden."""
_SHORTER, _OFF_TIES = (61, 2903), 16
"""Than the usual step: those that show jumps and poles, and a move that leaves a tie behind."""


class MeasuredJudge(Judge):
    """The rule, on one set of measurements."""

    truth: Measurements

    def __init__(self, truth: Measurements, at: Callable[[Values], Verdicts], chosen: bool = False) -> None:
        """Elements that were `chosen` for their errors say nothing of the average one."""
        super().__init__(truth.survey.call, truth, at, averages=not chosen)
        self._draws = count()

    def standard(self, k: int, storage: np.dtype) -> Standard:
        return measured_standard(self.call, k, storage)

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
        reach = _OFF_TIES * probes.ray.step / max(probes.ray.typical, 1)
        is_long = probes.ray.is_coarse or reach > CURVED / 2

        def nearby(_: Array) -> list[Array]:
            sizes = _OFF_TIES * step_sizes(probes.x, probes.ray.step, probes.ray.typical)
            move = inward(probes.x, sizes, draw(self.call.rng(f"kinks {next(self._draws)}")), least=0.1)
            args, at = self.call.args, self.call.cotangents + probes.k

            def away(times: int) -> Expected:
                return self._measured(k, [*args[:at], nudged(args[at], times * move), *args[at + 1 :]])

            if not is_long:
                return [away(side).values for side in (1, -1)]
            return [_sudden(self.in_full(k), away(side), away(2 * side), reach) for side in (1, -1)]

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
        # A long move also reaches kinks that are no ties, so then the measurement must show one itself.
        kinked = bounds if is_long else wider
        if kinked.low is None:
            return wider
        return wider.excusing(
            unexplained(actual, wider) & namespace(actual).isfinite(actual) & (kinked.low < kinked.high)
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
            probes.positions(plan),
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


class WitnessJudge(MeasuredJudge):
    """Tries every excuse on one probe, with few runs. So it can show a plain failure, but never a pass."""

    def is_plainly_wrong(self, k: int, results: Values) -> bool:
        if not self.findings(results):
            return False
        actual, bounds = self.latest[k][0], self.limits[k]
        far = abs(errors(actual, bounds)) > PLAIN * allowed_error(bounds)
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


def measured_standard(call: Call, k: int, storage: np.dtype) -> Standard:
    standard = call.standard(k, storage)
    if standard.storage.kind == "c":
        return replace(standard, storage=np.empty(0, standard.storage).real.dtype)
    # A measurement adds up many elements, so a float8's one rounding is no longer bounded by half a step.
    return replace(standard, precision=storage.name) if storage in MINIFLOATS else standard


def _has_ties(x: Array) -> bool:
    values = sample(x)
    return np.unique(values).size < values.size


def _sudden(here: Expected, near: Expected, far: Expected, reach: float) -> Array:
    """The `near` slopes where a kink leads to them. Curvature goes on changing them, and noise is known."""
    gradual = _TREND * (abs(far.values - near.values) + here.noise) + reach * here.terms
    return namespace(here.values).where(abs(near.values - here.values) > gradual, near.values, here.values)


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
