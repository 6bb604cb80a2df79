"""The part of the plugin that lives where results arrive: the header, the summary and the reports."""

import json
import time
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import pytest

from .options import Options
from .progress import ProgressLine

if TYPE_CHECKING:
    from .report.model import Report


class Results:
    def __init__(self, config: pytest.Config, options: Options) -> None:
        self.config, self.options = config, options
        self.progress = ProgressLine(config)
        self.shows_header = getattr(config.option, "verbose", -1) >= 0 and not config.option.no_header
        self.wants_host = self.shows_header or bool(options.report)
        self.started = time.time()
        self.collected: list[str] = []
        self.reports: list[pytest.TestReport | pytest.CollectReport] = []
        # Workers repeat each other, so what they send is kept as the keys of a dict.
        self.received: dict[str, dict[str, None]] = {"host": {}, "registered": {}, "warning": {}}
        self.problems: list[str] = []
        self.header_written = False
        self.report: Report | None = None
        self.written: list[str] = []

    @property
    def in_use(self) -> bool:
        return self.options.given or any(self.received.values())

    def receive(self, kind: str, payload: Any) -> None:
        if kind == "error":
            raise pytest.UsageError(payload)
        if kind == "progress":
            self.progress.show(*payload)
        else:
            self.received[kind][payload] = None

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.collected = [item.nodeid for item in session.items]
        self.write_header()

    def write_header(self) -> None:
        # Only collection shows whether a suite uses optest, so this comes later than pytest's own header.
        terminal = self.config.pluginmanager.get_plugin("terminalreporter")
        if terminal and self.shows_header and self.received["host"] and not self.header_written:
            from .report.gather import read_hosts
            from .report.terminal import header_lines

            self.header_written = True
            for line in header_lines(read_hosts(self.received["host"]), self.options):
                terminal.write_line(line)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.reports.append(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.progress.erase(report.nodeid)
        self.reports.append(report)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self.progress.erase()
        refused = session.exitstatus == pytest.ExitCode.USAGE_ERROR
        if not self.in_use or self.config.option.collectonly or refused:
            return
        self.report = report = self._build_report()
        for path in self.options.report:
            self._write(report, path)
        if report.problems and session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
            # pytest's last line counts tests only, and would read as a success.
            session.shouldfail = "optest fails this run: see its summary"

    def _build_report(self) -> "Report":
        from .report import gather
        from .report.model import Report, Subject

        tests = gather.gather_tests(self.reports, self.collected)
        registered = [Subject(*fields) for text in self.received["registered"] for fields in json.loads(text)]
        return Report(
            started=time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self.started)),
            duration=round(time.time() - self.started, 3),
            options={name: value for name, value in asdict(self.options).items() if name != "given"},
            hosts=gather.read_hosts(self.received["host"]),
            problems=[*self.problems, *gather.unmet_requirements(self.options.require, tests)],
            warnings=list(self.received["warning"]),
            tests=tests,
            never_tested=gather.never_tested(registered, tests),
        )

    def _write(self, report: "Report", path: str) -> None:
        from .report.files import write_report

        target = (self.config.rootpath / path).resolve()
        try:
            write_report(report, target)
        except OSError as error:
            report.problems.append(f"The report {target} could not be written: {error.strerror}.")
        else:
            self.written.append(str(target))

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self.report is None:
            return
        from .report.terminal import summary_lines

        lines = summary_lines(self.report, self.written, everything=self.config.get_verbosity() > 0)
        if lines:
            terminalreporter.write_sep("=", "optest")
            self.write_header()
        for line, colour in lines:
            terminalreporter.write_line(line, **({colour: True} if colour else {}))
