"""Fixtures that run one test on NumPy arrays, on a GPU, and on the host emulator of the CUDA kernels.

Each emulated kernel takes a moment to compile, so only some tests ask for it. With OPTEST_EMULATE_CUDA=1,
every test that would run on the GPU through these fixtures runs on the emulator.
"""

import os
from contextlib import contextmanager

import numpy as np
import pytest

import optest

from .emulator import HostArray, emulated_cupy


class Machine:
    """NumPy. `put` keeps an array's strides and alignment, on every machine."""

    def put(self, array):
        return array

    def get(self, array):
        assert isinstance(array, np.ndarray)
        return array

    def run(self, function, *arrays, **options):
        """`function` on copies of NumPy arrays here, with its results as NumPy arrays."""
        results = function(*map(self.put, arrays), **options)
        if isinstance(results, tuple):
            return tuple(None if result is None else self.get(result) for result in results)
        return self.get(results)


class Emulated(Machine):
    def put(self, array):
        return HostArray.of(array)

    def get(self, array):
        return array.host


class Gpu(Machine):
    def put(self, array):
        import cupy

        if not array.size:
            return cupy.ndarray(array.shape, array.dtype, cupy.cuda.alloc(0))
        low, high = np.lib.array_utils.byte_bounds(array)
        before = low % 16
        memory = cupy.cuda.alloc(before + high - low)
        (memory + before).copy_from_host(low, high - low)
        return cupy.ndarray(
            array.shape, array.dtype, memory + before + (array.ctypes.data - low), array.strides
        )

    def get(self, array):
        import cupy

        assert isinstance(array, cupy.ndarray)
        if not array.size:
            return np.empty(array.shape, array.dtype)
        return (array.view(f"u{array.itemsize}") if array.itemsize < 4 else array).get().view(array.dtype)


@contextmanager
def _machine(name, capfd):
    if name == "cpu":
        yield Machine()
    elif name == "emulated" or os.environ.get("OPTEST_EMULATE_CUDA"):
        with emulated_cupy():
            yield Emulated()
        assert "misaligned" not in capfd.readouterr().err
    else:
        optest.require_place("cuda")
        import cupy

        # With no pool, each array is an allocation of its own, whose bounds compute-sanitizer can see.
        with cupy.cuda.using_allocator(lambda size: cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0)):
            yield Gpu()


def _fixture(*names):
    @pytest.fixture(params=names)
    def fixture(request, capfd):
        with _machine(request.param, capfd) as machine:
            yield machine

    return fixture


machine = _fixture("cpu", "cuda")
any_machine = _fixture("cpu", "emulated", "cuda")
engine_machine = _fixture("emulated", "cuda")
gpu = _fixture("cuda")
