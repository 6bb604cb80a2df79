"""Calls the user's functions in the ways that they are written, and says so when one does not fit."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..errors import UsageError
from ..frameworks import Array, Device, Framework, framework_of
from ..frameworks.array_tracer import as_traced
from ..frameworks.transfers import settled
from ..numerics.arrays import widened
from ..numerics.dtypes import as_dtype, is_inexact
from ..results.findings import Fault, Finding
from ..results.records import Record
from .contract import Contract
from .routine import Flat, NewArray, Routine
from .trees import flatten, outline, rebuild

Function = Callable[..., Any]
Specs = Callable[[Sequence[Array]], Any]
"""From the input arrays: an `ArraySpec` for each output."""


class Saved:
    """What a forward returns to hand `values` to a backward that has a parameter named `saved`."""

    def __init__(self, outputs: Any, *values: Any) -> None:
        self.outputs, self.values = outputs, values


@dataclass(frozen=True)
class Inputs:
    """The operator's arguments: which are arrays, and how all are passed."""

    names: Sequence[str]
    nesting: Any
    """A tuple with None for each array or constant, and a list of None for each list of arrays."""
    constants: Mapping[int, Any] = field(default_factory=dict)
    """By position among the flattened arguments."""
    by_keyword: bool = False

    def call(
        self,
        function: Function,
        role: str,
        lead: Sequence[Any],
        arrays: Sequence[Array],
        keywords: Mapping[str, Any],
    ) -> Any:
        values = rebuild(self.nesting, [self.constants.get(k, x) for k, x in enumerate(arrays)])
        named = dict(zip(self.names, values, strict=True)) if self.by_keyword else {}
        positional = [*lead, *(() if self.by_keyword else values)]
        try:
            return as_traced(function)(*positional, **named, **keywords)
        except TypeError:
            self._require_fit(function, role, len(lead), positional, {**named, **keywords})
            raise

    def _require_fit(
        self, function: Function, role: str, leading: int, positional: list[Any], keywords: dict[str, Any]
    ) -> None:
        try:
            signature = inspect.signature(function)
        except (TypeError, ValueError):
            return
        try:
            signature.bind(*positional, **keywords)
        except TypeError as error:
            lead = ["grad_grads", "grad_out"][2 - leading :]
            shown = [*lead, *(() if self.by_keyword else self.names), *(f"{name}=..." for name in keywords)]
            raise UsageError(
                f"The {role} {name_of(function)}{signature} cannot be called as ({', '.join(shown)}): "
                f"{error}. Write it as {role}({', '.join([*lead, '*inputs', '**attrs'])}), "
                "or change inputs and attrs."
            ) from None


def name_of(function: Function) -> str:
    name = getattr(function, "__name__", None)
    return name or (name_of(function.func) if hasattr(function, "func") else type(function).__name__)


def parameters_of(function: Function) -> Mapping[str, inspect.Parameter]:
    with suppress(TypeError, ValueError):
        return inspect.signature(function).parameters
    return {}


