"""Runs kernel and reference again at slightly other values. Rounding errors are redrawn, and faults last."""

from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..calls.call import LATER_MARGIN
from ..inputs.changes import redrawn
from ..numerics.arrays import Array, Values, beside, norm, sample
from ..numerics.compare import Comparison, errors
from ..numerics.dtypes import convert, is_inexact, widen
from ..numerics.lasting import LASTING_ALONE, lasting_limit, least_errors, shared_error
from ..numerics.limits import WORST, unit_spread
from ..numerics.rounding import Rounding
from ..numerics.tolerances import step_error
from ..results.findings import Finding, Unfair, outside_domain
from ..results.records import show_progress
from .changes import changed_inputs
from .simulation import Expected

if TYPE_CHECKING:
    from .judge import Judge, Rerun

_SURE = {2: (0.8, np.inf), 4: (0.8, np.inf), 8: (0.9, 2), 16: (0.95, 1.4), 32: (1, 1.15), 64: (1, 1)}
"""By the number of draws: the shares of the limit below which a result passes, and above which it fails."""
_LARGE_DRAWS = 16
"""The most for a large case whose results have many elements, which are well measured by then."""
_FEW_ELEMENTS = 64
"""With fewer, two draws can cancel a fault by chance."""
_CONTROLS = 8
"""Pairs of simulated runs that show how much of honest rounding lasts. Each guesses other roundings."""
_HOPELESS = 4
"""Times the limit: no honest rounding lasts as much as that."""
_STRAYS = 2**-10
"""The share of elements whose spreads may be quite different at other values."""
_MOST_SHRINKAGE = 0.7
"""That of a product of three inputs. A result that shrinks more has cancelled."""


class _Watched(NamedTuple):
    """Some elements of one result, with a row for each draw."""

    positions: np.ndarray
    errors: list[np.ndarray]
    expected: list[np.ndarray]


class _Control(NamedTuple):
    """A simulated run at one draw."""

    draw: int
    values: dict[int, np.ndarray]
    """The watched elements of each result. There are none if the run was refused."""


def expected_at(judge: "Judge", args: Values) -> list[Expected]:
    with outside_domain():
        return judge.truth.exact(args)


def later_findings(
    judge: "Judge", args: Values, results: Values, expected: list[Expected] | None = None
) -> list[Finding]:
    """Most results for other values are plainly right by the spreads at hand, and need no runs."""
    with suppress(Unfair):
        expected, arrays = expected or expected_at(judge, args), judge.truth.comparable(results)
        if len(arrays) != len(expected) or not all(
            _plainly_right(judge, k, arrays[k], expected[k]) for k in judge.limits
        ):
            return plain_faults(judge.at(args).findings(results))
    return []


