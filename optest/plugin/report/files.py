"""Reports on disk."""

import json
import os
from dataclasses import fields
from pathlib import Path
from typing import Any

from .model import FORMAT, VERSION, Check, Host, Outcome, Report, Subject, to_json
from .page import render_page


def write_report(report: Report, path: Path) -> None:
    """Write JSON or HTML, by the suffix. An earlier file is replaced only by a whole new one."""
    if path.suffix.lower() == ".json":
        gaps = [subject._asdict() for subject in report.never_tested]
        text = to_json({"format": FORMAT, "version": VERSION, **vars(report), "never_tested": gaps}) + "\n"
    else:
        text = render_page(report)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".optest-{os.getpid()}.partial")
    try:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_report(path: Path) -> Report:
    """Read a JSON report, or raise ValueError with the reason. Keys added after this release are ignored."""
    try:
        data = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}.") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise ValueError(f'{path} is not an optest report: it lacks the key "format": "{FORMAT}".')
    if data.get("version") != VERSION:
        raise ValueError(f"{path} has version {data.get('version')!r}, and this optest reads only {VERSION}.")
    try:
        return _build(
            Report,
            data,
            hosts=[_build(Host, host) for host in data["hosts"]],
            tests=[_build(Outcome, t, checks=[_build(Check, c) for c in t["checks"]]) for t in data["tests"]],
            never_tested=[Subject(*(gap[name] for name in Subject._fields)) for gap in data["never_tested"]],
        )
    except (KeyError, TypeError) as error:
        raise ValueError(f"{path} is not a whole optest report: {error!r}.") from None


def _build(kind: Any, data: dict[str, Any], **parts: Any) -> Any:
    return kind(**{field.name: data[field.name] for field in fields(kind) if field.name in data} | parts)
