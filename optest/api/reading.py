"""A caller's own arrays: their values, their layouts and where they lie."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..calls.call import Call
from ..calls.modules import state_of
from ..calls.signatures import Function, positional_names
from ..checks.gradient import gradients_to_check
from ..frameworks import Array, Device, Framework, framework_of, require_device
from ..frameworks.transfers import settled
from ..inputs.layouts import Layout, layout_of
from ..numerics.arrays import size_of
from ..numerics.errors import UsageError
from .arguments import Arguments, gather

Given = Sequence[Any] | Mapping[str, Any]


class Read(NamedTuple):
    arguments: Arguments
    framework: Framework
    device: Device
    layouts: list[Layout | None]
    marked: list[int]
    """The arrays that the caller has marked as needing a gradient."""

    def layouts_for(self, call: Call) -> list[Layout | None]:
        return self.layouts + [None] * (len(call.args) - len(self.layouts))

    def wanted(self, call: Call) -> list[int]:
        """A module's parameters are marked unless they are frozen, which says nothing of the other inputs."""
        weights = self.arguments.positions(self.arguments.inputs.weights, "")
        frozen = set(weights) - set(self.marked)
        chosen = self.marked if set(self.marked) - set(weights) else gradients_to_check(call, None)
        return [k for k in call.differentiable() if k in chosen and k not in frozen]


def read_inputs(
    op: Function, inputs: Given, attrs: Mapping[str, Any] | None, copy_weights: bool = True
) -> Read:
    """The arrays as they are now. Weights that nothing will change need no copy."""
    if not isinstance(inputs, tuple | list | Mapping):
        raise UsageError(
            f"inputs is a {type(inputs).__name__}, but must be a tuple or a dict: write (x,) for one array."
        )
    if not isinstance(attrs or {}, Mapping):
        raise UsageError(f"attrs is a {type(attrs).__name__}, but must be a dict of keyword arguments.")
    named = inputs if isinstance(inputs, Mapping) else dict(zip(_names(op, len(inputs)), inputs, strict=True))
    given = gather(named, attrs or {}, *state_of(op), by_keyword=isinstance(inputs, Mapping))
    arrays = {k: x for k, x in enumerate(given.args) if x is not None}
    for k, x in arrays.items():
        if what := owner_of(x).peculiarity(x):
            raise UsageError(
                f"The input {given.names[k]} is {what}, which optest cannot copy. "
                "Pass its parts as plain arrays, and build it inside the op."
            )
    framework, device, hosted = _home({given.names[k]: x for k, x in arrays.items()})
    with framework.computing(device):
        # A copy, in case the kernel reaches the caller's arrays some other way.
        shared = () if copy_weights else given.inputs.weights
        copies = {id(x): settled(x, copy=given.names[k] not in shared) for k, x in arrays.items()}
        args = [copies.get(id(x)) for x in given.args]
    restorers = {k: restore for k, x in arrays.items() if (restore := owner_of(x).restorer(x))}
    layouts = [None if x is None else _layout(owner_of(arrays[k]), arrays[k], x) for k, x in enumerate(args)]
    return Read(
        replace(given, args=args, hosted=hosted, restorers=restorers),
        framework,
        device,
        layouts,
        [k for k, x in arrays.items() if owner_of(x).wants_grad(x)],
    )


def _home(arrays: Mapping[str, Array]) -> tuple[Framework, Device, frozenset[str]]:
    """Where the kernel runs, and which arrays it takes on the host beside those of that device."""
    homes = {name: (owner_of(x), owner_of(x).device_of(x)) for name, x in arrays.items()}
    framework, device = max(homes.values(), key=lambda home: home[1].place == "cuda")
    require_device(framework, device)
    others = {name: home for name, home in homes.items() if home != (framework, device)}
    host = framework.name if "cpu" in framework.places else "numpy"
    if any(device.place != "cuda" or (own.name, at.place) != (host, "cpu") for own, at in others.values()):
        listed = " and ".join(sorted({f"{own.name} on {at.place}:{at.number}" for own, at in homes.values()}))
        raise UsageError(f"inputs mixes {listed}. Put all the arrays in one place, or pass some in attrs.")
    return framework, device, frozenset(others)


def owner_of(array: Array) -> Framework:
    owner = framework_of(array)
    assert owner
    return owner


def _layout(framework: Framework, array: Array, values: Array) -> Layout | None:
    layout = (
        layout_of(*framework.layout(array), values.itemsize) if framework.can_view(values.dtype) else None
    )
    # A thin slice of a huge array is not worth that much memory.
    return layout if layout and np.ptp(layout.extent(values.shape)) <= 8 * size_of(values) + 2**20 else None


def _names(op: Function, count: int) -> list[str]:
    names = positional_names(op)
    return [names[k] if k < len(names) else f"input {k}" for k in range(count)]
