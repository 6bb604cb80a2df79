"""From pytest's reports to optest's: each test's outcome."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from ..report.model import Check, Host, Outcome


def read_hosts(texts: Iterable[str]) -> list[Host]:
    return [Host(**json.loads(text)) for text in sorted(texts)]


def gather_tests(reports: Iterable[Any], collected: Sequence[str]) -> list[Outcome]:
    """One outcome for each test, in the order of collection, however many workers ran them."""
    phases: dict[str, dict[str | None, list[Any]]] = {test_id: {} for test_id in collected}
    for report in reports:
        # With --dist=each, every worker runs every test.
        worker = report.node.gateway.id if hasattr(report, "node") else None
        by_worker = phases.setdefault(report.nodeid, {})
        if report.outcome == "rerun":
            by_worker.pop(worker, None)
        else:
            by_worker.setdefault(worker, []).append(report)
    return [
        _outcome(test_id, worker, its_reports)
        for test_id, by_worker in phases.items()
        for worker, its_reports in (by_worker or {None: []}).items()
    ]


def _outcome(test_id: str, worker: str | None, reports: Sequence[Any]) -> Outcome:
    test = Outcome(test_id, worker=worker, duration=round(sum(getattr(r, "duration", 0) for r in reports), 4))
    subject = None
    for report in reports:
        if hasattr(report, "optest"):
            attached = json.loads(report.optest)
            test.checks += [Check(**fields) for fields in attached["checks"]]
            subject = subject or attached["subject"]
            if test.status != "failed":
                test.cause, test.traceback = attached["cause"], attached["traceback"]
        # Subtests report before their test, so the last word is the test's own, unless one failed.
        if test.status != "failed" and (report.when == "call" or not report.passed):
            test.status, test.message = _status(report), _message(report)
            if report.failed and (crash := getattr(report.longrepr, "reprcrash", None)):
                test.raised_at = f"{crash.path}:{crash.lineno}"
    for check in test.checks:
        if check.status == "failed" and test.status != "failed":
            check.status = "xfailed"
    explained = any(check.status == test.status for check in test.checks)
    if subject and test.status in ("failed", "skipped", "xfailed") and not explained:
        test.checks.append(Check(**subject, status=test.status, message=test.message, count=0))
    return test


def _status(report: Any) -> str:
    return "xfailed" if report.skipped and hasattr(report, "wasxfail") else report.outcome


def _message(report: Any) -> str:
    if report.passed:
        return ""
    if report.skipped and isinstance(report.longrepr, tuple):
        return report.longrepr[2].removeprefix("Skipped: ")
    crash = getattr(report.longrepr, "reprcrash", None)
    return getattr(report, "wasxfail", "") or (crash.message if crash else str(report.longrepr))
