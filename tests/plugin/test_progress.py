"""The progress line, on a real terminal and off one."""

import os
import subprocess
from contextlib import suppress

import pytest

pty = pytest.importorskip("pty")
LONG = """
    import time
    from optest.results.records import show_progress

    def test_quick():
        show_progress("hurrying", 1, 2)

    def test_long():
        time.sleep(1.05)
        show_progress("fuzzing \\x07scale", 30, 40)
"""


def on_a_terminal(suite, *arguments):
    screen, terminal = pty.openpty()
    environment = suite.environment(TERM="xterm")
    chunks = []
    with subprocess.Popen(suite.command(*arguments), cwd=suite.path, env=environment, stdout=terminal):
        os.close(terminal)
        # Linux ends a terminal's output with an error.
        with suppress(OSError):
            while chunk := os.read(screen, 4096):
                chunks.append(chunk)
    os.close(screen)
    return b"".join(chunks).decode()


@pytest.mark.parametrize("workers", ["0", "1"])
def test_a_long_check_shows_a_bar_that_is_then_erased(suite, workers):
    suite.write(test_long=LONG)
    before, bar, after = on_a_terminal(suite, "-q", f"-n{workers}").partition(
        "[###############.....] 30/40 fuzzing \\x07scale: test_long"
    )
    assert bar
    assert "hurrying" not in before
    assert after.index("\x1b[J") < after.index("2 passed")


def test_a_log_gets_no_progress(suite):
    suite.write(test_long=LONG)
    run = suite.run("-q", report=False)
    assert run.code == 0
    assert "fuzzing" not in run.output
    assert "\x1b" not in run.output
