"""What only a real GPU can show: streams, offsets past 32 bits, and the memory that a sum takes."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import optest
import optest_ops
from optest_ops.cuda.compiler import load_kernel

SLOW_FILL = """
extern "C" __global__ void slow_fill(float* x, int size) {
    for (long long start = clock64(); clock64() - start < 100000000;) {}
    for (int i = threadIdx.x; i < size; i += blockDim.x) x[i] = 1;
}
"""


@pytest.fixture
def cupy():
    optest.require_place("cuda")
    import cupy

    yield cupy
    cupy.get_default_memory_pool().free_all_blocks()


@pytest.fixture
def huge(cupy):
    """Rows of 1, 2, ... that together pass 2^32 elements."""
    if cupy.cuda.Device().mem_info[0] < 36e9:
        pytest.skip("Arrays past 2^32 elements need 36 GB of free GPU memory.")
    array = cupy.empty((5, (1 << 30) - 8), np.float16)
    for number, row in enumerate(array):
        row.fill(number + 1)
    return array


def test_every_launch_is_on_the_callers_stream(cupy):
    x, y = cupy.zeros((1 << 14, 64), np.float32), cupy.ones(64, np.float32)
    fill = load_kernel(SLOW_FILL, "slow_fill")
    optest_ops.elementwise_mul_grad(x, x, y)
    cupy.cuda.runtime.deviceSynchronize()
    with cupy.cuda.Stream(non_blocking=True):
        fill((1,), (256,), (x, np.int32(x.size)))
        dx, dy = optest_ops.elementwise_mul_grad(x, x, y)
        assert (dx.get() == 1).all()
        assert (dy.get() == 1 << 14).all()


def test_new_threads_share_a_plan(cupy):
    def doubled(x):
        return [optest_ops.elementwise_add(x, x) for _ in range(500)]

    inputs = [cupy.full(8, number, np.float32) for number in range(4)]
    doubled(inputs[0])
    with ThreadPoolExecutor(4) as threads:
        for number, results in enumerate(threads.map(doubled, inputs)):
            assert (cupy.stack(results).get() == 2 * number).all()


def test_huge_arrays(cupy, huge):
    def ends(array):
        return np.concatenate([array[:, :40].get(), array[:, -40:].get()], axis=1)

    rows = np.arange(1, 6)[:, None]
    assert (ends(optest_ops.elementwise_add(huge, huge)) == 2 * rows).all()
    assert (ends(optest_ops.elementwise_mul(huge, huge[::-1, :1])) == rows * rows[::-1]).all()
    assert (optest_ops.relu(huge[::-1, -3:]).get() == rows[::-1]).all()
    total = optest_ops.ElementwiseKernel("total", ["x", "like"], ["x"], sum_to=["like"])
    assert (total(huge, huge[:, :1], out_dtypes=["float64"]).get() == rows * huge.shape[1]).all()


def test_a_broadcast_backward_allocates_little_besides_its_results(cupy):
    x, y = cupy.ones((300, 1000, 40), np.float16), cupy.ones((1000, 1), np.float16)
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        optest_ops.elementwise_fmax_grad(x, x, y)
    assert pool.total_bytes() < 1.13 * x.nbytes
