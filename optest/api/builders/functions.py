"""An op that is a function or a module."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import numpy as np

from ...calls.call import Call, Chance, Results
from ...calls.canonical import kernel_form, reference_form
from ...calls.contract import Contract
from ...calls.forward import Forward, Written
from ...calls.in_place import written_by_reference
from ...calls.modules import ModuleFunction
from ...calls.routine import Routine
from ...calls.signatures import Function
from ...calls.trees import flatten, whole_name
from ...frameworks import Array, Device, Framework
from ...frameworks.torch_modules import module_of
from ...numerics.arrays import dtype_of
from ...numerics.dtypes import FLOAT32, FLOAT64, as_dtype, is_inexact, with_precision
from ...numerics.errors import UsageError
from ...registry.operators import ArraySpec
from ...results.records import Record
from ..arguments import Arguments
from ..boundary import operator_name
from .subject import Subject, attrs_for, routine_of, with_names

_SEEDS = 2**31
"""A kernel may take its seed as a signed 32-bit integer."""


@dataclass(frozen=True, kw_only=True)
class Functions(Subject):
    op: Function
    backward: Function | None = None
    double_backward: Function | None = None
    canonical: Function | None = None
    draws: Function | None = None
    chances: Function | None = None
    out_dtype: Any = None
    for_gradients: bool = False
    known_results: set[str] = field(default_factory=set)
    """The inputs that the reference has been seen to change, in this call or another of its test."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.draws and not self.chances:
            raise UsageError("draws needs chances, or any draws would pass: give the chance of each.")

    @property
    def name(self) -> str:
        return operator_name(self.op)

    def call(
        self, arguments: Arguments, framework: Framework, device: Device, record: Record, seed: int
    ) -> Call:
        contract = with_names(self.contract, arguments)
        contract = replace(contract, random=True) if self.chances else contract
        arguments = arguments.with_place_for("draws") if self.chances else arguments
        op, inputs = self.op, arguments.inputs
        if self.reference is op:
            record.note("The reference is the op itself, so only its precision and the hazards were checked.")
        if module_of(op) is not None:
            op = ModuleFunction(op, arguments.state, () if inputs.by_keyword else inputs.passed, is_op=True)
        forward = Forward(
            inputs, attrs_for(op, arguments), op, "op", framework, device, restorers=arguments.restorers
        )
        forward.seed = seed % _SEEDS if contract.random else None
        forward.like, forward.overwrites = arguments.dtype, bool(set(contract.in_place) - {"grad_out"})
        plain = replace(forward)
        true_forward = reference = None
        if function := self.reference or (_own_draws if self.chances and not self.draws else None):
            true_forward = self._true_forward(function, "reference", arguments, forward, record)
            reference = routine_of(true_forward, arguments, record, contract)
            arguments = _without_unseen_weights(arguments, true_forward, record)
            forward.specs = plain.specs = self._specs(replace(true_forward), reference, arguments)
        kernel = routine_of(forward, arguments, record, contract, self.backward, self.double_backward)
        forward.written = self._written(arguments, contract, forward, true_forward, reference)
        if true_forward:
            true_forward.written = forward.written
            self._add_canonical(forward, true_forward, record)
        return self._call(
            arguments,
            kernel,
            contract,
            seed,
            reference=reference,
            wide_kernels=[replace(kernel, precision=dtype) for dtype in (FLOAT64, FLOAT32)],
            results=Results(
                dtypes=() if forward.canonical else self._out_dtypes(),
                label=forward.label,
                true_label=(true_forward or forward).label,
            ),
            chance=self._chance(arguments, plain, record),
        )

    def _out_dtypes(self) -> list[np.dtype | None]:
        return [None if dtype is None else as_dtype(dtype) for dtype in flatten(self.out_dtype)]

    def _specs(
        self, plain: Forward, reference: Routine, arguments: Arguments
    ) -> Callable[..., list[ArraySpec]]:
        """For the buffers of an op that writes into `out`."""
        wide = replace(reference, function=plain.flat)

        @cache
        def expected() -> list[ArraySpec]:
            return [ArraySpec(tuple(y.shape), dtype_of(y)) for y in wide(arguments.args)]

        def specs(arrays: Sequence[Array]) -> list[ArraySpec]:
            dtypes = [as_dtype(x.dtype) for x in arrays if x is not None]
            working = next(filter(is_inexact, dtypes), FLOAT32)
            own = (self._out_dtypes() + [None] * len(expected()))[: len(expected())]
            return [
                ArraySpec(spec.shape, with_precision(spec.dtype, working) if dtype is None else dtype)
                for spec, dtype in zip(expected(), own, strict=True)
            ]

        return specs

    def _written(
        self,
        arguments: Arguments,
        contract: Contract,
        forward: Forward,
        true_forward: Forward | None,
        reference: Routine | None,
    ) -> Callable[[], Written]:
        named = {k: name for k, name in enumerate(arguments.names) if arguments.args[k] is not None}
        declared = {k: n for whole in contract.in_place for k, n in named.items() if whole_name(n) == whole}
        if not true_forward or not reference or not forward.framework.has_views:
            return partial(Written, stand_ins=list(declared))
        own = [name for name in arguments.state.values() if name not in arguments.inputs.weights]
        shared = arguments.inputs.requests(true_forward.function, 0, true_forward.attrs).values()
        buffers = {k: n for k, n in named.items() if n in own and n in shared and not self.for_gradients}
        if unseen := [name for name in own if name not in shared and not self.for_gradients]:
            reference.record.note(
                f"Not checked: what is left in {', '.join(unseen)}, which the reference does not take."
            )
        # A function may only read a buffer that the op updates.
        optional = {} if isinstance(true_forward.function, ModuleFunction) else buffers
        declared, buffers = declared | optional, {} if optional else buffers
        # A copy, since the reference's own run waits for the answer.
        probed, wide = replace(true_forward), replace(reference, function=None)  # type: ignore[arg-type]
        known, gradients = self.known_results, self.for_gradients

        @cache
        def written() -> Written:
            found = Written()
            if declared:
                found = written_by_reference(probed, wide, arguments.args, declared, known, gradients)
            for name in dict.fromkeys(whole_name(n) for k, n in declared.items() if k not in found.changed):
                if not gradients and not any(whole_name(declared[k]) == name for k in found.changed):
                    wide.record.note(
                        f"Not checked: what is left in {name}, which the reference does not change."
                    )
            return found._replace(changed={**found.changed, **buffers})

        return written

    def _add_canonical(self, forward: Forward, true_forward: Forward, record: Record) -> None:
        if self.canonical is None:
            return
        framework = forward.framework
        if self.for_gradients and (self.backward or framework is not true_forward.framework):
            record.note(
                "The gradients are those of the op's own outputs: canonical cannot be differentiated."
            )
            return
        plain = replace(true_forward)
        forward.canonical = kernel_form(
            self.canonical, plain, () if self.for_gradients else self._out_dtypes()
        )
        true_forward.canonical = reference_form(self.canonical, plain)

    def _chance(self, arguments: Arguments, plain: Forward, record: Record) -> Chance | None:
        if self.chances is None:
            return None

        def drawing(seed: int) -> Routine:
            forward = replace(plain, seed=seed % _SEEDS)
            if self.draws:
                forward = replace(
                    forward, function=self.draws, attrs=arguments.attrs, role="draws", specs=None
                )
            return routine_of(forward, arguments, record, Contract())

        chances = replace(self._true_forward(self.chances, "chances", arguments, plain, record), seed=None)
        return Chance(drawing, routine_of(chances, arguments, record, Contract()))


def _own_draws(*inputs: Any, draws: Array, **attrs: Any) -> Array:
    """The reference of an op whose output is its draws: only their frequencies can be wrong."""
    return draws


def _without_unseen_weights(arguments: Arguments, reference: Forward, record: Record) -> Arguments:
    """A weight that the reference is not given must stay what the reference takes it for."""
    inputs = arguments.inputs
    unseen = set(inputs.weights) - set(inputs.requests(reference.function, 0, reference.attrs).values())
    if unseen:
        record.note(
            f"Not checked: the gradients of {', '.join(sorted(unseen))}, which the reference does not take. "
            "Make it a module, or give it parameters of those names."
        )
    return arguments.with_fixed(unseen)
