"""Reads a declared class."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from typing import Any

import numpy as np

from ...calls.call import Call
from ...calls.contract import Contract
from ...calls.signatures import Inputs, name_of, parameters_of
from ...errors import UsageError, unknown_name
from ...frameworks import Array, Device, get_framework, places_of
from ...frameworks.transfers import kept_for
from ...inputs.space import Fill, Space
from ...inputs.tensor import Tensor
from ...numerics.arrays import on_host, repeated
from ...numerics.dtypes import FLOAT8, as_dtype, is_inexact
from ...numerics.tolerances import Tolerance
from ...registry.operators import get_operator
from ...registry.places import Place, as_place
from ...results.records import Record
from ..builders import Arguments, Functions, Registered
from ..explicit.slots import read_arguments

_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(
        ["op", "op_type", "backward", "double_backward", "reference", "inputs", "attrs", "sizes"]
    ),
    **dict.fromkeys(["places", "contract", "out_dtype", "max_ulp", "rtol", "atol"]),
    "framework": "numpy",
    "reference_framework": "numpy",
    "dtypes": ["float32"],
    "order": 1,
    "exhaustive": False,
    "huge": False,
}


def is_declared(cls: Any) -> bool:
    """False for an explicit test, and for a base class that leaves the operator to its subclasses."""
    if cls.inputs is None:
        return False
    values = list(cls.inputs.values()) if isinstance(cls.inputs, Mapping) else []
    has_op = inspect.getattr_static(cls, "op", None) is not None
    if (has_op or any(isinstance(v, Tensor) for v in values)) and not (
        values and all(isinstance(v, Tensor) for v in values)
    ):
        raise UsageError(
            f'{cls.__name__}.inputs must be a dict of Tensor, such as {{"x": Tensor("rows", "cols")}}.'
        )
    return bool(values) and isinstance(values[0], Tensor) and (has_op or cls.op_type is not None)


def looks_declared(cls: Any) -> bool:
    dicts = [value for value in vars(cls).values() if isinstance(value, Mapping)]
    return hasattr(cls, "op") or any(isinstance(item, Tensor) for value in dicts for item in value.values())


@dataclass(frozen=True)
class Declaration:
    cls: Any
    space: Space
    dtypes: list[np.dtype]
    places: list[Place]

    @staticmethod
    def of(cls: Any) -> "Declaration":
        for name in vars(cls):
            near = get_close_matches(name, _DEFAULTS, n=1, cutoff=0.86)
            if (
                near
                and name not in _DEFAULTS
                and not name.startswith(("_", "test"))
                and not any(near[0] in vars(c) for c in cls.__mro__)
            ):
                raise UsageError(
                    f"{cls.__name__} declares {name!r}, which means nothing. Did you mean {near[0]!r}?"
                )
            if isinstance(vars(cls)[name], bool) and name in vars(Contract()):
                raise UsageError(f"{cls.__name__} declares {name}: write contract = Contract({name}=...).")
        dtypes, places, attrs = (_member(cls, name) for name in ("dtypes", "places", "attrs"))
        for name, value in (("dtypes", dtypes), ("places", places)):
            if value is not None and (not isinstance(value, list | tuple) or not value):
                raise UsageError(f"{cls.__name__}.{name} must be a list with something in it, not {value!r}.")
        if _member(cls, "order") not in (1, 2):
            raise UsageError(f"{cls.__name__}.order must be 1 or 2.")
        if _member(cls, "exhaustive") and all(as_dtype(dtype).itemsize > 2 for dtype in dtypes):
            raise UsageError(f"{cls.__name__} declares exhaustive, which needs a dtype of 16 bits or fewer.")
        space = Space(cls.inputs, _member(cls, "sizes") or {}, attrs or {})
        if _member(cls, "op") is None:
            places = get_operator(cls.op_type).places(space.attrs, places)
        else:
            offered = places_of(_member(cls, "framework"))
            places = [as_place(place) for place in places or offered]
            for place in places:
                if place.name not in offered:
                    raise unknown_name(
                        "place", place.name, offered, f"The framework {_member(cls, 'framework')}"
                    )
        return Declaration(cls, space, [as_dtype(dtype) for dtype in dtypes], places)

    def __getitem__(self, name: str) -> Any:
        return _member(self.cls, name)

    @property
    def name(self) -> str:
        op = getattr(self["op"], "__func__", self["op"])
        name = self["op_type"] if op is None else name_of(op)
        return self.cls.__name__ if name in ("op", "<lambda>") else name

    @property
    def contract(self) -> Contract:
        return self["contract"] or Contract()

    def subject(self, test: Any, check: str) -> Functions | Registered:
        """`test` is the instance that a function with a parameter `self` is bound to."""

        def function(name: str) -> Any:
            value = self[name]
            bound = inspect.isfunction(value) and list(parameters_of(value))[:1] == ["self"]
            return value.__get__(test) if bound or isinstance(value, staticmethod | classmethod) else value

        if self["reference"] is None and check == "output":
            raise UsageError(
                f"{self.cls.__name__} needs a reference: "
                f"write def reference(self, {', '.join([*self.space.tensors, *self.space.attrs])})."
            )
        shared = {
            "reference": function("reference"),
            "reference_framework": self["reference_framework"],
            "contract": self.contract,
            "tolerance": Tolerance(
                self["rtol"], self["atol"], max_ulp=self["max_ulp"] if check == "output" else None
            ),
        }
        if self["op"] is None:
            return Registered(operator=get_operator(self["op_type"]), **shared)
        functions = {name: function(name) for name in ("op", "backward", "double_backward")}
        return Functions(**functions, out_dtype=self["out_dtype"], **shared)

    def no_gradient_reason(self, dtype: np.dtype) -> str | None:
        types = [dtype if tensor.dtype is None else tensor.dtype for tensor in self.space.tensors.values()]
        if self.cls.no_need_check_grad:
            return self.cls.no_grad_reason
        if not any(is_inexact(t) and t not in FLOAT8 for t in types):
            return f"No input has a gradient in {dtype}."
        if (
            self["op"] is not None
            and self["backward"] is None
            and not get_framework(self["framework"]).differentiates
        ):
            return f"{self.cls.__name__} is forward-only: it declares no backward."
        return None

    def call(
        self,
        subject: Functions | Registered,
        arrays: Mapping[str, Array],
        attrs: Mapping[str, Any],
        place: Place,
        record: Record,
        seed: int,
    ) -> Call:
        if isinstance(subject, Registered):
            slots = [slot.name for slot in subject.operator.inputs]
            by_slot = (
                arrays
                if set(arrays) & set(slots) or len(arrays) > len(slots)
                else dict(zip(slots, arrays.values(), strict=False))
            )
            arguments = read_arguments(
                subject.operator, {name: on_host(x) for name, x in by_slot.items()}, attrs, False
            )
            return subject.call(arguments, place, record, seed)
        framework = get_framework(self["framework"])
        device = Device(place.name, place.index)
        args = [
            kept_for(framework, device, x, x.shape) if isinstance(x, np.ndarray) else x
            for x in arrays.values()
        ]
        arguments = Arguments(Inputs(list(arrays), (None,) * len(arrays)), args, list(arrays), attrs)
        return subject.call(arguments, framework, device, record, seed)

    def filler(self, place: Place) -> Fill:
        """Makes a large input where the kernel will run, from a stretch of values that is repeated."""
        if self["op"] is None:
            return repeated
        return partial(kept_for, get_framework(self["framework"]), Device(place.name, place.index))


def _member(cls: Any, name: str) -> Any:
    # Statically, so that a plain function does not become a method.
    return inspect.getattr_static(cls, name, _DEFAULTS[name])
