"""Reports on disk."""

import json
import os
from functools import cache
from inspect import get_annotations
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

from .model import FORMAT, VERSION, Report, to_json


def write_report(report: Report, path: Path) -> None:
    """Write JSON or HTML, by the suffix. An earlier file is replaced only by a whole new one."""
    if path.suffix.lower() == ".json":
        gaps = [subject._asdict() for subject in report.never_tested]
        text = to_json({"format": FORMAT, "version": VERSION, **vars(report), "never_tested": gaps}) + "\n"
    else:
        from .page import render_page  # It loads NumPy, which a controller otherwise does without.

        text = render_page(report)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".optest-{os.getpid()}.partial")
    try:
        partial.write_text(text, encoding="utf-8")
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
        return _build(Report, data, "report")
    except TypeError as error:
        raise ValueError(f"{path} is not a whole optest report: {error}.") from None


def _build(kind: Any, value: Any, where: str) -> Any:
    """`value` as the annotation `kind` describes it, or TypeError with its place in the file."""
    if kind is Any or (value is None and NoneType in get_args(kind)):
        return value
    if isinstance(kind, UnionType):
        return _build(get_args(kind)[0], value, where)
    members = _members(kind)
    stored_as = dict if members else get_origin(kind) or kind
    if type(value) not in ((int, float) if kind is float else (stored_as,)):
        raise TypeError(f"{where} should be of type {stored_as.__name__}, not {value!r:.40}")
    if members:
        parts = {k: _build(members[k], v, f"{where}.{k}") for k, v in value.items() if k in members}
        try:
            return kind(**parts)
        except TypeError:
            raise TypeError(f"{where} lacks {', '.join(k for k in members if k not in parts)}") from None
    if stored_as is list:
        return [_build(get_args(kind)[0], part, f"{where}[{index}]") for index, part in enumerate(value)]
    if stored_as is dict:
        return {key: _build(get_args(kind)[1], part, f"{where}.{key}") for key, part in value.items()}
    return value


@cache
def _members(kind: Any) -> dict[str, Any]:
    return get_annotations(kind) if isinstance(kind, type) else {}
