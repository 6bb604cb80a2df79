"""A program's function or module, made fit to be called many times with the same arguments."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

from ...calls.signatures import Function, Saved, parameters_of
from ...calls.trees import flatten, map_leaves, rebuild
from ...frameworks import Array, framework_of
from ...frameworks.array_tracer import as_traced
from ...frameworks.torch_modules import module_of, set_modes
from ...frameworks.torch_programs import autocast, copied
from ...numerics.errors import tolerated
from ..boundary import operator_name

_Parameter = inspect.Parameter
_PLAIN = (bool, int, float, complex, str, bytes, type(None), Saved)


@dataclass
class Adapted:
    """Objects such as caches pass through: each call gets its own copy, and those it returns are left out."""

    target: Function
    names: Sequence[str] | None = None
    """Of the inputs, which all come by position. None leaves the target's own signature."""
    keywords: Collection[str] = ()
    """Those that the target takes by keyword."""
    cloned: Collection[str] = ()
    """Those that it may overwrite, and so gets a copy of."""
    absent: Sequence[bool] = ()
    """For each output, whether to leave it out."""
    is_reference: bool = False
    autocast: tuple[str, str] | None = None
    """The place and the type."""
    modes: Mapping[str, bool] = field(default_factory=dict)
    """Those to put a module and its submodules in."""
    unjudged: set[str] = field(default_factory=set, init=False)
    """The classes of the objects with tensors in them that have passed through."""

    def __post_init__(self) -> None:
        # So it counts as a method of the module, whose tensors are then inputs.
        self.__self__ = module_of(self.target)
        self.__name__ = operator_name(self.target if self.__self__ is None else self.__self__)
        own = list(parameters_of(self.target).values())
        if self.names is not None:
            filled = len(self.names) - len(self.keywords)
            rest = [p for p in own[filled:] if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
            own = [_Parameter(name, _Parameter.POSITIONAL_OR_KEYWORD) for name in self.names]
            own += [p for p in rest if p.name not in self.names]
        self.__signature__ = inspect.Signature(own)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = with_copied_objects((args, kwargs), self._change(args), self.unjudged)
        if self.names is not None:
            given = {
                name: map_leaves(_clone, x) if name in self.cloned else x
                for name, x in zip(self.names, args, strict=True)
            }
            kwargs = {name: given.pop(name) for name in self.keywords} | kwargs
            args = tuple(given.values())
        if self.__self__ is not None:
            set_modes(self.__self__, self.modes)  # Undone with the rest of its attributes.
        with autocast(*self.autocast) if self.autocast else nullcontext():
            returned = as_traced(self.target)(*args, **kwargs)
        leaves = flatten(returned)
        if not any(map(framework_of, leaves)):
            return returned
        self.unjudged.update(type(y).__name__ for y in leaves if is_object(y))
        absent = self.absent if len(self.absent) == len(leaves) else [False] * len(leaves)
        kept = [None if gone or is_object(y) else y for y, gone in zip(leaves, absent, strict=True)]
        return returned if all(a is b for a, b in zip(kept, leaves, strict=True)) else rebuild(returned, kept)

    def notes(self) -> list[str]:
        return [f"Not checked: what is left in the {name}." for name in sorted(self.unjudged)]

    def _change(self, args: Sequence[Any]) -> Callable[[Array], Array]:
        """The tensors in an object are as wide as the reference's other inputs."""
        module = self.__self__ if self.is_reference else None
        arrays = [*flatten(args), *(module.parameters() if module is not None else ())]
        floats = (x for x in arrays if hasattr(x, "is_floating_point") and x.is_floating_point())
        like = next(floats, None) if self.is_reference else None
        if like is None:
            return detached_copy
        return lambda x: x.detach().to(like.dtype if x.is_floating_point() else x.dtype, copy=True)


def is_object(value: Any) -> bool:
    """Neither an array nor a plain value."""
    return not isinstance(value, _PLAIN) and not framework_of(value)


def with_copied_objects(tree: Any, change: Callable[[Array], Array], holders: set[str]) -> Any:
    """`holders` gains the classes of those that hold tensors. What cannot be copied is shared."""
    leaves = flatten(tree)
    # A bare object is a marker, known by its identity.
    stateful = (x for x in leaves if is_object(x) and (not callable(x) or module_of(x) is x))
    objects = {id(x): x for x in stateful if type(x) is not object}

    def copy_of(value: Any) -> Any:
        def noting(tensor: Array) -> Array:
            holders.add(type(value).__name__)
            return change(tensor)

        with tolerated():
            return value.clone_state() if hasattr(value, "clone_state") else copied(value, noting)
        return value

    copies = {key: copy_of(value) for key, value in objects.items()}
    return rebuild(tree, [copies.get(id(x), x) for x in leaves]) if copies else tree


def detached_copy(tensor: Array) -> Array:
    return tensor.detach().clone()


def _clone(value: Any) -> Any:
    return value.clone() if hasattr(value, "clone") else value
