"""Failures with one cause, and the share of cases judged."""

import pytest

from optest import Finding, KernelError
from optest.plugin.failures import cause_of, traceback_of
from optest.report.causes import by_cause
from optest.report.model import UNBOUNDED, Check, Outcome, Report
from optest.report.page import render_page
from optest.report.summary import summary_lines

WRONG = Finding("values", "output 0", "is wrong in 1 of 33 elements")


def failure(name, shape="33", finding=WRONG, operator="scale", place="cpu"):
    message = f"{operator}: {finding.subject} {finding.complaint}.\n  inputs   x float32[{shape}], seed 0"
    checks = [Check(operator, "output", place, "float32", status="failed", message=message)]
    return Outcome(
        f"a.py::{name}", "failed", message, checks=checks, cause=cause_of(KernelError("", [finding]))
    )


def report_of(*tests):
    return Report("", 0, {}, [], [], [], list(tests), [])


def summary_of(*tests):
    return [line for line, _ in summary_lines(report_of(*tests), [], everything=False)]


def test_one_bug_in_several_dtypes_and_checks_leads_with_its_smallest_case():
    as_a_whole = Finding("values", "output 0", "is wrong as a whole")
    tests = [
        failure("TestA::test_grad[cpu-float32]", "8, 33"),
        failure("TestA_BF16::test_output", "40", as_a_whole),
        failure("TestA::test_fuzz[cpu-float16]", "1, 33"),
    ]
    assert by_cause(tests) == [tests[::-1]]
    assert f"  3 x {tests[2].id}: scale: output 0 is wrong in 1 of 33 elements." in summary_of(*tests)
    page = render_page(report_of(*tests))
    assert page.index(tests[2].id) < page.index("2 more tests with the same cause") < page.index(tests[0].id)


@pytest.mark.parametrize(
    "other",
    [
        {"finding": Finding("values", "the gradient of x", WRONG.complaint)},
        {"finding": Finding("values", "output 0", WRONG.complaint, hazard="layout")},
        {"operator": "shift"},
        {"place": "cuda"},
    ],
)
def test_other_results_hazards_and_kernels_are_other_causes(other):
    assert len(by_cause([failure("TestA::test_a"), failure("TestA::test_b", **other)])) == 2


def test_exceptions_differ_by_their_words_and_not_their_figures():
    complaints = "raised ValueError: 33 float16", "raised ValueError: 1,024 bfloat16", "raised KeyError: 33"
    tests = [failure("TestA::test", finding=Finding("exception", "the kernel", text)) for text in complaints]
    assert by_cause(tests) == [tests[:2], tests[2:]]


def test_kernels_that_only_share_a_name_stay_apart():
    tests = [failure(name, operator="kernel") for name in ("test_a[0]", "test_a[1]", "test_b")]
    tests += [failure(name, operator="<lambda>") for name in ("TestA::test", "TestB::test")]
    assert [len(alike) for alike in by_cause(tests)] == [2, 1, 1, 1]


def test_the_summary_and_the_page_give_the_share_of_cases_judged():
    counts = {
        "all": {"passed": 40},
        "most": {"passed": 1, "uninformative": 1},
        "few": {"passed": 1, "out of domain": 57},
    }
    tests = [
        Outcome(name, "passed", checks=[Check("scale", "output", "cpu", "float32", cases=cases)])
        for name, cases in counts.items()
    ]
    assert summary_of(*tests)[2:] == [
        "Judged 42 of 100 cases (42%), and fewest in:",
        "  1 of 58 cases (1%) few",
        "  1 of 2 cases (50%) most",
    ]
    assert summary_of(tests[0])[2:] == ["Judged 40 of 40 cases (100%)."]
    page = render_page(report_of(*tests))
    assert "Judged 42 of 100 cases (42%)." in page and "1 of 58 cases (1%)" in page


def test_a_fuzz_test_leads_only_with_a_smaller_case():
    fuzz, output = failure("TestA::test_fuzz"), failure("TestA::test_output")
    fuzz.checks[0].check = "fuzz"
    assert by_cause([fuzz, output]) == [[output, fuzz]]


def test_the_page_traces_an_exception_and_gives_it_no_figure_or_picture():
    def fragile():
        raise KeyError("tile")

    with pytest.raises(KeyError) as caught:
        fragile()
    error, test = KernelError("It raised."), failure("TestA::test")
    assert traceback_of(error) is None
    error.__cause__ = caught.value
    test.traceback = traceback_of(error)
    test.checks[0].tolerance_used, test.checks[0].error_map = UNBOUNDED, [[UNBOUNDED]]
    page = render_page(report_of(test))
    assert "in fragile" in page and "of its tolerance" not in page and "<img" not in page
