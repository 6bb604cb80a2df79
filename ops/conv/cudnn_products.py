"""The three products of a convolution on cuDNN, on the current device and stream."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any

import cudnn
import cupy
from cupy.cuda import get_current_stream

from optest import UsageError

from ..cuda.capture import hold, is_capturing
from ..cuda.device import maker
from ..cuda.planning import View
from .cudnn_graphs import Plan
from .cudnn_support import require_card
from .cudnn_tuning import choose_plan
from .geometry import Array, Geometry
from .kernel import Shortcut
from .libraries import cudnn_version
from .problem import ROLES, Problem, evenly_padded

_ALIGNMENT = 16
_PLANS_KEPT = 4096
# A `Problem` as the plain tuple that it equals, which is quicker to make.
_Fields = tuple[str, Geometry, bool]


class CudnnProducts:
    arrays = cupy

    def output(self, geometry: Geometry, input: Array, filter: Array) -> Array:
        geometry, input = _with_even_padding(geometry, input)
        filter, channels_last = _dense_filter(geometry, filter)
        result = cupy.ndarray(geometry.stored(geometry.output_shape), geometry.dtype)
        return _compute(("output", geometry, channels_last), input, filter, result)

    def input_grad(self, geometry: Geometry, grad_out: Array, filter: Array) -> Array:
        inside = None
        if geometry.pad_before != geometry.pad_after:
            geometry, inside = evenly_padded(geometry)
        filter, channels_last = _dense_filter(geometry, filter)
        result = cupy.ndarray(geometry.stored(geometry.input_shape), geometry.dtype)
        _compute(("input", geometry, channels_last), _dense(grad_out), filter, result)
        return result if inside is None else _dense(result[inside])

    def filter_grad(self, geometry: Geometry, grad_out: Array, input: Array, filter: Array) -> Array:
        geometry, input = _with_even_padding(geometry, input)
        channels_last = _is_channels_last(geometry, filter)
        if channels_last and not filter._c_contiguous:
            result = cupy.ndarray(geometry.stored(filter.shape), geometry.dtype).transpose(0, 3, 1, 2)
        else:
            result = cupy.ndarray(filter.shape, geometry.dtype)
        return _compute(("filter", geometry, channels_last), input, _dense(grad_out), result)

    def shortcut(
        self, geometry: Geometry, arrays: Sequence[Array], results: dict[str, Array]
    ) -> Shortcut | None:
        """There is none where arrays must be copied.

        It returns None for arrays that it cannot take, and during a capture.
        """
        input, filter, *grad_out = arrays
        channels_last = _is_channels_last(geometry, filter)
        state = device_state(device := input.data.device_id)
        if not all(x._c_contiguous for x in (input, *grad_out, *([] if channels_last else [filter]))):
            return None
        products = []
        for role, result in results.items():
            problem = Problem(role, geometry, channels_last)
            if (plan := state.plans.get(problem)) is None:
                return None
            first, second = map(ROLES.index, problem.roles[:2])
            products.append(
                (role, plan, first, second, *maker(View(result.shape, result.strides, result.dtype)))
            )
        allocate, current_device, launch = cupy.cuda.alloc, cupy.cuda.runtime.getDevice, state.launch

        def compute(*arrays: Array) -> dict[str, Array] | None:
            addresses, results = [], {}
            for array in arrays:
                addresses.append(address := (memory := array.data).ptr)
                if address % _ALIGNMENT or memory.device_id != device:
                    return None
            stream = get_current_stream(device)
            if current_device() != device or (stream.ptr and stream.is_capturing()):
                return None
            for role, plan, first, second, nbytes, make in products:
                launch(
                    plan, stream.ptr, addresses[first], addresses[second], (memory := allocate(nbytes)).ptr
                )
                results[role] = make(memory)
            return results

        return compute


class DeviceState:
    """One device's handle and plans. They run for one thread at a time, hence the lock."""

    def __init__(self, device: int) -> None:
        self.device, self.lock = device, threading.Lock()
        self.plans: OrderedDict[_Fields, Plan] = OrderedDict()

    @cached_property
    def handle(self) -> Any:
        # Made with the first plan, because making one fails on a card that `add_plan` would refuse.
        return cudnn.create_handle()

    def launch(self, plan: Plan, stream: int, first: int, second: int, result: int) -> None:
        handle = self.handle
        with self.lock:
            if stream != handle.stream:
                cudnn.set_stream(handle, stream)
            plan.run(handle.backend_handle, first, second, result)

    def add_plan(self, problem: Problem) -> Plan:
        capability = int(cupy.cuda.Device(self.device).compute_capability)
        require_card(capability, cudnn_version(), problem.geometry.dtype)
        if is_capturing(self.device):
            raise UsageError(
                f"A convolution cannot choose its cuDNN plan while a CUDA graph is captured: {problem}. "
                "Make the same call once before the capture."
            )
        with self.lock:
            cudnn.set_stream(self.handle, get_current_stream().ptr)
            plan = self.plans.get(problem) or choose_plan(problem, self.handle.backend_handle)
            self.plans[problem] = plan
            if len(self.plans) > _PLANS_KEPT:
                self.plans.popitem(last=False)
        return plan


@cache
def device_state(device: int) -> DeviceState:
    """Use it while `device` is the current one, because a handle belongs to the device that made it."""
    return DeviceState(device)


def _compute(problem: _Fields, first: Array, second: Array, result: Array) -> Array:
    state = device_state(result.data.device_id)
    plan = state.plans.get(problem) or state.add_plan(Problem(*problem))
    if is_capturing(state.device):
        # The cache may evict the plan, and the kernels that cuDNN compiled for it would go with it.
        hold(plan)
    state.launch(plan, get_current_stream(state.device).ptr, first.data.ptr, second.data.ptr, result.data.ptr)
    return result


def _with_even_padding(geometry: Geometry, input: Array) -> tuple[Geometry, Array]:
    """The same convolution of a dense input, with equal padding on both sides, as most engines need."""
    if geometry.pad_before == geometry.pad_after:
        return geometry, _dense(input)
    even, inside = evenly_padded(geometry)
    if even.input_shape == geometry.input_shape:
        return even, _dense(input)
    padded = cupy.zeros(even.stored(even.input_shape), even.dtype)
    padded[inside] = input
    return even, padded


def _dense(array: Array) -> Array:
    return array if array._c_contiguous and not array.data.ptr % _ALIGNMENT else array.copy()


def _dense_filter(geometry: Geometry, filter: Array) -> tuple[Array, bool]:
    """The filter's values where cuDNN can read them, and whether they lie channels last."""
    if _is_channels_last(geometry, filter):
        return (filter.transpose(0, 2, 3, 1).copy() if filter.data.ptr % _ALIGNMENT else filter), True
    return _dense(filter), False


def _is_channels_last(geometry: Geometry, filter: Array) -> bool:
    """Whether the filter's memory is in the order of NHWC data, which spares cuDNN a transposition."""
    if not geometry.channels_last:
        return False
    if filter._c_contiguous:
        return geometry.filter_shape[1] == 1 or geometry.filter_shape[2:] == (1, 1)
    return filter.transpose(0, 2, 3, 1)._c_contiguous
