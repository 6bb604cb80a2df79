"""The rule that decides whether an array is close enough to the expected one."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from .blocks import SAMPLE_SIZE, blocks, norm, quantile, sample
from .dtypes import FLOAT8, FLOAT32, convert, fits, is_inexact, limits, ulp, unit_roundoff, widen
from .signatures import crude_rounding, lost_small_entries, shared_bias
from .tolerances import Standard, Tolerance

BLOCK = 1 << 16


class Leeway(NamedTuple):
    """What is known of the problem's conditioning. Arrays have the shape of the expected one."""

    sensitivity: np.ndarray | None = None
    """How far each element moves, per unit of relative movement in the inputs."""
    jumps: np.ndarray | None = None
    """The same for movements as large as a rounding, which may cross kinks."""
    least_floor: float = 0.0


class Scale(NamedTuple):
    floor: float
    """The typical magnitude: errors in smaller elements are measured against it."""
    element_floor: float
    """The same, for the limit on single elements."""
    nonzero: float
    """The elements that are not zero, over which errors are averaged."""


@dataclass
class Comparison:
    """Each figure is an error over its limit, so more than 1 fails."""

    total: int
    judged: int
    """How many of them have an expected value."""
    wrong: int = 0
    worst: float = 0.0
    aggregate: float = 0.0
    aggregate_limit: float = 0.0
    signature: str = ""
    """A systematic error that stays inside the limits, in words."""
    excess: np.ndarray | None = field(default=None, repr=False)
    """Each element's figure. It is kept only if some are wrong, and is exact only near those."""
    worst_index: tuple[int, ...] = ()
    worst_limit: float = 0.0

    @property
    def passed(self) -> bool:
        return not self.wrong and self.aggregate <= 1 and not self.signature

    @property
    def used(self) -> float:
        return max(self.worst, self.aggregate)


@np.errstate(all="ignore")
def compare(
    actual: np.ndarray, expected: np.ndarray, standard: Standard, leeway: Leeway | None = None
) -> Comparison:
    """Compare two arrays of one shape."""
    leeway, result = leeway or Leeway(), Comparison(expected.size, expected.size)
    if not expected.size:
        return result
    if not is_inexact(standard.storage):
        for block in blocks(expected.shape, BLOCK):
            _tally(result, block, expected.shape, *_integer_excess(actual[block], expected[block], standard))
        return result
    expected = expected if is_inexact(expected.dtype) else expected.astype(float)
    scale = scale_of(expected, standard, leeway)
    plain = expected.size > BLOCK and leeway.sensitivity is None and leeway.jumps is None
    squares = 0.0
    for block in blocks(expected.shape, BLOCK):
        if plain and can_screen(standard):
            work = _working_dtype(actual, expected)
            pair = convert(actual[block], work), convert(expected[block], work)
            bound, block_squares = map(float, screen(np, *pair, standard, scale))
            if bound <= 1 and result.worst:
                squares += block_squares
                continue
        parts = (None if part is None else part[block] for part in leeway[:2])
        excess, allowed, scaled = _excess(
            widen(actual[block]), widen(expected[block]), standard, scale, *parts
        )
        _tally(result, block, expected.shape, excess, allowed)
        result.worst = result.worst or math.ulp(0)
        squares += float(np.vdot(scaled, scaled))
    if not standard.tolerance.given():
        result.aggregate_limit = aggregate_limit(standard, scale)
        result.aggregate = math.sqrt(squares / scale.nonzero) / result.aggregate_limit
        # A signature needs errors in many elements, so it cannot hide under so small an aggregate.
        if result.passed and result.aggregate > 2**-8:
            sensitivity = None if leeway.sensitivity is None else sample(leeway.sensitivity)
            result.signature = signature(
                sample(actual), sample(expected), standard, sensitivity, leeway.least_floor
            )
    return result


def accepts_zeros(expected: np.ndarray, standard: Standard) -> bool:
    """Whether the caller's tolerance would pass all zeros for a result that the default would not."""
    if not standard.tolerance.given():
        return False

    def zeros_pass(values: np.ndarray, standard: Standard) -> bool:
        zeros = np.broadcast_to(np.zeros((), standard.storage), values.shape)
        return compare(zeros, values, standard).passed

    sampled = sample(expected)
    if not zeros_pass(sampled[np.isfinite(sampled)], standard):
        return False
    finite = expected[np.isfinite(expected)]
    return zeros_pass(finite, standard) and not zeros_pass(finite, replace(standard, tolerance=Tolerance()))


def signature(
    actual: np.ndarray,
    expected: np.ndarray,
    standard: Standard,
    sensitivity: np.ndarray | None = None,
    least_floor: float = 0.0,
) -> str:
    found = crude_rounding(actual, expected, standard)
    if found or not standard.gradient:
        return found
    return shared_bias(actual, expected, standard, sensitivity) or lost_small_entries(
        actual, expected, standard, sensitivity, least_floor
    )


