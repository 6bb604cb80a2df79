"""A gradient by finite differences, for tests that want the array itself."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .binding import Function
from .checks.partial import Loss, Partial
from .errors import UsageError
from .explicit.checks import Names, mean_cotangents
from .explicit.slots import Outputs, read_arguments
from .functions import Given, read_inputs
from .numerics.dtypes import from_pairs
from .numerics.probing import as_columns
from .places import Place
from .records import Record
from .registry import get_operator
from .subject import Functions, Registered
from .verdicts import entry_point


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
    """The float64 gradient of the outputs' mean, or of their product with `cotangents`, for one input.

    `op` is a function, or a registered operator's name with `inputs` by slot.
    """
    record, chosen = Record("get_numeric_gradient", "output", "cpu", "float64"), None
    if isinstance(op, str):
        operator = get_operator(op)
        call = read_arguments(operator, inputs, attrs, bfloat16_bits=True)
        problem = Registered(operator=operator).problem(call, Place("cpu"), record, 0)
        chosen = Outputs(operator, {}, problem.result_dtypes).positions(output_names)
    else:
        given = read_inputs(op, inputs, attrs)
        call, problem = (
            given.call,
            Functions(op=op).problem(given.call, given.framework, given.device, record, 0),
        )
    k, *others = call.positions(input_to_check, "get_numeric_gradient")
    if others or k not in problem.differentiable() or problem.wide is None:
        raise UsageError(
            f"input_to_check={input_to_check!r} must be one float array, of an op that runs in float64."
        )
    outputs = problem.wide(call.args)
    if cotangents is None:
        cotangents = mean_cotangents(
            {j: x for j, x in enumerate(outputs) if x is not None and j in (chosen or [j])}, len(outputs)
        )
    listed = cotangents if isinstance(cotangents, list | tuple) else [cotangents]
    if len(listed) != len(outputs):
        raise UsageError(
            f"cotangents has {len(listed)} array(s) for {len(outputs)} output(s): give one for each."
        )
    partial = Partial(Loss(problem.wide, call.args, listed, outputs), k, problem.rng)
    gradient, prober = np.zeros(partial.x.shape), partial.prober(partial.x.size)
    if gradient.size:
        bounds = prober.measure(as_columns(prober.structure, np.ones(gradient.size), gradient.size))
        gradient.reshape(-1)[bounds.indices] = (bounds.low + bounds.high) / 2
    return from_pairs(gradient, np.asarray(call.args[k]).dtype)
