"""Samples how a problem's results move with its inputs, once a plain comparison has failed."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache

import numpy as np

from ..frameworks import Array
from ..numerics.blocks import norm
from ..numerics.compare import Comparison, Leeway, compare
from ..numerics.dtypes import FLOAT8, FLOAT32, FLOAT64, is_inexact, unit_roundoff, widen
from ..numerics.sensitivity import Movement, Values, jitter_direction, moved, random_signs
from ..numerics.tolerances import Standard
from .findings import Unfair
from .problem import Problem
from .routine import Routine

_ROUNDS = (2, 8, 16, 32)
_GROSS_ERROR, _BEYOND_CANCELLATION = 0.25, 1e8
# A computed angle is a product of a few float32 values, one of them often a power.
_ANGLE_ROUNDINGS = 32


class Conditioning:
    def __init__(
        self,
        problem: Problem,
        wide: Routine,
        evaluate: Callable[[Values], Values],
        base: Values,
        differenced: bool = False,
    ) -> None:
        """`evaluate` gives, by runs or differences of `wide`, results that are `base` at the arguments."""
        self.problem, self.wide, self.evaluate, self.differenced = problem, wide, evaluate, differenced
        self.slopes, self.secants = Movement(base), Movement(base)
        standard = problem.standard(FLOAT64)
        self.roundoff = standard.row.unit_roundoff
        # A gradient is moved as far as rounding moves it, so that the kinks within that reach show.
        least = 2.0**-20 if wide.precision == FLOAT64 else 2.0**-12
        self.reach = standard.limits.aggregate
        self.distance = max(self.reach, least) if problem.cotangents else least

        self.weights = list(self._weights())
        """How far each argument is moved, in roundings."""

    def settle(self, k: int, compare_with: Callable[[Leeway], Comparison]) -> tuple[Comparison, Leeway]:
        """Compare result `k` with more and more samples, while they may still change the verdict."""
        for samples in _ROUNDS:
            while self.slopes.samples < samples:
                results_at = self.ray()
                self.slopes.add_slope(results_at, self.distance)
                if self.problem.cotangents and self.distance == self.reach:
                    self.secants.add_secants(results_at, 2 * self.distance)
            leeway = Leeway(self.slopes.of(k), self.secants.of(k))
            result = compare_with(leeway)
            hopeless = result.judged >= 32 and result.wrong > result.judged / (2 if samples == 2 else 8)
            hopeless |= leeway.jumps is None and _BEYOND_CANCELLATION < result.worst < np.inf
            if samples == 2 and not hopeless and not (result.passed and result.used < 0.5):
                continue
            if result.passed or hopeless or (leeway.jumps is None and not 1 < result.worst < 4):
                break
        return result, leeway

    def ray(self) -> Callable[[float], Values]:
        """The results at any distance along one random direction."""
        args, rng = self.problem.args, self.problem.rng
        directions = [
            None
            if arg is None or not weight
            else weight * jitter_direction(arg, weight * 2 * self.reach + 2**-11, rng)
            for arg, weight in zip(args, self.weights, strict=True)
        ]
        seed = int(rng.integers(2**32))

        @cache
        def results_at(distance: float) -> Values:
            point = moved(args, directions, distance)
            change = self._angle_change(() if self.differenced else point, distance, seed)
            # Moved inputs may leave the reference's domain.
            with suppress(Exception), self.wide.framework.intercept_angles(change):
                return self.evaluate(point)
            return [None] * self.slopes.count

        return results_at

    def _weights(self) -> Iterator[float]:
        """Inputs that are finer than the rest are moved less."""
        for arg in self.problem.args:
            if arg is None or not is_inexact(arg.dtype):
                yield 0.0
            elif self.problem.contract.precision or arg.dtype in FLOAT8:
                yield 1.0
            else:
                yield unit_roundoff(arg.dtype) / self.roundoff

    def _angle_change(self, point: Values, distance: float, seed: int) -> Callable[[Array], Array]:
        """An angle that the kernel computes is rounded; one that it is given is exact, however large."""
        framework, device = self.wide.framework, self.wide.device
        share = min(1.0, _ANGLE_ROUNDINGS * unit_roundoff(FLOAT32) / self.roundoff)

        def change(angle: Array) -> Array:
            if not framework.owns(angle) or not angle.shape:
                return angle
            with suppress(TypeError):  # A value that JAX is tracing cannot be read.
                values = framework.to_numpy(angle)
                for now, before in zip(point, self.problem.args, strict=False):
                    if now is not None and before is not None and np.array_equal(now, values):
                        return angle + framework.from_numpy(widen(before) - now, device)
            # The same signs at every call, or a difference of two calls would measure them.
            signs = random_signs(np.random.default_rng(seed), angle.shape)
            return angle * framework.from_numpy(1 + share * distance * signs, device)

        return change


def proves_nothing(
    problem: Problem, actual: np.ndarray, expected: np.ndarray, standard: Standard, leeway: Leeway
) -> bool:
    """Whether a pass that needed `leeway` excuses a gross error. Raises `Unfair` for a generated case."""
    if leeway.sensitivity is None:
        return False
    finite = np.isfinite(expected) & np.isfinite(actual)
    size = norm(widen(expected[finite]))
    # A result that is zero by cancellation has nothing but rounding to show.
    if size <= max(2.0**-20, unit_roundoff(expected.dtype)) * norm(leeway.sensitivity):
        return False
    if problem.generated:
        if compare(np.where(finite, 0, widen(expected)), expected, standard, leeway).passed:
            raise Unfair("uninformative")
        return False
    error = norm(widen(actual[finite]) - widen(expected[finite]))
    return expected.size >= 16 and error > max(_GROSS_ERROR, 4 * standard.row.unit_roundoff) * size
