"""Rounding inside an honest backward that moving the inputs does not reveal."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..numerics.blocks import norm, root_mean_square
from ..numerics.dtypes import FLOAT32, FLOAT64, is_inexact, unit_roundoff, widen
from ..numerics.tolerances import Standard
from .partial import Partial
from .problem import Problem


@dataclass(frozen=True)
class HiddenTerms:
    problem: Problem
    partial: Partial
    gradient: np.ndarray

    @property
    def is_scaled(self) -> bool:
        """Whether this is a generated case so large that smooth functions look kinked or flat."""
        return self.problem.generated and self._product > 64

    def vanishing_floor(self) -> float:
        """A gradient that cancels to nothing (a bias before a norm) keeps the rounding of its terms."""
        size, reach = root_mean_square(self.gradient), max(map(root_mean_square, self._inputs))
        terms = self._outputs / reach if reach else 0.0
        own = root_mean_square(self.partial.x)
        if self.is_scaled and 16 * size * own < self._outputs:
            # So large a scale has saturated a softmax, say, and the other inputs magnify what is left.
            return self._outputs * self._product / 16
        if not self.problem.degenerate:
            return terms if size < 2**-20 * terms else 0.0
        if own:
            terms = max(terms, self._outputs / own)
        if size < 2**-20 * max(terms, 1):
            # The terms themselves may be large: a row with no variance is divided by a small epsilon.
            return max(1, 2**9 * self._single_share) * max(terms, self._product)
        return terms if size < 2**-4 * terms else 0.0

    def saturated_floor(self, sensitivity: np.ndarray | None) -> float:
        """Where an output has stopped moving, a backward that reuses it errs by that output's rounding."""
        if sensitivity is None:
            return 0.0
        size, movement = root_mean_square(self.gradient), root_mean_square(sensitivity)
        reused = self.partial.x.shape in self.partial.loss.shapes
        return self._outputs / 4 if reused and 3 * size < movement < self._outputs else 0.0

    def raised(self, sensitivity: np.ndarray | None, standard: Standard) -> np.ndarray | None:
        if sensitivity is None:
            return None
        # The terms of a sum may each be subnormal, and rounded by a whole step.
        terms = max(1, self.partial.loss.base.size / self.gradient.size)
        sensitivity = np.maximum(
            sensitivity, (self.gradient != 0) * standard.smallest_normal * math.sqrt(terms)
        )
        if not self.problem.generated:
            return sensitivity
        # exp(score - saved_total) errs by a float32 rounding of the score, even once it has saturated. Only
        # generated cases get this, for there others at a normal scale hold the kernel to the full rule.
        gain = self._single_share * self._product / 16
        return np.maximum(sensitivity, gain * np.nan_to_num(np.abs(self.gradient), posinf=0))

    def amplification(self) -> float:
        """How many roundings of the inputs one rounding of a reduced output is worth.

        The backward of a logsumexp reuses its output, which may be far larger than any input.
        """
        loss, x = self.partial.loss, self.partial.x
        with np.errstate(all="ignore"):
            response = np.nansum(np.abs(self.gradient * x))
            ratio = np.nansum(np.abs(loss.cotangent * loss.base)) / response
        return float(np.clip(np.nan_to_num(ratio), 1, 8)) if loss.base.size < x.size else 1.0

    @property
    def _single_share(self) -> float:
        """What float32's limit is of this check's."""
        return min(1, 64 * unit_roundoff(FLOAT32) / self.problem.standard(FLOAT64).limits.aggregate)

    @cached_property
    def _inputs(self) -> list[np.ndarray]:
        return [widen(x) for x in self.partial.loss.args if x is not None and is_inexact(x.dtype)]

    @cached_property
    def _product(self) -> float:
        """The largest product of two inputs, and at least 1."""
        largest = sorted(float(np.abs(x).max(where=np.isfinite(x), initial=1)) for x in self._inputs)
        return math.prod(largest[-2:])

    @cached_property
    def _outputs(self) -> float:
        """The size of the weighted outputs, for each element of the input."""
        loss = self.partial.loss
        return norm(loss.cotangent * np.nan_to_num(loss.base, posinf=0, neginf=0)) / math.sqrt(
            self.gradient.size
        )
