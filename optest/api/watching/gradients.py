"""Judges the gradients that the program itself got. A rerun may be right where its own run was not."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ...calls.call import Call
from ...calls.contract import Contract
from ...calls.modules import state_of
from ...calls.routine import Flat, NewArray, Routine
from ...calls.signatures import Function
from ...calls.stage import Stage
from ...checks.gradient.cotangents import cotangents_for
from ...checks.hazards.baseline import identical
from ...frameworks import Array, framework_of
from ...frameworks.seeding import rewinder
from ...frameworks.torch_flows import Flow, Tap
from ...frameworks.torch_programs import needs_grad
from ...frameworks.transfers import settled
from ...numerics.arrays import Values, dtype_of, on_host
from ...numerics.dtypes import MINIFLOATS, is_inexact
from ...numerics.errors import Unsupported
from ...results.findings import Finding
from ...results.records import Record
from ..arguments import gather
from ..real.bound import Bound
from ..real.snapshot import Snapshot, by_name

_NEAR_MISS = 1.5
"""Times its limits, as for any call that rounds otherwise than the first: atomics add in another order."""
IN_OWN_BACKWARD = "in the program's own backward"
_STALE = (
    "A rerun's is right. Keep what the backward needs with each call, and not in a global or in a buffer "
    "that the program writes again."
)
_CUT = "If the op is forward-only, call it under torch.no_grad(), or detach that output in the reference too."


class OwnBackward:
    """Of one real call. It is made before that call."""

    def __init__(
        self, snapshot: Snapshot, op: Function, args: Sequence[Any], kwargs: Mapping[str, Any], draws: bool
    ) -> None:
        inputs, _, attrs = by_name(op, args, kwargs)
        live, marked = gather(inputs, attrs, *state_of(op)).args, snapshot.read.marked
        first = {id(live[k]): k for k in reversed(marked)}
        self._twins = {k: first[id(live[k])] for k in marked if k != first[id(live[k])]}
        self._tap = Tap({k: live[k] for k in marked if k not in self._twins})
        self._rewind = rewinder(snapshot.read.device) if draws else None
        self.attach, self.flow = self._tap.attach, self._tap.flow

    def findings(self, snapshot: Snapshot, flow: Flow, *judging: Any) -> list[Finding]:
        """`snapshot` has the program's outputs, and `judging` is what its own `findings` takes."""
        findings = self._judged(snapshot, flow, (), *judging)
        return [replace(finding, circumstance=IN_OWN_BACKWARD, remedy=_STALE) for finding in findings]

    def missing(self, snapshot: Snapshot, cut: Sequence[int], *judging: Any) -> list[Finding]:
        """Nothing flows back through the outputs `cut`, which is right only if the true gradient is zero."""
        complaint = f"is None through output {', '.join(map(str, cut))}, but the true one is not zero"
        return [
            Finding("missing", f.subject, complaint, remedy=_CUT) if "gradient" in f.subject else f
            for f in self._judged(snapshot, None, cut, *judging)
        ]

    def _judged(
        self,
        snapshot: Snapshot,
        flow: Flow | None,
        cut: Sequence[int],
        op: Function,
        reference: Function,
        contract: Contract,
        record: Record,
        seed: int,
    ) -> list[Finding]:
        own = _AsReceived(
            snapshot.read,
            snapshot.terms,
            outputs=snapshot.outputs,
            flow=flow,
            cut=cut,
            twins=self._twins,
            rewind=self._rewind,
            reference=reference,
        )
        with suppress(_NothingNew):
            return own.findings(op, reference, replace(contract, random=False), record, seed)
        return []


def cut_outputs(outputs: Sequence[Any]) -> list[int]:
    """Those that could have a gradient, and need none."""
    dtypes = {k: dtype_of(y) for k, y in enumerate(outputs) if framework_of(y) and not needs_grad(y)}
    return [k for k, dtype in dtypes.items() if is_inexact(dtype) and dtype not in MINIFLOATS]


class _NothingNew(Exception):
    """The rerun's verdict stands for the program's own gradients."""


@dataclass(frozen=True, kw_only=True)
class _AsReceived(Snapshot):
    """A call whose backward gives what the program got."""

    flow: Flow | None
    cut: Sequence[int]
    twins: Mapping[int, int]
    """For a tensor that was passed again, its first position. Only the sum of its gradients is known."""
    rewind: Callable[[], None] | None
    reference: Function

    def with_cotangents(self, bound: Bound) -> Bound:
        call, flow = bound.call, self.flow
        assert call.reference
        kernel, reference = map(self._as_in_program, (call.kernel, call.reference))
        call = replace(call, kernel=kernel, reference=reference, wide_kernels=(), hurried=True)
        wrt = [k for k in bound.wrt or () if k not in self.twins and (not flow or k in flow.gradients)]
        if flow is None:
            super().with_cotangents(bound)  # A reference that has no gradient either ends the check.
            cotangents, gradients, judged = [], [None] * len(wrt), self.cut
        else:
            cotangents = [None if c is None else on_host(settled(c)) for c in flow.cotangents]
            gradients = [flow.gradients[k] for k in wrt]
            judged = [k for k, c in enumerate(flow.cotangents) if c is not None]
            if not wrt or not judged or not all(flow.cotangents[k].isfinite().all() for k in judged):
                raise _NothingNew
        # What is left in an input follows the outputs.
        count = len(self.outputs) + len(call.args)
        cotangents += [None] * (count - len(cotangents))
        forward, call = call, call.with_results(ignored=frozenset(range(count)) - set(judged))
        if flow:
            outputs = Stage(call, call.layouts).run(call.args)
            backward = call.backward(cotangents_for(call, outputs, cotangents), wrt)
            rerun = Stage(backward, backward.layouts).run(backward.args)
            if identical(rerun, _or_zeros(rerun, gradients)):
                raise _NothingNew
            self._require_same_forward(forward, outputs)
        kernel = replace(kernel, stated=(lambda *_: _returning(gradients),))
        return Bound(replace(call, kernel=kernel, margin=_NEAR_MISS), wrt, cotangents=cotangents)

    def _as_in_program(self, routine: Routine) -> Routine:
        function, twins, rewind = routine.function, self.twins, self.rewind

        def as_in_program(arrays: Sequence[Array], new_array: NewArray) -> Sequence[Array]:
            if rewind:
                rewind()
            return function([arrays[twins.get(k, k)] for k in range(len(arrays))], new_array)

        return replace(routine, function=as_in_program)

    def _require_same_forward(self, call: Call, rerun: Values) -> None:
        """A setting may have changed since the call, or the op may draw from a generator of its own."""
        got = [*self.outputs, *[None] * len(rerun)]
        outputs = [y if own is None or y is None else own for y, own in zip(rerun, got, strict=False)]
        call = replace(call, kernel=replace(call.kernel, function=_returning(outputs)), margin=_NEAR_MISS)
        if not identical(outputs, rerun) and Bound(call).as_coarse_as_layers(self.reference).findings():
            raise Unsupported("The reference does not give the outputs that the program got.")


def _or_zeros(rerun: Values, gradients: Values) -> Values:
    return [
        0 * y if own is None else settled(own, copy=True) for y, own in zip(rerun, gradients, strict=True)
    ]


def _returning(results: Values) -> Flat:
    return lambda arrays, new_array: list(results)
