"""The gradient check, of any order."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...calls.call import Call
from ...errors import Unsupported
from ...numerics.arrays import Values
from ...results.findings import Fault, Finding
from ..capacity import within_memory
from ..hazards import run_trials
from .cotangents import cotangents_for, forward_outputs
from .routes import GradientJudge


@np.errstate(all="ignore")
def check_gradients(
    call: Call, wrt: Sequence[int], order: int = 1, cotangents: Values | None = None
) -> list[Finding]:
    """Judge the backward for the inputs `wrt`. Outputs that the call ignores get a cotangent of zero."""
    if not wrt:
        raise Unsupported(f"{call.record.operator} has no float input, so it has no gradient to check.")
    with within_memory(call, gradient=True):
        try:
            outputs = forward_outputs(call)
            backward = call.backward(cotangents_for(call, outputs, cotangents), wrt)
            findings = run_trials(backward, lambda own: GradientJudge(call, own, wrt, outputs).if_fair())
        except Fault as fault:
            return [fault.finding]
    if findings or order == 1:
        return findings
    # The backward is now the operator. Its own wide form has just been checked, if the reference has none.
    trusted = backward.reference if GradientJudge(call, backward, wrt).by_reference else None
    second = replace(backward.with_results(dtypes=(), shapes=()), reference=trusted, contract=call.contract)
    varied = [k for k in second.differentiable() if k < backward.cotangents or k - backward.cotangents in wrt]
    return check_gradients(second, varied, order - 1)
