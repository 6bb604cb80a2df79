"""Describes one product of a convolution to cuDNN, and lists the plans that compute it precisely enough."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import cudnn

from .geometry import Geometry, Shape

# The frontend's compiled graph. Its Python wrapper inspects every buffer on every run, which takes longer
# than many convolutions do.
Graph = cudnn._pybind_module.backend_graph

_DATA_TYPES = {
    "float64": cudnn.data_type.DOUBLE,
    "float32": cudnn.data_type.FLOAT,
    "float16": cudnn.data_type.HALF,
    "bfloat16": cudnn.data_type.BFLOAT16,
}
# For each result: cuDNN's operation, and its two operands in order.
_OPERATIONS = {
    "output": (Graph.conv_fprop, "input", "filter"),
    "input": (Graph.conv_dgrad, "output", "filter"),
    "filter": (Graph.conv_wgrad, "input", "output"),
}


class Problem(NamedTuple):
    """Everything that affects a plan on one device. All three arrays are dense and aligned to 16 bytes."""

    result: str
    """"output"; or "input" or "filter", for its gradient."""
    geometry: Geometry
    filter_channels_last: bool


class Plan(NamedTuple):
    graph: Any
    position: int
    workspace_bytes: int

    @property
    def name(self) -> str:
        return self.graph.get_plan_name_at_index(self.position)

    def run(self, handle: int, first: int, second: int, result: int, workspace: int) -> None:
        """Queue the product on the handle's stream. The other arguments are device addresses."""
        self.graph._execute_plan_at_index({1: first, 2: second, 3: result}, workspace, self.position, handle)


def candidate_plans(problem: Problem, modes: list[Any], **device: Any) -> Iterator[Plan]:
    """The plans that the heuristics `modes` offer, best first, each built when it is asked for.

    `device` is `handle=` or, to plan with no GPU, `device_property=`.
    """
    graph = _describe(problem, device)
    try:
        graph.create_execution_plans(modes)
    except cudnn.cudnnGraphNotSupportedError:
        return
    graph.deselect_numeric_notes(_imprecise(problem.geometry))
    seen = set()
    for position in range(graph.get_execution_plan_count()):
        name = graph.get_plan_name_at_index(position)
        if name in seen:
            continue
        seen.add(name)
        try:
            graph.build_plan_at_index(position)
        except cudnn.cudnnGraphNotSupportedError:
            continue
        yield Plan(graph, position, graph.get_workspace_size_plan_at_index(position))


def _imprecise(geometry: Geometry) -> list[Any]:
    note = cudnn.numerical_note
    # FFT and Winograd plans lose digits, and spread a NaN to outputs that do not depend on it.
    notes = [note.DOWN_CONVERT_INPUTS, note.REDUCED_PRECISION_REDUCTION, note.FFT, note.WINOGRAD]
    if geometry.dtype == "float32" and not geometry.allow_tf32:
        notes.append(note.TENSOR_CORE)
    return notes


def _describe(problem: Problem, device: dict[str, Any]) -> Any:
    geometry = problem.geometry
    stored = _DATA_TYPES[geometry.dtype.name]
    summed = stored if geometry.dtype == "float64" else cudnn.data_type.FLOAT
    graph = Graph(io_data_type=stored, compute_data_type=summed, **device)
    shapes = {"input": geometry.input_shape, "filter": geometry.filter_shape, "output": geometry.output_shape}
    strides = {
        role: _strides(shape, problem.filter_channels_last if role == "filter" else geometry.channels_last)
        for role, shape in shapes.items()
    }
    operation, *roles = _OPERATIONS[problem.result]
    result = operation(
        graph,
        *(graph.tensor(shapes[role], strides[role], uid=uid) for uid, role in enumerate(roles, 1)),
        pre_padding=geometry.pad_before,
        post_padding=geometry.pad_after,
        stride=geometry.strides,
        dilation=geometry.dilations,
    )
    result.set_output(True).set_uid(3).set_dim(shapes[problem.result]).set_stride(strides[problem.result])
    graph.validate()
    graph.build_operation_graph()
    return graph


def _strides(shape: Shape, channels_last: bool) -> Shape:
    _, channels, height, width = shape
    inner = (1, width * channels, channels) if channels_last else (height * width, width, 1)
    return channels * height * width, *inner
