"""Measures a gradient from the forward alone, moving some elements of every independent part at once."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from ...calls.call import Call
from ...numerics.arrays import (
    Array,
    Values,
    as_pairs,
    beside,
    blockwise,
    cast,
    finite_or,
    namespace,
    on_host,
    quantile,
    size_of,
    widened,
    working_dtype,
)
from ...numerics.bulky import SmallArrays, is_bulky, narrowed, spare
from ...numerics.differences import (
    draw,
    exact_displacement,
    inward,
    mean_slopes,
    shares_of,
    slopes_between,
    step_sizes,
    uniform,
)
from ...numerics.errors import tolerated
from ...numerics.rounding import Rounding, Run
from ...numerics.structure import Structure, find_structure, row_totals, whole
from ...results.records import show_progress
from ..simulation import Expected, Simulator
from .loss import Bearing, Loss, Survey

_WORTH_STRUCTURE = 16
"""Fewer elements than this are measured sooner than their structure is found."""
_TRUNCATION = 4
"""Half the step shows at least half of a step's error, which lasts and so may be only half a spread."""
_COUNT = np.dtype("int32")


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
    ray: Bearing
    call: Call
    gradient: Array
    """The kernel's. Like sizes share a probe, so that large entries do not drown small ones."""
    guide: Array = None
    """A gradient whose signs the moves take, so that a group's slopes add up and outgrow the noise."""
    _kept: SmallArrays = field(default_factory=SmallArrays)

    @property
    def x(self) -> Array:
        return self.loss.input(self.k)

    @cached_property
    def structure(self) -> Structure:
        x, loss, rng = self.x, self.loss, self.call.rng(f"structure {self.k}")
        if size_of(x) <= _WORTH_STRUCTURE:
            return whole(tuple(x.shape), loss.shapes)
        sizes = shares_of(x, 2**-10, self.ray.typical)
        # Off the ties, where a small move may change nothing.
        x, move = x + inward(x, sizes, draw(rng)), inward(x, sizes, draw(rng))
        del sizes
        return find_structure(partial(loss.outputs_with, self.k), x, loss.shapes, move)

    @cached_property
    def ranks(self) -> Array:
        """With a row for each part: each element's place, from the smallest gradient to the largest."""
        sizes = abs(self.structure.rows(beside(as_pairs(widened(self.gradient)), self.x)))
        xp = namespace(sizes)
        ranks = xp.argsort(xp.argsort(sizes, -1), -1)
        return cast(ranks, np.min_scalar_type(-ranks.shape[1])) if is_bulky(ranks) else ranks

    @property
    def order(self) -> Array:
        """For each part, its elements by rank."""
        return self._kept.made("order", lambda: namespace(self.ranks).argsort(self.ranks, -1))

    def noise_of(self, base: Array) -> Array:
        """Each output's rounding error: that of its size, and that which the ray met."""

        def make() -> Array:
            noise = abs(finite_or(base, 0))
            met = min(quantile(self.ray.sampled_errors, 0.5), 2**-20 * float(noise.max()))
            noise *= self.ray.roundoff
            noise += met
            return noise

        return self._kept.made("noise", make)

    @cached_property
    def _moves(self) -> Array:
        x, rng, xp = self.x, self.call.rng(f"probes {self.k}"), namespace(self.ranks)
        moves = inward(x, step_sizes(x, self.ray.step, self.ray.typical), draw(rng), least=0.6)
        # Random signs keep like errors from cancelling.
        turned = uniform(x, draw(rng)) < 0
        if self.guide is not None:
            uphill = moves * beside(as_pairs(widened(self.guide)), x)
            turned = (uphill < 0) | (turned & ~(uphill > 0))
        # The extremes may lie on the edge of the domain.
        turned &= (x != 0) & (abs(x) < abs(finite_or(x, 0)).max())
        moves = xp.where(turned, -moves, moves)
        return self.structure.rows(exact_displacement(x, moves, self.loss.dtype))

    def _part_noise(self, noise: Array, negative: Array) -> Array:
        """Each output's own rounding, and that of a factor which they share."""

        def terms(cotangent: Array, noise: Array, negative: Array) -> tuple[Array, Array]:
            return (cotangent * noise) ** 2, cotangent * noise * (1 - 2 * negative)

        cotangent = self.loss.cotangent
        own, shared = map(
            self._total, blockwise(terms, cotangent, noise, negative, spare=spare(cotangent, noise))
        )
        return blockwise(lambda own, shared: 2 * own**0.5 + abs(shared), own, shared, spare=spare(own))

    def rows(self, gradient: Array) -> Array:
        return self.structure.rows(beside(as_pairs(widened(gradient)), self.ranks))

    def covering(self, size: int) -> Plan:
        return Plan(np.arange(0, self.ranks.shape[1], size)[:, None], size)

    def positions(self, plan: Plan | None) -> np.ndarray:
        """The flat position of each single measurement; for None, of each part's elements in order."""
        rows = self.structure.rows(np.arange(size_of(self.ranks)).reshape(self.structure.shape))
        ordered = np.take_along_axis(rows, on_host(self.order), 1)
        return ordered if plan is None else ordered[np.arange(len(ordered)), plan.starts]

    def project(self, gradient: Array, plan: Plan, power: int = 1) -> Array:
        """What measuring would give for this gradient; with a `power` of 2, the squared norm of the terms."""
        xp, rows = namespace(self.ranks), self.rows(gradient)

        def terms(rows: Array, members: Array, moves: Array, length: Array) -> Array:
            # An element that cannot move, such as a mask's infinity, must have no gradient.
            return xp.where(members, rows * xp.where(moves != 0, moves / length, 1), 0) ** power

        def total(starts: np.ndarray, length: Array) -> Array:
            members = self._members(starts, plan.size)
            return row_totals(blockwise(terms, rows, members, self._moves, length[:, None]))

        return _stacked(list(map(total, plan.starts, self._lengths(plan))))

    def measure(self, loss: Loss, plan: Plan, scale: float = 1, values_only: bool = False) -> Expected:
        """With steps `scale` times the usual, at the point of `loss`."""
        # The base goes first, since a simulated run at the point itself fills the tape.
        base, noise, negative, probed = loss.base, None, None, []
        if not values_only:
            own = base if loss is self.loss else self.loss.base
            noise, negative = self.noise_of(own), own < 0
            del own
        for number, starts in enumerate(plan.starts):
            show_progress("probing a gradient", number, len(plan.starts))
            probed.append(self._probe(loss, base, noise, starts, plan.size, scale))
        columns = list(zip(*probed, strict=True))
        del base, probed
        values, *rest = [_stacked(columns.pop(0)) for _ in range(len(columns))]
        if values_only:
            return Expected(values / (self._lengths(plan) * scale))
        noise = self._kept.made("part noise", partial(self._part_noise, noise, negative))
        (half, squares, reached), lengths = rest, self._lengths(plan)

        def slopes(values: Array, squares: Array, lengths: Array, noise: Array) -> tuple[Array, ...]:
            lengths = lengths * scale
            # Adding zero keeps "-0" out of messages.
            return values / lengths + 0.0, squares**0.5 / abs(lengths), noise / abs(lengths)

        half = half / abs(lengths * scale) if half.any() else None
        values, terms, noise = blockwise(
            slopes, values, squares, lengths, noise, spare=spare(values, squares, lengths)
        )
        low, high = (None, None) if half is None else (values - half, values + half)
        count = reached if plan.size == 1 else reached / plan.size
        return Expected(values, low, high, terms, narrowed(noise), count)

    def _probe(
        self, loss: Loss, base: Array, noise: Array, starts: np.ndarray, size: int, scale: float
    ) -> list[Array]:
        """For each part, the weighted change of its outputs.

        With `noise` also half of that change's range, the sum of its terms' squares, and their number.
        """
        kept = SmallArrays()

        def move() -> Array:
            return kept.made("move", lambda: self.structure.unrows(self._moves * self._members(starts, size)))

        sides = [loss.outputs(loss.moved({self.k: move}, side * scale)) for side in (-1, 1)]
        if noise is None:
            return [self._total(blockwise(_mean_change, *sides, base, loss.cotangent, spare=sides[:1]))]
        terms, half, undefined = blockwise(_changes, *sides, base, loss.cotangent, noise, spare=sides)
        del sides
        squares = self._total(blockwise(lambda terms, half: terms**2 + half**2, terms, half))
        half = self._total(half)
        if undefined.any():
            half = namespace(half).where(self._total(1.0 * undefined) > 0, math.inf, half)
        elif is_bulky(half) and not half.any():
            half = np.broadcast_to(0.0, half.shape)
        return [self._total(terms), half, squares, self._total(cast(terms != 0, _COUNT))]

    def _lengths(self, plan: Plan) -> Array:
        """Of each probe's move in each part. That of a single element keeps its sign."""

        def length(starts: np.ndarray) -> Array:
            moves = self._moves * self._members(starts, plan.size)
            total = row_totals(moves) if plan.size == 1 else row_totals(moves * moves) ** 0.5
            return blockwise(lambda x: namespace(x).where(x == 0, 1, x), total, spare=[total])

        key = plan.starts.tobytes(), plan.starts.shape, plan.size
        return self._kept.made(key, lambda: _stacked(list(map(length, plan.starts))))

    def _members(self, starts: np.ndarray, size: int) -> Array:
        first = beside(starts[:, None], self.ranks)
        return self.ranks == first if size == 1 else (self.ranks >= first) & (self.ranks < first + size)

    def _total(self, terms: Array) -> Array:
        return beside(self.structure.sum_by_part(terms), self.ranks)


