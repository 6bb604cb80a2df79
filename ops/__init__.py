"""The bundled operators, each a plain function on NumPy or CuPy arrays."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .casting import *  # noqa: F403
    from .conv import *  # noqa: F403
    from .dense import *  # noqa: F403
    from .elementwise import *  # noqa: F403
    from .reshaping import *  # noqa: F403

# The start of a public name, and the family that defines it. Families load on first use.
_FAMILIES = {
    ("conv2d", "depthwise_conv2d"): "conv",
    ("elementwise_", "relu", "Elementwise"): "elementwise",
    ("cast",): "casting",
    ("reshape2", "flatten_"): "reshaping",
    ("fc",): "dense",
}


def __getattr__(name: str) -> Any:
    for prefixes, family in _FAMILIES.items():
        if name.startswith(prefixes) and name != family:
            module = import_module(f".{family}", __name__)
            if name in module.__all__:
                globals()[name] = getattr(module, name)
                return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [name for family in _FAMILIES.values() for name in import_module(f".{family}", __name__).__all__]
