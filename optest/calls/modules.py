"""Modules as functions, whose parameters and buffers are inputs like any other."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ..frameworks import Array
from ..frameworks.torch_modules import Attributes, Slots, buffers_by_name, module_of, parameters_by_name
from ..numerics.errors import UsageError
from .trees import flatten


class Scope:
    """Open round a module's forward and its backward."""

    def __init__(self, slots: Slots, remembers: bool) -> None:
        """With `remembers`, the module keeps what it caches from call to call."""
        self._slots, self._remembers = slots, remembers
        self._kept: Attributes = []

    def __call__(self) -> AbstractContextManager[None]:
        return self._slots.borrowed(self._kept if self._remembers else [])

    def keeping_weights(self) -> AbstractContextManager[None]:
        """Round another forward. A checkpoint of the first reads the weights again, and must find its own."""
        return self._slots.keeping_weights()


class ModuleFunction:
    """Calls a module, or its method, with the inputs that `paired` names in the place of its own tensors."""

    def __init__(
        self, target: Any, paired: Mapping[str, str], positional: Sequence[str], is_op: bool
    ) -> None:
        """`positional` names the inputs that are passed by position."""
        self.target, self.paired, self._positional, self._is_op = target, paired, positional, is_op
        self.module = module_of(target)
        self._slots, self._buffers = Slots(self.module), set(buffers_by_name(self.module))
        self.scope = Scope(self._slots, remembers=is_op)
        self.__name__ = type(getattr(self.module, "_orig_mod", self.module)).__name__
        self.__signature__ = inspect.signature(forward_of(target))

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        given, taken = (
            {**dict(zip(self._positional, args, strict=False)), **keywords},
            set(self.paired.values()),
        )
        arrays = [x for x in flatten(list(given.values())) if hasattr(x, "is_floating_point")]
        like = next((x for x in arrays if x.is_floating_point()), arrays[0])
        tensors = {
            name: given[self.paired[name]] if name in self.paired else _like(own, like)
            for name, own in self._slots.own.items()
        }
        self._slots.fill(tensors)
        with nullcontext() if self._is_op else _as_wide_as(like):
            returned = self.target(
                *(x for x, name in zip(args, self._positional, strict=False) if name not in taken),
                **{name: x for name, x in keywords.items() if name not in taken},
            )
        for name, now in self._slots.read().items() if self._buffers else ():
            # `self.count = self.count + 1` changes a buffer as much as `+=` does.
            if name in self._buffers and now is not None and now is not (old := tensors[name]):
                old.copy_(now.detach()) if now.shape == old.shape else None
        return returned


def _as_wide_as(like: Array) -> AbstractContextManager[object]:
    from ..frameworks.torch_widening import as_wide_as

    return as_wide_as(like)


def _like(own: Array, like: Array) -> Array:
    """A tensor that only the reference has, as wide as its inputs."""
    dtype = (like.dtype if like.is_floating_point() else float) if own.is_floating_point() else own.dtype
    return own.detach().to(like.device, dtype, copy=True)


def forward_of(function: Any) -> Any:
    """What has the function's real signature."""
    module = module_of(function)
    return (
        getattr(module, "_orig_mod", module).forward
        if module is not None and module is function
        else function
    )


def state_of(function: Any) -> tuple[dict[str, Array], dict[str, Array]]:
    """Its parameters and its buffers, by name. A plain function has none."""
    module = module_of(function)
    return ({}, {}) if module is None else (parameters_by_name(module), buffers_by_name(module))


def pairing(
    reference: Any, weights: Mapping[str, Array], buffers: Mapping[str, Array], inputs: Mapping[str, Any]
) -> dict[str, str]:
    """For each tensor of a reference module that has one, the op's counterpart: by name, or else in order.

    An op that is a plain function has no `weights`, and may take them as its last `inputs`.
    """
    own, own_buffers = state_of(reference)
    takes = inspect.signature(forward_of(reference)).parameters
    paired = _pairs(own, weights or {name: x for name, x in inputs.items() if name not in takes})
    if weights and len(paired) < max(len(own), len(weights)):
        listed = [", ".join(f"{n}{list(x.shape)}" for n, x in side.items()) for side in (weights, own)]
        raise UsageError(
            f"The op's parameters ({listed[0]}) cannot be paired with the reference's "
            f"({listed[1] or 'none'}), by name or in order. Make the reference a function "
            "that takes them after the inputs."
        )
    grown = {
        name: name for name, x in own_buffers.items() if name in buffers and _has_grown(x, buffers[name])
    }
    return paired | grown | _pairs(own_buffers, buffers)


def _has_grown(own: Array, other: Array) -> bool:
    """Along one axis, as a cache does."""
    return own.ndim == other.ndim and sum(a != b for a, b in zip(own.shape, other.shape, strict=True)) == 1


def _pairs(own: Mapping[str, Array], offered: Mapping[str, Any]) -> dict[str, str]:
    shapes = {name: tuple(x.shape) for name, x in offered.items() if hasattr(x, "shape")}
    paired = {name: name for name, x in own.items() if shapes.get(name) == tuple(x.shape)}
    rest = [name for name in own if name not in paired]
    spare = [name for name in shapes if name not in paired][-len(rest) :]
    in_order = [tuple(own[name].shape) for name in rest] == [shapes[name] for name in spare]
    return paired | dict(zip(rest, spare, strict=True)) if in_order else paired


def differ(first: Array, second: Array) -> bool:
    """By more than the rounding of the coarser of two tensors."""
    if first.shape != second.shape:
        return True
    coarser = min(first, second, key=lambda x: x.itemsize)
    first, second = (x.detach().to(coarser.device, coarser.dtype) for x in (first, second))
    return not first.equal(second) and not first.double().allclose(
        second.double(), 2.0**-20, 0, equal_nan=True
    )
