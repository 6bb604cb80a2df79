"""The wide forward as a function of one input, in real numbers, for finite differences."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from ..errors import UsageError
from ..numerics.blocks import norm, quantile, sample
from ..numerics.differences import Ray, best_ray, step_sizes
from ..numerics.dtypes import FLOAT32, FLOAT64, as_pairs, from_pairs, unit_roundoff
from ..numerics.probing import Prober, probe_steps
from ..numerics.sensitivity import Values, jitter_direction
from ..numerics.structure import Structure, find_structure, split, whole
from .routine import Routine

_WORTH_STRUCTURE = 16
"""Fewer elements than this are measured sooner than their structure is found."""


def needs_reference(operator: str, reason: str) -> UsageError:
    return UsageError(
        f"{operator} {reason}, so it cannot stand for the true function. "
        "Give reference=, a forward that works on float64 arrays."
    )


class Loss:
    """The outputs that have a cotangent, at one point, laid end to end."""

    def __init__(self, wide: Routine, args: Values, cotangents: Values, outputs: Values) -> None:
        assert wide.precision is not None
        self.wide, self.args, self.cotangents = wide, args, cotangents
        # An operator that converts to float32 inside says so by its outputs.
        returned = [
            y.dtype for y, c in zip(outputs, cotangents, strict=True) if y is not None and c is not None
        ]
        narrowed = any(unit_roundoff(dtype) > unit_roundoff(FLOAT64) for dtype in returned)
        self.dtype = FLOAT32 if narrowed else wide.precision
        self.used = [k for k, cotangent in enumerate(cotangents) if cotangent is not None]
        self.shapes = [as_pairs(c).shape for c in cotangents if c is not None]
        self.cotangent, self.base = self._joined(cotangents), self._joined(outputs)

    def outputs(self, changes: dict[int, np.ndarray]) -> np.ndarray:
        """NaN where the changed inputs are outside the function's domain."""
        try:
            joined = self._joined(self.wide(self.moved(changes)))
        except Exception:
            return np.full(self.cotangent.size, np.nan)
        return joined if joined.size == self.cotangent.size else np.full(self.cotangent.size, np.nan)

    def moved(self, changes: dict[int, np.ndarray]) -> Values:
        return [
            from_pairs(changes[k], np.asarray(arg).dtype) if k in changes else arg
            for k, arg in enumerate(self.args)
        ]

    def weighted(self, weights: np.ndarray) -> Values:
        pieces = iter(split(self.cotangent * weights, self.shapes))
        return [None if c is None else from_pairs(next(pieces), c.dtype) for c in self.cotangents]

    def _joined(self, arrays: Values) -> np.ndarray:
        pieces = [as_pairs(np.asarray(arrays[k])).reshape(-1) for k in self.used]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


class Partial:
    def __init__(self, loss: Loss, k: int, rng: np.random.Generator, known: Structure | None = None) -> None:
        self.loss, self.k, self.rng, self.structure = loss, k, rng, known
        self.x = as_pairs(np.asarray(loss.args[k]))

    def forward(self, x: np.ndarray) -> np.ndarray:
        return self.loss.outputs({self.k: x})

    @cached_property
    def ray(self) -> Ray:
        return best_ray(self.forward, self.x, self.loss.dtype, self.rng)

    @cached_property
    def step_sizes(self) -> np.ndarray:
        return step_sizes(self.x, self.ray.step, self.ray.typical)

    @cached_property
    def noise(self) -> np.ndarray:
        """Each output's rounding error: that of its size, and that which the ray met."""
        size = np.abs(np.nan_to_num(self.loss.base, posinf=0, neginf=0))
        return self.ray.roundoff * size + min(quantile(sample(self.ray.errors), 0.5), 2**-20 * size.max())

    @np.errstate(all="ignore")
    def require_measurable(self, own: bool) -> None:
        """Differences of a random function, or one that rounds to half precision, would excuse anything."""
        ray, base, name = self.ray, self.loss.base, self.loss.wide.record.operator
        if norm(ray.errors) > norm(ray.slopes) / 16:
            again = np.nan_to_num(self.forward(self.x) - base)
            if norm(again) > 2**-12 * norm(np.nan_to_num(base, posinf=0, neginf=0)):
                raise UsageError(
                    f"{name if own else 'The reference'} gives other outputs at each call, so it has no "
                    "gradient to measure. Seed it inside, or pass its random values as an input."
                )
        if own and np.count_nonzero(ray.slopes) < base.size / 4 and base.size >= 16:
            moved = self.forward(self.x * (1 - 2**-6)) != base
            if np.count_nonzero(moved & (ray.slopes == 0) & np.isfinite(base)) > 0.75 * base.size:
                raise needs_reference(name, "rounds to a narrow type inside, even when it is given float64")

    def prober(self, elements: int) -> Prober:
        """One that suits measuring that many elements."""
        if self.structure is None and elements > _WORTH_STRUCTURE:
            self.structure = self._find_structure()
        structure = self.structure or whole(self.x.shape, self.loss.shapes)
        steps = probe_steps(self.x, self.step_sizes, self.loss.dtype, self.rng)
        loss = self.loss
        return Prober(self.forward, self.x, loss.base, loss.cotangent, structure, steps, self.noise)

    def elsewhere(self, prober: Prober, args: Values, cotangents: Values) -> Prober:
        """The same probes at a point nearby."""
        near = Partial(Loss(self.loss.wide, args, cotangents, self.loss.wide(args)), self.k, self.rng)
        return replace(
            prober, forward=near.forward, x=near.x, base=near.loss.base, cotangent=near.loss.cotangent
        )

    def _find_structure(self) -> Structure:
        def displacement() -> np.ndarray:
            relative = jitter_direction(self.x, 2**-9, self.rng) * self.rng.uniform(0.5, 1, self.x.shape)
            return 2**-10 * np.where(self.x == 0, self.ray.typical, relative)

        # Off the ties, where a small move may change nothing.
        start = self.x + displacement()
        return find_structure(self.forward, start, self.loss.shapes, displacement())


def work_of_one_run(x: np.ndarray, shapes: Sequence[tuple[int, ...]]) -> int:
    """In elements, with a call's own overhead counted in."""
    return x.size + sum(map(math.prod, shapes)) + 2**15
