"""The habits of PaddlePaddle's tests, one by one."""

import pickle
import random
import unittest

import numpy as np
import pytest

import optest
from optest import KernelError, Place, UsageError, paddle
from optest.paddle import CPUPlace, CUDAPlace, OneDNNPlace, OpTest, OpTestTool, Scope, create_op
from optest.results.settings import settings

from .toys import explicit, normal, register

optest.register_operator(
    "toy_square_and_sum",
    inputs=[optest.Slot("X", many=True)],
    outputs=[optest.Slot("Squares", many=True), "Sum"],
    infer=lambda xs: [[optest.ArraySpec(x.shape, x.dtype) for x in xs], optest.ArraySpec((), xs[0].dtype)],
)
optest.register_kernel(
    "toy_square_and_sum",
    place="cpu",
    dtypes=["float64", "float32"],
    forward=lambda xs: ([x * x for x in xs], np.asarray(sum(x.sum() for x in xs))),
)


def assert_passes(cls):
    result = unittest.defaultTestLoader.loadTestsFromTestCase(cls).run(unittest.TestResult())
    assert (result.errors, result.failures, result.skipped) == ([], [], [])
    assert result.testsRun


def relu_test(x, **members):
    return explicit("relu", {"X": x}, {"Out": np.maximum(x, 0)}, **members)


def test_shared_names_are_the_same_objects_but_for_the_numeric_gradient():
    shared = set(paddle.__all__) & set(optest.__all__)
    assert [name for name in shared if getattr(paddle, name) is not getattr(optest, name)] == [
        "get_numeric_gradient"
    ]
    assert {name for name in optest.__all__ if name.startswith("create_test_")} - shared == {
        "create_test_class"
    }
    assert all(callable(getattr(paddle, name)) for name in paddle.__all__)


class TestWithoutAttrs(OpTest):
    def setUp(self):
        self.op_type, self.inputs = "elementwise_sub", {"X": np.random.rand(3, 4), "Y": np.random.rand(4)}
        self.outputs["Out"] = self.inputs["X"] - self.inputs["Y"]

    def test_it_has_none_before_or_after_a_check(self):
        assert not hasattr(self, "attrs") and self.check_pir is False
        with paddle.paddle_static_guard():
            self.check_output(check_pir=self.check_pir)
        assert not hasattr(self, "attrs")


def test_generators_start_where_paddles_do_at_the_default_seed(monkeypatch):
    monkeypatch.setattr(settings, "seed", 0)
    expected = np.random.RandomState(123).rand(), random.Random(124).random()

    class Draws(OpTest):
        @classmethod
        def setUpClass(cls):
            cls.shared = np.random.rand()

        def setUp(self):
            self.drawn = np.random.rand(), random.random()

        def test_first(self):
            assert self.drawn == expected and self.shared not in expected

        test_second = test_first

    assert_passes(Draws)


@pytest.mark.parametrize(("cls", "name"), [(CPUPlace, "cpu"), (CUDAPlace, "cuda"), (OneDNNPlace, "onednn")])
def test_places_are_classes(cls, name):
    for place in (cls(), Place(name), pickle.loads(pickle.dumps(cls()))):
        assert [c for c in (CPUPlace, CUDAPlace, OneDNNPlace) if isinstance(place, c)] == [cls]
        assert {place} == {Place(name)} and str(place) == name
    assert not isinstance(name, cls)
    assert cls() != CUDAPlace(1) == Place("cuda", 1)


def test_the_places_of_this_machine():
    places = relu_test(normal(3))._get_places()
    assert isinstance(places[0], CPUPlace) and paddle.get_places() == places
    assert paddle.get_device_place() == places[-1] and not paddle.is_custom_device()


def test_cpu_only(records):
    relu_test(normal(3), _cpu_only=True).check_output()
    assert [record.place for record in records] == ["cpu"]


@pytest.mark.parametrize("decorator", [OpTestTool.skip_if_not_cpu, OpTestTool.skip_if_not_cpu_bf16])
def test_a_test_for_the_cpu_runs_there_and_nowhere_else(records, decorator):
    class Plain(OpTest):
        op_type, inputs, outputs = "relu", {"X": np.ones(3)}, {"Out": np.ones(3)}

        def test_output(self):
            self.check_output()

    assert_passes(decorator()(type("Whole", (Plain,), {})))
    assert_passes(type("OneMethod", (Plain,), {"test_output": decorator()(Plain.test_output)}))
    assert_passes(paddle.skip_check_inplace_ci(reason="It has no such form.")(Plain))
    assert [record.place for record in records] == ["cpu", "cpu", "cpu", "cuda"]


