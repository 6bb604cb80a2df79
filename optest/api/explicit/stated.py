"""Reads what an explicit test has set up."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...calls.call import Call
from ...frameworks.extensions import load_extensions
from ...numerics.arrays import Values, dtype_of, ulp
from ...numerics.dtypes import BFLOAT16, FLOAT16, as_dtype, convert, is_inexact, widen
from ...numerics.errors import UsageError
from ...registry.operators import Operator, get_operator
from ...registry.places import selectors
from ..arguments import Arguments
from .slots import Outputs, holds_dtype, read_arguments, rounded_to, slots_with_lod


@dataclass(frozen=True)
class Stated:
    """What a test has set up."""

    operator: Operator
    arguments: Arguments
    outputs: Any
    """None where a factory has made the parent's outputs obsolete."""
    originals: Values | None
    bfloat16_bits: bool
    half: np.dtype | None
    """The test's `dtype`, if that is a half-precision one."""
    notes: Sequence[str]

    def read_outputs(self, call: Call) -> Outputs:
        return Outputs(self.operator, self.outputs or {}, call.results.dtypes)

    def require_dtype(self, call: Call) -> None:
        """A test that says it is in half precision must not pass in another dtype."""
        found = [
            *(dtype_of(arg) for arg in call.args if arg is not None),
            *(d for d in call.results.dtypes if d is not None),
        ]
        if self.half is not None and self.half not in found:
            raise UsageError(
                f"This test's dtype is {self.half}, but no input or output of {self.operator.op_type} "
                f"has it, so it would run in {self.arguments.dtype}. Convert the inputs, or change dtype."
            )


def read_test(test: Any) -> Stated:
    if not isinstance(test.op_type, str):
        raise UsageError('Set self.op_type in setUp to the name of a registered operator, such as "conv2d".')
    _require_no_backward(type(test))
    operator, bits, half = get_operator(test.op_type), test.uint16_is_bfloat16, _half_dtype(test)
    inputs, unrounded, attrs = test.inputs, test.inputs_fp32, _attrs_with_selectors(test)
    arguments = read_arguments(operator, inputs, attrs, bits)
    notes = [f"Not used: the lod of {slot}." for slot in slots_with_lod(inputs, test.outputs)]
    # An operator with `widen_attrs` takes its dtypes from attributes, so `dtype` may be that of its output.
    if half is not None and not operator.widen_attrs and not holds_dtype(half, bits, inputs, test.outputs):
        unrounded = {**inputs, **(unrounded or {})}
        arguments = read_arguments(operator, rounded_to(unrounded, half, bits), attrs, bits)
        notes.append(f"The float inputs were rounded to the test's dtype, {half}.")
    originals = None
    if unrounded:
        originals = read_arguments(operator, {**inputs, **unrounded}, attrs, bits).args
        if not all(map(_rounds_to, originals, arguments.args)):
            raise UsageError(
                "inputs_fp32 must hold the arrays that inputs were rounded from, but differs from them."
            )
    outputs = (test.outputs or {}) if test._outputs_apply else None
    return Stated(operator, arguments, outputs, originals, bits, half, notes)


def _require_no_backward(cls: type) -> None:
    for name in ("backward", "double_backward"):
        if hasattr(cls, name):
            from ..declared.attributes import unread_members

            if name in unread_members(cls):
                raise UsageError(
                    f"{cls.__name__} has a {name}, which would not be called: a registered operator has its "
                    "own. Test yours with optest.check_grad, or start its name with _."
                )


def _half_dtype(test: Any) -> np.dtype | None:
    """Only these bind a test: Paddle's inherit float32 or float64 as a default, whatever they run in."""
    try:
        dtype = as_dtype(test.dtype)
    except UsageError:
        return None  # It is unset, or the test uses it for something of its own.
    if dtype == np.uint16 and test.uint16_is_bfloat16:
        return BFLOAT16
    return dtype if dtype in (FLOAT16, BFLOAT16) else None


def _attrs_with_selectors(test: Any) -> Mapping[str, Any]:
    """`attrs`, and choices such as `self.use_mkldnn` that the test made without putting them there."""
    attrs = getattr(test, "attrs", None) or {}
    if not isinstance(attrs, Mapping):
        raise UsageError(f"attrs is a {type(attrs).__name__}, but must be a dict.")
    load_extensions()
    chosen = {name: value for name in sorted(selectors()) if (value := getattr(test, name, None)) is not None}
    for name, value in chosen.items():
        if value and not attrs.get(name, True):
            raise UsageError(
                f"This test sets {name}={value!r}, but its attrs have {attrs[name]!r}: choose one."
            )
    return {**chosen, **attrs}


@np.errstate(all="ignore")
def _rounds_to(original: np.ndarray | None, rounded: np.ndarray | None) -> bool:
    if original is None or rounded is None or original.shape != rounded.shape:
        return original is rounded
    nearest, found = widen(convert(original, rounded.dtype)), widen(rounded)
    # Paddle's own conversion truncates, so a neighbour will do.
    step = ulp(np.abs(nearest), rounded.dtype) if is_inexact(rounded.dtype) else 0
    return bool(np.all((nearest == found) | ~np.isfinite(nearest) | (np.abs(nearest * 1.0 - found) <= step)))
