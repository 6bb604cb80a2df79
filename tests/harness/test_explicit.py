import random
import unittest

import numpy as np
import pytest

import optest
from optest import KernelError, OpTest, Unsupported, UsageError, convert_float_to_uint16
from optest.results.settings import settings

from .toys import FLOATS, explicit, in_wide, normal, register, softmax, softmax_backward

SOFTMAX = register(in_wide(softmax), in_wide(softmax_backward))
MOD = register(in_wide(np.mod), inputs="XY")

optest.register_operator(
    "toy_split_sum",
    inputs=[optest.Slot("X", many=True), optest.Slot("Bias", optional=True)],
    outputs=[optest.Slot("Out", many=True), "Count"],
    infer=lambda xs, bias: [[optest.ArraySpec(x.shape, x.dtype) for x in xs], optest.ArraySpec((), "int64")],
)
optest.register_kernel(
    "toy_split_sum",
    place="cpu",
    dtypes=["float64", "float32"],
    forward=lambda xs, bias: ([x * x + (0 if bias is None else bias) for x in xs], np.int64(len(xs))),
    backward=lambda grad, xs, bias: ([2 * g * x for g, x in zip(grad[0], xs, strict=True)], None),
)


def run(cls):
    return unittest.defaultTestLoader.loadTestsFromTestCase(cls).run(unittest.TestResult())


class TestSoftmax(OpTest):
    def setUp(self):
        self.op_type = SOFTMAX
        x = np.random.randn(6, 20)
        self.inputs, self.outputs = {"X": x}, {"Out": softmax(x)}

    def test_output(self):
        self.check_output(check_pir=True, check_prim=self.check_prim)

    def test_grad(self):
        self.check_grad_with_place(optest.CPUPlace(), {"X"}, ["Out"], numeric_place=optest.CPUPlace())


class TestSoftmaxWithHook(TestSoftmax):
    def init_kernel_type(self):
        self.dtype, self.use_cudnn = np.uint16, False

    def setUp(self):
        self.op_type = SOFTMAX
        self.init_kernel_type()
        x = np.random.randn(6, 20).astype(np.float32)
        assert self.is_bfloat16_op()
        self.inputs, self.inputs_fp32 = {"X": convert_float_to_uint16(x)}, {"X": x}
        self.attrs, self.outputs = {"use_cudnn": self.use_cudnn}, {"Out": softmax(x)}


for parent in (TestSoftmax, TestSoftmaxWithHook):
    optest.create_test_fp16_class(parent)
    optest.create_test_bf16_class(parent)
del parent


def test_factory_adds_a_class_to_the_callers_module():
    made = globals()["TestSoftmax_BF16"]
    test = made("test_output")
    test.setUp()
    assert (made.__module__, test.inputs["X"].dtype, test.is_bfloat16_op()) == (__name__, np.uint16, True)
    assert np.array_equal(convert_float_to_uint16(test.inputs_fp32["X"]), test.inputs["X"])


def test_factory_without_gradients_skips_them_with_a_reason(records):
    made = optest.create_test_class(TestSoftmax, "Forward", dtype="float32", grad_check=False)
    result = run(globals().pop(made.__name__))
    assert [reason for _, reason in result.skipped] == ["The class was made with grad_check=False."]
    assert [(r.check, r.status) for r in records] == [("output", "passed"), ("grad", "skipped")]


@pytest.mark.parametrize(
    ("dtype", "name"), [(np.float16, "float16"), (np.uint16, "bfloat16"), ("bfloat16",) * 2]
)
def test_a_half_dtype_is_the_one_that_runs(records, dtype, name):
    def wrong_in_half(x):
        return x * x.dtype.type(2 if x.itemsize == 2 else 1)

    x = normal(40)
    explicit(SOFTMAX, {"X": x}, {"Out": softmax(x)}, dtype=dtype).check_output()
    assert (records[0].dtype, records[0].status) == (name, "passed")
    with pytest.raises(KernelError):
        explicit(register(wrong_in_half), {"X": x}, {"Out": x}, dtype=dtype).check_output()


@pytest.mark.parametrize(
    ("op_type", "x", "out", "attrs"),
    [
        ("relu", np.arange(3), np.arange(3), {}),
        ("relu", np.ones(3), np.ones(3, np.float16), {}),
        ("cast", np.ones(3), np.ones(3, np.float32), {"out_dtype": "float32"}),
    ],
)
def test_a_half_dtype_that_nothing_takes_is_refused(op_type, x, out, attrs):
    test = explicit(op_type, {"X": x}, {"Out": out}, attrs=attrs, dtype=np.float16)
    with pytest.raises(UsageError, match=f"dtype is float16, but no input or output of {op_type} has it"):
        test.check_output()


