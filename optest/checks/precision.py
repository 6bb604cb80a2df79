"""Says which declared precision, if any, would make a failing kernel pass."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

from ..calls.call import Call
from ..numerics.arrays import Values, dtype_of
from ..numerics.tolerances import coarsest, step_error
from ..results.findings import Finding, Unfair

_PATTERN_FROM, _OF_ROUNDING = 64, ("lower precision", "each row")
_LONE = 16
"""Times its limit, from which the only wrong element is a fault of its own."""
_PLAUSIBLE = 4
"""A kernel that is further out than this, by the coarser precision's limits, is not tried against them."""


def with_precision_advice(
    call: Call, findings: list[Finding], results: Values, judged: Callable[[Call], list[Finding]]
) -> list[Finding]:
    """`judged` gives the findings for the same `results` under another contract."""
    names = [call.results.name(k) for k in range(len(results))]
    if not all(_may_be_rounding(finding, names) for finding in findings):
        return findings
    failing = [names.index(finding.subject) for finding in findings]
    if any(call.tolerance_of(k).given() for k in failing):
        return findings
    own = min(step_error(call.standard(k, dtype_of(results[k])).precision) for k in failing)
    of_inputs = coarsest(call.float_dtypes())
    half = of_inputs if of_inputs in ("float16", "bfloat16") else "tf32"
    for precision in dict.fromkeys(["float32", half, "bfloat16"]):
        gain = step_error(precision) / own
        if gain <= 1 or max(finding.tolerance_used for finding in findings) > _PLAUSIBLE * gain:
            continue
        earlier = call.contract.precision if isinstance(call.contract.precision, Mapping) else {}
        for_all = isinstance(call.contract.precision, str) or len(failing) == len(results)
        contract = replace(
            call.contract,
            precision=precision if for_all else {**earlier, **dict.fromkeys(failing, precision)},
        )
        with suppress(Unfair):
            if not judged(replace(call, contract=contract)):
                keys = [call.results.keys[k] if call.cotangents else k for k in failing]
                # A class of several dtypes must not hold its float32 tests to a half type.
                name = "inputs" if precision == of_inputs else precision
                written = name if for_all else dict.fromkeys(keys, name)
                remedy = f"If it computes in {precision} on purpose, declare Contract(precision={written!r})."
                return [replace(findings[0], remedy=remedy), *findings[1:]]
    return findings


def _may_be_rounding(finding: Finding, names: list[str]) -> bool:
    # A fault with a plain pattern needs mending, even if a coarser precision would hide it.
    if finding.total >= _PATTERN_FROM and finding.pattern and not finding.pattern.startswith(_OF_ROUNDING):
        return False
    # A coarser precision would not leave all the others so much closer.
    if finding.total >= _PATTERN_FROM and finding.wrong == 1 and finding.tolerance_used > _LONE:
        return False
    return (
        finding.index is not None and finding.hazard in ("first call", "redraws") and finding.subject in names
    )
