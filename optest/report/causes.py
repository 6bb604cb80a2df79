"""Which failures are one bug, met again in another dtype, check or size."""

import math
import re
from collections.abc import Hashable, Iterable

from .digest import first_line, group
from .model import Check, Outcome

_FIGURE = re.compile(r"\b(?:b?float|u?int|complex)\d+\w*|\d[\d,]*(?:\.\d+)?(?:e[-+]?\d+)?")
_INPUTS = re.compile(r"^ +inputs +(.*)", re.MULTILINE)
_SHAPE = re.compile(r"\w\[([\d, ]*)\]")


def by_cause(tests: Iterable[Outcome]) -> list[list[Outcome]]:
    """The failed tests, in groups that each start with their smallest case."""
    failed = [test for test in tests if test.status == "failed"]
    return [sorted(alike, key=_simplicity) for alike in group(failed, _cause).values()]


def failed_checks(test: Outcome) -> list[Check]:
    """Without those that only stand in for a test that ended before its check did."""
    return [check for check in test.checks if check.status == "failed" and check.count]


def headline(test: Outcome) -> str:
    return first_line(test.message).removeprefix("optest.KernelError: ")


def without_figures(text: str) -> str:
    return _FIGURE.sub("#", text)


def _cause(test: Outcome) -> Hashable:
    kernels = {(check.operator, check.subject.where) for check in test.checks if check.status == "failed"}
    if not kernels:
        return id(test)
    file, *names = test.id.partition("[")[0].split("::")
    # The classes of a file share their operators. Each function may have a `kernel` or a lambda of its own.
    shares_operator = len(names) > 1 and all(operator.isidentifier() for operator, _ in kernels)
    owner = file if shares_operator else (file, *names[:1])
    return owner, frozenset(kernels), test.cause or (without_figures(headline(test)), test.raised_at)


def _simplicity(test: Outcome) -> tuple[float, bool]:
    """Of two cases of one size, a fuzz test's comes second: its name does not say what was checked."""
    return _input_elements(test), any(check.check == "fuzz" for check in test.checks)


def _input_elements(test: Outcome) -> float:
    """From the message, the one place where every version of the format has the case's shapes."""
    inputs = _INPUTS.search(test.message)
    shapes = [re.findall(r"\d{1,18}", shape) for shape in _SHAPE.findall(inputs[1] if inputs else "")]
    return sum(math.prod(map(int, shape)) for shape in shapes) if shapes else math.inf
