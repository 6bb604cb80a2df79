"""Turns a declared class into its tests."""

from collections.abc import Callable
from os import PathLike
from typing import Any

import numpy as np

from ...errors import Unsupported, UsageError, unknown_name
from ...registry.places import Place, as_place
from ...results.cases import Case, load_case
from ...results.records import Record
from ...settings import settings
from ..boundary import Outcome, conclude, entry_point, outcome_of
from .declaration import Declaration, is_declared, looks_declared
from .runner import Runner

_CHECKS = ("output", "grad", "double_grad")


def add_tests(cls: Any) -> None:
    for base in cls.__mro__[1:]:
        if vars(base).get("test_declaration") is _incomplete:
            del base.test_declaration  # It has a subclass, so it was meant as a base.
    if not is_declared(cls):
        if not any(name.startswith("test") for name in dir(cls)) and looks_declared(cls):
            cls.test_declaration = _incomplete
        return
    # A parent's tests are for its dtypes and places, which may not be this class's.
    for name in dir(cls):
        if name.startswith("test_") and hasattr(getattr(cls, name), "optest_tags"):
            setattr(cls, name, None)
    declaration = Declaration.of(cls)
    cls._declaration = declaration
    for kind in [*_CHECKS[: 1 + declaration["order"]], "fuzz", *(["huge"] if declaration["huge"] else [])]:
        for place in declaration.places:
            for dtype in declaration.dtypes:
                name = f"test_{kind}[{place}-{dtype}]"
                setattr(cls, name, _test(name, declaration.name, kind, place, dtype))


@entry_point
def _incomplete(test: Any) -> None:
    raise UsageError(
        f"{type(test).__name__} has no tests. A declared class needs op (or op_type), "
        'and inputs such as {"x": Tensor("n")}, both in the class body.'
    )


def _test(name: str, operator: str, kind: str, place: Place, dtype: np.dtype) -> Callable[[Any], None]:
    check = "output" if kind == "huge" else kind

    @entry_point
    def test(self: Any) -> None:
        runner = Runner(self._declaration, self, place, dtype, check)
        conclude(runner.record, lambda: _run(kind, runner, self._seed()), self.id())

    test.__name__ = name
    vars(test)["optest_tags"] = {
        "operator": operator,
        "check": check,
        "place": place.name,
        "dtype": dtype.name,
    }
    return test


def _run(kind: str, runner: Runner, seed: int) -> Outcome:
    if kind == "fuzz":
        from .fuzzing import fuzz

        return fuzz(runner, seed)
    if kind == "huge" and not settings.huge:
        raise Unsupported("Cases past 2^31 elements run only with --optest-huge.")
    return runner.huge(seed) if kind == "huge" else runner.planned(kind, seed)


def declaration_of(cls: Any) -> Declaration:
    if not hasattr(cls, "_declaration"):
        raise UsageError(f"{cls!r} is not a declared OpTest class: it needs op, and inputs made of Tensor.")
    return cls._declaration


def replay(cls: Any, case: Case | str | PathLike[str], place: Place | str | None) -> Record:
    declaration = declaration_of(cls)
    case = case if isinstance(case, Case) else load_case(case)
    tensors = declaration.space.tensors
    if set(case.inputs) != set(tensors):
        raise UsageError(
            f"The case has the inputs {list(case.inputs)}, but {cls.__name__} takes {list(tensors)}."
        )
    if case.check not in _CHECKS:
        raise unknown_name("check", case.check, _CHECKS, "A case")
    inputs = {name: np.asarray(case.inputs[name]) for name in tensors}
    dtype = inputs[next((name for name, t in tensors.items() if t.dtype is None), next(iter(tensors)))].dtype
    test = cls()
    test.setUp()
    runner = Runner(declaration, test, as_place(place or declaration.places[0]), dtype, case.check)
    ordered = Case(inputs, case.attrs, case.check, case.seed)

    def check() -> Outcome:
        runner.require_runnable(ordered.check)
        attempt = runner.count(runner.attempt(runner.restored(ordered)))
        if attempt.call is None:
            raise Unsupported(f"This case is {attempt.status}, so it says nothing about the kernel.")
        return outcome_of(attempt.call, attempt.findings, ordered.seed)

    try:
        return conclude(runner.record, check)
    finally:
        test.tearDown()
        test.doCleanups()