def test_a_half_dtype_may_be_that_of_the_output(records):
    x = normal(9)
    explicit("cast", {"X": x}, {"Out": x}, attrs={"out_dtype": "bfloat16"}, dtype=np.uint16).check_output()
    assert (records[0].dtype, records[0].status) == ("float32", "passed")


def test_a_selector_counts_outside_attrs(records):
    class OnOneDNN(TestSoftmax):
        dtype, use_mkldnn = np.uint16, True

    result = run(OnOneDNN)
    assert {reason for _, reason in result.skipped} == {f"{SOFTMAX} has no bfloat16 kernel on onednn."}
    assert [(r.place, r.dtype, r.status) for r in records] == [("onednn", "bfloat16", "skipped")] * 2


def test_cudnn_class_never_falls_back_to_the_cpu(records):
    result = run(globals().pop(optest.create_test_cudnn_bf16_class(TestSoftmax).__name__))
    assert len(result.skipped) == 2
    assert all(record.status == "skipped" for record in records)


def test_skip_check_grad_ci_reports_its_reason(records):
    @optest.skip_check_grad_ci(reason="It is only for inference.")
    class Forward(TestSoftmax):
        test_grad = None

    assert run(Forward).wasSuccessful()
    assert (records[-1].status, records[-1].message) == ("skipped", "It is only for inference.")


def test_skip_if():
    assert run(optest.OpTestTool.skip_if(True, "why")(type("T", (TestSoftmax,), {}))).skipped[0][1] == "why"


def test_a_run_with_a_seed_gives_each_test_its_own_draws_and_restores_the_generators(monkeypatch):
    monkeypatch.setattr(settings, "seed", 7)
    drawn = []

    class Draws(OpTest):
        def setUp(self):
            drawn.append((np.random.rand(), random.random()))

        def test_a(self):
            pass

        test_b = test_a

    np.random.seed(5)
    run(Draws)
    Draws("test_b").run()
    assert drawn[0] != drawn[1] == drawn[2]
    assert np.random.rand() == np.random.RandomState(5).rand()


def test_two_links_reach_outputs_made_from_unrounded_inputs():
    x, y = normal(2000) * 100, normal(2000, seed=1)
    test = explicit(MOD, {"X": convert_float_to_uint16(x), "Y": convert_float_to_uint16(y)}, {"Out": x % y})
    with pytest.raises(KernelError):
        test.check_output()
    test.inputs_fp32 = {"X": x, "Y": y}
    test.check_output()


@pytest.mark.parametrize("dtype", FLOATS)
def test_user_defined_grads_are_those_of_the_mean(dtype):
    x = normal(300, 400, dtype=dtype)
    test = explicit(register(in_wide(np.sin), in_wide(lambda g, x: g * np.cos(x))), {"X": x}, {})
    right = np.cos(x.astype(float)) / x.size
    test.check_grad(["X"], "Out", user_defined_grads=[right])
    with pytest.raises(KernelError, match=r"constant factor of 0\.9"):
        test.check_grad(["X"], "Out", user_defined_grads=[right * 1.1])


def test_user_defined_grads_may_differ_from_the_derivative(records):
    x, grad = normal(50), normal(50, seed=1)
    test = explicit(register(np.round, lambda grad, x: grad.copy()), {"X": x}, {})
    test.check_grad(["X"], "Out", user_defined_grads=[grad], user_defined_grad_outputs=[grad])
    assert any("not the forward's derivative" in note for note in records[0].notes)


def test_slots_with_lists():
    a, b = normal(3, 4), normal(5)
    outputs = {"Out": [("a2", a * a), ("b2", b * b)], "Count": np.int64(2)}
    test = explicit("toy_split_sum", {"X": [("a", a), ("b", b)]}, outputs)
    test.check_output()
    test.check_grad(["a"], ["a2"], no_grad_set={"b"})
    test.check_grad(["X"], "Out")
    outputs["Out"][1] = ("b2", b)
    test.check_output(no_check_set=["b2"])
    with pytest.raises(KernelError, match=r"output Out\[1\] is wrong"):
        test.check_output()


def test_none_for_a_gradient_that_was_asked_for():
    test = explicit("toy_split_sum", {"X": [("a", normal(4))], "Bias": normal(4)}, {})
    with pytest.raises(KernelError, match="gradient of Bias is None"):
        test.check_grad(["Bias"], "Out")


@pytest.mark.parametrize("factor", [1, 2])
def test_double_grad(factor):
    def double_backward(grad_grads, grad, x):
        return grad_grads[0] * np.cos(x), -factor * grad_grads[0] * grad * np.sin(x)

    name = register(np.sin, lambda g, x: g * np.cos(x), dtypes=FLOATS[:2], double_backward=double_backward)
    test = explicit(name, {"X": normal(40)}, {})
    test.check_grad(["X"], "Out")
    if factor == 1:
        test.check_double_grad(["X"], "Out")
    else:
        with pytest.raises(KernelError, match="second-order gradient of X"):
            test.check_double_grad(["X"], "Out")


