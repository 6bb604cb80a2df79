"""One real call, with copies of all that it was given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ...calls.call import Call
from ...calls.contract import HAZARDS, Contract
from ...calls.modules import state_of
from ...calls.routine import NewArray, NotDifferentiable
from ...calls.signatures import Function, positional_names
from ...calls.trees import flatten, map_leaves
from ...checks.gradient.cotangents import cotangents_for
from ...frameworks import Array, framework_of
from ...frameworks.torch_programs import autocast, autocast_dtype
from ...frameworks.transfers import settled
from ...numerics.arrays import Values, cast, dtype_of, namespace, on_host, same_bits, working_dtype
from ...numerics.dtypes import is_inexact
from ...numerics.errors import Unsupported, tolerated
from ...numerics.tolerances import step_error
from ...results.findings import Finding
from ...results.messages import describe_inputs, inputs_at
from ...results.records import Record
from ..arguments import gather
from ..boundary import operator_name
from ..builders import Functions
from ..reading import Read, read_inputs
from .adapted import Adapted, detached_copy, with_copied_objects
from .bound import Bound

OF_VALUES = ("first call", "repeat", "changed inputs", "redraws", "sign of zero")
"""The hazards that depend on a call's values, and so are worth making at every check."""
_SHOWN_ARRAYS = 8
"""A model has too many weights to list."""


@dataclass(frozen=True)
class Terms:
    """All that says how a real call is repeated, beside its arrays. A saved case holds these."""

    names: Sequence[str]
    keywords: Sequence[str]
    """The inputs that came by keyword."""
    layer: str | None = None
    """The submodule that was called."""
    autocast: str | None = None
    modes: Mapping[str, bool] = field(default_factory=dict)
    """Whether the module, and each submodule that differs, was training."""
    overwritten: Sequence[str] = ()
    """The inputs that a layer overwrote. Whether it may is for its parent's check to say."""
    absent: Sequence[bool] = ()
    """For each output of a layer, whether it was None."""
    out_dtypes: Sequence[str | None] = ()
    """Under autocast."""
    hazards: Sequence[str] | None = None
    """Those that it gets beside `OF_VALUES`. None is all."""


@dataclass(frozen=True)
class Snapshot:
    read: Read
    terms: Terms
    cotangents: Values = ()
    outputs: Values = field(default=(), repr=False)
    """What the program got, which then stands for the first call's results."""
    left: Mapping[int, Array] = field(default_factory=dict, repr=False)
    """Likewise, what was left in the inputs that changed, by position."""

    @staticmethod
    def before(
        op: Function, args: Sequence[Any], kwargs: Mapping[str, Any], copy_weights: bool = True
    ) -> "Snapshot":
        given = _with_numbers(with_copied_objects((args, kwargs), detached_copy, set()))
        inputs, keywords, attrs = by_name(op, *given)
        read = read_inputs(Adapted(op, list(inputs), keywords), list(inputs.values()), attrs, copy_weights)
        return Snapshot(read, Terms(list(inputs), keywords, autocast=autocast_dtype(read.device.place)))

    def with_terms(self, **terms: Any) -> "Snapshot":
        return replace(self, terms=replace(self.terms, **terms))

    def returning(self, outputs: Sequence[Any]) -> "Snapshot":
        """Autocast, not the kernel, chooses the types of the outputs."""
        dtypes = [dtype_of(y).name if framework_of(y) else None for y in outputs]
        return self.with_terms(out_dtypes=dtypes) if self.terms.autocast else self

    def after(
        self, op: Function, args: Sequence[Any], kwargs: Mapping[str, Any], returned: Any
    ) -> "Snapshot":
        """With the results that the program got."""
        inputs, _, attrs = by_name(op, args, kwargs)
        before, now = self.read.arguments, gather(inputs, attrs, *state_of(op))
        live = dict(zip(now.names, now.args, strict=True))
        left = {
            k: settled(live[name], copy=True)
            for k, (name, x) in enumerate(zip(before.names, before.args, strict=True))
            if x is not None and name not in before.inputs.weights and live.get(name) is not None
            if not same_bits(x, settled(live[name]))
        }
        outputs = [settled(y, copy=True) if framework_of(y) else None for y in flatten(returned)]
        return replace(self, outputs=outputs, left=left)

    def record(self, op: Function, check: Any) -> Record:
        return Record(operator_name(op), check, self.read.device.place, self.read.arguments.dtype.name)

    def findings(
        self, op: Function, reference: Function, contract: Contract, record: Record, seed: int
    ) -> list[Finding]:
        """Of the gradients if the record is for those, and otherwise of the outputs."""
        read, terms, place = self.read, self.terms, self.read.device.place
        kernel = Adapted(op, terms.names, terms.keywords, terms.overwritten)
        kernel.autocast = (place, terms.autocast) if terms.autocast else None
        # A layer's reference may work in place where the op does not.
        cloned = () if terms.layer is None else terms.names
        truth = Adapted(reference, terms.names, terms.keywords, cloned, terms.absent, is_reference=True)
        kernel.modes = truth.modes = terms.modes
        subject = Functions(
            op=kernel,
            reference=truth,
            contract=contract,
            out_dtype=tuple(terms.out_dtypes) or None,
            for_gradients=record.check != "output",
        )
        with autocast(place, None):
            call = subject.call(read.arguments, read.framework, read.device, record, seed)
            if terms.autocast and not contract.precision and _feels_autocast(call, kernel):
                subject = replace(subject, contract=replace(contract, precision=terms.autocast))
                call = subject.call(read.arguments, read.framework, read.device, record, seed)
            call = replace(call, layouts=read.layouts_for(call))
            if terms.hazards is not None:
                skipped = [name for name in HAZARDS if name not in (*OF_VALUES, *terms.hazards)]
                call = replace(call, contract=replace(call.contract, skip=(*contract.skip, *skipped)))
            if record.check == "output":
                bound = Bound(_starting_with(self, call) if self.outputs else call)
            else:
                wrt = [k for k in call.differentiable() if k in read.marked]
                bound = self.with_cotangents(Bound(call, wrt))
            findings = bound.as_coarse_as_layers(reference, terms.layer is not None).findings()
        for sentence in kernel.notes():
            record.note(sentence)
        return findings

    def described(self, finding: Finding, seed: int) -> dict[str, str]:
        arguments = self.read.arguments
        constants = {arguments.names[k]: x for k, x in arguments.inputs.constants.items()}
        return described(arguments.names, arguments.args, {**constants, **arguments.attrs}, finding, seed)

    def with_cotangents(self, bound: Bound) -> Bound:
        if not self.cotangents:
            _require_link(bound)
            return bound
        real = [c for c in self.cotangents if c is not None]
        # Against zeros, or the overflow of a scaled loss, any backward would pass.
        if not all(map(_is_finite, real)) or not any(bool((c != 0).any()) for c in real):
            bound.call.record.note("A real cotangent was all zeros or not finite, so a random one was used.")
            return bound
        unused = frozenset(k for k, c in enumerate(self.cotangents) if c is None)
        given = [None if c is None else on_host(c) for c in self.cotangents]
        # What is left in an input follows the outputs, and has no real cotangent.
        given += [None] * len(bound.call.args)
        return bound._replace(call=bound.call.with_results(ignored=unused), cotangents=given)

    def inherits_nan(self) -> bool:
        """Whether an input is past saving already. A mask's negative infinity is not."""
        arguments = self.read.arguments
        named = zip(arguments.names, arguments.args, strict=True)
        given = (x for name, x in named if x is not None and name not in arguments.state.values())
        return any(
            not bool((cast(x, working_dtype(x)).real < np.inf).all())
            for x in given
            if is_inexact(dtype_of(x))
        )


