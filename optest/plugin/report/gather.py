"""From pytest's reports to optest's: each test's outcome, and what no test covered."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from .model import Check, Host, Outcome, Subject, each_check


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


def never_tested(registered: Iterable[Subject], tests: Sequence[Outcome]) -> list[Subject]:
    """What has no check at all, not even a skipped one."""
    checks = [check for _, check in each_check(tests)]
    seen = {_as_output(check.subject) for check in checks}
    # A check that is skipped for want of its place never learns which library it would have used.
    skipped = {_as_output(check.subject) for check in checks if check.status == "skipped"}
    wanted = dict.fromkeys(registered)
    known = {subject.operator for subject in wanted}
    if checks and known.isdisjoint(check.operator for check in checks):
        # A suite of its own functions owes nothing to the operators that happen to be installed.
        wanted.clear()
    for check in checks:
        # The registry knows which of its kernels have a backward. Any other float operator may have one.
        differentiable = "float" in check.dtype or "complex" in check.dtype
        ran_forward = check.check == "output" and check.status in ("passed", "failed")
        if check.operator not in known and ran_forward and differentiable:
            wanted[check.subject._replace(check="grad")] = None
    gaps = [s for s in wanted if s not in seen and s._replace(library=None) not in skipped]
    return sorted(gaps, key=lambda subject: subject.operator)


def unmet_requirements(required: Iterable[str], tests: Sequence[Outcome]) -> list[str]:
    problems = []
    for name in required:
        there = [check for _, check in each_check(tests) if name in (check.place, check.library)]
        # A check that only stands in for a test has no count.
        if not any(check.status != "skipped" and check.count for check in there):
            reasons = Counter(check.message for check in there if check.status == "skipped")
            why = f" Most often skipped because: {reasons.most_common(1)[0][0]}" if reasons else ""
            problems.append(f"No check ran on {name}, which --optest-require demands.{why}")
    return problems


def _as_output(subject: Subject) -> Subject:
    return subject._replace(check="output") if subject.check == "fuzz" else subject


def _outcome(test_id: str, worker: str | None, reports: Sequence[Any]) -> Outcome:
    test = Outcome(test_id, worker=worker, duration=round(sum(getattr(r, "duration", 0) for r in reports), 4))
    subject = None
    for report in reports:
        if hasattr(report, "optest"):
            attached = json.loads(report.optest)
            test.checks += [Check(**fields) for fields in attached["checks"]]
            subject = subject or attached["subject"]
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
