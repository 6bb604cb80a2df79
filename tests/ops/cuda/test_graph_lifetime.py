"""What a captured call holds, and when it lets go, with a stand-in for the driver. No GPU is needed."""

import ctypes
import itertools
import sys
import time
import weakref
from contextlib import contextmanager

import numpy as np
import pytest

import optest_ops
from optest_ops.cuda import capture

from .emulator import HostArray, emulated_cupy

driver = pytest.importorskip("cuda.bindings.driver")

SUCCESS, STATUS = driver.CUresult.CUDA_SUCCESS, driver.CUstreamCaptureStatus
CAPTURE_IDS = itertools.count(1 << 40)  # Far from those of real captures in this process.
RELEASE_SECONDS = 10


class StreamOrderedMemory:
    pass


class Pointer:
    def __init__(self, memory=None):
        self.mem = memory


class FakeCuda:
    """One stream, its allocator, and the graphs captured on it. A graph is the list of its user objects."""

    ptr = 7

    def __init__(self):
        self.graph, self.allocated = None, []
        self.allocator = self.allocate

    def allocate(self, nbytes):
        pointer = Pointer()
        self.allocated.append(weakref.ref(pointer))
        return pointer

    def alive(self):
        return sum(reference() is not None for reference in self.allocated)

    def is_capturing(self):
        return self.graph is not None

    @contextmanager
    def using_allocator(self, allocator):
        previous, self.allocator = self.allocator, allocator
        try:
            yield
        finally:
            self.allocator = previous

    @contextmanager
    def capturing(self):
        self.graph, self.capture_id = [], next(CAPTURE_IDS)
        yield self.graph
        self.graph = None

    def destroy(self, graph, leaving=0):
        for pointer, destructor in graph:
            ctypes.CFUNCTYPE(None, ctypes.c_void_p)(int(destructor))(pointer)
        deadline = time.monotonic() + RELEASE_SECONDS
        while self.alive() > leaving and time.monotonic() < deadline:
            time.sleep(0.001)
        assert self.alive() == leaving


@pytest.fixture
def cuda(monkeypatch):
    fake, active = FakeCuda(), STATUS.CU_STREAM_CAPTURE_STATUS_ACTIVE
    functions = {
        "cuStreamGetCaptureInfo": lambda stream: (SUCCESS, active, fake.capture_id, fake.graph, [], 0),
        "cuUserObjectCreate": lambda pointer, destructor, count, flags: (SUCCESS, (pointer, destructor)),
        "cuGraphRetainUserObject": lambda graph, owned, count, flags: graph.append(owned) or (SUCCESS,),
        "cuCtxGetCurrent": lambda: (SUCCESS, None),
        "cuCtxSetCurrent": lambda context: (SUCCESS,),
        "cuThreadExchangeStreamCaptureMode": lambda mode: (SUCCESS, mode),
    }
    for name, function in functions.items():
        monkeypatch.setattr(driver, name, function)
    with emulated_cupy():
        host_alloc = sys.modules["cupy"].cuda.alloc

        def alloc(nbytes):
            pointer = fake.allocator(nbytes)
            vars(pointer).update(vars(host_alloc(nbytes)))
            return pointer

        vars(sys.modules["cupy"].cuda).update(
            get_current_stream=lambda device=-1: fake,
            alloc=alloc,
            get_allocator=lambda: fake.allocator,
            using_allocator=fake.using_allocator,
            MemoryAsync=StreamOrderedMemory,
        )
        yield fake


def broadcast_backward():
    x, y = HostArray.of(np.ones((4096, 64), np.float32)), HostArray.of(np.ones(64, np.float32))
    optest_ops.elementwise_add_grad(x, x, y)


def test_nothing_is_held_outside_a_capture(cuda):
    broadcast_backward()
    assert cuda.allocated and not cuda.alive()


def test_each_graph_holds_its_results_and_partial_sums_until_it_is_destroyed(cuda):
    with cuda.capturing() as first:
        broadcast_backward()
    per_call = len(cuda.allocated)
    assert per_call > 2, "The call should need partial sums besides its two results."
    with cuda.capturing() as second:
        broadcast_backward()
        broadcast_backward()
    assert len(first) == len(second) == 1
    assert cuda.alive() == 3 * per_call
    cuda.destroy(second, leaving=per_call)
    cuda.destroy(first)


def test_an_error_in_a_captured_call_restores_the_allocator(cuda):
    with cuda.capturing() as graph, pytest.raises(ZeroDivisionError), capture.allocations_held():
        cuda.allocator(8)
        raise ZeroDivisionError
    assert cuda.allocator == cuda.allocate
    cuda.destroy(graph)


def test_stream_ordered_memory_is_left_to_the_graph(cuda):
    cuda.allocator = lambda nbytes: Pointer(StreamOrderedMemory())
    with cuda.capturing() as graph:
        broadcast_backward()
    assert not graph


def test_numpy_arrays_ask_nothing_of_cuda(cuda):
    del sys.modules["cupy"].cuda
    ones = np.ones((1, 1, 3, 3))
    assert optest_ops.conv2d(ones, ones).item() == 9


def test_an_invalidated_capture_holds_nothing(cuda, monkeypatch):
    invalidated = SUCCESS, STATUS.CU_STREAM_CAPTURE_STATUS_INVALIDATED, 0, None, [], 0
    monkeypatch.setattr(driver, "cuStreamGetCaptureInfo", lambda stream: invalidated)
    with cuda.capturing():
        broadcast_backward()
    assert not cuda.alive()


def test_a_refusal_by_the_driver_is_an_error(cuda, monkeypatch):
    monkeypatch.setattr(driver, "cuUserObjectCreate", lambda *_: (driver.CUresult.CUDA_ERROR_NOT_SUPPORTED,))
    with cuda.capturing(), pytest.raises(RuntimeError, match="returned CUDA_ERROR_NOT_SUPPORTED"):
        broadcast_backward()
