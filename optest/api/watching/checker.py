"""Makes one call for the program, and then checks it."""

import logging
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any

from ...calls.contract import Contract
from ...calls.signatures import Function
from ...calls.trees import flatten, rebuild
from ...frameworks import compilers, framework_of
from ...frameworks.captures import capture_probe
from ...frameworks.seeding import seeded
from ...frameworks.torch_hooks import Hook, Hooks
from ...frameworks.torch_modules import modes_of, module_of, own_attributes, runs_compiled
from ...frameworks.torch_programs import (
    after_backward,
    autocast_dtype,
    is_transformed,
    needs_grad,
    outside_checkpoints,
    tracks_gradients,
)
from ...numerics.arrays import Values
from ...numerics.errors import Unsupported
from ...results.findings import Finding
from ...results.messages import KernelError
from ...results.records import Record
from ..boundary import Outcome, conclude, seed_for
from ..builders import Functions
from ..real.adapted import detached_copy, with_copied_objects
from ..real.snapshot import Snapshot
from ..real.storing import saved_lines
from .gradients import IN_OWN_BACKWARD, OwnBackward, cut_outputs
from .signatures import SignatureFile

__tracebackhide__ = True
_logger = logging.getLogger("optest")
_checking = threading.Lock()
"""Held during any watch's check, whose own calls are not the program's."""
MOST_WAITING = 8
"""Calls that the rate chose, waiting for their backward. Each holds a copy of its arrays and weights."""
Judge = Callable[[Function, Function, Contract, Record, int], list[Finding]]
"""From the op, the reference, the contract, the record and a seed."""


