"""The same buffers with other values, which shows stale caches and errors that last."""

from ...calls.memory import LOW_GUARD
from ...results.findings import Finding
from .baseline import Baseline, Trial

_TRIAL = Trial(
    "changed inputs",
    "on a later call with other values",
    "If it keeps values from its first call on purpose, declare Contract(stateful=True).",
)


def findings(baseline: Baseline) -> list[Finding]:
    def run() -> list[Finding]:
        return baseline.judge.redrawn(baseline.cold, lambda args: baseline.run(args, LOW_GUARD))

    if baseline.call.contract.stateful:
        baseline.call.record.note("Not checked: small errors that last, which only changed inputs show.")
        return []
    return baseline.attempt(_TRIAL, run)
