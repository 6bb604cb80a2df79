"""The explicit form's checks on one place, translated for the engine."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..checks.cotangents import backward_problem
from ..checks.findings import Finding
from ..checks.form import inferred_finding
from ..checks.gradient import GradientJudge, check_gradients
from ..checks.hazards import run_trials
from ..checks.output import check_outputs, check_stated_outputs
from ..checks.problem import Problem
from ..errors import UsageError
from ..numerics.dtypes import BFLOAT16, FLOAT16, FLOAT32, convert, is_inexact, widest
from ..numerics.sensitivity import Values
from ..registry import ArraySpec, Operator
from ..subject import Arguments
from .slots import Outputs, as_array

Names = str | Iterable[str] | None


@dataclass(frozen=True)
class Stated:
    """What a test has set up."""

    operator: Operator
    call: Arguments
    outputs: Any
    """None where a factory has made the parent's outputs obsolete."""
    originals: Values | None
    bfloat16_bits: bool

    def read_outputs(self, problem: Problem) -> Outputs:
        return Outputs(self.operator, self.outputs or {}, problem.result_dtypes)


def output_findings(
    problem: Problem, stated: Stated, no_check_set: Names, equal_nan: bool | None
) -> list[Finding]:
    outputs = stated.read_outputs(problem)
    problem.ignored = frozenset(outputs.positions(no_check_set))
    if stated.outputs is None:
        if problem.wide is None:
            raise UsageError(
                "The parent class has no init_paddings, and the operator no wide kernel to stand in."
            )
        problem.record.note("The expected values are the wide kernel's: the parent has no init_paddings.")
        return check_outputs(problem)
    checked = [k for k, value in enumerate(outputs.values) if value is not None and k not in problem.ignored]
    if not checked:
        raise UsageError(
            "This check would compare nothing: set self.outputs, and leave one out of no_check_set."
        )
    for k in set(range(len(outputs.values))) - set(checked):
        if math.prod(problem.result_shapes[k]):
            problem.record.note(f"Not checked: the values of {problem.subject(k)}.")
    if equal_nan is False:
        with_nan = [k for k in checked if np.isnan(outputs.values[k]).any()]  # type: ignore[arg-type]
        if with_nan:
            return [
                Finding("values", problem.subject(k), "should hold NaN, which equal_nan=False forbids")
                for k in with_nan
            ]
    return check_stated_outputs(problem, outputs.values, stated.originals)


class CustomJudge:
    """Leaves the values to the test's own checker."""

    def __init__(self, problem: Problem, checker: Callable[[list[Any]], object], bfloat16_bits: bool) -> None:
        self.problem, self.checker, self.bfloat16_bits = problem, checker, bfloat16_bits

    def at(self, args: Values) -> None:
        return None

    def __call__(self, results: Values) -> list[Finding]:
        arrays = {k: result for k, result in enumerate(results) if result is not None}
        findings = list(filter(None, (inferred_finding(self.problem, k, x) for k, x in arrays.items())))
        if not findings:
            as_bits = {BFLOAT16: np.dtype(np.uint16)} if self.bfloat16_bits else {}
            verdict = self.checker([x.view(as_bits.get(x.dtype, x.dtype)).copy() for x in arrays.values()])
            if isinstance(verdict, bool | np.bool_) and not verdict:
                return [Finding("values", "the result", "was rejected by the checker")]
        return findings


def custom_findings(
    problem: Problem, stated: Stated, checker: Callable[[list[Any]], object]
) -> list[Finding]:
    return run_trials(problem, CustomJudge(problem, checker, stated.bfloat16_bits))


def gradient_findings(
    problem: Problem,
    stated: Stated,
    asked: Sequence[int],
    output_names: Names,
    order: int = 1,
    grads: Sequence[Any] | None = None,
    grad_outputs: Sequence[Any] | None = None,
) -> list[Finding]:
    """`asked` holds the flat positions of the inputs to check, in the order of `grads`."""
    chosen = stated.read_outputs(problem).positions(output_names)
    if not chosen:
        raise UsageError("output_names is empty: name the outputs whose gradients flow back.")
    count = len(problem.result_shapes)
    problem.ignored, problem.needs_every_gradient = frozenset(range(count)) - set(chosen), True
    wrt = [k for k in asked if k in problem.differentiable()]
    cotangents = None
    if grad_outputs is not None:
        given = _one_for_each("user_defined_grad_outputs", grad_outputs, chosen, "output_names")
        cotangents = [given.get(k) for k in range(count)]
    if grads is None or not wrt:
        # The test's own cotangents are often all ones, which hides faults that random ones show.
        return (cotangents and check_gradients(problem, wrt, order, cotangents)) or check_gradients(
            problem, wrt, order
        )
    expected = _one_for_each("user_defined_grads", grads, asked, "inputs_to_check")
    scale = 1.0
    if cotangents is None:
        specs = {k: ArraySpec(problem.result_shapes[k], problem.result_dtypes[k]) for k in chosen}
        cotangents, scale = _in_range(problem, mean_cotangents(specs, count))
    values = [expected[k] if scale == 1 else convert(expected[k], FLOAT32) * np.float32(scale) for k in wrt]
    backward = backward_problem(problem, wrt, cotangents)
    if backward.tolerance.atol:
        backward.tolerance = replace(backward.tolerance, atol=backward.tolerance.atol * scale)
    unrounded = [
        rounded if given is None else given for given, rounded in zip(cotangents, backward.args, strict=False)
    ]
    findings = check_stated_outputs(backward, values, stated.originals and [*unrounded, *stated.originals])
    if findings or problem.wide is None:
        return findings
    # One cotangent, least of all a constant one, hides faults that random ones show.
    aside = replace(backward, kernel=replace(backward.kernel, record=replace(problem.record, notes=[])))
    as_results = [convert(x, np.dtype(d)) for x, d in zip(values, backward.result_dtypes, strict=True)]
    by_forward = GradientJudge(problem, aside, wrt)
    by_forward.wide_backward = None  # It is the backward that is in question.
    if by_forward(as_results):
        problem.record.note(
            "user_defined_grads are not the forward's derivative, so nothing else was checked."
        )
        return []
    return check_gradients(problem, wrt, order)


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


def _in_range(problem: Problem, cotangents: list[np.ndarray | None]) -> tuple[list[np.ndarray | None], float]:
    """The cotangents times a power of two, where float16 would lose them, and that factor."""
    least = min((abs(c.flat[0]) for c in cotangents if c is not None and c.size), default=1)
    if FLOAT16 not in problem.result_dtypes or least >= 2**-7:
        return cotangents, 1.0
    scale = 2.0 ** math.floor(math.log2(2**-6 / least))
    problem.record.note(f"The mean's gradients were scaled by {scale:g}, to keep them in float16's range.")
    return [None if c is None else c * scale for c in cotangents], scale
