"""Faults that only a GPU has, in the real kernels of hazards.cu."""

import subprocess
import sys
import time
from contextlib import nullcontext
from functools import cache
from pathlib import Path

import pytest

import optest
from optest.frameworks import gate
from optest.results.settings import settings

from .planted import both_twins, run_declared, sample, verdict

SOURCE = Path(__file__).with_name("hazards.cu").read_text()
THREADS = 256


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


class CuPyStreams:
    def __init__(self, cupy):
        self.array, self.current = cupy.asarray, cupy.cuda.get_current_stream
        self.default, self.private = cupy.cuda.Stream.null, cupy.cuda.Stream(non_blocking=True)
        self.synchronize = cupy.cuda.runtime.deviceSynchronize

    def double_on(self, stream, x):
        with stream:
            return doubling("plain", False)(x)

    def wait(self, stream, other):
        stream.wait_event(other.record())


class TorchStreams:
    def __init__(self, torch):
        self.torch, self.current = torch, torch.cuda.current_stream
        self.default, self.private = torch.cuda.default_stream(), torch.cuda.Stream()
        self.synchronize = torch.cuda.synchronize

    def array(self, values):
        return self.torch.tensor(values, device="cuda")

    def double_on(self, stream, x):
        with self.torch.cuda.stream(stream):
            return 2 * x

    def wait(self, stream, other):
        stream.wait_stream(other)


@pytest.fixture(params=["cupy", "torch"])
def streams(request):
    return {"cupy": CuPyStreams, "torch": TorchStreams}[request.param](request.getfixturevalue(request.param))


def check_streams(streams, op):
    return optest.check_output(op, (streams.array(sample(4099)),), reference=double)


def stream_verdict(faulty):
    return pytest.raises(optest.KernelError, match="on a side stream") if faulty else nullcontext()


@both_twins
@pytest.mark.parametrize("pause", [0, 0.3])
@pytest.mark.parametrize("wrong", ["default", "private"])
def test_wrong_stream(streams, wrong, pause, faulty):
    """Only the call on the side stream has the fault and the pause, so the earlier ones give no warning."""

    def op(x):
        if streams.current() == streams.default:
            return streams.double_on(streams.default, x)
        time.sleep(pause)
        return streams.double_on(getattr(streams, wrong) if faulty else streams.current(), x)

    with stream_verdict(faulty):
        check_streams(streams, op)


@pytest.mark.parametrize("other", ["default", "private"])
def test_fork_and_join(streams, other):
    def op(x):
        current, forked = streams.current(), getattr(streams, other)
        streams.wait(forked, current)
        y = streams.double_on(forked, x)
        streams.wait(current, forked)
        return y

    assert check_streams(streams, op).status == "passed"


@pytest.mark.parametrize("way", ["stream", "device", "read"])
def test_kernel_that_synchronises_is_released_at_once(streams, monkeypatch, way):
    def op(x):
        if way == "read":
            x.sum().item()
        else:
            (streams.synchronize if way == "device" else streams.current().synchronize)()
        return streams.double_on(streams.current(), x)

    monkeypatch.setattr(gate, "STALL_SECONDS", 20)
    started = time.monotonic()
    assert check_streams(streams, op).status == "passed"
    assert time.monotonic() - started < gate.STALL_SECONDS


@both_twins
def test_allocation_in_a_backward(torch, faulty):
    """Autograd runs a CUDA backward on a thread of its own."""

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, grad):
            result = torch.empty_like(grad)
            return (result * 0 if faulty else 0) + 2 * grad

    with verdict(faulty):
        x = torch.tensor(sample(4099), device="cuda")
        optest.check_grad(lambda x: Double.apply(x), (x,), reference=double)


def test_growing_from_offset_zero(torch):
    def op(x):
        result, x = x.new_empty(4).resize_(x.shape), x.clone() if x.storage_offset() else x.contiguous()
        return torch.mul(x.as_strided(x.shape, (1,), 0), 2, out=result)

    assert check_streams(TorchStreams(torch), op).status == "passed"


@both_twins
def test_compiled_into_a_cuda_graph(torch, faulty):
    @torch.library.custom_op(f"optest_tests::graphed_{faulty}", mutates_args=())
    def scaled(x: torch.Tensor) -> torch.Tensor:
        return torch.mul(x, 1 + faulty, out=x.new_empty(x.shape))

    scaled.register_fake(lambda x: x.new_empty(x.shape))
    op = torch.compile(lambda x: scaled(x) + x, mode="reduce-overhead", fullgraph=True)
    try:
        with verdict(faulty):
            check_streams(TorchStreams(torch), op)
    finally:
        torch.compiler.reset()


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
