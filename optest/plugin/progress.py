"""A line under pytest's output that shows how far a long check has come."""

import os
import shutil

import pytest

_ERASE_BELOW = "\x1b[J"
# Down a line (scrolling if need be), save the column, draw, then return to where pytest left the cursor.
_DRAW_BELOW = "\x1bD\x1b7\r{}\x1b[K\x1b8\x1bM"
_BAR = 20


class ProgressLine:
    def __init__(self, config: pytest.Config) -> None:
        on_terminal = os.isatty(1) and os.environ.get("TERM") != "dumb"
        self.enabled = on_terminal and getattr(config.option, "verbose", -2) > -2
        self.running: dict[str, str] = {}
        if self.enabled:
            # While a test runs, pytest points descriptor 1 at its capture file.
            self.terminal = os.dup(1)
            self.width = shutil.get_terminal_size().columns
            config.add_cleanup(lambda: os.close(self.terminal))

    def show(self, test_id: str, activity: str, done: int, total: int) -> None:
        filled = min(_BAR, _BAR * done // max(total, 1))
        name = ascii(test_id.partition("::")[2] or test_id)[1:-1]
        self.running[test_id] = f"[{'#' * filled:.<{_BAR}}] {done}/{total} {activity}: {name}"
        # With several workers the line follows the oldest test, so that it does not flicker.
        oldest, *others = list(self.running.values()) or [""]
        more = f" (+{len(others)} more)" if others else ""
        os.write(self.terminal, _DRAW_BELOW.format(oldest[: self.width - 1 - len(more)] + more).encode())

    def erase(self, finished: str | None = None) -> None:
        if self.running:
            self.running.pop(finished or "", None)
            os.write(self.terminal, _ERASE_BELOW.encode())
