"""Finite differences of a wide forward, with steps that suit the function and errors that are measured."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .arrays import (
    PERIOD,
    Array,
    Values,
    blockwise,
    cast,
    finite_or,
    namespace,
    norm,
    quantile,
    repeated,
    sample,
    size_of,
)
from .dtypes import FLOAT32, FLOAT64, fits, unit_roundoff
from .noise import noise_pattern

Forward = Callable[[Array], Array]
"""One real float64 input to all the outputs, as one flat float64 vector."""

_FIRST_STEP = {FLOAT64: 2.0**-20, FLOAT32: 2.0**-14}
_SHORTEST, _LONGEST, _LADDER = 2.0**-33, 2.0**-8, 64.0
"""Steps, as shares of the input's typical size, and the factor between two that are tried."""
_CRISP = 2.0**-24
"""A slope known to this share of itself needs no better step."""
CURVED = 2.0**-10
"""Of a slope: its two sides may differ by so much, at the usual step, with no kink between them."""
_NOISE_FOR_BEND = 16
"""What a measurement's limit makes of its noise. Curvature that is less than this costs nothing more."""
_HAIR = {FLOAT64: 2.0**-42, FLOAT32: 2.0**-20}


def draw(rng: np.random.Generator) -> int:
    """It stands for a whole random array, which can be made again from it."""
    return int(rng.integers(PERIOD))


def uniform(like: Array, drawn: int) -> Array:
    """From -1 to 1, in the shape and on the device of `like`."""
    return repeated(noise_pattern(like, drawn), like.shape)


def typical_size(x: Array) -> float:
    """The distance over which a function of `x` is likely to change: its spread, where it has an offset."""
    values = sample(x)
    values = values[np.isfinite(values)]
    size = quantile(np.abs(values), 0.5) or 1.0
    spread = float(values.max() - values.min()) if values.size else 0.0
    return min(size, max(spread, size * 2**-10) if spread else size)


def step_sizes(x: Array, step: float, typical: float) -> Array:
    """`step` for every element, but more for those too large to feel it, and less for those near zero."""
    xp = namespace(x)

    def sizes_for(x: Array) -> Array:
        magnitudes = abs(x)
        sizes = xp.clip(magnitudes * min(step / typical * 2**-6, 2**-10), step, None)
        if step < typical / _LADDER:
            sizes = xp.where(magnitudes > 0, xp.minimum(sizes, magnitudes / 16), sizes)
        return xp.where(xp.isfinite(x), sizes, 0.0)

    return blockwise(sizes_for, x)


def shares_of(x: Array, share: float, typical: float) -> Array:
    """Of each finite element's size. A zero has the typical one."""
    return blockwise(lambda x: finite_or(namespace(x).where(x == 0, typical, abs(x)), 0) * share, x)


def inward(x: Array, sizes: Array, drawn: int, least: float = 0.25) -> Array:
    """A random displacement toward zero, and up from it, so that it leaves no usual domain."""

    def displacement(x: Array, sizes: Array, noise: Array) -> Array:
        return namespace(x).where(x > 0, -sizes, sizes) * (least + (1 - least) * abs(noise))

    # Up to a period of noise is a view of the pool, which must stay as it is.
    noise = uniform(x, drawn)
    return blockwise(displacement, x, sizes, noise, spare=[noise] * (size_of(noise) > PERIOD))


def hair_sizes(x: Array, dtype: np.dtype) -> Array:
    return shares_of(x, _HAIR[dtype], typical_size(x))


def hair_away(x: Array, dtype: np.dtype, rng: np.random.Generator, in_order: bool = False) -> Array:
    """A displacement that breaks ties and leaves zeros, yet is too small to change a smooth gradient."""
    sizes = hair_sizes(x, dtype)
    if in_order:
        return sizes * (0 * sizes.reshape(-1) + 1 / size_of(x)).cumsum(0).reshape(x.shape)
    return inward(x, sizes, draw(rng))


