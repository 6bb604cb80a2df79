"""Turns simulated runs into limits, a few runs at a time."""

from collections import Counter
from collections.abc import Sequence
from copy import copy
from dataclasses import replace

import numpy as np

from ..calls.call import Call
from ..numerics.arrays import Array, Values, dtype_of, finite_or, norm, sample, sample_positions, size_of
from ..numerics.compare import Limits, allowed_error, errors
from ..numerics.dtypes import FLOAT32, is_inexact, unit_roundoff, widen
from ..numerics.errors import UsageError
from ..numerics.lasting import lasting_limit, resolution
from ..numerics.limits import AGGREGATE, counted, unit_spread, widened_by, with_room_for_few
from ..numerics.rounding import Rounding
from ..numerics.tolerances import step_error
from ..results.records import show_progress
from .simulation import LARGE, Truth, rounding_for

RUNS = 20
_ORDINARY_RUNS, _FAR = 16, 3
"""The runs after these move everything this many times as far, to reach kinks that are nearby."""
_FLUSHING_RUN = 5
"""One run is enough to show what a subnormal step carries, as sigmoid(-89) does in a SiLU."""
_SAMPLE = 2**14
"""Elements of each result on which averages over runs and draws are taken."""
_ILL_CONDITIONED = 16
"""Runs that move a result by this many roundings are looked into."""
_RUINED, _SOUND, _WITNESSES = 1 / 8, 1 / 32, 3
"""Shares of a result's size by which runs move it, and how many runs must agree on that."""
_PER_STEP = 2
"""Roundings by which one honest step may move a result. Those of many steps add in quadrature."""
_ORDINARY_ROUNDINGS = 32
"""Of the largest argument."""
STEPS_IGNORED = "Rounding the true function's own steps ruins its result, so they were given no allowance."
_USUALLY_STUCK = 0.45
"""In spreads, for the resolution: how much of honest rounding lasts is measured only near a failure."""


