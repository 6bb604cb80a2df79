import json
import re
import textwrap
import unittest
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import find, given, settings, strategies as st

import optest
from optest import Between, KernelError, OneOf, OpTest, Size, Tensor, UsageError, strategies
from optest.numerics.arrays import same_bits
from optest.numerics.dtypes import DTYPES

from .declaring import call, declare, failure
from .toys import in_wide


def drops_tail(x, **attrs):
    return x[:, :32].sum(-1)


def row_sum(x, **attrs):
    return x.sum(-1)


ROWS = {"x": Tensor("rows", "cols")}


def test_one_test_for_each_check_dtype_and_place():
    parent = declare(np.sin, np.sin, ROWS, dtypes=["float32", "bfloat16"], framework="cupy")
    names = unittest.defaultTestLoader.getTestCaseNames
    assert names(parent) == [
        f"test_{c}[cuda-{d}]" for c in ("fuzz", "grad", "output") for d in ("bfloat16", "float32")
    ]
    child = type("Child", (parent,), {"dtypes": ["float16"], "framework": "numpy", "order": 2})
    assert names(child) == [f"test_{c}[cpu-float16]" for c in ("double_grad", "fuzz", "grad", "output")]


def test_forward_only_class_says_so():
    with pytest.raises(unittest.SkipTest, match="forward-only"):
        call(declare(np.sin, np.sin, ROWS), "test_grad[cpu-float32]")


@pytest.mark.parametrize("test", ["test_output[cpu-float32]", "test_fuzz[cpu-float32]"])
def test_generated_inputs_obey_the_declaration(test):
    seen = []

    def op(table, index, gate, bias, mode, eps, width):
        assert table.shape[1] % 8 == 0 and table.shape[1] == 2 * gate.shape[0] == width
        assert index.dtype == np.int32 and np.all((index >= 0) & (index < len(table)))
        assert np.all((gate >= 0.1) & (gate <= 0.7)) and 1e-6 <= eps <= 1e-2
        seen.append((mode, bias.shape == (len(index), width)))
        return table[index] + bias

    inputs = {
        "table": Tensor("vocab", "dim"),
        "index": Tensor("n", low=0, high="vocab", dtype="int32"),
        "gate": Tensor("half", low=0.1, high=0.7),
        "bias": Tensor("n", "dim", broadcast=True),
    }
    sizes = {"dim": Size(8, 256, multiple_of=8), "half": lambda dim: dim // 2}
    attrs = {"mode": OneOf("a", "b"), "eps": Between(1e-6, 1e-2), "width": lambda dim: dim}
    call(declare(op, lambda t, i, g, b, **attrs: t[i] + b, inputs, sizes=sizes, attrs=attrs), test)
    assert {mode for mode, _ in seen} == {"a", "b"} and {full for _, full in seen} == {True, False}


def test_unfair_cases_are_counted(monkeypatch):
    records = []
    monkeypatch.setattr("optest.api.boundary.publish", records.append)
    call(declare(in_wide(np.log), np.log, ROWS))
    assert records[0].cases["passed"] > 50 and records[0].cases["out of domain"] > 0


def test_a_reference_that_always_raises_is_no_pass():
    with pytest.raises(ZeroDivisionError):
        call(declare(np.sin, lambda x: 1 / 0, ROWS))


@pytest.mark.parametrize("test", ["test_output[cpu-float32]", "test_fuzz[cpu-float32]"])
def test_failure_is_reduced_and_names_a_neighbour(test):
    message = failure(declare(drops_tail, row_sum, ROWS), test)
    assert "x float32[1, 33]" in message and "cols=32 passes, cols=33 fails" in message


@pytest.mark.parametrize("cols", [3, 33])
def test_failure_can_be_pasted_and_replayed(cols):
    attrs = {"note": "it's\n'''", "limit": (np.inf, [1]), "function": OneOf(np.sin, np.cos)}
    members = {"attrs": attrs, "dtypes": ["bfloat16"]}
    wrong = declare(in_wide(lambda x, **attrs: x[:, 1:].sum(-1)), row_sum, {"x": Tensor(1, cols)}, **members)
    right = declare(in_wide(row_sum), row_sum, wrong.inputs, **members)
    message = failure(wrong, "test_output[cpu-bfloat16]")
    path = re.search(r"saved +(.*)", message)[1]
    assert right.replay(path).status == "passed"
    with pytest.raises(KernelError):
        wrong.replay(optest.load_case(path), place="cpu")
    with pytest.raises(KernelError, match=rf"bfloat16\[1, {cols}\]"):
        if cols == 33:
            exec(re.search(r"\n  replay +(.*)", message)[1], {"TestToy": wrong})
        else:
            source = textwrap.dedent(" " * 11 + re.search(r"paste +(.*)\n  rerun", message, re.S)[1])
            exec(source, scope := {"TestToy": wrong})
            scope["test_output_case"]()


@given(st.data())
@settings(max_examples=60)
def test_saved_cases_keep_every_bit(tmp_path_factory, data):
    dtype, shape = (
        data.draw(strategies.dtypes([d for d in DTYPES if d != "bool"])),
        data.draw(strategies.shapes(max_elements=9)),
    )
    size = int(np.prod(shape)) * dtype.itemsize
    x = np.frombuffer(data.draw(st.binary(min_size=size, max_size=size)), dtype).reshape(shape)
    attrs = {"a": (1, [2.5, None, "é"]), "b": -np.inf}
    path = optest.Case({"../x": x}, attrs, "grad", 7).save(tmp_path_factory.getbasetemp() / "bits.optest")
    case = optest.load_case(path)
    assert same_bits(case.inputs["../x"], x) and (case.attrs, case.check, case.seed) == (attrs, "grad", 7)


VERSION_1 = Path(__file__).with_name("version_1.optest")


def test_case_of_format_1_opens():
    case = optest.load_case(VERSION_1)
    assert case.inputs["x"].dtype.name == "bfloat16" and case.inputs["index"].tolist() == [2, 0]
    assert case.inputs["x"].view(np.uint16).tolist() == [[0x3F80, 0x8000], [0x7FC1, 0x0001]]
    assert case.attrs == {"axes": (0, [1]), "limit": np.inf, "mode": optest.Choice(1)}
    assert (case.check, case.seed) == ("grad", 5)


def test_damaged_and_foreign_files_get_a_clear_error(tmp_path):
    data, path = VERSION_1.read_bytes(), tmp_path / "case.optest"
    flipped = data.replace(b"\xc1\x7f", b"\xc0\x7f")
    for content in (*(data[:end] for end in range(0, len(data), 37)), flipped, b"not a case"):
        path.write_bytes(content)
        with pytest.raises(UsageError, match="not a saved optest case, or is cut off"):
            optest.load_case(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("case.json", json.dumps({"format": "optest-case", "version": 3}))
    with pytest.raises(UsageError, match="upgrade optest"):
        optest.load_case(path)
    with pytest.raises(UsageError, match="No such file"):
        optest.load_case(tmp_path / "absent")


@pytest.mark.parametrize("faulty", [False, True])
def test_huge_case_is_judged_by_its_period(faulty, monkeypatch):
    monkeypatch.setattr("optest.checks.huge.ELEMENTS", 2**20)
    monkeypatch.setattr("optest.results.settings.settings.huge", True)

    def op(x, w):
        result = x * w
        result.reshape(-1)[2**20 - 5 :] *= not faulty
        return result

    cls = declare(op, np.multiply, ROWS | {"w": Tensor("cols")}, huge=True)
    if faulty:
        assert "in the stretch from index 28,112 of axis 0" in failure(cls, "test_huge[cpu-float32]")
    else:
        call(cls, "test_huge[cpu-float32]")


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"dtypes": ["bf16"]}, "Did you mean 'bfloat16'"),
        ({"dtypes": "float32"}, "must be a list"),
        ({"dtype": ["float32"]}, "Did you mean 'dtypes'"),
        ({"backwards": np.cos}, "Did you mean 'backward'"),
        ({"framework": "pytorch"}, "Did you mean 'torch'"),
        ({"places": ["cuda"]}, "numpy has no place 'cuda'"),
        ({"sizes": {"col": Size(1)}}, "Did you mean 'cols'"),
        ({"inputs": {"x": (3, 4)}}, "must be a dict of Tensor"),
        ({"inputs": {"x": Tensor(2**20, 2**20)}}, "over the limit"),
        ({"reference": None}, r"write def reference\(self, x\)"),
        ({"reference": lambda x: x.astype("f4")}, "returned float32"),
        ({"op": lambda x, y: x}, "cannot be called"),
    ],
)
def test_mistakes_are_named(members, message):
    with pytest.raises(UsageError, match=message):
        call(type("TestToy", (OpTest,), {"op": np.sin, "reference": np.sin, "inputs": ROWS, **members}))


