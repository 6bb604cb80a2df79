"""A registered op against its schema and its fake kernel, which a compiler trusts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from ...calls.routine import NewArray
from ...calls.stage import Stage
from ...frameworks import Array
from ...inputs.layouts import LAYOUTS, Layout
from ...results.findings import Finding
from .baseline import Baseline, Hazard, Trial

_LONGEST = 300
"""Characters of the framework's own complaint."""


def _trials(baseline: Baseline) -> Iterator[Trial]:
    call = baseline.call
    if not call.typical or "schema_faults" not in call.kernel.framework.modes.names:
        return
    # A backward may call registered ops where its forward calls none. Looking there makes a model recompile.
    if baseline.own_rules & ({"schema", "vjp"} if call.cotangents and call.thorough else {"schema"}):
        yield Trial("by torch.library.opcheck", partial(_checked, baseline, call.layouts))
        if not call.contract.contiguous and not call.contract.alignment:
            # A fake kernel's empty_like keeps the strides that the real one may not.
            layouts = [None if x is None else LAYOUTS["transposed"](tuple(x.shape)) for x in call.args]
            yield Trial("by torch.library.opcheck on transposed inputs", partial(_checked, baseline, layouts))


def _checked(baseline: Baseline, layouts: Sequence[Layout | None]) -> list[Finding]:
    call, faults = baseline.call, dict[str, str | None]()

    def function(arrays: Sequence[Array], new_array: NewArray) -> Sequence[Array]:
        faults.update(
            call.kernel.framework.modes.schema_faults(lambda: call.kernel.function(arrays, new_array))
        )
        return []

    with baseline.running():
        Stage(replace(call, contract=replace(call.contract, fenced=False)), layouts).run(
            call.args, function=function
        )
    for op in (op for op, fault in faults.items() if fault is None):
        call.record.note(f"Not checked: the fake kernel of {op}, which has none.")
    return [
        Finding("schema", op, f"is not as it is registered ({' '.join(fault.split())[:_LONGEST]})")
        for op, fault in faults.items()
        if fault
    ]


HAZARD = Hazard(
    "schema",
    "Make mutates_args and the fake kernel say what the op does; or declare Contract(skip='schema').",
    _trials,
)
