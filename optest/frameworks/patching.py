"""Stands in for a library's functions while a kernel or a reference runs."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from typing import Any

from .base import Array

_PERIODIC = ("sin", "cos", "tan", "exp", "polar")


@contextmanager
def patched(targets: Sequence[tuple[Any, str]], stand_in: Callable[..., Any]) -> Iterator[None]:
    """Route calls of each `(owner, name)` through `stand_in(name, original, *args, **kwargs)`."""
    active = [True]

    def wrap(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            # A module imported meanwhile may keep the wrapper for good.
            return stand_in(name, original, *args, **kwargs) if active else original(*args, **kwargs)

        return wrapper

    saved = [(owner, name, vars(owner).get(name)) for owner, name in targets]
    for owner, name in targets:
        setattr(owner, name, wrap(name, getattr(owner, name)))
    try:
        yield
    finally:
        active.clear()
        for owner, name, original in saved:
            delattr(owner, name) if original is None else setattr(owner, name, original)


def patched_angles(owners: Sequence[Any], change: Callable[[Array], Array]) -> AbstractContextManager[None]:
    def stand_in(name: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        position = 1 if name == "polar" else 0
        dtype = str(getattr(args[position], "dtype", "")) if len(args) > position else ""
        if "complex128" in dtype or ("float64" in dtype and name != "exp"):
            args = (*args[:position], change(args[position]), *args[position + 1 :])
        return original(*args, **kwargs)

    return patched(
        [(owner, name) for owner in owners for name in _PERIODIC if hasattr(owner, name)], stand_in
    )


def looked_up_late(function: Callable[..., Any]) -> Callable[..., Any]:
    """A library's periodic function, in a form that its stand-in reaches. Any other as it is."""
    name, module = getattr(function, "__name__", ""), sys.modules.get(getattr(function, "__module__", ""))
    if name not in _PERIODIC or getattr(module, name, None) is not function:
        return function
    return wraps(function)(lambda *args, **kwargs: getattr(module, name)(*args, **kwargs))
