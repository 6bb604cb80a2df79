"""Measures a gradient from the forward alone, moving some elements of every independent part at once."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...calls.call import Call
from ...numerics.arrays import (
    Array,
    Values,
    as_pairs,
    beside,
    finite_or,
    namespace,
    quantile,
    sample,
    size_of,
    widened,
)
from ...numerics.differences import Ray, exact_displacement, inward, slopes_between, step_sizes, uniform
from ...numerics.errors import tolerated
from ...numerics.rounding import Rounding, Run
from ...numerics.structure import Structure, find_structure, whole
from ...results.records import show_progress
from ..simulation import Expected, Simulator
from .loss import Loss, Survey

_WORTH_STRUCTURE = 16
"""Fewer elements than this are measured sooner than their structure is found."""


class Plan(NamedTuple):
    """Which elements each probe moves: a stretch of each part, whose elements are in order of size."""

    starts: np.ndarray
    """With a row for each probe, and a column for each part or one for all."""
    size: int


@dataclass(frozen=True)
class Probes:
    """For one input. A measurement is the gradient along a direction of length 1, such as one element's."""

    loss: Loss
    k: int
    ray: Ray
    call: Call
    gradient: Array
    """The kernel's. Like sizes share a probe, so that large entries do not drown small ones."""

    @cached_property
    def x(self) -> Array:
        return self.loss.input(self.k)

    @cached_property
    def structure(self) -> Structure:
        x, loss, rng = self.x, self.loss, self.call.rng(f"structure {self.k}")
        if size_of(x) <= _WORTH_STRUCTURE:
            return whole(tuple(x.shape), loss.shapes)
        sizes = 2**-10 * finite_or(namespace(x).where(x == 0, self.ray.typical, abs(x)), 0)
        # Off the ties, where a small move may change nothing.
        return find_structure(
            lambda x: loss.outputs({self.k: x}), x + inward(x, sizes, rng), loss.shapes, inward(x, sizes, rng)
        )

    @cached_property
    def order(self) -> Array:
        """For each part, its elements from the smallest gradient to the largest."""
        return namespace(self.x).argsort(abs(self.rows(self.gradient)), -1)

    @cached_property
    def noise(self) -> Array:
        """Each output's rounding error: that of its size, and that which the ray met."""
        size = abs(finite_or(self.loss.base, 0))
        return self.ray.roundoff * size + min(
            quantile(sample(self.ray.errors), 0.5), 2**-20 * float(size.max())
        )

    @cached_property
    def _ranks(self) -> Array:
        return namespace(self.x).argsort(self.order, -1)

    @cached_property
    def _moves(self) -> Array:
        x, rng, xp = self.x, self.call.rng(f"probes {self.k}"), namespace(self.x)
        moves = inward(x, step_sizes(x, self.ray.step, self.ray.typical), rng, least=0.6)
        # Random signs keep like errors from cancelling. The extremes may lie on the edge of the domain.
        turned = (uniform(x, rng) < 0) & (x != 0) & (abs(x) < abs(finite_or(x, 0)).max())
        return self.structure.rows(exact_displacement(x, xp.where(turned, -moves, moves), self.loss.dtype))

    @cached_property
    def _part_noise(self) -> Array:
        """Each output's own rounding, and that of a factor which they share."""
        terms = self.loss.cotangent * self.noise
        return 2 * self._total(terms**2) ** 0.5 + abs(self._total(terms * (1 - 2 * (self.loss.base < 0))))

    def rows(self, gradient: Array) -> Array:
        return self.structure.rows(beside(as_pairs(widened(gradient)), self.x))

    def covering(self, size: int) -> Plan:
        return Plan(np.arange(0, self.order.shape[1], size)[:, None], size)

    def project(self, gradient: Array, plan: Plan, power: int = 1) -> Array:
        """What measuring would give for this gradient; with a `power` of 2, the squared norm of the terms."""
        xp, rows, totals = namespace(self.x), self.rows(gradient), []
        for starts in plan.starts:
            members, moves, length = self._direction(starts, plan.size)
            # An element that cannot move, such as a mask's infinity, must have no gradient.
            totals.append(
                (xp.where(members, rows * xp.where(moves != 0, moves / length[:, None], 1), 0) ** power).sum(
                    1
                )
            )
        return xp.stack(totals)

    def measure(self, loss: Loss, plan: Plan, scale: float = 1, values_only: bool = False) -> Expected:
        """With steps `scale` times the usual, at the point of `loss`."""
        xp, x, columns, weights = namespace(self.x), loss.input(self.k), [], abs(loss.cotangent)
        for number, starts in enumerate(plan.starts):
            show_progress("probing a gradient", number, len(plan.starts))
            _, moves, length = self._direction(starts, plan.size)
            move, length = self.structure.unrows(moves) * scale, length * scale
            slopes = slopes_between(
                loss.outputs({self.k: x - move}), loss.base, loss.outputs({self.k: x + move}), self.noise
            )
            terms = loss.cotangent * slopes.middle
            columns.append([self._total(terms) / length])
            if not values_only:
                half = weights * slopes.half
                unbounded = (
                    0
                    if slopes.undefined is None
                    else xp.where(self._total(1.0 * slopes.undefined) > 0, math.inf, 0)
                )
                size = self._total(terms**2 + half**2) ** 0.5
                columns[-1] += [
                    self._total(half) / abs(length) + unbounded,
                    size / abs(length),
                    self._part_noise / abs(length),
                    self._total(1.0 * (terms != 0)) / plan.size,
                ]
        values, *rest = (xp.stack(column) for column in zip(*columns, strict=True))
        if values_only:
            return Expected(values)
        half, *sizes = rest
        return Expected(values, *((values - half, values + half) if half.any() else (None, None)), *sizes)

    def _direction(self, starts: np.ndarray, size: int) -> tuple[Array, Array, Array]:
        xp, first = namespace(self.x), beside(starts[:, None], self.x)
        members = self._ranks == first if size == 1 else (self._ranks >= first) & (self._ranks < first + size)
        moves = self._moves * members
        length = moves.sum(1) if size == 1 else (moves * moves).sum(1) ** 0.5
        return members, moves, xp.where(length == 0, 1, length)

    def _total(self, terms: Array) -> Array:
        return beside(self.structure.sum_by_part(terms), self.x)


