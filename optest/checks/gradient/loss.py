"""The wide forward as a function of real numbers, weighted by the cotangents, for finite differences."""

import math
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from ...calls.call import Call
from ...calls.routine import Routine
from ...frameworks.transfers import handed_to, settled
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
    sample,
    size_of,
    widened,
)
from ...numerics.bulky import Maker, SmallArrays, is_bulky, replaced, spare
from ...numerics.differences import Ray, best_ray, ray_displacement
from ...numerics.dtypes import FLOAT32, FLOAT64, unit_roundoff
from ...numerics.errors import UsageError, tolerated
from ...numerics.structure import split
from ..spreads import random_function

_NOISY = 1 / 16
"""A ray whose errors are this share of its slopes is looked into."""

_Run = Callable[[Values], Values | None]


def needs_reference(operator: str, reason: str) -> UsageError:
    return UsageError(
        f"{operator} {reason}, so it cannot stand for the true function. "
        "Give reference=, a forward that works on float64 arrays."
    )


class Loss:
    """At one point. The outputs that have a cotangent are laid end to end."""

    def __init__(self, wide: Routine, backward_args: Values, count: int) -> None:
        """The first `count` arguments are cotangents."""
        assert wide.precision is not None
        self.wide = wide
        self._place(backward_args[:count], backward_args[count:], wide, list)
        self.used = [k for k, cotangent in enumerate(self.cotangents) if cotangent is not None]
        outputs = wide(self.args)
        largest = max((outputs[k] for k in self.used), key=size_of)
        self._home = cast(largest.reshape(-1)[:0], dtype_of(largest), copy=True)
        # An operator that converts to float32 inside says so by its outputs.
        narrowed = any(unit_roundoff(dtype_of(outputs[k])) > unit_roundoff(FLOAT64) for k in self.used)
        self.dtype = FLOAT32 if narrowed else wide.precision
        self.shapes = [tuple(as_pairs(self.cotangents[k]).shape) for k in self.used]
        self.size = sum(map(math.prod, self.shapes))
        if not is_bulky(largest):
            self._kept.made("base", lambda: self._joined(outputs))

    def at(
        self, backward_args: Values, run: _Run | None = None, rounded: Callable[[Values], Values] = list
    ) -> "Loss":
        """To simulate rounding, `run` stands in for the function, and the cotangents are `rounded`."""
        other, count = copy(self), len(self.cotangents)
        other._place(backward_args[:count], backward_args[count:], run or self.wide, rounded)
        return other

    def _place(
        self, cotangents: Values, args: Values, run: _Run, rounded: Callable[[Values], Values]
    ) -> None:
        self.cotangents, self.args, self._run, self._rounded = cotangents, args, run, rounded
        self._kept = SmallArrays()

    @property
    def base(self) -> Array:
        """The outputs at the point itself. Bulky ones cost a run each time."""
        return self._kept.made("base", lambda: self._joined(self._run(self.args) or []).reshape(self.size))

    @property
    def cotangent(self) -> Array:
        return self._kept.made("cotangent", lambda: self._joined(self._rounded(self.cotangents)))

    def input(self, k: int) -> Array:
        """In float64, where the wide function's arrays are kept."""

        def make() -> Array:
            x = as_pairs(widened(self.args[k]))
            return x if namespace(x) is np else settled(handed_to(self.wide.framework, self.wide.device, x))

        return self._kept.made(k, make)

    def outputs(self, args: Values) -> Array:
        """NaN where the arguments are outside the function's domain."""
        with tolerated():
            joined = self._joined(self._run(args) or [])
            if len(joined) == self.size:
                return joined
        return self.cotangent * math.nan

    def outputs_with(self, k: int, x: Array) -> Array:
        """With another value for one input."""
        return self.outputs([*self.args[:k], from_pairs(x, dtype_of(self.args[k])), *self.args[k + 1 :]])

    def moved(self, moves: Mapping[int, Maker], times: float, cotangents: Values = ()) -> Values:
        """The arguments, after any `cotangents`, with some of them moved so many `times` their moves."""

        def make(k: int) -> Array:
            move, x, dtype = moves[k](), self.input(k), dtype_of(self.args[k])
            # Only a float64 input is the argument itself.
            moved = blockwise(
                lambda x, move: x + times * move, x, move, spare=() if dtype == FLOAT64 else spare(x)
            )
            return from_pairs(moved, dtype)

        return replaced([*cotangents, *self.args], {len(cotangents) + k: partial(make, k) for k in moves})

    def weighted(self, weights: Array) -> Values:
        pieces = iter(split(self.cotangent * weights, self.shapes))
        return [None if c is None else from_pairs(next(pieces), dtype_of(c)) for c in self.cotangents]

    def _joined(self, arrays: Values) -> Array:
        """A new array, which the next run leaves alone."""
        alone = len(self.used) == 1
        wide = (cast(as_pairs(arrays[k]), FLOAT64, copy=alone) for k in self.used)
        pieces = [beside(array.reshape(-1), self._home) for array in wide]
        return pieces[0] if alone else namespace(self._home).concatenate(pieces)


