"""The true function: exactly, and with simulated rounding."""

from dataclasses import replace
from typing import NamedTuple, Protocol

from ..calls.call import Call
from ..calls.routine import Routine
from ..inputs.changes import is_whole
from ..numerics.arrays import Array, Values, blockwise, dtype_of, namespace, size_of
from ..numerics.compare import Limits
from ..numerics.dtypes import FLOAT16, FLOAT32, MINIFLOATS, is_inexact, limits, unit_roundoff
from ..numerics.errors import tolerated
from ..numerics.limits import least_limits, unit_spread
from ..numerics.rounding import HALF_FROM, Origin, Rounding, Run, sum_drift
from ..numerics.tolerances import TOLERANCES, Standard, step_error

LARGE = 2**18
"""Elements, from which a run's time goes on arithmetic and not on calls."""
UNSEEN_STEPS = 2
"""Times the least spread, for a measured gradient: a backward has steps and constants of its own."""
UNTRACED = (
    "The true function's steps could not be traced, or not all, so its results were rounded in their place."
)


class Expected(NamedTuple):
    """One result. The others are of its shape, and only measured gradients have them."""

    values: Array
    low: Array = None
    high: Array = None
    terms: Array = None
    """The norm of the terms that each value is the sum of."""
    noise: Array = None
    count: Array = None
    """How many outputs each element reaches, which a backward has to add up."""

    def least_limits(self, standard: Standard) -> Limits:
        def sizes(values: Array, terms: Array, noise: Array, count: Array) -> Array:
            xp, unit = namespace(terms), step_error(standard.precision)
            drifts = sum_drift(count) / unit * (standard.precision != "float64")
            size = xp.maximum(terms, abs(values)) * xp.clip(drifts, UNSEEN_STEPS, None)
            return xp.maximum(size, noise / unit_spread(standard))

        size = (
            None if self.terms is None else blockwise(sizes, self.values, self.terms, self.noise, self.count)
        )
        return replace(least_limits(self.values, standard, size), low=self.low, high=self.high)


class Truth(Protocol):
    """What a judge holds a kernel's results against."""

    @property
    def tests_equality(self) -> bool:
        """Whether a simulated run has compared two rounded values for equality."""

    @property
    def steps(self) -> int:
        """Of the latest traced run."""

    def exact(self, args: Values) -> list[Expected]: ...

    def simulated(self, args: Values, precision: str, rounding: Rounding, narrow: bool) -> Values | None:
        """None if the function refuses such a run. With `narrow` it runs in float32."""

    def comparable(self, results: Values) -> Values:
        """The kernel's results in the form of the expected ones."""


def rounding_for(precision: str, seed: int) -> Rounding:
    step = float(limits(FLOAT16).smallest_subnormal) / 2 if precision == "float16" else 0.0
    return Rounding(step_error(precision), seed, step)


class Simulator:
    """A `Truth` that is one wide function's results."""

    def __init__(self, call: Call, wide: Routine, traced: bool = True, exact_choices: bool = True) -> None:
        """`call` has the arguments that `wide` takes, as the kernel got them."""
        self.call, self.wide, self._traced, self._noted = call, wide, traced, not traced
        self._narrow, self._exact_choices = replace(wide, precision=FLOAT32), exact_choices
        self.tests_equality, self.steps = False, 0
        self._origins: dict[str, list[Origin]] = {}
        self._sparse: dict[object, bool] = {}

    def exact(self, args: Values) -> list[Expected]:
        return [Expected(values) for values in self.wide(args)]

    def comparable(self, results: Values) -> Values:
        return results

    def simulated(
        self, args: Values, precision: str, rounding: Rounding, narrow: bool, tape: list[Array] | None = None
    ) -> Values | None:
        routine = self._narrow if narrow else self.wide
        rounding = rounding if self._exact_choices else replace(rounding, exact_choices=False)
        # A function that a tracer upsets is run as it is. One that float32 upsets gets float64 first.
        for traced in ([True] if narrow else [True, False]) if self._traced and rounding.traced else [False]:
            with tolerated():
                origins = self._origins.get(precision) or self._origins_in(precision)
                run = Run(rounding, tape, self._sparse if args is self.call.args and tape is None else None)
                results, seen = routine.simulate(args, origins, run, traced)
                if precision not in self._origins and run.found_coordinates and rounding.unit > HALF_FROM:
                    self._origins[precision] = self._with_fine_coordinates(routine, args, origins, rounding)
                    (tape or []).clear()
                    return self.simulated(args, precision, rounding, narrow, tape)
                if not rounding.traced:
                    return results
                self.tests_equality |= run.found_equality
                self.steps = run.steps
                if not seen and not self._noted and any(y is not None and size_of(y) for y in results):
                    self.call.record.note(UNTRACED)
                self._origins[precision], self._traced, self._noted = origins, traced, self._noted or seen
                return results
        return None

    def _with_fine_coordinates(
        self, routine: Routine, args: Values, origins: list[Origin], rounding: Rounding
    ) -> list[Origin]:
        """Half precision cannot tell one pixel from the next, so what leads to a position is float32."""

        def is_coordinate(k: int) -> bool:
            alone = [origin if j == k else min(origin, Origin.FINE) for j, origin in enumerate(origins)]
            routine.simulate(args, alone, run := Run(rounding), True)
            return run.found_coordinates and not self.call.contract.precision

        return [Origin.FINE if x is Origin.INPUT and is_coordinate(k) else x for k, x in enumerate(origins)]

    def _origins_in(self, precision: str) -> list[Origin]:
        call, unit = self.call, TOLERANCES[precision].unit_roundoff
        # Beside inputs of this precision, a finer one is taken to be kept so on purpose.
        mixed = not call.contract.precision and any(unit_roundoff(d) == unit for d in call.float_dtypes())

        def origin(arg: Array) -> Origin:
            dtype = FLOAT32 if arg is None else dtype_of(arg)
            if arg is None or not is_inexact(dtype) or (mixed and unit_roundoff(dtype) < unit):
                return Origin.FINE
            return Origin.WHOLE if dtype not in MINIFLOATS and is_whole(arg) else Origin.INPUT

        return list(map(origin, call.args))
