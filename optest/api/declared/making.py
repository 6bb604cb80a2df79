"""From a draft to a case, and from a case to the call that checks it, on one place in one dtype."""

from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from ...calls.call import Call, Change
from ...calls.modules import state_of
from ...calls.signatures import parameters_of
from ...calls.trees import flatten, map_leaves, named_leaves, rebuild, whole_name
from ...frameworks import Device, framework_of, get_framework, nearest_device
from ...frameworks.torch_modules import is_module_class, module_of
from ...frameworks.transfers import kept_for
from ...inputs.space import Draft, Fill
from ...numerics.arrays import Values, dtype_of, on_host, repeated
from ...numerics.errors import UsageError
from ...numerics.tolerances import Tolerance
from ...registry.operators import get_operator
from ...registry.places import Place
from ...results.cases import Case
from ...results.findings import Unfair, outside_domain
from ...results.records import Record
from ..arguments import Arguments, gather
from ..builders import Functions, Registered
from ..explicit.slots import read_arguments
from .declaration import Declaration
from .modules import Made, generated_state, made, seen_by
from .preparing import Preparation

UNBUILT = "unbuilt"
"""The op's constructor raised, where the reference's did not."""


class Maker:
    def __init__(self, declaration: Declaration, test: Any, place: Place | None, dtype: np.dtype) -> None:
        """With no place, it makes only cases, on the host."""
        self._on_host, place = place is None, place or Place("cpu")
        self.declaration, self.space, self.test = declaration, declaration.space, test
        self.place, self.dtype, self.device = place, dtype, Device(place.name, place.index)
        self._known_results: set[str] = set()
        self._latest: tuple[str, Made, Made] | None = None

    def case(self, draft: Draft, check: str) -> Case:
        leaves, attrs = self.space.realise(draft, self.dtype, self._fill)
        declared, sizes = self.declaration["inputs"], self.space.resolve(draft)[0]
        inputs = {
            n: rebuild(tree, [leaves[leaf] for leaf in named_leaves(n, tree)]) for n, tree in declared.items()
        }
        case = Case(inputs, attrs, check, draft.seed, sizes)
        if self._preparation:
            case = self.prepared(replace(case, drawn=self._preparation.taken(inputs)))
        op, reference = self._made(case)
        if module_of(op.function) is None:
            return case
        seen = seen_by(reference.function, op.function, case.inputs, case.attrs)
        state = generated_state(op.function, self.dtype, draft.seed, self._fill, seen)
        keys = self._state_keys(op.function, case)
        return replace(
            case,
            inputs={**case.inputs, **{keys[n]: x for n, x in state.items() if keys[n] not in case.inputs}},
        )

    def call(self, case: Case, record: Record) -> tuple[Call, Arguments]:
        subject, arguments = self.subject(case), self._arguments(case)
        if self._preparation:
            remade = partial(self._remade, case, arguments)
            arguments = replace(arguments, constraints=replace(arguments.constraints, remade=remade))
        if isinstance(subject, Registered):
            try:
                return subject.call(arguments, self.place, record, case.seed), arguments
            except ValueError as error:
                raise Unfair("out of domain") from error  # The operator's inference refuses it.
        framework = get_framework(self.declaration.framework)
        return subject.call(arguments, framework, self.device, record, case.seed), arguments

    def subject(self, case: Case) -> Functions | Registered:
        declaration, (op, reference) = self.declaration, self._made(case)
        if (
            reference.function is None
            and case.check == "output"
            and (declaration["draws"] or not declaration["chances"])
        ):
            raise UsageError(
                f"{declaration.cls.__name__} needs a reference: "
                f"write def reference(self, {', '.join([*declaration['inputs'], *self.space.attrs])})."
            )
        max_ulp = declaration["max_ulp"] if case.check == "output" else None
        shared = {
            "reference": reference.function,
            "reference_framework": declaration["reference_framework"] or "numpy",
            "contract": declaration.contract,
            "tolerance": Tolerance(declaration["rtol"], declaration["atol"], max_ulp=max_ulp),
        }
        if op.function is None:
            return Registered(operator=get_operator(declaration["op_type"]), **shared)
        roles = ("backward", "double_backward", "canonical", "draws", "chances")
        return Functions(
            op=op.function,
            out_dtype=declaration["out_dtype"],
            for_gradients=case.check != "output",
            known_results=self._known_results,
            **{name: declaration.function(name, self.test) for name in roles},
            **shared,
        )

    @cached_property
    def _fill(self) -> Fill:
        """Makes a large input where the kernel will run, from a stretch of values that is repeated."""
        if self.declaration["op"] is None or self._on_host:
            return repeated
        return partial(kept_for, get_framework(self.declaration.framework), self.device)

    @cached_property
    def _preparation(self) -> Preparation | None:
        declaration = self.declaration
        if (function := declaration.function("prepare", self.test)) is None:
            return None
        is_module = module_of(declaration["reference"]) is not None or is_module_class(
            declaration["reference"]
        )
        framework = get_framework(declaration["reference_framework"] or ("torch" if is_module else "numpy"))
        device = nearest_device(framework, self.device)
        return Preparation(function, framework, device, self.space.tensors, self.dtype)

    def prepared(self, case: Case) -> Case:
        """With what prepare makes of its drawn inputs. A case that was written by hand has none."""
        if not self._has_drawn(case):
            return case
        assert self._preparation
        entries = self._preparation(case.drawn, {**case.attrs, **case.sizes}, case.seed)
        attrs = {name: entries.pop(name, value) for name, value in case.attrs.items()}
        return replace(case, inputs={**case.inputs, **entries}, attrs=attrs)

    def _has_drawn(self, case: Case) -> bool:
        wanted = self._preparation.taken(self.declaration["inputs"]) if self._preparation else None
        return (
            wanted is not None and set(case.drawn) == set(wanted) and set(case.sizes) >= set(self.space.free)
        )

    def _remade(self, case: Case, first: Arguments, change: Change) -> Values:
        """The changed arguments, or none where more than their values would change."""
        if not self._has_drawn(case):
            return [None] * len(first.args)
        both = dict(case.drawn), {name: x for name, x in case.inputs.items() if name not in case.drawn}
        leaves = flatten(both)
        changed = change([leaf if framework_of(leaf) else None for leaf in leaves])
        drawn, rest = rebuild(
            both, [old if new is None else new for old, new in zip(leaves, changed, strict=True)]
        )
        inputs = {name: drawn[name] if name in drawn else rest[name] for name in case.inputs}
        try:
            again = self._arguments(self.prepared(replace(case, inputs=inputs, drawn=drawn)))
        except Unfair:
            return [None] * len(first.args)
        return again.args if _all_but_values(again) == _all_but_values(first) else [None] * len(first.args)

    def _made(self, case: Case) -> tuple[Made, Made]:
        functions = [self.declaration.function(role, self.test) for role in ("op", "reference")]
        if self.declaration.framework != "torch":
            return Made(functions[0]), Made(functions[1])
        known = {**case.attrs, **(case.sizes or self._sizes_of(case))}
        if self._latest is None or self._latest[0] != repr(known):
            with outside_domain():
                reference = made(functions[1], known, self.declaration["inputs"])
            try:
                op = made(functions[0], known, self.declaration["inputs"])
            except UsageError:
                raise
            except Exception as error:
                error.add_note(
                    f"The op was being made from {known}. If it need not take those, declare sizes."
                )
                raise Unfair(UNBUILT) from error
            self._latest = repr(known), op, reference
        return self._latest[1:]

    def _sizes_of(self, case: Case) -> dict[str, int]:
        """For a case that states none."""
        shapes = ((t.dims, np.shape(case.inputs.get(name, 0))) for name, t in self.space.tensors.items())
        return {
            dim: n
            for dims, shape in shapes
            for dim, n in zip(dims, shape, strict=False)
            if isinstance(dim, str)
        }

    def _state_keys(self, module: Any, case: Case) -> dict[str, str]:
        """The name in a case of each of a module's tensors."""
        taken = {*parameters_of(module), *case.attrs}
        return {
            name: f"self.{name}" if name in taken else name for table in state_of(module) for name in table
        }

    def _arguments(self, case: Case) -> Arguments:
        (op, reference), inputs = self._made(case), dict(case.inputs)
        if op.function is None:
            return self._slots(case)
        keys = self._state_keys(op.function, case)
        if missing := [key for key in keys.values() if key not in inputs]:
            raise UsageError(f"The case has no value for the module's {missing[0]}.")
        tables = state_of(op.function)
        weights, buffers = ({name: inputs.pop(keys[name]) for name in table} for table in tables)
        for name, given in {**weights, **buffers}.items():
            if tuple(given.shape) != tuple((own := {**tables[0], **tables[1]}[name]).shape):
                raise UsageError(
                    f"{name} has shape {list(given.shape)}, but the module's has {list(own.shape)}."
                )
        arguments = gather(inputs, case.attrs, weights, buffers)
        on_cpu = {
            name for name, tensor in self.space.tensors.items() if tensor.place and self.place.name != "cpu"
        }
        hosted = frozenset(name for name in arguments.names if {name, whole_name(name)} & on_cpu)
        args = [
            self._fill(x, x.shape) if isinstance(x, np.ndarray) and name not in hosted else x
            for name, x in zip(arguments.names, arguments.args, strict=True)
        ]
        frozen = {arguments.state[name] for name, own in tables[0].items() if not own.requires_grad}
        arguments = replace(
            arguments,
            args=args,
            hosted=hosted,
            is_fresh=True,
            constructed_with=op.arguments | reference.arguments,
        )
        return arguments.with_fixed(frozen)

    def _slots(self, case: Case) -> Arguments:
        operator = get_operator(self.declaration["op_type"])
        slots, inputs = [slot.name for slot in operator.inputs], case.inputs
        if not set(inputs) & set(slots) and len(inputs) <= len(slots):
            inputs = dict(zip(slots, inputs.values(), strict=False))
        inputs = map_leaves(lambda x: on_host(x) if framework_of(x) else x, dict(inputs))
        by_slot = {
            n: list(named_leaves(n, x).items()) if isinstance(x, list | tuple) else x
            for n, x in inputs.items()
        }
        return read_arguments(operator, by_slot, case.attrs, False)


def _all_but_values(arguments: Arguments) -> object:
    return (
        [None if x is None else (tuple(x.shape), dtype_of(x)) for x in arguments.args],
        repr((arguments.inputs.constants, arguments.attrs)),
        {name: flags.tobytes() for name, flags in arguments.constraints.padding.items()},
    )
