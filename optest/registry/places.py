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
    """A registered kind of place, and which of its devices."""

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
    """Add a place whose kernels take the arrays of `framework`.

    `devices` returns a description of each device, or raises `Unsupported` with the reason that there is
    none. A place with `selected_by` runs only the tests whose attributes set that name to True.
    """
    PLACES[name] = PlaceKind(name, framework, cache(devices), selected_by)


def register_library(
    name: str, *, place: str, version: Callable[[], Version], selected_by: str | None = None
) -> None:
    """Add a library that kernels on `place` may need.

    `version` returns the version of the loaded library, or raises `Unsupported` with the reason that it
    cannot be loaded. The attribute `selected_by` chooses it (True) or rules it out (False).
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
    """Return the place if this machine has it; raise `Unsupported` with the reason if not."""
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
