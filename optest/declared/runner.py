"""Runs a declaration's cases on one place in one dtype, and reduces the first that fails."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from ..checks.findings import Finding, Unfair
from ..checks.gradient import check_gradients
from ..checks.hazards import device_works
from ..checks.huge import check_huge
from ..checks.output import check_outputs
from ..checks.problem import Problem
from ..errors import Unsupported, UsageError
from ..frameworks import get_framework
from ..inputs.exhaustive import every_value
from ..inputs.plan import planned
from ..inputs.recipes import NONFINITE, EmptyDomain
from ..inputs.shrinking import shrink
from ..inputs.space import Draft
from ..inputs.tensor import OneOf
from ..places import Place, require_place
from ..records import Record, show_progress
from ..registry import get_operator
from ..settings import settings
from ..subject import Registered
from ..verdicts import Outcome, outcome_of
from .cases import Case, Choice, is_storable
from .declaration import Declaration

_PERIOD, _RESULT_ELEMENTS = 251, 2**18


class Attempt(NamedTuple):
    status: str
    """"passed", "failed", "uninformative" or "out of domain"."""
    findings: Sequence[Finding] = ()
    problem: Problem | None = None
    cause: BaseException | None = None


class Runner:
    def __init__(
        self, declaration: Declaration, test: Any, place: Place, dtype: np.dtype, check: str
    ) -> None:
        self.declaration, self.space, self.place, self.dtype = declaration, declaration.space, place, dtype
        self.test, self.cause, self._first_seed = test, None, -1
        self.record = Record(declaration.name, check, place.name, dtype.name)  # type: ignore[arg-type]

    @cached_property
    def finite(self) -> bool:
        """Whether the class, or the registered kernel, takes no NaN or infinity."""
        declaration = self.declaration
        if declaration["op"] is None and not declaration.contract.finite:
            first = next(iter(self.space.tensors.values())).dtype
            fixed = {
                name: value for name, value in self.space.attrs.items() if name not in self.space.sampled
            }
            operator = get_operator(declaration["op_type"])
            return operator.kernel(self.place, self.dtype if first is None else first, fixed).contract.finite
        return declaration.contract.finite

    def require_runnable(self, check: str) -> None:
        if check.endswith("grad") and (reason := self.declaration.no_gradient_reason(self.dtype)):
            raise Unsupported(reason)
        if self.declaration["op"] is None:
            require_place(self.place)
        elif self.place.index >= len(get_framework(self.declaration["framework"]).devices(self.place.name)):
            raise Unsupported(f"Place {self.place} does not exist on this machine.")

    def planned(self, check: str, seed: int) -> Outcome:
        self.require_runnable(check)
        few_shapes = get_framework(self.declaration["framework"]).compiles_each_shape
        drafts = planned(self.space, self.dtype, seed, check != "output", self.finite, few_shapes)
        self._first_seed = drafts[0].seed
        oversized: list[Mapping[str, int]] = []
        for done, draft in enumerate(drafts):
            show_progress(f"{check} cases", done, len(drafts))
            if any(all(draft.sizes[name] >= size for name, size in big.items()) for big in oversized):
                self.record.note(
                    f"Larger sizes were left out once the outputs passed {_RESULT_ELEMENTS:,} elements."
                )
                continue
            attempt = self.count(self.attempt_draft(draft, check))
            if attempt.findings:
                return self.reduced(draft, check, attempt)
            if (
                attempt.problem
                and done
                and attempt.problem.result_size > max(_RESULT_ELEMENTS, 8 * self.space.elements(draft))
            ):
                oversized.append(
                    {name: size for name, size in draft.sizes.items() if size > 64} or draft.sizes
                )
        if check == "output" and self.declaration["exhaustive"] and self.dtype.itemsize <= 2:
            case = self.case(drafts[0], check)
            (values,) = every_value(list(case.inputs.values()))
            case = replace(case, inputs=dict.fromkeys(case.inputs, self._in_domain(np.asarray(values))))
            if (attempt := self.count(self.attempt(case, exhaustive=True))).findings:
                return self.reported(case, attempt, {"values": "every value of the dtype"})
        return self.conclusion()

    def _in_domain(self, values: np.ndarray) -> np.ndarray:
        (tensor,) = self.space.tensors.values()
        with np.errstate(invalid="ignore"):
            wide = values.astype(float)
            keep = np.isfinite(wide) | (not self.finite)
            for bound, inside in ((tensor.low, np.greater_equal), (tensor.high, np.less_equal)):
                keep &= inside(wide, bound) if isinstance(bound, int | float) else True
        # As one row, for an input of several axes.
        return values[keep].reshape((1,) * (len(tensor.dims) - 1) + (-1,))

    def huge(self, seed: int) -> Outcome:
        self.require_runnable("output")
        first = next(iter(self.space.tensors.values()))
        name = next((dim for dim in first.dims if dim in self.space.free), None)
        if name is None:
            raise UsageError("huge = True needs a named size in the first input, to grow along.")
        base = planned(self.space, self.dtype, seed, False, True)[0]
        period = self.space.free[name].nearest(_PERIOD)
        problem = self.problem(self.case(replace(base, sizes={**base.sizes, name: period}), "output"))
        axes = [t.dims.index(name) if name in t.dims else None for t in self.space.tensors.values()]
        return outcome_of(problem, check_huge(problem, axes), settings.seed)

    def count(self, attempt: Attempt) -> Attempt:
        if not attempt.findings:
            self.record.cases[attempt.status] = self.record.cases.get(attempt.status, 0) + 1
        self.cause = self.cause or attempt.cause  # type: ignore[assignment]
        return attempt

    def conclusion(self) -> Outcome:
        if not self.record.cases.get("passed"):
            if self.cause:
                self.cause.add_note(
                    "The reference raised on every case. "
                    "It gets NumPy arrays, unless you declare reference_framework."
                )
                raise self.cause
            counts = ", ".join(f"{number} {status}" for status, number in self.record.cases.items())
            raise UsageError(
                f"No generated case could be judged ({counts}): give each Tensor its low= and high=."
            )
        return Outcome([])

    def case(self, draft: Draft, check: str) -> Case:
        return Case(*self.space.realise(draft, self.dtype), check, draft.seed)

    def problem(self, case: Case) -> Problem:
        subject = self.declaration.subject(self.test, case.check)
        problem = self.declaration.problem(
            subject, case.inputs, case.attrs, self.place, self.record, case.seed
        )
        problem.generated = True
        problem.degenerate = any(
            size <= 2 and dim in self.space.free
            for name, tensor in self.space.tensors.items()
            if not tensor.broadcast
            for size, dim in zip(case.inputs[name].shape, tensor.dims, strict=False)
        )
        return problem

    def attempt_draft(self, draft: Draft, check: str) -> Attempt:
        if self.space.elements(draft) < 0:
            return Attempt("out of domain")
        try:
            return self.attempt(self.case(draft, check), draft)
        except EmptyDomain:
            return Attempt("out of domain")

    def attempt(self, case: Case, draft: Draft | None = None, exhaustive: bool = False) -> Attempt:
        used = self.record.tolerance_used
        try:
            with warnings.catch_warnings():
                # Empty and overflowing cases make right code warn.
                warnings.simplefilter("ignore")
                problem = self._problem_in_domain(case)
                problem.redraw = self._redraw(problem, draft) if draft else None
                problem.exhaustive, problem.typical = exhaustive, self._is_typical(draft)
                if case.check == "output":
                    findings = check_outputs(problem)
                else:
                    order = 1 if case.check == "grad" else 2
                    findings = check_gradients(problem, _wanted(problem, case.seed), order)
        except Unfair as unfair:
            self.record.tolerance_used = used
            return Attempt(str(unfair), cause=unfair.__cause__)
        return Attempt("failed" if findings else "passed", findings, problem)

    def _is_typical(self, draft: Draft | None) -> bool:
        """The first planned case, and what it is reduced to."""
        return draft is not None and not draft.recipes and draft.seed == self._first_seed

    def _problem_in_domain(self, case: Case) -> Problem:
        try:
            return self.problem(case)
        except ValueError as error:
            if isinstance(self.declaration.subject(self.test, case.check), Registered):
                raise Unfair("out of domain") from error  # The operator's inference refuses it.
            raise

    def _redraw(self, problem: Problem, draft: Draft) -> Callable[[], list[np.ndarray | None]]:
        seeds = count(draft.seed + 2, 2)  # The seed's parity is part of the shapes.
        recipes = {name: recipe for name, recipe in draft.recipes.items() if recipe not in NONFINITE}

        def redraw() -> list[np.ndarray | None]:
            arrays = iter(
                self.space.realise(replace(draft, recipes=recipes, seed=next(seeds)), self.dtype)[0].values()
            )
            return [None if arg is None else next(arrays) for arg in problem.args]

        return redraw

    def reduced(self, draft: Draft, check: str, failure: Attempt) -> Outcome:
        first, failures = failure.findings[0], {repr(draft): failure}
        nearby: list[str] = []

        def fails(other: Draft) -> bool | None:
            attempt = self.attempt_draft(other, check)
            if not attempt.findings:
                return False if attempt.status == "passed" else None
            failures[repr(other)] = attempt
            return (attempt.findings[0].kind, attempt.findings[0].hazard) == (
                first.kind,
                first.hazard,
            ) or None

        assert failure.problem
        if device_works(failure.problem.kernel):
            draft, nearby = shrink(self.space, draft, fails)
        values = "; ".join(
            f"{name}: {recipe}" for name, recipe in draft.recipes.items() if recipe != "normal"
        )
        context = {"values": values, "nearby": "; ".join(nearby), "advice": self._advice(draft, first)}
        return self.reported(self.case(draft, check), failures[repr(draft)], context)

    def _advice(self, draft: Draft, finding: Finding) -> str:
        if set(draft.recipes.values()) & set(NONFINITE):
            return "If the kernel need not handle NaN and infinities, declare Contract(finite=True)."
        if finding.kind == "exception" and 0 in draft.sizes.values():
            name = next(name for name, size in draft.sizes.items() if not size)
            return f"If it need not take empty arrays, declare sizes = {{{name!r}: Size(low=1)}}."
        if finding.kind == "exception" and not self.record.cases and self.declaration["op"] is not None:
            return (
                f"It was given {self.declaration['framework']} arrays on {self.place}. "
                "If it takes others, declare framework and places."
            )
        return ""

    def reported(self, case: Case, attempt: Attempt, context: Mapping[str, str]) -> Outcome:
        assert attempt.problem
        case, name, path = replace(case, attrs=self._stored(case.attrs)), self.declaration.cls.__name__, None
        saved = "The case could not be saved."
        with suppress(OSError):
            path = case.save_in(settings.case_dir, f"{name}-{case.check}-{self.dtype}")
            saved = os.path.relpath(path)
        test = (
            f"import numpy as np\nimport optest\n\ndef test_{case.check}_case():\n"
            f"    case = {case.source(path)}\n    {name}.replay(case, place={str(self.place)!r})"
        )
        findings, shared = outcome_of(attempt.problem, attempt.findings, settings.seed)
        return Outcome(findings, {**shared, **context, "saved": saved, "paste": test})

    def _stored(self, attrs: Mapping[str, Any]) -> dict[str, Any]:
        stored = {}
        for name, value in attrs.items():
            rule = self.space.attrs[name]
            if is_storable(value):
                stored[name] = value
            elif isinstance(rule, OneOf):
                stored[name] = Choice([option is value for option in rule.values].index(True))
        return stored

    def restored(self, case: Case) -> Case:
        attrs = {**self.space.attrs, **case.attrs}
        for name, value in attrs.items():
            if isinstance(value, Choice):
                attrs[name] = self.space.attrs[name].values[value.index]
            elif name in self.space.sampled and name not in case.attrs:
                raise UsageError(f"The case needs a value for the sampled attribute {name!r}.")
        return replace(case, attrs=attrs)


def _wanted(problem: Problem, seed: int) -> list[int]:
    """Now and then only one gradient, since a backward may take another path for that."""
    every = problem.differentiable()
    return [every[seed // 16 % len(every)]] if every and seed % 16 >= 14 else every