def exact_displacement(x: Array, displacement: Array, dtype: np.dtype) -> Array:
    """`displacement` as it really is once `x + displacement` is rounded to `dtype`."""
    return blockwise(lambda x, move: finite_or(cast(cast(x + move, dtype), FLOAT64) - x, 0), x, displacement)


def ray_displacement(x: Array, step: float, typical: float, drawn: int, dtype: np.dtype) -> Array:
    return exact_displacement(x, inward(x, step_sizes(x, step, typical), drawn), dtype)


class Ray(NamedTuple):
    """The outputs' derivative at `x + 2 * displacement`, along `displacement`.

    A ray that starts at a tie or a zero never meets that kink again, however many of them the input has.
    """

    step: float
    typical: float
    drawn: int
    displacement: Array
    slopes: Array
    errors: Array
    weights: Array
    """At most 1, and such that no output (one at a kink, say) adds more uncertainty than most do."""
    roundoff: float
    """The precision that the forward seems to compute in."""
    whole: bool
    """The outputs are whole numbers, and too small for rounding to have made them so."""
    signal: float
    noise: float
    bend: float
    """The change of the slopes over one step, as a share of them."""

    @property
    def is_coarse(self) -> bool:
        """Whether the forward works in float32, whose noise and long steps blunt the differences."""
        return self.roundoff > unit_roundoff(FLOAT64)

    @property
    def central_step(self) -> float:
        """For differences of three points, which cannot tell curvature from a kink as a ray's four can."""
        if not self.bend > CURVED or not self.signal:
            return self.step
        balanced = math.sqrt(_NOISE_FOR_BEND * self.noise / self.signal / self.bend)
        return self.step * min(1, max(balanced, CURVED / self.bend))


@np.errstate(all="ignore")
def best_ray(forward: Forward, x: Array, dtype: np.dtype, rng: np.random.Generator) -> Ray:
    """The ray with the least uncertain derivative. Most functions need only the first step that is tried."""
    typical = typical_size(x)
    best = _follow(forward, x, first_step := typical * _FIRST_STEP[dtype], typical, draw(rng), dtype)
    if best.whole and dtype == FLOAT64:
        return best  # A true staircase, which a long step would take for a slope.
    if not best.signal and dtype == FLOAT64:
        best = _past_own_rounding(forward, x, best, rng)
    # Longer steps help against rounding. Only where they do not are shorter ones safe from it.
    for factor in (_LADDER, 1 / _LADDER):
        while best.noise > _CRISP * best.signal:
            step = best.step * factor
            if not typical * _SHORTEST < step <= max(typical, 1.0) * _LONGEST:
                break
            # In the same direction, since the slope of a single output may be anything in another.
            other = _follow(forward, x, step, typical, best.drawn, dtype)
            # A step so short that nothing moves lies between two of the forward's own roundings.
            stalled = best.signal > 4 * best.noise and other.signal / other.step < best.signal / best.step / 4
            if factor > 1 and best.is_coarse and not other.is_coarse and not other.signal:
                # The shorter step moved an output by chance, and this one is still too short.
                other = _past_own_rounding(forward, x, other, rng)
            if stalled or not other.noise / other.step < 0.5 * best.noise / best.step:
                del other
                break
            best = other
        if best.step != first_step or best.is_coarse:
            break
    return best


def _past_own_rounding(forward: Forward, x: Array, still: Ray, rng: np.random.Generator) -> Ray:
    """Nothing moved along `still`. A forward that works in float32 may only have needed a longer step."""
    outputs, longest = sample(forward(x)), max(still.typical, 1.0) * _LONGEST
    # These rungs end at the longest step, which such a forward may need.
    for rungs_left in reversed(range(math.ceil(math.log(longest / still.step, _LADDER)))):
        step = longest / _LADDER**rungs_left
        if (
            fits(outputs, FLOAT32)
            and (other := _follow(forward, x, step, still.typical, draw(rng), FLOAT64)).signal
        ):
            # What was under one rounding a rung ago is not much more now. A stair or a kink is.
            most = 4 * _LADDER * unit_roundoff(FLOAT32) * np.abs(outputs)
            return still if (np.abs(sample(other.slopes)) > most).any() else other
    return still


