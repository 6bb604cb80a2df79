"""The thing under test, bound to arrays: plain functions, or a registered operator."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np

from ..calls.call import Call, Results
from ..calls.contract import Contract
from ..calls.routine import Routine
from ..calls.signatures import Binding, Function, Inputs, name_of
from ..calls.trees import flatten, rebuild
from ..errors import Unsupported, UsageError, unknown_name
from ..frameworks import Array, Device, Framework, get_framework
from ..numerics.arrays import Values, dtype_of, on_host
from ..numerics.dtypes import FLOAT32, FLOAT64, as_dtype, is_inexact, with_precision
from ..numerics.tolerances import Tolerance
from ..registry.operators import ArraySpec, Kernel, Operator
from ..registry.places import Place, place_kind
from ..results.records import Record


@dataclass(frozen=True)
class Arguments:
    """One call's inputs, flattened, with None for whatever is not an array."""

    inputs: Inputs
    args: Values
    names: Sequence[str]
    attrs: Mapping[str, Any]

    @property
    def dtype(self) -> np.dtype:
        """What the check is filed under: the first float type, or else the first type."""
        dtypes = [dtype_of(arg) for arg in self.args if arg is not None]
        return next(filter(is_inexact, dtypes), dtypes[0])

    def positions(self, chosen: Any, keyword: str) -> list[int]:
        """The flat positions of the inputs that `chosen` gives by name or by number."""
        groups = rebuild(self.inputs.nesting, range(len(self.args)))
        known: dict[str | int, Any] = dict(zip(self.names, range(len(self.args)), strict=True))
        known |= dict(enumerate(groups)) | dict(zip(self.inputs.names, groups, strict=True))
        found = set()
        for key in [chosen] if isinstance(chosen, str | int) else chosen:
            if key not in known:
                raise unknown_name("input", key, dict.fromkeys([*self.inputs.names, *self.names]), keyword)
            found.update(flatten(known[key]))
        return sorted(found)


@dataclass(frozen=True, kw_only=True)
class Subject:
    """What a test says beside its inputs."""

    reference: Function | None = None
    reference_framework: str | None = None
    """None is the framework and device of the kernel."""
    contract: Contract = field(default_factory=Contract)
    tolerance: Tolerance = field(default_factory=Tolerance)

    def __post_init__(self) -> None:
        if not isinstance(self.contract, Contract):
            raise UsageError(f"contract={self.contract!r} is not a Contract: write optest.Contract(...).")
        for role in ("op", "backward", "double_backward", "reference"):
            value = getattr(self, role, None)
            if not callable(value) and (value is not None or (role == "op" and hasattr(self, role))):
                raise UsageError(f"{role} must be a function, but it is {type(value).__name__}.")

    def _reference(
        self, arguments: Arguments, framework: Framework, device: Device, record: Record
    ) -> Routine | None:
        if self.reference is None:
            return None
        if self.reference_framework is not None:
            framework, own = get_framework(self.reference_framework), framework
            # On the kernel's device where it can be, so that nothing travels.
            device = device if framework is own else Device(framework.places[0])
        binding = Binding(arguments.inputs, arguments.attrs, self.reference, role="reference")
        return replace(binding.routine(framework, device, record, Contract()), precision=FLOAT64)

    def _call(
        self, arguments: Arguments, kernel: Routine, contract: Contract, seed: int, **fields: Any
    ) -> Call:
        loosening = {k: v for k, v in contract.declared().items() if (k, v) not in _STRICTER}
        kernel.record.count(0, [f"{name}={value!r}" for name, value in loosening.items()])
        return Call(
            kernel,
            arguments.args,
            arguments.names,
            seed,
            arguments.attrs,
            contract=contract,
            tolerance=self.tolerance,
            **fields,
        )


_STRICTER = [("deterministic", True), ("subnormals", True)]


def _with_names(contract: Contract, arguments: Arguments) -> Contract:
    """The contract with the inputs that it overwrites given by name."""
    for key in contract.precision if isinstance(contract.precision, Mapping) else ():
        if not isinstance(key, int):
            arguments.positions(key, "Contract(precision=)")
    inputs = [key for key in contract.in_place if key != "grad_out"]
    names = [arguments.names[k].partition("[")[0] for k in arguments.positions(inputs, "Contract(in_place=)")]
    return replace(contract, in_place=(*names, *(["grad_out"] if "grad_out" in contract.in_place else [])))


@dataclass(frozen=True, kw_only=True)
class Functions(Subject):
    op: Function
    backward: Function | None = None
    double_backward: Function | None = None
    out_dtype: Any = None

    @property
    def name(self) -> str:
        return name_of(self.op)

    def call(
        self, arguments: Arguments, framework: Framework, device: Device, record: Record, seed: int
    ) -> Call:
        contract = _with_names(self.contract, arguments)
        reference = self._reference(arguments, framework, device, record)
        declared = [None if d is None else as_dtype(d) for d in flatten(self.out_dtype)]
        expected = cache(lambda: [ArraySpec(tuple(e.shape), dtype_of(e)) for e in reference(arguments.args)])  # type: ignore[misc]

        def specs(arrays: Sequence[Array]) -> list[ArraySpec]:
            dtypes = [as_dtype(x.dtype) for x in arrays if x is not None]
            working = next(filter(is_inexact, dtypes), FLOAT32)
            own = (declared + [None] * len(expected()))[: len(expected())]
            return [
                ArraySpec(spec.shape, with_precision(spec.dtype, working) if dtype is None else dtype)
                for spec, dtype in zip(expected(), own, strict=True)
            ]

        functions = self.op, self.backward, self.double_backward
        binding = Binding(arguments.inputs, arguments.attrs, *functions, specs=specs if reference else None)
        kernel = binding.routine(framework, device, record, contract)
        wide = [replace(kernel, precision=dtype) for dtype in (FLOAT64, FLOAT32)]
        return self._call(
            arguments,
            kernel,
            contract,
            seed,
            reference=reference,
            wide_kernels=wide,
            results=Results(dtypes=declared),
        )