def aggregate_limit(standard: Standard, scale: Scale) -> float:
    # The mean of a few errors strays further than the mean of many.
    return standard.limits.aggregate * min(2, 1 + 2 / math.sqrt(scale.nonzero))


def scale_of(expected: np.ndarray, standard: Standard, leeway: Leeway) -> Scale:
    if standard.gradient:
        return _gradient_scale(_magnitudes(expected, leeway.sensitivity), standard, leeway.least_floor)
    sampled = sample(expected)
    magnitudes = _magnitudes(sampled, None if leeway.sensitivity is None else sample(leeway.sensitivity))
    if expected.size > SAMPLE_SIZE and np.count_nonzero(magnitudes) < 32:
        # So sparse that a sample says little, and that all of the rest fits in little memory.
        pieces = (expected[block] for block in blocks(expected.shape, BLOCK))
        sampled = np.concatenate([piece[np.isfinite(piece) & (piece != 0)] for piece in pieces])
        return sample_scale(sampled, _magnitudes(sampled, None), sampled.size, standard, leeway.least_floor)
    return sample_scale(sampled, magnitudes, expected.size, standard, leeway.least_floor)


def sample_scale(
    sampled: np.ndarray, magnitudes: np.ndarray, total: int, standard: Standard, least_floor: float = 0.0
) -> Scale:
    """The scale of an output, from a sample of its `total` expected values."""
    wider = unit_roundoff(sampled.dtype) < unit_roundoff(standard.storage)
    # Copies, selections and the like round nothing, so their small elements get no help from large ones.
    exact = wider and not standard.tolerance.given() and fits(widen(sampled), standard.storage)
    # Values that underflow in the kernel's type say nothing about the size of its errors.
    typical = _typical(magnitudes[magnitudes >= standard.smallest_normal])
    floor = max(0.0 if exact else typical, least_floor)
    return Scale(floor, floor, max(1.0, total * np.count_nonzero(magnitudes) / max(1, magnitudes.size)))


def _typical(magnitudes: np.ndarray) -> float:
    """The median, but for a mask's huge constant, even where that fills most of the array."""
    median = quantile(magnitudes, 0.5)
    if median < 1e3 or np.unique(np.round(16 * np.log2(magnitudes[magnitudes >= median]))).size > 4:
        return median
    unmasked = magnitudes[magnitudes < median / 64]
    return _typical(unmasked) if unmasked.size >= 4 else median


def _gradient_scale(magnitudes: np.ndarray, standard: Standard, least_floor: float) -> Scale:
    # A backward that reuses a rounded output errs in proportion to the large entries, however few they are.
    count = max(1, int(np.count_nonzero(magnitudes)))
    large = magnitudes[magnitudes > magnitudes.max() * 2**-8]
    floor, element_floor = norm(magnitudes) / math.sqrt(count), norm(large) / math.sqrt(max(1, large.size))
    return Scale(max(floor, least_floor), max(element_floor, least_floor), count)


def _magnitudes(expected: np.ndarray, sensitivity: np.ndarray | None) -> np.ndarray:
    magnitudes = np.abs(widen(expected)).reshape(-1).astype(float, copy=False)
    if sensitivity is not None:
        magnitudes = np.maximum(magnitudes, sensitivity.reshape(-1))
    magnitudes[~np.isfinite(magnitudes)] = 0
    return magnitudes


def can_screen(standard: Standard) -> bool:
    return standard.tolerance.max_ulp is None and standard.tolerance.max_relative_error is None


def screen(xp: Any, actual: Any, expected: Any, standard: Standard, scale: Scale) -> tuple[Any, Any]:
    """In few passes, with the array functions of `xp`: a bound on the worst figure, and the squared errors.

    A bound of 1 or less clears the block. NaN and infinities leave it to the full rule.
    """
    if standard.tolerance.given():
        relative, absolute = _allclose_terms(standard, scale)
        limit, yardstick = 1.0, abs(expected) * relative + absolute
    else:
        limit = min(standard.limits.relative, standard.limits.absolute)
        yardstick = xp.clip(abs(expected), max(scale.floor, standard.smallest_normal), math.inf)
    scaled = actual - expected
    scaled = abs(scaled) if standard.storage.kind == "c" else scaled
    scaled /= yardstick
    scaled = scaled.reshape(-1)
    return xp.maximum(scaled.max(), -scaled.min()) / limit, xp.dot(scaled, scaled)


def _working_dtype(actual: np.ndarray, expected: np.ndarray) -> np.dtype:
    return np.result_type(*(FLOAT32 if a.itemsize < 4 else a.dtype for a in (actual, expected)))


def _allclose_terms(standard: Standard, scale: Scale) -> tuple[float, float]:
    asked = standard.tolerance
    relative = next(r for r in (asked.rtol, asked.max_relative_error, standard.row.rtol) if r is not None)
    step = float(limits(standard.storage).smallest_subnormal)
    return (
        relative,
        standard.limits.absolute * scale.element_floor + step if asked.atol is None else asked.atol,
    )


