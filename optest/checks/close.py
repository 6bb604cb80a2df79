"""Compares two arrays by the table, where there is no function to rerun."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ..frameworks import Array, framework_of
from ..frameworks.transfers import settled
from ..numerics.arrays import beside, dtype_of, namespace, sample, size_of, working_dtype
from ..numerics.compare import accepts_zeros, allowed_error, compare
from ..numerics.dtypes import is_inexact
from ..numerics.lasting import resolution
from ..numerics.limits import table_limits
from ..numerics.tolerances import Standard, Tolerance, coarsest
from ..results.findings import Finding, cannot_fail, mismatch, rounding_finding, value_finding
from ..results.records import Record
from .references import ALL_EMPTY

_DEVICE_BYTES, _TEMPORARIES = 200 << 20, 4


def close_findings(
    actual: Sequence[Array], expected: Sequence[Array], tolerance: Tolerance, record: Record
) -> list[Finding]:
    if len(actual) != len(expected):
        return [Finding("missing", "actual", f"has {len(actual)} array(s) but should have {len(expected)}")]
    if not any(map(size_of, expected)):
        record.note(ALL_EMPTY)
    subjects = ["actual"] if len(actual) == 1 else [f"actual[{k}]" for k in range(len(actual))]
    pairs = zip(subjects, actual, expected, strict=True)
    return [finding for triple in pairs for finding in _findings(*triple, tolerance, record)]


def _findings(
    subject: str, actual: Array, expected: Array, tolerance: Tolerance, record: Record
) -> Iterator[Finding]:
    storage, wanted, owner = dtype_of(actual), dtype_of(expected), framework_of(actual)
    assert owner
    if tuple(actual.shape) != tuple(expected.shape):
        yield mismatch("shape", subject, tuple(actual.shape), tuple(expected.shape))
    elif (storage.kind == "c") != (wanted.kind == "c") or (
        is_inexact(storage) != is_inexact(wanted) and expected.shape
    ):
        yield mismatch("dtype", subject, storage, wanted)
    elif (
        owner.has_views
        and owner.owns(expected)
        and actual.shape
        and size_of(actual)
        and storage == wanted
        and owner.layout(actual) == owner.layout(expected)
    ):
        complaint = "lies in the same memory as expected, so this test cannot fail"
        yield Finding(
            "tolerance", subject, complaint, remedy="Copy the expected values before the kernel runs."
        )
    else:
        with owner.computing(owner.device_of(actual)):
            standard = Standard(storage, coarsest([storage, wanted]), tolerance)
            yield from table_findings(subject, settled(actual), settled(expected), standard, record)


@np.errstate(all="ignore")
def table_findings(
    subject: str, actual: Array, expected: Array, standard: Standard, record: Record
) -> list[Finding]:
    if not size_of(actual):
        return []
    actual, bounds = beside(actual, expected), table_limits(expected, standard)
    on_host = namespace(expected) is np
    result = compare(
        actual,
        bounds,
        None if on_host else _DEVICE_BYTES // _TEMPORARIES // working_dtype(actual, expected).itemsize,
    )
    if not result.passed:
        return [value_finding(subject, actual, bounds, result)]
    sampled = sample(expected)
    some = replace(bounds, expected=sampled[np.isfinite(sampled)].astype(working_dtype(sampled)))
    if crude := rounding_finding(subject, actual, bounds, result):
        return [crude]
    if standard.tolerance.given() and compare(0 * some.expected, some).passed and accepts_zeros(bounds):
        return [cannot_fail(subject, standard)]
    sizes = np.abs(some.expected[some.expected != 0])
    if standard.tolerance.given():
        finest = 1 / (np.abs(some.expected) / allowed_error(some)).max(initial=0)
    else:
        finest = resolution(sizes / np.maximum(sizes, bounds.floor), bounds.aggregate)
    record.count(
        result.used, standard.loosened(), finest if is_inexact(standard.storage) and finest < np.inf else None
    )
    return []
