"""A hand-written jvp rule, against differences of the true function."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ...calls.routine import NewArray
from ...frameworks import Array
from ...numerics.arrays import cast, dtype_of, sample, size_of, widened
from ...numerics.differences import draw, typical_size, uniform
from ...numerics.dtypes import FLOAT64, widen
from ...numerics.tolerances import step_error
from ...results.findings import Finding
from .baseline import Baseline, Hazard, Trial

_MOST_INPUTS = 8
_STEP = {True: 2.0**-20, False: 2.0**-8}
"""Of the tangent, for a true function in float64 or not."""
_ROUNDINGS, _LEAST_SHARE = 16, 2.0**-10
"""A tangent may be out by so many roundings of a usual one. No simulated run shows a rule's own steps."""
_STRAYS = 1 / 64
"""The share of elements that may be further out, as those next to a kink are."""


def _trials(baseline: Baseline) -> Iterator[Trial]:
    call = baseline.call
    if not baseline.is_first_backward or not call.typical or "jvp" not in call.kernel.framework.modes.names:
        return
    if "jvp" in baseline.own_rules:
        for k in call.wrt[:_MOST_INPUTS]:
            if size_of(call.origin.args[k]) and dtype_of(call.origin.args[k]).kind != "c":
                yield Trial(f"in forward mode, along {call.origin.names[k]}", partial(_along, baseline, k))
    elif "vjp" in baseline.own_rules:
        call.record.note("Not checked: forward mode, for which the op has no rule.")


def _along(baseline: Baseline, k: int) -> list[Finding]:
    call, forward = baseline.call, baseline.call.origin
    kernel, x, wide = forward.kernel, forward.args[k], forward.true_function()
    assert wide
    tangent = cast(uniform(widened(x), draw(call.rng("tangent"))) * typical_size(widened(x)), dtype_of(x))

    def function(arrays: Sequence[Array], new_array: NewArray) -> Sequence[Array]:
        of_one = kernel.of_some(arrays[1:], [k], new_array)
        return kernel.framework.modes.jvp(of_one, [arrays[1 + k]], [arrays[0]])

    with baseline.running():
        tangents = replace(kernel, function=function)([tangent, *forward.args])

    def slopes(args: Sequence[Array]) -> list[Array]:
        """Of each output, on either side, and the output itself."""
        step = _STEP[wide.precision == FLOAT64]
        moved = (
            [widened(args[k]) + side * step * widened(tangent) if j == k else y for j, y in enumerate(args)]
            for side in (-1, 0, 1)
        )
        runs = zip(
            *([y if y is None else widen(sample(y)) * 1.0 for y in wide(own)] for own in moved), strict=True
        )
        return [b if b is None else np.array([(b - a) / step, (c - b) / step, b]) for a, b, c in runs]

    here, nearby = slopes(forward.args), slopes(baseline.other_values()[call.cotangents :])
    findings = []
    for j, cotangent in enumerate(call.args[: call.cotangents]):
        if cotangent is None or not size_of(cotangent):
            continue
        (left, right, output), true = here[j], here[j][:2].mean(0)
        found = 0 * true if tangents[j] is None else widen(sample(tangents[j]))
        unit = step_error(forward.standard(j, dtype_of(cotangent)).precision)
        usual = (
            np.sqrt(np.nanmean(abs(true) ** 2)) + np.sqrt(np.nanmean(abs(output - output.mean()) ** 2)) / 4
        )
        # The nearby values are 50 roundings of bfloat16 away, and show how ill-conditioned a slope is.
        shaky = (
            abs(nearby[j][:2].mean(0) - true) * min(1 / 4, _ROUNDINGS * unit / 2.0**-8)
            if nearby[j].shape == here[j].shape
            else 0
        )
        allowed = abs(right - left) + shaky + max(_ROUNDINGS * unit, _LEAST_SHARE) * (usual + abs(true))
        wrong = (
            np.isfinite(allowed) & ~(abs(found - true) <= allowed)
            if found.shape == true.shape
            else np.ones(1, bool)
        )
        if wrong.mean() > _STRAYS:
            complaint = f"is wrong in {wrong.mean():.0%} of its elements"
            findings.append(Finding("values", f"the tangent of {forward.results.name(j)}", complaint))
    return findings


HAZARD = Hazard(
    "forward mode", "Mend the jvp rule, or remove it; or declare Contract(skip='forward mode').", _trials
)
