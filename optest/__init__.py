"""Unit tests for numerical operators."""

from importlib import import_module
from typing import Any

# Names load on first use: pytest imports this package for its plugin even in suites that never use it.
_EXPORTS = {
    "contract": ["Contract"],
    "errors": ["Unsupported", "UsageError"],
    "frameworks": ["Device", "Framework", "register_framework"],
    "numerics.dtypes": ["as_dtype"],
    "places": ["Place", "register_library", "register_place", "require_place"],
    "registry": [
        "REQUIRED",
        "ArraySpec",
        "Slot",
        "get_operator",
        "operators",
        "register_kernel",
        "register_operator",
    ],
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f".{_MODULES[name]}", __name__), name)
    return globals()[name]
