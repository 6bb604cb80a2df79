"""Decides which calls to check. Every call of a watched op comes through here, so each step counts."""

import dataclasses
import random
import sys
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from ...calls.signatures import Function
from ...frameworks import framework_of
from .checker import Checker

MOST_SHAPES = 256
"""A decoder meets a new length at each step. Past this many, only the rate chooses calls."""
MOST_SETTINGS = 8
"""For each set of shapes. A step's number, or a learning rate, is another at each call."""
_SOME_WEIGHTS = 2
"""From each end of a module's. They show that it has been converted, frozen or thawed."""
_SETTINGS = frozenset(
    [bool, int, float, str, type(None), np.bool_, np.int32, np.int64, np.float32, np.float64]
)
_Describe = Callable[[Any], Hashable]


def _of_torch(x: Any) -> Hashable:
    try:
        return x.shape, x.stride(), x.dtype, x.requires_grad, x.get_device()
    except RuntimeError:  # A sparse or a nested one.
        return x.layout, x.dtype


def _of_array(x: Any) -> Hashable:
    return x.shape, getattr(x, "strides", None), x.dtype


def _of_function(f: Any) -> Any:
    return getattr(f, "__code__", None) or getattr(f, "__qualname__", type(f))


_describers: dict[type, _Describe | None] = {}
"""By class. None is for a container."""


def _describer(value: Any) -> _Describe | None:
    if isinstance(value, list | tuple | dict) or (dataclasses.is_dataclass(value) and not callable(value)):
        return None
    if owner := framework_of(value):
        return _of_torch if owner.name == "torch" else _of_array
    if callable(value):
        return _of_function
    # Such as a dtype or a member of an enum. Other objects count by their class alone.
    return str if type(value).__name__ == "dtype" or hasattr(type(value), "__members__") else type


def _describe(values: Iterable[Any], shapes: list[Hashable], settings: list[Hashable]) -> None:
    for value in values:
        kind = type(value)
        if kind in _SETTINGS:
            settings.append(value)
            continue
        try:
            describe = _describers[kind]
        except KeyError:
            describe = _describers[kind] = _describer(value)
        if describe:
            shapes.append(describe(value))
        else:
            items = _items(value)
            shapes.append(len(items))
            _describe(items, shapes, settings)


def _items(container: Any) -> list[Any]:
    if isinstance(container, list | tuple | dict):
        return list(container.values() if isinstance(container, dict) else container)
    return [getattr(container, field.name, None) for field in dataclasses.fields(container)]


class _Signature:
    """One whose backward has never come is due again, after twice as many calls each time."""

    def __init__(self) -> None:
        self.wait, self._gap = 0, 1

    def ask_again(self) -> None:
        self.wait, self._gap = self._gap, 2 * self._gap


def gated(op: Function, checker: Checker, rate: float) -> Function:
    """`op`, with the calls that are due sent to `checker`."""
    seen: dict[Hashable, dict[Hashable, _Signature]] = {}
    module, modules = checker.module, sys.modules
    weights = [] if module is None else list(module.parameters())
    weights = weights[:_SOME_WEIGHTS] + weights[_SOME_WEIGHTS:][-_SOME_WEIGHTS:]
    # One call of each stretch, at random: a fixed stride could pass over one layer at every step.
    rng = random.Random(0)
    owed, due = 0.0, 1 - rng.random()

    def say_compiled() -> None:
        checker.decline("in compiled code")

    # The compiler runs such a function while it traces, and leaves it out of the graph.
    say_compiled._dynamo_marked_constant = True  # type: ignore[attr-defined]

    def watched(*args: Any, **kwargs: Any) -> Any:
        nonlocal owed, due
        torch = modules.get("torch")
        if torch and torch.compiler.is_dynamo_compiling():
            say_compiled()
            return op(*args, **kwargs)
        if checker.is_capturing():
            checker.decline("in a graph capture")
            return op(*args, **kwargs)
        shapes: list[Hashable] = [torch and (torch.is_grad_enabled(), torch._C._is_any_autocast_enabled())]
        settings: list[Hashable] = [module is not None and module.training]
        for weight in weights:
            shapes += weight.dtype, weight.requires_grad
        _describe(args, shapes, settings)
        if kwargs:
            shapes += kwargs
            _describe(kwargs.values(), shapes, settings)
        try:
            known = seen.get(key := tuple(shapes))
        except TypeError:  # Its sizes are symbols.
            checker.decline("in a trace")
            return op(*args, **kwargs)
        signature = known and known.get(tuple(settings))
        if signature:
            is_new = signature.wait == 1
            if signature.wait > 1:
                signature.wait -= 1
        elif known is None:
            if not (is_new := len(seen) < MOST_SHAPES):
                checker.say_once(f"has met {MOST_SHAPES} sets of shapes, and checks others only at its rate")
        elif not (is_new := len(known) < MOST_SETTINGS):
            checker.say_once(f"has met {MOST_SETTINGS} sets of settings, and checks others only at its rate")
        if not is_new:
            owed += rate
            if owed < due:
                return op(*args, **kwargs)
        if not checker.can_check(args, kwargs):
            owed = min(owed, due)
            return op(*args, **kwargs)
        if not is_new:
            owed, due = owed - 1, 1 - rng.random()
            return checker.call(args, kwargs, False, lambda: None)
        signature = seen.setdefault(key, {}).setdefault(tuple(settings), _Signature())
        signature.wait = 0
        return checker.call(args, kwargs, True, signature.ask_again)

    return watched
