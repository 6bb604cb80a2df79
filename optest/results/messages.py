"""A failure, in words."""

import math
import os
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..numerics.arrays import Values, dtype_of, sample, size_of
from ..numerics.dtypes import widen
from .findings import Finding
from .settings import Settings, settings


class KernelError(AssertionError):
    """The kernel is wrong. It is an `AssertionError`, so any test runner counts it as a failure.

    The message gives the inputs, the worst element, any pattern in the errors, and how to run the case again.
    If the kernel raised, its exception is the `__cause__`.

    Attributes:
        findings: A `Finding` for each fault, which holds the same as data.

    Example:
        >>> with pytest.raises(KernelError) as caught:
        ...     check_output(np.sin, (x,), reference=np.cos)
        >>> caught.value.findings[0].kind
        'values'
    """

    __module__ = "optest"

    def __init__(self, message: str, findings: Sequence[Finding] = ()) -> None:
        super().__init__(message)
        self.findings = list(findings)


def describe_inputs(names: Sequence[str], args: Values, attrs: Mapping[str, Any]) -> str:
    arrays = [
        f"{name} {dtype_of(x)}{list(x.shape)}" for name, x in zip(names, args, strict=True) if x is not None
    ]
    return ", ".join([*arrays, *(f"{name}={_short(value)}" for name, value in attrs.items())])


def inputs_at(finding: Finding, names: Sequence[str], args: Values) -> str:
    """The values, at the worst element, of the inputs that have the shape of the wrong array."""
    index = finding.index
    if index is None or finding.hazard == "changed inputs":
        return ""
    alike = [
        (name, x) for name, x in zip(names, args, strict=True) if x is not None and x.shape == finding.shape
    ]
    # Beside a larger input of another shape, the match is likely to be chance.
    if any(x is not None and size_of(x) >= max(2, finding.total) and x.shape != finding.shape for x in args):
        return ""
    position = np.array([np.ravel_multi_index(index, finding.shape) if index else 0])
    values = {name: widen(sample(x, position)).item() for name, x in alike}
    return ", ".join(f"{name}={x:{'d' if isinstance(x, int) else '.9g'}}" for name, x in values.items())


def _short(value: Any) -> str:
    text = " ".join(repr(value).split())
    return text if len(text) <= 60 else text[:57] + "..."


def failure_message(operator: str, findings: Sequence[Finding], context: Mapping[str, str]) -> str:
    """`context` holds more lines, by label. "inputs" and "where" go with the first finding."""
    lines = []
    for finding in findings:
        circumstance = f", {finding.circumstance}" if finding.circumstance else ""
        lines.append(f"{operator}: {finding.subject} {finding.complaint}{circumstance}.")
        own = context if finding is findings[0] else {}
        rows = {"inputs": own.get("inputs", ""), "worst": _worst(finding), "where": own.get("where", "")}
        lines.extend(_rows(rows | {"pattern": finding.pattern, "advice": finding.remedy}))
    shared = {label: text for label, text in context.items() if label not in ("inputs", "where")}
    return "\n".join([*lines, *_rows(shared)])


def _rows(rows: Mapping[str, str]) -> list[str]:
    return [f"  {label:<8} {text}".replace("\n", "\n" + " " * 11) for label, text in rows.items() if text]


def _worst(finding: Finding) -> str:
    if finding.index is None:
        return ""
    actual, expected = finding.actual, finding.expected
    error = abs(actual - expected)
    where = f"{list(finding.index)} is" if finding.index else "it is"
    if not isinstance(actual, float | complex) and not isinstance(expected, float | complex):
        return f"{where} {actual} but should be {expected}"
    # Enough digits to show the difference.
    digits = next((n for n in range(5, 17) if f"{actual:.{n - 1}g}" != f"{expected:.{n - 1}g}"), 17)
    values = f"{where} {actual:.{digits}g} but should be {expected:.{digits}g}"
    if not math.isfinite(error):
        return values
    if finding.ulp and max(error, finding.limit) < 1e4 * finding.ulp:
        return f"{values}: {error / finding.ulp:.4g} ulp out, {finding.limit / finding.ulp:.3g} allowed"
    return f"{values}: {error:.3g} out, {finding.limit:.3g} allowed"


def rerun_command(unittest_id: str | None) -> str:
    if not settings.node_id:
        return f"python -m unittest {shlex.quote(unittest_id)}" if unittest_id else ""
    options = [
        f"--optest-{name}={getattr(settings, name)}"
        for name in ("seed", "fuzz")
        if getattr(settings, name) != getattr(Settings, name)
    ]
    path, separator, test = settings.node_id.partition("::")
    node = os.path.relpath(os.path.join(settings.root, path)) + separator + test
    return shlex.join(["pytest", node, *options, *(["--optest-huge"] if settings.huge else [])])
