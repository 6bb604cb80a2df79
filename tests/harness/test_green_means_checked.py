"""Tests that would pass having checked little or nothing."""

import re
import traceback
import unittest

import numpy as np
import pytest

import optest
from optest import (
    KernelError,
    OneOf,
    OpTest,
    Tensor,
    Unsupported,
    UsageError,
    assert_close,
    check_grad,
    check_output,
)
from optest.results.settings import settings

from ..faults.planted import sample
from .declaring import call, declare, failure

X, VECTOR = sample(4, 9), {"x": Tensor("n")}


def double(x, **attrs):
    return 2 * x


def test_a_reference_that_raises_on_ordinary_values_is_shown():
    with pytest.raises(ValueError, match="ambiguous"):
        call(declare(double, lambda x: x if x > 0 else 0 * x, VECTOR))


def test_a_small_share_of_judged_cases_is_an_error():
    def narrow(x):
        assert x.size == 37 and 0.5 < x.std() < 2 and x.all()
        return 2 * x

    with pytest.raises(UsageError, match=r"Too few generated cases.*out of domain") as caught:
        call(declare(double, narrow, VECTOR))
    assert isinstance(caught.value.__cause__, AssertionError)


@pytest.mark.parametrize(
    "check",
    [
        lambda: call(declare(double, double, VECTOR, sizes={"n": 0})),
        lambda: call(declare(np.log, np.log, {"x": Tensor("n", high=-1)})),
        lambda: check_output(np.log, (-1 - abs(X),), reference=np.log),
        lambda: check_output(lambda x: (), (X,), reference=lambda x: ()),
        lambda: call(
            declare(double, double, {"x": Tensor("n", dtype="float32")}, dtypes=["float16"]),
            "test_output[cpu-float16]",
        ),
        lambda: call(
            declare(double, double, {"x": Tensor("n", low=1e5, high=1e6)}, dtypes=["float16"]),
            "test_output[cpu-float16]",
        ),
        lambda: check_grad(
            lambda x, k: x * k, (X, 2), backward=lambda g, x, k: (g * k, None), wrt=["x", "k"]
        ),
        lambda: check_grad(double, (X,), backward=lambda g, x: 2 * g, wrt=[]),
    ],
    ids=[
        "empty",
        "outside the domain",
        "all NaN",
        "no outputs",
        "dtype",
        "range",
        "wrt a number",
        "wrt nothing",
    ],
)
def test_comparing_nothing_is_an_error(check):
    with pytest.raises(UsageError):
        check()


def test_a_domain_is_cut_to_the_types_range():
    declared = declare(
        lambda x: x / 3, lambda x: x / 2, {"x": Tensor("n", low=6e4, high=1e9)}, dtypes=["float16"]
    )
    assert "inf" not in failure(declared, "test_output[cpu-float16]")


def test_declarations_that_come_too_late():
    with pytest.raises(UsageError, match="sets backward after"):
        declared = declare(double, double, VECTOR, setUp=lambda self: setattr(self, "backward", double))
        test = declared("test_output[cpu-float32]")
        test.debug()
    declared = declare(double, double, VECTOR)
    declared.dtypes = ["float16"]
    with pytest.raises(UsageError, match="sets dtypes after"):
        call(declared)
    misnamed = type("TestToy", (OpTest,), {"kernel": double, "inputs": VECTOR, "test_own": lambda self: None})
    with pytest.raises(UsageError, match="needs op"):
        call(misnamed, "test_declaration")


@pytest.mark.parametrize("slip", ["dtpyes", "palces", "wtr", "atrrs", "Places", "no_need_check_grads"])
def test_a_short_misspelling_on_a_mixin(slip):
    with pytest.raises(UsageError, match=f"{slip}, which does nothing"):
        type("TestToy", (type("Mixin", (), {slip: True}), declare(double, double, VECTOR)), {})


def test_a_word_of_its_own_is_no_misspelling():
    own = type("TestToy", (declare(double, double, VECTOR),), {"planes": 3, "bases": 2})
    assert own.planes == 3


def test_a_declaration_that_is_all_in_set_up():
    class Late(OpTest):
        def setUp(self):
            self.op, self.inputs = double, {"x": Tensor("n")}

    with pytest.raises(UsageError, match="both in the class body"):
        call(Late, "test_declaration")


def explicit_relu(**members):
    stated = {"op_type": "relu", "inputs": {"X": X}, "outputs": {"Out": np.maximum(X, 0)}, "places": ["cpu"]}
    return type("TestToy", (OpTest,), stated | members)()


