"""Runs one case of a declared class, in a test that is set up as its own tests are."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from os import PathLike
from typing import Any

import numpy as np

from ...calls.trees import named_leaves
from ...inputs.padding import Padded
from ...numerics.dtypes import as_dtype
from ...numerics.errors import Unsupported, UsageError, unknown_name
from ...registry.places import Place, as_place
from ...results.cases import Case, load_case
from ...results.records import Record
from ..boundary import Outcome, conclude, outcome_of
from ..explicit.seeding import seeded_test
from .declaration import Declaration
from .runner import Runner
from .storing import restored
from .suite import CHECKS, declaration_of


def replay(cls: Any, case: Case | str | PathLike[str], place: Place | str | None) -> Record:
    declaration = declaration_of(cls)
    case = case if isinstance(case, Case) else load_case(case)
    if case.check not in CHECKS:
        raise unknown_name("check", case.check, CHECKS, "A case")
    if not isinstance(case.seed, int | np.integer) or case.seed < 0:
        raise UsageError(f"The case has seed={case.seed!r}: give a whole number, 0 or more.")
    with _set_up(cls) as test:
        where = as_place(place or declaration.places[0])
        runner = Runner(declaration, test, where, _dtype_of(declaration, case), case.check)

        def check() -> Outcome:
            runner.require_runnable(case.check)
            attempt = runner.coverage.count(
                runner.attempt(restored(declaration, case, runner.maker.prepared))
            )
            if attempt.status == "unsupported":
                raise attempt.cause  # type: ignore[misc]
            if attempt.call is None:
                raise Unsupported(f"This case is {attempt.status}, so it says nothing about the kernel.")
            return outcome_of(attempt.call, attempt.findings, case.seed)

        return conclude(runner.record, check)


def _dtype_of(declaration: Declaration, case: Case) -> np.dtype:
    """That of an input which takes the dtype under test, or else of a module's weight, or else any."""
    tensors = declaration.space.tensors
    trees = [*case.inputs.items(), *case.drawn.items()]
    leaves = {name: leaf for whole, tree in trees for name, leaf in named_leaves(whole, tree).items()}
    arrays = {name: leaf.values if isinstance(leaf, Padded) else leaf for name, leaf in leaves.items()}
    names = [name for name, array in arrays.items() if hasattr(array, "dtype")]
    names.sort(key=lambda name: 1 if name not in tensors else 0 if tensors[name].dtype is None else 2)
    return as_dtype(arrays[names[0]].dtype) if names else declaration.dtypes[0]


@contextmanager
def _set_up(cls: Any) -> Iterator[Any]:
    with ExitStack() as stack:
        if not vars(cls).get("_is_running"):
            cls.setUpClass()
            stack.callback(cls.doClassCleanups)
            stack.callback(cls.tearDownClass)
        test = cls()
        stack.enter_context(seeded_test(None))
        stack.callback(test.doCleanups)
        for fixture in _autouse_fixtures(test):
            stack.enter_context(contextmanager(fixture)()) if inspect.isgeneratorfunction(
                fixture
            ) else fixture()
        test.setUp()
        stack.callback(test.tearDown)
        yield test


def _autouse_fixtures(test: Any) -> Iterator[Any]:
    for name in dir(type(test)):
        member = inspect.getattr_static(test, name)
        if getattr(getattr(member, "_fixture_function_marker", None), "autouse", False):
            function = inspect.unwrap(member).__get__(test)
            if inspect.signature(function).parameters:
                raise UsageError(
                    f"replay cannot run the fixture {name}, which needs others. Do its work in setUp."
                )
            yield function
