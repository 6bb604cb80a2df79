"""Makes a declared class of each of a library's kernels."""

from fnmatch import fnmatch
from typing import NamedTuple

import numpy as np
import pytest

from optest import Case, KernelError, OpTest

from .operators import OPERATORS

DTYPES = ["float32", "float16", "bfloat16"]


class Fault(NamedTuple):
    """A fault of the library, and the tests that show it."""

    operator: str
    tests: str
    """Patterns, with spaces between, for names such as "grad-cpu-float16"."""
    reason: str
    """The smallest input, as reproduced without optest."""
    rare: bool = False
    """Generated cases meet the fault for some seeds only, so their tests may pass."""
    inputs: dict | None = None
    """Values on which a rare fault of a float16 gradient always shows. They get a test of their own."""


def declare(module, framework, kernels, members=None, faults=()):
    """Add the classes to the globals `module`. `members` has, by operator, what this library changes."""
    for name, kernel in kernels.items():
        body = {"op": kernel, "framework": framework, "dtypes": DTYPES, "__module__": module["__name__"]}
        title = f"Test{name.title().replace('_', '')}"
        module[title] = type(title, (OpTest,), body | OPERATORS[name] | (members or {}).get(name, {}))
        for fault in faults:
            if fault.operator == name:
                _expect(module[title], fault)


def _expect(cls, fault):
    if fault.inputs:
        case = Case(
            {name: np.array(values, "float16") for name, values in fault.inputs.items()}, check="grad"
        )

        @pytest.mark.xfail(reason=fault.reason, raises=KernelError, strict=True)
        def test_known_case(self):
            cls.replay(case, place="cpu")

        cls.test_known_case = test_known_case

    for test in vars(cls).values():
        if not (tags := getattr(test, "optest_tags", None)):
            continue
        # A short fuzz run looks at outputs and gradients, and may or may not come upon the fault.
        fuzzes = tags["check"] == "fuzz"
        names = [
            f"{c}-{tags['place']}-{tags['dtype']}"
            for c in (("output", "grad") if fuzzes else [tags["check"]])
        ]
        if any(fnmatch(name, pattern) for name in names for pattern in fault.tests.split()):
            pytest.mark.xfail(reason=fault.reason, raises=KernelError, strict=not (fuzzes or fault.rare))(
                test
            )