@dataclass(frozen=True, kw_only=True)
class Registered(Subject):
    operator: Operator
    numeric_place: Place | None = None
    """Where the wide kernel runs. None tries the CPU, then the kernel's own place."""

    @property
    def name(self) -> str:
        return self.operator.op_type

    def kernel(self, arguments: Arguments, place: Place) -> Kernel:
        return self.operator.kernel(place, _first_dtype(arguments.args), arguments.attrs)

    def call(self, arguments: Arguments, place: Place, record: Record, seed: int) -> Call:
        attrs, chosen = self.operator.kernel_attrs(arguments.attrs), self.kernel(arguments, place)
        record.library = chosen.library
        needed = {"grad": ["backward"], "double_grad": ["backward", "double_backward"]}.get(record.check, [])
        missing = [name for name in needed if getattr(chosen, name) is None]
        if missing and not get_framework(place_kind(place.name).framework).differentiates:
            raise Unsupported(f"The {place.name} kernel of {self.name} has no {missing[0]}.")
        contract = _with_names(chosen.contract | self.contract, arguments)
        kernel = self._routine(arguments, chosen, place, attrs, record, contract)
        wide = []
        for precision in (FLOAT64, FLOAT32):
            for where in [self.numeric_place] if self.numeric_place else dict.fromkeys([Place("cpu"), place]):
                try:
                    other = self.operator.kernel(
                        where, with_precision(_first_dtype(arguments.args), precision), arguments.attrs
                    )
                except Unsupported:
                    continue
                widen = self.operator.widen_attrs
                own = (
                    widen(dict(attrs), with_precision(_first_dtype(arguments.args), precision))
                    if widen
                    else attrs
                )
                same = other is chosen and where == place and own == attrs
                routine = (
                    kernel if same else self._routine(arguments, other, where, own, record, other.contract)
                )
                wide.append(replace(routine, precision=precision))
        stated = {name: value for name, value in arguments.attrs.items() if name in attrs}
        reference = self._reference(replace(arguments, attrs=stated), kernel.framework, kernel.device, record)
        specs = self._infer(arguments, _stand_ins(arguments.args, arguments.args), attrs)
        return self._call(
            arguments,
            kernel,
            contract,
            seed,
            reference=reference,
            wide_kernels=wide,
            registered=True,
            results=Results(
                self._output_names(len(specs)),
                [as_dtype(spec.dtype) for spec in specs],
                [tuple(spec.shape) for spec in specs],
            ),
        )

    def _output_names(self, count: int) -> list[str]:
        slots = self.operator.outputs
        members = range(count - len(slots) + 1)
        return [
            f"output {slot.name}{end}"
            for slot in slots
            for end in ([f"[{k}]" for k in members] if slot.many else [""])
        ]

    def _infer(self, arguments: Arguments, args: Values, attrs: Mapping[str, Any]) -> list[ArraySpec]:
        specs = arguments.inputs.call(self.operator.infer, "infer", (), args, attrs)
        slots = [specs] if isinstance(specs, ArraySpec) else specs
        return [spec for slot in slots for spec in ([slot] if isinstance(slot, ArraySpec) else slot)]

    def _routine(
        self,
        arguments: Arguments,
        kernel: Kernel,
        place: Place,
        attrs: dict[str, Any],
        record: Record,
        contract: Contract,
    ) -> Routine:
        framework = get_framework(place_kind(place.name).framework)

        def specs(arrays: Sequence[Array]) -> list[ArraySpec]:
            return self._infer(arguments, _stand_ins(arguments.args, arrays), attrs)

        functions = kernel.forward, kernel.backward, kernel.double_backward
        binding = Binding(arguments.inputs, attrs, *functions, specs=specs)
        return binding.routine(framework, Device(place.name, place.index), record, contract, same_place=True)


def _stand_ins(args: Values, typed: Sequence[Array]) -> Values:
    """NumPy arrays for inference, in the dtypes of `typed`. Large float ones are not worth fetching."""

    def stand_in(arg: Array, dtype: np.dtype) -> np.ndarray:
        if not is_inexact(dtype) or (isinstance(arg, np.ndarray) and arg.dtype == dtype):
            return on_host(arg)
        return np.broadcast_to(np.zeros((), dtype), tuple(arg.shape))

    return [
        None if old is None else stand_in(old, dtype_of(new)) for old, new in zip(args, typed, strict=True)
    ]


def _first_dtype(arrays: Sequence[Any]) -> Any:
    return next(dtype_of(array) for array in arrays if array is not None)
