"""What only a GPU shows: precision, the plan cache, every kind of plan, streams and threads."""

from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest

import optest
import optest_ops

from . import reference

DTYPES = ["float64", "float32", "float16", "bfloat16"]
LAYOUTS = ["NCHW", "NHWC"]
SMALL = (2, 8, 6, 6), (8, 8, 3, 3)
LARGE = (4, 32, 24, 24), (32, 32, 3, 3)


@pytest.fixture
def on_gpu(cupy):
    def on_gpu(*shapes, **attrs):
        return [cupy.asarray(array) for array in reference.operands(*shapes, **attrs)]

    return on_gpu


def products(grad_out, x, w, **attrs):
    return optest_ops.conv2d(x, w, **attrs), *optest_ops.conv2d_grad(grad_out, x, w, **attrs)


def assert_right(results, arrays, **attrs):
    """The NumPy kernel in float64 is the judge, and the CPU suites are its judge."""
    expected = products(*(array.get().astype(np.float64) for array in arrays), **attrs)
    for actual, wanted in zip(results, expected, strict=True):
        assert actual.dtype == arrays[0].dtype
        optest.assert_close(actual.get(), wanted)


@pytest.mark.parametrize("use_cudnn", [True, False])
@pytest.mark.parametrize("data_format", LAYOUTS)
@pytest.mark.parametrize("shapes", [SMALL, LARGE], ids=["small", "large"])
def test_float32_is_not_tf32(on_gpu, shapes, data_format, use_cudnn):
    arrays = on_gpu(*shapes, dtype="float32", data_format=data_format)
    # TF32 plans, cached first, must not serve the call that follows.
    products(*arrays, data_format=data_format, use_cudnn=use_cudnn, allow_tf32=True)
    assert_right(
        products(*arrays, data_format=data_format, use_cudnn=use_cudnn), arrays, data_format=data_format
    )


def test_allow_tf32_is_right_to_tf32_and_no_further(cupy, on_gpu):
    attrs = {"allow_tf32": True, "data_format": "NHWC"}
    inputs = tuple(on_gpu((4, 256, 16, 16), (256, 256, 3, 3), dtype="float32", **attrs)[1:])
    results = [optest_ops.conv2d(*inputs, **attrs), optest_ops.conv2d(*inputs, data_format="NHWC")]
    with pytest.raises(optest.KernelError):
        optest.assert_close(*results)
    # TF32 has the precision of float16.
    optest.assert_close(results[0].astype(np.float16), results[1])


@pytest.mark.parametrize("data_format", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("input_shape", "filter_shape", "attrs"),
    [
        (*LARGE, {"paddings": [1, 1]}),
        ((8, 3, 40, 40), (16, 3, 7, 7), {"strides": [2, 2], "padding_algorithm": "SAME"}),
        ((8, 24, 30, 30), (24, 1, 3, 3), {"paddings": [1, 1], "groups": 24}),
    ],
    ids=["dense", "stem", "depthwise"],
)
def test_timed_plans(on_gpu, input_shape, filter_shape, attrs, dtype, data_format):
    attrs = {**attrs, "data_format": data_format}
    arrays = on_gpu(input_shape, filter_shape, dtype=dtype, **attrs)
    assert_right(products(*arrays, **attrs), arrays, **attrs)


@pytest.mark.parametrize("data_format", LAYOUTS)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_types_sum_in_float32(cupy, dtype, data_format):
    ones = cupy.asarray(np.ones((2, 16, 16, 16), optest.as_dtype(dtype))).repeat(32, axis=0)
    filter = cupy.asarray(np.ones((16, 1, 3, 3), ones.dtype))
    grad = optest_ops.conv2d_grad(ones, ones, filter, groups=16, paddings=[1, 1], data_format=data_format)[1]
    assert (grad.get()[:, 0, 1, 1] == 64 * 16 * 16).all()


def test_plans_are_cached_by_everything_that_affects_them(on_gpu, plans):
    changes = [
        {},
        {"strides": [1, 2]},
        {"paddings": [1, 0]},
        {"dilations": [2, 1]},
        {"data_format": "NHWC"},
        {"dtype": "float16"},
        {"dtype": "bfloat16"},
    ]
    for count, change in enumerate(changes, 1):
        attrs = {"dtype": "float32", **change}
        dtype = attrs.pop("dtype")
        for seed in range(2):
            arrays = on_gpu(*SMALL, dtype=dtype, seed=seed, **attrs)
            assert_right(products(*arrays, **attrs), arrays, **attrs)
            assert len(plans) == 3 * count


def test_the_cache_is_bounded(on_gpu, plans, monkeypatch):
    monkeypatch.setattr("optest_ops.conv.cudnn_products._PLANS_KEPT", 2)
    arrays = on_gpu(*SMALL)
    for _ in range(2):
        assert_right(products(*arrays), arrays)
    assert len(plans) == 2


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("data_format", LAYOUTS)
def test_a_channels_last_filter(cupy, on_gpu, data_format, offset):
    grad_out, x, w = on_gpu(*SMALL, dtype="float16", data_format=data_format)
    moved = cupy.empty(w.size + offset, w.dtype)[offset:].reshape(8, 3, 3, 8).transpose(0, 3, 1, 2)
    moved[...] = w
    results = products(grad_out, x, moved, data_format=data_format)
    assert_right(results, (grad_out, x, w), data_format=data_format)
    assert results[2].strides == (moved if data_format == "NHWC" else w).strides


