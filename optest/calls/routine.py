"""A function of some framework's arrays, called with the arrays that the harness keeps."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..frameworks import Array, Device, Framework, get_framework
from ..frameworks.base import Tagged, Tracer
from ..frameworks.transfers import ON_DEVICE_FROM, handed_to, kept_for, settled
from ..numerics.arrays import Values, cast, dtype_of, size_of
from ..numerics.dtypes import COMPLEX128, FLOAT64, as_dtype, is_inexact, with_precision
from ..numerics.rounding import Origin, Run, active_run
from ..results.records import Record
from .memory import zeros
from .modules import Scope

NewArray = Callable[[tuple[int, ...], np.dtype], Array]
Flat = Callable[[Sequence[Array], NewArray], Sequence[Array]]
"""Arrays in, arrays out, None for an absent one. Buffers that it writes into come from the `NewArray`."""


class Way(NamedTuple):
    """How a backward is reached, where a hazard leaves the usual way."""

    between: Callable[[], object] | None = None
    """Called after the forward, and before the backward."""
    twice: bool = False
    """The backward runs twice on one forward, and the second counts."""


USUAL = Way()
Derive = Callable[[int, Sequence[int], Way], Flat]
"""From the number of outputs and the inputs to differentiate: (cotangents, inputs) to those gradients."""

_64_BITS = frozenset([FLOAT64, COMPLEX128, np.dtype("int64"), np.dtype("uint64")])


class NotDifferentiable(Exception):
    """No output of a function is linked to its inputs, as when it goes through NumPy."""


@dataclass(frozen=True)
class Routine:
    function: Flat
    framework: Framework
    device: Device
    record: Record
    """Counts the runs."""
    precision: np.dtype | None = None
    """The float type that arguments are converted to, if any."""
    stated: tuple[Derive | None, ...] = ()
    """The backward, then its backward, where the user wrote them."""
    heeds_wrt: bool = True
    """Whether its backward is told which gradients are needed."""
    overwrites: bool = False
    hosted: frozenset[int] = frozenset()
    """The arguments that stay on the host beside a device's. They count from the end, as in a backward."""
    scope: Scope | None = None
    """Open round each run."""
    absent: set[int] = field(default_factory=set)
    """The results of a backward that were None in some run, and were taken for zeros."""
    result_sizes: set[int] = field(default_factory=set)
    """Of its runs so far, and those of its backward, in elements."""

    def __call__(self, args: Values) -> Values:
        """A large result is not copied, so it is good only until the next call."""
        with self.active(args):
            return self._kept(self.run(self.copies(args), self.zeros))

    def simulate(
        self, args: Values, origins: Sequence[Origin], run: Run, traced: bool
    ) -> tuple[Values, bool]:
        """The results with simulated rounding, and whether the tracer saw how any came about."""
        with self.active(args), np.errstate(all="ignore"), _simulating(run):
            inputs = [self._tagged(k - len(args), x, origins[k], run, traced) for k, x in enumerate(args)]
            if traced and self._tracer:
                self.record.runs += 1
                tagged = self._tracer(inputs, run)
            else:
                tagged = [Tagged(y) for y in self.run([x.value for x in inputs], self.zeros)]
            del inputs
            results = self._kept([y.value for y in tagged])
            seen = [y.origin > Origin.CONSTANT and not run.escaped for y in tagged]
            hidden = [
                y is not None and is_inexact(dtype_of(y)) and not s
                for y, s in zip(results, seen, strict=True)
            ]
            return [run.hidden(y) if h else y for y, h in zip(results, hidden, strict=True)], any(seen)

    def active(self, args: Values) -> AbstractContextManager[object]:
        if self.precision is None:
            wide = any(arg is not None and dtype_of(arg) in _64_BITS for arg in args)
        else:
            wide = self.precision == FLOAT64
        activated = self.framework.activate(self.device, wide=wide)
        return activated if self.scope is None else _both(activated, self.scope())

    def home(self, from_end: int) -> tuple[Framework, Device]:
        """Of an argument."""
        if from_end not in self.hosted:
            return self.framework, self.device
        return self.framework if "cpu" in self.framework.places else get_framework("numpy"), Device("cpu")

    def copies(self, args: Values) -> list[Array]:
        return [self._handed(self._converted(x), k - len(args)) for k, x in enumerate(args)]

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        if self.device.place != "cpu" and self.framework.can_view(dtype):
            return zeros(self.framework, self.device, shape, dtype)
        pattern = np.zeros(min(int(np.prod(shape)), ON_DEVICE_FROM), dtype)
        return self._handed(kept_for(self.framework, self.device, pattern, shape))

    def backward(
        self, outputs: int, wrt: Sequence[int], must_link: bool = False, way: Way = USUAL
    ) -> "Routine | None":
        """With `must_link`, it raises `NotDifferentiable` where it would give nothing but zeros."""
        if self.stated and self.stated[0]:
            derived = self.stated[0](outputs, wrt, way)
        elif self.framework.differentiates:
            derived = self._differentiated(outputs, wrt, must_link, way)
        else:
            return None
        absent: set[int] = set()

        def function(arrays: Sequence[Array], new_array: NewArray) -> list[Array]:
            grads = list(derived(arrays, new_array))
            for j, x in enumerate(arrays[outputs + k] for k in wrt):
                if grads[j] is None:
                    grads[j] = self.zeros(tuple(x.shape), as_dtype(x.dtype))
                    absent.add(j)
            return grads

        return replace(self, function=function, stated=self.stated[1:], overwrites=False, absent=absent)

    def custom_rules(self, args: Values, wrt: Sequence[int]) -> set[object]:
        with self.active(args):
            arrays = self.copies(args)
            return self.framework.custom_rules(
                self.of_some(arrays, wrt, self.zeros), [arrays[k] for k in wrt]
            )

    def of_some(
        self, inputs: Sequence[Array], wrt: Sequence[int], new_array: NewArray
    ) -> Callable[..., Sequence[Array]]:
        """As a function of some of its inputs."""

        def forward(*varied: Array) -> Sequence[Array]:
            # Automatic differentiation lets no one write into a leaf.
            given = {k: x * 1 if self.overwrites else x for k, x in zip(wrt, varied, strict=True)}
            return self.function([given.get(k, x) for k, x in enumerate(inputs)], new_array)

        return forward

    def _differentiated(self, outputs: int, wrt: Sequence[int], must_link: bool, way: Way) -> Flat:
        def backward(arrays: Sequence[Array], new_array: NewArray) -> list[Array]:
            cotangents, inputs = arrays[:outputs], arrays[outputs:]
            forward = self.of_some(inputs, wrt, new_array)

            def interrupted(*varied: Array) -> Sequence[Array]:
                results = forward(*varied)
                with self.scope.keeping_weights() if self.scope else nullcontext():
                    way.between()  # type: ignore[misc]
                return results

            vjp = self.framework.modes.vjp_twice if way.twice else self.framework.vjp
            grads = vjp(interrupted if way.between else forward, [inputs[k] for k in wrt], cotangents)
            if must_link and all(grad is None for grad in grads):
                raise NotDifferentiable
            return grads

        return backward

    @cached_property
    def _tracer(self) -> Tracer | None:
        routine = weakref.proxy(self)  # A cycle would keep the inputs until the next collection.
        return self.framework.tracer(lambda arrays: routine.function(arrays, routine.zeros))

    def _tagged(self, from_end: int, arg: Array, origin: Origin, run: Run, traced: bool) -> Tagged:
        exact = self._converted(arg)
        if origin is not Origin.INPUT:
            return Tagged(self._handed(exact, from_end), origin)
        return Tagged(
            self._handed(run.input(exact, keeps_ties=not (traced and self._tracer)), from_end),
            origin,
            self._handed(exact, from_end) if traced else None,
        )

    def run(self, arrays: Sequence[Array], new_array: NewArray) -> Sequence[Array]:
        self.record.runs += 1
        with np.errstate(all="ignore"):
            return self.function(arrays, new_array)

    def _converted(self, arg: Array) -> Array:
        if arg is None:
            return None
        dtype = dtype_of(arg)
        return cast(
            arg, dtype if self.precision is None else with_precision(dtype, self.precision), copy=True
        )

    def _handed(self, array: Array, from_end: int = 0) -> Array:
        return None if array is None else handed_to(*self.home(from_end), array)

    def _kept(self, results: Sequence[Array]) -> Values:
        kept = [settled(y) for y in results]
        return [y if y is None or size_of(y) >= ON_DEVICE_FROM else settled(y, copy=True) for y in kept]


@contextmanager
def _simulating(run: Run) -> Iterator[None]:
    token = active_run.set(run)
    try:
        yield
    finally:
        active_run.reset(token)


@contextmanager
def _both(*managers: AbstractContextManager[object]) -> Iterator[None]:
    with ExitStack() as stack:
        for manager in managers:
            stack.enter_context(manager)
        yield
