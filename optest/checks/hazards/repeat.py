"""The same call again, which shows races and state."""

from ...calls.memory import HIGH_GUARD
from ...results.findings import Finding
from .baseline import Baseline, Trial, identical

_TRIAL = Trial(
    "repeat",
    "on a second call with the same inputs",
    "A race, state kept between calls, or a read outside the inputs can do this.",
)


def findings(baseline: Baseline) -> list[Finding]:
    call = baseline.call

    def run() -> list[Finding]:
        results = baseline.run(call.args, HIGH_GUARD)
        found = baseline.same_answer(results)
        if found or not call.contract.deterministic:
            return found
        remedy = "The contract declares deterministic=True."
        return [
            Finding("unrepeatable", call.results.name(k), "differs in its bits", remedy=remedy)
            for k, pair in enumerate(zip(results, baseline.cold, strict=True))
            if not identical(pair[:1], pair[1:])
        ]

    return [] if call.contract.deterministic is False else baseline.attempt(_TRIAL, run)