@pytest.mark.parametrize("attrs", [{}, {"paddings": [0, 1, 1, 0]}, {"fuse_relu_before_depthwise_conv": True}])
@pytest.mark.parametrize("data_format", LAYOUTS)
def test_repeated_calls_with_other_values_and_layouts(cupy, on_gpu, plans, data_format, attrs):
    def misaligned(array):
        moved = cupy.empty(array.size + 1, array.dtype)[1:].reshape(array.shape)
        moved[...] = array
        return moved

    def channels_last(array):
        return array.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)

    attrs = {**attrs, "data_format": data_format}
    for seed, change in enumerate([cupy.copy, misaligned, cupy.asfortranarray, channels_last] * 2):
        g, x, w = operands = on_gpu(*SMALL, dtype="float16", seed=seed, **attrs)
        for arrays in [(change(g), x, w), (g, change(x), w), (g, x, change(w)), operands]:
            assert_right(products(*arrays, **attrs), operands, **attrs)


def test_exhaustive_search_times_the_plans_once(on_gpu, plans, monkeypatch):
    from optest_ops.conv.probe import Probe

    timed, seconds = [], Probe.seconds
    monkeypatch.setattr(Probe, "seconds", lambda *args: timed.append(args[1]) or seconds(*args))
    arrays = on_gpu(*SMALL, dtype="float32")
    products(*arrays)
    assert not timed
    assert_right(products(*arrays, exhaustive_search=True), arrays)
    assert len(set(timed)) > 3
    assert all(plan in timed for problem, plan in plans.items() if problem.geometry.exhaustive_search)
    timed.clear()
    products(*arrays, exhaustive_search=True)
    assert not timed


def test_use_cudnn_false_makes_no_plan(on_gpu, plans):
    arrays = on_gpu(*LARGE, dtype="bfloat16")
    assert_right(products(*arrays, use_cudnn=False), arrays)
    assert not plans


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shapes", [((3, 70, 9, 11), (20, 70, 3, 2)), ((2, 3, 40, 37), (65, 3, 1, 1))])
def test_transposed_plans(on_gpu, plans, monkeypatch, shapes, dtype):
    from optest_ops.conv import cudnn_tuning

    candidates = cudnn_tuning.candidates
    monkeypatch.setattr(cudnn_tuning, "candidates", lambda *args: [islice(candidates(*args)[1], 3)])
    arrays = on_gpu(*shapes, dtype=dtype)
    assert_right(products(*arrays), arrays)
    assert all(plan.name.endswith("transposed") for plan in plans.values())


@pytest.mark.parametrize("data_format", LAYOUTS)
@pytest.mark.parametrize(
    ("dtype", "input_shape", "window", "strides", "paddings"),
    [
        ("float16", (9, 24, 19, 21), (3, 3), [1, 1], [1, 1]),
        ("bfloat16", (5, 6, 21, 12), (3, 2), [2, 1], [0, 2]),
        ("bfloat16", (3, 148, 7, 7), (3, 3), [2, 2], [0, 1, 0, 1]),
        ("float32", (40, 3, 33, 20), (5, 5), [1, 2], [2, 0]),
        ("float32", (1, 70, 1, 9), (1, 2), [2, 2], [1, 1]),
    ],
)
def test_the_depthwise_plan(
    on_gpu, plans, monkeypatch, dtype, input_shape, window, strides, paddings, data_format
):
    from optest_ops.conv import cudnn_products
    from optest_ops.conv.depthwise_plan import DepthwisePlan

    choose = cudnn_products.choose_plan
    monkeypatch.setattr(
        cudnn_products,
        "choose_plan",
        lambda problem, handle: (
            DepthwisePlan(problem) if DepthwisePlan.fits(problem) else choose(problem, handle)
        ),
    )
    attrs = {"groups": input_shape[1], "strides": strides, "paddings": paddings, "data_format": data_format}
    arrays = on_gpu(input_shape, (input_shape[1], 1, *window), dtype=dtype, **attrs)
    assert_right(products(*arrays, **attrs), arrays, **attrs)
    assert any(isinstance(plan, DepthwisePlan) for plan in plans.values())


def test_threads_on_their_own_streams(cupy, on_gpu, plans):
    def work(arrays):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            results = [products(*arrays) for _ in range(20)][-1]
            stream.synchronize()
        return results

    cases = [on_gpu(*SMALL, dtype="float16", seed=seed) for seed in range(4)]
    cupy.cuda.Device().synchronize()
    with ThreadPoolExecutor(4) as pool:
        for arrays, results in zip(cases, list(pool.map(work, cases)), strict=True):
            assert_right(results, arrays)


def test_a_cuda_graph_needs_a_call_before_it(cupy, on_gpu, plans):
    arrays = on_gpu(*SMALL, dtype="float32")
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        with pytest.raises(optest.UsageError, match="Make the same call once before the capture"):
            products(*arrays)
        stream.end_capture()
        products(*arrays)
        stream.begin_capture()
        results = products(*arrays)
        graph = stream.end_capture()
        arrays[1] *= 2
        graph.launch()
        assert_right(results, arrays)
