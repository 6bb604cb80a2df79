"""Finds the innermost layers that are wrong on their own inputs."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from ...calls.contract import Contract
from ...frameworks.torch_programs import uncompiled
from ...numerics.errors import Unsupported, UsageError
from ...results.findings import Finding, one_line
from ...results.records import Record, show_progress
from ..real.snapshot import Snapshot, for_layers
from .pairs import Pair, swapped
from .recording import LayerCall

_PLAINLY = 2
"""Times its limit. A parent that is less far out may differ only in its luck with rounding."""
_OF_RESULTS = ("first call", "redraws")


@dataclass(eq=False)
class Wrong:
    call: LayerCall
    snapshot: Snapshot
    record: Record
    findings: list[Finding]
    shares: dict[str, float]
    """Of this layer, and of those round it that it has made fail."""
    confirmed: bool = False
    """A parent has shown that it does not need the difference."""

    @property
    def name(self) -> str:
        return self.call.name


@dataclass
class Blame:
    pairs: Mapping[str, Pair]
    contract: Contract
    record: Record
    """The whole's, which gains each layer's share."""
    seed: int
    hazards: Sequence[str]
    """The one that the whole has failed, if any. Otherwise a layer need only do what its parent asks."""
    covered: Collection[LayerCall] = ()
    """Those that the whole has answered for, unless a layer inside is wrong."""

    def among(self, calls: Sequence[LayerCall], check: str) -> list[Wrong]:
        return [wrong for call in calls for wrong in self._within(call, check)]

    def inside_failure(self, calls: Sequence[LayerCall], check: str) -> list[Wrong]:
        """For a parent whose layers all pass. A wrong output spoils the gradients of the layers after it."""
        if (wrongs := self._late(calls, check)) or check == "output":
            return wrongs
        return self.among(calls, "output") or self._late(calls, "output") or self._cutting(calls)

    def despite_pass(self, wrongs: list[Wrong], parent: Callable[[], list[Finding]]) -> list[Wrong]:
        """Depth hides a fault; but one name may also cover other work, as in a fused layer and an identity.

        So the reference's layer takes the op's place. If the parent, which passed, then fails, it needs the
        difference, and the two layers were never a pair.
        """
        doubtful = {wrong.name: wrong for wrong in wrongs if not wrong.confirmed}
        needed = [name for name, wrong in doubtful.items() if self._is_needed(wrong, parent)]
        for name in needed:
            self.record.note(f"Judged only with its parent: {name}, which does other work in the reference.")
        for wrong in wrongs:
            wrong.confirmed = True
        return [wrong for wrong in wrongs if wrong.name not in needed]

    def count(self, shares: Mapping[str, float]) -> None:
        for name, share in shares.items():
            self.record.layers[name] = max(share, self.record.layers.get(name, 0))

    def _late(self, calls: Sequence[LayerCall], check: str) -> list[Wrong]:
        """The first that is wrong of those that were put off. A layer that passed vouches for its own."""
        for call in calls:
            if call.is_late and call.snapshot:
                wrongs = self._alone(call, check, [])
            else:
                wrongs = [] if call.snapshot else self._late(call.inner, check)
            if wrongs:
                return wrongs
        return []

    def _within(self, call: LayerCall, check: str) -> list[Wrong]:
        inner = self.among(call.inner, check)
        if call in self.covered and not inner:
            self.count({call.name: self.record.tolerance_used})
            return []
        return inner if call.is_late else self._alone(call, check, inner)

    def _alone(self, call: LayerCall, check: str, inner: list[Wrong]) -> list[Wrong]:
        """`inner` are the wrong layers inside it."""
        if call.snapshot is None or (inner and all(map(self._is_settled, inner))):
            return inner
        if check != "output" and not call.snapshot.cotangents and (inner or not call.owes_gradient):
            return inner
        snapshot = call.snapshot.with_terms(hazards=self.hazards)
        record = snapshot.record(self.pairs[call.name].op, check)
        if (findings := self._judged(call.name, snapshot, record)) is None:
            return inner
        if not findings:
            self.count({call.name: record.tolerance_used})
            spare = snapshot.record(self.pairs[call.name].op, check)
            return self.despite_pass(inner, lambda: self._findings(call.name, snapshot, spare))
        share = {call.name: max(finding.tolerance_used for finding in findings)}
        for wrong in (inner := inner or self.inside_failure(call.inner, check)):
            wrong.shares |= share
        return inner or [Wrong(call, snapshot, record, findings, share)]

    def _is_settled(self, wrong: Wrong) -> bool:
        """No slow, failing check is needed past a parent that passed, or that failed as the whole did."""
        return wrong.confirmed or (bool(self.hazards) and len(wrong.shares) > 1)

    def _cutting(self, calls: Sequence[LayerCall]) -> list[Wrong]:
        """The layers that no cotangent reached because they have no backward, where the reference has one."""
        wrongs = []
        for call in calls:
            wrongs += (inner := self._cutting(call.inner))
            if call.snapshot and call.cuts_gradient and not inner:
                record = call.snapshot.record(self.pairs[call.name].op, "grad")
                if findings := self._judged(call.name, call.snapshot, record):
                    wrongs.append(Wrong(call, call.snapshot, record, findings, {call.name: math.inf}))
        return wrongs

    def _judged(self, name: str, snapshot: Snapshot, record: Record) -> list[Finding] | None:
        """None where there is no verdict on the layer alone. Its parent's then covers it."""
        show_progress("judging layers", len(self.record.layers), len(self.pairs))
        if snapshot.inherits_nan():
            self.record.note("Not judged alone: layers whose inputs were NaN or infinite already.")
            return None
        try:
            return self._findings(name, snapshot, record)
        except Unsupported:
            return None
        except Exception as error:  # As when the two take other arguments.
            self.record.note(f"Judged only with its parent: {name} ({one_line(error)}).")
            return None
        finally:
            self.record.runs += record.runs
            for sentence in record.notes:
                if sentence not in self.record.notes:
                    self.record.note(f"In {record.operator}: {sentence}")

    def _findings(self, name: str, snapshot: Snapshot, record: Record) -> list[Finding]:
        op, reference = self.pairs[name]
        return snapshot.findings(op, reference, for_layers(self.contract), record, self.seed)

    def _is_needed(self, wrong: Wrong, parent: Callable[[], list[Finding]]) -> bool:
        pair = self.pairs[wrong.name]
        if pair.op is pair.reference:
            return False
        try:
            with uncompiled(), swapped(pair, wrong.call.dtypes):
                return any(f.hazard in _OF_RESULTS and f.tolerance_used > _PLAINLY for f in parent())
        except UsageError:
            return False
        except Exception:  # The parent cannot use results of the reference's shapes.
            return wrong.findings[0].kind in ("shape", "missing")