class Checker:
    def __init__(
        self,
        function: Function,
        subject: Functions,
        raises: bool,
        signatures: str | PathLike[str] | None,
        disk_bytes: int,
    ) -> None:
        """`function` is what the program would have called."""
        self._function, self._subject, self._raises, self._disk_bytes = function, subject, raises, disk_bytes
        self._signatures = None if signatures is None else SignatureFile(signatures)
        self.module, self._said, self._checks = module_of(subject.op), set[str](), 0
        self._hooks = None if self.module is None else Hooks(self.module)
        self._waiting = weakref.WeakSet[_Waiting]()
        self.is_capturing: Callable[[], bool] = capture_probe()
        # It runs when the watch is dropped or the program ends, unless a check calls it off.
        self._farewell = weakref.finalize(
            self, _logger.warning, "The watch on %s checked no call.", subject.name
        )

    def say_once(self, predicate: str) -> None:
        if predicate not in self._said:
            self._said.add(predicate)
            _logger.warning("The watch on %s %s.", self._subject.name, predicate)

    def decline(self, where: str) -> None:
        self.say_once(f"checks nothing {where}")

    def can_check(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        if _checking.locked():
            return False
        self.is_capturing = capture_probe()  # By now the program may have started on a GPU.
        if self.is_capturing():
            self.decline("in a graph capture")
            return False
        if is_transformed() or any(map(_is_stand_in, flatten((args, kwargs)))):
            self.decline("in a trace")
            return False
        return True

    def call(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], is_new: bool, no_backward: Callable[[], None]
    ) -> Any:
        """`no_backward` is called if the program drops the call's graph without running it."""
        if not any(map(framework_of, flatten((args, kwargs)))):
            self.decline("in a call that has no array")
            return self._function(*args, **kwargs)
        snapshot = backward = None
        op, is_compiled, is_random = self._op, self._is_compiled(), self._subject.contract.random
        with self._reporting():
            snapshot = Snapshot.before(op, args, kwargs)
            if self._signatures and is_new:
                self._signatures.add(snapshot)
            if snapshot.read.marked and tracks_gradients():
                backward = OwnBackward(snapshot, op, args, kwargs, is_random)
        with self._hooks.observed() if self._hooks and not is_compiled else nullcontext():
            returned = self._function(*args, **kwargs)
        if snapshot is None:
            return returned
        outputs, modes = flatten(returned), {} if self.module is None else modes_of(self.module)
        # Most hazards do not depend on the values. And they would use up a compiled op's recompilations.
        hazards = None if is_new and not is_compiled else ()
        snapshot = snapshot.returning(outputs).with_terms(hazards=hazards, modes=modes)
        check, has_graph = partial(self._check, op, is_compiled), any(map(needs_grad, outputs))
        will_wait = has_graph and (is_new or len(self._waiting) < MOST_WAITING)
        if backward and will_wait:
            backward.attach(outputs)
        before = snapshot
        with self._reporting():
            snapshot = snapshot.after(op, args, kwargs, returned)
            # A random op's own draws came from the program's generator, and the reference's do not.
            check(before if is_random else snapshot, "output")
        if backward and (cut := cut_outputs(outputs)):
            with self._reporting():
                check(snapshot, "grad", partial(backward.missing, snapshot, cut))
        elif backward and not has_graph:
            self.say_once("has no backward to check: an input needs a gradient, but no output has one")
        if backward and will_wait:
            self._waiting.add(waiting := _Waiting(replace(snapshot, left={}), backward, no_backward))
            after_backward(outputs, partial(self._check_backward, check, waiting))
        return returned

    def _is_compiled(self) -> bool:
        parts = () if self.module is None else self.module.modules()
        return compilers.is_compiled(self._function) or any(map(runs_compiled, parts))

    @property
    def _op(self) -> Function:
        """A forward that was put on a module may be a plain function, which shows none of its weights."""
        makers = self._hooks.weight_makers() if self._hooks and self._subject.op is self.module else []
        is_whole = module_of(self._function) is self.module and not makers
        return self._function if is_whole else _Method(self.module, self._function, makers)

    def _check_backward(self, check: Callable[..., None], waiting: "_Waiting", cotangents: Values) -> None:
        self._waiting.discard(waiting)
        waiting.dropped.detach()
        snapshot, flow = replace(waiting.snapshot, cotangents=cotangents), waiting.backward.flow()
        # A backward that runs under autocast is as coarse as that, whatever its forward was.
        coarse = autocast_dtype(snapshot.read.device.place)

        def judge(op: Function, reference: Function, contract: Contract, *rest: Any) -> list[Finding]:
            if findings := snapshot.findings(op, reference, contract, *rest):
                return findings
            if flow.mixed:
                name = snapshot.read.arguments.names[flow.mixed[0]]
                self.say_once(f"judges the gradient of {name} only on a rerun: it takes other paths too")
            try:
                contract = replace(contract, precision=coarse) if coarse else contract
                return waiting.backward.findings(snapshot, flow, op, reference, contract, *rest)
            except Unsupported as reason:
                self.say_once(f"judged a backward only on a rerun: {str(reason).rstrip('.')}")
                return []

        with self._reporting():
            check(snapshot, "grad", judge)

    def _check(
        self, op: Function, is_compiled: bool, snapshot: Snapshot, check: str, judge: Judge | None = None
    ) -> None:
        subject, record = self._subject, snapshot.record(self._subject.op, check)
        seed, self._checks = seed_for(f"{subject.name} {self._checks}"), self._checks + 1

        def outcome() -> Outcome:
            assert subject.reference
            findings = (judge or snapshot.findings)(op, subject.reference, subject.contract, record, seed)
            self._farewell.detach()
            if not findings:
                return Outcome([])
            # A replay is a rerun, and would pass.
            is_lost = findings[0].circumstance == IN_OWN_BACKWARD
            saved = {} if is_lost else saved_lines(snapshot, record, seed, self._disk_bytes)
            return Outcome(findings, snapshot.described(findings[0], seed) | saved)

        with _checking, seeded(seed, snapshot.read.device), outside_checkpoints(), ExitStack() as stack:
            if self.module is not None:
                # A module may count its calls, or fill a cache of its own.
                stack.enter_context(own_attributes(self.module, _copied))
            if self._hooks and not is_compiled:
                stack.enter_context(self._hooks.without_onlookers(module_of(subject.reference)))
            conclude(record, outcome)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except Unsupported as reason:
            self.say_once(f"left out a check: {str(reason).rstrip('.')}")
        except Exception as error:
            if self._raises:
                raise
            if isinstance(error, KernelError):
                _logger.error("%s", error)
            else:
                self.say_once(f"could not check a call: {type(error).__name__}: {str(error).rstrip('.')}")


class _Waiting:
    """A call whose backward is yet to come. It lives as long as the call's graph."""

    def __init__(self, snapshot: Snapshot, backward: OwnBackward, no_backward: Callable[[], None]) -> None:
        self.snapshot, self.backward = snapshot, backward
        self.dropped = weakref.finalize(self, no_backward)


class _Method:
    def __init__(self, module: Any, function: Function, hooks: Sequence[Hook]) -> None:
        self.__self__, self.__wrapped__, self._hooks = module, function, hooks

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        for hook in self._hooks:
            hook(self.__self__, args)
        return self.__wrapped__(*args, **kwargs)


def _copied(value: Any) -> Any:
    """Containers and tensors too, beside the objects."""
    leaves = flatten(value := with_copied_objects(value, detached_copy, set()))
    return rebuild(value, [detached_copy(x) if hasattr(x, "detach") else x for x in leaves])


def _is_stand_in(value: Any) -> bool:
    """An array with no values: one of JAX's tracers, or a meta tensor."""
    traced = any(base.__name__ == "Tracer" for base in type(value).__mro__)
    return traced or (framework_of(value) is not None and getattr(value, "is_meta", False))
