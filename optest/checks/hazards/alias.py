"""An input passed as the buffer for a result, which shows reads of what has been overwritten."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ...calls.routine import NewArray
from ...calls.stage import Stage
from ...calls.trees import whole_name
from ...frameworks import Array
from ...numerics.arrays import dtype_of
from ...numerics.errors import UsageError
from ...results.findings import Finding
from .baseline import Baseline, Hazard, Trial


def _trials(baseline: Baseline) -> Iterator[Trial]:
    call = baseline.call
    # A backward may still need the forward's inputs.
    for k, name in enumerate(call.names[: call.cotangents or None]):
        if whole_name(name) in call.contract.may_alias and call.args[k] is not None:
            like = tuple(call.args[k].shape), dtype_of(call.args[k])
            places = [j for j, buffer in enumerate(baseline.stage.buffers) if buffer == like]
            if not places and (not baseline.stage.buffers or not call.generated):
                raise UsageError(
                    f"Contract(may_alias=) names {whole_name(name)}, but the kernel takes no buffer of its "
                    "shape and dtype. Give the op a parameter named out, or the backward one named grads."
                )
            for j in places[-1:] if call.cotangents else places[:1]:
                yield Trial(f"with {name} as its buffer", partial(_aliased, baseline, k, j), may_refuse=False)


def _aliased(baseline: Baseline, k: int, place: int) -> list[Finding]:
    call = baseline.call

    def function(arrays: Sequence[Array], new_array: NewArray) -> Sequence[Array]:
        numbers = iter(range(len(baseline.stage.buffers)))

        def buffer(shape: tuple[int, ...], dtype: np.dtype) -> Array:
            return arrays[k] if next(numbers) == place else new_array(shape, dtype)

        return call.kernel.function(arrays, buffer)

    contract = replace(call.contract, in_place=(*call.contract.in_place, whole_name(call.names[k])))
    with baseline.running():
        results = Stage(replace(call, contract=contract)).run(call.args, function=function)
    return baseline.same_answer(results)


HAZARD = Hazard(
    "alias", "Read each element before it is written; or take it out of Contract(may_alias=...).", _trials
)
