"""Blames a ruined CUDA context on the test that ruined it, and runs no other test in that process."""

import os
from collections.abc import Callable, Generator

import pytest

from . import cuda


class PoisonGuard:
    """`hand_over` sends a test's last report to the xdist controller; without one, the run stops."""

    def __init__(self, hand_over: Callable[[pytest.TestReport], None] | None) -> None:
        self.hand_over = hand_over
        self.poisoned = False

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if not self.poisoned and (error := cuda.sticky_error()):
            self.poisoned = True
            _blame(report, error)
            # This also makes pytest tear down every fixture, whatever its scope.
            item.session.shouldfail = (
                f"Stopped: {item.nodeid} poisoned the CUDA context. --optest-isolate runs the tests after it."
            )
        if self.poisoned and self.hand_over and report.when == "teardown":
            # xdist replaces only a worker that dies, and blames the test that has not finished.
            self.hand_over(report)
            os._exit(1)
        return report


def collection_error() -> str | None:
    if error := cuda.sticky_error():
        return (
            f"The CUDA context was poisoned ({error}) before any test ran, by a kernel that a test module "
            "or conftest.py launches on import. Move that launch into a test or a fixture."
        )
    return None


def _blame(report: pytest.TestReport, error: str) -> None:
    message = (
        f"This test poisoned the CUDA context: {error}.\n"
        "No later CUDA call in its process can work. To find the kernel, rerun the test with "
        "CUDA_LAUNCH_BLOCKING=1, or under compute-sanitizer."
    )
    report.longrepr = f"{message}\n\n{report.longreprtext}" if report.failed else message
    report.outcome = "failed"
    vars(report).pop("wasxfail", None)
