"""The plugin with the real harness, in all three forms."""

import pytest

from .suite import Suite

FORMS = """
    import numpy as np
    import optest
    from optest import OpTest, Tensor

    class TestRelu(OpTest):
        def setUp(self):
            x = np.random.uniform(-1, 1, (4, 9))
            self.op_type, self.inputs, self.outputs = "relu", {"X": x}, {"Out": np.maximum(x, 0)}

        def test_check_output(self):
            self.check_output()

        def test_check_grad(self):
            self.check_grad(["X"], "Out")

    optest.create_test_bf16_class(TestRelu)

    @optest.skip_check_grad_ci(reason="Only inference uses it.")
    class TestAdd(OpTest):
        def setUp(self):
            x, y = np.random.uniform(-1, 1, (2, 5)).astype("float32")
            self.op_type, self.inputs, self.outputs = "elementwise_add", {"X": x, "Y": y}, {"Out": x + y}

        def test_check_output(self):
            self.check_output()

    class TestSine(OpTest):
        op = np.sin
        inputs = {"x": Tensor("n", low=-2, high=2)}
        dtypes = ["float32", "float16"]

        def backward(grad_out, x):
            return grad_out * np.cos(x)

        def reference(self, x):
            return np.sin(x)

    def exp_with_a_bad_tail(x):
        out = np.exp(x)
        out[:, 32:] *= 1.5
        return out

    X = np.linspace(-1, 1, 8 * 33, dtype="float32").reshape(8, 33)

    def test_wrong():
        optest.check_output(exp_with_a_bad_tail, (X,), reference=np.exp)

    def test_loosened():
        optest.check_output(np.tanh, (X,), reference=np.tanh, rtol=0.01)
"""
CRASH = """
    import ctypes
    from optest import OpTest, Tensor

    def stray(x):
        ctypes.string_at(8)

    class TestCrash(OpTest):
        op = stray
        inputs = {"x": Tensor(4)}
        dtypes = ["float32"]

        def reference(self, x):
            return x
"""


@pytest.fixture(scope="module")
def forms(tmp_path_factory):
    suite = Suite(tmp_path_factory.mktemp("forms"))
    suite.write(test_forms=FORMS)
    return suite


@pytest.fixture(scope="module")
def run(forms):
    return forms.run("--optest-fuzz=3", "--optest-require=cpu")


def checks(run, name):
    return {(c["operator"], c["check"], c["place"], c["dtype"]): c for c in run.tests[name]["checks"]}


def test_only_the_wrong_kernel_fails_and_its_picture_shows_the_tail(run):
    assert {name for name, status in run.statuses.items() if status != "passed"} == {"test_wrong"}
    (check,) = run.tests["test_wrong"]["checks"]
    assert check["tolerance_used"] > 1
    assert [[ratio > 1 for ratio in row] for row in check["error_map"]] == [[False] * 32 + [True]] * 8


def test_skips_and_loosened_tolerances_reach_the_report(run):
    relu = checks(run, "TestRelu_BF16::test_check_grad")
    assert relu["relu", "grad", "cpu", "bfloat16"]["status"] == "passed"
    assert relu["relu", "grad", "cuda", "bfloat16"]["status"] == "skipped"
    unchecked = checks(run, "TestAdd::test_check_output")["elementwise_add", "grad", "cpu", "float32"]
    assert unchecked["status"] == "skipped"
    assert "Only inference uses it." in unchecked["message"]
    assert "rtol=0.01: test_forms.py::test_loosened" in run.output


def test_passes_state_their_resolution_and_the_bluntest_is_named(run):
    half, single = (run.tests[f"TestSine::test_output[cpu-{d}]"]["checks"][0] for d in ("float16", "float32"))
    assert 2**-24 < single["resolution"] < 2**-18 and 2**-13 < half["resolution"] < 2**-10
    bluntest = max(
        run.tests, key=lambda n: max((c["resolution"] or 0 for c in run.tests[n]["checks"]), default=0)
    )
    assert run.output.partition("Bluntest")[2].splitlines()[1].endswith(bluntest)


def test_a_segfault_and_two_workers_change_no_other_tests_data_or_verdict(forms, run):
    forms.write(test_crash=CRASH)
    spread = forms.run("--optest-fuzz=3", "--optest-isolate", "-n2", "-k", "not (TestCrash and fuzz)")
    (forms.path / "test_crash.py").unlink()
    assert {name: spread.tests[name]["checks"] for name in run.tests} == {
        name: test["checks"] for name, test in run.tests.items()
    }
    (crash,) = spread.tests["TestCrash::test_output[cpu-float32]"]["checks"]
    assert (crash["operator"], crash["status"]) == ("stray", "failed")
    assert crash["message"].splitlines()[-1].endswith(" in stray")


def test_options_choose_the_tests_and_the_seed_changes_their_data(forms, run):
    chosen = forms.run("--optest-dtypes=float16", "--optest-seed=1", "-m", "optest and not optest_fuzz")
    ran = {name for name, status in chosen.statuses.items() if status == "passed"}
    assert ran == {"TestSine::test_output[cpu-float16]", "TestSine::test_grad[cpu-float16]"}
    # A factory's class shows its dtype at collection; an explicit test shows it only when it runs.
    assert "TestRelu_BF16::test_check_output" not in chosen.tests
    assert chosen.statuses["TestRelu::test_check_output"] == "skipped"
    assert [chosen.tests[name]["checks"] for name in ran] != [run.tests[name]["checks"] for name in ran]
