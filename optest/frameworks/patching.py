"""Stands in for a library's functions while a kernel runs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any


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
