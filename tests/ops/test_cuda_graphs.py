"""Replaying a captured call touches no memory but the graph's own, which is freed with the graph."""

import gc
import threading
import time
import weakref
from functools import partial
from itertools import islice

import numpy as np
import pytest

import optest
import optest_ops

from .conv import reference
from .conv.conftest import plans  # noqa: F401

SHAPES = (4, 32, 24, 24), (32, 32, 3, 3)
RELEASE_SECONDS = 10
POOL_UNIT_BYTES = 512
CANARY = 0xA5


@pytest.fixture
def cupy():
    optest.require_place("cuda")
    import cupy

    with cupy.cuda.Stream(non_blocking=True):
        yield cupy


@pytest.fixture
def conv_operands(cupy):
    """Makes grad_out, input and filter, on a machine that has cuDNN."""
    optest.get_operator("conv2d").kernel("cuda", "float32", {"use_cudnn": True})
    return lambda *shapes, **attrs: list(map(cupy.asarray, reference.operands(*shapes, **attrs)))


def random_arrays(cupy, *shapes):
    random = np.random.default_rng(0)
    return [cupy.asarray(random.uniform(-1, 1, shape).astype(np.float32)) for shape in shapes]


def captured(cupy, call, mode=None):
    stream = cupy.cuda.get_current_stream()
    stream.begin_capture(mode)
    try:
        results = call()
    finally:
        graph = stream.end_capture()
    return graph, results


def as_list(results):
    return list(results) if isinstance(results, tuple) else [results]


def eventually(condition):
    """CUDA reports the end of a graph on a thread of its own, and no call waits for that."""
    gc.collect()
    deadline = time.monotonic() + RELEASE_SECONDS
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def canaries_in_all_free_memory(cupy, pool):
    """An array in every free byte of a pool that has served only the current stream."""
    canaries, size = [], 1 << pool.total_bytes().bit_length()
    while pool.free_bytes() and size >= POOL_UNIT_BYTES:
        before = pool.total_bytes()
        canaries.append(cupy.ndarray(size, np.uint8, pool.malloc(size)))
        canaries[-1].fill(CANARY)
        # If the pool had to grow, all its free blocks are smaller.
        if pool.total_bytes() > before:
            size //= 2
    assert not pool.free_bytes()
    return canaries


def assert_replays_safely(cupy, call, changing, *, needs_scratch=True):
    """`changing` is an input of `call`, which gets other values before the replays."""
    call()
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        graph, results = captured(cupy, lambda: as_list(call()))
    if needs_scratch:
        assert pool.total_bytes() > sum(result.data.mem.size for result in results)
    canaries = canaries_in_all_free_memory(cupy, pool)
    changing *= 2
    expected = [result.get() for result in as_list(call())]
    for _ in range(2):
        graph.launch()
    assert all((canary.get() == CANARY).all() for canary in canaries)
    for number, wanted in enumerate(expected):
        # Some of cuDNN's plans use atomics, so the last bits may differ.
        optest.assert_close(results[number].get(), wanted)
    del graph, results, canaries
    cupy.cuda.get_current_stream().synchronize()
    assert eventually(lambda: pool.used_bytes() == 0)


def test_partial_sums(cupy):
    grad_out, x, y = random_arrays(cupy, (1 << 14, 64), (1 << 14, 64), (64,))
    assert_replays_safely(cupy, lambda: optest_ops.elementwise_add_grad(grad_out, x, y), grad_out)


def test_results_that_are_dropped_or_passed_on(cupy):
    x, y = random_arrays(cupy, (300, 64), (300, 64))

    def chain():
        copy, _ = optest_ops.reshape2(optest_ops.elementwise_add(x, y).T, [-1])
        return optest_ops.cast(optest_ops.elementwise_mul_grad(copy, copy, copy)[1], "float64")

    assert_replays_safely(cupy, chain, x)


@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    "attrs",
    [{}, {"paddings": [0, 1, 1, 0]}, {"fuse_relu_before_depthwise_conv": True}],
    ids=["plain", "uneven", "relu"],
)
def test_convolutions(cupy, conv_operands, attrs, data_format):
    # Whether a plain convolution needs a workspace is up to cuDNN.
    check = partial(assert_replays_safely, cupy, needs_scratch=bool(attrs))
    attrs = {**attrs, "data_format": data_format}
    grad_out, x, w = conv_operands(*SHAPES, dtype="float16", **attrs)
    check(lambda: optest_ops.conv2d(x, w, **attrs), x)
    check(lambda: optest_ops.conv2d_grad(grad_out, x, w, **attrs), x)
    check(lambda: optest_ops.conv2d_double_grad((x, w), grad_out, x, w, **attrs), x)


