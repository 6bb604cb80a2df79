"""A bad call gets a sentence that names the operator, the argument and its value."""

import numpy as np
import pytest

import optest_ops
from optest import UsageError

X, W, GRAD = np.ones((2, 4, 5, 5)), np.ones((6, 4, 3, 3)), np.ones((2, 6, 3, 3))


def message_of(function, *arguments, **attrs):
    with pytest.raises(UsageError) as caught:
        function(*arguments, **attrs)
    message = str(caught.value)
    assert message.startswith(function.__name__.removesuffix("_grad").removesuffix("_double") + " ")
    assert message.endswith(".")
    return message


@pytest.mark.parametrize("function", [optest_ops.conv2d, optest_ops.depthwise_conv2d])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("strides", [0, 1]),
        ("strides", [1, 1, 1]),
        ("strides", 2),
        ("strides", [1.0, 1]),
        ("strides", [True, True]),
        ("strides", (step for step in (1, 1))),
        ("paddings", [-1, 0]),
        ("paddings", [1, 1, 1]),
        ("paddings", [10**9, 0]),
        ("paddings", "SAME"),
        ("dilations", [1, 0]),
        ("dilations", [3, 1]),
        ("groups", 0),
        ("groups", 2),
        ("groups", 1.0),
        ("padding_algorithm", "same"),
        ("data_format", "NCDHW"),
        ("data_format", "NHWC"),
        ("exhaustive_search", "yes"),
        ("allow_tf32", None),
        ("use_cudnn", "no"),
    ],
)
def test_bad_attributes(function, name, value):
    # A good call first, whose cached checks must not cover the bad one.
    function(X, W, strides=[1, 1])
    assert f"{name}={value!r}" in message_of(function, X, W, **{name: value})


@pytest.mark.parametrize(
    ("input", "filter", "words"),
    [
        (X[0], W, "input to have 4 dimensions, but its shape is (4, 5, 5)"),
        (X, W[0], "filter to have 4 dimensions, but its shape is (4, 3, 3)"),
        (X, W[:, :3], "input with 4 channels"),
        (X, W[:, :, :0], "filter to be at least 1 high"),
        (X[..., :2], W, "spans a width of 3, but that of input is 2"),
        (
            X.astype("int32"),
            W.astype("int32"),
            "input in float64, float32, float16 or bfloat16, but its dtype is int32",
        ),
        (X, W.astype("float32"), "filter in the dtype of input, float64, but its dtype is float32"),
        (X.tolist(), W, "input to be a NumPy or CuPy array, but its type is list"),
        (X, None, "filter to be a NumPy or CuPy array, but its type is NoneType"),
    ],
)
def test_bad_arrays(input, filter, words):
    assert words in message_of(optest_ops.conv2d, input, filter)


def test_groups_must_divide_the_outputs():
    assert "groups=4 to divide the 6 output channels" in message_of(optest_ops.conv2d, X, W[:, :1], groups=4)


def test_a_misspelt_attribute():
    assert "no attribute 'stride'. Choose from: strides," in message_of(
        optest_ops.conv2d, X, W, stride=[1, 1]
    )


def test_numpy_integers_are_integers():
    assert optest_ops.conv2d(X, W, strides=np.array([2, 1]), groups=np.int32(1)).shape == (2, 6, 2, 3)


def test_bad_cotangents():
    grad, double_grad = optest_ops.conv2d_grad, optest_ops.conv2d_double_grad
    assert "grad_out to be float64 of shape (2, 6, 3, 3)" in message_of(grad, GRAD[:1], X, W)
    assert "but it is float32" in message_of(grad, GRAD.astype("float32"), X, W)
    assert "grad_out to be a NumPy or CuPy array" in message_of(grad, None, X, W)
    assert "needs_grad to hold two items" in message_of(grad, GRAD, X, W, needs_grad=True)
    assert "grad_grads to hold two items" in message_of(double_grad, [X], GRAD, X, W)
    assert "grad_grads[1] to be float64 of shape (6, 4, 3, 3)" in message_of(double_grad, [X, X], GRAD, X, W)
