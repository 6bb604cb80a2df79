"""Compares arrays that the caller has made, on their own device where they are large."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..frameworks import Array, Framework, framework_of
from ..numerics.blocks import blocks, sample
from ..numerics.compare import (
    accepts_zeros,
    aggregate_limit,
    can_screen,
    compare,
    sample_scale,
    screen,
    signature,
)
from ..numerics.dtypes import FLOAT8, FLOAT32, as_dtype, is_inexact, unit_roundoff, widen
from ..numerics.tolerances import Standard, Tolerance, coarsest
from ..records import Record
from .findings import Finding, cannot_fail, mismatch, value_finding

_ON_DEVICE_FROM, _DEVICE_BYTES = 1 << 18, 200 << 20


def close_findings(
    actual: Sequence[Array], expected: Sequence[Array], tolerance: Tolerance, record: Record
) -> list[Finding]:
    if len(actual) != len(expected):
        return [Finding("missing", "actual", f"has {len(actual)} array(s) but should have {len(expected)}")]
    subjects = ["actual"] if len(actual) == 1 else [f"actual[{k}]" for k in range(len(actual))]
    pairs = zip(subjects, actual, expected, strict=True)
    return [finding for triple in pairs for finding in _findings(*triple, tolerance, record)]


def _findings(
    subject: str, actual: Array, expected: Array, tolerance: Tolerance, record: Record
) -> Iterator[Finding]:
    storage, wanted = as_dtype(actual.dtype), as_dtype(expected.dtype)
    if tuple(actual.shape) != tuple(expected.shape):
        yield mismatch("shape", subject, tuple(actual.shape), tuple(expected.shape))
        return
    if (storage.kind == "c") != (wanted.kind == "c") or (
        is_inexact(storage) != is_inexact(wanted) and expected.shape
    ):
        yield mismatch("dtype", subject, storage, wanted)
        return
    standard = Standard(coarsest([storage, wanted]), storage, tolerance=tolerance)
    owner, other = framework_of(actual), framework_of(expected)
    assert owner and other
    if _share_memory(owner, actual, expected):
        complaint = "lies in the same memory as expected, so this test cannot fail"
        yield Finding(
            "tolerance", subject, complaint, remedy="Copy the expected values before the kernel runs."
        )
        return
    used = _clear_on_device(owner, actual, expected, standard) if owner is other else None
    if used is not None:
        record.count(used, standard.loosened())
        return
    found, values = owner.to_numpy(actual), other.to_numpy(expected)
    result = compare(found, values, standard)
    record.count(result.used, standard.loosened())
    if not result.passed:
        yield value_finding(subject, found, values, result, standard)
    elif accepts_zeros(values, standard):
        yield cannot_fail(subject, standard)


def _share_memory(owner: Framework, actual: Array, expected: Array) -> bool:
    if not owner.has_views or not owner.owns(expected) or not math.prod(actual.shape) or not actual.shape:
        return False
    return actual.dtype == expected.dtype and owner.layout(actual) == owner.layout(expected)


def _clear_on_device(owner: Framework, actual: Array, expected: Array, standard: Standard) -> float | None:
    """The share of the tolerance used, if the arrays pass without leaving their GPU. Else None."""
    device, total = owner.device_of(actual), math.prod(actual.shape)
    dtypes = standard.storage, as_dtype(expected.dtype)
    if device.place == "cpu" or device != owner.device_of(expected) or total < _ON_DEVICE_FROM:
        return None
    if not can_screen(standard) or not is_inexact(dtypes[0]) or set(dtypes) & set(FLOAT8):
        return None
    work = np.result_type(*(FLOAT32 if dtype.itemsize < 4 else dtype for dtype in dtypes))
    if dtypes[0] == dtypes[1] and owner.reduces_half_in_float32 and not standard.tolerance.given():
        work = dtypes[0]
    # Two temporaries a block, and a copy of each array that is converted.
    size = _DEVICE_BYTES // work.itemsize // (2 + sum(dtype != work for dtype in dtypes))

    def screen_blocks(xp: Any, found: Array, wanted: Array, masked: bool) -> Array:
        figures: list[Array] = []
        kind = getattr(xp, work.name)
        for block in blocks(tuple(found.shape), size // (3 if masked else 1)):
            first, second = xp.asarray(found[block], dtype=kind), xp.asarray(wanted[block], dtype=kind)
            if masked:
                same = (first == second) | (xp.isnan(first) & xp.isnan(second))
                first, second = xp.where(same, 1, first), xp.where(same, 1, second)
            figures.extend(screen(xp, first, second, standard, scale))
        return xp.stack(figures).reshape(-1, 2)

    run = owner.on_device(screen_blocks)
    if run is None:
        return None
    with owner.activate(device, wide=work.itemsize > 4):
        samples = owner.to_numpy(sample(actual)), owner.to_numpy(sample(expected))
        magnitudes = np.nan_to_num(np.abs(widen(samples[1])), posinf=0)
        if np.count_nonzero(magnitudes) < 32:
            # Too sparse for a sample to show the scale, so nothing is granted for it.
            magnitudes = np.zeros_like(magnitudes)
        scale = sample_scale(samples[1], magnitudes, total, standard)
        figures = widen(owner.to_numpy(run(actual, expected, False))).real
        if np.isnan(figures).any():
            figures = widen(owner.to_numpy(run(actual, expected, True))).real
    # The figures are rounded too, so a result at the very limit is left to the full rule.
    used = float(figures[:, 0].max()) * (1 + 4 * unit_roundoff(work))
    if standard.tolerance.given():
        return used if used <= 1 and not accepts_zeros(samples[1], standard) else None
    aggregate = math.sqrt(figures[:, 1].sum(dtype=float) / scale.nonzero) / aggregate_limit(standard, scale)
    return (
        max(used, aggregate) if used <= 1 and aggregate <= 1 and not signature(*samples, standard) else None
    )
