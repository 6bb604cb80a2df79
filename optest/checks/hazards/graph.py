"""A CUDA graph replayed on new values, which shows work that is done on the host or outside the capture."""

from collections.abc import Iterator

from ...calls.stage import Stage
from ...results.findings import Finding
from ...results.settings import settings
from .baseline import Baseline, Hazard, Trial
from .stream import SYNCHRONISES

_CANNOT = "Not checked: CUDA graphs, since the kernel waits for the GPU."


def _trials(baseline: Baseline) -> Iterator[Trial]:
    call, contract = baseline.call, baseline.call.contract
    if call.kernel.device.place != "cuda" or "graph" not in call.kernel.framework.modes.names:
        return
    # A generator cannot be seeded in a capture, and under a sanitizer there are no memory pools.
    if not call.thorough or contract.default_stream or contract.random or settings.sanitize:
        return
    if call.kernel.hosted:
        call.record.note("Not checked: CUDA graphs, whose replays cannot read or write an input on the host.")
        return
    if SYNCHRONISES in baseline.learnt:
        call.record.note(_CANNOT)
        return

    def run() -> list[Finding]:
        captured = call.args if contract.stateful else baseline.other_values()
        with baseline.running():
            replays = Stage(call).run_in_graph(captured, call.args)
        return next(filter(None, map(baseline.same_answer, replays)), [])

    yield Trial("in a CUDA graph", run)


HAZARD = Hazard(
    "graph",
    "A replay repeats only what was queued on the stream: clear buffers and read values there; "
    "or declare Contract(skip='graph').",
    _trials,
)
