"""Describes a problem to cuDNN, and builds the plans that cuDNN offers for it."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import cudnn
import cupy

from .problem import Problem

# The frontend's compiled graph. Its Python wrapper inspects every buffer on every run, which takes longer
# than many convolutions do.
Graph = cudnn._pybind_module.backend_graph

_DATA_TYPES = {
    "float64": cudnn.data_type.DOUBLE,
    "float32": cudnn.data_type.FLOAT,
    "float16": cudnn.data_type.HALF,
    "bfloat16": cudnn.data_type.BFLOAT16,
}
_OPERATIONS = {"output": Graph.conv_fprop, "input": Graph.conv_dgrad, "filter": Graph.conv_wgrad}
_COMPILED = cudnn.behavior_note.RUNTIME_COMPILATION
_SMALL_MULTIPLICATIONS = 1 << 20


class Plan(Protocol):
    @property
    def name(self) -> str: ...

    def run(self, handle: int, first: int, second: int, result: int) -> None:
        """Queue the product on the current stream, which is the handle's. The arrays are given by address."""


@dataclass(frozen=True, eq=False)
class EnginePlan:
    graph: Any
    position: int
    workspace_bytes: int

    @property
    def name(self) -> str:
        return self.graph.get_plan_name_at_index(self.position)

    def run(self, handle: int, first: int, second: int, result: int) -> None:
        # CuPy's pool reuses freed memory only on the stream that had it, so no other stream shares this.
        workspace = cupy.cuda.alloc(self.workspace_bytes) if self.workspace_bytes else None
        # In the order of their uids.
        addresses = array("Q", (first, second, result))
        self.graph._execute_with_raw_ptrs(
            *addresses.buffer_info(), workspace.ptr if workspace else 0, handle, self.position
        )


def is_small(problem: Problem) -> bool:
    """Whether launching takes longer than computing, so that no plan is worth waiting for."""
    return problem.multiplications <= _SMALL_MULTIPLICATIONS


def engine_plans(problem: Problem, handle: int) -> Iterator[EnginePlan]:
    """cuDNN's plans in the order of its heuristics. Each is built only when it is asked for."""
    graph = _describe(problem, handle)
    try:
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    except cudnn.cudnnGraphNotSupportedError:
        return
    graph.deselect_numeric_notes(_unwanted_notes(problem))
    exhaustive = problem.geometry.exhaustive_search
    if is_small(problem) and not exhaustive:
        graph.deselect_behavior_notes([_COMPILED])
    positions: dict[str, int] = {}
    for position in range(graph.get_execution_plan_count()):
        positions.setdefault(graph.get_plan_name_at_index(position), position)

    built = set()
    for position in positions.values():
        engine, _ = graph.get_engine_and_knobs_at_index(position)
        # Compiling takes a good part of a second, and an engine's first variant is nearly always its best.
        if (
            engine in built
            and not exhaustive
            and _COMPILED in graph.get_behavior_notes_for_plan_at_index(position)
        ):
            continue
        try:
            graph.build_plan_at_index(position)
        except cudnn.cudnnGraphNotSupportedError:
            continue
        built.add(engine)
        yield EnginePlan(graph, position, graph.get_workspace_size_plan_at_index(position))


def _unwanted_notes(problem: Problem) -> list[Any]:
    note = cudnn.numerical_note
    notes = [note.DOWN_CONVERT_INPUTS]
    # Elsewhere the probe decides, because some of the fastest plans have this note and yet sum in float32.
    if problem.result == "filter" or is_small(problem):
        notes.append(note.REDUCED_PRECISION_REDUCTION)
    if problem.geometry.dtype == "float32" and not problem.geometry.allow_tf32:
        notes.append(note.TENSOR_CORE)
    if is_small(problem):
        # These mix the rounding errors of a whole tile, which only their speed on large problems excuses.
        notes += [note.FFT, note.WINOGRAD]
    return notes


def _describe(problem: Problem, handle: int) -> Any:
    geometry = problem.geometry
    stored = _DATA_TYPES[geometry.dtype.name]
    summed = stored if geometry.dtype == "float64" else cudnn.data_type.FLOAT
    graph = Graph(io_data_type=stored, compute_data_type=summed, handle=handle)
    operands = enumerate(problem.roles[:2], 1)
    result = _OPERATIONS[problem.result](
        graph,
        *(graph.tensor(problem.shape(role), problem.strides(role), uid=uid) for uid, role in operands),
        padding=geometry.pad_before,
        stride=geometry.strides,
        dilation=geometry.dilations,
    )
    result.set_output(True).set_uid(3)
    result.set_dim(problem.shape(problem.result)).set_stride(problem.strides(problem.result))
    graph.validate()
    graph.build_operation_graph()
    return graph
