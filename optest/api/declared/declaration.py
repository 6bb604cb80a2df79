"""Reads a declared class."""

import inspect
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ...calls.contract import Contract
from ...calls.signatures import parameters_of
from ...calls.trees import flatten, named_leaves
from ...frameworks import framework_of, get_framework, places_of
from ...frameworks.torch_modules import is_module_class, module_of
from ...inputs.plan import planned
from ...inputs.space import Space
from ...inputs.tensor import OneOf, Tensor
from ...numerics.dtypes import FLOAT32, MINIFLOATS, as_dtype, is_inexact
from ...numerics.errors import UsageError, tolerated, unknown_name
from ...registry.operators import get_operator
from ...registry.places import Place, as_place
from ..boundary import operator_name
from . import declares_late
from .attributes import DEFAULTS, member, require_meaningful
from .modules import made
from .signatures import named_cases

_SETTLED = ("inputs", "sizes", "attrs", "cases", "dtypes", "places", "framework", "order", "huge")


def is_declared(cls: Any) -> bool:
    """False for an explicit test, and for a base class that leaves the operator to its subclasses."""
    if cls.inputs is None:
        return False
    leaves = flatten(dict(cls.inputs)) if isinstance(cls.inputs, Mapping) else []
    has_op, has_tensors = member(cls, "op") is not None, any(map(_is_tensor, leaves))
    if (has_op or has_tensors) and (not has_tensors or any(map(framework_of, leaves))):
        raise UsageError(
            f'{cls.__name__}.inputs must be a dict of Tensor, such as {{"x": Tensor("rows", "cols")}}.'
        )
    return has_tensors and (has_op or cls.op_type is not None)


def looks_declared(cls: Any) -> bool:
    dicts = [value for value in vars(cls).values() if isinstance(value, dict)]
    has_tests = any(name.startswith("test") for name in dir(cls))
    return ((hasattr(cls, "op") or declares_late(cls)) and not has_tests) or any(
        _is_tensor(item) for value in dicts for item in value.values()
    )


def _is_module(op: Any, space: Space, inputs: Mapping[str, Any]) -> bool:
    """Or makes one."""
    if module_of(op) is not None or is_module_class(op):
        return True
    if "torch" in sys.modules and inspect.isfunction(op):
        with tolerated():
            sizes, attrs = space.resolve(next(planned(space, FLOAT32, 0, False, True)))
            function = op.__get__(object()) if list(parameters_of(op))[:1] == ["self"] else op
            return module_of(made(function, {**attrs, **sizes}, inputs).function) is not None
    return False


def _is_tensor(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) or (isinstance(leaf, OneOf) and any(map(_is_tensor, leaf.values)))


