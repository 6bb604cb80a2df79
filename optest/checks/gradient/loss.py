"""The wide forward as a function of real numbers, weighted by the cotangents, for finite differences."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from ...calls.call import Call
from ...calls.routine import Routine
from ...frameworks.transfers import handed_to, settled
from ...numerics.arrays import (
    Array,
    Values,
    as_pairs,
    beside,
    cast,
    dtype_of,
    finite_or,
    from_pairs,
    namespace,
    norm,
    size_of,
    widened,
)
from ...numerics.differences import Ray, best_ray
from ...numerics.dtypes import FLOAT32, FLOAT64, unit_roundoff
from ...numerics.errors import UsageError, tolerated
from ...numerics.structure import split
from ..spreads import random_function

_NOISY = 1 / 16
"""A ray whose errors are this share of its slopes is looked into."""


def needs_reference(operator: str, reason: str) -> UsageError:
    return UsageError(
        f"{operator} {reason}, so it cannot stand for the true function. "
        "Give reference=, a forward that works on float64 arrays."
    )


class Loss:
    """At one point. The outputs that have a cotangent are laid end to end."""

    def __init__(
        self,
        wide: Routine,
        backward_args: Values,
        count: int,
        run: Callable[[Values], Values | None] | None = None,
    ) -> None:
        """The first `count` arguments are cotangents. `run` stands in for `wide`, to simulate rounding."""
        assert wide.precision is not None
        self.wide, self._run = wide, run or wide
        self.cotangents, self.args = backward_args[:count], backward_args[count:]
        self.used = [k for k, cotangent in enumerate(self.cotangents) if cotangent is not None]
        outputs = self._run(self.args)
        assert outputs is not None
        self._home = max((outputs[k] for k in self.used), key=size_of)
        # An operator that converts to float32 inside says so by its outputs.
        narrowed = any(unit_roundoff(dtype_of(outputs[k])) > unit_roundoff(FLOAT64) for k in self.used)
        self.dtype = FLOAT32 if narrowed else wide.precision
        self.shapes = [tuple(as_pairs(self.cotangents[k]).shape) for k in self.used]
        self.cotangent, self.base = self._joined(self.cotangents), self._joined(outputs)
        self._home = self.base

    def input(self, k: int) -> Array:
        """In float64, where the wide function's arrays are kept."""
        x = as_pairs(widened(self.args[k]))
        return x if namespace(x) is np else settled(handed_to(self.wide.framework, self.wide.device, x))

    def outputs(self, changes: dict[int, Array]) -> Array:
        """NaN where the changed inputs are outside the function's domain."""
        with tolerated():
            joined = self._joined(self._run(self.moved(changes)) or [])
            if len(joined) == len(self.base):
                return joined
        return self.base * math.nan

    def moved(self, changes: dict[int, Array]) -> Values:
        return [from_pairs(changes[k], dtype_of(x)) if k in changes else x for k, x in enumerate(self.args)]

    def weighted(self, weights: Array) -> Values:
        pieces = iter(split(self.cotangent * weights, self.shapes))
        return [None if c is None else from_pairs(next(pieces), dtype_of(c)) for c in self.cotangents]

    def _joined(self, arrays: Values) -> Array:
        pieces = [beside(cast(as_pairs(arrays[k]), FLOAT64).reshape(-1), self._home) for k in self.used]
        return namespace(self._home).concatenate(pieces)


class Survey:
    """What one random direction for each differentiated input shows of the forward."""

    def __init__(self, backward: Call, wide: Routine, wrt: Sequence[int], own: bool) -> None:
        """`own` says that `wide` is the operator itself, and no reference."""
        self.call, self.wrt, self.own = backward, wrt, own
        self.loss = Loss(wide, backward.args, backward.cotangents)

    @cached_property
    def rays(self) -> dict[int, Ray]:
        """By input, for those that are not empty."""
        return {k: self._ray(k) for k in self.wrt if size_of(self.loss.args[k]) and len(self.loss.base)}

    def _ray(self, k: int) -> Ray:
        """Differences of a random function, or one that rounds to half precision, would excuse anything."""
        loss, call, x = self.loss, self.call, self.loss.input(k)
        ray, base = best_ray(lambda x: loss.outputs({k: x}), x, loss.dtype, call.rng(f"ray {k}")), loss.base
        xp = namespace(base)
        if norm(ray.errors) > _NOISY * norm(ray.slopes) and norm(
            finite_or(loss.outputs({}) - base, 0)
        ) > 2**-12 * norm(finite_or(base, 0)):
            raise random_function(call.record.operator if self.own else "The reference")
        if self.own and int(xp.count_nonzero(ray.slopes)) < len(base) / 4 and len(base) >= 16:
            stepped = (loss.outputs({k: x * (1 - 2**-6)}) != base) & (ray.slopes == 0) & xp.isfinite(base)
            if int(xp.count_nonzero(stepped)) > 0.75 * len(base):
                raise needs_reference(
                    call.record.operator, "rounds to a narrow type inside, even when it is given float64"
                )
        return ray
