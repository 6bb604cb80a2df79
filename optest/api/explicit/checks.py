"""The explicit form's checks on one place, translated for the engine."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...calls.call import Call
from ...calls.trees import flatten
from ...checks.gradient import check_gradients
from ...checks.gradient.cotangents import cotangents_for, forward_outputs
from ...checks.gradient.routes import GradientJudge
from ...checks.hazards import run_trials
from ...checks.judge import Rerun
from ...checks.output import check_outputs
from ...checks.shapes import inferred_finding
from ...checks.stated import check_stated
from ...numerics.arrays import Values, dtype_of, on_host
from ...numerics.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, convert, is_inexact, widest
from ...numerics.errors import UsageError
from ...registry.operators import ArraySpec
from ...results.findings import Finding
from .slots import as_array, stored_dtype
from .stated import Stated

Names = str | Iterable[str] | None


def output_findings(call: Call, stated: Stated, no_check_set: Names, equal_nan: bool | None) -> list[Finding]:
    outputs = stated.read_outputs(call)
    call = call.with_results(ignored=frozenset(outputs.positions(no_check_set)))
    if stated.outputs is None:
        if call.true_function() is None:
            raise UsageError(
                "The parent class has no init_paddings, and the operator no wide kernel to stand in."
            )
        call.record.note("The expected values are the wide kernel's: the parent has no init_paddings.")
        return check_outputs(call)
    checked = [
        k for k, value in enumerate(outputs.values) if value is not None and k not in call.results.ignored
    ]
    if not checked:
        raise UsageError(
            "This check would compare nothing: set self.outputs, and leave one out of no_check_set."
        )
    for k in set(range(len(outputs.values))) - set(checked):
        if math.prod(call.results.shapes[k]):
            call.record.note(f"Not checked: the values of {call.results.name(k)}.")
    if equal_nan is False:
        with_nan = [k for k in checked if np.isnan(outputs.values[k]).any()]  # type: ignore[arg-type]
        if with_nan:
            return [
                Finding("values", call.results.name(k), "should hold NaN, which equal_nan=False forbids")
                for k in with_nan
            ]
    return check_stated(call, outputs.values, stated.originals)


def as_listed(results: Values, bfloat16_bits: bool) -> list[np.ndarray]:
    """Copies of a kernel's results for the test's own code, in the order of their slots."""
    arrays = [on_host(result) for result in results if result is not None]
    return [x.view(stored_dtype(x.dtype, bfloat16_bits)).copy() for x in arrays]


class CustomJudge:
    """Leaves the values to the test's own checker."""

    def __init__(self, call: Call, checker: Callable[[list[Any]], object], bfloat16_bits: bool) -> None:
        self.call, self.checker, self.bfloat16_bits = call, checker, bfloat16_bits

    def later(self, args: Values, results: Values) -> list[Finding]:
        return []

    def redrawn(self, cold: Values, rerun: Rerun) -> list[Finding]:
        self.call.record.note("Not checked: changed inputs, which the checker cannot judge.")
        return []

    def conclude(self) -> list[Finding]:
        return []

    def findings(self, results: Values) -> list[Finding]:
        arrays = {k: on_host(result) for k, result in enumerate(results) if result is not None}
        findings = list(filter(None, (inferred_finding(self.call, k, x) for k, x in arrays.items())))
        if not findings:
            verdict = self.checker(as_listed(results, self.bfloat16_bits))
            flags = [x for x in flatten(verdict) if isinstance(x, bool | np.bool_ | np.ndarray)]
            if not all(map(np.all, flags)):
                return [Finding("values", "the result", "was rejected by the checker")]
        return findings


def custom_findings(call: Call, stated: Stated, checker: Callable[[list[Any]], object]) -> list[Finding]:
    return run_trials(call, lambda call: CustomJudge(call, checker, stated.bfloat16_bits))


