"""What is compared before any value: how many results there are, and their shapes and dtypes."""

import numpy as np

from ..calls.call import Call
from ..numerics.arrays import Array, Values, dtype_of, sample, size_of
from ..numerics.dtypes import MINIFLOATS, is_inexact, unit_roundoff, widen, widest
from ..numerics.errors import UsageError
from ..results.findings import Finding, mismatch


def shape_findings(call: Call, results: Values, expected: Values, from_reference: bool) -> list[Finding]:
    if len(results) != len(expected):
        complaint = f"returned {len(results)} array(s) but should return {len(expected)}"
        return [Finding("missing", "the kernel", complaint)]
    if beyond := [
        key for key in call.tolerance.singled_out() if isinstance(key, int) and not 0 <= key < len(results)
    ]:
        raise UsageError(f"A tolerance is given for output {beyond[0]}, but the op has {len(results)}.")
    findings = []
    for k, (actual, wanted) in enumerate(zip(results, expected, strict=True)):
        own, true = call.results.label(k), call.results.true_label(k)
        if own != true and own.endswith(")") and true.endswith(")"):
            findings.append(Finding("missing", own, f"has another key than the reference's {true}"))
        elif actual is None:
            if wanted is not None:
                findings.append(Finding("missing", call.results.name(k), "is None but should be an array"))
        elif finding := inferred_finding(call, k, actual):
            findings.append(finding)
        elif wanted is None and call.reference:
            call.record.note(f"Not checked: {call.results.name(k)}, for which the reference gives None.")
        elif wanted is not None and k not in call.results.ignored:
            if from_reference and call.reference:
                require_wide(call, k, wanted, dtype_of(actual))
            if tuple(actual.shape) != tuple(wanted.shape):
                findings.append(
                    mismatch("shape", call.results.name(k), tuple(actual.shape), tuple(wanted.shape))
                )
            elif call.results.dtype(k) is None and (finding := _dtype_finding(call, k, actual, wanted)):
                findings.append(finding)
    return findings


def inferred_finding(call: Call, k: int, actual: Array) -> Finding | None:
    if k < len(call.results.shapes) and tuple(actual.shape) != call.results.shapes[k]:
        return mismatch("shape", call.results.name(k), tuple(actual.shape), call.results.shapes[k])
    dtype = call.results.dtype(k)
    if dtype is not None and dtype_of(actual) != dtype:
        return mismatch("dtype", call.results.name(k), dtype_of(actual), dtype)
    return None


def require_wide(call: Call, k: int, expected: Array, kernel_dtype: np.dtype) -> None:
    """A reference's own rounding would be blamed on the kernel. Only a conversion's may round."""
    converts = dtype_of(expected) == kernel_dtype and kernel_dtype not in _input_dtypes(call)
    if dtype_of(expected) != widest(dtype_of(expected)) and not converts:
        raise UsageError(
            f"The reference of {call.record.operator} returned {dtype_of(expected)} for "
            f"{call.results.name(k)}. It gets float64 arrays and must return {widest(dtype_of(expected))}: "
            "remove any conversion, such "
            "as .float() or .astype(np.float32), and make new arrays in the dtype of its inputs."
        )


def _input_dtypes(call: Call) -> list[np.dtype]:
    return [dtype_of(arg) for arg in call.args if arg is not None and is_inexact(dtype_of(arg))]


def _dtype_finding(call: Call, k: int, actual: Array, expected: Array) -> Finding | None:
    """With nothing inferred or declared, a result must be of the right kind, and as fine as an input."""
    subject, inputs = call.results.name(k), _input_dtypes(call)
    remedy = f"If that is on purpose, give out_dtype={dtype_of(actual).name!r}."
    if len({dtype.kind == "c" for dtype in (dtype_of(actual), dtype_of(expected))}) > 1:
        return mismatch("dtype", subject, dtype_of(actual), dtype_of(expected))
    integers = [dtype_of(arg) for arg in call.args if arg is not None and dtype_of(arg).kind in "iu"]
    narrowed = dtype_of(actual).kind in "iu" and all(actual.itemsize < dtype.itemsize for dtype in integers)
    if narrowed and not inputs and dtype_of(expected) in integers:
        return mismatch("dtype", subject, dtype_of(actual), dtype_of(expected), remedy)
    if not is_inexact(dtype_of(actual)) or not inputs or dtype_of(actual) in MINIFLOATS:
        return None
    if unit_roundoff(dtype_of(actual)) in map(unit_roundoff, inputs):
        return None
    coarsest = max(inputs, key=unit_roundoff)
    if unit_roundoff(dtype_of(actual)) < unit_roundoff(coarsest):
        return None
    copies = any(
        x is not None
        and size_of(x) == size_of(expected)
        and np.array_equal(widen(sample(x)), sample(expected), equal_nan=True)
        for x in call.args
    )
    if copies or dtype_of(actual) == dtype_of(expected) or call.tolerance_of(k).max_ulp is not None:
        return None
    return mismatch("dtype", subject, dtype_of(actual), coarsest, remedy)