def test_calc_output_lists_the_results_in_the_order_of_their_slots():
    a, b = np.array([1.0, 2, 3]), np.array([4.0])
    found = explicit("toy_square_and_sum", {"X": [("a", a), ("b", b)]}, {}).calc_output(CPUPlace())
    assert [x.tolist() for x in found] == [[1, 4, 9], [16], 10]


@pytest.mark.parametrize("place", [CPUPlace(), CUDAPlace(0)], ids=str)
def test_calc_output_gives_bfloat16_as_bits(place):
    bits = paddle.convert_float_to_uint16([-1, 2.5])
    (found,) = explicit("relu", {"X": bits}, {}).calc_output(place)
    assert (found.dtype, found.tolist()) == (np.uint16, [0, paddle.copy_bits_from_float_to_uint16(2.5)])


class TestWithLod(OpTest):
    def setUp(self):
        x, lod = np.random.uniform(-1, 1, (5, 4)), [[2, 3]]
        self.op_type, self.inputs, self.outputs = "relu", {"X": (x, lod)}, {"Out": (np.maximum(x, 0), lod)}

    def test_checks(self):
        self.check_output()
        self.check_grad(["X"], "Out")


paddle.create_test_bf16_class(TestWithLod)


def test_an_array_with_a_lod_is_judged_and_its_lod_is_said_not_to_be(records):
    a = normal(4)
    test = explicit("toy_square_and_sum", {"X": [("a", (a, [[1, 3]]))]}, {"Squares": [("a2", (a * a, []))]})
    test.check_output()
    assert {"Not used: the lod of a.", "Not used: the lod of a2."} <= set(records[0].notes)
    test.outputs = {"Squares": [("a2", (a, []))]}
    with pytest.raises(KernelError):
        test.check_output()


@pytest.mark.parametrize(
    ("x", "dtype"), [(normal(3), np.float32), (paddle.convert_float_to_uint16(normal(3)), np.uint16)]
)
def test_check_grad_helper_settles_the_dtype(x, dtype):
    test = explicit("relu", {"X": x}, {}, dtype=np.float64)
    test._check_grad_helper()
    assert test.dtype == dtype


def test_numeric_gradient_is_of_the_average_of_the_outputs_means():
    a, b, scope = normal(3, 4), normal(5), Scope()
    inputs, outputs = {"X": [("a", a), ("b", b)]}, {"Squares": [("a2", a * a), ("b2", b * b)]}
    op = create_op(scope, "toy_square_and_sum", inputs, outputs, {}, cache_list=None)
    found = paddle.get_numeric_gradient(CPUPlace(), scope, op, inputs, "a", ["a2", "Sum"], 0.005, False)
    optest.assert_close(found.astype("f4"), (2 * a.astype(float) / a.size + 1) / 2)


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16"])
@pytest.mark.parametrize("factor", [1, 1.1])
def test_a_numeric_gradient_serves_as_the_expected_one(dtype, factor):
    inputs = {"X": normal(10, 12, dtype=dtype)}
    op_type = register(np.sin, lambda grad, x: grad * np.cos(x) * factor)
    op = create_op(Scope(), op_type, inputs, {}, None)
    grad = paddle.get_numeric_gradient(CPUPlace(), Scope(), op, inputs, "X", ["Out"])
    test = explicit(op_type, inputs, {})
    if factor == 1:
        test.check_grad(["X"], "Out", user_defined_grads=[grad])
    else:
        with pytest.raises(KernelError, match="gradient of X"):
            test.check_grad(["X"], "Out", user_defined_grads=[grad])


def test_mistakes_in_a_hand_built_op_are_named():
    inputs = {"X": normal(3)}
    op = create_op(Scope(), "relu", inputs, {}, {})
    with pytest.raises(UsageError, match="no attribute 'axes'"):
        create_op(Scope(), "relu", inputs, {}, {"axes": 1})
    with pytest.raises(UsageError, match="an op that create_op made, but op='relu'"):
        paddle.get_numeric_gradient(CPUPlace(), Scope(), "relu", inputs, "X", ["Out"])
    with pytest.raises(UsageError, match="a dict by slot, but inputs=None"):
        paddle.get_numeric_gradient(CPUPlace(), Scope(), op, None, "X", ["Out"])


def test_random_probabilities():
    rows = paddle.randomize_probability(4, 6)
    assert (rows.shape, rows.dtype) == ((4, 6), np.float32) and rows.min() > 0
    optest.assert_close(rows.sum(1), np.ones(4))
