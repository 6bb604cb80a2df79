"""Runs a declaration's cases on one place in one dtype."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any
from unittest import SkipTest

import numpy as np

from ...calls.call import Call
from ...checks.gradient import check_gradients, gradients_to_check
from ...checks.hazards.baseline import device_works
from ...checks.huge import check_huge
from ...checks.output import check_outputs
from ...frameworks import get_framework, require_device
from ...frameworks.compilers import configured, is_compiled, last_tuned, triton_launches
from ...inputs.exhaustive import every_value
from ...inputs.plan import named_case, planned
from ...inputs.recipes import EmptyDomain
from ...inputs.space import Draft
from ...numerics.arrays import dtype_of
from ...numerics.errors import Unsupported, UsageError
from ...registry.operators import get_operator
from ...registry.places import Place, require_place
from ...results.cases import Case
from ...results.findings import Unfair
from ...results.records import Record, show_progress
from ...results.settings import settings
from ..arguments import Arguments
from ..boundary import Outcome, outcome_of
from .attributes import DEFAULTS
from .coverage import Attempt, Coverage, unjudged_value
from .declaration import Declaration
from .launch_limits import long_drafts
from .making import UNBUILT, Maker
from .reducing import reduced
from .signatures import laid_out
from .storing import saved_lines

_PERIOD, _RESULT_ELEMENTS = 251, 2**18


def _breadth(draft: Draft) -> tuple[bool, list[int]]:
    """Greatest for the case with ordinary values whose shortest axis is longest."""
    return not draft.recipes, sorted(draft.sizes.values())


class Runner:
    def __init__(
        self, declaration: Declaration, test: Any, place: Place, dtype: np.dtype, check: str
    ) -> None:
        self.declaration, self.space, self.place, self.dtype = declaration, declaration.space, place, dtype
        self.maker, self._first_seed = Maker(declaration, test, place, dtype), -1
        self.record = Record(declaration.name, check, place.name, dtype.name)  # type: ignore[arg-type]
        self.coverage = Coverage(self.space, self.record)
        self.few_shapes = False
        """Whether the kernel is compiled for each new shape. Its first case shows that."""
        self._tunes = True
        self._named: Mapping[str, Any] = {}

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
        # An infinite score is no distribution, and a GPU's assertion would end its context.
        return declaration.contract.finite or bool(declaration["chances"] and not declaration["draws"])

    def require_runnable(self, check: str) -> None:
        if check.endswith("grad") and (reason := self.declaration.no_gradient_reason(self.dtype)):
            raise Unsupported(reason)
        if self.declaration["op"] is None:
            require_place(self.place)
        else:
            require_device(get_framework(self.declaration.framework), self.maker.device)

    def typical(self, seed: int) -> Draft:
        draft = next(planned(self.space, self.dtype, seed, False, True))
        self._first_seed = draft.seed
        return draft

    def first(self, check: str, seed: int) -> Outcome | None:
        """Run the typical case, as the user's own first call would be. None if it does not fail."""
        draft = self.typical(seed)
        with triton_launches() as launched:
            attempt = self.tried(draft, check)
        self._require_sound(attempt)
        compiles = get_framework(self.declaration.framework).compiles_each_shape
        self.few_shapes = compiles or bool(launched) or is_compiled(self.declaration["op"])
        # From here on an autotuner keeps its choice: timing it on every shape would take minutes.
        self._tunes = not launched
        return self.reduced(draft, check, attempt) if attempt.findings else None

    def _require_sound(self, typical: Attempt) -> None:
        """A registered operator's own inference may refuse any sizes, so its first case need not suit it."""
        if typical.status == "out of domain" and typical.cause and self.declaration["op"] is not None:
            typical.cause.add_note(
                "It was raised on ordinary values, so no verdict could be trusted. A reference and prepare "
                "get NumPy arrays, unless you declare reference_framework. "
                "Declare any sizes and domain that they need."
            )
            raise typical.cause
        given = [dtype_of(x) for x in typical.call.args if x is not None] if typical.call else [self.dtype]
        drawn = [
            self.dtype if tensor.dtype is None else tensor.dtype for tensor in self.space.tensors.values()
        ]
        if self.declaration["dtypes"] is not DEFAULTS["dtypes"] and self.dtype not in (*given, *drawn):
            raise UsageError(
                f"No input takes {self.dtype}, so this test would not run in it. Leave dtype= out of the "
                "Tensors that should, or take it out of dtypes."
            )

    def planned(self, check: str, seed: int) -> Outcome:
        self.require_runnable(check)
        if failure := self.first(check, seed):
            return failure
        _, *drafts = planned(self.space, self.dtype, seed, check != "output", self.finite, self.few_shapes)
        oversized: list[Mapping[str, int]] = []
        broadest = max(drafts, key=_breadth, default=None)
        for done, draft in enumerate(drafts):
            show_progress(f"{check} cases", done, len(drafts))
            if any(all(draft.sizes[name] >= size for name, size in big.items()) for big in oversized):
                self.record.note(
                    f"Larger sizes were left out once the outputs passed {_RESULT_ELEMENTS:,} elements."
                )
                continue
            with self._measuring() if draft is broadest and not draft.recipes else nullcontext():
                attempt = self.tried(draft, check)
            if attempt.findings:
                return self.reduced(draft, check, attempt)
            most = max(_RESULT_ELEMENTS, 8 * self.space.elements(draft))
            if attempt.call and max(attempt.call.kernel.result_sizes, default=0) > most:
                oversized.append(
                    {name: size for name, size in draft.sizes.items() if size > 64} or draft.sizes
                )
        if check == "output" and self.declaration["exhaustive"] and self.dtype.itemsize <= 2:
            case = self.maker.case(self.typical(seed), check)
            (values,) = every_value([case.inputs[name] for name in self.space.tensors])
            inputs = dict.fromkeys(self.space.tensors, self._in_domain(np.asarray(values)))
            case = replace(case, inputs={**case.inputs, **inputs})
            if (attempt := self.coverage.count(self.attempt(case, exhaustive=True))).findings:
                return self.reported(case, attempt, {"values": "every value of the dtype"})
        if failure := self._with_every_listed(check, seed) or self._past_launch_limits(check, seed):
            return failure
        return self.conclusion()

    @contextmanager
    def _measuring(self) -> Iterator[None]:
        """Take `tolerance_used` from this case. That of the first, small one can double with the seed."""
        record = self.record
        used, resolution = record.tolerance_used, record.resolution
        # A bound of the user's is used by every case. Rounding is measured while there is no resolution.
        if all(self.declaration[name] is None for name in ("rtol", "atol", "max_ulp")):
            record.tolerance_used, record.resolution = 0.0, None
        yield
        record.count(record.tolerance_used or used, [], resolution)

    def _with_every_listed(self, check: str, seed: int) -> Outcome | None:
        """The plan leaves large cases out, but not one that the class asks for."""
        for name, value in self.coverage.unjudged() if self.record.cases.get("passed") else ():
            for draft in self.coverage.drafts_with(name, value, self.typical(seed)):
                if (attempt := self.tried(draft, check)).findings:
                    return self.reduced(draft, check, attempt)
                if attempt.status in ("passed", "unsupported"):
                    break
            else:
                raise unjudged_value(name, value, attempt)
        return None

    def _past_launch_limits(self, check: str, seed: int) -> Outcome | None:
        if "launch limits" in self.declaration.contract.skip:
            return None
        for name, draft in long_drafts(self.maker, self.typical(seed), self.few_shapes, self.record):
            attempt = self.attempt_draft(draft, check)
            if not attempt.findings:
                self.coverage.count(attempt, draft)
            elif attempt.findings[0].kind == "exception" and device_works(attempt.call.kernel):  # type: ignore[union-attr]
                self.record.note(
                    f"With {name}={draft.sizes[name]:,} the kernel {attempt.findings[0].complaint}."
                )
            else:
                return self.reduced(draft, check, attempt)
        return None

    def named(self, title: str, check: str, seed: int) -> Outcome:
        self.require_runnable(check)
        self._named = self.declaration["cases"][title]
        draft = named_case(self.space, self._named, self.typical(seed))
        attempt = self.tried(draft, check)
        self._tunes = False
        return self.reduced(draft, check, attempt) if attempt.findings else self.conclusion()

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
        base = self.typical(seed)
        draft = replace(base, sizes={**base.sizes, name: self.space.free[name].nearest(_PERIOD)})
        call = replace(self.maker.call(self.maker.case(draft, "output"), self.record)[0], generated=True)
        dims = {own: tensor.dims for own, tensor in self.space.chosen(draft).items() if name in tensor.dims}
        axes = [dims[own].index(name) if own in dims else None for own in call.names]
        return outcome_of(call, check_huge(call, axes), settings.seed)

    def conclusion(self) -> Outcome:
        self.coverage.require_enough()
        return Outcome([])

    def tried(self, draft: Draft, check: str) -> Attempt:
        attempt = self.attempt_draft(draft, check)
        if attempt.status == UNBUILT:
            raise attempt.cause  # type: ignore[misc]
        return self.coverage.count(attempt, draft)

    def attempt_draft(self, draft: Draft, check: str) -> Attempt:
        if self.space.elements(draft) < 0:
            return Attempt("out of domain")
        try:
            case = self.maker.case(draft, check)
        except EmptyDomain:
            return Attempt("out of domain")
        except Unfair as unfair:
            return Attempt(str(unfair), cause=unfair.__cause__)
        return self.attempt(case, draft)

    def attempt(self, case: Case, draft: Draft | None = None, exhaustive: bool = False) -> Attempt:
        before = self.record.tolerance_used, self.record.resolution
        try:
            with warnings.catch_warnings(), nullcontext() if self._tunes else configured(last_tuned):
                # Empty and overflowing cases make right code warn.
                warnings.simplefilter("ignore")
                call, arguments = self.maker.call(case, self.record)
                call = replace(
                    call,
                    generated=True,
                    trains=not self.declaration.cls.no_need_check_grad,
                    exhaustive=exhaustive,
                    thorough=not draft or draft.thorough,
                    typical=not draft or draft.typical,
                    hurried=bool(draft and draft.hurried),
                )
                call = laid_out(call, self._named)
                if case.check == "output":
                    findings = check_outputs(call)
                else:
                    order = 1 if case.check == "grad" else 2
                    findings = check_gradients(call, self._wanted(call, arguments), order)
            # At an extreme scale, a tolerance that suits ordinary values may accept anything.
            if findings and findings[0].kind == "tolerance" and draft and not self._is_typical(draft):
                raise Unfair("uninformative")
        except Unfair as unfair:
            self.record.tolerance_used, self.record.resolution = before
            return Attempt(str(unfair), cause=unfair.__cause__)
        except SkipTest as skip:
            return Attempt("unsupported", cause=skip)
        return Attempt("failed" if findings else "passed", findings, call)

    def _wanted(self, call: Call, arguments: Arguments) -> list[int]:
        wrt = self.declaration.wrt
        every = gradients_to_check(call, arguments.positions(wrt, "wrt") if wrt else None)
        if not every and any(name in self.space.sampled for name in self.space.tensors):
            raise Unsupported("Without its optional inputs, the op has no gradient.")
        if not every and wrt:
            raise UsageError(f"wrt={wrt!r} names no float array, so it would check nothing.")
        return every

    def _is_typical(self, draft: Draft) -> bool:
        """The first planned case, and what it is reduced to."""
        return not draft.recipes and draft.seed == self._first_seed

    def reduced(self, draft: Draft, check: str, failure: Attempt) -> Outcome:
        draft, failure, context = reduced(
            self.space, draft, failure, lambda other: self.attempt_draft(other, check)
        )
        if (
            failure.findings[0].kind == "exception"
            and not self.record.cases
            and self.declaration["op"] is not None
        ):
            context["advice"] = context["advice"] or (
                f"It was given {self.declaration.framework} arrays on {self.place}. "
                "If it takes others, declare framework and places."
            )
        return self.reported(self.maker.case(draft, check), failure, context)

    def reported(self, case: Case, attempt: Attempt, context: Mapping[str, str]) -> Outcome:
        assert attempt.call
        findings, shared = outcome_of(attempt.call, attempt.findings, settings.seed)
        return Outcome(
            findings, {**shared, **context, **saved_lines(self.declaration, case, self.place, self.dtype)}
        )