class TestStrategies:
    @given(st.data(), strategies.dtypes())
    def test_arrays_keep_their_bounds(self, data, dtype):
        bounds = {} if dtype.kind in "bc" else {"low": 1, "high": 5}
        x = data.draw(strategies.arrays(dtype, (2, 3), **bounds))
        assert (x.dtype, x.shape) == (dtype, (2, 3))
        assert not bounds or np.all((x.astype(float) >= 1) & (x.astype(float) <= 5))

    @pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float32"])
    def test_arrays_shrink_to_small_and_round(self, dtype):
        x = find(strategies.arrays(dtype, strategies.shapes(1, 1, 40)), lambda x: (x.astype(float) > 2).any())
        assert x.astype(float).tolist() == [3.0]

    @given(strategies.broadcastable_shapes(3))
    def test_shapes_broadcast(self, shapes):
        assert len(np.broadcast_shapes(*shapes)) == max(map(len, shapes))

    @given(st.data(), strategies.shapes(max_elements=200))
    def test_layouts_keep_the_values(self, data, shape):
        x = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
        assert same_bits(data.draw(strategies.layouts(shape)).holding(x), x)

    @given(strategies.attrs({"a": OneOf(1, 2), "b": Between(0.5, 1), "c": "fixed"}))
    def test_attrs(self, attrs):
        assert attrs["a"] in (1, 2) and 0.5 <= attrs["b"] <= 1 and attrs["c"] == "fixed"

    def test_cases_shrink(self):
        case = find(
            strategies.cases(declare(drops_tail, row_sum, ROWS)),
            lambda c: c.inputs["x"].size and c.inputs["x"].shape[1] > 32,
        )
        assert case.inputs["x"].shape == (1, 33)
