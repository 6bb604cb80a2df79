"""Results that a test states as arrays, as the explicit form does."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from ..calls.call import Call
from ..calls.routine import Routine
from ..numerics.arrays import Array, Values, dtype_of
from ..numerics.dtypes import FLOAT64
from ..numerics.errors import tolerated
from ..numerics.tolerances import Standard
from ..results.findings import Finding
from .capacity import within_memory
from .close import table_findings
from .hazards import run_trials
from .judge import Rerun, Verdicts
from .output import OutputJudge
from .shapes import shape_findings
from .simulation import Expected, Simulator


def check_stated(call: Call, stated: Values, originals: Values | None) -> list[Finding]:
    """The test may have made `stated` from unrounded `originals` of the arguments."""
    with within_memory(call, gradient=False):
        wide = call.true_function()

        def make_judge(call: Call) -> Verdicts:
            if wide is None:
                return _TableJudge(call, stated)
            # Rounding an input can move a result a long way, so stated values are reached by two links.
            linked = originals and _wide_kernel_agrees(call, wide, stated, originals)
            return OutputJudge(call, wide) if linked else _StatedJudge(call, wide, stated)

        return run_trials(call, make_judge)


@np.errstate(all="ignore")
def _wide_kernel_agrees(call: Call, wide: Routine, stated: Values, originals: Values) -> bool:
    """If not, the values were made from the rounded inputs, or the test or that kernel is wrong."""
    contract = replace(call.contract, precision=None if wide.precision == FLOAT64 else "float32")
    first = replace(call.with_results(dtypes=()), kernel=wide, args=originals, contract=contract)
    return not _StatedJudge(first, wide, stated).findings(wide(originals))


class _StatedJudge(OutputJudge):
    """The wide kernel shows each element's spread, and what is right at other values."""

    def __init__(self, call: Call, wide: Routine, stated: Values) -> None:
        super().__init__(call, wide)
        self.stated = stated
        self.truth = self.spreads.truth = Simulator(call, wide, exact_choices=False)

    @cached_property
    def expected(self) -> list[Expected]:
        return [Expected(values) for values in self.stated]

    def misshapen(self, results: Values) -> list[Finding]:
        return shape_findings(self.call, results, self.stated, from_reference=False)

    def standard(self, k: int, storage: np.dtype) -> Standard:
        return self.call.standard(k, storage, dtype_of(self.stated[k]))

    def begin(self, k: int, actual: Array, standard: Standard, base: Array = None) -> None:
        super().begin(k, actual, standard, self._bases_of_runs[k] if k < len(self._bases_of_runs) else None)

    @cached_property
    def _bases_of_runs(self) -> Values:
        with tolerated():
            return self.wide(self.call.args)
        return []


class _TableJudge:
    """For an operator with no wide kernel, which leaves nothing to rerun."""

    def __init__(self, call: Call, stated: Values) -> None:
        self.call, self.stated = call, stated

    def findings(self, results: Values) -> list[Finding]:
        call = self.call
        return shape_findings(call, results, self.stated, from_reference=False) or [
            finding
            for k, (actual, expected) in enumerate(zip(results, self.stated, strict=True))
            if expected is not None and k not in call.results.ignored
            for finding in table_findings(
                call.results.name(k),
                actual,
                expected,
                call.standard(k, dtype_of(actual), dtype_of(expected)),
                call.record,
            )
        ]

    def later(self, args: Values, results: Values) -> list[Finding]:
        return []

    def redrawn(self, cold: Values, rerun: Rerun) -> list[Finding]:
        self.call.record.note("Not checked: changed inputs, for want of a reference or a wider kernel.")
        return []

    def conclude(self) -> list[Finding]:
        return []
