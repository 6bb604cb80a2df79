"""What optest needs to know of an array library."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np

from ..numerics.arrays import Array
from ..numerics.errors import UsageError
from ..numerics.rounding import Origin, Run
from .modes import Modes

Allocate = Callable[[int], tuple[Array, int]]
"""Takes a size in bytes. Returns a poisoned uint8 array, and where in it the usable bytes start."""


class Tagged(NamedTuple):
    """A value in a simulated run."""

    value: Array
    origin: Origin = Origin.CONSTANT
    exact: Array = None
    """For an input, or a view of one: the same before it was moved."""
    is_product: bool = False


Tracer = Callable[[Sequence[Tagged], Run], Sequence[Tagged]]


class Device(NamedTuple):
    """A place's name and the index of one of its devices."""

    place: str
    number: int = 0


class Framework(ABC):
    """An adapter for one kind of array: subclass it, set `name` and `places`, and call `register_framework`.

    `owns`, `to_numpy` and `from_numpy` give output and gradient checks, repeats and changed inputs. Each of
    these adds a check, and the report names what an adapter leaves out:

    - `view`, `layout` and `has_views`: other layouts, and guard bands round the inputs. They need `overwrite`
      too, unless `array[...] = source` works. `filled` spares them a trip to the host.
    - `intercept_allocations`, with `unfenced` to name what it misses: poisoned, fenced results and
      workspaces. It should affect only the calling thread, and replace no function: a library that is
      imported meanwhile would keep the replacement. With `interception_is_intrusive`, a kernel that
      allocates nothing is intercepted on only two calls of a check.
    - `devices`, `device_of` and `activate`: several devices.
    - `side_stream`: the check that a kernel runs on the caller's stream.
    - `vjp`, `wants_grad` and `differentiates`: gradient checks with no `backward`.
    - `tracer`: simulated rounding inside a reference that is written in these arrays.
    """

    name: str
    places: tuple[str, ...] = ("cpu",)
    differentiates = False
    """Whether `vjp` is implemented."""
    has_views = False
    """Whether `view` and `layout` are implemented, which the layout and fence checks need."""
    compiles_each_shape = False
    """Whether a new shape or dtype is so costly that fewer should be generated."""
    unfenced = "the kernel's allocations"
    """The memory that `intercept_allocations` does not reach, in words, for the report."""
    interception_is_intrusive = False
    """Whether `intercept_allocations` slows or reroutes other operations, and so is used sparingly."""

    modes = Modes()
    """The other ways in which its users run a function."""

    @abstractmethod
    def owns(self, value: object) -> bool:
        """Whether `value` is an array of this framework."""

    @abstractmethod
    def to_numpy(self, array: Array) -> np.ndarray:
        """The array's values once the work queued on it is done, in the same dtype. It may share memory."""

    @abstractmethod
    def from_numpy(self, array: np.ndarray, device: Device) -> Array:
        """An array with these values, in the same dtype. It may share memory: optest hands over a copy."""

    def devices(self, place: str) -> Sequence[str]:
        """A description of each device of `place`, or `Unsupported` with the reason that there is none."""
        import platform

        return [platform.machine()]

    def device_of(self, array: Array) -> Device:
        return Device(self.places[0])

    def activate(self, device: Device, *, wide: bool) -> AbstractContextManager[object]:
        """Make `device` current while arrays are made and code runs; `wide` says that 64 bits are in use."""
        return nullcontext()

    def vjp(
        self, function: Callable[..., Sequence[Array]], inputs: Sequence[Array], cotangents: Sequence[Array]
    ) -> list[Array]:
        """The gradients of `inputs`, given a cotangent (None for an integer) for each of `function(*inputs)`.

        Complex gradients are conjugated, as torch's are. An input that nothing depends on may get None.
        """
        raise UsageError(f"{self.name} cannot differentiate an operator: pass backward=.")

    def custom_rules(self, function: Callable[..., Sequence[Array]], inputs: Sequence[Array]) -> set[object]:
        """The hand-written backwards that `vjp` would use, other than the framework's own."""
        return set()

    def wants_grad(self, array: Array) -> bool:
        """Whether the caller marked this array as one to differentiate."""
        return False

    def restorer(self, array: Array) -> Callable[[Array], Array] | None:
        """What gives a copy of this array's values all else that the array has, if it has anything."""
        return None

    def peculiarity(self, array: Array) -> str:
        """What the array is, in words, if no copy of its values could stand for it."""
        return ""

    def can_view(self, dtype: np.dtype) -> bool:
        return self.has_views

    def view(
        self, memory: Array, dtype: np.dtype, shape: Sequence[int], strides: Sequence[int], start: int
    ) -> Array:
        """A view of a uint8 array, from byte `start` on. `strides` count elements."""
        raise NotImplementedError

    def layout(self, array: Array) -> tuple[Sequence[int], int]:
        """The array's strides in bytes, and the address of its first element."""
        raise NotImplementedError

    def filled(self, size: int, word: int, device: Device) -> Array:
        """A uint8 array of `size` bytes that repeat a 16-bit `word`."""
        return self.from_numpy(aligned_copy(np.broadcast_to(np.uint16(word), size // 2)), device)

    def overwrite(self, memory: Array, source: Array) -> None:
        """Copy one uint8 array over another, on the current stream."""
        memory[...] = source

    def intercept_allocations(self, device: Device, allocate: Allocate) -> AbstractContextManager[object]:
        """While this is open, the uninitialised memory that a kernel asks for comes from `allocate`."""
        return nullcontext()

    def side_stream(self, device: Device, delay: float) -> AbstractContextManager[object] | None:
        """Make another stream current, and hold it up. None if there are no streams.

        `delay` is ample time for a call. Hold the stream for that long, or else until the `Gate` that the
        context gives is opened.
        """
        return None

    def computes_on(self, array: Array) -> bool:
        """Whether optest can do its own arithmetic on this array where it lies, and not on a NumPy copy."""
        return False

    def detached(self, array: Array) -> Array:
        """For that arithmetic: the array with nothing attached to it, such as a graph."""
        return array

    def computing(self, device: Device) -> AbstractContextManager[object]:
        """Open for the whole of a check, round that arithmetic."""
        return nullcontext()

    def free_memory(self, device: Device) -> int:
        """The most bytes that a check could have."""
        return (
            os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            if hasattr(os, "sysconf")
            else sys.maxsize
        )

    def tracer(self, function: Callable[[Sequence[Array]], Sequence[Array]]) -> Tracer | None:
        """`function` with each of its steps rounded, or None if the steps cannot be seen."""
        return None


def aligned_copy(memory: np.ndarray) -> np.ndarray:
    """Host bytes that are as well aligned as any kernel may ask."""
    spare = np.ndarray(memory.nbytes + 256, np.uint8)
    start = -spare.__array_interface__["data"][0] % 256
    copy = spare[start : start + memory.nbytes]
    copy.view(memory.dtype)[...] = memory
    return copy
