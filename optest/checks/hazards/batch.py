"""Rows alone and among others, which shows a reduction whose order follows the size of the batch."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from ...calls.call import Constraints
from ...calls.routine import NewArray
from ...calls.stage import Stage
from ...calls.trees import whole_name
from ...frameworks import Array
from ...numerics.arrays import same_bits
from ...numerics.errors import UsageError
from ...results.findings import Finding
from .baseline import Baseline, Hazard, Trial


def _trials(baseline: Baseline) -> Iterator[Trial]:
    call = baseline.call
    named = enumerate(zip(call.names, call.args, strict=True))
    batched = [
        k for k, (name, x) in named if x is not None and whole_name(name) in call.contract.batch_invariant
    ]
    if not batched or call.cotangents:
        return
    if len(sizes := {tuple(call.args[k].shape[:1]) for k in batched}) > 1 or () in sizes:
        raise UsageError(
            "The inputs that Contract(batch_invariant=) names must share the size of a first axis."
        )
    ((size,),) = sizes
    for start, stop in dict.fromkeys([(0, 1), (size - 1, size), (size // 2, size)]) if size > 1 else ():
        rows = f"row {start}" if stop == start + 1 else f"rows {start} to {stop - 1}"
        run = partial(_alone, baseline, batched, slice(start, stop))
        yield Trial(f"when the batch of {size} is cut to {rows}", run, may_refuse=False)


def _alone(baseline: Baseline, batched: Sequence[int], rows: slice) -> list[Finding]:
    call, size, count = baseline.call, len(baseline.call.args[batched[0]]), rows.stop - rows.start
    args = [x[rows] if k in batched else x for k, x in enumerate(call.args)]

    def function(arrays: Sequence[Array], new_array: NewArray) -> Sequence[Array]:
        return call.kernel.function(
            arrays,
            lambda shape, dtype: new_array((count, *shape[1:]) if shape[:1] == (size,) else shape, dtype),
        )

    with baseline.running():
        results = Stage(replace(call, args=args, constraints=Constraints())).run(args, function=function)
    pairs = enumerate(zip(results, baseline.cold, strict=True))
    by_row = {k: (y, all_rows) for k, (y, all_rows) in pairs if y is not None and y.shape != all_rows.shape}
    if not by_row:
        raise UsageError(
            "The contract declares batch_invariant, but no output has the batch on its first axis."
        )
    return [
        Finding("unrepeatable", call.results.name(k), "differs in its bits")
        for k, (alone, all_rows) in by_row.items()
        if not same_bits(alone, all_rows[rows])
    ]


HAZARD = Hazard("batch", "Fix the order of each sum; or take batch_invariant out of the contract.", _trials)
