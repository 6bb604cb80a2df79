"""Calls the user's functions in the ways that they are written, and says so when one does not fit."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ..frameworks import Array
from ..frameworks.array_tracer import as_traced
from ..numerics.errors import UsageError
from ..numerics.rounding import active_run
from .modules import ModuleFunction, forward_of
from .trees import builder, map_leaves

Function = Callable[..., Any]
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_LEADING = {"backward": ["grad_out"], "double_backward": ["grad_grads", "grad_out"], "canonical": ["out"]}


class Saved:
    """What a forward returns to hand `values` to a backward that has a parameter named `saved`.

    A softmax may return `Saved(y, y)`. Only `outputs` are held against the reference's.
    """

    def __init__(self, outputs: Any, *values: Any) -> None:
        self.outputs, self.values = outputs, values


@dataclass(frozen=True)
class Inputs:
    """The operator's arguments: which are arrays, and how all are passed."""

    names: Sequence[str]
    nesting: Any
    """A tuple with an outline for each name."""
    constants: Mapping[int, Any] = field(default_factory=dict)
    """By position among the flattened arguments."""
    by_keyword: bool = False
    on_request: Sequence[str] = ()
    """The last of the names, which only a function that asks is given: a module's tensors, and `draws`."""
    weights: Sequence[str] = ()
    """Those of them that are a module's parameters."""

    @cached_property
    def _nested(self) -> Callable[[Sequence[Any]], Any]:
        return builder(self.nesting)

    @cached_property
    def passed(self) -> Sequence[str]:
        return self.names[: len(self.names) - len(self.on_request)]

    def call(
        self,
        function: Function,
        role: str,
        lead: Sequence[Any],
        arrays: Sequence[Array],
        keywords: Mapping[str, Any],
    ) -> Any:
        constants = self.constants
        if run := active_run.get():
            constants = {k: run.setting(value) for k, value in constants.items()}
            keywords = {
                name: map_leaves(run.setting, x) if type(x) in (float, tuple) else x
                for name, x in keywords.items()
            }
        values = self._nested([constants.get(k, x) for k, x in enumerate(arrays)])
        named = dict(zip(self.passed, values, strict=False)) if self.by_keyword else {}
        positional = [*lead, *(() if self.by_keyword else values[: len(self.passed)])]
        for keyword, name in self.requests(function, len(lead), keywords).items():
            named[keyword] = values[self.names.index(name)]
        try:
            return as_traced(function)(*positional, **named, **keywords)
        except TypeError:
            if not isinstance(function, ModuleFunction):
                self._require_fit(function, role, positional, {**named, **keywords})
            raise

    def requests(self, function: Function, leading: int, keywords: Collection[str]) -> dict[str, str]:
        """By keyword, what `function` asks for: by name, with `_` for a dot, or the weights in order."""
        if not self.on_request:
            return {}
        if isinstance(function, ModuleFunction):
            return {name: name for name in function.paired.values() if name in self.on_request}
        spare = {n: p for n, p in self._spare_parameters(function, leading).items() if n not in keywords}
        by_name = {keyword: name for name in self.on_request if (keyword := name.replace(".", "_")) in spare}
        unmet = [
            n for n, p in spare.items() if n not in by_name and p.default is p.empty and p.kind in _POSITIONAL
        ]
        weights = [name for name in self.weights if name not in by_name.values()]
        return by_name | (dict(zip(unmet, weights, strict=True)) if len(unmet) == len(weights) else {})

    def asks(self, function: Function, name: str, leading: int, required: bool = False) -> bool:
        """Whether it has a parameter of this name that no input fills."""
        parameter = self._spare_parameters(function, leading).get(name)
        return parameter is not None and (not required or parameter.default is parameter.empty)

    def _spare_parameters(self, function: Function, leading: int) -> dict[str, inspect.Parameter]:
        parameters = parameters_of(function)
        filled = positional_names(function)[: leading + (0 if self.by_keyword else len(self.passed))]
        filled += self.passed if self.by_keyword else ()
        return {name: parameter for name, parameter in parameters.items() if name not in filled}

    def _require_fit(
        self, function: Function, role: str, positional: list[Any], keywords: dict[str, Any]
    ) -> None:
        try:
            signature = inspect.signature(function)
        except (TypeError, ValueError):
            return
        try:
            signature.bind(*positional, **keywords)
        except TypeError as error:
            lead = _LEADING.get(role, [])
            shown = [*lead, *(() if self.by_keyword else self.passed), *(f"{name}=..." for name in keywords)]
            raise UsageError(
                f"The {role} {name_of(function)}{signature} cannot be called as ({', '.join(shown)}): "
                f"{error}. Write it as {role}({', '.join([*lead, '*inputs', '**attrs'])}), "
                "or change inputs and attrs."
            ) from None


def name_of(function: Function) -> str:
    name = getattr(function, "__name__", None)
    if name or not hasattr(function, "func"):
        return name or type(getattr(function, "_orig_mod", function)).__name__
    return name_of(function.func)


def parameters_of(function: Function) -> Mapping[str, inspect.Parameter]:
    with suppress(TypeError, ValueError):
        return inspect.signature(forward_of(function)).parameters
    return {}


def positional_names(function: Function) -> list[str]:
    return [name for name, parameter in parameters_of(function).items() if parameter.kind in _POSITIONAL]
