"""A kernel with one planted fault must fail the suites of test_conv2d."""

import unittest
from functools import partial

import pytest

import optest
from optest_ops.conv.problem import Problem
from optest_ops.conv.unfolded import Unfolded

from . import test_conv2d

OUTPUT, INPUT_GRAD, FILTER_GRAD = "test_check_output", "test_check_grad_no_filter", "test_check_grad_no_input"
PASSES = [("output", OUTPUT), ("input", INPUT_GRAD), ("filter", FILTER_GRAD)]


def run(class_name, method):
    """Raises what the test raises."""
    test = getattr(test_conv2d, class_name)(method)
    try:
        test.debug()
    except unittest.SkipTest as skip:
        pytest.fail(f"{class_name} was skipped: {skip}")


@pytest.fixture
def graphs(plans, monkeypatch):
    """The module that calls cuDNN. The choice of plan would refuse wrong calls, so its check is off."""
    from optest_ops.conv import cudnn_graphs, probe

    monkeypatch.setattr(probe.Probe, "error", lambda self, plan: 0.0)
    return cudnn_graphs


def flip_filter(graphs, monkeypatch, result):
    mode = graphs.cudnn._pybind_module.convolution_mode.CONVOLUTION
    monkeypatch.setitem(
        graphs._OPERATIONS, result, partial(graphs._OPERATIONS[result], convolution_mode=mode)
    )


@pytest.mark.parametrize("suffix", ["CUDNNBF16", "CUDNNFp16", "CUDNNFp32", "CudnnChannelLastBF16"])
@pytest.mark.parametrize(("result", "method"), PASSES)
def test_convolution_in_place_of_cross_correlation(graphs, monkeypatch, result, method, suffix):
    flip_filter(graphs, monkeypatch, result)
    with pytest.raises(optest.KernelError):
        run(f"TestPadded_{suffix}", method)


@pytest.mark.parametrize("parent", [parent.__name__ for parent in test_conv2d.PARENTS])
@pytest.mark.parametrize("method", [OUTPUT, "test_check_grad"])
def test_bfloat16_described_as_float16(graphs, monkeypatch, parent, method):
    monkeypatch.setitem(graphs._DATA_TYPES, "bfloat16", graphs._DATA_TYPES["float16"])
    with pytest.raises(optest.KernelError):
        run(f"{parent}_CUDNNBF16", method)


@pytest.mark.parametrize("method", [OUTPUT, INPUT_GRAD, FILTER_GRAD])
def test_a_filter_described_as_channels_last(graphs, monkeypatch, method):
    monkeypatch.setattr(Problem, "is_channels_last", lambda self, role: True)
    with pytest.raises(optest.KernelError):
        run("TestPlain_CudnnChannelLastBF16", method)


@pytest.mark.parametrize("method", [OUTPUT, INPUT_GRAD, FILTER_GRAD])
def test_tf32_unasked(graphs, monkeypatch, method):
    describe = graphs._describe

    def on_tensor_cores(*arguments):
        graph = describe(*arguments)
        return OnlyTensorCores(graph, graphs.cudnn.numerical_note.TENSOR_CORE)

    monkeypatch.setattr(graphs, "_describe", on_tensor_cores)
    with pytest.raises(optest.KernelError):
        run("TestTensorCoreChannels_CudnnChannelLastFp32", method)


class OnlyTensorCores:
    def __init__(self, graph, note):
        self.graph, self.note = graph, note

    def __getattr__(self, name):
        return getattr(self.graph, name)

    def deselect_numeric_notes(self, notes):
        self.graph.select_numeric_notes([self.note])


def test_a_handle_left_on_the_default_stream(graphs, monkeypatch):
    set_stream = graphs.cudnn.set_stream
    monkeypatch.setattr(graphs.cudnn, "set_stream", lambda handle, stream: set_stream(handle, 0))
    with pytest.raises(optest.KernelError, match="stream"):
        run("TestPlain_CUDNNBF16", OUTPUT)


def test_a_wrong_call_is_refused_when_the_plan_is_chosen(plans, monkeypatch):
    from optest_ops.conv import cudnn_graphs

    flip_filter(cudnn_graphs, monkeypatch, "output")
    with pytest.raises((RuntimeError, optest.KernelError), match="computes this convolution correctly"):
        run("TestPlain_CUDNNBF16", OUTPUT)


@pytest.mark.parametrize("suffix", ["", "_FP32", "_FP16", "_BF16"])
@pytest.mark.parametrize(
    ("product", "method"),
    [
        ("output", OUTPUT),
        ("input_grad", INPUT_GRAD),
        ("filter_grad", FILTER_GRAD),
        ("input_grad", "test_check_double_grad"),
    ],
)
def test_the_numpy_kernel_pads_the_wrong_side(monkeypatch, product, method, suffix):
    right = getattr(Unfolded, product)

    def wrong(self, geometry, *arrays):
        # The wide kernel stays right, unless it is the one under test.
        if suffix and geometry.dtype == "float64":
            return right(self, geometry, *arrays)
        return right(
            self, geometry._replace(pad_before=geometry.pad_after, pad_after=geometry.pad_before), *arrays
        )

    monkeypatch.setattr(Unfolded, product, wrong)
    with pytest.raises(optest.KernelError):
        run(f"TestUnevenlyPadded{suffix}", method)
