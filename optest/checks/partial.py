"""The wide forward as a function of one input, in real numbers, for finite differences."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from ..numerics.blocks import quantile, sample
from ..numerics.differences import Ray, best_ray, step_sizes
from ..numerics.dtypes import as_pairs, from_pairs
from ..numerics.probing import Prober, probe_steps
from ..numerics.sensitivity import Values, jitter_direction
from ..numerics.structure import Structure, find_structure, split, whole
from .routine import Routine

_WORTH_STRUCTURE = 16
"""Fewer elements than this are measured sooner than their structure is found."""


class Loss:
    """The outputs that have a cotangent, at one point, laid end to end."""

    def __init__(self, wide: Routine, args: Values, cotangents: Values, outputs: Values) -> None:
        assert wide.precision is not None
        self.wide, self.args, self.cotangents, self.dtype = wide, args, cotangents, wide.precision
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