class Spreads:
    """The limits of some results, by position. They only ever widen."""

    def __init__(self, call: Call, truth: Truth, averages: bool = True) -> None:
        """Without `averages`, only single elements have limits."""
        self.call, self.truth, self._averages = call, truth, averages
        self.limits: dict[int, Limits] = {}
        self.is_large = self._narrow = max(size_of(x) for x in call.args if x is not None) >= LARGE
        self._careful, self._traced = False, True
        self._runs: Counter[str] = Counter()
        self._bases: dict[int, Array] = {}
        self._sampled_bases: dict[int, np.ndarray] = {}
        self._sampled_limits: dict[int, tuple[Limits, Limits]] = {}
        self._moves: dict[int, np.ndarray] = {}
        self._least: dict[int, np.ndarray] = {}
        """The sampled magnitudes before any run, which hold the noise of a measured truth."""

    def add(self, k: int, bounds: Limits, base: Array) -> None:
        """`base` is what the simulated runs scatter about."""
        self.limits[k], self._bases[k] = bounds, base
        self._sampled_bases[k] = self.sampled(k, base)
        self._moves[k] = np.zeros((0, len(self.positions(k))))
        self._least[k] = copy(self.sampled_limits(k).magnitude)
        self._make_room(k)

    def runs(self, k: int) -> int:
        return self._runs[self.limits[k].standard.precision]

    def simulate(self, k: int, count: int, regroups: bool = False) -> None:
        """Make it that many runs for result `k`, and for the others of its precision."""
        precision = self.limits[k].standard.precision
        members = [j for j, bounds in self.limits.items() if bounds.standard.precision == precision]
        numbers = range(self._runs[precision], count)
        for number in numbers:
            show_progress("simulating rounding", number, RUNS)
            reach, rounding = _FAR if number >= _ORDINARY_RUNS else 1, self.rounding(precision, number)
            flushes = number == _FLUSHING_RUN and self.limits[k].standard.may_flush
            rounding = replace(rounding, unit=rounding.unit * reach, regroups=regroups, flushes=flushes)
            results, moves = self._usable_run(members, precision, rounding)
            for j, move in moves.items():
                self._sampled_limits.pop(j, None)  # It would keep the old arrays alive.
                self.limits[j] = widened_by(self.limits[j], results[j], self._bases[j], 1 / reach)
                self._moves[j] = np.vstack([self._moves[j], finite_or(np.abs(move), 0) / reach])
            self._runs[precision] += 1
            del results
        for j in members if numbers else ():
            self._make_room(j)

    def rounding(self, precision: str, number: int) -> Rounding:
        rounding = rounding_for(precision, self.call.seed * 1024 + number)
        return replace(rounding, keeps_unit_range=self._careful, traced=self._traced)

    def run(self, args: Values, precision: str, rounding: Rounding) -> Values | None:
        # TF32 may be on, and only bfloat16 is coarse enough not to feel it.
        return self.truth.simulated(args, precision, rounding, self._narrow and precision == "bfloat16")

    def positions(self, k: int) -> np.ndarray:
        return sample_positions(size_of(self.limits[k].expected), _SAMPLE)

    def sampled(self, k: int, array: Array) -> np.ndarray:
        return widen(sample(array, self.positions(k))) * 1.0

    def sampled_limits(self, k: int) -> Limits:
        """Kept until the limits have other arrays, since each fetch from a device is a wait."""
        bounds, (source, sampled) = self.limits[k], self._sampled_limits.get(k, (None, None))
        if source is None or sampled is None or not bounds.has_arrays_of(source):
            source, sampled = self._sampled_limits[k] = bounds, bounds.at(self.positions(k))
        return replace(sampled, aggregate=bounds.aggregate, nonzero=bounds.nonzero)

    def counted(self, k: int) -> np.ndarray:
        """Flags for the sampled elements that have one right answer, and errors to average."""
        sampled = self.sampled_limits(k)
        return np.broadcast_to(
            counted(sampled, self._moves[k]) & sampled.has_one_answer(), sampled.expected.shape
        )

    def resolution(self, k: int) -> float:
        """Infinite where it is not known, or the result is zero."""
        if not (runs := len(self._moves[k])):
            return np.inf
        sampled = self.sampled_limits(k).part((self.counted(k),))
        if sampled.standard.tolerance.given():
            return 1 / (np.abs(sampled.expected) / allowed_error(sampled)).max(initial=0)
        # What the spreads would have grown to by the last run, about as the range of a normal sample does.
        growth = (np.log(2 * _ORDINARY_RUNS) / np.log(2 * min(runs, _ORDINARY_RUNS))) ** 0.75
        # A magnitude that no run has raised may still have been rounded up to a float32.
        raised = sampled.magnitude > np.abs(sampled.expected) * (1 + unit_roundoff(FLOAT32))
        grown = np.where(raised, growth, 1) * sampled.magnitude
        limit = lasting_limit(max(1, sampled.expected.size), _USUALLY_STUCK)
        limit = sampled.aggregate / unit_spread(sampled.standard) if self.call.contract.stateful else limit
        return float(resolution(sampled.expected / grown / unit_spread(sampled.standard), limit))

    def usual_share(self, k: int, actual: Array) -> float:
        """The size of a result's errors, as a share of their limit together. Norms keep it steady."""
        sampled, kept = self.sampled_limits(k), self.counted(k)
        error = _size(np.abs(errors(self.sampled(k, actual), sampled))[kept])
        moved = _size(self._moves[k][:, kept]) / np.sqrt(max(1, len(self._moves[k])))
        least = unit_spread(sampled.standard) * _size(self._least[k][kept])
        return error / (AGGREGATE * max(moved, least)) if error and max(moved, least) else 0.0

    def _make_room(self, k: int) -> None:
        bounds = with_room_for_few(self.limits[k], self.sampled_limits(k), self._moves[k])
        self.limits[k] = bounds if self._averages else replace(bounds, aggregate=np.inf)

    def _usable_run(
        self, members: Sequence[int], precision: str, rounding: Rounding
    ) -> tuple[Values, dict[int, np.ndarray]]:
        """Its results, and how far a sample of each has moved. One that goes astray is made again."""
        results, moves = self.run(self.call.args, precision, rounding) or [], {}
        lost = wild = False
        for k in members:
            if k < len(results) and results[k] is not None and results[k].shape == self._bases[k].shape:
                base = self._sampled_bases[k]
                moves[k] = self.sampled(k, results[k]) - base
                lost |= not np.isfinite(moves[k][np.isfinite(base)]).all()
                wild |= _size(moves[k]) > _ILL_CONDITIONED * rounding.unit * _size(base)
        if wild and not self._runs[precision]:
            self._require_repeatable(members, rounding.unit)
        if self._narrow and precision == "bfloat16" and (lost or wild or not results):
            self._narrow = False
        elif lost and not self._careful:
            self._careful = True
        elif wild and not self._runs[precision] and self._traced and self._is_ruined(moves, precision):
            self._traced = False
            self.call.record.note(STEPS_IGNORED)
        else:
            return results, moves
        del results
        return self._usable_run(
            members, precision, replace(rounding, keeps_unit_range=self._careful, traced=self._traced)
        )

    def _is_ruined(self, moves: dict[int, np.ndarray], precision: str) -> bool:
        """Whether the steps lose every digit of a result that its inputs fix. That would excuse anything.

        Generated extremes do it to honest formulas, and are set aside. A broken equality does it to all.
        """
        if self.call.generated and not self.truth.tests_equality:
            return False

        def moved(k: int, base: np.ndarray, number: int, traced: bool) -> float:
            rounding = replace(self.rounding(precision, RUNS + number), traced=traced)
            results = self.run(self.call.args, precision, rounding)
            usable = results and results[k] is not None and results[k].shape == self._bases[k].shape
            return _size(self.sampled(k, results[k]) - base) if results and usable else np.nan

        # A result that is small by cancellation is ruined by ordinary rounding, and keeps its allowance.
        given = (
            finite_or(widen(sample(x)) * 1.0, 0)
            for x in self.call.args
            if x is not None and is_inexact(dtype_of(x))
        )
        ordinary = (
            _ORDINARY_ROUNDINGS
            * step_error(precision)
            * max((abs(x).max(initial=0) for x in given), default=0)
        )
        # Nor is it ruin when the roundings of a deep model add up.
        steps = 0 if self.truth.tests_equality else self.truth.steps
        ruined = max(_RUINED, _PER_STEP * steps**0.5 * step_error(precision))
        for k, move in moves.items():
            size = _size(base := self._sampled_bases[k])
            if (
                _size(move) > ruined * size
                and (np.abs(move) > ordinary).any()
                and all(moved(k, base, n, False) < _SOUND * size for n in range(_WITNESSES))
                and all(moved(k, base, n, True) > ruined * size for n in range(_WITNESSES - 1))
            ):
                return True
        return False

    def _require_repeatable(self, members: Sequence[int], unit: float) -> None:
        """The spread of a random function would excuse anything."""
        again = self.truth.exact(self.call.args)
        for k in members:
            base = self._sampled_bases[k]
            # Atomic sums differ in their last bits, even where they cancel to nothing.
            if _size(self.sampled(k, again[k].values) - base) > unit * max(_size(base), 2**-20):
                raise random_function("The reference" if self.call.reference else self.call.record.operator)


def _size(values: np.ndarray) -> float:
    return norm(finite_or(values, 0))


def random_function(name: str) -> UsageError:
    return UsageError(
        f"{name} gives other outputs at each call, so it cannot say what is right. "
        "Seed it inside, or pass its random values as an input."
    )
