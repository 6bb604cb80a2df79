"""The choice among plans, with made-up times and errors, and the kernels' sources. No GPU is needed."""

from math import inf
from types import SimpleNamespace
from typing import NamedTuple

import pytest

pytest.importorskip("cupy")
pytest.importorskip("cudnn")

import optest
from optest_ops.conv import cudnn_products, cudnn_tuning, depthwise_plan, probe, transposed_plan
from optest_ops.conv.geometry import conv_geometry
from optest_ops.conv.problem import Problem
from optest_ops.cuda.compiler import compile_source


class FakePlan(NamedTuple):
    microseconds: float
    error_in_limits: float = 0
    fits: bool = True


class CudnnReached(Exception):
    pass


class FakeProbe:
    def __init__(self, problem, handle):
        self.limit = cudnn_tuning.error_limit(problem.geometry)

    def seconds(self, plan, runs):
        if not plan.fits:
            raise MemoryError
        return plan.microseconds / 1e6, 0

    def error(self, plan):
        return plan.error_in_limits * self.limit


def geometry_of(input_shape, filter_shape, dtype, **attrs):
    arrays = [
        SimpleNamespace(shape=shape, dtype=optest.as_dtype(dtype)) for shape in (input_shape, filter_shape)
    ]
    return conv_geometry("conv2d", *arrays, attrs)


@pytest.fixture
def choose(monkeypatch):
    def choose(*plans, size=64, **attrs):
        monkeypatch.setattr(cudnn_tuning, "Probe", FakeProbe)
        monkeypatch.setattr(cudnn_tuning, "candidates", lambda *_: [iter(plans)])
        geometry = geometry_of((8, 8, size, size), (8, 8, 3, 3), "float16", **attrs)
        return cudnn_tuning.choose_plan(Problem("output", geometry, False), 0)

    return choose


def test_the_fastest_precise_plan_that_fits_wins(choose):
    assert choose(FakePlan(349), FakePlan(20, 40), FakePlan(10, fits=False), FakePlan(35)) == FakePlan(35)


def test_a_small_problem_takes_the_first_precise_plan(choose):
    plans = FakePlan(5, 2), FakePlan(30), FakePlan(20)
    assert choose(*plans, size=4) == FakePlan(30)
    assert choose(*plans, size=4, exhaustive_search=True) == FakePlan(20)


def test_only_an_exhaustive_search_times_every_plan(choose):
    plans = [FakePlan(100 - index) for index in range(30)]
    assert choose(*plans) == plans[9]
    assert choose(*plans, exhaustive_search=True) == plans[29]


def test_later_plans_are_tried_when_the_first_are_imprecise(choose):
    assert choose(*(FakePlan(index, 50) for index in range(1, 25)), FakePlan(900)) == FakePlan(900)


def test_the_most_precise_plan_serves_when_all_just_miss(choose):
    assert choose(FakePlan(10, 3), FakePlan(90, 2)) == FakePlan(90, 2)


@pytest.mark.parametrize("plans", [[], [FakePlan(10, inf)], [FakePlan(10, 50)], [FakePlan(10, fits=False)]])
def test_no_good_plan_is_an_error(choose, plans):
    with pytest.raises(RuntimeError, match=r"float16 input of shape \(8, 8, 64, 64\).* Pass use_cudnn=False"):
        choose(*plans)


@pytest.mark.parametrize(
    ("capability", "version", "dtype", "reason"),
    [
        ("75", (9, 19, 0), "bfloat16", r"in bfloat16 needs compute capability 8\.0 or later, .* has 7\.5"),
        ("70", (9, 11, 0), "float32", r"cuDNN 9\.11\.0 needs compute capability 7\.5 or later, .* has 7\.0"),
        ("61", (9, 10, 2), "float32", None),
        ("75", (9, 19, 0), "float16", None),
        ("80", (9, 19, 0), "bfloat16", None),
        ("120", (9, 19, 0), "bfloat16", None),
    ],
)
def test_a_card_too_old_for_cudnn_is_refused_before_cudnn_is_called(
    monkeypatch, capability, version, dtype, reason
):
    def create_handle():
        raise CudnnReached

    card = SimpleNamespace(compute_capability=capability)
    monkeypatch.setattr("cupy.cuda.Device", lambda device: card)
    monkeypatch.setattr("cudnn.create_handle", create_handle)
    monkeypatch.setattr(cudnn_products, "cudnn_version", lambda: version)
    monkeypatch.setattr(cudnn_products, "is_capturing", lambda device: False)
    problem = Problem("output", geometry_of((1, 1, 3, 3), (1, 1, 3, 3), dtype), False)
    with pytest.raises(optest.Unsupported if reason else CudnnReached, match=reason):
        cudnn_products.DeviceState(0).add_plan(problem)


def test_the_probe_and_the_transpositions_compile():
    assert compile_source(probe.SOURCE)
    for item_bytes, tile in [(2, (64, 64)), (4, (16, 256)), (8, (256, 16))]:
        assert compile_source(transposed_plan.transpose_source(item_bytes, *tile))


@pytest.mark.parametrize(
    ("dtype", "data_format", "window"),
    [("float16", "NHWC", (3, 3)), ("bfloat16", "NHWC", (1, 11)), ("float32", "NCHW", (5, 9))],
)
def test_the_depthwise_kernel_compiles(dtype, data_format, window):
    geometry = geometry_of((2, 12, 12, 12), (12, 1, *window), dtype, groups=12, data_format=data_format)
    assert depthwise_plan.DepthwisePlan.fits(Problem("filter", geometry, False))
    assert compile_source(
        depthwise_plan.depthwise_source(geometry, depthwise_plan.depthwise_sizes(geometry, 132))
    )
