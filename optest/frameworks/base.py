"""What optest needs to know of an array library."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from ..errors import UsageError

Array = Any
Allocate = Callable[[tuple[int, ...], np.dtype], Array]


class Device(NamedTuple):
    """A place's name and the index of one of its devices."""

    place: str
    number: int = 0


class Framework(ABC):
    """An adapter. The three abstract methods are enough; each of the others enables one more check."""

    name: str
    places: tuple[str, ...] = ("cpu",)
    differentiates = False
    """Whether `vjp` is implemented."""
    has_views = False
    """Whether `view` and `layout` are implemented, which the layout and fence checks need."""
    fences: str = ""
    """Which allocations `intercept_allocations` reaches, in words, for the report."""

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
        """Make `device` current while arrays are made and code runs; `wide` says that float64 is in use."""
        return nullcontext()

    def vjp(self, function: Callable[..., Sequence[Array]], inputs: Sequence[Array]) -> Any:
        """Return `function(*inputs)`, and a function from its cotangents to the gradients of `inputs`.

        The cotangent of an integer output is None. Complex gradients are conjugated, as torch's are.
        """
        raise UsageError(f"{self.name} cannot differentiate an operator: pass backward=.")

    def view(self, flat: Array, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Array:
        """A view of a one-dimensional array. `strides` and `offset` count elements."""
        raise NotImplementedError

    def layout(self, array: Array) -> tuple[tuple[int, ...], int]:
        """The array's strides in bytes, and the address of its first element."""
        raise NotImplementedError

    @contextmanager
    def intercept_allocations(self, device: Device, allocate: Allocate) -> Iterator[None]:
        """While this is open, the uninitialised arrays that a kernel asks for come from `allocate`."""
        yield

    def side_stream(self, device: Device) -> AbstractContextManager[Callable[[Array, Array], None]] | None:
        """Make a new stream current, and give `copy(target, source)`, which runs on it after a delay."""
        return None

    def compare_on_device(self, actual: Array, expected: Array) -> Any:
        """Both arrays as CuPy arrays that share their memory, or None if they are not on a GPU."""
        return None
