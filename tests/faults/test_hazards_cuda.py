"""Faults that only a GPU has, in the real kernels of hazards.cu."""

import subprocess
import sys
from contextlib import nullcontext
from functools import cache
from pathlib import Path

import pytest

import optest
from optest.settings import settings

from .corpus import require_device
from .planted import both_twins, run_declared, sample, verdict

SOURCE = Path(__file__).with_name("hazards.cu").read_text()
THREADS = 256


@pytest.fixture
def cupy():
    optest.require_place("cuda")
    return pytest.importorskip("cupy")


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    require_device("torch", "cuda")
    return module


@cache
def kernel(name, faulty):
    import cupy

    return cupy.RawKernel(SOURCE, name, options=(f"-DFAULTY={int(faulty)}",))


def doubling(name, faulty, stream=None):
    import cupy

    def op(x):
        x = cupy.ascontiguousarray(x)
        y = cupy.empty_like(x)
        if x.size:
            with stream or nullcontext():
                kernel(name, faulty)((-(-x.size // THREADS),), (THREADS,), (x, y, cupy.int64(x.size)))
        return y

    return op


def double(x):
    return 2 * x


def check_doubles(op):
    import cupy

    return optest.check_output(op, (cupy.asarray(sample(4099)),), reference=double)


@both_twins
def test_kernels_compile(faulty):
    core = pytest.importorskip("cuda.core")
    options = core.ProgramOptions(arch="sm_90", define_macro=("FAULTY", str(int(faulty))))
    assert b"row_sums" in core.Program(SOURCE, "c++", options).compile("cubin").code


@both_twins
@pytest.mark.parametrize("name", ["unwritten_tail", "write_past_end", "read_past_end"])
def test_memory(cupy, name, faulty):
    with verdict(faulty):
        check_doubles(doubling(name, faulty))


@both_twins
def test_wrong_stream(cupy, faulty):
    with verdict(faulty):
        check_doubles(doubling("plain", False, cupy.cuda.Stream.null if faulty else None))


@both_twins
def test_wrong_stream_in_torch(torch, faulty):
    def op(x):
        with torch.cuda.stream(torch.cuda.default_stream() if faulty else torch.cuda.current_stream()):
            return 2 * x

    with verdict(faulty):
        optest.check_output(op, (torch.tensor(sample(4099), device="cuda"),), reference=double)


@both_twins
def test_race(cupy, faulty):
    def op(x):
        x, y = cupy.ascontiguousarray(x), cupy.empty(len(x), x.dtype)
        kernel("row_sums", faulty)((len(x),), (THREADS,), (x, y, cupy.int64(x.shape[1])))
        return y

    with verdict(faulty):
        optest.check_output(op, (cupy.asarray(sample(64, 1000)),), reference=lambda x: x.sum(-1))


@both_twins
def test_32_bit_index(cupy, monkeypatch, faulty):
    if cupy.cuda.Device().mem_info[0] < 24 * 2**30:
        pytest.skip("Two float32 arrays past 2^31 elements need 24 GiB of free GPU memory.")
    monkeypatch.setattr(settings, "huge", True)
    with verdict(faulty):
        run_declared(
            doubling("narrow_index", faulty), double, {"x": optest.Tensor("n")}, framework="cupy", huge=True
        )
    cupy.get_default_memory_pool().free_all_blocks()


def check_wide_load(faulty):
    with verdict(faulty):
        check_doubles(doubling("wide_load", faulty))
    print("As expected.", flush=True)


@both_twins
def test_misaligned_load(cupy, faulty):
    """The fault ends the CUDA context, so it gets a process of its own."""
    program = f"from {__name__} import check_wide_load; check_wide_load({faulty})"
    root = Path(__file__).parents[2]
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=root, capture_output=True, text=True, timeout=120
    )
    assert "As expected." in done.stdout, done.stderr
