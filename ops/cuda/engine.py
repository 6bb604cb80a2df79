"""`ElementwiseKernel`: a few C++ expressions, run over CuPy arrays of any layout in one launch."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from optest import UsageError, as_dtype

from . import device
from .arrays import Array, is_cupy, type_name
from .broadcasting import Broadcast, broadcast
from .buffers import check_buffer_memory, check_buffer_views
from .planning import ADD_UP, View, axis_order, new_view, schedule
from .source import C_TYPES, PACK_BYTES, Functor, Instantiation, Structure, working_dtype

MAX_OPERANDS = 32
"""Inputs and outputs together. The geometry of more would not fit among a kernel's parameters."""
_PLANS_KEPT = 1024
_BYTE = np.dtype(np.uint8)


class _Plan(NamedTuple):
    allocators: list[Callable[[], Array]]
    """For each output and then each scratch array. They give None for an output that is not wanted."""
    launchers: list[Callable[[list[Array]], None]]


class ElementwiseKernel:
    """A fused CUDA kernel with one output for each of the C++ expressions in `outputs`.

    The expressions name the `inputs`, whose half and float8 values are widened to float. They may use
    `T`, the type that the first input is computed in, and what `setup` (statements that run for each
    element) and `preamble` (functions) define. `sum_to` names an input for each output: that output has
    the input's shape, and is summed over the axes along which the input was broadcast, as a gradient is.
    """

    def __init__(
        self,
        name: str,
        inputs: Sequence[str],
        outputs: Sequence[str],
        *,
        setup: str = "",
        preamble: str = "",
        sum_to: Sequence[str] | None = None,
    ) -> None:
        self.name = name
        self.functor = Functor(
            name, _texts(name, "inputs", inputs), _texts(name, "outputs", outputs), setup, preamble
        )
        self.sum_to = None if sum_to is None else _texts(name, "sum_to", sum_to)
        self._check_definition()
        self._plan = lru_cache(_PLANS_KEPT)(self._make_plan)

    def __call__(
        self,
        *inputs: Array,
        axis: int = -1,
        out: Sequence[Array] | Array | None = None,
        out_dtypes: Sequence[Any] | None = None,
        wanted: Sequence[bool] | None = None,
    ) -> Any:
        """The output, or a tuple of them, computed on the current stream.

        `axis` is where inputs of lower rank start; -1 broadcasts as NumPy does. Outputs are written to the
        buffers `out`, or made with `out_dtypes`, which default to the one dtype of the inputs. An output for
        which `wanted` is False is not stored, and is None.
        """
        buffers = None if out is None else self._buffers(out)
        input_views = self._views(self.functor.inputs, inputs)
        buffer_views = buffers and self._views([f"out[{i}]" for i in range(len(buffers))], buffers)
        if type(axis) is not int:
            axis = self._frame(list(map(View._make, input_views)), axis).axis
        dtypes = None if out_dtypes is None else self._per_output("out_dtypes", out_dtypes)
        wanted = None if wanted is None else self._per_output("wanted", wanted)
        allocators, launchers = self._plan(device.current(), input_views, axis, buffer_views, dtypes, wanted)
        arrays = [*inputs, *[allocate() for allocate in allocators]]
        outputs = slice(len(inputs), len(inputs) + len(self.functor.outputs))
        if buffers:
            check_buffer_memory(self.name, dict(zip(self.functor.inputs, inputs, strict=True)), buffers)
            arrays[outputs] = buffers
        for launch in launchers:
            launch(arrays)
        results = arrays[outputs]
        return results[0] if len(results) == 1 else tuple(results)

    def instantiations(self, dtypes: Sequence[Any]) -> Iterator[Instantiation]:
        """Every kernel that a call can launch, given the dtypes of the inputs and then of the outputs."""
        types = tuple(map(as_dtype, dtypes))
        for structure in Structure:
            if self.sum_to or structure is not Structure.SUMMING:
                yield Instantiation(self.functor, types, structure)
        for dtype in set(types[len(self.functor.inputs) :] if self.sum_to else ()):
            yield Instantiation(ADD_UP, (working_dtype(dtype), dtype), Structure.SUMMING)

    def _check_definition(self) -> None:
        name, inputs, outputs = self.functor[:3]
        for identifier in (name, *inputs):
            if not isinstance(identifier, str) or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", identifier):
                raise UsageError(
                    f"ElementwiseKernel needs names that are C++ identifiers, not {identifier!r}."
                )
        if len(set(inputs)) < len(inputs):
            raise UsageError(f"{name} needs a different name for each input, but inputs={list(inputs)}.")
        if len(inputs) + len(outputs) > MAX_OPERANDS:
            raise UsageError(
                f"{name} has {len(inputs)} inputs and {len(outputs)} outputs, "
                f"but a kernel can have at most {MAX_OPERANDS} in all."
            )
        if self.sum_to and (len(self.sum_to) != len(outputs) or not set(self.sum_to) <= set(inputs)):
            raise UsageError(
                f"{name} needs sum_to to name one of {list(inputs)} for each of its {len(outputs)} outputs, "
                f"but sum_to={list(self.sum_to)}."
            )

    def _per_output(self, argument: str, values: Any) -> tuple[Any, ...]:
        count = len(self.functor.outputs)
        if not isinstance(values, tuple | list) or len(values) != count:
            shown = (
                f"{len(values)} values"
                if isinstance(values, tuple | list)
                else f"one {type(values).__name__}"
            )
            raise UsageError(f"{self.name} needs {argument} to be a list of {count}, but it is {shown}.")
        return tuple(values)

    def _buffers(self, out: Any) -> tuple[Array, ...]:
        alone = len(self.functor.outputs) == 1 and not isinstance(out, tuple | list)
        return self._per_output("out", [out] if alone else out)

    def _views(self, names: Sequence[str], arrays: Sequence[Array]) -> tuple[tuple[Any, ...], ...]:
        """The fields of a `View` for each array. Plain tuples are quicker to make."""
        if len(arrays) != len(names):
            raise UsageError(
                f"{self.name} takes the inputs {', '.join(names)}, but got {len(arrays)} arrays."
            )
        views, current = [], None
        for name, array in zip(names, arrays, strict=True):
            if not is_cupy(array):
                raise UsageError(f"{self.name} needs {name} to be a CuPy array, not {type_name(array)}.")
            memory, current = array.data, device.current() if current is None else current
            if memory.device_id != current:
                raise UsageError(
                    f"{self.name} runs on the current device, {current}, but {name} is on device "
                    f"{memory.device_id}. Call it inside `with {name}.device:`."
                )
            views.append((array.shape, array.strides, array.dtype, memory.ptr % PACK_BYTES))
        return tuple(views)

    def _frame(self, inputs: Sequence[View], axis: int) -> Broadcast:
        shapes = {name: view.shape for name, view in zip(self.functor.inputs, inputs, strict=True)}
        return broadcast(self.name, shapes, axis)

    def _make_plan(
        self,
        device_id: int,  # Kernels are loaded for one device, so it is part of the key.
        input_views: tuple[tuple[Any, ...], ...],
        axis: int,
        buffer_views: tuple[tuple[Any, ...], ...] | None,
        out_dtypes: tuple[Any, ...] | None,
        wanted: tuple[bool, ...] | None,
    ) -> _Plan:
        inputs, buffers = list(map(View._make, input_views)), list(map(View._make, buffer_views or ()))
        names = [*self.functor.inputs, *(f"out[{i}]" for i in range(len(buffers)))]
        for name, view in zip(names, inputs + buffers, strict=True):
            self._check_elements(name, view)
        frame, by_name = self._frame(inputs, axis), dict(zip(names, inputs, strict=False))
        shapes = [by_name[name].shape for name in self.sum_to or ()] or [frame.shape] * len(
            self.functor.outputs
        )
        order = axis_order(frame, buffers or inputs)
        if buffers:
            if out_dtypes or wanted:
                raise UsageError(f"{self.name} takes out alone, but also got out_dtypes or wanted.")
            check_buffer_views(self.name, buffers, shapes)
            outputs = buffers
        else:
            dtypes = map(as_dtype, out_dtypes or [self._one_dtype(inputs)] * len(shapes))
            outputs = [new_view(frame, order, *output) for output in zip(shapes, dtypes, strict=True)]
        kept = [bool(flag) for flag in wanted or [True] * len(outputs)]
        work = schedule(self.functor, frame, order, inputs, outputs, kept)
        allocators = [
            device.allocator(view) if is_kept and not buffers else lambda: None
            for view, is_kept in zip(outputs, kept, strict=True)
        ]
        allocators += [device.allocator(View((size,), (1,), _BYTE)) for size in work.scratch_bytes]
        launchers = list(map(device.launcher, work.launches))
        if 0 in frame.shape:
            launchers.append(lambda arrays: _clear_empty_sums(arrays[len(inputs) :]))
        return _Plan(allocators, launchers)

    def _check_elements(self, name: str, view: View) -> None:
        dtype = view.dtype
        if dtype.name not in C_TYPES or not dtype.isnative:
            raise UsageError(
                f"{self.name} cannot take {name} of dtype {dtype}. Use one of: {', '.join(C_TYPES)}."
            )
        strides = [stride for size, stride in zip(view.shape, view.strides, strict=True) if size > 1]
        if any(offset % dtype.itemsize for offset in (view.misalignment, *strides)):
            raise UsageError(
                f"{self.name} needs each element of {name} at a multiple of its {dtype.itemsize} bytes, "
                f"but it starts {view.misalignment} bytes past a multiple of {PACK_BYTES} "
                f"and has strides {view.strides}. Copy it."
            )

    def _one_dtype(self, inputs: Sequence[View]) -> np.dtype:
        if len({view.dtype for view in inputs}) > 1:
            found = ", ".join(
                f"{n} is {view.dtype}" for n, view in zip(self.functor.inputs, inputs, strict=True)
            )
            raise UsageError(f"{self.name} needs out_dtypes, because its inputs differ: {found}.")
        return inputs[0].dtype


def _texts(name: str, argument: str, values: Sequence[str]) -> tuple[str, ...]:
    if not isinstance(values, tuple | list) or not values or not all(isinstance(v, str) for v in values):
        raise UsageError(f"{name} needs {argument} to be a list of one or more strings, not {values!r}.")
    return tuple(values)


def _clear_empty_sums(outputs: Sequence[Array]) -> None:
    for output in outputs:
        if output is not None and output.size:
            device.clear(output)
