"""Turns a declared class into its tests."""

from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np

from ...numerics.errors import Unsupported, UsageError
from ...registry.places import Place
from ...results.settings import settings
from ..boundary import Outcome, conclude, entry_point
from .declaration import Declaration, is_declared, looks_declared
from .runner import Runner

CHECKS = ("output", "grad", "double_grad")


def add_tests(cls: Any) -> None:
    for base in cls.__mro__[1:]:
        if vars(base).get("test_declaration") is _incomplete:
            del base.test_declaration  # It has a subclass, so it was meant as a base.
    if not is_declared(cls):
        if looks_declared(cls):
            cls.test_declaration = _incomplete
        return
    # A parent's tests are for its dtypes and places, which may not be this class's.
    for name in dir(cls):
        if name.startswith("test_") and hasattr(getattr(cls, name), "optest_tags"):
            setattr(cls, name, None)
    declaration = Declaration.of(cls)
    cls._declaration = declaration
    checks = CHECKS[: 1 + declaration["order"]]
    kinds = [(kind, None) for kind in (*checks, "fuzz", *(["huge"] if declaration["huge"] else []))]
    for kind, title in [*kinds, *product(checks, declaration["cases"] or ())]:
        for place, dtype in product(declaration.places, declaration.dtypes):
            name = f"test_{kind}[{f'{title}-' if title else ''}{place}-{dtype}]"
            setattr(cls, name, _test(name, declaration.name, kind, title, place, dtype))


@entry_point
def _incomplete(test: Any) -> None:
    raise UsageError(
        f"{type(test).__name__} has no tests. A declared class needs op (or op_type), "
        'and inputs such as {"x": Tensor("n")}, both in the class body.'
    )


def _test(
    name: str, operator: str, kind: str, title: str | None, place: Place, dtype: np.dtype
) -> Callable[[Any], None]:
    check = "output" if kind == "huge" else kind

    @entry_point
    def test(self: Any) -> None:
        self._declaration.require_unchanged(self)
        runner = Runner(self._declaration, self, place, dtype, check)
        conclude(runner.record, lambda: _run(kind, title, runner, self._seed()), self.id())

    test.__name__ = name
    vars(test)["optest_tags"] = {
        "operator": operator,
        "check": check,
        "place": place.name,
        "dtype": dtype.name,
    }
    return test


def _run(kind: str, title: str | None, runner: Runner, seed: int) -> Outcome:
    if title:
        return runner.named(title, kind, seed)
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
