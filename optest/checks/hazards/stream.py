"""A side stream behind a slow producer, which shows launches on the wrong stream."""

from ...calls.stage import Stage
from ...results.findings import Finding
from .baseline import Baseline, Trial

_TRIAL = Trial(
    "stream",
    "on a side stream, behind a slow producer",
    "Launch on the caller's current stream; or declare Contract(default_stream=True).",
)
_SHORTEST, _LONGEST = 0.003, 0.2
"""Seconds for which the producer is held up. In between, it is twice the time of a call."""


def findings(baseline: Baseline) -> list[Finding]:
    call = baseline.call

    def run() -> list[Finding]:
        delay = min(max(2 * baseline.stage.seconds, _SHORTEST), _LONGEST)
        with baseline.running():
            results = Stage(call).run_on_side_stream(call.args, delay)
        return [] if results is None else baseline.same_answer(results)

    return (
        []
        if call.contract.default_stream or call.kernel.device.place == "cpu"
        else baseline.attempt(_TRIAL, run)
    )
