"""The calls that every check makes: the first, and then one hazard after another."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ...calls.call import Call
from ...calls.stage import Stage
from ...numerics.errors import UsageError
from ...results.findings import Fault, Finding, raised
from ..judge import Verdicts
from ..precision import with_precision_advice
from ..simulation import UNTRACED
from . import (
    alias,
    autocast,
    backward_twice,
    batch,
    buffer_layouts,
    changed,
    every_config,
    forward_mode,
    graph,
    layouts,
    repeat,
    schema,
    sign_of_zero,
    some_gradients,
    stream,
    training,
    two_forwards,
    vmap,
)
from .baseline import Baseline

HAZARDS = [
    module.HAZARD
    for module in (
        *(repeat, changed, sign_of_zero, training, layouts, buffer_layouts, alias, batch),
        *(some_gradients, backward_twice, two_forwards, forward_mode, vmap, autocast),
        *(schema, stream, graph, every_config),
    )
]


@np.errstate(all="ignore")
def run_trials(call: Call, make_judge: Callable[[Call], Verdicts]) -> list[Finding]:
    """The findings of the first call that has any."""
    judge, stage = make_judge(call), Stage(call, call.layouts)
    try:
        with every_config.watching(call) as tuners:
            cold = stage.run(call.args)
    except Fault as fault:
        return [fault.finding]
    except Exception as error:
        if not call.generated or isinstance(error, UsageError):
            raise
        return [raised(error)]
    _note_what_is_unwatched(call)
    baseline = Baseline(call, judge, stage, cold, make_judge)
    found = every_config.naming(tuners, judge.findings(cold)) or next(
        filter(None, map(baseline.findings, HAZARDS)), []
    )
    del baseline
    if not found:
        del stage  # Its memory makes room for the last simulated runs.
        return judge.conclude()
    del judge

    def judged(other: Call) -> list[Finding]:
        lenient = Baseline(other, make_judge(other), stage, cold, make_judge)
        return lenient.judge.findings(cold) or lenient.findings(changed.HAZARD)

    found = with_precision_advice(call, found, cold, judged)
    if UNTRACED in call.record.notes and found[0].index is not None and not found[0].remedy:
        found[0] = replace(
            found[0], remedy=f"{UNTRACED} A reference in plain array operations gets truer limits."
        )
    return found


def _note_what_is_unwatched(call: Call) -> None:
    framework = call.kernel.framework
    if not framework.has_views:
        call.record.note(f"Not checked: fences, layouts and streams, which {framework.name} hides.")
    elif framework.unfenced and call.contract.fenced:
        call.record.note(f"Not fenced: {framework.unfenced}.")
