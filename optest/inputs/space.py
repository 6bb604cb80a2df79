"""All the inputs that a declaration allows, and how one choice among them becomes arrays."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from ..numerics.arrays import PERIOD, Array, repeated, with_ending
from ..numerics.errors import UsageError, unknown_name
from .recipes import TIED, Domain, draw
from .tensor import Between, Bound, OneOf, Size, Tensor

MAX_ELEMENTS = 2**31
"""In one generated input."""
_DRAWN_WHOLE = 2**21
"""A larger input repeats a stretch of its values, since drawing them all would take longer than its check."""

Fill = Callable[[np.ndarray, Sequence[int]], Array]
"""From a flat pattern and a shape to an array that repeats the pattern."""


@dataclass(frozen=True)
class Draft:
    """One choice from a space. It is small, and simple to vary."""

    sizes: Mapping[str, int]
    recipes: Mapping[str, str] = field(default_factory=dict)
    """By input; "normal" for those left out."""
    attrs: Mapping[str, Any] = field(default_factory=dict)
    """The sampled ones, and the inputs that are."""
    collapsed: Mapping[str, tuple[bool, ...]] = field(default_factory=dict)
    """For a broadcast input, the axes that have length 1."""
    seed: int = 0
    thorough: bool = True
    """Whether it also gets the hazards that do not depend on values."""
    typical: bool = False
    """And those that depend on neither values nor sizes."""
    hurried: bool = False
    """It gets none of them, and is judged only for gross faults."""


@dataclass(frozen=True)
class Space:
    leaves: Mapping[str, Any]
    """The inputs, flattened: each a `Tensor`, or whatever an attribute may be."""
    sizes: Mapping[str, Any]
    attrs: Mapping[str, Any]
    asked: Sequence[str] = ()
    """The parameters of the class's own functions, some of which may be sizes."""

    def __post_init__(self) -> None:
        if both := set(self.leaves) & set(self.attrs):
            raise UsageError(f"{min(both)} is in both inputs and attrs: keep one.")
        for name, rule in self.sizes.items():
            if not isinstance(rule, Size | OneOf | int) and not callable(rule):
                raise UsageError(
                    f"sizes[{name!r}] is {rule!r}: write a number, Size(...), OneOf(...) or a function."
                )
            if name not in self.size_names:
                raise unknown_name("size", name, self.size_names, "This declaration's inputs")
        for name, tensor in self._alternatives:
            for bound in (tensor.low, tensor.high):
                if isinstance(bound, str) and bound not in [*self.sizes, *self._dims]:
                    raise unknown_name("size", bound, self._dims, f"The bound of {name}")

    @cached_property
    def _alternatives(self) -> list[tuple[str, Tensor]]:
        options = (
            (n, x)
            for n, leaf in self.leaves.items()
            for x in (leaf.values if isinstance(leaf, OneOf) else [leaf])
        )
        return [(name, option) for name, option in options if isinstance(option, Tensor)]

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """The inputs that are, or may be, arrays."""
        first = dict(reversed(self._alternatives))
        return {name: first[name] for name in self.leaves if name in first}

    @cached_property
    def rules(self) -> dict[str, Any]:
        """The attributes, and the inputs that are chosen as attributes are."""
        return {**self.attrs, **{name: x for name, x in self.leaves.items() if not isinstance(x, Tensor)}}

    @cached_property
    def _dims(self) -> list[str]:
        return list(dict.fromkeys(d for _, t in self._alternatives for d in t.dims if isinstance(d, str)))

    @cached_property
    def size_names(self) -> list[str]:
        bounds = [bound for _, tensor in self._alternatives for bound in (tensor.low, tensor.high)]
        names = [*self._dims, *(bound for bound in bounds if isinstance(bound, str))]
        names += [
            name for rule in (*self.sizes.values(), *bounds) if callable(rule) for name in _parameters(rule)
        ]
        names += [
            name
            for rule in self.rules.values()
            if callable(rule)
            for name in _parameters(rule)
            if name in self.sizes
        ]
        return list(dict.fromkeys([*names, *(name for name in self.asked if name in self.sizes)]))

    @cached_property
    def free(self) -> dict[str, Size | OneOf]:
        """The sizes that vary on their own."""
        rules = {
            name: self.sizes.get(name, Size())
            for name in self.size_names
            if name not in self.rules or name in [*self._dims, *self.sizes]
        }
        return {name: rule for name, rule in rules.items() if isinstance(rule, Size | OneOf)}

    @cached_property
    def sampled(self) -> dict[str, OneOf | Between]:
        return {name: rule for name, rule in self.rules.items() if isinstance(rule, OneOf | Between)}

    def resolve(self, draft: Draft) -> tuple[dict[str, Any], dict[str, Any]]:
        """Every size and every attribute, derived ones included."""
        attrs = {**self.rules, **draft.attrs}
        sizes = {**{name: rule for name, rule in self.sizes.items() if isinstance(rule, int)}, **draft.sizes}
        pending = {name: rule for name, rule in self.sizes.items() if callable(rule) and name not in sizes}
        while pending:
            known = {**attrs, **sizes}
            ready = [name for name, rule in pending.items() if set(_parameters(rule)) <= set(known)]
            if not ready:
                raise UsageError(f"The sizes {', '.join(pending)} are derived from one another.")
            sizes |= {name: int(_apply(pending.pop(name), known)) for name in ready}
        for name, rule in attrs.items():
            # Any other function is the attribute's own value, such as an activation.
            if inspect.isfunction(rule) and _parameters(rule) and set(_parameters(rule)) <= set(sizes):
                attrs[name] = _apply(rule, sizes)
        return sizes, attrs

    def chosen(self, draft: Draft) -> dict[str, Tensor]:
        leaves = ((name, draft.attrs.get(name, leaf)) for name, leaf in self.leaves.items())
        return {name: leaf for name, leaf in leaves if isinstance(leaf, Tensor)}

    def shapes(self, draft: Draft) -> dict[str, tuple[int, ...]]:
        sizes, shapes = self.resolve(draft)[0], {}
        for name, tensor in self.chosen(draft).items():
            shape = [sizes[dim] if isinstance(dim, str) else dim for dim in tensor.dims]
            ones = (*(draft.collapsed.get(name, ()) if tensor.broadcast else ()), *[False] * len(shape))[
                : len(shape)
            ]
            dropped = (*ones, False).index(False) if draft.seed % 2 else 0
            shapes[name] = tuple(1 if one else size for size, one in zip(shape, ones, strict=True))[dropped:]
        return shapes

    def elements(self, draft: Draft) -> int:
        """In the largest input; negative if a derived size is."""
        shapes = self.shapes(draft).values()
        return (
            -1
            if any(size < 0 for shape in shapes for size in shape)
            else max(map(math.prod, shapes), default=0)
        )

    def realise(
        self, draft: Draft, dtype: np.dtype, fill: Fill = repeated
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Each of the flattened inputs, and the attributes."""
        (sizes, settings), tensors, arrays = self.resolve(draft), self.chosen(draft), {}
        known = {**settings, **sizes}
        for k, (name, shape) in enumerate(self.shapes(draft).items()):
            tensor, recipe = tensors[name], draft.recipes.get(name, "normal")
            domain = Domain(_bound(tensor.low, known, -math.inf), _bound(tensor.high, known, math.inf))
            if (
                tensor.dtype is not None
                and tensor.dtype.kind in "iu"
                and recipe not in (*TIED, "domain edges")
            ):
                recipe = "normal"  # Positions and counts beside floats are never huge.
            own, rng = dtype if tensor.dtype is None else tensor.dtype, np.random.default_rng([draft.seed, k])
            own_fill = repeated if tensor.place else fill
            arrays[name] = filled(name, partial(draw, recipe, rng, dtype=own, domain=domain), shape, own_fill)
        leaves = {name: arrays[name] if name in arrays else settings[name] for name in self.leaves}
        return leaves, {name: settings[name] for name in self.attrs}


def filled(
    name: str, draw_values: Callable[[tuple[int, ...]], np.ndarray], shape: tuple[int, ...], fill: Fill
) -> Array:
    if math.prod(shape) > MAX_ELEMENTS:
        raise UsageError(
            f"The input {name} would have shape {shape}, over the limit of {MAX_ELEMENTS:,} "
            "elements. Declare smaller sizes, and huge = True for a case past 2^31 elements."
        )
    return draw_values(shape) if math.prod(shape) <= _DRAWN_WHOLE else _large(draw_values, shape, fill)


def _large(draw_values: Callable[[tuple[int, ...]], np.ndarray], shape: tuple[int, ...], fill: Fill) -> Array:
    """It ends with the last row that was drawn, where the special values of a tail are."""
    width = min(shape[-1], PERIOD)
    rows = draw_values((PERIOD // width + 2, width))
    return with_ending(fill(rows.reshape(-1)[:PERIOD], shape), rows[-1])


def _parameters(function: Any) -> list[str]:
    if not inspect.isfunction(function):
        return []
    required = function.__code__.co_argcount - len(function.__defaults__ or ())
    return list(function.__code__.co_varnames[:required])


def _apply(function: Any, known: Mapping[str, Any]) -> Any:
    return function(*(known[name] for name in _parameters(function)))


def _bound(bound: Bound, known: Mapping[str, Any], default: float) -> float:
    if isinstance(bound, str):
        return known[bound]
    return default if bound is None else _apply(bound, known) if callable(bound) else bound
