"""Judges gradients element by element, against a backward that can be trusted."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from ...calls.call import Call
from ...numerics.arrays import (
    Array,
    Values,
    as_pairs,
    beside,
    cast,
    dtype_of,
    from_pairs,
    namespace,
    on_host,
    widened,
)
from ...numerics.compare import Limits, unexplained
from ...numerics.differences import hair_away
from ...numerics.dtypes import FLOAT32, FLOAT64, widen
from ...numerics.errors import tolerated
from ...numerics.limits import WORST, unit_spread
from ...results.findings import Finding
from ..judge import Judge, Verdicts
from ..simulation import Simulator
from .leeway import HURRIED, across_kinks, jumped, with_unseen_rounding, without_jumps
from .ties import tie_finding
from .wide_backward import WideBackward

_FURTHER = {FLOAT64: 2**16, FLOAT32: 16}
"""Than the hair's breadth at which a wide backward is run."""
_PATIENCE, _IN_ORDER = 48, 8
"""One move in so many grows with the index, since kernels mostly choose the first or the last of a tie."""
_DRIFTS = 4
"""A spread is at least this many times the effect of that hair, which lasts from draw to draw."""


class DirectJudge(Judge):
    def __init__(
        self, call: Call, truth: Simulator, wrt: Sequence[int], at: Callable[[Values], Verdicts]
    ) -> None:
        super().__init__(call, truth, at)
        self.wrt, self._draws = wrt, count()
        self._hair_dtype = (
            truth.survey.hair_dtype if isinstance(truth, WideBackward) else truth.wide.precision or FLOAT64
        )

    def judge_one(self, k: int, actual: Array) -> Finding | None:
        """A hair breaks ties, so runs may too. What passes only by such a spread is looked at as a kink."""
        finding = super().judge_one(k, actual)
        if finding or not isinstance(self.truth, WideBackward) or not self.spreads.runs(k):
            return finding
        if self.limits[k].low is None and unexplained(actual, without_jumps(self.limits[k])).any():
            self.limits[k] = self.other_answers(k, actual)
            return super().judge_one(k, actual)
        return None

    def exempt(self, k: int, actual: Array, bounds: Limits) -> Limits:
        """At a pole, or where the reference's own backward breaks down, nothing is required."""
        finite = namespace(bounds.expected).isfinite(bounds.expected)
        return bounds if finite.all() else bounds.excusing(~finite)

    def unseen_rounding(self, k: int, actual: Array) -> Limits:
        bounds, position = self.limits[k], self.call.cotangents + self.wrt[k]
        return with_unseen_rounding(
            actual, bounds, lambda args: abs(self._gradients(args)[k]), self.call, position
        )

    def other_answers(self, k: int, actual: Array) -> Limits:
        bounds, position = self.limits[k], self.call.cotangents + self.wrt[k]
        if isinstance(self.truth, WideBackward):
            drift = (
                _DRIFTS
                * cast(self.truth.drift(k, bounds.expected), dtype_of(bounds.magnitude))
                / unit_spread(bounds.standard)
            )
            bounds = replace(bounds, magnitude=namespace(drift).maximum(bounds.magnitude, drift))
        bounds, unfinished = across_kinks(
            actual,
            bounds,
            lambda flags: (g[k] for g in self._nearby(k, flags)),
            HURRIED if self.spreads.is_large else _PATIENCE,
        )
        if unfinished:
            # So many tie that they cannot all be put in the lead. What they get must still add up.
            xp, x = namespace(actual), beside(widened(self.call.args[position]), actual)
            tied = xp.isin(x, x[bounds.low < bounds.high]) & xp.isfinite(widened(actual))
            bounds = bounds.excusing(tied & unexplained(actual, without_jumps(bounds)))
        return bounds

    def findings(self, results: Values) -> list[Finding]:
        found = super().findings(results)
        kinked = any(bounds.low is not None for bounds in self.limits.values())
        return found or (self._tie_findings(results) if kinked else [])

    def _gradients(self, args: Values) -> dict[int, Array]:
        """The expected ones, where the function refuses these arguments."""
        found = {k: bounds.expected for k, bounds in self.limits.items()}
        with tolerated():
            exact = self.truth.exact(args)
            return {
                k: cast(beside(exact[k].values, old), dtype_of(old)).reshape(old.shape)
                for k, old in found.items()
            }
        return found

    def _nearby(self, k: int | None = None, flags: Array = None) -> Iterator[dict[int, Array]]:
        """The gradients on two sides of the inputs. With `flags`, only those elements of input `k` move."""
        call, number = self.call, next(self._draws)
        moving = [call.cotangents + self.wrt[j] for j in (self.limits if flags is None else [k or 0])]

        def moved(x: Array, side: int, rng: np.random.Generator) -> Array:
            x = as_pairs(widened(x))
            move = abs(hair_away(x, self._hair_dtype, rng, in_order=number % _IN_ORDER == 2))
            if flags is not None:
                move = move * beside(flags, x).reshape([*flags.shape, 1][: x.ndim])
            return x + move * (side * _FURTHER[self._hair_dtype])

        for side in (1, -1):
            rng = call.rng(f"kinks {number}")
            yield self._gradients(
                [
                    from_pairs(moved(x, side, rng), dtype_of(x)) if j in moving else x
                    for j, x in enumerate(call.args)
                ]
            )

    def _tie_findings(self, results: Values) -> list[Finding]:
        """Where the gradients of equal values have one total on every side, the kernel's must have it too."""
        sides, columns, subjects = [*self._nearby(), *self._nearby()], [], []
        for k, bounds in self.limits.items():
            if dtype_of(bounds.expected).kind == "c":
                continue
            # One member of a tie that was left out would spoil its total.
            capped = without_jumps(bounds)
            kinked = jumped(capped, sides[0][k]) if bounds.low is None else bounds.low < bounds.high
            for side in sides:
                kinked = kinked | jumped(capped, side[k])
            x, actual = (
                beside(widened(a), kinked)
                for a in (self.call.args[self.call.cotangents + self.wrt[k]], results[k])
            )
            spread = unit_spread(bounds.standard) * (bounds.magnitude + abs(actual))
            kinked = kinked & namespace(x).isfinite(bounds.expected)
            arrays = [x, spread, actual, bounds.expected, *(side[k] for side in sides)]
            columns.append(np.array([widen(on_host(array[kinked])) for array in arrays]))
            subjects += [self.call.results.name(k)] * bool(columns[-1].size)
        if not subjects:
            return []
        x, spreads, *gradients = np.concatenate(columns, 1)
        values, groups = np.unique(x, return_inverse=True)
        actual, expected, *others = (np.bincount(groups, gradient) for gradient in gradients)
        if isinstance(self.truth, WideBackward) and self._hair_dtype == FLOAT32:
            # In float32 a hair is so few steps that two tied elements often land on the same one.
            expected = np.mean(others, 0)
        allowed = WORST * np.sqrt(np.bincount(groups, spreads**2))
        tied = np.all(np.abs(np.array(others) - expected) <= allowed, 0)
        wrong = np.flatnonzero(tied & (np.abs(actual - expected) > allowed))
        return (
            [tie_finding(subjects, values[wrong[:1]], actual[wrong[0]], f"{expected[wrong[0]]:.5g}")]
            if wrong.size
            else []
        )
