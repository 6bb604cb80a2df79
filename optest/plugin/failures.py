"""What the plugin takes from the exception that failed a test: the user's line, its cause and traceback."""

import os
import sysconfig
import traceback
from itertools import dropwhile
from pathlib import Path

import pytest

from . import markers


def point_at_user(
    report: pytest.TestReport, item: pytest.Item, raised: pytest.ExceptionInfo[BaseException]
) -> None:
    if markers.tags_of(item) and raised.type.__module__.partition(".")[0] == "optest":
        # A generated test has no frame of the user's, and pytest would show unittest's for want of one.
        report.longrepr = message = raised.getrepr(style="value", chain=False)
        if behind := raised.value.__cause__:
            message.addsection("Caused by", "".join(traceback.format_exception(behind)).rstrip())
    if crash := getattr(report.longrepr, "reprcrash", None):
        crash.path, crash.lineno = _users_line(item, raised)


def cause_of(error: BaseException) -> str | None:
    """The first finding of a failed check, without what differs from one dtype or size to the next."""
    from ..report.causes import without_figures
    from ..results.messages import KernelError

    if not isinstance(error, KernelError) or not error.findings:
        return None
    first = error.findings[0]
    # One wrong formula is wrong in some elements in float32, and only as a whole in bfloat16.
    detail = "" if first.kind == "values" else f": {without_figures(first.complaint)}"
    return f"{first.subject}, {first.kind}, {first.hazard}{detail}"


def traceback_of(error: BaseException) -> str | None:
    """That of an exception in a kernel or a reference, from the user's first frame on."""
    behind = error.__cause__ if type(error).__module__.partition(".")[0] == "optest" else error
    if behind is None:
        return None
    libraries = _libraries()
    frames = traceback.extract_tb(behind.__traceback__)
    own = list(dropwhile(lambda frame: frame.filename.startswith((*libraries, "<")), frames))
    return "".join([*traceback.format_list(own or frames), *traceback.format_exception_only(behind)]).rstrip()


def _libraries() -> tuple[str, ...]:
    installed = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib", "scripts")]
    packages = [Path(__file__).parents[1], Path(pytest.__file__).parents[1]]
    return tuple(f"{folder}{os.sep}" for folder in [*installed, *packages])


def _users_line(item: pytest.Item, raised: pytest.ExceptionInfo[BaseException]) -> tuple[str, int]:
    """The innermost line of the user's own code, or else where the test is declared."""
    libraries = _libraries()
    for frame, line in reversed(list(traceback.walk_tb(raised.tb))):
        path = frame.f_code.co_filename
        if path == str(item.path) or (os.path.isfile(path) and not path.startswith(libraries)):
            return path, line
    declared_in, index, _ = item.reportinfo()
    return str(declared_in), (index or 0) + 1
