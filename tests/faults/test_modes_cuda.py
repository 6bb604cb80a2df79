"""CUDA graphs, launch limits and autotuners, in real CUDA and Triton kernels."""

import numpy as np
import pytest

from optest import Contract, KernelError, Size, Tensor, check_grad, check_output

from ..harness.declaring import call, declare
from .planted import both_twins, sample, verdict
from .test_hazards_cuda import kernel
from .test_modes import shown_by


@pytest.fixture
def triton_kernels(torch):
    pytest.importorskip("triton")
    from . import triton_kernels

    return triton_kernels


@both_twins
def test_a_cuda_sum_into_a_buffer_that_is_cleared_outside_the_capture(cupy, faulty):
    total = cupy.zeros((), "float32")

    def op(x):
        if not (faulty and cupy.cuda.get_current_stream().is_capturing()):
            total.fill(0)
        kernel("atomic_sum", False)((1,), (x.size,), (cupy.ascontiguousarray(x), total))
        return total.copy()

    inputs = (cupy.asarray(sample(200)),)
    shown_by("graph", faulty, lambda c: check_output(op, inputs, reference=lambda x: x.sum(), contract=c))


@both_twins
def test_a_triton_backward_whose_sum_is_cleared_outside_the_capture(torch, triton_kernels, faulty):
    total = torch.zeros((), device="cuda")

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, scale):
            ctx.save_for_backward(x, scale)
            return x * scale

        @staticmethod
        def backward(ctx, grad):
            x, scale = ctx.saved_tensors
            if not (faulty and torch.cuda.is_current_stream_capturing()):
                total.zero_()
            triton_kernels.add_up[(1,)]((grad * x).contiguous(), total, 64)
            return grad * scale, total.clone()

    inputs = torch.tensor(sample(64)).cuda(), torch.tensor(1.5).cuda()
    shown_by("graph", faulty, lambda c: check_grad(Scale.apply, inputs, reference=torch.mul, contract=c))


@both_twins
def test_a_value_that_is_read_at_capture(torch, faulty):
    known = {}

    def op(x, scale):
        if faulty and torch.cuda.is_current_stream_capturing():
            return x * known["scale"]
        known["scale"] = scale.clone()
        return x * scale

    inputs = torch.tensor(sample(64)).cuda(), torch.tensor(sample(4, 1)).cuda()
    shown_by("graph", faulty, lambda c: check_output(op, inputs, reference=torch.mul, contract=c))


@pytest.mark.parametrize("skip", [(), "stream"], ids=["foreseen", "in the capture"])
def test_a_kernel_that_cannot_be_captured_passes_and_leaves_torch_working(torch, skip):
    x = torch.tensor(sample(64)).cuda()
    for _ in range(2):
        record = check_output(
            lambda x: x / x.max().item(), (x,), reference=lambda x: x / x.max(), contract=Contract(skip=skip)
        )
        assert any("CUDA graph" in note for note in record.notes)
        assert torch.randn(9, device="cuda").isfinite().all()
        torch.cuda.empty_cache()
    assert not any("CUDA graph" in note for note in check_output(torch.sin, (x,), reference=torch.sin).notes)


def test_a_cupy_kernel_that_cannot_be_captured_passes(cupy):
    x, contract = cupy.asarray(sample(64)), Contract(skip="stream")
    record = check_output(
        lambda x: x / float(x.max()), (x,), reference=lambda x: x / x.max(), contract=contract
    )
    assert any("CUDA graph" in note for note in record.notes) and float((x - x).sum()) == 0


@both_twins
def test_a_grid_that_is_cut_at_65535_rows(cupy, faulty):
    def op(x):
        x, y = cupy.ascontiguousarray(x), cupy.empty(x.shape, x.dtype)
        if len(x):
            kernel("rows_on_y", faulty)((1, min(len(x), 65535)), (2,), (x, y, np.int64(len(x))))
        return y

    with verdict(faulty):
        call(
            declare(op, lambda x: 2 * x, {"x": Tensor("rows", 2)}, framework="cupy"),
            "test_output[cuda-float32]",
        )


@both_twins
def test_one_configuration_of_an_autotuner(torch, triton_kernels, faulty):
    op, tuner = triton_kernels.tuned_doubling(faulty)
    inputs = (torch.tensor(sample(1000)).cuda(),)
    check_output(op, inputs, reference=lambda x: 2 * x)
    before = dict(tuner.cache)
    message = shown_by(
        "every config",
        faulty,
        lambda c: check_output(op, inputs, reference=lambda x: 2 * x, contract=c),
        every_config=True,
    )
    assert tuner.cache == before and (not faulty or "with doubling at BLOCK=256" in message)


def test_an_autotuner_is_timed_on_the_first_shape_only(triton_kernels):
    op, tuner = triton_kernels.tuned_doubling(False)
    members = {"framework": "torch", "sizes": {"n": Size(low=1)}}
    record = call(declare(op, lambda x: 2 * x, {"x": Tensor("n")}, **members), "test_output[cuda-float32]")
    assert len(tuner.cache) == 1 and record.cases["passed"] > 20
    assert not hasattr(type(tuner).run, "__wrapped__")


def test_an_autotuner_that_has_never_been_timed(triton_kernels):
    rare, _ = triton_kernels.tuned_doubling(False)
    usual, _ = triton_kernels.tuned_doubling(False)

    def by_size(x):
        return rare(x) if len(x) == 1 else usual(x)

    members = {"framework": "torch", "sizes": {"n": Size(low=1)}}
    declared = declare(by_size, lambda x: 2 * x, {"x": Tensor("n")}, **members)
    assert call(declared, "test_output[cuda-float32]").cases["passed"] > 20


def test_an_autotuner_that_accumulates_while_it_is_timed(triton_kernels):
    members = {"framework": "torch", "no_need_check_grad": True}
    declared = declare(triton_kernels.tuned_sum, lambda x: x.sum(), {"x": Tensor(64)}, **members)
    with pytest.raises(KernelError):
        call(declared, "test_output[cuda-float32]")