def test_inference_is_checked_against_the_real_output():
    name = register(np.copy, infer=lambda x: optest.ArraySpec((1, *x.shape), x.dtype))
    with pytest.raises(KernelError, match=r"should have shape \(1, 4\)"):
        explicit(name, {"X": normal(4)}, {"Out": normal(4)}).check_output()


def test_customized_checker_gets_the_outputs():
    def sums_to(total):
        return lambda outputs: np.testing.assert_allclose(outputs[0].sum(-1), total, rtol=1e-5)

    test = explicit(SOFTMAX, {"X": normal(3, 8)}, {})
    test.check_output_customized(sums_to(1))
    with pytest.raises(AssertionError):
        test.check_output_with_place_customized(sums_to(2), optest.CPUPlace())


def test_equal_nan():
    x = np.array([1, np.nan])
    test = explicit(register(np.copy), {"X": x}, {"Out": x})
    test.check_output(equal_nan=True)
    with pytest.raises(KernelError, match="equal_nan=False"):
        test.check_output(equal_nan=False)


def test_uint16_can_be_an_integer():
    x = np.array([1, 2], np.uint16)
    explicit(
        register(lambda x: x + x, dtypes=["uint16"]), {"X": x}, {"Out": 2 * x}, uint16_is_bfloat16=False
    ).check_output()


def test_integer_inputs_have_no_gradient():
    with pytest.raises(Unsupported, match="no gradient"):
        explicit(register(np.copy, np.add, dtypes=["int64"]), {"X": np.arange(3)}, {}).check_grad(
            ["X"], "Out"
        )


def test_numeric_gradient():
    x, grad = normal(4, 30, dtype="float64"), normal(4, 30, dtype="float64", seed=1)
    optest.assert_close(optest.get_numeric_gradient(np.sin, (x,)).astype("f4"), np.cos(x) / x.size)
    found = optest.get_numeric_gradient(SOFTMAX, {"X": x}, "X", "Out", cotangents=grad)
    optest.assert_close(found.astype("f4"), softmax_backward(grad, x))


@pytest.mark.parametrize(
    ("limit", "needed"), [("min_version", "9.1 or later"), ("max_version", "7 or earlier")]
)
def test_version_limit_is_a_skip_with_the_reason(limit, needed):
    optest.register_library("toy_library", place="cpu", version=lambda: (8, 0, 5))
    versions = {"min_version": {"bfloat16": (9, 1)}, "max_version": {"bfloat16": (7,)}}
    name = register(np.copy, library="toy_library", **{limit: versions[limit]})
    explicit(name, {"X": normal(3)}, {"Out": normal(3)}).check_output()
    with pytest.raises(Unsupported, match=f"needs toy_library {needed}, but 8.0.5 is loaded"):
        explicit(name, {"X": normal(3, dtype="bfloat16")}, {"Out": normal(3)}).check_output()


@pytest.mark.parametrize(
    ("changes", "call", "message"),
    [
        ({"op_type": "conv2"}, {}, "Did you mean 'conv2d'"),
        ({"op_type": None}, {}, "Set self.op_type"),
        ({"inputs": {"x": normal(3)}}, {}, "no input slot 'x'"),
        ({"inputs": {}}, {}, "needs the input 'X'"),
        ({"inputs": {"X": [1.0, 2.0]}}, {}, r"write np.array"),
        ({"outputs": {"Output": normal(3)}}, {}, "no output slot 'Output'"),
        ({"inputs": {"X": (normal(3), normal(3))}}, {}, "The input X is a tuple"),
        ({"attrs": [1]}, {}, "attrs is a list"),
        (
            {"use_mkldnn": True, "attrs": {"use_mkldnn": False}},
            {},
            "use_mkldnn=True, but its attrs have False",
        ),
        ({"outputs": {}}, {}, "would compare nothing"),
        ({}, {"no_check_set": ["Out"]}, "would compare nothing"),
        ({}, {"no_check_set": ["Ot"]}, "no output 'Ot'"),
        ({}, {"rtoll": 1}, "Did you mean 'rtol'"),
        ({}, {"atol": -1}, "not a tolerance"),
    ],
)
def test_mistakes_are_named(changes, call, message):
    test = explicit(SOFTMAX, {"X": normal(3)}, {"Out": softmax(normal(3))})
    vars(test).update(changes)
    with pytest.raises(UsageError, match=message):
        test.check_output(**call)
