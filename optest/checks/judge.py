"""Holds results against the true function's, with as many simulated runs as it takes to be sure."""

import weakref
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import islice
from typing import Protocol

import numpy as np

from ..calls.call import Call
from ..numerics.arrays import Array, Values, beside, cast, dtype_of, size_of
from ..numerics.compare import Comparison, Limits, accepts_zeros, compare
from ..numerics.dtypes import FLOAT32, is_inexact
from ..numerics.tolerances import Standard
from ..results.findings import Finding, Unfair, cannot_fail, rounding_finding, value_finding
from .redraws import later_findings, redrawn_findings
from .simulation import LARGE, Expected, Truth
from .spreads import RUNS, Spreads

Rerun = Callable[[Values], Values]
"""The kernel on other values, in the same buffers."""

_EARLY_RUNS, _LATE_RUNS = (2, 3, 4, 6, 8), (12, 16, RUNS)
"""After how many runs the results are compared."""
_FEW_RUNS, _HOPELESS = 4, 1 / 8
"""With this share of elements wrong after so few runs, more runs would change nothing."""
_AT_A_KINK = 3
"""Times its limit. An element that is less far out is more likely to need only more runs."""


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

    def __init__(
        self, call: Call, truth: Truth, at: Callable[[Values], Verdicts], averages: bool = True
    ) -> None:
        """`at` makes the judge for other arguments."""
        self.call, self.truth, self.at = call, truth, at
        self.spreads = Spreads(call, truth, averages)
        self.limits = self.spreads.limits
        self._first: dict[int, Array] = {}
        self.latest: dict[int, tuple[Array, Comparison]] = {}
        self._stages: dict[int, Iterator[None]] = {}

    @cached_property
    def expected(self) -> list[Expected]:
        return self.truth.exact(self.call.args)

    def standard(self, k: int, storage: np.dtype) -> Standard:
        return self.call.standard(k, storage)

    def exempt(self, k: int, actual: Array, bounds: Limits) -> Limits:
        """`bounds` without the elements that have no right answer."""
        return bounds

    def other_answers(self, k: int, actual: Array) -> Limits:
        """With the other right answers that elements may have. It is asked only if some are over."""
        return self.limits[k]

    def unseen_rounding(self, k: int, actual: Array) -> Limits:
        """With the honest rounding that no simulated run shows. It is asked last."""
        return self.limits[k]

    def finding(self, k: int, actual: Array, result: Comparison, complaint: str = "") -> Finding:
        return value_finding(self.call.results.name(k), actual, self.limits[k], result, complaint)

    def findings(self, results: Values) -> list[Finding]:
        arrays, ignored = self.truth.comparable(results), self.call.results.ignored
        pairs = enumerate(zip(arrays, self.expected, strict=True))
        judged = [
            k
            for k, (y, e) in pairs
            if y is not None and e.values is not None and size_of(y) and k not in ignored
        ]
        for k in judged:
            if k not in self.limits:
                self.begin(k, arrays[k], self.standard(k, dtype_of(results[k])))
        found = (self.judge_one(k, beside(arrays[k], self.limits[k].expected)) for k in judged)
        return list(filter(None, found))

    def begin(self, k: int, actual: Array, standard: Standard, base: Array = None) -> None:
        """`base` is what the simulated runs scatter about, if that is not the expected result."""
        values, dtype = self.expected[k].values, dtype_of(self.expected[k].values)
        # Half the bytes are enough beside a half-precision result.
        lean = size_of(values) >= LARGE and standard.storage.itemsize <= 2 and dtype.kind == "f"
        values = cast(values, FLOAT32 if lean and standard.tolerance.max_ulp is None else dtype, copy=True)
        self.expected[k] = self.expected[k]._replace(values=values)
        bounds = self.exempt(k, actual, self.expected[k].least_limits(standard))
        self.spreads.add(k, bounds, values if base is None else base)
        # A cycle would keep a GPU's memory until the next collection.
        self._stages[k] = Judge._refinements(weakref.proxy(self), k)

    def judge_one(self, k: int, actual: Array) -> Finding | None:
        self._first.setdefault(k, actual)
        while True:
            result = compare(actual, self.limits[k])
            self.latest[k] = actual, result
            if result.used <= self.call.margin or next(self._stages[k], True):
                break
        if result.used > self.call.margin:
            return self.finding(k, actual, result)
        return rounding_finding(self.call.results.name(k), actual, self.limits[k], result)

    def refine(self, k: int, fully: bool) -> None:
        for _ in islice(self._stages[k], None if fully else 1):
            pass

    def _refinements(self, k: int) -> Iterator[None]:
        """Widens the limits of one result step by step, the cheapest steps first."""
        yield from self._more_runs(k, _EARLY_RUNS)
        far_out = self.latest[k][1].worst > _AT_A_KINK
        yield from self._widened(k, self.other_answers) if far_out else ()
        yield from self._more_runs(k, _LATE_RUNS)
        yield from () if far_out else self._widened(k, self.other_answers)
        yield from self._widened(k, self.unseen_rounding)

    def _more_runs(self, k: int, counts: tuple[int, ...]) -> Iterator[None]:
        for count in counts:
            result, runs = self.latest[k][1], self.spreads.runs(k)
            hopeless = runs >= _FEW_RUNS and result.wrong > max(_FEW_RUNS, _HOPELESS * result.total)
            if runs < count and not hopeless and not self.limits[k].standard.tolerance.fixes_limits:
                self.spreads.simulate(k, count, regroups=runs >= _FEW_RUNS and result.wrong > 0)
            if self.spreads.runs(k) > runs or count == counts[-1]:
                yield

    def _widened(self, k: int, widen: Callable[[int, Array], Limits]) -> Iterator[None]:
        if (bounds := widen(k, self.latest[k][0])) is not self.limits[k]:
            self.limits[k] = bounds
            yield

    def later(self, args: Values, results: Values) -> list[Finding]:
        return later_findings(self, args, results)

    def redrawn(self, cold: Values, rerun: Rerun) -> list[Finding]:
        return redrawn_findings(self, cold, rerun)

    def conclude(self) -> list[Finding]:
        for k in self.limits:
            if accepts_zeros(self.limits[k]):
                return [cannot_fail(self.call.results.name(k), self.limits[k].standard)]
        floats = [k for k, bounds in self.limits.items() if is_inexact(bounds.standard.storage)]
        # A pass may need no run at all, but its resolution is known only from some.
        is_first = self.call.record.resolution is None
        for k in floats if is_first else ():
            self.spreads.simulate(k, _EARLY_RUNS[0])
        known = [value for value in map(self.spreads.resolution, floats) if value < np.inf]
        if self.call.generated and known and min(known) > 1:
            raise Unfair("uninformative")
        loosened = [entry for bounds in self.limits.values() for entry in bounds.standard.loosened()]
        # A check stops as soon as it passes, so its own share of the limits says when that was, and no more.
        by_rounding = [k for k in floats if not self.limits[k].standard.tolerance.given()]
        shares = [
            self.spreads.usual_share(k, self._first[k]) for k in by_rounding if is_first and k in self._first
        ]
        shares += [self.latest[k][1].used for k in self.latest if k not in by_rounding]
        self.call.record.count(min(1, max(shares, default=0)), loosened, max(known, default=None))
        return []
