"""Runs a declaration's cases on one place in one dtype, and reduces the first that fails."""

import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ...calls.call import Call
from ...checks.gradient import check_gradients
from ...checks.hazards.baseline import device_works
from ...checks.huge import check_huge
from ...checks.output import check_outputs
from ...errors import Unsupported, UsageError
from ...frameworks import get_framework
from ...inputs.exhaustive import every_value
from ...inputs.plan import planned
from ...inputs.recipes import NONFINITE, EmptyDomain
from ...inputs.shrinking import shrink
from ...inputs.space import Draft
from ...inputs.tensor import OneOf
from ...numerics.arrays import on_host
from ...registry.operators import get_operator
from ...registry.places import Place, require_place
from ...results.cases import Case, Choice, is_storable
from ...results.findings import Finding, Unfair
from ...results.records import Record, show_progress
from ...settings import settings
from ..boundary import Outcome, outcome_of
from ..builders import Registered
from .declaration import Declaration

_PERIOD, _RESULT_ELEMENTS = 251, 2**18


class Attempt(NamedTuple):
    status: str
    """"passed", "failed", "uninformative" or "out of domain"."""
    findings: Sequence[Finding] = ()
    call: Call | None = None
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
                attempt.call
                and done
                and max(attempt.call.kernel.result_sizes, default=0)
                > max(_RESULT_ELEMENTS, 8 * self.space.elements(draft))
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
            for bound, inside in (
                (tensor.low, np.greater_equal),
                (tensor.high, np.less if values.dtype.kind in "iu" else np.less_equal),
            ):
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
        call = self.call(self.case(replace(base, sizes={**base.sizes, name: period}), "output"))
        axes = [t.dims.index(name) if name in t.dims else None for t in self.space.tensors.values()]
        return outcome_of(call, check_huge(call, axes), settings.seed)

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
        return Case(
            *self.space.realise(draft, self.dtype, self.declaration.filler(self.place)), check, draft.seed
        )

    def call(self, case: Case) -> Call:
        subject = self.declaration.subject(self.test, case.check)
        call = self.declaration.call(subject, case.inputs, case.attrs, self.place, self.record, case.seed)
        return replace(call, generated=True)

    def attempt_draft(self, draft: Draft, check: str) -> Attempt:
        if self.space.elements(draft) < 0:
            return Attempt("out of domain")
        try:
            return self.attempt(self.case(draft, check), draft)
        except EmptyDomain:
            return Attempt("out of domain")

    def attempt(self, case: Case, draft: Draft | None = None, exhaustive: bool = False) -> Attempt:
        before = self.record.tolerance_used, self.record.resolution
        try:
            with warnings.catch_warnings():
                # Empty and overflowing cases make right code warn.
                warnings.simplefilter("ignore")
                call = replace(self._call_in_domain(case), exhaustive=exhaustive)
                if case.check == "output":
                    findings = check_outputs(call)
                else:
                    order = 1 if case.check == "grad" else 2
                    findings = check_gradients(call, _wanted(call, case.seed), order)
            # At an extreme scale, a tolerance that suits ordinary values may accept anything.
            if findings and findings[0].kind == "tolerance" and draft and not self._is_typical(draft):
                raise Unfair("uninformative")
        except Unfair as unfair:
            self.record.tolerance_used, self.record.resolution = before
            return Attempt(str(unfair), cause=unfair.__cause__)
        return Attempt("failed" if findings else "passed", findings, call)

    def _is_typical(self, draft: Draft) -> bool:
        """The first planned case, and what it is reduced to."""
        return not draft.recipes and draft.seed == self._first_seed

    def _call_in_domain(self, case: Case) -> Call:
        try:
            return self.call(case)
        except ValueError as error:
            if isinstance(self.declaration.subject(self.test, case.check), Registered):
                raise Unfair("out of domain") from error  # The operator's inference refuses it.
            raise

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

        assert failure.call
        if device_works(failure.call.kernel):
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
        assert attempt.call
        inputs = {name: on_host(x) for name, x in case.inputs.items()}
        case, name, path = (
            replace(case, inputs=inputs, attrs=self._stored(case.attrs)),
            self.declaration.cls.__name__,
            None,
        )
        saved = "The case could not be saved."
        with suppress(OSError):
            path = case.save_in(settings.case_dir, f"{name}-{case.check}-{self.dtype}")
            saved = os.path.relpath(path)
        test = (
            f"import numpy as np\nimport optest\n\ndef test_{case.check}_case():\n"
            f"    case = {case.source(path)}\n    {name}.replay(case, place={str(self.place)!r})"
        )
        findings, shared = outcome_of(attempt.call, attempt.findings, settings.seed)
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


def _wanted(call: Call, seed: int) -> list[int]:
    """Now and then only one gradient, since a backward may take another path for that."""
    every = call.differentiable()
    return [every[seed // 16 % len(every)]] if every and seed % 16 >= 14 else every
