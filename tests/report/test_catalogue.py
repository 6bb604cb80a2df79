"""The table of operators."""

import subprocess
import sys
from pathlib import Path

import numpy as np

from optest import REQUIRED, Contract, Slot
from optest.registry.operators import Kernel, Operator
from optest.report.catalogue import render_catalogue

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"


def test_the_manuals_table_is_current(tmp_path):
    # In a new process, because other tests register operators in this one.
    command = [sys.executable, "-m", "optest.plugin", "operators"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert PAGE.read_text() == printed, "Run: python -m optest.plugin operators > docs/operators.md"


def test_a_vendors_operator_is_listed_with_its_limits_and_its_names_as_text():
    half, whole = np.dtype("float16"), np.dtype("int32")
    kernel = Kernel("npu", "<nn>", (whole, half), abs, abs, None, {half: (2, 1)}, {}, Contract(finite=True))
    slots = (Slot("X", optional=True, many=True),), (Slot("Out"),)
    operator = Operator("a|`b`", *slots, {"k": REQUIRED, "mode": "up"}, abs, None, [kernel])
    lines = render_catalogue([operator]).splitlines()
    name = r"| `` a\|`b` `` |"
    assert [line.removeprefix(name) for line in lines if line.startswith(name)] == [
        r" npu (\<nn>) | O G: float16; O: int32 | float16: version 2.1 or later; Contract(finite=True) |",
        " `X` (optional, a list) | `Out` | `k`, `mode='up'` |",
    ]
