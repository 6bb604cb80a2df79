"""A call with the check that is to be made of it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np

from ...calls.call import Call
from ...calls.trees import flatten
from ...checks.gradient import check_gradients
from ...checks.output import check_outputs
from ...frameworks import framework_of
from ...frameworks.torch_modules import module_of, submodules_by_name, takes_hooks
from ...numerics.arrays import Array, Values, dtype_of, finite_or, norm, sample
from ...numerics.dtypes import unit_roundoff, widen
from ...numerics.errors import tolerated
from ...numerics.tolerances import Standard
from ...results.findings import Finding
from ...results.records import Record
from ..builders import Functions

_TRACE = 2.0**-6
"""Of a half type's rounding. A softmax leaves that much of one, and float32 steps leave far less."""


class Bound(NamedTuple):
    call: Call
    wrt: Sequence[int] | None = None
    """None for an output check."""
    order: int = 1
    cotangents: Values | None = None

    def findings(self) -> list[Finding]:
        if self.wrt is None:
            return check_outputs(self.call)
        return check_gradients(self.call, self.wrt, self.order, self.cotangents)

    def as_coarse_as_layers(self, reference: Any, is_layer: bool = False) -> "Bound":
        """A float32 loss of bfloat16 logits is as coarse as they are.

        The reference says what its layers hand on, in one run in the op's own types. Were it the op that
        said so, a layer that rounds too much would excuse itself.
        """
        call, module = self.call, module_of(reference)
        halves = {dtype for dtype in call.float_dtypes() if dtype.itemsize == 2}
        if module is None or not halves:
            return self
        parts = list(filter(takes_hooks, submodules_by_name(module).values()))
        if not parts and not is_layer:
            return self
        results, handed_on = _in_own_types(call, parts)
        coarsest = max(halves & handed_on or halves, key=unit_roundoff)
        if coarsest not in handed_on and not _rounds_inside(call, results, coarsest):
            return self
        judged = results if self.wrt is None else [call.args[k] for k in self.wrt]
        if any(_is_finer(x, coarsest) for x in judged):
            call.record.note(f"Wider results were held to {coarsest}, in which the reference's layers work.")
        own = {field.name: getattr(call, field.name) for field in fields(call)}
        return self._replace(call=_ModelCall(**own, handed_on=coarsest))


def _in_own_types(call: Call, parts: Sequence[Any]) -> tuple[Values, set[np.dtype]]:
    """The reference's results in the op's types, and the types that its `parts` returned."""
    handed_on: set[np.dtype] = set()

    def note_dtypes(part: Any, args: Any, returned: Any) -> None:
        handed_on.update(dtype_of(y) for y in flatten(returned) if framework_of(y))

    with ExitStack() as stack, tolerated():
        for part in parts:
            stack.enter_context(part.register_forward_hook(note_dtypes))
        assert call.reference
        return replace(call.reference, precision=None)(call.args), handed_on
    return [], handed_on


def _rounds_inside(call: Call, results: Values, dtype: np.dtype) -> bool:
    """As a router does, whose float32 weights come from a product in `dtype`."""
    assert call.reference
    finer = [k for k, y in enumerate(results) if _is_finer(y, dtype)]
    exact = call.reference(call.args) if finer else []
    pairs = (
        [finite_or(widen(sample(y)), 0) for y in (results[k], exact[k])]
        for k in finer
        if results[k].shape == exact[k].shape
    )
    return any(norm(found - true) > _TRACE * unit_roundoff(dtype) * norm(true) for found, true in pairs)


def _is_finer(array: Array, dtype: np.dtype) -> bool:
    return array is not None and 0 < unit_roundoff(dtype_of(array)) < unit_roundoff(dtype)


@dataclass(frozen=True, kw_only=True)
class _ModelCall(Call):
    """Not a contract's precision, which would also round the float32 inputs, such as rotary frequencies."""

    handed_on: np.dtype

    def standard(self, k: int, storage: np.dtype, *others: np.dtype) -> Standard:
        return super().standard(k, storage, *others, self.handed_on)


Bind = Callable[[Functions, Record], Bound]
