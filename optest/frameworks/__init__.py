"""One adapter for each array library, imported on first use."""

import sys
from importlib import import_module

from ..errors import Unsupported, unknown_name
from ..extensions import load_extensions
from .base import Array, Device, Framework

__all__ = ["Array", "Device", "Framework", "framework_of", "get_framework", "places_of", "register_framework"]

_BUILT_IN = {"numpy": ("cpu",), "cupy": ("cuda",), "torch": ("cpu", "cuda"), "jax": ("cpu", "cuda")}
_ADAPTERS: dict[str, Framework] = {}


def register_framework(adapter: Framework) -> None:
    """Add an array library. Its name becomes a value for `framework`, and its arrays are recognised."""
    _ADAPTERS[adapter.name] = adapter


def get_framework(name: str) -> Framework:
    if name in _ADAPTERS:
        return _ADAPTERS[name]
    if name in _BUILT_IN:
        try:
            import_module(name)
        except ImportError as error:
            raise Unsupported(f"{name} cannot be imported: {error}.") from None
        adapter = import_module(f".{name}_adapter", __name__).Adapter()
        adapter.places = _BUILT_IN[name]
        register_framework(adapter)
    else:
        load_extensions()
    if name not in _ADAPTERS:
        raise unknown_name("framework", name, dict.fromkeys([*_BUILT_IN, *_ADAPTERS]))
    return _ADAPTERS[name]


def places_of(name: str) -> tuple[str, ...]:
    """Where the framework's arrays can be. A built-in one need not be installed."""
    return _BUILT_IN.get(name) or get_framework(name).places


def framework_of(value: object) -> Framework | None:
    """The adapter that owns `value`, or None if it is not an array. This imports no array library."""
    for adapter in _ADAPTERS.values():
        if adapter.owns(value):
            return adapter
    for name in _BUILT_IN:
        if name not in _ADAPTERS and name in sys.modules and get_framework(name).owns(value):
            return _ADAPTERS[name]
    return None
