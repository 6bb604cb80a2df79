"""One adapter for each array library, imported on first use."""

import re
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any

from ..numerics.arrays import namespace
from ..numerics.errors import Unsupported, unknown_name
from .base import Array, Device, Framework
from .extensions import load_extensions

__all__ = [
    "Array",
    "Device",
    "Framework",
    "framework_of",
    "get_framework",
    "nearest_device",
    "places_of",
    "register_framework",
    "require_device",
]

_BUILT_IN = {"numpy": ("cpu",), "cupy": ("cuda",), "torch": ("cpu", "cuda"), "jax": ("cpu", "cuda")}
_OLDEST = {"cupy": (14, 0), "torch": (2, 9), "jax": (0, 8)}
"""The first releases that have all that the adapters call."""
_IS_ROCM: dict[str, Callable[[Any], bool]] = {
    "torch": lambda modules: bool(modules["torch"].version.hip),
    "cupy": lambda modules: modules["cupy"].cuda.runtime.is_hip,
    "jax": lambda modules: any(name.startswith("jax_rocm") for name in list(modules)),
}
_ADAPTERS: dict[str, Framework] = {}


def register_framework(adapter: Framework) -> None:
    """Add an array library. Its name becomes a value for `framework`, and its arrays are recognised.

    Args:
        adapter: An instance of your subclass of `Framework`. No two adapters may own one type of array.
    """
    _ADAPTERS[adapter.name] = adapter


def get_framework(name: str) -> Framework:
    if name in _ADAPTERS:
        return _ADAPTERS[name]
    if name in _BUILT_IN:
        try:
            version = import_module(name).__version__
        except ImportError as error:
            raise Unsupported(f"{name} cannot be imported: {error}.") from None
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST.get(name, ()):
            oldest = ".".join(map(str, _OLDEST[name]))
            raise Unsupported(f"optest needs {name} {oldest} or later, but this is {version}: upgrade it.")
        adapter = import_module(f".{name}_adapter", __name__).Adapter()
        adapter.places = _BUILT_IN[name]
        register_framework(adapter)
    else:
        load_extensions()
    if name not in _ADAPTERS:
        raise unknown_name("framework", name, dict.fromkeys([*_BUILT_IN, *_ADAPTERS]))
    return _ADAPTERS[name]


def nearest_device(framework: Framework, device: Device) -> Device:
    """`device` if this framework can use it, so that little has to travel, and otherwise its first."""
    with suppress(Unsupported):
        if device.place in framework.places and device.number < len(framework.devices(device.place)):
            return device
    return Device(framework.places[0])


def require_device(framework: Framework, device: Device) -> None:
    """Raise `Unsupported` with the reason, if the framework cannot be tested there."""
    if device.place not in framework.places:
        places = " and ".join(framework.places)
        raise Unsupported(f"optest takes {framework.name} arrays on {places}, not on {device.place}.")
    if device.place == "cuda" and framework.name in _IS_ROCM and _IS_ROCM[framework.name](sys.modules):
        raise Unsupported(f"This {framework.name} is built for ROCm. optest supports only NVIDIA GPUs.")
    if device.number >= len(framework.devices(device.place)):
        raise Unsupported(f"Place {device.place}:{device.number} does not exist on this machine.")


def places_of(name: str) -> tuple[str, ...]:
    """Where the framework's arrays can be. A built-in one need not be installed."""
    return _BUILT_IN.get(name) or get_framework(name).places


def framework_of(value: object) -> Framework | None:
    """The adapter that owns `value`, or None if it is not an array. This imports no array library."""
    for adapter in _ADAPTERS.values():
        if adapter.owns(value):
            return adapter
    # By its class, so that a library which is merely loaded need not be one that optest supports.
    name = namespace(value).__name__.partition(".")[0]
    return _ADAPTERS[name] if name not in _ADAPTERS and get_framework(name).owns(value) else None