class Bearing(NamedTuple):
    """What is kept of a ray, with no array of the input's size."""

    ray_step: float
    step: float
    """For probes."""
    typical: float
    drawn: int
    roundoff: float
    is_coarse: bool
    signal: float
    sampled_errors: np.ndarray


class Survey:
    """What one random direction for each differentiated input shows of the forward."""

    def __init__(self, backward: Call, wide: Routine, wrt: Sequence[int], own: bool) -> None:
        """`own` says that `wide` is the operator itself, and no reference."""
        self.call, self.wrt, self.own = backward, wrt, own
        self.loss = Loss(wide, backward.args, backward.cotangents)
        self.inputs = [k for k in wrt if size_of(self.loss.args[k]) and self.loss.size]
        """Those that are not empty."""
        self._followed: dict[int, Bearing] = {}
        self._kept = SmallArrays()

    @cached_property
    def rays(self) -> dict[int, Bearing]:
        """By input."""
        for k in self.inputs:
            if k not in self._followed:
                self.follow(k)
        return self._followed

    @cached_property
    def hair_dtype(self) -> np.dtype:
        """The type in which a move must still break a tie. A float64 kernel would feel a longer one."""
        coarse = (dtype_of(self.loss.args[k]) for k, ray in self.rays.items() if ray.is_coarse)
        is_narrow = any(unit_roundoff(dtype) > unit_roundoff(FLOAT64) for dtype in coarse)
        return FLOAT32 if is_narrow else self.loss.dtype

    def displacement(self, k: int) -> Array:
        """That of a ray which has been followed."""
        ray, loss = self._followed[k], self.loss
        return self._kept.made(
            k, lambda: ray_displacement(loss.input(k), ray.ray_step, ray.typical, ray.drawn, loss.dtype)
        )

    def follow(self, k: int) -> Ray:
        """Differences of a random function, or one that rounds to half precision, would excuse anything."""
        loss, call, x = self.loss, self.call, self.loss.input(k)
        ray = best_ray(partial(loss.outputs_with, k), x, loss.dtype, call.rng(f"ray {k}"))
        xp, size = namespace(ray.slopes), loss.size
        if norm(ray.errors) > _NOISY * norm(ray.slopes) and self._is_random():
            raise random_function(call.record.operator if self.own else "The reference")
        if self.own and int(xp.count_nonzero(ray.slopes)) < size / 4 and size >= 16:
            base = loss.base
            stepped = (loss.outputs_with(k, x * (1 - 2**-6)) != base) & (ray.slopes == 0) & xp.isfinite(base)
            if int(xp.count_nonzero(stepped)) > 0.75 * size:
                raise needs_reference(
                    call.record.operator, "rounds to a narrow type inside, even when it is given float64"
                )
        errors = sample(ray.errors)
        self._followed[k] = Bearing(
            ray.step,
            ray.central_step,
            ray.typical,
            ray.drawn,
            ray.roundoff,
            ray.is_coarse,
            ray.signal,
            errors,
        )
        self._kept.made(k, lambda: ray.displacement)
        return ray

    def _is_random(self) -> bool:
        base, again = self.loss.base, self.loss.outputs(self.loss.args)
        return norm(finite_or(again - base, 0)) > 2**-12 * norm(finite_or(base, 0))
