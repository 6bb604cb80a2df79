"""Holds results against the true function's, with as many simulated runs as it takes to be sure."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Protocol

import numpy as np

from ..calls.call import Call
from ..errors import UsageError
from ..numerics.arrays import (
    Array,
    Values,
    beside,
    cast,
    dtype_of,
    namespace,
    norm,
    sample,
    sample_positions,
    size_of,
)
from ..numerics.bits import crude_rounding
from ..numerics.compare import Comparison, Limits, accepts_zeros, allowed_error, compare, errors
from ..numerics.dtypes import FLOAT32, is_inexact, widen
from ..numerics.lasting import lasting_limit, resolution
from ..numerics.limits import WORST, counted, least_limits, unit_spread, widened_by, with_room_for_few
from ..numerics.rounding import Rounding, sum_drift
from ..numerics.tolerances import Standard, step_error
from ..results.findings import Finding, Unfair, cannot_fail, outside_domain, value_finding
from ..results.records import show_progress
from .redraws import redrawn_findings
from .simulation import LARGE, Expected, Truth, rounding_for

Rerun = Callable[[Values], Values]
"""The kernel on other values, in the same buffers."""

_EARLY_RUNS, _LATE_RUNS = (2, 3, 4, 6, 8), (12, 16, 20)
"""After how many runs the results are compared."""
_ORDINARY_RUNS, _FAR = 16, 3
"""The runs after these move everything this many times as far, to reach kinks that are nearby."""
_SAMPLE = 2**14
_FEW_RUNS, _HOPELESS = 4, 1 / 8
"""With this share of elements wrong after so few runs, more runs would change nothing."""
_USUALLY_STUCK = 0.45
"""In spreads, for the resolution: the part of honest rounding that lasts is measured only near a failure."""
_ILL_CONDITIONED = 16
"""Runs that move a result by this many roundings are looked into."""
LATER_MARGIN = 2
"""At other values: a stale value is far out, and a near miss would be a second chance of bad luck."""


class Verdicts(Protocol):
    """What the hazards ask of a judge."""

    def findings(self, results: Values) -> list[Finding]:
        """What is wrong with these results of the call's arguments."""

    def later(self, args: Values, results: Values) -> list[Finding]:
        """The same for results of other values, where only a plain fault counts."""

    def redrawn(self, cold: Values, rerun: Rerun) -> list[Finding]:
        """What further runs at slightly other values show: stale results, or an error that lasts."""

    def conclude(self) -> list[Finding]:
        """After a pass: record what it is worth, and refuse it if nothing could have failed."""


