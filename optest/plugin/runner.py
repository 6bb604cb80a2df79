"""The part of the plugin that lives where tests run: it sets up the harness and gathers its records."""

import inspect
import re
import sys
import time
from collections.abc import Callable, Generator
from dataclasses import asdict
from typing import Any

import pytest

from ..results import records
from ..results.settings import settings
from . import cuda, failures, markers
from .gpu_faults import FaultGuard
from .options import Options, name_error

Send = Callable[[str, Any], None]
"""Passes a named piece of plain data to the process that reports, which may be this one."""

_IMPORTS_OPTEST = rb"(?m)^[ \t]*(?:from|import)[ \t]+(?:[\w.]+,[ \t]*)*optest(?:_ops)?\b"
_PROGRESS_DELAY, _PROGRESS_INTERVAL = 1.0, 0.1


class Runner:
    def __init__(
        self, config: pytest.Config, options: Options, send: Send, wants_host: bool, wants_progress: bool
    ) -> None:
        self.config, self.options, self.send = config, options, send
        self.wants_host, self.wants_progress = wants_host, wants_progress
        self.guard = FaultGuard()
        self.gpu_turn: int | None = None
        self.on_progress: Callable[[], None] = lambda: None
        self.in_use = False
        self.late_for_gpu = False
        self.checks: dict[tuple[Any, ...], Any] = {}
        self.started = self.last_progress = 0.0
        self._connect()

    def _connect(self) -> None:
        before = asdict(settings)
        for name in ("places", "dtypes", "seed", "fuzz", "huge", "sanitize"):
            setattr(settings, name, getattr(self.options, name))
        settings.root = str(self.config.rootpath)
        settings.case_dir = str(self.config.rootpath / self.options.case_dir)
        records.record_listeners.append(self._keep)
        records.progress_listeners.append(self._show_progress)
        # pytest.main may be called again in this process.
        self.config.add_cleanup(lambda: vars(settings).update(before))
        self.config.add_cleanup(lambda: records.record_listeners.remove(self._keep))
        self.config.add_cleanup(lambda: records.progress_listeners.remove(self._show_progress))

    def _notice_use(self, source: bytes = b"") -> None:
        """Start the work that a suite without optest must not pay for, at the first sign of optest."""
        if self.in_use:
            return
        imports_it = b"optest" in source and re.search(_IMPORTS_OPTEST, source)
        # Every part of the harness imports its errors, and this plugin does not.
        if self.options.given or "optest.numerics.errors" in sys.modules or imports_it:
            self.in_use = True
            self.config.pluginmanager.register(self.guard, "optest-fault-guard")
            if self.gpu_turn is not None:
                self.late_for_gpu = not cuda.take_turn(self.gpu_turn)

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        # The source is read because importing it may start CUDA, and a worker must have its GPU by then.
        unknown = not self.in_use and isinstance(collector, pytest.Module) and collector.path.is_file()
        self._notice_use(collector.path.read_bytes() if unknown else b"")

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, collector: pytest.Collector, name: str, obj: object) -> object:
        if markers.is_op_test(obj) and not inspect.isabstract(obj):
            from .collection import OpTestClass

            return OpTestClass.from_parent(collector, name=name, obj=obj)
        return None

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if self.in_use:
            markers.mark(item)

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        if self.options.places or self.options.dtypes:
            left_out = {item: None for item in items if not markers.is_chosen(item, self.options)}
            self.config.hook.pytest_deselected(items=list(left_out))
            items[:] = [item for item in items if item not in left_out]
            if left_out:
                self.send("deselected", "some")
        unwatched = self.in_use and not self.options.isolate
        if unwatched and any(item.get_closest_marker("optest_timeout") for item in items):
            self.send("warning", "The optest_timeout markers had no effect: they need --optest-isolate.")

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self) -> None:
        self._notice_use()
        if not self.in_use:
            return
        named = self.options.places or self.options.dtypes or self.options.require
        if error := (name_error(self.options) if named else None) or self.guard.collection_error():
            self.send("error", error)
        elif not self.config.option.collectonly:
            self._survey()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        outer, settings.node_id = settings.node_id, item.nodeid
        self.checks.clear()
        self.started = time.monotonic()
        try:
            return (yield)
        finally:
            settings.node_id = outer

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        cause = traceback = None
        if call.excinfo and report.failed and (self.checks or markers.is_op_test(getattr(item, "cls", None))):
            failures.point_at_user(report, item, call.excinfo)
            cause, traceback = (
                failures.cause_of(call.excinfo.value),
                failures.traceback_of(call.excinfo.value),
            )
        self._notice_use()
        subject = markers.subject_of(item) if self.in_use and report.when == "setup" else None
        if self.checks or subject:
            from ..report.model import to_json

            # xdist carries a report's own attributes to the controller. Text survives any transport.
            attached = {
                "checks": list(self.checks.values()),
                "subject": subject,
                "cause": cause,
                "traceback": traceback,
            }
            report.optest = to_json(attached)  # type: ignore[attr-defined]
            self.checks.clear()
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, exitstatus: int) -> None:
        # Tests may have registered more operators.
        if self.in_use and not self.config.option.collectonly and exitstatus != pytest.ExitCode.USAGE_ERROR:
            self._survey()

    def _survey(self) -> None:
        from ..report.model import to_json
        from .survey import describe_host, registered_checks

        if self.wants_host:
            self.wants_host = False
            self.send("host", to_json(describe_host(self.options)))
        if self.late_for_gpu:
            self.send(
                "warning",
                "Workers share one GPU, because CUDA started before optest was imported. "
                "Give any --optest- option, and they choose their GPUs first.",
            )
        try:
            self.send("registered", to_json(registered_checks(self.options)))
        except Exception as error:
            self.send("warning", f"The installed operators could not be listed: {error!r}")

    def _keep(self, record: records.Record) -> None:
        from ..report.model import Check

        # A property-based test may publish thousands of like records, so they are merged as they come.
        check = Check.from_record(record)
        if check.key in self.checks:
            check.absorb(self.checks[check.key])
        self.checks[check.key] = check

    def _show_progress(self, activity: str, done: int, total: int) -> None:
        now = time.monotonic()
        if now - self.last_progress < _PROGRESS_INTERVAL:
            return
        self.last_progress = now
        self.on_progress()
        if self.wants_progress and now - self.started >= _PROGRESS_DELAY:
            self.send("progress", (settings.node_id, ascii(activity)[1:-1], int(done), int(total)))