def test_copies_of_strided_operands_through_the_registry(cupy, conv_operands):
    _, x, w = map(cupy.asfortranarray, conv_operands(*SHAPES, dtype="float16"))
    kernel = optest.get_operator("conv2d").kernel("cuda", "float16")
    assert_replays_safely(cupy, lambda: kernel.forward(x, w), x)


def test_transposed_plans(cupy, conv_operands, plans, monkeypatch):  # noqa: F811
    from optest_ops.conv import cudnn_tuning

    candidates = cudnn_tuning.candidates
    monkeypatch.setattr(cudnn_tuning, "candidates", lambda *args: [islice(candidates(*args)[1], 3)])
    grad_out, x, w = conv_operands(*SHAPES, dtype="float16")
    assert_replays_safely(cupy, lambda: optest_ops.conv2d(x, w), x)
    assert_replays_safely(cupy, lambda: optest_ops.conv2d_grad(grad_out, x, w), x)


def test_the_depthwise_plan(cupy, conv_operands, plans, monkeypatch):  # noqa: F811
    from optest_ops.conv import cudnn_products
    from optest_ops.conv.depthwise_plan import DepthwisePlan

    monkeypatch.setattr(cudnn_products, "choose_plan", lambda problem, handle: DepthwisePlan(problem))
    grad_out, x, w = conv_operands((9, 24, 19, 21), (24, 1, 3, 3), dtype="float16", groups=24)
    assert_replays_safely(
        cupy, lambda: optest_ops.conv2d_grad(grad_out, x, w, groups=24, needs_grad=(False, True))[1], x
    )


def test_a_graph_keeps_a_plan_that_the_cache_evicts(cupy, conv_operands, plans):  # noqa: F811
    from optest_ops.conv import dispatch

    _, x, w = conv_operands(*SHAPES, dtype="float16")
    expected = optest_ops.conv2d(x, w).get()
    graph, result = captured(cupy, lambda: optest_ops.conv2d(x, w))
    plan = weakref.ref(plans.popitem()[1])
    dispatch.SHORTCUTS.clear()
    gc.collect()
    assert plan() is not None
    graph.launch()
    optest.assert_close(result.get(), expected)
    del graph
    cupy.cuda.get_current_stream().synchronize()
    assert eventually(lambda: plan() is None)


def test_memory_outlives_a_graph_that_is_destroyed_while_it_runs(cupy):
    from optest_ops.conv.probe import SOURCE
    from optest_ops.cuda.compiler import load_kernel

    (x,) = random_arrays(cupy, (64,))
    delay, about_a_second = load_kernel(SOURCE, "delay"), np.int64(2e9)
    stream, pool = cupy.cuda.get_current_stream(), cupy.cuda.MemoryPool()
    optest_ops.relu(x)
    delay((1,), (1,), (np.int64(0),))
    with cupy.cuda.using_allocator(pool.malloc):
        graph = captured(cupy, lambda: (delay((1,), (1,), (about_a_second,)), optest_ops.relu(x)))[0]
    graph.launch()
    del graph
    time.sleep(0.1)
    assert pool.used_bytes() or stream.done
    stream.synchronize()
    assert eventually(lambda: pool.used_bytes() == 0)


def test_a_global_capture_survives_the_release_of_another_graph(cupy):
    (x,) = random_arrays(cupy, (64,))
    runtime, capturing, freed = cupy.cuda.runtime, threading.Event(), threading.Event()

    class FreedDuringTheCapture:
        def __init__(self, nbytes):
            self.ptr = runtime.malloc(nbytes)

        def __del__(self):
            capturing.wait(RELEASE_SECONDS)
            runtime.free(self.ptr)
            freed.set()

    def allocate(nbytes):
        owner = FreedDuringTheCapture(nbytes)
        return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(owner.ptr, nbytes, owner, x.device.id), 0)

    def call_after_the_release():
        capturing.set()
        assert freed.wait(RELEASE_SECONDS)
        return optest_ops.relu(x)

    # This also leaves a block in the pool, since a global capture may not call cudaMalloc.
    expected = optest_ops.relu(x).get()
    with cupy.cuda.using_allocator(allocate):
        earlier_graph = captured(cupy, lambda: optest_ops.relu(x))[0]
    del earlier_graph
    gc.collect()
    graph, result = captured(cupy, call_after_the_release, runtime.streamCaptureModeGlobal)
    graph.launch()
    assert (result.get() == expected).all()
