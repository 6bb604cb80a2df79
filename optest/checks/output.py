"""The output check."""

from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property

import numpy as np

from ..calls.call import Call
from ..calls.routine import Routine
from ..numerics.arrays import (
    Array,
    Values,
    beside,
    cast,
    dtype_of,
    finite_or,
    namespace,
    norm,
    size_of,
    widened,
    working_dtype,
)
from ..numerics.compare import Comparison, Limits, compare, errors
from ..numerics.dtypes import is_inexact, limits
from ..numerics.errors import tolerated
from ..numerics.limits import least_limits, unit_spread
from ..numerics.tolerances import flushable
from ..results.findings import Fault, Finding, Unfair, outside_domain
from .capacity import within_memory
from .fairness import judged_elements, where_it_binds
from .hazards import run_trials
from .judge import Judge, Rerun
from .randomness import frequency_findings, with_draws
from .references import require_responsive, require_something
from .shapes import shape_findings
from .simulation import UNTRACED, Expected, Simulator

_GROSS, _GROSS_FROM = 0.25, 16
"""No rounding excuses an error of this share of a whole result, if that has so many elements."""
_DROWNED, _LEAST_JUMP = 8, 2.0**-7
_HAIR, _HAIR_RUNS = 2.0**-44, 8
"""A rounding so slight that it moves only what is exactly on a jump."""
_FEW_HAIR_RUNS, _MANY = 2, 1024
"""Of so many elements, ten or more would be on a jump, and each crosses it in half of the runs."""
_MIDPOINTS = 0.01
"""A smaller share of such elements may have been put there by the reference's own rounding."""


def check_outputs(call: Call) -> list[Finding]:
    """Judge the kernel by the call's true function."""
    with within_memory(call, gradient=False):
        try:
            call = with_draws(call)
        except Fault as fault:
            return [fault.finding]
        wide = call.true_function()
        assert wide
        findings = run_trials(call, lambda call: OutputJudge(call, wide).if_fair())
        if findings and findings[0].hazard == "changed inputs":
            require_responsive(call)
        return findings or frequency_findings(call)


