"""--optest-sanitize, against a fake tool whose reports have the form of those in NVIDIA's manual."""

import os
import shutil
from pathlib import Path

import pytest

from optest.plugin import sanitizer

from .suite import Suite

TOOL = """
    import os

    def report(kernel):
        with open(os.environ["SANITIZER_LOG"], "a") as log:
            print("========= Invalid __global__ read of size 4 bytes", file=log)
            print(f"=========     at {kernel}+0x70", file=log)
            print("=========     by thread (100,0,0) in block (0,0,0)\\n========= ", file=log)
"""
CUPY = """
    class cuda:
        allocator = "pool"

        def set_allocator(allocator):
            cuda.allocator = allocator
"""
TESTS = """
    import os, threading
    import cupy
    from optest.results.settings import settings
    from gpu import launch
    from tool import report

    def test_pools_are_off():
        assert cupy.cuda.allocator is None
        assert os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] == "1"
        assert os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] == "platform"
        assert os.environ["SANITIZER_TOOL"] == settings.sanitize == "initcheck"

    def test_silent():
        report("silent")

    def test_reported_late():
        launch(719)
        threading.Timer(0.3, report, ["late"]).start()

    def test_aborts():
        report("aborts")
        os.abort()

    def test_after():
        launch()
"""
GPU = "import ctypes\ndef launch(code=0): ctypes.CDLL('libcuda.so.1').launch(0, code)"


@pytest.fixture
def suite(tmp_path):
    return Suite(tmp_path, survey=False)


@pytest.fixture
def toolkit(tmp_path):
    """The environment in which the fake is found. Its paths hold what a shell, or the tool, would expand."""
    folder = tmp_path / "a b%p 'c' $(d)"
    folder.mkdir()
    program = folder / "compute-sanitizer"
    shutil.copy(Path(__file__).with_name("fake_sanitizer.sh"), program)
    program.chmod(0o755)
    return {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}", "TMPDIR": str(folder)}


def test_each_report_fails_its_own_test_on_several_workers(suite, toolkit, fake_driver):
    suite.write(tool=TOOL, cupy=CUPY, gpu=GPU, test_a=TESTS)
    run = suite.run("--optest-sanitize=initcheck", "-n2", **toolkit, **fake_driver)
    assert "3 failed, 2 passed" in run.last_line
    start = "compute-sanitizer: Invalid __global__ read of size 4 bytes\n    at {}+0x70\n    by thread"
    for name, kernel in [("silent", "silent"), ("reported_late", "late"), ("aborts", "aborts")]:
        assert run.tests[f"test_{name}"]["message"].startswith(start.format(kernel))
        assert run.tests[f"test_{name}"]["message"].count("Invalid") == 1
    assert "crashed its worker: Aborted." in run.tests["test_aborts"]["message"]
    assert run.report["problems"] == []


def test_a_report_after_the_last_test_fails_the_run(suite, toolkit):
    source = "import atexit, tool\ndef test_a(): atexit.register(tool.report, 'at_exit')"
    suite.write(tool=TOOL, test_a=source)
    run = suite.run("--optest-sanitize=memcheck", **toolkit)
    assert (run.code, run.statuses) == (1, {"test_a": "passed"})
    assert "at at_exit+0x70" in run.report["problems"][0]


def test_a_report_on_import_blames_no_test(suite, toolkit):
    suite.write(tool=TOOL, test_a="import tool\ntool.report('on_import')\ndef test_innocent(): pass")
    run = suite.run("--optest-sanitize=memcheck", **toolkit)
    assert run.code == pytest.ExitCode.USAGE_ERROR
    assert "before any test ran" in run.output and "at on_import+0x70" in run.output


def test_a_tool_that_cannot_start_python_is_quoted(suite, toolkit):
    run = suite.run("--optest-sanitize=memcheck", SANITIZER_REFUSAL="No driver.", **toolkit)
    assert run.code == pytest.ExitCode.USAGE_ERROR
    assert "could not run Python here" in run.output and "Error: No driver." in run.output


def test_workers_elsewhere_are_refused(suite, toolkit):
    run = suite.run("--optest-sanitize=memcheck", "--tx=popen//python=other", **toolkit)
    assert run.code == pytest.ExitCode.USAGE_ERROR
    assert "starts its own workers on this host" in run.output


def test_a_missing_tool_says_where_it_comes_from(monkeypatch):
    monkeypatch.setattr(sanitizer, "_PROGRAM", "absent-sanitizer")
    with pytest.raises(pytest.UsageError, match="comes with the CUDA toolkit"):
        sanitizer.find_program()


@pytest.mark.parametrize(
    "report",
    [
        "Error: Race reported between Write access at sum+0x90\n    and Read access at sum+0x100 [8 hazards]",
        "Barrier error detected. Divergent thread(s) in warp\n    at sum+0x30",
        "Error: Device not supported.",
    ],
)
def test_whatever_is_not_the_tools_small_talk_is_a_finding(tmp_path, report):
    lines = ["COMPUTE-SANITIZER", *report.splitlines(), "", "RACECHECK SUMMARY: 1 hazard displayed"]
    (tmp_path / "log").write_text("".join(f"========= {line}\n" for line in lines))
    assert sanitizer.findings_in(tmp_path / "log") == f"compute-sanitizer: {report}"
