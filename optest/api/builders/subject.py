"""What both kinds of thing under test share."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ...calls.backwards import Backwards
from ...calls.call import Call
from ...calls.contract import Contract
from ...calls.forward import Forward
from ...calls.modules import ModuleFunction, differ, pairing, state_of
from ...calls.routine import Routine
from ...calls.signatures import Function, parameters_of
from ...calls.trees import map_leaves, whole_name
from ...frameworks import get_framework, nearest_device
from ...frameworks.torch_modules import is_saved, module_of
from ...numerics.arrays import dtype_of
from ...numerics.dtypes import FLOAT64, MINIFLOATS
from ...numerics.errors import UsageError
from ...numerics.tolerances import Tolerance, coarsest
from ...results.records import Record
from ..arguments import Arguments

_ROLES = ("op", "backward", "double_backward", "reference", "canonical", "draws", "chances")


@dataclass(frozen=True, kw_only=True)
class Subject:
    """What a test says beside its inputs."""

    reference: Function | None = None
    reference_framework: str | None = None
    """None is the kernel's."""
    contract: Contract = field(default_factory=Contract)
    tolerance: Tolerance = field(default_factory=Tolerance)

    def __post_init__(self) -> None:
        if not isinstance(self.contract, Contract):
            raise UsageError(f"contract={self.contract!r} is not a Contract: write optest.Contract(...).")
        for role in _ROLES:
            value = getattr(self, role, None)
            if not callable(value) and (value is not None or (role == "op" and hasattr(self, role))):
                raise UsageError(f"{role} must be a function, but it is {type(value).__name__}.")

    def _true_forward(
        self, function: Function, role: str, arguments: Arguments, kernel: Forward, record: Record
    ) -> Forward:
        """For the reference, or another function that takes its arrays."""
        name = "torch" if module_of(self.reference) is not None else self.reference_framework
        framework = kernel.framework if name is None else get_framework(name)
        device = kernel.device if framework is kernel.framework else nearest_device(framework, kernel.device)
        if module_of(function) is not None:
            function = _as_reference(function, arguments, kernel.function, record)
        return Forward(
            arguments.inputs,
            attrs_for(function, arguments),
            function,
            role,
            framework,
            device,
            seed=kernel.seed,
            like=kernel.like,
            overwrites=kernel.overwrites,
        )

    def _call(
        self, arguments: Arguments, kernel: Routine, contract: Contract, seed: int, **fields: Any
    ) -> Call:
        for key in self.tolerance.singled_out():
            if (
                isinstance(key, str)
                and self.tolerance.of(key).max_ulp is not None
                and isinstance(self.tolerance.max_ulp, dict)
            ):
                raise UsageError(
                    f"max_ulp has the key {key!r}, but bounds only outputs: give their positions."
                )
            if isinstance(key, str):
                arguments.positions(key, "A tolerance")
        kernel.record.count(0, contract.loosened())
        buffers = [name for name in arguments.state.values() if name not in arguments.inputs.weights]
        return Call(
            kernel,
            arguments.args,
            arguments.names,
            seed,
            arguments.attrs,
            contract=replace(contract, in_place=(*contract.in_place, *buffers)) if buffers else contract,
            tolerance=self.tolerance,
            constraints=replace(
                arguments.constraints,
                weights=frozenset(arguments.inputs.weights),
                state=frozenset(arguments.state.values()),
            ),
            **fields,
        )


def routine_of(
    forward: Forward, arguments: Arguments, record: Record, contract: Contract, *backwards: Function | None
) -> Routine:
    overwrites = bool(set(contract.in_place) - {"grad_out"})
    hosted = (k - len(arguments.names) for k, name in enumerate(arguments.names) if name in arguments.hosted)
    return Routine(
        forward.flat,
        forward.framework,
        forward.device,
        record,
        precision=FLOAT64 if forward.role in ("reference", "chances") else None,
        stated=Backwards(forward, backwards[0], backwards[1], overwrites).stated if backwards else (),
        heeds_wrt=not any(backwards[:1]) or forward.inputs.asks(backwards[0], "needs_grad", 1),  # type: ignore[arg-type]
        overwrites=overwrites,
        hosted=frozenset(hosted),
        scope=forward.function.scope if isinstance(forward.function, ModuleFunction) else None,
    )


def attrs_for(function: Function, arguments: Arguments) -> Mapping[str, Any]:
    """A module is not given again what went into a constructor, unless it asks."""
    if not isinstance(function, ModuleFunction):
        return arguments.attrs
    spent = arguments.constructed_with - set(parameters_of(function))
    return {name: value for name, value in arguments.attrs.items() if name not in spent}


def _as_reference(module: Any, arguments: Arguments, op: Function, record: Record) -> ModuleFunction:
    inputs, values = arguments.inputs, dict(zip(arguments.names, arguments.args, strict=True))
    weights = {name: values[own] for name, own in arguments.state.items() if own in inputs.weights}
    buffers = {name: values[own] for name, own in arguments.state.items() if name not in weights}
    paired = pairing(module, weights, buffers, {name: values.get(name) for name in inputs.passed})
    theirs, ours = state_of(module)[1], state_of(op.target)[1] if isinstance(op, ModuleFunction) else {}
    for own in [own for own in theirs if paired.get(own) in ours and differ(theirs[own], ours[paired[own]])]:
        # Two constants that differ are a fault of one constructor. State is the op's to have.
        if arguments.is_fresh or not is_saved(module_of(module), own):
            del paired[own]
        else:
            record.note(f"The reference ran on the op's buffer {paired[own]}, which differs from its own.")
    by_input = {own: arguments.state.get(name, name) for own, name in paired.items()}
    return ModuleFunction(module, by_input, () if inputs.by_keyword else inputs.passed, is_op=False)


def with_names(contract: Contract, arguments: Arguments) -> Contract:
    """The contract with its inputs given by name, and their precision too."""
    for key in contract.precision if isinstance(contract.precision, Mapping) else ():
        if not isinstance(key, int):
            arguments.positions(key, "Contract(precision=)")

    def named(field: str) -> tuple[str, ...]:
        keys = getattr(contract, field)
        found = [
            k for key in keys if key != "grad_out" for k in arguments.positions(key, f"Contract({field}=)")
        ]
        return *dict.fromkeys(whole_name(arguments.names[k]) for k in found), *["grad_out"] * (
            "grad_out" in keys
        )

    fields: dict[str, Any] = {field: named(field) for field in ("in_place", "may_alias", "batch_invariant")}
    if padded := set(fields["in_place"]) & set(map(whole_name, arguments.constraints.padding)):
        raise UsageError(
            f"{min(padded)} is both Padded and in_place. It is judged whole, so give it no padding."
        )
    precision = contract.precision
    if "inputs" in (precision.values() if isinstance(precision, Mapping) else [precision]):
        dtypes = [dtype_of(x) for x in arguments.args if x is not None and dtype_of(x) not in MINIFLOATS]
        precision = map_leaves(lambda name: coarsest(dtypes) if name == "inputs" else name, precision)
    return replace(contract, precision=precision, **fields)