def gradient_findings(
    call: Call,
    stated: Stated,
    asked: Sequence[int],
    output_names: Names,
    order: int = 1,
    grads: Sequence[Any] | None = None,
    grad_outputs: Sequence[Any] | None = None,
) -> list[Finding]:
    """`asked` holds the flat positions of the inputs to check, in the order of `grads`."""
    chosen = stated.read_outputs(call).positions(output_names)
    if not chosen:
        raise UsageError("output_names is empty: name the outputs whose gradients flow back.")
    count = len(call.results.shapes)
    call = call.with_results(ignored=frozenset(range(count)) - set(chosen))
    wrt = [k for k in asked if k in call.differentiable()]
    cotangents = None
    if grad_outputs is not None:
        given = _one_for_each("user_defined_grad_outputs", grad_outputs, chosen, "output_names")
        cotangents = [given.get(k) for k in range(count)]
    if grads is None or not wrt:
        # The test's own cotangents are often all ones, which hides faults that random ones show.
        return (cotangents and check_gradients(call, wrt, order, cotangents)) or check_gradients(
            call, wrt, order
        )
    expected = _one_for_each("user_defined_grads", grads, asked, "inputs_to_check")
    scale = 1.0
    if cotangents is None:
        specs = {k: ArraySpec(call.results.shapes[k], call.results.dtypes[k]) for k in chosen}
        cotangents, scale = _in_range(call, mean_cotangents(specs, count))
    values = [_expected_gradient(expected[k], dtype_of(call.args[k]), scale) for k in wrt]
    backward = call.backward(cotangents_for(call, forward_outputs(call), cotangents), wrt)
    if backward.tolerance.atol:
        backward = replace(
            backward, tolerance=replace(backward.tolerance, atol=backward.tolerance.atol * scale)
        )
    unrounded = [
        rounded if given is None else given for given, rounded in zip(cotangents, backward.args, strict=False)
    ]
    findings = check_stated(backward, values, stated.originals and [*unrounded, *stated.originals])
    if findings or call.true_function() is None:
        return findings
    # One cotangent, least of all a constant one, hides faults that random ones show.
    aside = replace(backward, kernel=replace(backward.kernel, record=replace(call.record, notes=[])))
    as_results = [convert(x, np.dtype(d)) for x, d in zip(values, backward.results.dtypes, strict=True)]
    if GradientJudge(call, aside, wrt, by_forward=True).findings(as_results):
        call.record.note("user_defined_grads are not the forward's derivative, so nothing else was checked.")
        return []
    return check_gradients(call, wrt, order)


def _expected_gradient(given: np.ndarray, dtype: np.dtype, scale: float) -> np.ndarray:
    """The test's gradient for an input of `dtype`, times the `scale` of the cotangents."""
    if scale != 1:
        return convert(given, FLOAT32) * np.float32(scale)
    # In float64 it would have to match the wide kernel to the last bits, which finite differences do not.
    return convert(given, FLOAT32) if given.dtype == FLOAT64 and dtype in (FLOAT16, BFLOAT16) else given


def _one_for_each(keyword: str, arrays: Any, positions: Sequence[int], of: str) -> dict[int, np.ndarray]:
    listed = list(arrays) if isinstance(arrays, list | tuple) else [arrays]
    if len(listed) != len(positions):
        raise UsageError(
            f"{keyword} has {len(listed)} array(s), but {of} names {len(positions)}: give one for each."
        )
    return {k: as_array(x, f"An entry of {keyword}", True) for k, x in zip(positions, listed, strict=True)}


def mean_cotangents(outputs: Mapping[int, Any], count: int) -> list[np.ndarray | None]:
    """Those of the mean of the means of some of `count` outputs, each of which has a shape and a dtype."""
    floats = {k: output for k, output in outputs.items() if is_inexact(output.dtype)}
    shares = {k: 1 / (len(floats) * max(1, math.prod(output.shape))) for k, output in floats.items()}
    return [
        np.full(floats[k].shape, shares[k], widest(floats[k].dtype)) if k in floats else None
        for k in range(count)
    ]


def _in_range(call: Call, cotangents: list[np.ndarray | None]) -> tuple[list[np.ndarray | None], float]:
    """The cotangents times a power of two, where float16 would lose them, and that factor."""
    least = min((abs(c.flat[0]) for c in cotangents if c is not None and c.size), default=1)
    if FLOAT16 not in call.results.dtypes or least >= 2**-7:
        return cotangents, 1.0
    scale = 2.0 ** math.floor(math.log2(2**-6 / least))
    call.record.note(f"The mean's gradients were scaled by {scale:g}, to keep them in float16's range.")
    return [None if c is None else c * scale for c in cotangents], scale