class Binding:
    """A forward and its backwards, as functions of flat lists of arrays."""

    def __init__(
        self,
        inputs: Inputs,
        attrs: Mapping[str, Any],
        forward: Function,
        backward: Function | None = None,
        double_backward: Function | None = None,
        *,
        role: str = "op",
        specs: Specs | None = None,
    ) -> None:
        """`specs` describes the buffers of a forward that needs them."""
        self.inputs, self.attrs, self.role, self.specs = inputs, attrs, role, specs
        self.forward, self.backward, self.double_backward = forward, backward, double_backward
        self._outputs: Any = None
        self._varied: Sequence[int] = ()
        self._needs_buffers = role == "op" and self._asks(forward, "out", 0, required=True)
        self._overwrites = False
        self._place: tuple[Framework, Device] | None = None

    def routine(
        self,
        framework: Framework,
        device: Device,
        record: Record,
        contract: Contract,
        same_place: bool = False,
    ) -> Routine:
        """`same_place` requires every result to lie where the inputs do."""
        self._overwrites = bool(set(contract.in_place) - {"grad_out"})
        self._place = (framework, device) if same_place else None
        stated = (self.backward and self._first_order, self.double_backward and self._second_order)
        return Routine(self._flat_forward, framework, device, record, None, stated, self._overwrites)

    def _asks(self, function: Function, name: str, leading: int, required: bool = False) -> bool:
        parameters = parameters_of(function)
        taken = (
            self.inputs.names
            if self.inputs.by_keyword
            else list(parameters)[leading:][: len(self.inputs.names)]
        )
        if name not in parameters or (
            name in taken and parameters[name].kind != inspect.Parameter.KEYWORD_ONLY
        ):
            return False
        return not required or parameters[name].default is inspect.Parameter.empty

    def _run_forward(self, arrays: Sequence[Array], new_array: NewArray) -> Saved:
        keywords = dict(self.attrs)
        buffered = self._needs_buffers and "out" not in keywords
        if buffered:
            if self.specs is None:
                raise UsageError(
                    f"{name_of(self.forward)} writes into out, so give reference= to show its shape."
                )
            specs = self.specs(arrays)
            buffers = [new_array(tuple(s.shape), as_dtype(s.dtype)) for s in specs]
            keywords["out"] = buffers[0] if len(buffers) == 1 else tuple(buffers)
        returned = self.inputs.call(self.forward, self.role, (), arrays, keywords)
        saved = returned if isinstance(returned, Saved) else Saved(returned)
        if buffered:
            saved.outputs = keywords["out"]
        if saved.outputs is None:
            raise UsageError(
                f"The {self.role} {name_of(self.forward)} returned None. Return its outputs, "
                "or give it a parameter named out, with no default, to be handed buffers."
            )
        return saved

    def _flat_forward(self, arrays: Sequence[Array], new_array: NewArray) -> list[Array]:
        outputs = self._run_forward(arrays, new_array).outputs
        self._outputs = outline(outputs)
        return self._arrays(outputs, self.role, self.forward)

    def _arrays(self, returned: Any, role: str, function: Function) -> list[Array]:
        leaves = flatten(returned)
        for leaf in leaves:
            owner = None if leaf is None else framework_of(leaf)
            if (
                leaf is not None
                and owner is None
                and (len(leaves) > 8 or not isinstance(leaf, int | float | complex))
            ):
                what = type(leaf if len(leaves) <= 8 else returned).__name__
                raise UsageError(
                    f"The {role} {name_of(function)} returned a {what}: return an array or a tuple of them."
                )
            if (
                self._place
                and leaf is not None
                and (owner is not self._place[0] or owner.device_of(leaf) != self._place[1])
            ):
                where = owner.device_of(leaf).place if owner else "the host"
                raise Fault(
                    Finding("place", "the kernel", f"returned an array on {where}, not where its inputs are")
                )
        return leaves

    def _first_order(self, outputs: int, wrt: Sequence[int]) -> Flat:
        function = self.backward
        assert function
        wants = {name for name in ("needs_grad", "out", "saved") if self._asks(function, name, 1)}
        needs_buffers = self._asks(function, "grads", 1, required=True)

        def backward(arrays: Sequence[Array], new_array: NewArray) -> list[Array]:
            inputs = arrays[outputs:]
            keywords = dict(self.attrs)
            if wants & {"out", "saved"} or outputs != len(flatten(self._outputs)):
                spare = [x * 1 if self._overwrites and x is not None else x for x in inputs]
                saved = self._run_forward(spare, new_array)
                self._outputs = outline(saved.outputs)
                keywords |= {
                    name: value
                    for name, value in (("out", saved.outputs), ("saved", saved.values))
                    if name in wants
                }
            if "needs_grad" in wants:
                needed = rebuild(self.inputs.nesting, [k in wrt for k in range(len(inputs))])
                keywords["needs_grad"] = tuple(any(flatten(flags)) for flags in needed)
            if needs_buffers:
                floats = [x is not None and is_inexact(as_dtype(x.dtype)) for x in inputs]
                buffers = [
                    new_array(tuple(x.shape), as_dtype(x.dtype)) if f else None
                    for x, f in zip(inputs, floats, strict=True)
                ]
                keywords["grads"] = rebuild(self.inputs.nesting, buffers)
            grad_out = rebuild(self._outputs, arrays[:outputs])
            with self._watching(keywords.get("out") if "out" in wants else None):
                returned = self.inputs.call(function, "backward", [grad_out], inputs, keywords)
            if returned is None and not needs_buffers:
                raise UsageError(
                    f"The backward {name_of(function)} returned None: return a gradient for each input."
                )
            grads = self._gradients(
                keywords["grads"] if needs_buffers else returned, "backward", function, ()
            )
            return [grads[k] for k in wrt]

        self._varied = wrt
        return backward

    @contextmanager
    def _watching(self, outputs: Any) -> Iterator[None]:
        """The forward's outputs belong to its caller. They are copied where they lie, with no wait."""
        owned = [y for y in flatten(outputs) if (owner := framework_of(y)) and owner.has_views]
        kept = [(y, y * 1) for y in owned if hasattr(y, "__mul__") and as_dtype(y.dtype).kind != "c"]
        yield
        if not self._overwrites and any(_differ(settled(y), settled(copy)) for y, copy in kept):
            remedy = "If that is on purpose, hand the backward a copy in optest.Saved."
            raise Fault(
                Finding(
                    "overwritten", "the forward's output", "was overwritten by the backward", remedy=remedy
                )
            )

    def _second_order(self, outputs: int, wrt: Sequence[int]) -> Flat:
        function, varied = self.double_backward, self._varied
        assert function

        def double_backward(arrays: Sequence[Array], new_array: NewArray) -> list[Array]:
            count = len(flatten(self._outputs))
            given, inputs = dict(zip(varied, arrays[:outputs], strict=True)), arrays[outputs + count :]
            grad_grads = rebuild(self.inputs.nesting, [given.get(k) for k in range(len(inputs))])
            lead = [grad_grads, rebuild(self._outputs, arrays[outputs : outputs + count])]
            returned = self.inputs.call(function, "double_backward", lead, inputs, self.attrs)
            grads = self._gradients(returned, "double_backward", function, (self._outputs,))
            # Here None is a gradient of zero, as for the input of a linear operator.
            return [_zeros_like(arrays[outputs + k]) if grads[k] is None else grads[k] for k in wrt]

        return double_backward

    def _gradients(
        self, returned: Any, role: str, function: Function, leading: tuple[Any, ...]
    ) -> list[Array]:
        """One for each flattened argument."""
        names, nesting = (
            [*(["grad_out"] if leading else []), *self.inputs.names],
            (*leading, *self.inputs.nesting),
        )
        if isinstance(returned, Mapping) and set(returned) <= set(names):
            returned = [returned.get(name) for name in names]
        grads = list(returned) if isinstance(returned, tuple | list) else [returned]
        if len(grads) != len(names):
            raise UsageError(
                f"The {role} {name_of(function)} returned {len(grads)} gradient(s) "
                f"for {len(names)} input(s). Return a tuple with one for each of ({', '.join(names)}), "
                "and None for any that has none."
            )
        flat: list[Array] = []
        for name, grad, nest in zip(names, grads, nesting, strict=True):
            count = len(flatten(nest))
            leaves = [None] * count if grad is None else self._arrays(grad, role, function)
            if len(leaves) != count:
                raise UsageError(
                    f"The {role} {name_of(function)} gave {len(leaves)} array(s) for {name}, not {count}."
                )
            flat.extend(leaves)
        return flat


def _differ(first: Array, second: Array) -> bool:
    first, second = widened(first), widened(second)
    return bool(((first != second) & ((first == first) | (second == second))).any())


def _zeros_like(array: Array) -> np.ndarray:
    return np.zeros(tuple(array.shape), as_dtype(array.dtype))