@dataclass(frozen=True)
class Declaration:
    cls: Any
    space: Space
    dtypes: list[np.dtype]
    places: list[Place]
    framework: str
    settled: Mapping[str, Any]
    """The attributes from which the tests were made."""

    @staticmethod
    def of(cls: Any) -> "Declaration":
        require_meaningful(cls)
        dtypes, places = member(cls, "dtypes"), member(cls, "places")
        for name, value in (("dtypes", dtypes), ("places", places)):
            if value is not None and (not isinstance(value, list | tuple) or not value):
                raise UsageError(f"{cls.__name__}.{name} must be a list with something in it, not {value!r}.")
        if member(cls, "order") not in (1, 2):
            raise UsageError(f"{cls.__name__}.order must be 1 or 2.")
        if member(cls, "exhaustive") and all(as_dtype(dtype).itemsize > 2 for dtype in dtypes):
            raise UsageError(f"{cls.__name__} declares exhaustive, which needs a dtype of 16 bits or fewer.")
        leaves = {
            name: x for whole, tree in cls.inputs.items() for name, x in named_leaves(whole, tree).items()
        }
        asked = [name for role in ("op", "reference", "prepare") for name in parameters_of(member(cls, role))]
        space = Space(leaves, member(cls, "sizes") or {}, member(cls, "attrs") or {}, asked)
        op = member(cls, "op")
        framework = member(cls, "framework") or ("torch" if _is_module(op, space, cls.inputs) else "numpy")
        if op is None:
            places = get_operator(cls.op_type).places(space.attrs, places)
        else:
            offered = places_of(framework)
            places = [as_place(place) for place in places or offered]
            for place in places:
                if place.name not in offered:
                    raise unknown_name("place", place.name, offered, f"The framework {framework}")
        declaration = Declaration(
            cls,
            space,
            [as_dtype(dtype) for dtype in dtypes],
            places,
            framework,
            {name: member(cls, name) for name in _SETTLED},
        )
        declaration._require_sound()
        return declaration

    def _require_sound(self) -> None:
        name, cases = self.cls.__name__, self["cases"] or {}
        if not isinstance(cases, Mapping) or not all(isinstance(given, Mapping) for given in cases.values()):
            raise UsageError(f'{name}.cases must be a dict of dicts, such as {{"llama": {{"cols": 4096}}}}.')
        for title, given in cases.items():
            if not isinstance(title, str) or not re.fullmatch(r"[\w.+-]+", title):
                raise UsageError(
                    f"The case {title!r} goes into test ids: name it with letters, digits and _.+-"
                )
            for key, value in given.items():
                if key not in (known := [*self.space.size_names, *self.space.rules]):
                    raise unknown_name("size or attribute", key, known, f"For the case {title}, {name}")
                if key in self.space.size_names and not (isinstance(value, int | np.integer) and value >= 0):
                    raise UsageError(f"The case {title} has {key}={value!r}: a size is a whole number.")
        if self["wrt"] is not None and not self.wrt:
            raise UsageError(
                f"{name}.wrt is empty. If the op has no gradients, set no_need_check_grad = True."
            )
        if self["prepare"] and (self["huge"] or self["exhaustive"]):
            raise UsageError(
                f"{name} has prepare, whose inputs a huge or an exhaustive case would not respect."
            )

    def require_unchanged(self, test: Any) -> None:
        late = [name for name in DEFAULTS if name in vars(test)]
        late += [name for name, value in self.settled.items() if member(self.cls, name) is not value]
        if late:
            raise UsageError(
                f"{self.cls.__name__} sets {late[0]} after its tests were made, which does nothing. "
                "Set it in the class body, or in that of a subclass."
            )

    def __getitem__(self, name: str) -> Any:
        return self._cases if name == "cases" else member(self.cls, name)

    @cached_property
    def _cases(self) -> Any:
        return named_cases(self.cls, self.space, self.dtypes)

    def function(self, name: str, test: Any) -> Any:
        """`test` is the instance that a function with a parameter `self` is bound to."""
        value = self[name]
        bound = inspect.isfunction(value) and list(parameters_of(value))[:1] == ["self"]
        return value.__get__(test) if bound or isinstance(value, staticmethod | classmethod) else value

    @property
    def name(self) -> str:
        op = self["op"].__func__ if isinstance(self["op"], staticmethod | classmethod) else self["op"]
        name = self["op_type"] if op is None else operator_name(op)
        return self.cls.__name__ if name in ("op", "<lambda>") else name

    @property
    def contract(self) -> Contract:
        return self["contract"] or Contract()

    @property
    def wrt(self) -> list[str | int]:
        return [self["wrt"]] if isinstance(self["wrt"], str | int) else list(self["wrt"] or ())

    def no_gradient_reason(self, dtype: np.dtype) -> str | None:
        if self.cls.no_need_check_grad:
            return self.cls.no_grad_reason
        types = [dtype if tensor.dtype is None else tensor.dtype for tensor in self.space.tensors.values()]
        # A module's weights, and what prepare makes, take the dtype under test.
        types += [dtype] if self["prepare"] or self.framework == "torch" else []
        if not any(is_inexact(t) and (t not in MINIFLOATS or self.wrt) for t in types):
            return f"No input has a gradient in {dtype}" + (
                ", unless wrt names it." if dtype in MINIFLOATS else "."
            )
        if (
            self["op"] is not None
            and self["backward"] is None
            and not get_framework(self.framework).differentiates
        ):
            return f"{self.cls.__name__} is forward-only: it declares no backward."
        return None
