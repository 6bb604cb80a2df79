"""`ElementwiseKernel`: a few C++ expressions, run over CuPy arrays of any layout in one launch."""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from optest import UsageError, as_dtype

from . import checks, device
from .arrays import Array
from .broadcasting import Broadcast, Shape, broadcast, checked_axis
from .capture import allocations_held
from .launching import Launcher
from .planning import ADD_UP, View, axis_order, new_view, schedule
from .source import PACK_BYTES, Functor, Instantiation, Structure, working_dtype

_PLANS_KEPT = 1024
_VIEW_FIELDS = len(View._fields)


class _Plan(NamedTuple):
    new_outputs: Sequence[tuple[int, Callable[[object], Array] | None]]
    """The bytes of each, and what makes it of its memory, unless it is not wanted."""
    scratch_bytes: list[int]
    launchers: list[Launcher]


class ElementwiseKernel:
    """A fused CUDA kernel with one output for each of the C++ expressions in `outputs`.

    The expressions name the `inputs`, whose half and float8 values are widened to float. They may use
    `T`, the type that the first input is computed in, and what `setup` (statements that run for each
    element) and `preamble` (functions) define. `sum_to` names an input for each output: that output has
    the input's shape, and is summed over the axes along which the input was broadcast, as a gradient is.
    `check(inputs, axis)` may refuse a call by raising. It gets the `shape` and `dtype` of each input, by
    name, and runs only for a call unlike the earlier ones.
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
        check: Callable[[dict[str, View], int], object] | None = None,
    ) -> None:
        inputs, outputs = checks.texts(name, "inputs", inputs), checks.texts(name, "outputs", outputs)
        self.name, self.functor = name, Functor(name, inputs, outputs, setup, preamble)
        self.sum_to = None if sum_to is None else checks.texts(name, "sum_to", sum_to)
        checks.check_definition(self.functor, self.sum_to)
        self._check = check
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
        functor, buffers = self.functor, () if out is None else self._buffers(out)
        options = (
            axis if type(axis) is int else checked_axis(self.name, axis),
            None if out_dtypes is None else checks.per_output(functor, "out_dtypes", out_dtypes),
            None if wanted is None else checks.per_output(functor, "wanted", wanted),
            len(buffers),
        )
        results = self.run(inputs + buffers, options)
        return results[0] if len(results) == 1 else tuple(results)

    def run(self, arrays: tuple[Array, ...], options: tuple[Any, ...], held: bool = False) -> list[Array]:
        """A call with checked `options`: axis, out_dtypes, wanted, and how many of the arrays are buffers."""
        # A small call costs mostly host time, so whatever can be is left to the plan, which is kept.
        addresses: list[int] = []
        fields: list[Any] = []
        try:
            for array in arrays:
                address = (memory := array.data).ptr
                addresses.append(address)
                fields += array.shape, array.strides, array.dtype, address % PACK_BYTES, memory.device_id
            cuda = sys.modules["cupy"].cuda
        except (AttributeError, KeyError, TypeError, ValueError):
            checks.check_array_types(self.functor, len(arrays) - options[3], arrays)
            raise
        device_id = cuda.runtime.getDevice()
        new_outputs, scratch_bytes, launchers = self._plan(options, device_id, *fields)
        stream = cuda.get_current_stream(device_id)
        # The null stream cannot be captured, which spares most calls a question to the driver.
        if (queue := stream.ptr) and not held and stream.is_capturing():
            with allocations_held():
                return self.run(arrays, options, True)
        results = [] if new_outputs else self._checked_buffers(arrays)
        for nbytes, make in new_outputs:
            addresses.append((memory := cuda.alloc(nbytes)).ptr if make else 0)
            results.append(make and make(memory))
        if scratch_bytes:
            scratch = [*map(cuda.alloc, scratch_bytes)]
            addresses += [memory.ptr for memory in scratch]
        for launch in launchers:
            launch(queue, addresses)
        if not launchers:
            _clear_empty_sums(results)
        return results

    def instantiations(self, dtypes: Sequence[Any]) -> Iterator[Instantiation]:
        """Every kernel that a small call can launch, given the dtypes of its inputs and then its outputs."""
        types = tuple(map(as_dtype, dtypes))
        for structure in Structure:
            if self.sum_to or structure is not Structure.SUMMING:
                yield Instantiation(self.functor, types, structure)
        for dtype in set(types[len(self.functor.inputs) :] if self.sum_to else ()):
            yield Instantiation(ADD_UP, (working_dtype(dtype), dtype), Structure.SUMMING)

    def _buffers(self, out: Any) -> tuple[Array, ...]:
        alone = len(self.functor.outputs) == 1 and not isinstance(out, tuple | list)
        return checks.per_output(self.functor, "out", [out] if alone else out)

    def _checked_buffers(self, arrays: tuple[Array, ...]) -> list[Array]:
        names = self.functor.inputs
        checks.check_buffer_memory(self.name, dict(zip(names, arrays, strict=False)), arrays[len(names) :])
        return list(arrays[len(names) :])

    def _make_plan(self, options: tuple[Any, ...], device_id: int, *fields: Any) -> _Plan:
        """`fields` has those of a `View`, for each input and then each buffer."""
        axis, out_dtypes, wanted, buffer_count = options
        views = [View(*fields[k : k + _VIEW_FIELDS]) for k in range(0, len(fields), _VIEW_FIELDS)]
        input_count = len(views) - buffer_count
        inputs, buffers = views[:input_count], views[input_count:]
        for name, view in zip(checks.operand_names(self.functor, input_count), views, strict=False):
            checks.check_view(self.name, name, view, device_id)
        if buffers and (out_dtypes or wanted):
            raise UsageError(f"{self.name} takes out alone, but also got out_dtypes or wanted.")
        by_name = dict(zip(self.functor.inputs, inputs, strict=True))
        if self._check:
            self._check(by_name, axis)
        frame = broadcast(self.name, {name: view.shape for name, view in by_name.items()}, axis)
        order, shapes = axis_order(frame, buffers or inputs), self._output_shapes(frame, by_name)
        if buffers:
            checks.check_buffer_views(self.name, buffers, shapes)
        outputs = buffers or [
            new_view(frame, order, shape, as_dtype(dtype))
            for shape, dtype in zip(shapes, out_dtypes or self._default_dtypes(by_name), strict=True)
        ]
        kept = [bool(flag) for flag in wanted or [True] * len(outputs)]
        work = schedule(self.functor, frame, order, inputs, outputs, kept)
        new_outputs = [
            device.maker(view) if keep else (0, None) for view, keep in zip(outputs, kept, strict=True)
        ]
        launchers = [
            device.launcher(launch, work.arrays + len(work.scratch_bytes)) for launch in work.launches
        ]
        return _Plan([] if buffers else new_outputs, work.scratch_bytes, launchers)

    def _output_shapes(self, frame: Broadcast, inputs: dict[str, View]) -> list[Shape]:
        if self.sum_to:
            return [inputs[name].shape for name in self.sum_to]
        return [frame.shape] * len(self.functor.outputs)

    def _default_dtypes(self, inputs: dict[str, View]) -> list[np.dtype]:
        dtypes = {view.dtype for view in inputs.values()}
        if len(dtypes) > 1:
            found = ", ".join(f"{name} is {view.dtype}" for name, view in inputs.items())
            raise UsageError(f"{self.name} needs out_dtypes, because its inputs differ: {found}.")
        return [*dtypes] * len(self.functor.outputs)


def _clear_empty_sums(outputs: list[Array]) -> None:
    for output in outputs:
        if output is not None and output.size:
            device.clear(output)
