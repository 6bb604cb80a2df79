"""A `torch.nn.Module` with other tensors in the place of its own. torch is not imported here."""

import copy
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..numerics.errors import UsageError
from .base import Array
from .compilers import is_compiled
from .locks import borrowing

Attributes = list[tuple[Any, dict[str, Any]]]
"""The attributes of a module and of each submodule."""
_TABLES = ("_parameters", "_buffers")
_COMPILED = "_orig_mod."
"""What `torch.compile` puts into the names of a module's tensors."""


def module_of(function: Any) -> Any:
    """The module that `function` is, or is a method of. Otherwise None."""
    if (torch := sys.modules.get("torch")) is None:
        return None
    return next(
        (m for m in (function, getattr(function, "__self__", 0)) if isinstance(m, torch.nn.Module)), None
    )


def is_module_class(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, type) and issubclass(value, torch.nn.Module)


def parameters_by_name(module: Any) -> dict[str, Array]:
    with borrowing:
        parameters = {name.replace(_COMPILED, ""): x for name, x in module.named_parameters()}
    torch = sys.modules["torch"]
    if any(map(torch.nn.parameter.is_lazy, parameters.values())):
        raise UsageError(f"{type(module).__name__} is lazy, and has no weights yet: call it once first.")
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise UsageError("A TorchScript module's weights cannot be replaced: call it from a plain function.")
    return parameters


def buffers_by_name(module: Any) -> dict[str, Array]:
    with borrowing:
        return {name.replace(_COMPILED, ""): x for name, x in module.named_buffers()}


def is_saved(module: Any, buffer: str) -> bool:
    """Whether it is state, which a checkpoint holds, and not a constant that the constructor works out."""
    return buffer in {name.replace(_COMPILED, "") for name in module.state_dict(keep_vars=True)}


def submodules_by_name(module: Any) -> dict[str, Any]:
    """Without the module itself. A shared one has each of its names.

    Of a compiled module and the one that it wraps, the name is the first's.
    """
    found: dict[str, Any] = {}
    for name, part in module.named_modules(remove_duplicate=False):
        found.setdefault(f"{name}.".replace(_COMPILED, "")[:-1], part)
    del found[""]
    return found


def takes_hooks(module: Any) -> bool:
    return not isinstance(module, sys.modules["torch"].jit.ScriptModule)


def runs_compiled(module: Any) -> bool:
    return is_compiled(module) or is_compiled(module.forward)


def with_forward(module: Any, forward: Callable[..., Any]) -> Any:
    """A module with the same state, hooks and names, and another forward. A copy of it has the old one."""
    members = {
        "__reduce_ex__": lambda *_: (operator.getitem, ([module], 0)),
        "__copy__": lambda _: copy.copy(module),
        "__deepcopy__": lambda _, memo: copy.deepcopy(module, memo),
        "__module__": type(module).__module__,
    }
    kind: Any = type(type(module).__name__, (type(module),), members)
    twin = object.__new__(kind)

    def get(own: Any) -> Any:
        # A slice of a Sequential is of this class too, and so is a replica.
        return forward if own is twin else vars(own).get("forward") or super(kind, own).forward

    def put(own: Any, other: Callable[..., Any]) -> None:
        nonlocal forward
        if own is twin:
            forward = other
        else:
            vars(own)["forward"] = other

    # A property, since a module may have been given a forward of its own. A base class may wrap a member.
    kind.forward = property(get, put)
    object.__setattr__(twin, "__dict__", vars(module))
    return twin


def modes_of(module: Any) -> dict[str, bool]:
    """Whether it is training, by the name "", and each submodule that differs from its parent."""
    modes = {"": module.training} | {name: part.training for name, part in submodules_by_name(module).items()}
    return {name: mode for name, mode in modes.items() if not name or mode != modes[name.rpartition(".")[0]]}


def set_modes(module: Any, modes: Mapping[str, bool]) -> None:
    """Not by `train`, with which some modules merge their weights."""
    parts = {"": module} | (submodules_by_name(module) if len(modes) > 1 else {})
    for name, mode in modes.items():
        for part in parts[name].modules() if name in parts else ():
            vars(part)["training"] = mode


@contextmanager
def own_attributes(module: Any, copy_of: Callable[[Any], Any]) -> Iterator[None]:
    """Meanwhile a module and its submodules have a copy of what they keep beside weights and hooks."""
    usual = vars(sys.modules["torch"].nn.Module())
    with Slots(module).borrowed([]):
        for owner in module.modules():
            vars(owner).update({name: copy_of(x) for name, x in vars(owner).items() if name not in usual})
        yield


class Slots:
    """The places that hold each of a module's parameters and buffers. A tied weight has several."""

    def __init__(self, module: Any) -> None:
        with borrowing:
            self._find(module)

    def _find(self, module: Any) -> None:
        self._modules = list(module.modules())
        self.own = parameters_by_name(module) | buffers_by_name(module)
        names = {id(x): name for name, x in self.own.items()}
        self._places = [
            (names[id(x)], owner, table, key)
            for owner in self._modules
            for table in _TABLES
            for key, x in getattr(owner, table).items()
            if x is not None
        ]

    def fill(self, tensors: Mapping[str, Array]) -> None:
        for name, owner, table, key in self._places:
            getattr(owner, table)[key] = tensor = tensors[name]
            # Such as a quantised weight's scale. A kernel may add to one, as to a `main_grad`.
            for attribute, x in vars(self.own[name]).items():
                if attribute not in vars(tensor) and not attribute.startswith("_"):
                    setattr(tensor, attribute, x.detach().clone() if hasattr(x, "detach") else x)

    def read(self) -> dict[str, Array]:
        return {name: getattr(owner, table).get(key) for name, owner, table, key in self._places}

    @contextmanager
    def keeping_weights(self) -> Iterator[None]:
        before = [(owner, dict(owner._parameters)) for owner in self._modules]
        yield
        for owner, weights in before:
            owner._parameters.update(weights)

    @contextmanager
    def borrowed(self, kept: Attributes) -> Iterator[None]:
        """Meanwhile the modules have the `kept` attributes, which then hold whatever they have set."""
        with borrowing:
            yield from self._borrowed(kept)

    def _borrowed(self, kept: Attributes) -> Iterator[None]:
        before = [(owner, dict(vars(owner))) for owner in self._modules]
        _assign(kept or before)
        for owner in self._modules:
            vars(owner).update({table: dict(getattr(owner, table)) for table in _TABLES})
        try:
            yield
        finally:
            self.fill(self.own)
            kept[:] = [(owner, dict(vars(owner))) for owner in self._modules]
            _assign(before)


def _assign(attributes: Attributes) -> None:
    for owner, values in attributes:
        owner.__dict__.clear()
        owner.__dict__.update(values)
