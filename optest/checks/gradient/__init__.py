"""The gradient check, of any order."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...calls.call import Call
from ...calls.trees import whole_name
from ...numerics.arrays import Values, dtype_of, size_of
from ...numerics.dtypes import MINIFLOATS
from ...numerics.errors import Unsupported, UsageError
from ...results.findings import Fault, Finding
from ..capacity import within_memory
from ..hazards import run_trials
from ..hazards.some_gradients import requiring
from ..missing import with_missing
from ..randomness import with_draws
from ..references import ALL_EMPTY
from .cotangents import cotangents_for, forward_outputs, leaning_of
from .routes import GradientJudge


def gradients_to_check(call: Call, asked: Sequence[int] | None) -> list[int]:
    """Those that are `asked` for. By default all, but for float8 inputs, which seldom have one."""
    possible = call.differentiable()
    if asked is None:
        chosen = [k for k in possible if dtype_of(call.args[k]) not in MINIFLOATS]
    else:
        chosen = [k for k in possible if k in asked]
        with_gradient = {whole_name(call.names[k]) for k in chosen}
        # In a declared class, an optional input is None in some cases.
        named = (k for k in asked if not call.generated or call.args[k] is not None)
        if idle := [name for k in named if (name := whole_name(call.names[k])) not in with_gradient]:
            raise UsageError(f"wrt names {idle[0]}, which is no float array that can have a gradient.")
        if not asked:
            raise UsageError("wrt is empty, so it would check nothing: name an input, or leave it out.")
    if left_out := dict.fromkeys(whole_name(call.names[k]) for k in possible if k not in chosen):
        call.record.note(f"Not checked: the gradient of {', '.join(left_out)}, which wrt does not name.")
    return chosen


@np.errstate(all="ignore")
def check_gradients(
    call: Call, wrt: Sequence[int], order: int = 1, cotangents: Values | None = None
) -> list[Finding]:
    """Judge the backward for the inputs `wrt`. Outputs that the call ignores get a cotangent of zero."""
    if not wrt:
        raise Unsupported(f"{call.record.operator} has no float input, so it has no gradient to check.")
    if not call.generated and not any(size_of(call.args[k]) for k in wrt):
        call.record.note(ALL_EMPTY)
    with within_memory(call, gradient=True):
        try:
            call = with_draws(call)
            outputs = forward_outputs(call)
            backward = call.backward(cotangents_for(call, outputs, cotangents), wrt)
            leanings = list(map(leaning_of, outputs, backward.args))
            del outputs
            findings = run_trials(backward, lambda own: GradientJudge(call, own, wrt, leanings).if_fair())
        except Fault as fault:
            return [fault.finding]
    if findings or order == 1:
        return [_with_frozen(backward, finding) for finding in with_missing(backward, findings)]
    # The backward is now the operator. Its own wide form has just been checked, if the reference has none.
    trusted = backward.reference if GradientJudge(call, backward, wrt).by_reference else None
    second = replace(backward.with_results(dtypes=(), shapes=()), reference=trusted, contract=call.contract)
    varied = [k for k in second.differentiable() if k < backward.cotangents or k - backward.cotangents in wrt]
    return check_gradients(second, varied, order - 1)


def _with_frozen(backward: Call, finding: Finding) -> Finding:
    assert backward.forward
    if finding.hazard == "some gradients" or len(backward.forward.differentiable()) == 1:
        return finding
    return replace(finding, circumstance=", ".join(filter(None, [finding.circumstance, requiring(backward)])))
