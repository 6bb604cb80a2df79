"""What PaddlePaddle's OpTest lets through, or wrongly fails, at its default settings."""

import numpy as np
import pytest

import optest
import optest_ops
from optest import KernelError, UsageError, convert_float_to_uint16

from .toys import explicit, in_wide, normal, register, softmax, softmax_backward


def softmax_test(factor, dtype):
    name = register(in_wide(softmax), in_wide(lambda grad, x: factor * softmax_backward(grad, x)))
    x = normal(10, 12, dtype=dtype)
    return explicit(name, {"X": x}, {"Out": softmax(x.astype(float))})


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
@pytest.mark.parametrize("factor", [0, -1, 100])
@pytest.mark.parametrize("stated", [None, [np.zeros((10, 12))]], ids=["numeric", "user_defined"])
def test_softmax_backward_that_the_mean_hides(factor, dtype, stated):
    softmax_test(1, dtype).check_grad(["X"], "Out", user_defined_grads=stated)
    with pytest.raises(KernelError):
        softmax_test(factor, dtype).check_grad(["X"], "Out", user_defined_grads=stated)


def test_reshape_backward_that_permutes_the_cotangent():
    def flat(x):
        return optest.ArraySpec((x.size,), x.dtype)

    name = register(lambda x: x.flatten(), lambda grad, x: grad[::-1].reshape(x.shape), infer=flat)
    x = normal(6, 20)
    with pytest.raises(KernelError, match="right values are in the wrong places"):
        explicit(name, {"X": x}, {"Out": x.flatten()}).check_grad(["X"], "Out")


def test_conv2d_backward_that_permutes_the_cotangent():
    name = register(
        optest_ops.conv2d,
        lambda grad, x, w: optest_ops.conv2d_grad(grad[:, :, ::-1], x, w),
        inputs=["Input", "Filter"],
        infer=lambda x, w: optest.ArraySpec((2, 4, 3, 3), x.dtype),
    )
    test = explicit(name, {"Input": normal(2, 3, 5, 5), "Filter": normal(4, 3, 3, 3)}, {})
    with pytest.raises(KernelError) as caught:
        test.check_grad(["Input", "Filter"], "Out")
    assert [f.subject for f in caught.value.findings] == ["the gradient of Input", "the gradient of Filter"]


@pytest.mark.parametrize("size", [1100, 100_000])
def test_relu_gradient_of_zero(size):
    name = register(lambda x: np.maximum(x, 0), lambda grad, x: grad * 0, dtypes=["float32"])
    with pytest.raises(KernelError, match="wrong values are zero"):
        explicit(name, {"X": normal(size)}, {}).check_grad(["X"], "Out")


@pytest.mark.parametrize("narrow", [lambda x: x.astype(np.float16), convert_float_to_uint16])
@pytest.mark.parametrize("keeps_originals", [False, True])
def test_half_outputs_of_999(narrow, keeps_originals):
    x = normal(10, 12)
    test = explicit(register(in_wide(softmax)), {"X": narrow(x)}, {"Out": narrow(np.full_like(x, 999))})
    test.inputs_fp32 = {"X": x} if keeps_originals else None
    with pytest.raises(KernelError):
        test.check_output()


def test_float16_with_no_place_to_run_on():
    x = normal(4, dtype="float16")
    with pytest.raises(optest.Unsupported, match="no float16 kernel on cpu"):
        explicit(register(np.negative, dtypes=["float32"]), {"X": x}, {"Out": -x}).check_output()


def test_int64_out_by_15():
    test = explicit(
        register(np.copy, dtypes=["int64"]), {"X": np.array([2000000])}, {"Out": np.array([2000015])}
    )
    with pytest.raises(KernelError, match="2000000 but should be 2000015"):
        test.check_output()


def test_wrong_dtype():
    x = normal(4)
    with pytest.raises(KernelError, match="has dtype float64 but should have dtype float32"):
        explicit(register(lambda x: x.astype(float)), {"X": x}, {"Out": x}).check_output()


def test_callers_rtol_is_used():
    x = normal(100, dtype="float64")
    test = explicit(register(lambda x: x * (1 + 1e-11)), {"X": x}, {"Out": x})
    test.check_output()
    with pytest.raises(KernelError):
        test.check_output(rtol=1e-12, atol=0)


def test_misspelt_attribute():
    test = explicit(
        "conv2d", {"Input": normal(1, 1, 3, 3), "Filter": normal(1, 1, 1, 1)}, {}, attrs={"stride": 2}
    )
    with pytest.raises(UsageError, match=r"no attribute 'stride'\. Did you mean 'strides'"):
        test.check_output()


def test_too_few_user_defined_grads():
    test = explicit(
        register(np.add, lambda g, x, y: (g, g), inputs="XY"), {"X": normal(4), "Y": normal(4)}, {}
    )
    with pytest.raises(UsageError, match=r"user_defined_grads has 1 array.*names 2"):
        test.check_grad(["X", "Y"], "Out", user_defined_grads=[np.full(4, 0.25)])


def test_float64_pow_of_10000_elements_passes():
    x, y = np.random.default_rng(0).uniform(0.1, 2, (2, 100, 100))
    test = explicit("elementwise_pow", {"X": x, "Y": y}, {"Out": x**y})
    test.check_output()
    test.check_grad(["X", "Y"], "Out")


def test_user_defined_grad_outputs_alone():
    softmax_test(1, "float32").check_grad(["X"], "Out", user_defined_grad_outputs=[normal(10, 12, seed=1)])
    with pytest.raises(KernelError):
        softmax_test(2, "float32").check_grad(
            ["X"], "Out", user_defined_grad_outputs=[normal(10, 12, seed=1)]
        )
