"""The check of a module: as a whole, and layer by layer where the reference is a module too."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...calls.signatures import name_of
from ...frameworks.torch_modules import module_of, runs_compiled, submodules_by_name
from ...numerics.errors import UsageError
from ...results.findings import Finding, one_line
from ...results.records import Record
from ..boundary import Outcome, outcome_of
from ..builders import Functions
from ..real.adapted import Adapted
from ..real.bound import Bind, Bound
from ..real.snapshot import described
from ..real.storing import saved_lines
from .blame import Blame, Wrong
from .pairs import Pair, paired_layers
from .recording import EARLY_CALLS, Recording
from .trunks import covered_by_whole

_SHOWN = 3
"""Findings of one layer, and other wrong layers. A fault in a model spoils a hundred gradients."""


@dataclass(frozen=True)
class LayerFinding(Finding):
    layer: str = ""
    """The submodule's name, or "" for the model itself."""


def model_outcome(subject: Functions, bind: Bind, record: Record, layers: bool) -> Outcome:
    """`subject` has an op that is a module."""
    op, reference = module_of(subject.op), module_of(subject.reference)
    kernel = Adapted(subject.op)
    truth = subject.reference if reference is None else Adapted(subject.reference, is_reference=True)  # type: ignore[arg-type]
    subject = replace(subject, op=kernel, reference=truth)

    def whole(record: Record) -> Bound:
        bound = bind(subject, record).as_coarse_as_layers(reference)
        if _is_compiled_model(op):
            record.note(
                "Not checked: layouts, streams, graphs and frozen inputs, which would recompile the model."
            )
            return bound._replace(call=replace(bound.call, thorough=False))
        return bound

    bound = whole(record)
    findings, seed = bound.findings(), bound.call.seed
    for sentence in kernel.notes():
        record.note(sentence)
    pairs = paired_layers(op, reference) if layers and reference is not None else {}
    if not pairs or not _layers_mean_the_same(subject, record):
        return outcome_of(bound.call, [LayerFinding(**vars(finding)) for finding in findings], seed)
    try:
        recording, check = Recording(pairs, bound), "output" if bound.wrt is None else "grad"
    except Exception as error:
        if findings:
            return _of_the_whole(bound, findings, record)
        raise UsageError(
            f"{record.operator} passes as a whole, but the calls of its layers could not be recorded "
            f"({one_line(error)}). To judge only the whole, give layers=False."
        ) from error
    _note_gaps(op, pairs, recording.counts, record)
    covered = covered_by_whole(recording.calls) if check == "grad" and not findings else []
    blame = Blame(pairs, subject.contract, record, seed, [f.hazard for f in findings[:1]], covered)
    wrongs = blame.among(recording.calls, check)
    if findings:
        wrongs = wrongs or blame.inside_failure(recording.calls, check)
    else:
        spare = Record(record.operator, record.check, record.place, record.dtype)
        wrongs = blame.despite_pass(wrongs, lambda: whole(spare).findings())
    for wrong in wrongs:
        blame.count(wrong.shares)
    record.count(max(record.layers.values(), default=0), [])
    if wrongs:
        return _naming(wrongs, pairs, findings, seed)
    return _of_the_whole(bound, findings, record) if findings else Outcome([])


def _is_compiled_model(op: Any) -> bool:
    return bool(submodules_by_name(op)) and any(map(runs_compiled, op.modules()))


def _layers_mean_the_same(subject: Functions, record: Record) -> bool:
    """These say what is right for the whole, and nothing of its parts."""
    given = [name for name in ("backward", "canonical", "chances") if getattr(subject, name)]
    given += [name for name in subject.tolerance.given() if name != "max_ulp"]
    if given:
        record.note(f"Not checked: each layer by itself, since {given[0]} is given for the whole.")
    return not given


def _note_gaps(op: Any, pairs: Mapping[str, Pair], counts: Mapping[str, int], record: Record) -> None:
    for name, part in {name_of(op): op, **submodules_by_name(op)}.items():
        if runs_compiled(part) and submodules_by_name(part):
            record.note(f"The compiled code of {name} was judged as a whole, and its layers uncompiled.")
    if many := [name for name in pairs if counts.get(name, 0) > EARLY_CALLS]:
        record.note(f"Only the first {EARLY_CALLS} calls of {_listed(many)} were judged alone.")


def _naming(wrongs: list[Wrong], pairs: Mapping[str, Pair], whole: Sequence[Finding], seed: int) -> Outcome:
    first = wrongs[0]
    title = f"in the layer {first.name} ({name_of(pairs[first.name].op)}), "
    context = first.snapshot.described(first.findings[0], seed)
    others = [name for name in dict.fromkeys(wrong.name for wrong in wrongs) if name != first.name]
    context["also"] = f"Wrong by themselves too: {_listed(others)}." if others else ""
    context["whole"] = "The model fails too." if whole else "The model passes as a whole, which hides this."
    context |= saved_lines(first.snapshot, first.record, seed)
    return Outcome(_in_layer(first.name, title, first.findings), context)


def _of_the_whole(bound: Bound, findings: list[Finding], record: Record) -> Outcome:
    call = bound.call
    context = described(call.names, call.args, call.attrs, findings[0], call.seed)
    if record.layers:
        context["layers"] = (
            f"The {len(record.layers)} layers that were judged alone pass, so the fault lies in "
            f"{record.operator}'s own code, in compiled code, or in a layer that has no counterpart."
        )
    return Outcome(_in_layer("", "", findings), context)


def _in_layer(name: str, title: str, findings: Sequence[Finding]) -> list[Finding]:
    return [
        LayerFinding(**vars(replace(f, subject=title + f.subject)), layer=name) for f in findings[:_SHOWN]
    ]


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:_SHOWN]) + (f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else "")
