"""An operator from the registry."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...calls.call import Call, Results
from ...calls.contract import Contract
from ...calls.forward import Forward
from ...calls.routine import Routine
from ...frameworks import Array, Device, get_framework
from ...numerics.arrays import Values, dtype_of, on_host
from ...numerics.dtypes import FLOAT32, FLOAT64, as_dtype, is_inexact, with_precision
from ...numerics.errors import Unsupported
from ...registry.operators import ArraySpec, Kernel, Operator
from ...registry.places import Place, place_kind
from ...results.records import Record
from ..arguments import Arguments
from .subject import Subject, routine_of, with_names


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
        contract = with_names(chosen.contract | self.contract, arguments)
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
        reference = None
        if self.reference:
            bare = Forward(arguments.inputs, attrs, chosen.forward, "op", kernel.framework, kernel.device)
            forward = self._true_forward(
                self.reference, "reference", replace(arguments, attrs=stated), bare, record
            )
            reference = routine_of(forward, arguments, record, Contract())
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

        device = Device(place.name, place.index)
        forward = Forward(
            arguments.inputs, attrs, kernel.forward, "op", framework, device, specs, same_place=True
        )
        return routine_of(forward, arguments, record, contract, kernel.backward, kernel.double_backward)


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
