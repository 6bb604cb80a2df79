"""A case past 2^31 elements, made of one small case repeated, so that it needs no huge reference."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..calls.call import Call
from ..calls.routine import Routine
from ..calls.stage import fenced_allocations
from ..numerics.arrays import Array, Values, namespace, on_host
from ..numerics.compare import compare
from ..numerics.errors import Unsupported
from ..numerics.limits import table_limits
from ..results.findings import Fault, Finding, mismatch
from .judge import Judge
from .output import OutputJudge

ELEMENTS = 2**31 + 2**22
_CHUNK = 2**25


@np.errstate(all="ignore")
def check_huge(call: Call, axes: Sequence[int | None]) -> list[Finding]:
    """`axes` gives, for each input, the axis along which it is repeated, if it is."""
    kernel, wide, inputs = call.kernel, call.true_function(), [on_host(arg) for arg in call.args]
    assert wide
    with kernel.framework.computing(kernel.device):
        judge = OutputJudge(call, wide)
        once = [on_host(expected.values) for expected in judge.expected]
        output_axes = _output_axes(call, wide, once, axes)
        repeats = -(
            -ELEMENTS // max(x.size for x, axis in zip(inputs, axes, strict=True) if axis is not None)
        )
        try:
            with kernel.active(inputs):
                arrays = [
                    _tiled(kernel.framework.from_numpy(x.copy(), kernel.device), a, repeats)
                    for x, a in zip(inputs, axes, strict=True)
                ]
                with fenced_allocations(call) as new_array:
                    # Buffers are asked for in the order of the outputs, with the shapes of one period.
                    along = iter(output_axes)
                    results = kernel.run(
                        arrays, lambda shape, dtype: new_array(_grown(shape, next(along), repeats), dtype)
                    )
        except Fault as fault:
            return [fault.finding]
        del arrays
        for k, (result, expected, axis) in enumerate(zip(results, once, output_axes, strict=True)):
            if axis is None:
                call.record.note(
                    f"Not checked in the huge case: {call.results.name(k)}, which does not repeat."
                )
            elif finding := _first_finding(OutputJudge(call, wide), k, result, expected, axis, repeats):
                return [finding]
    return []


def _grown(shape: Sequence[int], axis: int | None, repeats: int) -> tuple[int, ...]:
    return tuple(n * repeats if a == axis else n for a, n in enumerate(shape))


def _tiled(array: Array, axis: int | None, repeats: int) -> Array:
    return array if axis is None else namespace(array).tile(array, _grown([1] * array.ndim, axis, repeats))


def _output_axes(call: Call, wide: Routine, once: Values, axes: Sequence[int | None]) -> list[int | None]:
    """The axis along which each output repeats when the inputs do."""
    twice = wide([_tiled(arg, axis, 2) for arg, axis in zip(call.args, axes, strict=True)])
    found: list[int | None] = []
    for small, large in zip(once, map(on_host, twice), strict=True):
        tilings = ((axis, _tiled(small, axis, 2)) for axis in range(small.ndim))
        standard = call.standard(0, large.dtype)
        found.append(
            next(
                (
                    a
                    for a, x in tilings
                    if x.shape == large.shape and compare(large, table_limits(x, standard)).passed
                ),
                None,
            )
        )
    if all(axis is None for axis in found):
        raise Unsupported("No output repeats when the inputs do, so a huge case would need a huge reference.")
    return found


def _first_finding(
    judge: OutputJudge, k: int, result: Array, expected: np.ndarray, axis: int, repeats: int
) -> Finding | None:
    call, period = judge.call, expected.shape[axis]
    shape = _grown(expected.shape, axis, repeats)
    if tuple(result.shape) != shape:
        return mismatch("shape", call.results.name(k), tuple(result.shape), shape)
    before = (slice(None),) * axis
    step = max(1, _CHUNK // expected.size)
    for start in range(0, repeats, step):
        chunk = result[(*before, slice(start * period, (start + step) * period))]
        periods = chunk.reshape(*shape[:axis], -1, period, *shape[axis + 1 :])
        # Periods that are equal to the first need no judging of their own.
        alike = bool((periods == periods[(*before, slice(0, 1))]).all())
        host = call.kernel.framework.to_numpy(periods[(*before, slice(0, 1 if alike else None))])
        seen = set()
        for number, values in enumerate(np.moveaxis(host, axis, 0)):
            if values.tobytes() not in seen:
                seen.add(values.tobytes())
                alone = [np.ascontiguousarray(values) if j == k else None for j in range(len(judge.expected))]
                for finding in Judge.findings(judge, alone):
                    first = (start + number) * period
                    where = f"in a case of shape {shape}, in the stretch from index {first:,} of axis {axis}"
                    return replace(finding, circumstance=where, remedy="An index of 32 bits can do this.")
    return None
