"""A gradient by finite differences, for tests that want the array itself."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..calls.call import Call
from ..calls.signatures import Function
from ..checks.gradient.loss import Survey
from ..checks.gradient.probes import Probes
from ..frameworks.transfers import settled
from ..numerics.arrays import from_pairs, on_host
from ..numerics.dtypes import widest
from ..numerics.errors import UsageError
from ..registry.operators import Operator, get_operator
from ..registry.places import Place
from ..results.records import Record
from .arguments import Arguments
from .boundary import entry_point
from .builders import Functions, Registered
from .explicit.checks import Names, mean_cotangents
from .explicit.slots import Outputs, read_arguments
from .functions import Given, read_inputs


@entry_point
def get_numeric_gradient(
    op: str | Function,
    inputs: Given,
    input_to_check: str | int = 0,
    output_names: Names = None,
    *,
    attrs: Mapping[str, Any] | None = None,
    cotangents: Any = None,
) -> np.ndarray:
    """One input's float64 gradient by differences, for a test that wants the array itself.

    Args:
        op: A function that runs in float64, or a registered operator's name.
        inputs: As for `check_output`, or a dict by slot for a registered operator.
        input_to_check: The input's name or position.
        output_names: For a registered operator, the outputs that count. By default all do.
        attrs: Keyword arguments for `op`.
        cotangents: One for each output. Without them, it is the gradient of the outputs' mean.

    Raises:
        UsageError: That input is not one float array.

    Example:
        >>> get_numeric_gradient(np.sin, (x,), cotangents=np.ones_like(x))  # About cos(x).
    """
    if isinstance(op, str):
        operator = get_operator(op)
        arguments = read_arguments(operator, inputs, attrs, bfloat16_bits=True)
        return operator_gradient(
            operator, arguments, Place("cpu"), input_to_check, {}, output_names, cotangents
        )
    given = read_inputs(op, inputs, attrs)
    arguments = replace(given.arguments, args=[x if x is None else on_host(x) for x in given.arguments.args])
    call = Functions(op=op).call(arguments, given.framework, given.device, _unpublished_record(), 0)
    return _differences(call, arguments, input_to_check, [], cotangents)


def operator_gradient(
    operator: Operator,
    arguments: Arguments,
    place: Place,
    input_to_check: str | int,
    outputs: Mapping[str, Any],
    output_names: Names,
    cotangents: Any = None,
) -> np.ndarray:
    """`outputs` are a test's, and serve only to name the arrays of a slot that holds a list."""
    call = Registered(operator=operator).call(arguments, place, _unpublished_record(), 0)
    chosen = Outputs(operator, outputs, call.results.dtypes).positions(output_names)
    return _differences(call, arguments, input_to_check, chosen, cotangents)


def _unpublished_record() -> Record:
    return Record("get_numeric_gradient", "output", "cpu", "float64")


def _differences(
    call: Call, arguments: Arguments, input_to_check: str | int, chosen: Sequence[int], cotangents: Any
) -> np.ndarray:
    """`chosen` holds the positions of the outputs in the mean. If it is empty, all are."""
    k, *others = arguments.positions(input_to_check, "get_numeric_gradient")
    wide = call.true_function()
    if others or k not in call.differentiable() or wide is None:
        raise UsageError(
            f"input_to_check={input_to_check!r} must be one float array, of an op that runs in float64."
        )
    outputs = [y if y is None else on_host(y) for y in wide(arguments.args)]
    if cotangents is None:
        cotangents = mean_cotangents(
            {j: x for j, x in enumerate(outputs) if x is not None and j in (chosen or [j])}, len(outputs)
        )
    listed = cotangents if isinstance(cotangents, list | tuple) else [cotangents]
    if len(listed) != len(outputs):
        raise UsageError(
            f"cotangents has {len(listed)} array(s) for {len(outputs)} output(s): give one for each."
        )
    backward = replace(
        call, args=[*(c if c is None else settled(c) for c in listed), *call.args], cotangents=len(listed)
    )
    survey, x = Survey(backward, wide, [k], own=False), arguments.args[k]
    if k not in survey.rays:
        return np.zeros(x.shape, widest(x.dtype))
    probes = Probes(survey.loss, k, survey.rays[k], backward, np.zeros_like(x))
    rows = np.empty(probes.order.shape)
    np.put_along_axis(
        rows, probes.order, probes.measure(survey.loss, probes.covering(1), values_only=True).values.T, 1
    )
    return np.asarray(from_pairs(probes.structure.unrows(rows), x.dtype), order="C")