class OutputJudge(Judge):
    def __init__(self, call: Call, wide: Routine) -> None:
        super().__init__(
            call, Simulator(call, wide), lambda args: OutputJudge(call.with_args(args), wide).if_fair()
        )
        self.wide, self._abstains = wide, False

    @cached_property
    def expected(self) -> list[Expected]:
        with outside_domain() if self.call.generated else nullcontext():
            return self.truth.exact(self.call.args)

    @np.errstate(all="ignore")
    def if_fair(self) -> "OutputJudge":
        require_something(self.call, [e.values for e in self.expected])
        sized = self.call.generated and [e for e in self._binding if e is not None and size_of(e)]
        if sized and not any(flags.any() for flags in sized):
            raise Unfair("out of domain")
        return self

    def findings(self, results: Values) -> list[Finding]:
        found = self.misshapen(results)
        if len(results) != len(self.expected):
            return found
        named = {finding.subject for finding in found}
        return found + super().findings(
            [None if self.call.results.name(k) in named else y for k, y in enumerate(results)]
        )

    def misshapen(self, results: Values) -> list[Finding]:
        # Once they are in use, the expected values may be kept in a narrower type.
        return shape_findings(
            self.call, results, [e.values for e in self.expected], from_reference=not self.limits
        )

    def exempt(self, k: int, actual: Array, bounds: Limits) -> Limits:
        if not self.call.generated:
            return bounds
        actual = beside(actual, bounds.expected)
        binding = judged_elements(self.call, self._binding[k], actual, bounds.expected)
        if binding.all():
            return bounds
        if self.call.exhaustive:
            count = int(namespace(binding).count_nonzero(~binding))
            self.call.record.note(f"Not judged: {count:,} values with no finite reference.")
        else:
            # With the caller's own arrays this would fail, so it cannot count as a pass.
            self._abstains |= bool(((errors(actual, bounds) != 0) & ~binding).any())
        return bounds.excusing(~binding)

    def other_answers(self, k: int, actual: Array) -> Limits:
        """Subnormal inputs may be taken for zero."""
        bounds, other = self.limits[k], self._flushed[k]
        if other is None or dtype_of(other).kind == "c":
            return bounds
        xp, other = namespace(other), cast(other, working_dtype(bounds.expected))
        # Where that leaves the domain (0 / 0), anything may follow.
        return bounds.allowing(other, other).excusing(xp.isfinite(bounds.expected) & ~xp.isfinite(other))

    def judge_one(self, k: int, actual: Array) -> Finding | None:
        """A large spread excuses neither the wrong side of an exact jump nor a result that is all wrong."""
        if (
            (finding := super().judge_one(k, actual))
            or self.call.tolerance_of(k).given()
            or not self.spreads.runs(k)
        ):
            return finding
        sampled, found = self.spreads.sampled_limits(k), self.spreads.sampled(k, actual)
        error = finite_or(np.abs(errors(found, sampled)), 0)
        if self._on_jumps(k, sampled, found, error) >= _MIDPOINTS:
            self.limits[k] = least_limits(self.limits[k].expected, sampled.standard)
            return replace(
                self.finding(k, actual, compare(actual, self.limits[k])),
                remedy="Such elements lie exactly on a jump.",
            )
        size = norm(finite_or(sampled.expected * 1.0, 0))
        if (
            not is_inexact(sampled.standard.storage)
            or error.size < _GROSS_FROM
            or norm(error) <= _GROSS * size
        ):
            return None
        # A result that is zero by cancellation has nothing but rounding to show.
        if _DROWNED * size < norm(sampled.magnitude) * unit_spread(sampled.standard):
            return None
        if self.call.generated:
            raise Unfair("uninformative")
        result, complaint = (
            Comparison(error.size, aggregate=norm(error) / size / _GROSS),
            f"is out by {norm(error) / size:.0%} of its size",
        )
        remedy = f"Rounding to {sampled.standard.precision} can do this here: compute in a wider type."
        return replace(self.finding(k, actual, result, complaint), remedy=remedy)

    def _on_jumps(self, k: int, sampled: Limits, found: np.ndarray, error: np.ndarray) -> float:
        """The share of the elements that have the value across a jump which any rounding crosses."""
        standard = sampled.standard
        # The two sides of a jump are two spreads apart.
        suspects = error >= (
            1.9 * unit_spread(standard) * sampled.magnitude if is_inexact(standard.storage) else 1
        )
        suspects &= error > _LEAST_JUMP * np.abs(sampled.expected)

        def crossing(spares_exact: bool) -> np.ndarray:
            crossed = np.zeros(error.shape, bool)
            for number in range(_HAIR_RUNS):
                if number == _FEW_HAIR_RUNS and error.size >= _MANY and not crossed.any():
                    break
                rounding = replace(
                    self.spreads.rounding(standard.precision, number), unit=_HAIR, subnormal_step=0
                )
                rounding = replace(rounding, spares_exact=spares_exact)
                results = self.truth.simulated(self.call.args, standard.precision, rounding, False)
                if results and results[k].shape == self.limits[k].expected.shape:
                    other = self.spreads.sampled(k, results[k])
                    is_near = np.abs(other - found) <= _LEAST_JUMP * np.abs(found) + _HAIR**0.5 * error
                    crossed |= is_near & (np.abs(other - sampled.expected) > error / 2)
            return crossed

        if np.mean(suspects) >= _MIDPOINTS:
            suspects &= crossing(spares_exact=False)
        # One that is reached through a value such as a seventh is on the jump for no kernel.
        if np.mean(suspects) >= _MIDPOINTS and UNTRACED not in self.call.record.notes:
            suspects &= ~crossing(spares_exact=True)
        return float(np.mean(suspects))

    def redrawn(self, cold: Values, rerun: Rerun) -> list[Finding]:
        if self.call.is_kernel(self.wide):
            self.call.record.note("Not checked: changed inputs, for want of a reference or a wider kernel.")
            return []
        return super().redrawn(cold, rerun)

    def conclude(self) -> list[Finding]:
        if self._abstains:
            raise Unfair("out of domain")
        return super().conclude()

    def _run_wide(self, args: Values) -> Values:
        """The results for other values, with None for any that these make impossible or misshapen."""
        with tolerated():
            pairs = zip(self.wide(args), (e.values for e in self.expected), strict=True)
            return [
                None if new is None or old is None or new.shape != old.shape else new for new, old in pairs
            ]
        return [None] * len(self.expected)

    @cached_property
    def _binding(self) -> list[Array]:
        return where_it_binds(self.call, [e.values for e in self.expected], self._run_wide)

    @cached_property
    def _flushed(self) -> Values:
        args, changed = list(self.call.args), False
        for k, arg in enumerate(args):
            if arg is not None and flushable(dtype_of(arg)) and not self.call.contract.subnormals:
                values = widened(arg)
                tiny = (values != 0) & (abs(values) < float(limits(dtype_of(arg)).smallest_normal))
                if tiny.any():
                    args[k], changed = namespace(values).where(tiny, values * 0, values), True
        return self._run_wide(args) if changed else [None] * len(self.expected)
