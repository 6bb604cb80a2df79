"""Finite differences of a wide forward, with steps that suit the function and errors that are measured."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .blocks import norm, quantile, sample
from .dtypes import FLOAT32, FLOAT64, convert, fits, unit_roundoff, widen

Forward = Callable[[np.ndarray], np.ndarray]
"""One real float64 input to all the outputs, as one flat float64 vector."""

_FIRST_STEP = 2.0**-20
_LADDER = 64.0
_SHORTER = (191.0, 2903.0)
_CRISP = 2.0**-24


def typical_size(x: np.ndarray) -> float:
    """The distance over which a function of `x` is likely to change: its spread, where it has an offset."""
    values = sample(x)
    values = values[np.isfinite(values)]
    size = quantile(np.abs(values), 0.5) or 1.0
    spread = float(values.max() - values.min()) if values.size else 0.0
    return min(size, max(spread, size * 2**-10) if spread else size)


def step_sizes(x: np.ndarray, step: float, typical: float) -> np.ndarray:
    """`step` for every element, but more for those too large to feel it, and less for those near zero."""
    magnitudes = np.abs(x)
    sizes = np.maximum(step, magnitudes * min(step / typical * 2**-6, 2**-10))
    if step < typical / 64:
        sizes = np.where(magnitudes > 0, np.minimum(sizes, magnitudes / 16), sizes)
    return np.where(np.isfinite(x), sizes, 0.0)


def inward(x: np.ndarray, sizes: np.ndarray, rng: np.random.Generator, least: float = 0.25) -> np.ndarray:
    """A random displacement toward zero, and up from it, so that it leaves no usual domain."""
    return np.where(x > 0, -sizes, sizes) * rng.uniform(least, 1, x.shape)


def hair_away(x: np.ndarray, typical: float, dtype: np.dtype, rng: np.random.Generator) -> np.ndarray:
    """A displacement that breaks ties and leaves zeros, yet is too small to change a smooth gradient."""
    sizes = np.where(np.isfinite(x), np.where(x == 0, typical, np.abs(x)), 0)
    return inward(x, sizes * (2.0**-42 if dtype == FLOAT64 else 2.0**-20), rng)


def exact_displacement(x: np.ndarray, displacement: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """`displacement` as it really is once `x + displacement` is rounded to `dtype`."""
    with np.errstate(invalid="ignore"):
        return np.where(displacement != 0, widen(convert(np.asarray(x + displacement), dtype)) - x, 0.0)


@dataclass
class Ray:
    """The outputs' derivative at `x + 2 * displacement`, along `displacement`.

    A ray that starts at a tie or a zero never meets that kink again, however many of them the input has.
    """

    step: float
    typical: float
    displacement: np.ndarray
    slopes: np.ndarray
    errors: np.ndarray
    weights: np.ndarray
    """At most 1, and such that no output (one at a kink, say) adds more uncertainty than most do."""
    roundoff: float
    """The precision that the forward seems to compute in."""
    whole: bool
    """The outputs are whole numbers, and too small for rounding to have made them so."""

    @property
    def signal(self) -> float:
        return norm(self.weights * self.slopes)

    @property
    def noise(self) -> float:
        return norm(self.weights * self.errors)


@np.errstate(all="ignore")
def best_ray(forward: Forward, x: np.ndarray, dtype: np.dtype, rng: np.random.Generator) -> Ray:
    """The ray with the least uncertain derivative. Most functions need only the first step that is tried."""
    typical = typical_size(x)

    def ray(step: float) -> Ray:
        displacement = inward(x, step_sizes(x, step, typical), rng)
        return _follow(forward, x, exact_displacement(x, displacement, dtype), step, typical, dtype)

    best = first = ray(typical * (_FIRST_STEP if dtype == FLOAT64 else 2.0**-14))
    if first.whole and dtype == FLOAT64:
        return first  # A true staircase, which a long step would take for a slope.
    # Longer steps help against rounding. Only where they do not are shorter ones safe from it.
    for factor in (_LADDER, 1 / _LADDER):
        while best.noise > _CRISP * best.signal:
            step = best.step * factor
            if not typical * 2.0**-33 < step <= max(typical, 1.0) * 2.0**-8:
                break
            other = ray(step)
            # A step so short that nothing moves has found a tread of the staircase that rounding makes.
            stalled = best.signal > 4 * best.noise and other.signal / other.step < best.signal / best.step / 4
            if stalled or not other.noise / other.step < 0.5 * best.noise / best.step:
                break
            best = other
        if best is not first or best.roundoff > unit_roundoff(FLOAT64):
            break
    return best


def _follow(
    forward: Forward, x: np.ndarray, displacement: np.ndarray, step: float, typical: float, dtype: np.dtype
) -> Ray:
    first, second, third, fourth = (forward(x + k * displacement) for k in (1, 2, 3, 4))
    # The third difference holds the truncation error, the rounding noise and any kink that was crossed.
    wobble = (fourth - first) - 3 * (third - second)
    slopes = (third - first) / 2 - wobble / 6
    if not math.isfinite(float(wobble.sum())):
        defined = np.isfinite(wobble)
        wobble, slopes, second = (np.where(defined, part, 0) for part in (wobble, slopes, second))
    else:
        defined = None
    single = dtype == FLOAT32 or (fits(sample(second), FLOAT32) and fits(second, FLOAT32) and slopes.any())
    roundoff = unit_roundoff(FLOAT32 if single else FLOAT64)
    errors = np.abs(wobble) + 2 * roundoff * np.abs(second)
    uncertainty = errors + _CRISP * np.abs(slopes)
    usual = quantile(sample(uncertainty), 0.9) or math.inf
    weights = np.minimum(1.0, usual / uncertainty)
    weights = weights if defined is None else weights * defined
    sampled = sample(second)
    whole = sampled.size > 0 and bool(np.all((sampled == np.round(sampled)) & (np.abs(sampled) < 2**20)))
    return Ray(step, typical, displacement, slopes, errors, weights, roundoff, whole)


class Slopes(NamedTuple):
    """Each output's change over one step to either side of a point."""

    left: np.ndarray
    right: np.ndarray
    one_sided: np.ndarray
    """Where one side is outside the domain, and the other stands in for it."""
    undefined: np.ndarray
    """Where both are."""

    def range_of(self, cotangent: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The least and the most that each output can add to a derivative. They differ only at a kink."""
        middle, half = (self.left + self.right) / 2, np.abs(self.right - self.left) / 2
        half[half <= 2**-10 * np.abs(middle) + 4 * noise] = 0
        middle, half = cotangent * middle, np.abs(cotangent) * half
        return middle - half, middle + half


@np.errstate(all="ignore")
def one_sided_slopes(outputs_at: Callable[[float], np.ndarray], base: np.ndarray) -> Slopes:
    """Outputs that are not finite at the point itself have no slope."""
    left, right = base - outputs_at(-1), outputs_at(1) - base
    if math.isfinite(float(left.sum() + right.sum())):
        nowhere = np.zeros(base.shape, bool)
        return Slopes(left, right, nowhere, nowhere)
    has_left, has_right = np.isfinite(left), np.isfinite(right)
    either = np.where(has_right, right, np.where(has_left, left, 0))
    undefined = np.isfinite(base) & ~has_left & ~has_right
    return Slopes(np.where(has_left, left, either), either, has_left != has_right, undefined)


def roughness(
    outputs_at: Callable[[float], np.ndarray], base: np.ndarray, near: Slopes, noise: np.ndarray
) -> np.ndarray:
    """How far a much shorter step disagrees with `near`, as it does where one step spans many jumps."""
    rough, steepness = np.zeros_like(base), np.abs(near.left) + np.abs(near.right)
    # Where most outputs are rough, their measured noise is roughness too. An output's own size bounds it.
    noise = np.minimum(noise, 2**-8 * np.maximum(np.abs(base), steepness))
    for factor in _SHORTER:
        short = one_sided_slopes(lambda distance, by=factor: outputs_at(distance / by), base)  # type: ignore[misc]
        left, right = short.left * factor, short.right * factor
        gaps = np.abs(left - near.left) + np.abs(right - near.right)
        # A far flatter slope does not count: that is what a stationary point gives.
        rough += np.where(
            (np.abs(left) + np.abs(right) > steepness / 16) & (gaps > 16 * factor * noise), gaps, 0
        )
    return rough