class Measurements:
    """A `Truth` whose results are measurements, by one plan for each of some gradients."""

    def __init__(self, survey: Survey, forward: Simulator, plans: Mapping[int, tuple[Probes, Plan]]) -> None:
        self.survey, self.forward, self.plans = survey, forward, plans

    def loss_at(self, args: Values) -> Loss:
        survey = self.survey
        return (
            survey.loss if args is survey.call.args else Loss(survey.loss.wide, args, survey.call.cotangents)
        )

    def exact(self, args: Values) -> list[Expected]:
        loss, measured = self.loss_at(args), [Expected(None)] * len(self.survey.wrt)
        for j, (probes, plan) in self.plans.items():
            found = probes.measure(loss, plan)
            # The kernel rounds each element, even where the outputs' changes cancel.
            own = (
                finite_or(probes.project(probes.gradient, plan, power=2), 0) ** 0.5
                if plan.size > 1
                else found.terms
            )
            measured[j] = found._replace(terms=namespace(own).maximum(found.terms, own))
        return measured

    @property
    def tests_equality(self) -> bool:
        return self.forward.tests_equality

    @property
    def steps(self) -> int:
        return self.forward.steps

    def simulated(self, args: Values, precision: str, rounding: Rounding, narrow: bool) -> Values | None:
        count, tape = self.survey.call.cotangents, list[Array]()
        run = Run(replace(rounding, seed=~rounding.seed))
        moved = [x if x is None or k >= count else run.input(widened(x)) for k, x in enumerate(args)]
        with tolerated():
            loss = Loss(
                self.survey.loss.wide,
                moved,
                count,
                lambda args: self.forward.simulated(args, precision, rounding, False, tape),
            )
            measured = {
                j: probes.measure(loss, plan, values_only=True).values
                for j, (probes, plan) in self.plans.items()
            }
            return [measured.get(j) for j in range(len(self.survey.wrt))]
        return None

    def comparable(self, results: Values) -> Values:
        pairs = [self.plans.get(j) if y is not None else None for j, y in enumerate(results)]
        return [pair and pair[0].project(y, pair[1]) for pair, y in zip(pairs, results, strict=True)]