class Judge:
    """Subclasses say what more than rounding may excuse."""

    def __init__(self, call: Call, truth: Truth) -> None:
        self.call, self.truth = call, truth
        self.limits: dict[int, Limits] = {}
        self.used = 0.0
        self._runs: Counter[str] = Counter()
        self._bases: dict[int, Array] = {}
        self._deviations: dict[int, list[np.ndarray]] = {}
        self._stages: dict[int, Iterator[None]] = {}
        self._latest: dict[int, tuple[Array, Comparison]] = {}
        self.is_large = self._narrow = max(size_of(x) for x in call.args if x is not None) >= LARGE
        self._careful = self._regroups = False
        self._tried: set[tuple[int, bool]] = set()

    @cached_property
    def expected(self) -> list[Expected]:
        return self.truth.exact(self.call.args)

    def at(self, args: Values) -> Verdicts:
        """The judge for other arguments."""
        raise NotImplementedError

    def exempt(self, k: int, actual: Array, bounds: Limits) -> Limits:
        """`bounds` without the elements that have no right answer."""
        return bounds

    def leeway(self, k: int, actual: Array, last: bool) -> None:
        """Add other right answers to `limits[k]`: once midway through the runs, and once after the `last`."""

    def findings(self, results: Values) -> list[Finding]:
        arrays = self.truth.comparable(results)
        judged = [
            k
            for k, (actual, wanted) in enumerate(zip(arrays, self.expected, strict=True))
            if actual is not None
            and wanted.values is not None
            and size_of(actual)
            and k not in self.call.results.ignored
        ]
        for k in judged:
            if k not in self.limits:
                self.begin(k, arrays[k], self.standard(k, dtype_of(results[k])))
        found = (self.judge_one(k, beside(arrays[k], self.limits[k].expected)) for k in judged)
        return list(filter(None, found))

    def standard(self, k: int, storage: np.dtype) -> Standard:
        return self.call.standard(k, storage)

    def begin(self, k: int, actual: Array, standard: Standard, base: Array = None) -> None:
        """`base` is what the simulated runs scatter about, if that is not the expected result."""
        wanted = self.expected[k]
        values, dtype = wanted.values, dtype_of(wanted.values)
        # Half the bytes are enough beside a half-precision result. The copy outlives the reference's next run.
        lean = size_of(values) >= LARGE and standard.storage.itemsize <= 2 and dtype.kind == "f"
        values = cast(values, FLOAT32 if lean and standard.tolerance.max_ulp is None else dtype, copy=True)
        self.expected[k] = wanted = wanted._replace(values=values)
        self._bases[k], self._deviations[k] = values if base is None else base, []
        self.limits[k] = self.exempt(k, actual, first_limits(wanted, standard))
        self._stages[k] = self._refinements(k)
        self._make_room(k)

    def judge_one(self, k: int, actual: Array) -> Finding | None:
        # A pass may need no run at all, but its resolution is known only from some.
        self.simulate(k, _EARLY_RUNS[0] if self.call.record.resolution is None else 0)
        while True:
            result = compare(actual, self.limits[k])
            self._latest[k] = actual, result
            if result.passed or next(self._stages[k], True):
                break
        if not result.passed:
            return self.finding(k, actual, result)
        self.used, bounds = max(self.used, result.used), self.limits[k]
        crude = not bounds.standard.tolerance.given() and crude_rounding(
            sample(actual), sample(bounds.expected), bounds.standard
        )
        if crude and dtype_of(actual) == bounds.standard.storage:
            complaint = "is inside the limits, but has an error that rounding does not explain"
            return replace(self.finding(k, actual, result, complaint), pattern=crude)
        return None

    def finding(self, k: int, actual: Array, result: Comparison, complaint: str = "") -> Finding:
        return value_finding(self.call.results.name(k), actual, self.limits[k], result, complaint)

    def comparison(self, k: int) -> Comparison:
        return self._latest[k][1]

    def refine_fully(self, k: int) -> None:
        for _ in self._stages[k]:
            pass

    def _refinements(self, k: int) -> Iterator[None]:
        for counts in (_EARLY_RUNS, _LATE_RUNS):
            for count in counts:
                result, standard = self._latest[k][1], self.limits[k].standard
                runs = self._runs[standard.precision]
                hopeless = runs >= _FEW_RUNS and result.wrong > max(_FEW_RUNS, _HOPELESS * result.total)
                self._regroups |= runs >= _FEW_RUNS and result.wrong > 0
                if not (standard.tolerance.fixes_limits or hopeless or runs >= count):
                    self.simulate(k, count)
                    yield
            # A kink puts an element far out. A near miss is more likely to need only more runs.
            if counts is _LATE_RUNS or self._latest[k][1].worst > _FAR:
                yield from self._with_leeway(k, last=False)
        yield from self._with_leeway(k, last=True)

    def _with_leeway(self, k: int, last: bool) -> Iterator[None]:
        if (k, last) not in self._tried:
            self._tried.add((k, last))
            before = self.limits[k]
            self.leeway(k, self._latest[k][0], last)
            if self.limits[k] is not before:
                yield

    def simulate(self, k: int, count: int) -> None:
        """Make it that many runs for result `k`, and for the others of its precision."""
        precision = self.limits[k].standard.precision
        members = [j for j, bounds in self.limits.items() if bounds.standard.precision == precision]
        if self._runs[precision] >= count:
            return
        for number in range(self._runs[precision], count):
            show_progress("simulating rounding", number, _LATE_RUNS[-1])
            reach = _FAR if number >= _ORDINARY_RUNS else 1
            rounding = self.rounding(precision, number)
            results, moves = self._usable_run(
                members, precision, replace(rounding, unit=rounding.unit * reach, regroups=self._regroups)
            )
            for j, deviation in moves.items():
                self.limits[j] = widened_by(self.limits[j], results[j], self._bases[j], 1 / reach)
                self._deviations[j].append(deviation / reach)
            del results
        self._runs[precision] = count
        for j in members:
            self._make_room(j)

    def _make_room(self, k: int) -> None:
        self.limits[k] = with_room_for_few(
            self.limits[k], self.limits[k].at(self.positions(k)), self._moves(k)
        )

    def rounding(self, precision: str, number: int) -> Rounding:
        return replace(
            rounding_for(precision, self.call.seed * 1024 + number), keeps_unit_range=self._careful
        )

    def run(self, args: Values, precision: str, rounding: Rounding) -> Values | None:
        # TF32 may be on, and only bfloat16 is coarse enough not to feel it.
        return self.truth.simulated(args, precision, rounding, self._narrow and precision == "bfloat16")

    def _usable_run(
        self, members: Sequence[int], precision: str, rounding: Rounding
    ) -> tuple[Values, dict[int, np.ndarray]]:
        """A run's results, and how far a sample of each has moved. One that goes astray is made more carefully."""
        results, moves = self.run(self.call.args, precision, rounding) or [], {}
        lost = wild = False
        for k in members:
            if k < len(results) and results[k] is not None and results[k].shape == self._bases[k].shape:
                base = self._sampled(k, self._bases[k])
                moves[k] = self._sampled(k, results[k]) - base
                finite = np.isfinite(base)
                lost |= not np.isfinite(moves[k][finite]).all()
                wild |= norm(
                    np.nan_to_num(moves[k], posinf=0, neginf=0)
                ) > _ILL_CONDITIONED * rounding.unit * norm(base[finite])
        if wild and not self._deviations[members[0]]:
            self._require_repeatable(members, rounding.unit)
        if self._narrow and precision == "bfloat16" and (lost or wild or not results):
            self._narrow = False
        elif lost and not self._careful:
            self._careful = True
        else:
            return results, moves
        del results
        return self._usable_run(members, precision, replace(rounding, keeps_unit_range=self._careful))

    def _require_repeatable(self, members: Sequence[int], unit: float) -> None:
        again = self.truth.exact(self.call.args)
        for k in members:
            base = np.nan_to_num(self._sampled(k, self._bases[k]), posinf=0, neginf=0)
            change = np.nan_to_num(self._sampled(k, again[k].values), posinf=0, neginf=0) - base
            if norm(change) > unit * max(norm(base), 2**-20):
                raise random_function("The reference" if self.call.reference else self.call.record.operator)

    def positions(self, k: int) -> np.ndarray:
        return sample_positions(size_of(self.limits[k].expected), _SAMPLE)

    def _sampled(self, k: int, array: Array) -> np.ndarray:
        return widen(sample(array, self.positions(k))) * 1.0

    def _moves(self, k: int) -> np.ndarray:
        return np.reshape(self._deviations[k], (-1, len(self.positions(k))))

    def counted(self, k: int) -> np.ndarray:
        """The sampled positions that have one right answer, and errors to average."""
        positions = self.positions(k)
        sampled = self.limits[k].at(positions)
        single = True if sampled.low is None else ~(sampled.low < sampled.high)
        return positions[counted(sampled, np.nan_to_num(self._moves(k)) != 0) & single]

    def errors_at(
        self, k: int, positions: np.ndarray, actual: Array, wanted: Expected
    ) -> tuple[np.ndarray, np.ndarray]:
        """Of a result for other arguments: some elements' errors, and their expected values."""
        picked = Expected(*(x if x is None else widen(sample(x, positions)) for x in wanted))
        found = errors(widen(sample(actual, positions)), first_limits(picked, self.limits[k].standard))
        return np.where(np.isfinite(picked.values), found, 0), picked.values

    def later(self, args: Values, results: Values, expected: list[Expected] | None = None) -> list[Finding]:
        """Most results are plainly right by the spreads at hand, and need no runs of their own."""
        with suppress(Unfair):
            if not self._plainly_right(self.truth.comparable(results), expected or self.expected_at(args)):
                return [f for f in self.at(args).findings(results) if f.tolerance_used > LATER_MARGIN]
        return []

    def expected_at(self, args: Values) -> list[Expected]:
        with outside_domain():
            return self.truth.exact(args)

    def _plainly_right(self, arrays: Values, expected: list[Expected]) -> bool:
        for k, bounds in self.limits.items():
            if len(arrays) != len(expected) or arrays[k] is None or expected[k].values is None:
                return False
            if not tuple(arrays[k].shape) == tuple(expected[k].values.shape) == tuple(bounds.expected.shape):
                return False
            sampled = bounds.at(positions := self.positions(k))
            found, values = self.errors_at(k, positions, arrays[k], expected[k])
            if not is_inexact(bounds.standard.storage):
                if found.any():
                    return False
                continue
            spreads = (
                np.abs(found) / np.fmax(sampled.magnitude, np.abs(values)) / unit_spread(bounds.standard)
            )
            spreads = spreads if sampled.low is None else spreads[~(sampled.low < sampled.high)]
            typical = norm(np.minimum(spreads, WORST)) / max(1, np.count_nonzero(values)) ** 0.5
            if typical > LATER_MARGIN or np.mean(spreads > LATER_MARGIN * WORST, dtype=float) > 2**-10:
                return False
        return True

    def redrawn(self, cold: Values, rerun: Rerun) -> list[Finding]:
        return redrawn_findings(self, cold, rerun)

    def conclude(self) -> list[Finding]:
        resolutions = {
            k: self._resolution(k)
            for k, b in self.limits.items()
            if is_inexact(b.standard.storage) and self._deviations[k]
        }
        finite = [value for value in resolutions.values() if value < np.inf]
        for k, bounds in self.limits.items():
            if accepts_zeros(bounds):
                return [cannot_fail(self.call.results.name(k), bounds.standard)]
        loosened = [entry for bounds in self.limits.values() for entry in bounds.standard.loosened()]
        self.call.record.count(self.used, loosened, max(finite, default=None))
        if self.call.generated and finite and min(finite) > 1:
            raise Unfair("uninformative")
        return []

    def _resolution(self, k: int) -> float:
        sampled = self.limits[k].at(self.counted(k))
        standard, runs = sampled.standard, max(1, len(self._deviations[k]))
        if standard.tolerance.given():
            return 1 / (np.abs(sampled.expected) / allowed_error(sampled)).max(initial=0)
        # What the spreads would have grown to by the last run, as the range of a normal sample does.
        growth = (np.log(2 * _ORDINARY_RUNS) / np.log(2 * min(runs, _ORDINARY_RUNS))) ** 0.75
        limit = lasting_limit(max(1, sampled.expected.size), _USUALLY_STUCK)
        grown = np.where(sampled.magnitude > np.abs(sampled.expected), growth, 1) * sampled.magnitude
        return resolution(sampled.expected / grown / unit_spread(standard), limit)


def first_limits(wanted: Expected, standard: Standard) -> Limits:
    size = wanted.terms
    if size is not None:
        xp, spread = namespace(size), unit_spread(standard)
        drifts = (
            0 if standard.precision == "float64" else sum_drift(wanted.count) / step_error(standard.precision)
        )
        size = xp.maximum(
            xp.maximum(size, abs(wanted.values)) * xp.clip(drifts + 0 * size, 1, None), wanted.noise / spread
        )
    return replace(least_limits(wanted.values, standard, size), low=wanted.low, high=wanted.high)


def random_function(name: str) -> UsageError:
    return UsageError(
        f"{name} gives other outputs at each call, so it cannot say what is right. "
        "Seed it inside, or pass its random values as an input."
    )