def _stacked(rows: Sequence[Array]) -> Array:
    return rows[0][None] if len(rows) == 1 else namespace(rows[0]).stack(rows)


def _mean_change(behind: Array, ahead: Array, base: Array, cotangent: Array) -> Array:
    return cotangent * mean_slopes(behind, base, ahead)[0]


def _changes(behind: Array, ahead: Array, base: Array, cotangent: Array, noise: Array) -> tuple[Array, ...]:
    """Each output's weighted change, half of its range, and whether it is defined on neither side."""
    xp, slopes = namespace(base), slopes_between(behind, base, ahead, noise)
    undefined = xp.zeros_like(base, dtype=bool) if slopes.undefined is None else slopes.undefined
    return cotangent * slopes.middle, abs(cotangent) * slopes.half, undefined


class Measurements:
    """A `Truth` whose results are measurements, by one plan for each of some gradients."""

    def __init__(self, survey: Survey, forward: Simulator, plans: Mapping[int, tuple[Probes, Plan]]) -> None:
        self.survey, self.forward, self.plans = survey, forward, plans

    def loss_at(self, args: Values) -> Loss:
        return self.survey.loss if args is self.survey.call.args else self.survey.loss.at(args)

    def exact(self, args: Values) -> list[Expected]:
        loss = self.loss_at(args)
        return [
            self.measured(j, loss) if j in self.plans else Expected(None) for j in range(len(self.survey.wrt))
        ]

    def measured(self, j: int, loss: Loss) -> Expected:
        probes, plan = self.plans[j]
        found = probes.measure(loss, plan)
        xp = namespace(found.values)
        if plan.size > 1:
            # The kernel rounds each element, even where the outputs' changes cancel.
            own = finite_or(probes.project(probes.gradient, plan, power=2), 0) ** 0.5
            found = found._replace(terms=xp.maximum(found.terms, own))
        if not probes.ray.is_coarse:
            return found
        # A long step has an error of its own, which adds up in a group, and is large where curvature jumps.
        change = abs(probes.measure(loss, plan, 1 / 2, values_only=True).values - found.values)
        return found._replace(noise=xp.maximum(found.noise, _TRUNCATION * finite_or(change, 0)))

    @property
    def tests_equality(self) -> bool:
        return self.forward.tests_equality

    @property
    def steps(self) -> int:
        return self.forward.steps

    def simulated(self, args: Values, precision: str, rounding: Rounding, narrow: bool) -> Values | None:
        tape = list[Array]()

        def rounded(cotangents: Values) -> Values:
            run = Run(replace(rounding, seed=~rounding.seed))
            return [x if x is None else run.input(widened(x)) for x in cotangents]

        with tolerated():
            loss = self.survey.loss.at(
                args, lambda args: self.forward.simulated(args, precision, rounding, False, tape), rounded
            )
            measured = {
                j: probes.measure(loss, plan, values_only=True).values
                for j, (probes, plan) in self.plans.items()
            }
            return [measured.get(j) for j in range(len(self.survey.wrt))]
        return None

    def comparable(self, results: Values) -> Values:
        return [
            None if y is None or j not in self.plans else self._projected(j, y) for j, y in enumerate(results)
        ]

    def _projected(self, j: int, gradient: Array) -> Array:
        probes, plan = self.plans[j]
        if is_bulky(gradient) and probes.ranks.shape[1] == 1:
            # Each element is a part, and its own measurement.
            return beside(
                probes.structure.rows(as_pairs(cast(gradient, working_dtype(gradient)))), probes.ranks
            ).T
        return probes.project(gradient, plan)
