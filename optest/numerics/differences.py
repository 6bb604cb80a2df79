"""Finite differences of a wide forward, with steps that suit the function and errors that are measured."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .blocks import norm, quantile, sample
from .dtypes import FLOAT32, FLOAT64, convert, fits, unit_roundoff, widen

Forward = Callable[[np.ndarray], np.ndarray]
"""One real float64 input to all the outputs, as one flat float64 vector."""

_FIRST_STEP = 2.0**-20
_LADDER = 64.0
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


def inward(x: np.ndarray, sizes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A random displacement toward zero, and up from it, so that it leaves no usual domain."""
    return np.where(x > 0, -sizes, sizes) * rng.uniform(0.25, 1, x.shape)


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
    size: float
    """The norm of the weighted outputs."""

    @property
    def signal(self) -> float:
        return norm(self.weights * self.slopes)

    @property
    def noise(self) -> float:
        return norm(self.weights * self.errors)


@np.errstate(all="ignore")
def best_ray(
    forward: Forward, x: np.ndarray, movable: np.ndarray | None, dtype: np.dtype, rng: np.random.Generator
) -> Ray:
    """The ray with the least uncertain derivative. Most functions need only the first step that is tried."""
    typical = typical_size(x)

    def ray(step: float) -> Ray:
        displacement = inward(x, step_sizes(x, step, typical), rng)
        displacement = displacement if movable is None else displacement * movable
        return _follow(forward, x, exact_displacement(x, displacement, dtype), step, typical)

    best = first = ray(typical * (_FIRST_STEP if dtype == FLOAT64 else 2.0**-14))
    # Longer steps help against rounding. Only where they do not are shorter ones safe from it.
    for factor in (_LADDER, 1 / _LADDER):
        while best.noise > _CRISP * best.signal:
            step = best.step * factor
            if not typical * 2.0**-33 < step <= max(typical, 1.0) * 2.0**-8:
                break
            other = ray(step)
            if not other.noise / other.step < 0.5 * best.noise / best.step:
                break
            best = other
        if best is not first or best.roundoff > unit_roundoff(FLOAT64):
            break
    return best


def _follow(forward: Forward, x: np.ndarray, displacement: np.ndarray, step: float, typical: float) -> Ray:
    first, second, third, fourth = (forward(x + k * displacement) for k in (1, 2, 3, 4))
    # The third difference holds the truncation error, the rounding noise and any kink that was crossed.
    wobble = (fourth - first) - 3 * (third - second)
    slopes = (third - first) / 2 - wobble / 6
    if not math.isfinite(float(wobble.sum())):
        defined = np.isfinite(wobble)
        wobble, slopes, second = (np.where(defined, part, 0) for part in (wobble, slopes, second))
    else:
        defined = None
    single = fits(sample(second), FLOAT32) and fits(second, FLOAT32)
    roundoff = unit_roundoff(FLOAT32 if single else FLOAT64)
    errors = np.abs(wobble) + 2 * roundoff * np.abs(second)
    uncertainty = errors + _CRISP * np.abs(slopes)
    usual = quantile(sample(uncertainty), 0.9) or math.inf
    weights = np.minimum(1.0, usual / uncertainty)
    weights = weights if defined is None else weights * defined
    ray = Ray(step, typical, displacement, slopes, errors, weights, roundoff, norm(weights * second))
    if ray.noise > 2.0**-36 * ray.size and ray.noise * step > 2.0**-12 * ray.signal * step**2 / typical:
        # Noise this far above float64's, and above what curvature gives, comes from float32 inside.
        ray.roundoff = max(roundoff, min(ray.noise / max(ray.size, 1e-300), unit_roundoff(FLOAT32)))
    return ray


@np.errstate(all="ignore")
def one_sided_slopes(
    outputs_at: Callable[[float], np.ndarray], base: np.ndarray, noise: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """Each output's slope to the left and right of 0, or None at a jump, a pole or the edge of the domain."""
    slopes = []
    for side in (-1, 1):
        one, two = outputs_at(side), outputs_at(2 * side)
        near, far = (np.where(np.isfinite(base), side * gap, 0) for gap in (one - base, two - one))
        if not np.all(0.98 * np.abs(near) - np.abs(far) <= noise + 1e-3 * np.abs(near).max(initial=0)):
            return None
        slopes.append(near - (far - near) / 2)
    return slopes[0], slopes[1]
