"""Primitives are made once, run on whichever buffers a call brings, and are freed."""

import ctypes
import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from optest import assert_close
from optest_ops import onednn
from optest_ops.onednn import library

from ..conv.reference import conv2d as conv2d_reference
from ..dense.reference import fc as fc_reference


def arguments(draw, batch):
    return draw(batch, 5, 4, 4), draw(9, 5, 3, 3), draw(36, 6), draw(6), draw(batch, 6)


def step(x, filter, w, bias, grad_out):
    """Six operator calls, which use each kind of primitive but the sum."""
    features = onednn.conv2d(x, filter)
    active = onednn.relu(features)
    out = onednn.fc(active, w, bias)
    grad_active, *fc_grads = onednn.fc_grad(grad_out, active, w, bias)
    conv_grads = onednn.conv2d_grad(onednn.relu_grad(grad_active, features), x, filter)
    return [array.to_numpy() for array in (out, *conv_grads, *fc_grads)]


def forget_everything():
    for name, module in list(sys.modules.items()):
        if name.startswith("optest_ops.onednn.") and module is not library:
            for value in vars(module).values():
                if getattr(value, "__module__", None) == name and hasattr(value, "cache_clear"):
                    value.cache_clear()
    gc.collect()


@pytest.fixture
def created(monkeypatch):
    """Gains an item for each primitive that oneDNN is asked to create."""
    calls, create = [], library.api().primitive_create
    monkeypatch.setattr(library.api(), "primitive_create", lambda *args: calls.append(create(*args)))
    forget_everything()
    return calls


def test_new_addresses_and_batch_sizes_get_their_own_results(draw):
    # All are alive at once, so no two share an address, and a late call could spoil an early result.
    calls = [arguments(draw, batch) for batch in (2, 2, 5, 1, 2, 5, 17, 1)]
    results = [step(*call) for call in calls]
    for call, found in zip(calls, results, strict=True):
        x, filter, w, bias, _ = call
        assert_close(found[0], fc_reference(np.maximum(conv2d_reference(x, filter), 0), w, bias))
        forget_everything()
        for cached, cold in zip(found, step(*call), strict=True):
            assert_close(cached, cold)


def test_new_values_at_the_same_address_are_read(draw):
    call, other = arguments(draw, 3), arguments(draw, 3)
    expected = step(*other)
    step(*call)
    for array, values in zip(call, other, strict=True):
        array[...] = values
    for found, wanted in zip(step(*call), expected, strict=True):
        assert_close(found, wanted)


def test_a_problem_seen_before_creates_no_primitive(draw, created):
    step(*arguments(draw, 2))
    for_one_batch_size = len(created)
    step(*arguments(draw, 3))
    for_both = len(created)
    assert 0 < for_one_batch_size < for_both
    for batch in (2, 3, 2):
        step(*arguments(draw, batch))
    assert len(created) == for_both


def test_threads_do_not_get_one_anothers_buffers(draw):
    calls = [arguments(draw, 4) for _ in range(8)]
    expected = [step(*call) for call in calls]
    with ThreadPoolExecutor(4) as pool:
        for results, wanted in zip(
            pool.map(lambda call: step(*call), calls * 10), expected * 10, strict=True
        ):
            assert all(map(np.array_equal, results, wanted))


def test_every_handle_is_destroyed_with_the_caches(draw):
    library.stream()
    forget_everything()
    before = library.Handle.alive
    step(*arguments(draw, 7))
    assert library.Handle.alive > before
    forget_everything()
    assert library.Handle.alive == before


def test_endless_new_shapes_do_not_pile_up_handles():
    def handles_after(lengths):
        for length in lengths:
            onednn.relu(np.zeros(length, np.float32))
        return library.Handle.alive

    forget_everything()
    assert handles_after(range(1, 1200)) == handles_after(range(1200, 1500))


class _HeapStatistics(ctypes.Structure):
    """glibc's struct mallinfo2."""

    _fields_ = [("words", ctypes.c_size_t * 10)]


def memory_in_use():
    """Exact, where the resident size would hide a leak in pages that earlier tests have freed."""
    statistics = getattr(ctypes.CDLL(None), "mallinfo2", None) or pytest.skip("Needs glibc 2.33 or later.")
    statistics.restype = _HeapStatistics
    gc.collect()
    words = statistics().words
    mapped, on_heap, smallest_python_object = words[4], words[7], 16
    return mapped + on_heap + sys.getallocatedblocks() * smallest_python_object


def growth_over(steps, calls):
    for call in calls:
        step(*call)
    before = memory_in_use()
    for index in range(steps):
        step(*(array.copy() for array in calls[index % len(calls)]))
    return memory_in_use() - before


def test_memory_is_flat_over_10000_calls_of_each_operator(draw):
    calls = [arguments(draw, batch) for batch in (1, 2, 3)]
    # The smallest leak, of one allocation a step, would be 16 times this.
    assert growth_over(10_000, calls) < 10_000


def test_that_measure_sees_a_leaked_handle(draw, monkeypatch):
    leaked, wait = ctypes.c_void_p(), library.api().stream_wait

    def leaky_wait(stream):
        library.api().post_ops_create(ctypes.byref(leaked))
        wait(stream)

    monkeypatch.setattr(library.api(), "stream_wait", leaky_wait)
    assert growth_over(200, [arguments(draw, 1)]) > 10_000
