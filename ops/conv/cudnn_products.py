"""The three products of a convolution on cuDNN, on the current device and stream."""

import threading
from collections import OrderedDict
from functools import partial

import cudnn
import cupy

from .cudnn_graphs import Plan, Problem
from .cudnn_tuning import fastest_plan, first_plan, is_worth_timing
from .geometry import Array, Geometry

_ALIGNMENT = 16
_PLANS_KEPT = 4096


class CudnnProducts:
    arrays = cupy

    def output(self, geometry: Geometry, input: Array, filter: Array) -> Array:
        filter, channels_last = _dense_filter(geometry, filter)
        result = cupy.ndarray(geometry.stored(geometry.output_shape), geometry.dtype)
        return _compute(Problem("output", geometry, channels_last), _dense(input), filter, result)

    def input_grad(self, geometry: Geometry, grad_out: Array, filter: Array) -> Array:
        filter, channels_last = _dense_filter(geometry, filter)
        result = cupy.ndarray(geometry.stored(geometry.input_shape), geometry.dtype)
        return _compute(Problem("input", geometry, channels_last), _dense(grad_out), filter, result)

    def filter_grad(self, geometry: Geometry, grad_out: Array, input: Array, filter: Array) -> Array:
        channels_last = _is_channels_last(geometry, filter)
        if channels_last:
            result = cupy.ndarray(geometry.stored(filter.shape), geometry.dtype).transpose(0, 3, 1, 2)
        else:
            result = cupy.ndarray(filter.shape, geometry.dtype)
        return _compute(Problem("filter", geometry, channels_last), _dense(input), _dense(grad_out), result)


class DeviceState:
    """One device's handle and plans. Neither may be used by two threads at once, hence the lock."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.handle = cudnn.create_handle()
        self.plans: OrderedDict[Problem, Plan] = OrderedDict()

    def run(self, problem: Problem, first: Array, second: Array, result: Array) -> None:
        stream = cupy.cuda.get_current_stream()
        with self.lock:
            cudnn.set_stream(self.handle, stream.ptr)
            plan = self.plans.get(problem) or self._choose(problem, stream, first, second, result)
            self._launch(first, second, result, plan)

    def _choose(self, problem: Problem, stream: cupy.cuda.Stream, *arrays: Array) -> Plan:
        handle = self.handle.backend_handle
        if not is_worth_timing(problem):
            plan = first_plan(problem, handle)
        elif stream.is_capturing():
            # Nothing runs while a CUDA graph is recorded. A later call can still time the plans.
            return first_plan(problem, handle)
        else:
            plan = fastest_plan(problem, handle, partial(self._launch, *arrays))
        if len(self.plans) >= _PLANS_KEPT:
            self.plans.popitem(last=False)
        self.plans[problem] = plan
        return plan

    def _launch(self, first: Array, second: Array, result: Array, plan: Plan) -> None:
        # CuPy's pool gives freed memory back only to the stream that had it, so no other stream shares this.
        workspace = cupy.cuda.alloc(plan.workspace_bytes) if plan.workspace_bytes else None
        address = workspace.ptr if workspace else 0
        plan.run(self.handle.backend_handle, first.data.ptr, second.data.ptr, result.data.ptr, address)


DEVICES: dict[int, DeviceState] = {}
_devices_lock = threading.Lock()


def _compute(problem: Problem, first: Array, second: Array, result: Array) -> Array:
    device = result.data.device_id
    if device not in DEVICES:
        with _devices_lock:
            if device not in DEVICES:
                DEVICES[device] = DeviceState()
    DEVICES[device].run(problem, first, second, result)
    return result


def _dense(array: Array) -> Array:
    return array if array.flags.c_contiguous and not array.data.ptr % _ALIGNMENT else array.copy()


def _dense_filter(geometry: Geometry, filter: Array) -> tuple[Array, bool]:
    """The filter's values where cuDNN can read them, and whether they lie channels last."""
    if _is_channels_last(geometry, filter):
        return (filter.transpose(0, 2, 3, 1).copy() if filter.data.ptr % _ALIGNMENT else filter), True
    return _dense(filter), False


def _is_channels_last(geometry: Geometry, filter: Array) -> bool:
    """Whether the filter's memory is in the order of NHWC data, which spares cuDNN a transposition."""
    return geometry.channels_last and filter.transpose(0, 2, 3, 1).flags.c_contiguous