def _follow(forward: Forward, x: Array, step: float, typical: float, drawn: int, dtype: np.dtype) -> Ray:
    displacement, defined = ray_displacement(x, step, typical, drawn, dtype), None
    outputs = [forward(x + k * displacement) for k in (1, 2, 3, 4)]
    second, (error, slopes) = outputs[1], blockwise(_differenced, *outputs)
    xp, is_long = namespace(second), step > typical * _FIRST_STEP[FLOAT64]
    bends = sample(outputs[0]) - 2 * sample(second) + sample(outputs[2]) if is_long else None
    del outputs
    if not math.isfinite(float(error.sum())):
        defined = xp.isfinite(error)
        error, slopes, second = (xp.where(defined, part, 0) for part in (error, slopes, second))
    sampled = sample(second)
    single = dtype == FLOAT32 or (fits(sampled, FLOAT32) and bool(slopes.any()))
    roundoff = unit_roundoff(FLOAT32 if single else FLOAT64)
    errors = blockwise(lambda error, second: abs(error) + 2 * roundoff * abs(second), error, second)
    del error, second
    uncertainty = errors + _CRISP * abs(slopes)
    usual = quantile(sample(uncertainty), 0.9) or 1.0
    weights = usual / xp.clip(uncertainty, usual, None)
    weights = weights if defined is None else weights * defined
    bend = 0.0 if bends is None else _share(finite_or(bends, 0), sample(slopes), sample(weights))
    whole = sampled.size > 0 and bool(np.all((sampled == np.round(sampled)) & (np.abs(sampled) < 2**20)))
    return Ray(
        step,
        typical,
        drawn,
        displacement,
        slopes,
        errors,
        weights,
        roundoff,
        whole,
        norm(weights * slopes),
        norm(weights * errors),
        bend,
    )


def _share(part: np.ndarray, whole: np.ndarray, weights: np.ndarray) -> float:
    return norm(weights * part) / (norm(weights * whole) or 1.0)


def _differenced(first: Array, second: Array, third: Array, fourth: Array) -> tuple[Array, Array]:
    # The third difference holds the truncation error, the rounding noise and any kink that was crossed.
    error = (fourth - first) - 3 * (third - second)
    return error, (third - first) / 2 - error / 6


class Slopes(NamedTuple):
    """Each output's change over one step, as the mean of its two sides and half of their difference."""

    middle: Array
    half: Array
    """Not zero only at a kink, where any slope within this of the middle is valid."""
    one_sided: Array = None
    """Where one side is outside the domain, and the other stands in for it. None if that is nowhere."""
    undefined: Array = None
    """Where both are."""


@np.errstate(all="ignore")
def mean_slopes(behind: Array, base: Array, ahead: Array) -> tuple[Array, Array, Values]:
    """The `middle` of `Slopes`, the change on one side, and the flags if there are any."""
    xp, left, right = namespace(base), base - behind, ahead - base
    middle = (left + right) / 2
    if math.isfinite(float(middle.sum())):
        return middle, right, ()
    has_left, has_right = xp.isfinite(left), xp.isfinite(right)
    right = xp.where(has_right, right, finite_or(left, 0))
    edges = has_left != has_right, xp.isfinite(base) & ~has_left & ~has_right
    return (xp.where(has_left, left, right) + right) / 2, right, edges


@np.errstate(all="ignore")
def slopes_between(behind: Array, base: Array, ahead: Array, noise: Array) -> Slopes:
    """Outputs that are not finite at the point itself have no slope."""
    middle, right, edges = mean_slopes(behind, base, ahead)
    half = abs(right - middle)
    # Curvature alone makes the sides differ by a step's share of the slope.
    return Slopes(middle, namespace(half).where(half > CURVED * abs(middle) + 4 * noise, half, 0), *edges)
