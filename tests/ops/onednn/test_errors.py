"""What the place refuses, and what it skips."""

import ctypes
import os
import subprocess
import sys

import numpy as np
import pytest

from optest import Unsupported, UsageError, require_place
from optest_ops import onednn
from optest_ops.onednn import library

X, FILTER, W = (
    np.ones((2, 3, 4, 4), np.float32),
    np.ones((3, 3, 1, 1), np.float32),
    np.ones((48, 5), np.float32),
)
GRAD = np.ones((2, 5), np.float32)
CALLS = [
    ("asarray", "array", onednn.asarray),
    ("relu", "x", onednn.relu),
    ("relu", "grad_out", lambda array: onednn.relu_grad(array, X)),
    ("conv2d", "input", lambda array: onednn.conv2d(array, FILTER)),
    ("conv2d", "filter", lambda array: onednn.conv2d(X, array)),
    ("conv2d", "grad_out", lambda array: onednn.conv2d_grad(array, X, FILTER)),
    ("fc", "input", lambda array: onednn.fc(array, W)),
    ("fc", "w", lambda array: onednn.fc(X, array)),
    ("fc", "bias", lambda array: onednn.fc(X, W, array)),
    ("fc", "grad_out", lambda array: onednn.fc_grad(array, X, W)),
    ("add", "the right operand", lambda array: onednn.asarray(X) + array),
]


class OnAGpu:
    """Reports a CUDA device as CuPy, torch and JAX do, and would let itself be moved."""

    def __dlpack_device__(self):
        return 2, 0

    def __array__(self, dtype=None, copy=None):
        return X


@pytest.mark.parametrize(("op_type", "name", "call"), CALLS)
def test_a_gpu_array_is_an_error(op_type, name, call):
    with pytest.raises(UsageError, match=f"^{op_type} on onednn .* {name} is on a GPU"):
        call(OnAGpu())


def test_a_cupy_array_is_an_error():
    require_place("cuda")
    with pytest.raises(UsageError, match="x is on a GPU"):
        onednn.relu(pytest.importorskip("cupy").asarray(X))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: onednn.relu([1.0]), "x is a list"),
        (lambda: onednn.fc(X, W.T), "w needs 48 rows"),
        (lambda: onednn.fc_grad(GRAD.T, X, W), r"grad_out to be float32 of shape \(2, 5\)"),
        (lambda: onednn.fc_grad(GRAD, X, W, activation_type="relu", out=X), "out to be float32 of shape"),
        (lambda: onednn.fc_grad(GRAD, X, W, needs_grad=[True]), r"needs_grad=\[True\]"),
        (lambda: onednn.conv2d(X, FILTER[:, :2]), "3 channels"),
        (lambda: onednn.conv2d(X, FILTER, stride=[1, 1]), "no attribute 'stride'"),
        (lambda: onednn.conv2d_grad(X[:1], X, FILTER), "grad_out to be float32 of shape"),
        (lambda: onednn.conv2d_grad(X, X, FILTER, needs_grad=[True]), r"needs_grad=\[True\]"),
        (lambda: onednn.relu_grad(X.astype(np.float16), X), "grad_out to be float32"),
        (lambda: onednn.asarray(X) + X[0], "the right operand to be float32 of shape"),
    ],
)
def test_a_bad_argument_is_named_before_onednn_sees_it(call, message):
    with pytest.raises(UsageError, match=message):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: onednn.asarray(X.astype(np.int64)), "no arrays of int64"),
        (lambda: onednn.asarray(np.ones((1,) * 13, np.float32)), "at most 12 dimensions"),
        (lambda: onednn.relu(np.array([2**30 + 1], np.int32)), "relu has no int32 kernel"),
        (lambda: onednn.fc(X.astype(np.float64), W.astype(np.float64)), "fc has no float64 kernel"),
    ],
)
def test_what_onednn_lacks_is_unsupported(call, message):
    with pytest.raises(Unsupported, match=message):
        call()


def test_a_failing_status_raises_with_the_functions_name():
    with pytest.raises(
        onednn.OneDNNError, match="dnnl_engine_create returned the status 'invalid_arguments'"
    ):
        library.Handle("engine", "engine_create", 1, 99)


def test_every_function_that_returns_a_status_is_checked():
    unchecked = [
        name for name, f in vars(library.api()).items() if f.restype is ctypes.c_int and not f.errcheck
    ]
    assert unchecked == ["get_effective_cpu_isa"]


SUITE = """
import numpy as np
from optest import OpTest, create_test_bf16_class

class TestFc(OpTest):
    def setUp(self):
        x, w = np.random.rand(3, 4).astype("float32"), np.random.rand(4, 5).astype("float32")
        self.op_type, self.attrs = "fc", {"use_mkldnn": True}
        self.inputs, self.outputs = {"Input": x, "W": w}, {"Out": x @ w}

    def test_output(self):
        self.check_output()

create_test_bf16_class(TestFc)
"""


def run_suite(folder, **variables):
    (folder / "test_fc.py").write_text(SUITE)
    return run_unittest(folder, "test_fc", **variables)


def run_unittest(folder, name, **variables):
    """In a new process, because oneDNN reads its variables once."""
    command = [sys.executable, "-m", "unittest", "-v", name]
    return subprocess.run(
        command, cwd=folder, env=os.environ | variables, capture_output=True, text=True
    ).stderr


def test_bfloat16_on_avx2_is_a_skip_with_that_reason(tmp_path):
    output = run_suite(tmp_path, ONEDNN_MAX_CPU_ISA="AVX2")
    assert "Ran 2 tests" in output and "OK (skipped=1)" in output
    assert "fc has no bfloat16 kernel in oneDNN" in output and "on this processor (avx2)" in output


def test_the_case_that_overruns_a_scratchpad_on_avx2_passes_there(pytestconfig):
    output = run_unittest(
        pytestconfig.rootpath, f"{__package__}.test_explicit.TestStridedPointwise", ONEDNN_MAX_CPU_ISA="AVX2"
    )
    assert "Ran 2 tests" in output and output.endswith("OK\n")


def test_a_missing_library_is_a_skip_and_no_other_place_stands_in(tmp_path):
    output = run_suite(tmp_path, OPTEST_ONEDNN_LIBRARY=str(tmp_path / "absent.so"))
    assert "OK (skipped=2)" in output and "oneDNN cannot be loaded from" in output
