"""The operator's own backward in a wide type, which stands for the truth once differences agree with it."""

import math
from functools import cached_property

import numpy as np

from ...calls.routine import Routine
from ...numerics.arrays import (
    Array,
    Values,
    as_pairs,
    beside,
    dtype_of,
    finite_or,
    from_pairs,
    namespace,
    norm,
    size_of,
    widened,
)
from ...numerics.differences import hair_away
from ...numerics.dtypes import FLOAT32, FLOAT64
from ...numerics.errors import tolerated
from ...numerics.rounding import Rounding
from ..simulation import Expected, Simulator
from .loss import Loss, Survey

_AGREEMENT = {FLOAT64: 2.0**-23, FLOAT32: 2.0**-16}
"""How closely it must match differences, relative to the norm of the terms."""
_STANDS_OUT = 8
"""One element that is wholly wrong must be this many times the uncertainty of the differences."""
_ROUGHLY = 2.0**-12


class WideBackward(Simulator):
    """It is run a hair's breadth off the inputs, since the differences say nothing of its choices at ties."""

    def __init__(self, survey: Survey, routine: Routine) -> None:
        # Beside a reference, the kernel's own steps have no say in its limits.
        super().__init__(survey.call, routine, traced=survey.own)
        self.survey = survey

    def exact(self, args: Values) -> list[Expected]:
        return super().exact(self._off_ties(args))

    def simulated(
        self, args: Values, precision: str, rounding: Rounding, narrow: bool, tape: list[Array] | None = None
    ) -> Values | None:
        return super().simulated(args if narrow else self._off_ties(args), precision, rounding, narrow)

    def drift(self, j: int, expected: Array) -> Array:
        """What the hair itself does to a gradient, which is all there is to see where that is zero."""
        with tolerated():
            twice = self.wide(self._off_ties(self._off_ties(self.call.args)))[j]
            return finite_or(abs(beside(twice, expected) - expected), 0)
        return 0 * abs(expected)

    @cached_property
    @np.errstate(all="ignore")
    def uncertainty(self) -> float | None:
        """Of its agreement with differences, as a share of their size. None if they do not vouch for it."""
        loss, most = self.survey.loss, 0.0
        for k, ray in self.survey.rays.items():
            point = [*loss.weighted(ray.weights), *loss.moved({k: loss.input(k) + 2 * ray.displacement})]
            stated, measured = (
                self._along(point, {k: ray.displacement})[0],
                loss.cotangent * ray.weights * ray.slopes,
            )
            size = max(norm(stated), norm(measured))
            allowed = _AGREEMENT[loss.dtype] * size + 4 * norm(loss.cotangent * ray.weights * ray.errors)
            if not abs(float(stated.sum()) - float(measured.sum())) <= allowed or not ray.weights.any():
                return None
            if allowed * _STANDS_OUT * math.sqrt(size_of(stated)) < size:
                most = max(most, allowed / size)
            elif loss.dtype != FLOAT64 or size > 4 * allowed:
                return None  # Otherwise there is nothing but float64's noise to measure.
        return most

    @np.errstate(all="ignore")
    def holds_at(self, args: Values) -> bool:
        """Whether it is roughly right at other values too, and so has kept nothing stale."""
        with tolerated():
            loss = Loss(self.survey.loss.wide, args, self.call.cotangents)
            moves = {k: ray.displacement for k, ray in self.survey.rays.items() if ray.signal}
            near, far = (loss.outputs({k: loss.input(k) + t * d for k, d in moves.items()}) for t in (1, 3))
            point = [*loss.cotangents, *loss.moved({k: loss.input(k) + 2 * d for k, d in moves.items()})]
            stated = self._along(point, moves)
            gap = sum(float(terms.sum()) for terms in stated) - float(loss.cotangent @ (far - near)) / 2
            noise = sum(4 * norm(loss.cotangent * ray.errors) for ray in self.survey.rays.values())
            return abs(gap) <= _ROUGHLY * min(filter(None, map(norm, stated)), default=0) + noise
        return False

    def _along(self, args: Values, moves: dict[int, Array]) -> list[Array]:
        """The terms of its derivative along each displacement. NaN if it gives none there."""
        with tolerated():
            gradients = dict(zip(self.survey.wrt, self.wide(args), strict=True))
            pairs = [(beside(as_pairs(widened(gradients[k])), move), move) for k, move in moves.items()]
            if all(gradient.shape == move.shape for gradient, move in pairs):
                return [namespace(move).where(move != 0, gradient * move, 0) for gradient, move in pairs]
        return [move * math.nan for move in moves.values()]

    def _off_ties(self, args: Values) -> Values:
        count, moved = self.call.cotangents, list(args)
        for k, hair in self._hairs.items():
            moved[count + k] = nudged(args[count + k], hair)
        return moved

    @cached_property
    def _hairs(self) -> dict[int, Array]:
        # An input that the outputs do not follow may be a mask, or the x of a step, which a move would flip.
        loss, rng = self.survey.loss, self.call.rng("hair")
        return {
            k: hair_away(loss.input(k), loss.dtype, rng) for k, ray in self.survey.rays.items() if ray.signal
        }


def nudged(x: Array, move: Array) -> Array:
    """`move` is real, with a last axis for the two parts of a complex `x`."""
    pairs = as_pairs(widened(x))
    return from_pairs(pairs + beside(move, pairs), dtype_of(x))