def test_a_backward_of_an_explicit_class_is_refused_unless_it_uses_it():
    with pytest.raises(UsageError, match="has a backward, which would not be called"):
        explicit_relu(backward=double).check_grad(["X"], "Out")
    explicit_relu(backward=double, helper=lambda self: self.backward()).check_output()


@pytest.mark.parametrize("checker", [lambda outs: outs[0] < 0, lambda outs: [True, outs[0] < 0]])
def test_a_checker_that_returns_false_flags(checker):
    with pytest.raises(KernelError, match="rejected by the checker"):
        explicit_relu().check_output_customized(checker)


def test_a_reference_that_is_the_op_is_noted():
    assert any("only its precision" in note for note in check_output(np.sin, (X,), reference=np.sin).notes)


def test_a_large_listed_size_is_run():
    declared = declare(
        lambda x: 2 * x * (len(x) < 99), double, {"x": Tensor("rows", 4096)}, sizes={"rows": OneOf(8, 600)}
    )
    assert "x float32[600, 4096]" in failure(declared)


def test_a_listed_value_that_the_reference_refuses_is_an_error():
    declared = declare(double, lambda x, mode: {"a": 2 * x}[mode], VECTOR, attrs={"mode": OneOf(*"aaaaaaab")})
    with pytest.raises((UsageError, KeyError), match="'b'"):
        call(declared)


def test_an_unsupported_case_hides_no_other():
    def picky(x, factor, takes=lambda size: size == 32):
        if not takes(x.size):
            raise Unsupported("Not that size.")
        return factor * x

    failure(declare(lambda x: picky(x, 3), double, VECTOR))
    even = declare(lambda x: picky(x, 2, lambda size: size % 2 == 0), double, VECTOR)
    assert any("Not that size" in note for note in call(even).notes)
    # Right on the few cases that it takes, or with none.
    for inputs in (VECTOR, {"x": Tensor(3)}):
        with pytest.raises(unittest.SkipTest, match="Not that size"):
            call(declare(lambda x: picky(x, 2), double, inputs))


@pytest.mark.parametrize("framework", ["numpy", "torch", "jax"])
def test_a_reference_that_ignores_its_arguments(framework):
    xp = pytest.importorskip({"jax": "jax.numpy"}.get(framework, framework))
    x, fixed = xp.asarray(X), lambda _: xp.asarray(np.sin(X.astype(float)))
    with pytest.raises(UsageError, match=r"ignores its arguments.*assert_close"):
        check_output(xp.sin, (x,), reference=fixed)
    with pytest.raises(UsageError, match="ignores its arguments"):
        check_grad(xp.sin, (x,), backward=lambda grad, x: 0 * grad, reference=fixed)


def test_neighbouring_integers_of_two_kinds_differ():
    assert_close(np.uint64([2**60]), np.int64([2**60]))
    for actual, expected in ((2**60, 2**60 + 1), (2**64 - 1, -1)):
        with pytest.raises(KernelError):
            assert_close(np.uint64([actual]), np.int64([expected]))
    with pytest.raises(KernelError, match=f"x={2**60 + 1}"):
        check_output(lambda x: x - 1, (np.int64([2**60 + 1]),), reference=lambda x: x)


def test_an_autograd_function_goes_by_its_class():
    torch = pytest.importorskip("torch")
    twice = type("Twice", (torch.autograd.Function,), {"forward": staticmethod(lambda ctx, x: 2 * x)})
    assert check_output(twice.apply, (torch.tensor(X),), reference=double).operator == "Twice"
    assert declare(twice.apply, double, VECTOR, framework="torch")._declaration.name == "Twice"


def test_a_big_endian_array_is_saved_as_its_values(tmp_path):
    path = optest.Case({"x": np.ones(3, ">f4")}, {"k": np.int64(2)}).save(tmp_path / "case.optest")
    case = optest.load_case(path)
    assert case.inputs["x"].tolist() == [1, 1, 1] and case.attrs == {"k": 2}


def test_replay_sets_the_test_up_as_its_own_run_did():
    class Toy(OpTest):
        inputs, attrs = {"x": Tensor(9)}, {"k": np.int64(2)}

        @classmethod
        def setUpClass(cls):
            cls.first = np.random.rand()

        @pytest.fixture(autouse=True)
        def _third(self):
            self.third = 1
            yield

        def setUp(self):
            self.second = np.random.rand()

        def op(self, x, k):
            return x * np.float32(k + self.first + self.second * self.third)

        def reference(self, x, k):
            return k * x

    Toy.third = 1
    result = unittest.TestSuite([Toy("test_output[cpu-float32]")]).run(unittest.TestResult())
    message = result.failures[0][1]
    del Toy.third, Toy.first
    with pytest.raises(KernelError) as caught:
        Toy.replay(re.search(r"saved +(.*)", message)[1])
    assert re.search("worst.*", str(caught.value))[0] in message


