"""A real call as a saved case, and back."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ...calls.contract import Contract
from ...calls.modules import state_of
from ...calls.signatures import Function, name_of
from ...calls.trees import map_leaves, named_leaves, rebuild
from ...frameworks import Device, framework_of, get_framework, nearest_device
from ...frameworks.torch_modules import module_of, submodules_by_name
from ...frameworks.transfers import handed_to, settled
from ...inputs.layouts import Layout
from ...numerics.arrays import on_host
from ...numerics.errors import UsageError, unknown_name
from ...results.cases import Case, is_storable, load_case
from ...results.records import Record
from ...results.settings import settings
from ..arguments import gather
from ..boundary import Outcome, conclude, entry_point
from ..reading import Read
from .snapshot import Snapshot, Terms, for_layers

DISK_BYTES = 2**30
"""For all the real calls in the folder of cases. Unlike generated ones, they are never made smaller."""
_PREFIX = "call-"
_HEADER_BYTES = 2**14


def saved_lines(
    snapshot: Snapshot, record: Record, seed: int, disk_bytes: int = DISK_BYTES
) -> dict[str, str]:
    """Save a wrong call. Returns the lines that tell how to run it again."""
    arrays = [x for x in (*snapshot.read.arguments.args, *snapshot.cotangents) if x is not None]
    with suppress(OSError, UsageError):
        used = sum(path.stat().st_size for path in Path(settings.case_dir).glob(f"{_PREFIX}*.optest"))
        if used + sum(x.nbytes for x in arrays) + _HEADER_BYTES > disk_bytes:
            return {"saved": f"Nothing: the calls in {settings.case_dir} would pass {disk_bytes:,} bytes."}
        case, left_out = _case_of(snapshot, record.check, seed)
        stem = f"{_PREFIX}{snapshot.terms.layer or record.operator}-{record.check}"
        path = os.path.relpath(case.save_in(settings.case_dir, stem))
        without = f", without {', '.join(left_out)}" if left_out else ""
        return {"saved": path + without, "replay": f"optest.replay({path!r}, op, reference=reference)"}
    return {"saved": "The case could not be saved."}


def _case_of(snapshot: Snapshot, check: str, seed: int) -> tuple[Case, list[str]]:
    """And the names of the objects that no file can hold."""
    read, arguments, left_out = snapshot.read, snapshot.read.arguments, []

    def stored(name: str, tree: Any) -> Any:
        leaves = named_leaves(name, tree)
        lost = [n for n, x in leaves.items() if not framework_of(x) and not is_storable(x)]
        left_out.extend(lost)
        return rebuild(
            tree, [None if n in lost else on_host(x) if framework_of(x) else x for n, x in leaves.items()]
        )

    inputs = arguments.inputs
    trees = rebuild(inputs.nesting, [inputs.constants.get(k, x) for k, x in enumerate(arguments.args)])
    values = {name: stored(name, tree) for name, tree in zip(inputs.names, trees, strict=True)}
    how = {
        "terms": asdict(snapshot.terms),
        "attrs": {name: stored(name, x) for name, x in arguments.attrs.items()},
        "cotangents": stored("grad_out", list(snapshot.cotangents)),
        "framework": read.framework.name,
        "device": tuple(read.device),
        "hosted": sorted(arguments.hosted),
        "wrt": [arguments.names[k] for k in read.marked],
        "layouts": [layout and tuple(layout) for layout in read.layouts],
    }
    return Case(values, {"real call": how}, check, seed), left_out


@entry_point
def replay(
    case: Case | str | PathLike[str],
    op: Function,
    *,
    reference: Function,
    contract: Contract | None = None,
    attrs: Mapping[str, Any] | None = None,
) -> Record:
    """Judge again a call that `watch` saved, or a layer's call from a check of two modules.

    The case has the inputs, the weights, their layouts and the cotangents. It runs on the device that it came
    from, or on the CPU where there is no such device.

    Args:
        case: The file that the failure named.
        op: As in the failing check. For a layer, give the whole model or the layer itself.
        reference: Likewise.
        contract: As in the failing check.
        attrs: By name, the arguments that no file can hold, such as a cache. They are otherwise None.

    Returns:
        What was checked, and what could not be.

    Raises:
        KernelError: The call is still wrong.
        UsageError: The file is not such a case, or does not fit `op`.

    Example:
        >>> replay(".optest/cases/call-blocks_1_norm-output-3f2a9c01de.optest", model, reference=plain)
    """
    case = case if isinstance(case, Case) else load_case(case)
    if "real call" not in case.attrs:
        raise UsageError("This case comes from a declared class: run it with that class's replay.")
    layer, contract = case.attrs["real call"]["terms"]["layer"], contract or Contract()
    if layer is not None:
        op, reference, contract = _part(op, layer), _part(reference, layer), for_layers(contract)
    snapshot = _restored(case, op, attrs or {})
    record = snapshot.record(op, case.check)

    def check() -> Outcome:
        findings = snapshot.findings(op, reference, contract, record, case.seed)
        return Outcome(findings, snapshot.described(findings[0], case.seed) if findings else {})

    return conclude(record, check)


def _part(model: Function, layer: str) -> Function:
    if module_of(model) is None:
        raise UsageError(f"The case is a call of the layer {layer}, so op and reference must be modules.")
    return submodules_by_name(module_of(model)).get(layer, model)


def _restored(case: Case, op: Function, given: Mapping[str, Any]) -> Snapshot:
    how = case.attrs["real call"]
    terms, framework = Terms(**how["terms"]), get_framework(how["framework"])
    device = nearest_device(framework, Device(*how["device"]))
    for name in given:
        if name not in (known := [*terms.names, *how["attrs"]]):
            raise unknown_name("argument", name, known, "The saved call")

    def on_device(value: Any) -> Any:
        return settled(handed_to(framework, device, value)) if isinstance(value, np.ndarray) else value

    inputs = {name: map_leaves(on_device, tree) for name, tree in case.inputs.items()}
    passed = {name: given.get(name, inputs.pop(name)) for name in terms.names}
    attrs = {name: given.get(name, value) for name, value in how["attrs"].items()}
    state = {name.removeprefix("self."): x for name, x in inputs.items()}
    tables = state_of(op)
    own = {name: tuple(x.shape) for table in tables for name, x in table.items()}
    if own != {name: tuple(x.shape) for name, x in state.items()}:
        raise UsageError(
            f"The case has the weights ({', '.join(state)}), which do not fit those of {name_of(op)} "
            f"({', '.join(own)}) in name and shape."
        )
    weights, buffers = ({name: state[name] for name in table} for table in tables)
    arguments = gather(passed, attrs, weights, buffers)
    hosted = frozenset(how["hosted"] if device.place == "cuda" else ())
    layouts = [layout and Layout(*layout) for layout in how["layouts"]]
    marked = [k for k, name in enumerate(arguments.names) if name in how["wrt"]]
    read = Read(replace(arguments, hosted=hosted), framework, device, layouts, marked)
    return Snapshot(read, terms, how["cotangents"])
