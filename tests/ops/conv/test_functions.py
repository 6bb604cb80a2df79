"""The plain functions on NumPy arrays, and the reference that the other tests trust."""

import numpy as np
import pytest

import optest
import optest_ops
from optest_ops.conv import unfolded
from optest_ops.conv.geometry import conv_geometry
from optest_ops.conv.problem import evenly_padded

from . import reference

IMAGE = np.arange(1.0, 10).reshape(1, 1, 3, 3)
WINDOW = np.array([[[[1.0, 0], [0, 10]]]])


@pytest.mark.parametrize("conv2d", [reference.conv2d, optest_ops.conv2d, optest_ops.depthwise_conv2d])
@pytest.mark.parametrize(
    ("attrs", "expected"),
    [
        ({}, [[51, 62], [84, 95]]),
        ({"dilations": [2, 2]}, [[91]]),
        ({"paddings": [1, 0], "strides": [2, 1]}, [[20, 30], [84, 95]]),
        ({"paddings": [0, 1, 1, 0], "strides": [2, 2]}, [[40, 62], [0, 8]]),
        ({"padding_algorithm": "VALID", "paddings": [5, 5]}, [[51, 62], [84, 95]]),
        ({"padding_algorithm": "SAME", "strides": [2, 2], "dilations": [2, 2]}, [[51, 3], [7, 9]]),
        ({"data_format": "AnyLayout"}, [[51, 62], [84, 95]]),
    ],
)
def test_worked_examples(conv2d, attrs, expected):
    assert conv2d(IMAGE, WINDOW, **attrs).tolist() == [[expected]]


def test_reference_and_gradients_agree_with_torch():
    torch = pytest.importorskip("torch")
    attrs = {"strides": [2, 1], "paddings": [1, 2], "dilations": [1, 2], "groups": 2}
    arrays = reference.operands((2, 4, 7, 6), (6, 2, 3, 2), **attrs)
    grad_out, x, w = (torch.tensor(array, requires_grad=True) for array in arrays)
    out = torch.conv2d(x, w, None, *attrs.values())
    grads = torch.autograd.grad(out, (x, w), grad_out, create_graph=True)
    grad_grads = reference.operands((2, 4, 7, 6), (6, 2, 3, 2), seed=1, **attrs)[1:]
    seconds = torch.autograd.grad(grads, (grad_out, x, w), list(map(torch.tensor, grad_grads)))
    ours = (
        reference.conv2d(*arrays[1:], **attrs),
        *optest_ops.conv2d_grad(*arrays, **attrs),
        *optest_ops.conv2d_double_grad(grad_grads, *arrays, **attrs),
    )
    for actual, expected in zip(ours, (out, *grads, *seconds), strict=True):
        optest.assert_close(actual, expected.detach().numpy())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_types_sum_in_float32(dtype):
    dtype = optest.as_dtype(dtype)
    deep, long = np.ones((1, 4096, 1, 1), dtype), np.ones((4096, 1, 1, 1), dtype)
    assert optest_ops.conv2d(deep, deep).item() == 4096
    assert optest_ops.conv2d_grad(deep, long[:1], long)[0].item() == 4096
    assert optest_ops.conv2d_grad(long, long, long[:1])[1].item() == 4096


def test_a_batch_in_several_chunks(monkeypatch):
    monkeypatch.setattr(unfolded, "_CHUNK_ELEMENTS", 500)
    inputs = tuple(reference.operands((5, 3, 5, 5), (2, 3, 3, 3))[1:])
    optest.check_output(optest_ops.conv2d, inputs, reference=reference.conv2d)
    optest.check_grad(optest_ops.conv2d, inputs, backward=optest_ops.conv2d_grad, reference=reference.conv2d)


@pytest.mark.parametrize("needs_grad", [(True, False), (False, True), (False, False)])
def test_a_gradient_that_is_not_needed_is_none(needs_grad):
    arrays = reference.operands((2, 3, 5, 5), (4, 3, 3, 3))
    some, both = optest_ops.conv2d_grad(*arrays, needs_grad=needs_grad), optest_ops.conv2d_grad(*arrays)
    for needed, actual, expected in zip(needs_grad, some, both, strict=True):
        assert np.array_equal(actual, expected) if needed else actual is None


@pytest.mark.parametrize("given", [(True, False), (False, True), (False, False)])
def test_a_missing_cotangent_counts_as_zeros(given):
    arrays = reference.operands((2, 3, 5, 5), (4, 3, 3, 3))
    pairs = list(zip(given, arrays[1:], strict=True))
    actual = optest_ops.conv2d_double_grad([array if kept else None for kept, array in pairs], *arrays)
    expected = optest_ops.conv2d_double_grad([array * kept for kept, array in pairs], *arrays)
    assert all(map(np.array_equal, actual, expected))


@pytest.mark.parametrize(
    ("input_shape", "filter_shape", "output_shape"),
    [
        ((0, 3, 4, 4), (2, 3, 2, 2), (0, 2, 5, 5)),
        ((2, 0, 4, 4), (2, 0, 2, 2), (2, 2, 5, 5)),
        ((2, 3, 4, 4), (0, 3, 2, 2), (2, 0, 5, 5)),
        ((2, 3, 0, 4), (2, 3, 2, 2), (2, 2, 1, 5)),
    ],
)
def test_empty_arrays_give_zeros(input_shape, filter_shape, output_shape):
    x, w = np.ones(input_shape), np.ones(filter_shape)
    grads = optest_ops.conv2d_grad(np.ones(output_shape), x, w, paddings=[1, 1])
    results = [optest_ops.conv2d(x, w, paddings=[1, 1]), *grads]
    assert [result.shape for result in results] == [output_shape, input_shape, filter_shape]
    assert not any(result.any() for result in results)


def test_the_fused_relu_passes_nan_and_has_no_gradient_at_zero():
    x, w = np.array([[[[-np.inf, -1, 0, 2, np.nan]]]]), np.full((1, 1, 1, 1), 3.0)
    fused = {"fuse_relu_before_depthwise_conv": True}
    np.testing.assert_array_equal(optest_ops.depthwise_conv2d(x, w, **fused).ravel(), [0, 0, 0, 6, np.nan])
    assert optest_ops.depthwise_conv2d_grad(np.ones_like(x), x, w, **fused)[0].ravel().tolist() == [
        0,
        0,
        0,
        3,
        3,
    ]


@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
@pytest.mark.parametrize("stride", [1, 2, 3])
def test_even_padding_is_the_same_convolution(data_format, stride):
    for top, bottom in np.ndindex(4, 4):
        attrs = {"paddings": [top, bottom, bottom, 1], "strides": [stride] * 2, "data_format": data_format}
        _, x, w = reference.operands((1, 2, 5, 4), (1, 2, 3, 3), paddings=[1, 1], data_format=data_format)
        even, inside = evenly_padded(conv_geometry("conv2d", x, w, attrs))
        padded = np.zeros(even.stored(even.input_shape))
        padded[inside] = x
        assert even.pad_before == even.pad_after
        actual = reference.conv2d(padded, w, **{**attrs, "paddings": even.pad_before})
        assert np.array_equal(actual, reference.conv2d(x, w, **attrs))