def allowed_error(
    expected: np.ndarray, magnitude: np.ndarray, standard: Standard, scale: Scale
) -> np.ndarray:
    asked = standard.tolerance
    if asked.max_ulp is not None:
        # The second term is for the reference's own rounding.
        return asked.max_ulp * ulp(np.abs(expected), standard.storage) + np.abs(expected) * 2**-52
    if not asked.given():
        return standard.limits.relative * magnitude + standard.limits.absolute * scale.element_floor
    relative, absolute = _allclose_terms(standard, scale)
    return relative * (np.abs(expected) if asked.max_relative_error is None else magnitude) + absolute


def _excess(
    actual: np.ndarray,
    expected: np.ndarray,
    standard: Standard,
    scale: Scale,
    sensitivity: np.ndarray | None,
    jumps: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For wide arrays: each error over its limit, the limits, and the errors as the aggregate counts them."""
    actual, expected = np.atleast_1d(actual, expected)
    error, magnitude = np.abs(actual - expected), np.abs(expected)
    if standard.storage in FLOAT8 or not np.isfinite(error).all():
        error = _error_at_extremes(actual, expected, standard.storage)
        expected = np.where(np.isfinite(expected), expected, 0)
        magnitude = np.abs(expected)
    if standard.may_flush and magnitude.min() < standard.smallest_normal and standard.tolerance.atol is None:
        error[(magnitude < standard.smallest_normal) & (actual == 0) & (error < np.inf)] = 0
    for movement in (standard.smallest_normal, sensitivity, jumps):
        if movement is not None:
            np.maximum(magnitude, movement, out=magnitude)
    allowed = allowed_error(expected, magnitude, standard, scale)
    excess = np.where(error == 0, 0, error / allowed)
    if standard.tolerance.max_ulp == 0.5:
        # Both neighbours of a midpoint are half a step away, but only the even one is correctly rounded.
        midpoint = (2 * error == ulp(np.abs(expected), standard.storage)) & np.isfinite(actual)
        excess[midpoint & (actual != widen(convert(expected, standard.storage)))] = 1.001
    return excess, allowed, np.where(error < np.inf, error / np.maximum(magnitude, scale.floor), 0)


def _error_at_extremes(actual: np.ndarray, expected: np.ndarray, storage: np.dtype) -> np.ndarray:
    """The error where NaN, infinity or overflow may occur: infinite for a mismatch, and never NaN."""
    same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    if storage.kind == "c":
        same |= ~np.isfinite(actual) & ~np.isfinite(convert(expected, storage))
    else:
        largest = float(limits(storage).max)
        if storage in FLOAT8:
            # float8 casts may saturate, and a type without infinity overflows to NaN.
            same |= (np.abs(expected) > largest) & (actual == np.copysign(largest, expected))
            if np.isnan(convert(np.array(np.inf), storage)):
                actual = np.where(np.isnan(actual), np.copysign(np.inf, expected), actual)
                same |= actual == expected
        # An infinity stands for any value from one step past the largest on.
        beyond = np.maximum(np.abs(expected), largest + ulp(np.array(largest), storage))
        actual = np.where(np.isinf(actual), np.copysign(beyond, actual), actual)
    error = np.abs(actual - expected)
    return np.where(same, 0, np.where(np.isnan(error), np.inf, error))


def _integer_excess(
    actual: np.ndarray, expected: np.ndarray, standard: Standard
) -> tuple[np.ndarray, np.ndarray]:
    actual, expected = np.atleast_1d(actual, widen(expected))
    different = actual != expected
    allowed = (standard.tolerance.atol or 0) + (standard.tolerance.rtol or 0) * np.abs(expected.astype(float))
    # Neighbouring 64-bit integers are one float, so a difference counts as at least 1.
    error = np.maximum(np.abs(actual.astype(float) - expected), 0 if is_inexact(expected.dtype) else 1)
    return np.where(different, np.nan_to_num(error / allowed, nan=np.inf, posinf=np.inf), 0), allowed


def _tally(
    result: Comparison,
    block: tuple[Any, ...],
    shape: tuple[int, ...],
    excess: np.ndarray,
    allowed: np.ndarray,
) -> None:
    position = int(excess.argmax())
    worst = float(excess.flat[position])
    if worst > result.worst:
        index = [int(i) for i in np.unravel_index(position, excess.shape)]
        if block != (...,):
            index = [*block[:-1], block[-1].start + index[0], *index[1:]]
        result.worst, result.worst_limit = worst, float(allowed.flat[position])
        result.worst_index = tuple(index[: len(shape)])
    if worst > 1:
        wrong = excess > 1
        result.wrong += int(np.count_nonzero(wrong))
        if result.excess is None:
            result.excess = np.zeros(shape, np.float16)
        # Half precision keeps the map small; the clip keeps each element on its side of 1.
        kept = np.where(wrong, np.clip(excess, 1.002, 6e4), excess)
        result.excess[block] = kept.reshape(result.excess[block].shape)
