"""The operator's own backward in a wide type, which stands for the truth once differences agree with it."""

import math
from collections.abc import Mapping
from functools import cached_property, partial

import numpy as np

from ...calls.routine import Routine
from ...numerics.arrays import (
    Array,
    Values,
    as_pairs,
    beside,
    blockwise,
    cast,
    dtype_of,
    finite_or,
    from_pairs,
    namespace,
    norm,
    size_of,
    widened,
)
from ...numerics.bulky import Maker, SmallArrays, replaced
from ...numerics.differences import draw, hair_sizes, inward
from ...numerics.dtypes import FLOAT32, FLOAT64
from ...numerics.errors import tolerated
from ...numerics.rounding import Rounding
from ..simulation import Expected, Simulator
from .loss import Survey

_AGREEMENT = {FLOAT64: 2.0**-23, FLOAT32: 2.0**-16}
"""How closely it must match differences, relative to the norm of the terms."""
_STANDS_OUT = 8
"""One element that is wholly wrong must be this many times the uncertainty of the differences."""
_PROPORTION = 2.0**-8
"""An error of this share in every element must show."""
_ROUGHLY = 2.0**-12


class WideBackward(Simulator):
    """It is run a hair's breadth off the inputs, since the differences say nothing of its choices at ties."""

    def __init__(self, survey: Survey, routine: Routine) -> None:
        # Beside a reference, the kernel's own steps have no say in its limits.
        super().__init__(survey.call, routine, traced=survey.own)
        self.survey, self._hairs = survey, SmallArrays()
        self._errors: list[tuple[float, Array]] = []
        """Of each ray: their norm, and their shares of it, for which float32 has the range."""
        self.contradicted = False
        """Whether `uncertainty` found differences that disagree, and not merely too noisy ones."""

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
        most = 0.0
        for k in self.survey.inputs:
            if (share := self._uncertainty_along(k)) is None:
                self._errors.clear()
                return None
            most = max(most, share)
        return most

    def _uncertainty_along(self, k: int) -> float | None:
        loss, ray = self.survey.loss, self.survey.follow(k)
        if not ray.weights.any():
            return None
        weights, is_coarse = loss.cotangent * ray.weights, ray.is_coarse
        noise, measured = 4 * norm(weights * ray.errors), weights * ray.slopes
        size, total, scale = norm(measured), float(measured.sum()), norm(ray.errors) or 1.0
        del weights, measured
        self._errors.append((scale, blockwise(lambda errors: cast(errors / scale, FLOAT32), ray.errors)))
        cotangents, moves = loss.weighted(ray.weights), {k: partial(self.survey.displacement, k)}
        del ray
        stated = self._along(loss.moved(moves, 2, cotangents), moves)[0]
        size = max(norm(stated), size)
        allowed = _AGREEMENT[loss.dtype] * size + noise
        if not (gap := abs(float(stated.sum()) - total)) <= allowed:
            self.contradicted = gap > allowed
            return None
        if allowed * _STANDS_OUT * math.sqrt(size_of(stated)) < size:
            # The terms may happen to cancel, and an error that is in proportion to them would cancel too.
            return allowed / size if allowed < _PROPORTION * abs(total) else None
        # It passes only if there is nothing but float64's noise to measure.
        return None if is_coarse or size > 4 * allowed else 0.0

    @np.errstate(all="ignore")
    def holds_at(self, args: Values) -> bool:
        """Whether it is roughly right at other values too, and so has kept nothing stale."""
        with tolerated():
            loss = self.survey.loss.at(args)
            moves = {k: partial(self.survey.displacement, k) for k in self._moving}
            near, far = (loss.outputs(loss.moved(moves, times)) for times in (1, 3))
            far -= near
            measured = float(loss.cotangent @ far) / 2
            del near, far
            noise = sum(4 * scale * norm(loss.cotangent * shares) for scale, shares in self._errors)
            stated = self._along(loss.moved(moves, 2, loss.cotangents), moves)
            gap = sum(float(terms.sum()) for terms in stated) - measured
            return abs(gap) <= _ROUGHLY * min(filter(None, map(norm, stated)), default=0) + noise
        return False

    def _along(self, args: Values, moves: Mapping[int, Maker]) -> list[Array]:
        """The terms of its derivative along each displacement. NaN if it gives none there."""
        with tolerated():
            gradients = dict(zip(self.survey.wrt, self.wide(args), strict=True))
            return [_terms(gradients[k], move()) for k, move in moves.items()]
        return [move() * math.nan for move in moves.values()]

    def _off_ties(self, args: Values) -> Values:
        count, loss = self.call.cotangents, self.survey.loss

        def hair(k: int) -> Array:
            return inward(x := loss.input(k), hair_sizes(x, self.survey.hair_dtype), self._moving[k])

        def moved(k: int) -> Array:
            return nudged(args[count + k], self._hairs.made(k, partial(hair, k)))

        return replaced(args, {count + k: partial(moved, k) for k in self._moving})

    @cached_property
    def _moving(self) -> dict[int, int]:
        """By input, what was drawn for its hair."""
        # An input that the outputs do not follow may be a mask, or the x of a step, which a move would flip.
        rng = self.call.rng("hair")
        return {k: draw(rng) for k, ray in self.survey.rays.items() if ray.signal}


def _terms(gradient: Array, move: Array) -> Array:
    gradient = beside(as_pairs(widened(gradient)), move)
    if gradient.shape != move.shape:
        return move * math.nan
    return blockwise(
        lambda move, gradient: namespace(move).where(move != 0, gradient * move, 0), move, gradient
    )


def nudged(x: Array, move: Array) -> Array:
    """`move` is real, with a last axis for the two parts of a complex `x`."""
    pairs = as_pairs(widened(x))
    return from_pairs(pairs + beside(move, pairs), dtype_of(x))
