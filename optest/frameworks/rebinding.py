"""Copies a user's function with the library functions that it names wrapped. Nothing shared changes."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

Wrap = Callable[[Any], Any]
_LIBRARIES = ("numpy", "scipy", "cupy", "cupyx")
_LEFT_ALONE = {"optest", "ml_dtypes", "torch", "jax", *sys.stdlib_module_names}


def rebound(value: Any, wrap: Wrap) -> Any:
    """`value` as a traced function should see it, whether it got it by `import`, `from` or a closure."""
    kind = type(value)
    if kind is MethodType and type(value.__func__) is FunctionType:
        return MethodType(rebound(value.__func__, wrap), value.__self__)
    if kind is partial:
        return partial(rebound(value.func, wrap), *value.args, **value.keywords)
    if issubclass(kind, ModuleType):
        return value if value.__name__.partition(".")[0] in _LEFT_ALONE else _Module(value, wrap)
    if not callable(value) or issubclass(kind, type):
        return value
    package = (getattr(value, "__module__", None) or kind.__module__).partition(".")[0]
    if package in _LIBRARIES or kind.__module__.partition(".")[0] in _LIBRARIES:
        return wrap(value)
    return _copy(value, wrap) if kind is FunctionType and package not in _LEFT_ALONE else value


def _copy(function: FunctionType, wrap: Wrap) -> Callable[..., Any]:
    # Only once it is called, since a function may refer to itself.
    def copy(*args: Any, **kwargs: Any) -> Any:
        cells = tuple(_cell(cell, wrap) for cell in function.__closure__ or ())
        names = _Globals(function.__globals__, wrap)
        made = FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
        made.__kwdefaults__ = function.__kwdefaults__
        return made(*args, **kwargs)

    vars(copy).update(vars(function))
    return copy


def _cell(cell: CellType, wrap: Wrap) -> CellType:
    with suppress(ValueError):  # An empty cell.
        if (other := rebound(cell.cell_contents, wrap)) is not cell.cell_contents:
            return CellType(other)
    return cell


class _Globals(dict[str, Any]):
    def __init__(self, original: dict[str, Any], wrap: Wrap) -> None:
        # The interpreter reads these without asking `__missing__`.
        super().__init__(
            {name: original[name] for name in ("__builtins__", "__name__", "__package__") if name in original}
        )
        self._original, self._wrap = original, wrap

    def __missing__(self, name: str) -> Any:
        return self.setdefault(name, rebound(self._original[name], self._wrap))


class _Module:
    def __init__(self, module: ModuleType, wrap: Wrap) -> None:
        self._module, self._wrap = module, wrap

    def __getattr__(self, name: str) -> Any:
        return rebound(getattr(self._module, name), self._wrap)
