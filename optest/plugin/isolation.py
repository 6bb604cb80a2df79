"""--optest-isolate: xdist replaces a worker that dies, so a hang need only be turned into a death."""

import faulthandler
import os
import sys
from collections.abc import Generator
from pathlib import Path

import pytest

from .options import Options, seconds

RERUNS_A_CRASH = ("loadfile", "loadscope", "loadgroup")
"""The xdist modes that hand the test that killed a worker to the next worker."""
_PYTEST_FOLDERS = tuple(f"{os.sep}{name}{os.sep}" for name in ("_pytest", "pluggy", "unittest"))
_HARNESS = f"{Path(__file__).parents[1]}{os.sep}", f"{os.sep}hypothesis{os.sep}", "_ufunc_config.py"


def ask_for_workers(config: pytest.Config) -> None:
    option = config.option
    if not hasattr(option, "numprocesses"):
        raise pytest.UsageError("--optest-isolate needs pytest-xdist: pip install pytest-xdist.")
    if getattr(option, "usepdb", False):
        raise pytest.UsageError(
            "--pdb cannot reach an isolated test. Drop --optest-isolate, or pass -o optest_isolate=false."
        )
    if option.dist in RERUNS_A_CRASH:
        raise pytest.UsageError(
            f"--optest-isolate cannot work with --dist={option.dist}, which reruns a crashed test without "
            "end. Use --dist=load or --dist=worksteal."
        )
    if not option.numprocesses and not option.tx:
        option.numprocesses = 1
    if option.dist == "no":
        option.dist = "load"
    if option.maxworkerrestart is None:
        # Each death uses up one test, and the controller ends the run on any that does not.
        option.maxworkerrestart = str(sys.maxsize)


class Watchdog:
    """Ends this worker when a test stalls. faulthandler's timer is a C thread, so it needs no GIL."""

    def __init__(self, config: pytest.Config, options: Options, dump_path: str | None) -> None:
        self.default = options.timeout
        self.limit = 0.0
        self.dump = os.open(dump_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND) if dump_path else os.dup(2)
        config.add_cleanup(self._close)

    def pytest_sessionstart(self) -> None:
        faulthandler.enable(self.dump)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        self.limit = self.default
        if marker := item.get_closest_marker("optest_timeout"):
            try:
                self.limit = seconds(marker.args[0] if marker.args else marker.kwargs.get("seconds"))
            except ValueError as error:
                self.rewind()
                yield
                pytest.fail(f"optest_timeout: {error}", pytrace=False)
        self.rewind()
        yield

    @pytest.hookimpl(trylast=True)
    def pytest_exception_interact(self) -> None:
        # pytest cancels the timer at each failure, though more subtests and the teardown are still to run.
        self.rewind()

    def pytest_runtest_logfinish(self) -> None:
        self.limit = 0.0
        faulthandler.cancel_dump_traceback_later()

    def rewind(self) -> None:
        if self.limit:
            faulthandler.dump_traceback_later(self.limit, exit=True, file=self.dump)

    def _close(self) -> None:
        faulthandler.disable()
        os.close(self.dump)


def cause_of_death(dump_path: Path | None) -> str:
    """Why an isolated worker died, with the stack that it left behind."""
    if dump_path is None:
        return "This test crashed its worker, or hung and was stopped. The stack is on that host's stderr."
    dump = dump_path.read_text(errors="replace").strip() if dump_path.exists() else ""
    headline, _, stacks = dump.partition("\n")
    if headline.startswith("Timeout"):
        hours, minutes, rest = map(float, headline.removeprefix("Timeout (").rstrip(")!").split(":"))
        cause = (
            f"This test hung: it made no progress in {hours * 3600 + minutes * 60 + rest:g} s.\n"
            "If it is only slow, raise --optest-timeout, or mark it with optest_timeout(seconds)."
        )
    elif headline:
        cause = f"This test crashed its worker: {headline.removeprefix('Fatal Python error: ')}."
    else:
        return "This test ended its worker and left no stack: it called exit, or was killed, as for memory."
    threads = [_own_frames(stack) for stack in stacks.strip().split("\n\n") if " in " in stack]
    return "\n\n".join([cause, *filter(None, threads)])


def _own_frames(stack: str) -> str:
    """One thread's stack without pytest's and optest's frames; nothing for xdist's own thread."""
    lines = stack.splitlines()
    if "in _thread_receiver" in stack:
        return ""
    inside = [index for index, line in enumerate(lines) if any(name in line for name in _PYTEST_FOLDERS)]
    # The title and the innermost frame stay, whoever's that is.
    callers = lines[2 : inside[0] if inside else None]
    return "\n".join(lines[:2] + [line for line in callers if not any(name in line for name in _HARNESS)])
