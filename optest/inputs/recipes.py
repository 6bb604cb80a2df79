"""The kinds of values that inputs are filled with. Each is hard on some fault, and fair to a right kernel."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..numerics.dtypes import (
    EXPONENT,
    FLOAT16,
    MINIFLOATS,
    convert,
    holds,
    is_inexact,
    limits,
    unit_roundoff,
    widen,
)
from ..numerics.errors import UsageError

Shape = tuple[int, ...]
Recipe = Callable[[np.random.Generator, Shape, np.dtype], np.ndarray]


class Domain(NamedTuple):
    low: float = -np.inf
    high: float = np.inf


def _scaled(scale: float, float16_scale: float | None = None) -> Recipe:
    def draw(rng: np.random.Generator, shape: Shape, dtype: np.dtype) -> np.ndarray:
        return rng.standard_normal(shape) * (float16_scale or scale if dtype == FLOAT16 else scale)

    return draw


def _offset(rng: np.random.Generator, shape: Shape, dtype: np.dtype) -> np.ndarray:
    # Far enough out that a difference of squares loses everything, while the spread keeps some bits.
    return rng.standard_normal(shape) + unit_roundoff(dtype) ** -0.5 * (1 if dtype.itemsize > 4 else 0.5)


def _large_one_sign(rng: np.random.Generator, shape: Shape, dtype: np.dtype) -> np.ndarray:
    return rng.uniform(2e4, 4e4, shape)


def _zero_blocks(rng: np.random.Generator, shape: Shape, dtype: np.dtype) -> np.ndarray:
    """A quantiser divides by the largest of a row, or of a block of up to 128."""
    values = np.asarray(rng.standard_normal(shape))
    if values.ndim and values.size:
        rows = values.reshape(-1, shape[-1])
        rows[1::3], rows[0, 128:256] = 0, 0
    return values


def _planted(value: Callable[[np.dtype], float], where: str) -> Recipe:
    def draw(rng: np.random.Generator, shape: Shape, dtype: np.dtype) -> np.ndarray:
        values = np.asarray(rng.standard_normal(shape))
        flat, width = values.reshape(-1), shape[-1] if shape else 1
        flat[3 : width // 2 : 11] = -0.0
        if "body" in where:
            flat[min(1, flat.size - 1) : width // 2 + 1 : 11] = value(dtype)
        if "tail" in where:
            flat[-1:] = value(dtype)
        if "row" in where:
            flat[-width:] = value(dtype)
        return values

    return draw


FINITE: dict[str, Recipe] = {
    "normal": _scaled(1),
    "one sign": lambda rng, shape, dtype: rng.uniform(0.25, 1.25, shape),
    "all negative": lambda rng, shape, dtype: rng.uniform(-3, -0.25, shape),
    "ties": lambda rng, shape, dtype: rng.integers(-4, 5, shape) / 2,
    "some zeros": lambda rng, shape, dtype: rng.standard_normal(shape) * (rng.random(shape) < 0.7),
    "zero rows and blocks": _zero_blocks,
    "all ones": lambda rng, shape, dtype: np.ones(shape),
    "all zeros": lambda rng, shape, dtype: np.zeros(shape),
    "small": _scaled(2**-8),
    "tiny": _scaled(1e-6, 2**-8),
    "spread": _scaled(4),
    "large": _scaled(60),
    "huge": _scaled(1e4, 4e3),
    "large, one sign": _large_one_sign,
    "offset": _offset,
    "heavy tails": lambda rng, shape, dtype: rng.standard_normal(shape) * 2 ** rng.uniform(-6, 4, shape),
    "far below zero": lambda rng, shape, dtype: 8 * rng.standard_normal(shape) - 200,
    "whole domain": _scaled(1),
    "domain edges": _scaled(1),
}
NONFINITE: dict[str, Recipe] = {
    "NaN in the body": _planted(lambda dtype: np.nan, "body"),
    "NaN in the tail": _planted(lambda dtype: np.nan, "tail"),
    "inf": _planted(lambda dtype: np.inf, "body tail"),
    "-inf": _planted(lambda dtype: -np.inf, "body tail"),
    "a row of -inf": _planted(lambda dtype: -np.inf, "row"),
}
NEAR_ZERO: dict[str, Recipe] = {
    "-0": _planted(lambda dtype: -0.0, "body tail"),
    "subnormals": _planted(lambda dtype: float(limits(dtype).smallest_normal) * 0.75, "body tail"),
}
RECIPES = FINITE | NEAR_ZERO | NONFINITE
TIED = ("ties", "all ones", "all zeros", "some zeros", "zero rows and blocks")


def draw(recipe: str, rng: np.random.Generator, shape: Shape, dtype: np.dtype, domain: Domain) -> np.ndarray:
    if not is_inexact(dtype):
        return _integers(recipe, rng, shape, dtype, domain)
    values = np.asarray(RECIPES[recipe](rng, shape, dtype))
    if dtype.kind == "c":
        # Complex infinities have no agreed arithmetic.
        parts = np.stack([values, RECIPES[recipe](rng, shape, dtype)], -1)
        return convert(np.where(np.isinf(parts), 1, parts).view(complex)[..., 0], dtype)
    largest = float(limits(dtype).max)
    if dtype in MINIFLOATS or dtype == FLOAT16:
        keeps = np.isinf(values) & holds(dtype, math.inf)
        values = np.where(keeps, values, np.clip(values, -largest, largest))
        values = values if holds(dtype, math.nan) else np.nan_to_num(values)
    if dtype == EXPONENT:
        # A scale has neither a sign nor a zero, and the square of a huge one would leave float32.
        values = np.clip(np.abs(values), 2.0**-20, 2.0**20)
    if domain == Domain():
        return convert(values, dtype)
    low, high = domain
    if low > largest or high < -largest:
        raise UsageError(
            f"No {dtype} value lies between low={low:g} and high={high:g}: take it out of dtypes."
        )
    # What lies past the type's range would become infinite, and any large result would pass.
    domain = Domain(*(edge if np.isinf(edge) else float(np.clip(edge, -largest, largest)) for edge in domain))
    low, high = domain
    if np.isfinite(high - low):
        inside = (values >= low) & (values <= high) & (recipe != "whole domain")
        # Values that were tied stay so.
        shares = (values / 4.5 + 0.5) if recipe in TIED[:3] else rng.random(shape)
        values = np.where(inside, values, low + (high - low) * shares)
    else:
        values = np.nan_to_num(values, nan=1, posinf=np.inf, neginf=-np.inf)
        with np.errstate(invalid="ignore"):
            values = np.where(
                values < low, low + np.abs(values), np.where(values > high, high - np.abs(values), values)
            )
    values = np.where(np.isinf(values), values, np.clip(values, -largest, largest))
    if recipe == "domain edges":
        values = np.array(values)
        for start, edge in enumerate(filter(np.isfinite, domain)):
            values.reshape(-1)[start::5] = edge
    return _rounded_inside(values, dtype, domain)


def _rounded_inside(values: np.ndarray, dtype: np.dtype, domain: Domain) -> np.ndarray:
    rounded = convert(np.asarray(values), dtype)
    for outside, toward in ((widen(rounded) < domain.low, np.inf), (widen(rounded) > domain.high, -np.inf)):
        if outside.any():
            inward = np.nextafter(
                rounded, convert(np.array(np.copysign(float(limits(dtype).max), toward)), dtype)
            )
            rounded = np.where(outside, inward, rounded)
    return rounded


def _integers(
    recipe: str, rng: np.random.Generator, shape: Shape, dtype: np.dtype, domain: Domain
) -> np.ndarray:
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < {"all ones": 1, "all zeros": 0}.get(recipe, 0.5))
    info = np.iinfo(dtype)
    # Products of the largest still fit, and are past what a float of the same size holds exactly.
    reach = (
        2 ** (info.bits // 2 - 2)
        if recipe in ("huge", "offset", "large, one sign")
        else min(12, 2 ** (info.bits // 2 - 1))
    )
    reach = 2**info.bits if recipe == "whole domain" else reach
    low = domain.low if np.isfinite(domain.low) else min(-reach, domain.high - reach)
    high = domain.high if np.isfinite(domain.high) else max(reach, low + reach)
    # The least signed value has no negation, and traps when divided by -1.
    low, high = max(math.ceil(low), info.min + bool(info.min)), min(math.ceil(high), info.max + 1)
    if low >= high and 0 not in shape:
        raise EmptyDomain
    if recipe in ("all ones", "all zeros"):
        return np.full(shape, max(low, min(high - 1, recipe == "all ones")), dtype)
    values = np.asarray(rng.integers(low, max(high, low + 1), shape, dtype))
    if recipe == "domain edges" and values.size:
        # The lowest is often a sentinel, and the highest is the first to be dropped.
        values.reshape(-1)[::3], values.reshape(-1)[1::5] = low, high - 1
    return values


class EmptyDomain(Exception):
    """No integer lies between the bounds, as for an index into nothing."""
