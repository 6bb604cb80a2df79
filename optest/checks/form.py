"""What is compared before any value: how many results there are, and their shapes and dtypes."""

import numpy as np

from ..errors import UsageError
from ..numerics.dtypes import FLOAT8, as_dtype, is_inexact, unit_roundoff, widen, widest
from ..numerics.sensitivity import Values
from .findings import Finding, mismatch
from .problem import Problem


def form_findings(problem: Problem, results: Values, expected: Values, from_reference: bool) -> list[Finding]:
    if len(results) != len(expected):
        complaint = f"returned {len(results)} array(s) but should return {len(expected)}"
        return [Finding("missing", "the kernel", complaint)]
    findings = []
    for k, (actual, wanted) in enumerate(zip(results, expected, strict=True)):
        if actual is None:
            if wanted is not None:
                findings.append(Finding("missing", problem.subject(k), "is None but should be an array"))
        elif finding := inferred_finding(problem, k, actual):
            findings.append(finding)
        elif wanted is not None and k not in problem.ignored:
            if from_reference and problem.reference:
                require_wide(problem, k, wanted, actual.dtype)
            if actual.shape != wanted.shape:
                findings.append(mismatch("shape", problem.subject(k), actual.shape, wanted.shape))
            elif problem.result_dtype(k) is None and (finding := _dtype_finding(problem, k, actual, wanted)):
                findings.append(finding)
    return findings


def inferred_finding(problem: Problem, k: int, actual: np.ndarray) -> Finding | None:
    if k < len(problem.result_shapes) and actual.shape != problem.result_shapes[k]:
        return mismatch("shape", problem.subject(k), actual.shape, problem.result_shapes[k])
    dtype = problem.result_dtype(k)
    if dtype is not None and actual.dtype != dtype:
        return mismatch("dtype", problem.subject(k), actual.dtype, dtype)
    return None


def require_wide(problem: Problem, k: int, expected: np.ndarray, kernel_dtype: np.dtype) -> None:
    """A reference's own rounding would be blamed on the kernel. Only a conversion's may round."""
    converts = expected.dtype == kernel_dtype and kernel_dtype not in _input_dtypes(problem)
    if expected.dtype != widest(as_dtype(expected.dtype)) and not converts:
        raise UsageError(
            f"The reference of {problem.record.operator} returned {expected.dtype} for {problem.subject(k)}. "
            f"It gets float64 arrays and must return {widest(expected.dtype)}: remove any conversion, such "
            "as .float() or .astype(np.float32), and make new arrays in the dtype of its inputs."
        )


def _input_dtypes(problem: Problem) -> list[np.dtype]:
    return [arg.dtype for arg in problem.args if arg is not None and is_inexact(arg.dtype)]


def _dtype_finding(problem: Problem, k: int, actual: np.ndarray, expected: np.ndarray) -> Finding | None:
    """With nothing inferred or declared, a result must be of the right kind, and as fine as an input."""
    subject, inputs = problem.subject(k), _input_dtypes(problem)
    remedy = f"If that is on purpose, give out_dtype={actual.dtype.name!r}."
    if len({dtype.kind == "c" for dtype in (actual.dtype, expected.dtype)}) > 1:
        return mismatch("dtype", subject, actual.dtype, expected.dtype)
    integers = [arg.dtype for arg in problem.args if arg is not None and arg.dtype.kind in "iu"]
    narrowed = actual.dtype.kind in "iu" and all(actual.itemsize < dtype.itemsize for dtype in integers)
    if narrowed and not inputs and expected.dtype in integers:
        return mismatch("dtype", subject, actual.dtype, expected.dtype, remedy)
    if not is_inexact(actual.dtype) or not inputs or actual.dtype in FLOAT8:
        return None
    if unit_roundoff(actual.dtype) in map(unit_roundoff, inputs):
        return None
    coarsest = max(inputs, key=unit_roundoff)
    if unit_roundoff(actual.dtype) < unit_roundoff(coarsest):
        problem.record.note(f"{subject.capitalize()} is {actual.dtype}, and was judged as {coarsest}.")
        return None
    copies = any(x is not None and np.array_equal(widen(x), expected, equal_nan=True) for x in problem.args)
    if copies or actual.dtype == expected.dtype or problem.tolerance.max_ulp is not None:
        return None
    return mismatch("dtype", subject, actual.dtype, coarsest, remedy)
