"""Poisoned contexts and the spread of workers, against a fake driver."""

from xml.etree import ElementTree

import pytest

from .suite import Suite

DRIVER = """
    import ctypes
    driver = ctypes.CDLL("libcuda.so.1")

    def launch(code=0, device=0):
        if driver.launch(device, code):
            raise RuntimeError("an illegal memory access was encountered")
"""
POISONING = """
    import pathlib
    import optest, pytest
    from gpu import driver, launch

    @pytest.fixture(scope="session", autouse=True)
    def resource():
        yield
        with open("torn_down", "a") as file:
            file.write("x")

    def test_before():
        launch()

    def test_an_error_that_passes():
        launch(900)

    def test_the_probe_leaves_no_trace():
        launch()
        assert (driver.contexts(), driver.left_behind()) == (1, 0)

    def test_unnoticed():
        launch(700)

    @pytest.mark.parametrize("number", range(20))
    def test_after(number):
        launch()
"""
MORE_WAYS = """
    def test_noticed():
        launch(700)
        launch()

    @pytest.mark.xfail
    def test_expected_on_another_device():
        launch(700, device=2)
        launch(device=2)

    @pytest.fixture
    def poisons_at_the_end():
        yield
        launch(700)

    def test_in_teardown(poisons_at_the_end): pass
"""
WHERE = """
    import os
    import optest
    from gpu import driver

    # As a skip condition would, this starts CUDA on import.
    SEEN = "".join(str(driver.physical(index)) for index in range(3)).replace("-1", "")

    def test_where():
        with open("seen", "a") as file:
            print(SEEN, os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"], file=file)
"""
BLAME = "This test poisoned the CUDA context: CUDA_ERROR_ILLEGAL_ADDRESS."


@pytest.fixture
def suite(tmp_path):
    return Suite(tmp_path, survey=False)


def test_without_workers_the_run_stops_and_says_what_is_left(suite, fake_driver):
    suite.write(gpu=DRIVER, test_gpu=POISONING)
    run = suite.run(report=False, **fake_driver)
    assert run.code == 1
    assert "1 failed, 3 passed" in run.last_line
    assert BLAME in run.output
    assert "Stopped: test_gpu.py::test_unnoticed poisoned the CUDA context." in run.output
    assert "20 tests did not run:\n  test_gpu.py::test_after[0]" in run.output


def test_under_isolation_only_the_culprits_fail(suite, fake_driver):
    suite.write(gpu=DRIVER, test_gpu=POISONING + MORE_WAYS)
    run = suite.run("--optest-isolate", "--junitxml=junit.xml", **fake_driver)
    failed = {name: test["message"] for name, test in run.tests.items() if test["status"] != "passed"}
    assert set(failed) == {
        "test_unnoticed",
        "test_noticed",
        "test_expected_on_another_device",
        "test_in_teardown",
    }
    assert all(message.startswith(BLAME) for message in failed.values())
    assert "an illegal memory access was encountered" in failed["test_noticed"]
    assert "3 failed, 24 passed, 1 error" in run.last_line
    assert len(ElementTree.parse(suite.path / "junit.xml").findall(".//testcase")) == 27
    assert len((suite.path / "torn_down").read_text()) >= 3


def test_plain_xdist_replaces_a_poisoned_worker_too(suite, fake_driver):
    suite.write(gpu=DRIVER, test_gpu=POISONING)
    run = suite.run("-n2", **fake_driver)
    assert "1 failed, 23 passed" in run.last_line
    assert run.statuses["test_unnoticed"] == "failed"


def test_a_mode_that_would_rerun_the_culprit_stops_instead(suite, fake_driver):
    suite.write(gpu=DRIVER, test_gpu=POISONING)
    run = suite.run("-n1", "--dist=loadfile", **fake_driver)
    assert "1 failed, 3 passed" in run.last_line
    assert "20 tests did not run" in run.output


def test_poison_on_import_blames_no_test(suite, fake_driver):
    suite.write(gpu=DRIVER, test_gpu="import optest, gpu\ngpu.launch(719)\ndef test_innocent(): pass")
    run = suite.run(**fake_driver)
    assert run.code == pytest.ExitCode.USAGE_ERROR
    assert "poisoned (CUDA error 719) before any test ran" in run.output


def spread(suite, fake_driver, *arguments, visible=None):
    suite.write(gpu=DRIVER, test_where=WHERE)
    variables = {**fake_driver, "CUDA_VISIBLE_DEVICES": visible, "XLA_PYTHON_CLIENT_PREALLOCATE": None}
    run = suite.run("-q", "--dist=each", *arguments, report=False, **variables)
    assert run.code == 0
    lines = [line.split() for line in (suite.path / "seen").read_text().splitlines()]
    assert {preallocates for _, preallocates in lines} == {"false"}
    return sorted(order for order, _ in lines), run.output


def test_workers_take_turns_at_the_gpus_and_see_them_all(suite, fake_driver):
    assert spread(suite, fake_driver, "-n4")[0] == ["012", "012", "120", "201"]


def test_only_the_visible_gpus_are_used(suite, fake_driver):
    assert spread(suite, fake_driver, "-n2", visible="2,0,7,1")[0] == ["02", "20"]


def test_each_host_counts_its_own_workers(suite, fake_driver):
    proxies = [f"--px=id={host}//popen//execmodel=thread" for host in "ab"]
    workers = [f"--tx=popen//via={host}" for host in "abab"]
    assert spread(suite, fake_driver, *proxies, *workers)[0] == ["012", "012", "120", "120"]


@pytest.mark.parametrize(("options", "orders"), [([], ["012", "012"]), (["--optest-seed=0"], ["012", "120"])])
def test_a_conftest_that_starts_cuda_needs_an_option_and_is_told(suite, fake_driver, options, orders):
    suite.write(conftest="import os, gpu\nif 'PYTEST_XDIST_WORKER' in os.environ: gpu.launch()")
    seen, output = spread(suite, fake_driver, "-n2", *options)
    assert seen == orders
    assert ("Workers share one GPU" in output) == (not options)
