"""The forward under autocast and the backward outside it, which shows dtypes that are mixed."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...calls.routine import NewArray
from ...frameworks import Array
from ...numerics.arrays import cast, dtype_of
from ...numerics.dtypes import FLOAT32
from ...numerics.errors import UsageError
from ...results.findings import Finding
from ..redraws import plain_faults
from .baseline import Baseline, Hazard, Trial, identical


def _trials(baseline: Baseline) -> Iterator[Trial]:
    call, forward = baseline.call, baseline.call.origin.kernel
    if (
        not call.contract.autocast
        or not call.thorough
        or (call.cotangents and not baseline.is_first_backward)
    ):
        return
    if "autocast" not in forward.framework.modes.names:
        raise UsageError(f"The contract declares autocast, which {forward.framework.name} does not have.")
    if FLOAT32 not in call.origin.float_dtypes():
        call.record.note("Not checked: autocast, which needs a float32 input.")
        return

    def function(arrays: Sequence[Array], new_array: NewArray) -> Sequence[Array]:
        with forward.framework.modes.autocast(forward.device.place):
            return forward.function(arrays, new_array)

    def run() -> list[Finding]:
        kernel = replace(forward, function=function)
        kernel = kernel.backward(call.cotangents, call.wrt) if call.cotangents else kernel  # type: ignore[assignment]
        pairs = zip(baseline.run_as(kernel.function), baseline.cold, strict=True)
        # Either precision is right for a result.
        results = [y if y is None or cold is None else cast(y, dtype_of(cold)) for y, cold in pairs]
        if identical(results, baseline.cold):
            return []
        coarse = replace(call, contract=replace(call.contract, precision="bfloat16"))
        return plain_faults(baseline.make_judge(coarse).findings(results))

    yield Trial("with the forward under autocast", run, may_refuse=False)


HAZARD = Hazard(
    "autocast", "Use torch.amp.custom_fwd and custom_bwd; or take autocast out of the contract.", _trials
)
