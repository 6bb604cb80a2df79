"""Places where kernels run, and the libraries that kernels need there."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from ..frameworks import get_framework
from ..frameworks.extensions import load_extensions
from ..numerics.errors import Unsupported, UsageError, unknown_name

Version = tuple[int, ...]


@dataclass(frozen=True)
class Place:
    """Where a kernel runs, such as `Place("cuda", 1)`. Its text, "cuda:1", serves wherever a place does.

    Attributes:
        name: "cpu", "cuda", or the name of a registered place.
        index: Which of its devices.
    """

    name: str
    index: int = 0

    def __str__(self) -> str:
        return f"{self.name}:{self.index}" if self.index else self.name

    def __eq__(self, other: object) -> bool:
        # The dataclass's own would tell a subclass's instance from the same place made by name.
        return isinstance(other, Place) and (self.name, self.index) == (other.name, other.index)

    def __hash__(self) -> int:
        return hash((self.name, self.index))


@dataclass(frozen=True)
class PlaceKind:
    name: str
    framework: str
    devices: Callable[[], Sequence[str]]
    selected_by: str | None


@dataclass(frozen=True)
class Library:
    name: str
    place: str
    version: Callable[[], Version]
    selected_by: str | None


PLACES: dict[str, PlaceKind] = {}
LIBRARIES: dict[str, Library] = {}


def register_place(
    name: str, *, framework: str, devices: Callable[[], Sequence[str]], selected_by: str | None = None
) -> None:
    """Add a device or back end, which kernels and tests then name as their place.

    Args:
        name: For `places`, test ids and the command line.
        framework: The name of the adapter for its arrays: see `register_framework`.
        devices: Returns a description of each device, or raises `Unsupported` with the reason that there is
            none. It is not called until a test needs the place.
        selected_by: An attribute's name. The place then runs the tests that set it to True, and no others.
            The attribute never reaches a kernel.

    Example:
        >>> register_place("acme", framework="acme", devices=list_cards, selected_by="use_acme")
    """
    PLACES[name] = PlaceKind(name, framework, cache(devices), selected_by)


def register_library(
    name: str, *, place: str, version: Callable[[], Version], selected_by: str | None = None
) -> None:
    """Add a library that kernels may need, and whose version `register_kernel` can then limit.

    Args:
        name: For `register_kernel(library=...)`, reports and `--optest-require`.
        place: Where its kernels run.
        version: Returns the loaded library's version as a tuple, or raises `Unsupported` with the reason that
            it cannot be loaded.
        selected_by: The name of an attribute that chooses it (True) or rules it out (False).

    Example:
        >>> register_library("acmeDNN", place="acme", version=lambda: (3, 2), selected_by="use_acmednn")
    """
    LIBRARIES[name] = Library(name, place, version, selected_by)


def place_kind(name: str) -> PlaceKind:
    if name not in PLACES:
        load_extensions()
    if name not in PLACES:
        raise unknown_name("place", name, PLACES)
    return PLACES[name]


def as_place(place: Place | str) -> Place:
    """A place from itself or its name, such as "cuda" or "cuda:1"."""
    if isinstance(place, Place):
        return place
    name, _, index = str(place).partition(":")
    return Place(place_kind(name).name, int(index or 0))


def require_place(place: Place | str) -> Place:
    """The `Place`, if this machine has it. `require_place("cuda")` skips a test where there is no GPU.

    Raises:
        Unsupported: It is missing here. The message gives the reason.
        UsageError: No place of that name is registered.
    """
    place = as_place(place)
    count = len(place_kind(place.name).devices())
    if place.index >= count:
        raise Unsupported(f"Place {place} does not exist: this machine has {count} {place.name} device(s).")
    return place


def selected_place(place: Place, attrs: Mapping[str, object]) -> Place:
    """`place`, unless an attribute selects another that stands in for the CPU."""
    for kind in PLACES.values():
        if kind.selected_by and attrs.get(kind.selected_by) and kind.name != place.name:
            if place.name != "cpu":
                raise UsageError(f"{kind.selected_by}=True chooses {kind.name}, so it cannot run on {place}.")
            return Place(kind.name)
    return place


def selectors() -> set[str]:
    """The attribute names that choose a place or a library, and so never reach a kernel."""
    choices: list[PlaceKind | Library] = [*PLACES.values(), *LIBRARIES.values()]
    return {choice.selected_by for choice in choices if choice.selected_by}


def _cuda_devices() -> Sequence[str]:
    # Importing CuPy takes longer than most tests, and is pointless without a driver.
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise Unsupported("No CUDA device was found: this machine has no NVIDIA driver.") from None
    return get_framework("cupy").devices("cuda")


register_place("cpu", framework="numpy", devices=lambda: get_framework("numpy").devices("cpu"))
register_place("cuda", framework="cupy", devices=_cuda_devices)
