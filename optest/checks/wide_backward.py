"""A backward in a wide type, which gives the expected gradients once differences have verified it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..numerics.blocks import norm
from ..numerics.differences import hair_away
from ..numerics.dtypes import FLOAT64, as_pairs
from ..numerics.sensitivity import Values
from .partial import Partial
from .problem import Problem
from .routine import Routine

# How closely it must match differences, relative to the norm of the terms, by the size of the wide type.
_AGREEMENT = {8: 2.0**-23, 4: 2.0**-16}


class Agreement(NamedTuple):
    """Of a backward with differences of the forward, along one direction."""

    gap: float
    allowed: float
    size: float
    """The norm of the terms."""
    total: float
    """The sum of their magnitudes."""


def find_wide_backward(forward: Problem, backward: Problem, wrt: Sequence[int]) -> Routine | None:
    """The reference differentiated, or else the operator's own backward in a wide type."""
    if forward.reference is None:
        return forward.wide and forward.wide.backward(backward.cotangents, wrt)
    own = replace(backward.kernel, precision=FLOAT64)
    candidates = [backward.reference, own if backward.is_kernel(own) else None]
    # With a reference at hand, a function is given no dtype that it may choke on.
    if backward.wide_trust != "unsafe":
        candidates += [wide for wide in backward.wide_kernels if wide.precision == FLOAT64]
    for candidate in filter(None, candidates):
        with suppress(Exception):
            if candidate is own or candidate(backward.args):
                return candidate
    return None


class WideBackward:
    """At one point, with one cotangent. `j` counts the differentiated inputs."""

    def __init__(
        self, routine: Routine, partials: Sequence[Partial], independent: bool, first: "WideBackward | None"
    ) -> None:
        """`independent` says that it is the reference's. `first` is the same routine at an earlier point."""
        self.routine, self.partials, self.independent, self.first = routine, partials, independent, first
        self.loss = partials[0].loss

    @cached_property
    def verified(self) -> list[bool]:
        if self.first and (self.independent or self._follows_inputs(self.first)):
            return self.first.verified
        return [not partial.x.size or self._verify(j) for j, partial in enumerate(self.partials)]

    @np.errstate(all="ignore")
    def agreement(self, j: int) -> Agreement:
        partial, ray, loss = self.partials[j], self.partials[j].ray, self.loss
        point = loss.moved({partial.k: partial.x + 2 * ray.displacement})
        gradient = self.gradient(j, [*loss.weighted(ray.weights), *point])
        stated = np.where(ray.displacement != 0, gradient * ray.displacement, 0)
        measured = loss.cotangent * ray.weights * ray.slopes
        size = max(norm(stated), norm(measured))
        allowed = _AGREEMENT[loss.dtype.itemsize] * size + 4 * norm(loss.cotangent * ray.weights * ray.errors)
        return Agreement(abs(stated.sum() - measured.sum()), allowed, size, np.abs(measured).sum())

    def gradient(self, j: int, args: Values) -> np.ndarray:
        """For cotangents followed by inputs. NaN if it gives none there."""
        shape = self.partials[j].x.shape
        with suppress(Exception):
            gradient = as_pairs(np.asarray(self.routine(args)[j]))
            if gradient.shape == shape:
                return gradient
        return np.full(shape, np.nan)

    def away(self, j: int, hairs: float) -> np.ndarray:
        """The gradient just off the inputs, where no tie or zero is left."""
        return as_pairs(np.asarray(self._near[j])) if hairs == 1 else self.gradient(j, self._args_at(hairs))

    def _verify(self, j: int) -> bool:
        """Whether it agrees with differences along one direction, closely enough to tell."""
        found, partial = self.agreement(j), self.partials[j]
        if not found.gap <= found.allowed or not partial.ray.weights.any():
            return False
        # One wrong element must stand out, unless there is nothing but float64's noise to measure.
        telling = found.allowed < found.size / np.sqrt(partial.x.size) / 8
        vanishes = self.loss.dtype == FLOAT64 and found.size <= 4 * found.allowed
        return bool(telling or vanishes) or self.independent

    @np.errstate(all="ignore")
    def _follows_inputs(self, first: "WideBackward") -> bool:
        """Whether it is roughly right here too, and so has kept nothing stale since it was verified."""
        rays = {j: old.ray.displacement for j, old in enumerate(first.partials) if old.x.size}
        if not all(first.verified) or any(self._near[j] is None for j in rays):
            return False
        ahead, behind = (
            self.loss.outputs({self.partials[j].k: self.partials[j].x + sign * d for j, d in rays.items()})
            for sign in (1, -1)
        )
        stated = [self.away(j, 1) * move for j, move in rays.items()]
        gap = sum(terms.sum() for terms in stated) - self.loss.cotangent @ (ahead - behind) / 2
        return bool(abs(gap) < 2**-12 * min(filter(None, map(norm, stated)), default=0))

    @cached_property
    def _near(self) -> Values:
        return self.routine(self._args_at(1))

    @cached_property
    def _hairs(self) -> list[tuple[Partial, np.ndarray]]:
        # An input that the outputs do not follow may be a mask, or the x of a step, which a move would flip.
        return [
            (own, hair_away(own.x, probed.ray.typical, self.loss.dtype, own.rng))
            for own, probed in zip(self.partials, (self.first or self).partials, strict=True)
            if own.x.size and probed.ray.signal
        ]

    def _args_at(self, hairs: float) -> Values:
        # On the far side, tied elements come in a new order.
        moved = {
            own.k: own.x + hairs * hair * (own.rng.uniform(0.1, 1, hair.shape) if hairs < 0 else 1)
            for own, hair in self._hairs
        }
        return [*self.loss.cotangents, *self.loss.moved(moved)]
