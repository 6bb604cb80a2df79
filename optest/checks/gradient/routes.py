"""Finds what says a gradient's true value: the reference differentiated, a wide backward, or probes."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from ...calls.call import Call
from ...calls.routine import Routine
from ...numerics.arrays import Values, namespace, sample, size_of, widened
from ...numerics.compare import compare
from ...numerics.dtypes import FLOAT64
from ...numerics.errors import Unsupported, tolerated
from ...numerics.limits import WORST, table_limits
from ...results.findings import Fault, Finding, Unfair, mismatch, outside_domain
from ..changes import changed_inputs
from ..judge import Rerun, Verdicts
from ..redraws import expected_at, later_findings, plain_faults
from ..references import require_responsive
from ..shapes import inferred_finding, require_wide
from ..simulation import Simulator
from .cotangents import Leaning, coherent
from .direct import DirectJudge
from .leeway import is_excused
from .loss import Survey, needs_reference
from .probing import ProbingJudge
from .wide_backward import WideBackward


def _judge_at(forward: Call, backward: Call, wrt: Sequence[int], args: Values) -> "GradientJudge":
    return GradientJudge(
        forward.with_args(args[backward.cotangents :]), backward.with_args(args), wrt
    ).if_fair()


class GradientJudge:
    def __init__(
        self,
        forward: Call,
        backward: Call,
        wrt: Sequence[int],
        leanings: Sequence[Leaning | None] = (),
        by_forward: bool = False,
    ) -> None:
        """`leanings` are of the kernel's outputs. With `by_forward`, no backward is trusted."""
        self.forward, self.call, self.wrt, self.leanings, self.by_forward = (
            forward,
            backward,
            wrt,
            leanings,
            by_forward,
        )
        self._judge: DirectJudge | ProbingJudge | None = None
        # Not a method, which the judges would hold in a cycle with their arrays.
        self.at = partial(_judge_at, forward, backward, wrt)

    def if_fair(self) -> "GradientJudge":
        """Also raises `Fault` if the forward's outputs are not shaped like the true ones."""
        forward, cotangents = self.forward, self.call.args[: self.call.cotangents]
        with outside_domain() if forward.generated else nullcontext():
            outputs = self.wide(forward.args)
        if len(outputs) != len(cotangents):
            raise Fault(
                Finding(
                    "missing",
                    "the kernel",
                    f"returned {len(cotangents)} array(s) but should return {len(outputs)}",
                )
            )
        for k, (output, cotangent) in enumerate(zip(outputs, cotangents, strict=True)):
            if output is not None and cotangent is not None:
                if forward.reference:
                    require_wide(forward, k, output, np.dtype(bool))
                if output.shape != cotangent.shape:
                    raise Fault(
                        mismatch(
                            "shape", forward.results.name(k), tuple(cotangent.shape), tuple(output.shape)
                        )
                    )
                if forward.generated and self.leanings and not namespace(output).isfinite(output).all():
                    raise Unfair("out of domain")
        return self

    @cached_property
    def wide(self) -> Routine:
        if (wide := self.forward.true_function()) is None:
            raise needs_reference(self.call.record.operator, "does not run in float64 or float32")
        return wide

    @cached_property
    def by_reference(self) -> DirectJudge | None:
        if self.call.reference and not self.by_forward:
            with tolerated():
                # A hand-written backward that the two share would vouch for itself.
                kernel, args = self.forward.kernel, self.forward.args
                rules = (
                    set()
                    if self.forward.cotangents or any(kernel.stated[:1])
                    else kernel.custom_rules(args, self.wrt)
                )
                if rules and rules & self.wide.custom_rules(args, self.wrt):
                    return None
                judge = DirectJudge(self.call, Simulator(self.call, self.call.reference), self.wrt, self.at)
                return judge if judge.expected else None
        return None

    @cached_property
    def survey(self) -> Survey:
        return Survey(self.call, self.wide, self.wrt, own=self.forward.reference is None)

    @cached_property
    def wide_backward(self) -> WideBackward | None:
        """The operator's own. Beside a reference, a function is given no dtype that it may choke on."""
        call, framework = self.call, self.call.kernel.framework
        routine: Routine | None
        if self.wide.function is self.forward.kernel.function:
            routine = replace(call.kernel, precision=self.wide.precision)
        elif self.forward.reference is None:
            routine = self.wide.backward(call.cotangents, self.wrt)
        else:
            # Differentiated code checks its dtypes.
            harmless = not any(self.forward.kernel.stated[:1]) and not framework.compiles_each_shape
            candidates = (w for w in call.wide_kernels if call.registered or harmless or call.is_kernel(w))
            routine = next((w for w in candidates if w.precision == FLOAT64), None)
        return (
            None
            if routine is None or self.by_forward or self.by_reference
            else WideBackward(self.survey, routine)
        )

    @property
    def verified(self) -> WideBackward | None:
        return (
            self.wide_backward if self.wide_backward and self.wide_backward.uncertainty is not None else None
        )

    def findings(self, results: Values) -> list[Finding]:
        if found := self._misshapen(results):
            return found
        if self._judge is None:
            if self.leanings and self.call.typical and not self._reference_has_gradients():
                require_responsive(self.forward)
            if self._is_verified_itself(results):
                return []
            verified = self.verified and DirectJudge(self.call, self.verified, self.wrt, self.at)
            self._judge = self.by_reference or verified or self._probing()
            found = self._confirmed(lambda judge: judge.findings(results))
            return found or self._wide_findings()
        return self._confirmed(lambda judge: judge.findings(results))

    def later(self, args: Values, results: Values) -> list[Finding]:
        with suppress(Unfair):
            if (self.verified and not self.verified.holds_at(args)) or (
                self._judge is None and not self._agrees_at(args, results)
            ):
                return plain_faults(self.at(args).findings(results))
        return self._judge.later(args, results) if self._judge else []

    def redrawn(self, cold: Values, rerun: Rerun) -> list[Finding]:
        count, call = self.call.cotangents, self.call
        inputs = changed_inputs(call, 0, call.seed % 64)
        args = [*map(coherent, call.args[:count], self.leanings), *inputs]
        with suppress(Unfair):
            # The true function goes first, since the values may be outside its domain.
            if self._judge and self._judge is self.by_reference:
                expected = expected_at(self.by_reference, args)
                found = later_findings(self.by_reference, args, rerun(args), expected)
                del expected
            else:
                with outside_domain():
                    self.wide(inputs)
                found = self.later(args, rerun(args))
            if found:
                return found
        del args, inputs
        return self._confirmed(lambda judge: judge.redrawn(cold, rerun), cold) if self._judge else []

    def conclude(self) -> list[Finding]:
        if self._judge is None:
            self.call.record.count(
                0,
                self.call.standard(0, FLOAT64).loosened(),
                (self.verified and self.verified.uncertainty) or None,
            )
            return []
        excused = {
            k: is_excused(bounds) for k, bounds in self._judge.limits.items() if bounds.low is not None
        }
        if (
            excused
            and len(excused) == len(self._judge.limits)
            and all(flags.all() for flags in excused.values())
        ):
            if self.call.generated:
                raise Unfair("out of domain")
            raise Unsupported(
                f"{self.call.record.operator} has no derivative at any of these inputs: choose others."
            )
        for k, flags in excused.items():
            if flags.any() and not self.call.generated:
                self.call.record.note(
                    f"Not checked singly: {self.call.results.name(k)} at some jumps, poles or ties."
                )
        record = self.call.record
        is_first, findings = record.resolution is None, self._judge.conclude()
        if is_first and record.resolution and self.verified and isinstance(self._judge, DirectJudge):
            # The op's own backward is a truth only as far as the differences could tell.
            record.resolution = max(record.resolution, self.verified.uncertainty or 0)
        return findings

    def _reference_has_gradients(self) -> bool:
        expected = self.by_reference.expected if self.by_reference else ()
        return any(sample(e.values).any() for e in expected if e.values is not None)

    def _probing(self, suspects: Sequence[Finding] = ()) -> ProbingJudge:
        names = list(self.call.results.names)
        hints = {
            names.index(f.subject): int(np.ravel_multi_index(f.index, f.shape))
            for f in suspects
            if f.index and f.subject in names
        }
        return ProbingJudge(
            self.survey,
            Simulator(replace(self.forward, contract=self.call.contract), self.wide),
            self.at,
            hints,
            doubted=bool(self.wide_backward and self.wide_backward.contradicted),
        )

    def _confirmed(self, ask: Callable[[Verdicts], list[Finding]], cold: Values = ()) -> list[Finding]:
        """Beside a reference, the operator's own wide backward is a short cut to a pass, and no more."""
        assert self._judge
        found = ask(self._judge)
        if (
            not found
            or self.by_reference
            or self.forward.reference is None
            or isinstance(self._judge, ProbingJudge)
        ):
            return found
        self._judge = self._probing(found)
        confirmed = (cold and self._judge.findings(cold)) or ask(self._judge)
        # The wide backward names every wrong element, but its limits are right only for a plain fault.
        plain = {finding.subject for finding in confirmed or () if finding.tolerance_used > WORST}
        return [f for f in found if f.subject in plain] or confirmed or []

    def _is_verified_itself(self, results: Values) -> bool:
        """A float64 kernel that differences have verified needs only to be the same at its ties."""
        own = (
            self.verified
            and self.call.is_kernel(self.verified.wide)
            and self.verified.wide.precision == FLOAT64
        )
        return bool(own) and not self.call.tolerance.given() and self._agrees_at(self.call.args, results)

    def _agrees_at(self, args: Values, results: Values) -> bool:
        assert self.verified
        return all(
            actual is None
            or compare(actual, table_limits(wanted.values, self.call.standard(j, FLOAT64))).passed
            for j, (actual, wanted) in enumerate(zip(results, self.verified.exact(args), strict=True))
        )

    def _wide_findings(self) -> list[Finding]:
        """An operator that is its own reference must answer for its wide backward too, which shows more."""
        wide = self.wide_backward
        if not wide or self.verified or self.forward.reference or self.call.is_kernel(wide.wide):
            return []
        # A function that makes no claim to float64 may work in float32 inside.
        contract = replace(self.call.contract, precision=self.call.contract.precision or "float32")
        names = [f"{name} in {wide.wide.precision}" for name in self.call.results.names]
        call = replace(
            self.call.with_results(names=names, dtypes=()),
            args=[x if x is None else widened(x) for x in self.call.args],
            contract=contract,
        )
        with tolerated():
            return GradientJudge(self.forward, call, self.wrt, by_forward=True).findings(wide.wide(call.args))
        return []

    def _misshapen(self, results: Values) -> list[Finding]:
        call, findings = self.call, []
        empty = not any(c is not None and size_of(c) for c in call.args[: call.cotangents])
        for j, result in enumerate(results):
            if finding := inferred_finding(call, j, result):
                findings.append(finding)
            elif empty and widened(result).any():
                findings.append(
                    Finding("values", call.results.name(j), "should be zero: the outputs are empty")
                )
        return findings