def described(
    names: Sequence[str], args: Values, attrs: Mapping[str, Any], finding: Finding, seed: int
) -> dict[str, str]:
    """The lines of a message that give a call's inputs."""
    shown = describe_inputs(names[:_SHOWN_ARRAYS], args[:_SHOWN_ARRAYS], attrs)
    more = f", {len(names) - _SHOWN_ARRAYS} more arrays" if len(names) > _SHOWN_ARRAYS else ""
    return {"inputs": f"{shown}{more}, seed {seed}", "where": inputs_at(finding, names, args)}


def for_layers(contract: Contract) -> Contract:
    """A model's contract, whose names and positions mean nothing to its layers."""
    precision = contract.precision
    if isinstance(precision, Mapping):
        names = set(precision.values())
        precision = "inputs" if "inputs" in names else max(names, key=step_error, default=None)
    return replace(contract, in_place="grad_out", may_alias=(), batch_invariant=(), precision=precision)


def by_name(
    op: Function, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[dict[str, Any], list[str], dict[str, Any]]:
    """The inputs, the names of those that came by keyword, and the keywords that hold no array."""
    own = positional_names(op)
    inputs = {own[k] if k < len(own) else f"input_{k}": x for k, x in enumerate(args)}
    keywords = [name for name, x in kwargs.items() if any(map(framework_of, flatten(x)))]
    attrs = {name: x for name, x in kwargs.items() if name not in keywords}
    return inputs | {name: kwargs[name] for name in keywords}, keywords, attrs


def _with_numbers(tree: Any) -> Any:
    """Beside another framework's arrays, a NumPy scalar is a setting."""
    if all(isinstance(x, np.ndarray | np.generic) for x in filter(framework_of, flatten(tree))):
        return tree
    return map_leaves(lambda x: x.item() if isinstance(x, np.generic) else x, tree)


def _feels_autocast(call: Call, kernel: Adapted) -> bool:
    """An op that autocast leaves alone, such as a float32 norm, has no excuse in it."""
    kept = kernel.autocast
    with tolerated():
        try:
            under, kernel.autocast = call.kernel(call.args), None
            pairs = zip(under, call.kernel(call.args), strict=True)
            return not all(a is b or same_bits(a, b) for a, b in pairs)
        finally:
            kernel.autocast = kept
    return True


def _require_link(bound: Bound) -> None:
    """A reference that stops every gradient means to, so differences have no say."""
    call = bound.call
    backward = call.backward(cotangents_for(call, call.kernel(call.args), None), bound.wrt or ())
    assert backward.reference
    try:
        backward.reference(backward.args)
    except NotDifferentiable:
        raise Unsupported("The reference has no gradient either.") from None


def _is_finite(array: Array) -> bool:
    return bool(namespace(array).isfinite(cast(array, working_dtype(array))).all())


def _starting_with(real: Snapshot, call: Call) -> Call:
    """A fault that shows only in the program's own call, as a cold cache's does, must count."""
    pending, function = [real], call.kernel.function

    def first_real(arrays: Sequence[Array], new_array: NewArray) -> list[Array]:
        results = list(function(arrays, new_array))
        if pending and pending.pop():
            left = {id(arrays[k]): x for k, x in real.left.items() if x.shape == arrays[k].shape}
            for k, y in enumerate(results):
                got = real.outputs[k] if k < len(real.outputs) else None
                results[k] = left.get(id(y), y) if got is None or y is None else got
        return results

    return replace(call, kernel=replace(call.kernel, function=first_real))