def plain_faults(findings: list[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.tolerance_used > LATER_MARGIN]


def _plainly_right(judge: "Judge", k: int, actual: Array, wanted: Expected) -> bool:
    bounds, positions = judge.limits[k], judge.spreads.positions(k)
    if any(x is None or x.shape != bounds.expected.shape for x in (actual, wanted.values)):
        return False
    sampled, (found, values) = (
        judge.spreads.sampled_limits(k),
        _errors_at(judge, k, positions, actual, wanted),
    )
    if not is_inexact(bounds.standard.storage):
        return not found.any()
    spreads = np.abs(found) / np.fmax(sampled.magnitude, np.abs(values)) / unit_spread(bounds.standard)
    spreads = np.where(sampled.has_one_answer(), spreads, 0)
    typical = norm(np.minimum(spreads, WORST)) / np.sqrt(np.count_nonzero(values) or 1)
    return bool(typical <= LATER_MARGIN and np.mean(spreads > LATER_MARGIN * WORST) <= _STRAYS)


def _errors_at(
    judge: "Judge", k: int, positions: np.ndarray, actual: Array, wanted: Expected
) -> tuple[np.ndarray, np.ndarray]:
    """Of a result for other arguments: some elements' errors, and their expected values."""
    picked = Expected(*(x if x is None else widen(sample(x, positions)) for x in wanted))
    found = errors(widen(sample(actual, positions)), picked.least_limits(judge.limits[k].standard))
    return np.where(np.isfinite(picked.values), found, 0), picked.values


def redrawn_findings(judge: "Judge", cold: Values, rerun: "Rerun") -> list[Finding]:
    call, arrays = judge.call, judge.truth.comparable(cold)
    floats = [k for k, bounds in judge.limits.items() if is_inexact(bounds.standard.storage)]
    watched = {k: _watch(judge, k, arrays[k]) for k in floats if not call.tolerance_of(k).given()}
    watched = {k: elements for k, elements in watched.items() if elements.positions.size}
    draws, stuck = [0], dict[int, float]()
    controls = cache(partial(_control_pairs, judge, watched))
    for number in range(1, max(_SURE)):
        show_progress("redrawing the inputs", number, max(_SURE))
        args = _draw(judge, number)
        if all(new is old for new, old in zip(args, call.args, strict=True)):
            return []
        try:
            expected = expected_at(judge, args)
        except Unfair:
            return []
        results = rerun(args)
        if number == 1 and (stale := later_findings(judge, args, results, expected)):
            return stale
        again = judge.truth.comparable(results)
        if any(
            again[k].shape != arrays[k].shape or expected[k].values.shape != arrays[k].shape for k in watched
        ):
            return []  # The shapes follow the values.
        for k, elements in watched.items():
            found, values = _errors_at(judge, k, elements.positions, again[k], expected[k])
            # Smaller inputs give smaller results, and errors to match.
            shrinkage = norm(np.nan_to_num(values, posinf=0, neginf=0)) / (norm(elements.expected[0]) or 1)
            elements.errors.append(found / np.clip(shrinkage, _MOST_SHRINKAGE, 1))
            elements.expected.append(values)
        del args, results, again, expected
        draws.append(number)
        passes, fails = _SURE.get(len(draws), (-1, np.inf))
        if judge.spreads.is_large and len(draws) == _LARGE_DRAWS:
            many = all(elements.positions.size >= _FEW_ELEMENTS for elements in watched.values())
            passes, fails = (1, 1) if many else (passes, fails)
        for k in list(watched) if passes > 0 else ():
            used = _used(judge, k, watched[k], stuck.get(k, 0))
            if used > passes:
                judge.refine(k, fully=len(draws) > 2)
                used = _used(judge, k, watched[k], stuck.get(k, 0))
            if passes < used < _HOPELESS and len(draws) > 4 and k not in stuck:
                stuck[k] = _stuck(judge, k, watched[k], controls(judge.limits[k].standard.precision))
                used = _used(judge, k, watched[k], stuck[k])
            if used > fails:
                return [_finding(judge, k, arrays[k], watched[k], used)]
            if used <= passes and (len(draws) > 2 or watched[k].positions.size >= _FEW_ELEMENTS):
                del watched[k]
        if not watched:
            break
    return []


def _draw(judge: "Judge", number: int) -> Values:
    call = judge.call
    unit = max((step_error(bounds.standard.precision) for bounds in judge.limits.values()), default=0)
    # Apart, so that moving a cotangent does not stand in for moving the inputs.
    number += call.seed % 64
    cotangents = redrawn(call.args[: call.cotangents], unit, number, within_range=False)
    return [*cotangents, *changed_inputs(call, unit, number)]


def _watch(judge: "Judge", k: int, actual: Array) -> _Watched:
    bounds, counted, positions = judge.limits[k], judge.spreads.counted(k), judge.spreads.positions(k)
    positions = positions if counted.all() else positions[counted]
    if (
        judge.spreads.positions(k).size < np.prod(actual.shape)
        and judge.latest[k][1].worst * WORST > LASTING_ALONE
    ):
        worst = judge.latest[k][1].position
        positions = positions if worst in positions else np.append(positions, worst)
    sampled = (
        judge.spreads.sampled_limits(k) if positions is judge.spreads.positions(k) else bounds.at(positions)
    )
    return _Watched(positions, [errors(widen(sample(actual, positions)), sampled)], [sampled.expected])


def _spreads(judge: "Judge", k: int, elements: _Watched) -> np.ndarray:
    bounds = judge.limits[k]
    return sample(bounds.magnitude, elements.positions).astype(float) * unit_spread(bounds.standard)


def _used(judge: "Judge", k: int, elements: _Watched, stuck: float) -> float:
    found = np.array(elements.errors) / _spreads(judge, k, elements)
    return max(
        shared_error(found) / lasting_limit(found.shape[1], stuck),
        float(least_errors(found).max()) / LASTING_ALONE,
    )


def _control_pairs(judge: "Judge", watched: dict[int, _Watched], precision: str) -> list[list[_Control]]:
    """Simulated runs at the first draws, which serve all the results of one precision."""
    members = [k for k in watched if judge.limits[k].standard.precision == precision]

    def control(rounding: Rounding, draw: int) -> _Control:
        results = judge.spreads.run(_draw(judge, draw), precision, rounding) or []
        found = (k for k in members if k < len(results) and results[k] is not None)
        return _Control(draw, {k: widen(sample(results[k], watched[k].positions)) for k in found})

    pairs = []
    for number in range(_CONTROLS // 2 if judge.spreads.is_large else _CONTROLS):
        rounding = replace(judge.spreads.rounding(precision, -1 - number), by_value=True)
        pairs.append([control(rounding, draw) for draw in (1 + number % 7, 1 + (number + 1) % 7)])
    return pairs


def _stuck(judge: "Judge", k: int, elements: _Watched, pairs: list[list[_Control]]) -> float:
    """A constant keeps its rounding error honestly, and so does 1 + x for small x."""

    def error(draw: int, values: np.ndarray) -> np.ndarray:
        # What does not follow the inputs is worked out in float32, and then stored with one error.
        stored = widen(convert(values, judge.limits[k].standard.storage))
        still = elements.expected[draw] == elements.expected[1 if draw > 1 else 2]
        return np.where(still, stored, values) - elements.expected[draw]

    whole_pairs = (pair for pair in pairs if all(k in run.values for run in pair))
    found = (np.array([error(run.draw, run.values[k]) for run in pair]) for pair in whole_pairs)
    spreads = _spreads(judge, k, elements)
    return max([0.0, *(shared_error(errors / spreads) for errors in found)])


def _finding(judge: "Judge", k: int, actual: Array, elements: _Watched, used: float) -> Finding:
    lasting = np.nan_to_num(np.median(np.array(elements.errors).real, 0), posinf=0, neginf=0)
    size = norm(lasting) / (norm(np.nan_to_num(elements.expected[0])) or 1)
    complaint = (
        f"has an error of {size:.2g} of its size that comes back when the inputs move, as rounding would not"
    )
    result = Comparison(elements.positions.size, aggregate=used)
    return replace(
        judge.finding(k, beside(actual, judge.limits[k].expected), result, complaint), hazard="redraws"
    )
