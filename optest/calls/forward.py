"""An op or a reference as a function from a flat list of arrays to a flat list of results."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..frameworks import Array, Device, Framework, framework_of
from ..frameworks.seeding import seeded
from ..frameworks.transfers import handed_to, settled
from ..numerics.arrays import cast, dtype_of
from ..numerics.dtypes import as_dtype, is_inexact, with_precision
from ..numerics.errors import UsageError
from ..results.findings import Fault, Finding
from .routine import NewArray
from .signatures import Function, Inputs, Saved, name_of
from .trees import flatten, outline, paths

Specs = Callable[[Sequence[Array]], Any]
"""From the input arrays: an `ArraySpec` for each output."""
_MOST_NUMBERS = 8
"""A longer tuple of numbers is an array that was never made one."""


class Written(NamedTuple):
    """The inputs whose new values are results. Each is known by its flat position."""

    changed: Mapping[int, str] = {}
    """With their names. They follow the outputs."""
    stand_ins: Sequence[int] = ()
    """They follow the outputs of an op that does not return them, beside a reference that does."""
    returned: int = 0
    """How many arrays the reference returns."""
    returns_nothing: bool = False
    """The reference does, so an op that hands back its own inputs has no outputs either."""


@dataclass
class Forward:
    inputs: Inputs
    attrs: Mapping[str, Any]
    function: Function
    role: str
    framework: Framework
    device: Device
    specs: Specs | None = None
    """Describes the buffers of a forward that needs them."""
    written: Callable[[], Written] = Written
    canonical: Callable[[Any, Sequence[Array]], Any] | None = None
    """From the outputs and the inputs, to what is compared in the outputs' place."""
    seed: int | None = None
    """For a random function."""
    restorers: Mapping[int, Callable[[Array], Array]] = field(default_factory=dict)
    """Give an input back what a copy of its values has lost, such as its sharding."""
    same_place: bool = False
    """Every result must lie where the inputs do."""
    overwrites: bool = False
    like: np.dtype | None = None
    """The type of the first float input, as it was given."""
    outputs: Any = field(default=None, init=False)
    """The outline of the latest results."""
    _labels: Sequence[str] = field(default=(), init=False)

    def flat(self, arrays: Sequence[Array], new_array: NewArray) -> list[Array]:
        return self.arrays(self.run(arrays, new_array)[1], self.role, self.function)

    def run(self, arrays: Sequence[Array], new_array: NewArray) -> tuple[Saved, Any]:
        """What it returned, and its results: the outputs as they are compared, and what it wrote."""
        written = self.written()
        spared = self.canonical and self.overwrites
        given = [x if x is None else cast(x, dtype_of(x), copy=True) for x in arrays] if spared else arrays
        saved = self.returned(arrays, new_array)
        outputs = saved.outputs
        if outputs is None and written.stand_ins:
            outputs = _one_or_tuple([arrays[k] for k in written.stand_ins])
        elif outputs is None and not written.changed:
            raise UsageError(
                f"The {self.role} {name_of(self.function)} returned None. Return its outputs, declare the "
                "inputs that it writes with Contract(in_place=...), or give it a parameter named out, "
                "with no default, to be handed buffers."
            )
        elif written.stand_ins and len(own := flatten(outputs)) + len(written.stand_ins) == written.returned:
            outputs = (*own, *(arrays[k] for k in written.stand_ins))
        elif written.returns_nothing and all(any(y is x for x in arrays) for y in flatten(outputs)):
            outputs = None
        if self.canonical and outputs is None:
            outputs, written = _one_or_tuple([arrays[k] for k in written.changed]), Written()
        if self.canonical:
            outputs = self.canonical(outputs, given)
        self._labels = [] if outputs is None else _labels(outputs)
        if written.changed:
            own = [] if outputs is None else flatten(outputs)
            outputs = _one_or_tuple([*own, *(arrays[k] for k in written.changed)])
            self._labels += [f"what is left in {name}" for name in written.changed.values()]
        self.outputs = outline(outputs)
        return saved, outputs

    def returned(self, arrays: Sequence[Array], new_array: NewArray) -> Saved:
        keywords = self.keywords(self.function, 0, arrays)
        buffered = self._needs_buffers and "out" not in keywords
        if buffered:
            if self.specs is None:
                raise UsageError(
                    f"{name_of(self.function)} writes into out, so give reference= to show its shape."
                )
            specs = self.specs(arrays)
            keywords["out"] = _one_or_tuple([new_array(tuple(s.shape), as_dtype(s.dtype)) for s in specs])
        with nullcontext() if self.seed is None else seeded(self.seed, self.device):
            returned = self.inputs.call(self.function, self.role, (), self.restored(arrays), keywords)
        saved = returned if isinstance(returned, Saved) else Saved(returned)
        if buffered:
            saved.outputs = keywords["out"]
        return saved

    def keywords(self, function: Function, leading: int, arrays: Sequence[Array]) -> dict[str, Any]:
        wants_seed = self.seed is not None and self.inputs.asks(function, "seed", leading)
        keywords = {**self.attrs, "seed": self.seed} if wants_seed else dict(self.attrs)
        if self._float_attrs:
            dtypes = (dtype_of(x) for x in arrays if x is not None)
            working = next(filter(is_inexact, dtypes), self.like)
            if working != self.like or self.role == "reference":
                keywords |= {name: self._converted(keywords[name], working) for name in self._float_attrs}
        return keywords

    @cached_property
    def _float_attrs(self) -> list[str]:
        """Arrays among the attributes are constants, which follow the inputs into a wider type."""
        arrays = {
            name: x for name, x in self.attrs.items() if framework_of(x) and not isinstance(x, np.generic)
        }
        return [name for name, x in arrays.items() if self.like and is_inexact(dtype_of(x))]

    def _converted(self, array: Array, working: Any) -> Array:
        array = cast(array, with_precision(dtype_of(array), working))
        is_foreign = (
            not self.framework.owns(array) and self.role == "reference" and not isinstance(array, np.ndarray)
        )
        return handed_to(self.framework, self.device, settled(array)) if is_foreign else array

    def restored(self, arrays: Sequence[Array]) -> Sequence[Array]:
        return [self.restorers[k](x) if k in self.restorers else x for k, x in enumerate(arrays)]

    def label(self, k: int) -> str:
        return self._labels[k] if k < len(self._labels) else f"output {k}"

    def arrays(self, returned: Any, role: str, function: Function) -> list[Array]:
        leaves = flatten(returned)
        few = len(leaves) <= _MOST_NUMBERS
        for leaf in leaves:
            if leaf is None:
                continue
            owner = framework_of(leaf)
            if owner is None and not (few and isinstance(leaf, int | float | complex)):
                raise UsageError(
                    f"The {role} {name_of(function)} returned a {type(leaf if few else returned).__name__}: "
                    "return an array, or a tuple, list, dict or dataclass of them."
                )
            if getattr(leaf, "is_nested", False):
                raise UsageError(
                    f"{name_of(function)} returned a nested tensor, which optest cannot compare. "
                    "Return its parts, as `unbind()` gives them."
                )
            if getattr(leaf, "is_meta", False):
                complaint = "returned a meta tensor, which has no values"
                if role == "reference":
                    raise UsageError(f"The reference {name_of(function)} {complaint}.")
                raise Fault(Finding("place", "the kernel", complaint))
            if self.same_place and (owner is not self.framework or owner.device_of(leaf) != self.device):
                where = owner.device_of(leaf).place if owner else "the host"
                raise Fault(
                    Finding("place", "the kernel", f"returned an array on {where}, not where its inputs are")
                )
        return leaves

    @cached_property
    def _needs_buffers(self) -> bool:
        return self.role != "reference" and self.inputs.asks(self.function, "out", 0, required=True)


def _one_or_tuple(arrays: Sequence[Array]) -> Any:
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


def _labels(outputs: Any) -> list[str]:
    keys = ([key for key in path if isinstance(key, str)] for path in paths(outputs))
    return [f"output {k}" + (f" ({'.'.join(own)})" if own else "") for k, own in enumerate(keys)]