def test_stale_and_damaged_cases_say_what_is_wrong():
    declared = declare(double, double, VECTOR, attrs={"f": OneOf(np.sin)})
    with pytest.raises(UsageError, match="choice 3 for f"):
        declared.replay(optest.Case({"x": X[0]}, {"f": optest.Choice(3)}))
    with pytest.raises(UsageError, match="seed=-1"):
        declared.replay(optest.Case({"x": X[0]}, {"f": optest.Choice(0)}, seed=-1))


def test_an_exception_comes_with_the_kernels_own_traceback():
    def fragile(x):
        return 2 * x + 0 * x[40]

    with pytest.raises(KernelError) as caught:
        call(declare(fragile, double, VECTOR))
    assert [frame.name for frame in traceback.extract_tb(caught.value.__cause__.__traceback__)] == ["fragile"]


def test_tolerance_used_is_steady_and_follows_the_error():
    def used(seed, steps):
        def op(x):
            for _ in range(steps):
                x = x * np.float16(1.3) / np.float16(1.3)
            return x * x

        x = np.random.default_rng(seed).uniform(1, 9, 2000).astype(np.float16)
        return check_output(op, (x,), reference=lambda x: x * x, seed=seed).tolerance_used

    exact = [used(seed, 0) for seed in range(6)]
    assert max(exact) < 1.1 * min(exact) and used(0, 1) > 1.3 * max(exact)


def test_tolerance_used_is_steady_in_a_declared_class(monkeypatch):
    def used(seed):
        monkeypatch.setattr(settings, "seed", seed)
        return call(declared, "test_output[cpu-float16]").tolerance_used

    declared = declare(np.square, lambda x: x * x, VECTOR, dtypes=["float16"])
    shares = [used(seed) for seed in range(4)]
    assert max(shares) < 1.2 * min(shares)


def test_the_first_call_gets_what_the_user_gave():
    with pytest.raises(KernelError):
        check_output(lambda x: 2 * x.view(np.float32), (X.astype(">f4"),), reference=double)
    with pytest.raises(KernelError):
        check_output(lambda x, y: x + y * (x is not y), (X, X), reference=np.add)
    with pytest.raises(UsageError, match="masked array"):
        check_output(double, (np.ma.masked_less(X, 0),), reference=double)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_nested_result_is_refused():
    torch = pytest.importorskip("torch")
    with pytest.raises(UsageError, match="returned a nested tensor"):
        check_output(lambda x: torch.nested.nested_tensor(list(x)), (torch.tensor(X),), reference=double)


def test_the_callers_own_empty_arrays_are_judged_by_shape_and_the_record_says_so():
    for record in (
        check_output(double, (X[:0],), reference=double),
        check_grad(double, (X[:0],), backward=lambda grad, x: 2 * grad),
        assert_close(X[:0], X[:0].copy()),
    ):
        assert "Not checked: any value, since every result is empty." in record.notes


def test_a_meta_result_is_named_and_a_sparse_one_is_judged():
    torch = pytest.importorskip("torch")
    x = torch.tensor(X)
    with pytest.raises(KernelError, match="the kernel returned a meta tensor"):
        check_output(lambda x: x.to("meta"), (x,), reference=lambda x: x)
    with pytest.raises(KernelError, match="the kernel returned a meta tensor"):
        check_grad(double, (x,), backward=lambda grad, x: grad.to("meta"))
    with pytest.raises(UsageError, match=r"The reference .* returned a meta tensor"):
        check_output(double, (x,), reference=lambda x: x.to("meta"))
    with pytest.raises(KernelError, match="is wrong in"):
        check_output(lambda x: x.to_sparse(), (x,), reference=double)


def test_torchs_lazy_bits_sparse_tensors_and_tensors_in_attrs():
    torch = pytest.importorskip("torch")
    x = torch.tensor(X)
    with pytest.raises(KernelError):
        check_output(lambda z: z.conj() if z.is_conj() else z + 0, ((x * 1j).conj(),), reference=lambda z: z)
    with pytest.raises(UsageError, match="sparse"):
        check_output(double, (x.to_sparse(),), reference=double)
    for valueless, what in ((x.to_sparse(), "sparse"), (x.to("meta"), "a meta tensor")):
        with pytest.raises(UsageError, match=f"expected is {what}"):
            assert_close(x, valueless)
    check_output(lambda x, w: x @ w, (x,), attrs={"w": x.T}, reference=lambda x, w: x @ w)
    check_grad(lambda x, w: x @ w, (x,), attrs={"w": x.T}, wrt=np.int64(0))
    check_grad(torch.nn.functional.layer_norm, (x, (9,)))
