"""Version limits and a missing cuDNN, with stand-ins for the GPU and its libraries."""

import sys
import unittest
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import optest
import optest_ops
from optest.registry import places
from optest_ops.conv import dispatch, libraries, registration

from . import test_conv2d


class DeviceArray:
    def __init__(self, dtype, device=0):
        self.shape, self.strides, self.dtype = (1, 1, 3, 3), (), optest.as_dtype(dtype)
        self.data = SimpleNamespace(device_id=device)


@pytest.fixture
def load_cudnn(monkeypatch):
    """A machine with one GPU, whose kernels return their library's name. Call it with cuDNN's version."""
    cuda = SimpleNamespace(
        runtime=SimpleNamespace(getDevice=lambda: 0),
        get_current_stream=lambda device: SimpleNamespace(ptr=0),
        cublas=SimpleNamespace(getVersion=lambda handle: 130100),
        Device=lambda: SimpleNamespace(cublas_handle=0),
    )
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(ndarray=DeviceArray, cuda=cuda))
    monkeypatch.setitem(places.PLACES, "cuda", replace(places.PLACES["cuda"], devices=lambda: ["A GPU"]))
    monkeypatch.setattr(dispatch, "CHECKED_CALLS", {})
    monkeypatch.setattr(libraries, "load_cudnn_dependencies", lambda: None)
    for (_, library), kernel in registration.KERNELS.items():
        if library:
            backend = SimpleNamespace(output=lambda *_, name=library: name, shortcut=lambda *_: None)
            monkeypatch.setitem(vars(kernel), "backend", backend)

    def load(number):
        monkeypatch.setitem(sys.modules, "cudnn", number and SimpleNamespace(backend_version=lambda: number))

    return load


def library_for(dtype, function=optest_ops.conv2d, **attrs):
    return function(DeviceArray(dtype), DeviceArray(dtype), **attrs)


def skip_reasons(test_class):
    result = unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromTestCase(test_class).run(result)
    assert result.wasSuccessful()
    assert len(result.skipped) == result.testsRun > 0
    return [reason for _, reason in result.skipped]


@pytest.mark.parametrize(
    ("number", "version"), [(7605, (7, 6, 5)), (8100, (8, 1, 0)), (8907, (8, 9, 7)), (91901, (9, 19, 1))]
)
def test_version_numbers(load_cudnn, number, version):
    load_cudnn(number)
    assert libraries.cudnn_version() == version


@pytest.mark.parametrize("function", [optest_ops.conv2d, optest_ops.depthwise_conv2d])
def test_bfloat16_needs_cudnn_8_1(load_cudnn, function):
    load_cudnn(8005)
    assert library_for("float16", function) == "cudnn"
    with pytest.raises(
        optest.Unsupported, match=r"in bfloat16 needs cudnn 8\.1 or later, but 8\.0\.5 is loaded"
    ):
        library_for("bfloat16", function)
    load_cudnn(8100)
    assert library_for("bfloat16", function) == "cudnn"


def test_an_old_cudnn_skips_bfloat16_tests(load_cudnn):
    load_cudnn(8005)
    assert all(
        "needs cudnn 8.1 or later" in reason for reason in skip_reasons(test_conv2d.TestPlain_CUDNNBF16)
    )


def test_a_missing_cudnn_is_an_error_and_a_skip(load_cudnn):
    load_cudnn(None)
    with pytest.raises(optest.Unsupported, match=r"cuDNN cannot be loaded .* Install optest\[cuda13\]"):
        library_for("float32")
    assert all("cuDNN cannot be loaded" in reason for reason in skip_reasons(test_conv2d.TestPlain_CUDNN))


def test_a_frontend_without_its_library_is_missing_too(load_cudnn):
    def backend_version():
        raise RuntimeError("Unable to find symbol cudnnGetVersion")

    load_cudnn(91900)
    sys.modules["cudnn"].backend_version = backend_version
    with pytest.raises(optest.Unsupported, match=r"cuDNN cannot be loaded \(Unable to find symbol"):
        library_for("float32")


@pytest.mark.parametrize("number", [None, 8005, 91900])
def test_use_cudnn_false_never_uses_it(load_cudnn, number):
    load_cudnn(number)
    assert library_for("bfloat16", use_cudnn=False) == "cublas"


@pytest.mark.parametrize("use_cudnn", [True, False])
def test_use_cudnn_has_no_say_on_the_cpu(load_cudnn, use_cudnn):
    load_cudnn(None)
    ones = np.ones((1, 1, 3, 3))
    assert optest_ops.conv2d(ones, ones, use_cudnn=use_cudnn).item() == 9


def test_arrays_in_two_places(load_cudnn):
    with pytest.raises(optest.UsageError, match="input is on cuda:0 and filter is on cpu"):
        optest_ops.conv2d(DeviceArray("float64"), np.ones((1, 1, 3, 3)))
    with pytest.raises(optest.UsageError, match="input is on cuda:0 and grad_out is on cuda:1"):
        optest_ops.conv2d_grad(DeviceArray("float64", 1), DeviceArray("float64"), DeviceArray("float64"))
