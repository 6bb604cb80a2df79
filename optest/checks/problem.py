"""Everything that a check needs, whichever of the three forms it was written in."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from ..contract import Contract
from ..errors import UsageError
from ..inputs.layouts import Layout
from ..numerics.dtypes import FLOAT8, FLOAT32, is_inexact, unit_roundoff
from ..numerics.sensitivity import Values
from ..numerics.tolerances import Standard, Tolerance, coarsest, computing_dtypes
from ..records import Record
from .routine import Routine


@dataclass
class Problem:
    kernel: Routine
    args: Values
    """In the kernel's own dtypes."""
    names: Sequence[str]
    rng: np.random.Generator
    attrs: Mapping[str, Any] = field(default_factory=dict)
    """For messages: the routines have them bound."""
    layouts: Sequence[Layout | None] = ()
    """Of the caller's arrays, which the first call keeps."""
    reference: Routine | None = None
    wide_kernels: Sequence[Routine] = ()
    """The operator itself in wider types, best first. They may not exist."""
    wide_trust: Literal["declared", "harmless", "unsafe"] = "unsafe"
    """Whether the operator claims to have them, and if not, whether trying one can do harm."""
    contract: Contract = field(default_factory=Contract)
    tolerance: Tolerance = field(default_factory=Tolerance)
    result_names: Sequence[str] = ()
    result_dtypes: Sequence[np.dtype | None] = ()
    result_shapes: Sequence[tuple[int, ...]] = ()
    """With `result_dtypes`, what the operator's inference or the caller says, if either does."""
    ignored: frozenset[int] = frozenset()
    """Results whose values are not judged."""
    cotangents: int = 0
    """How many of `args` are cotangents. If any is, the kernel is a backward."""
    needs_every_gradient: bool = False
    """The caller named the inputs to differentiate, so None for one of them is a fault."""
    generated: bool = False
    """optest chose the values, so it must make sure that they are fair."""
    exhaustive: bool = False
    typical: bool = True
    """The values are the caller's, or the most ordinary that are generated."""
    coherent: Values = ()
    """A backward's cotangents for the call with changed inputs."""
    result_size: int = 0
    """Elements in the kernel's last results."""
    degenerate: bool = False
    """A generated size is 1 or 2, which leaves a normalisation no freedom and its gradient nothing."""
    redraw: Callable[[], Values] | None = None
    """Other values, drawn as these were."""

    @property
    def record(self) -> Record:
        return self.kernel.record

    def subject(self, k: int) -> str:
        return self.result_names[k] if self.result_names else f"output {k}"

    def result_dtype(self, k: int) -> np.dtype | None:
        return self.result_dtypes[k] if k < len(self.result_dtypes) else None

    def with_args(self, args: Values) -> "Problem":
        """The same problem at other values, of optest's choosing."""
        other = replace(self, args=args, generated=True, typical=False)
        other.wide = self.wide
        return other

    def standard(self, storage: np.dtype, *others: np.dtype) -> Standard:
        row = coarsest([*computing_dtypes(self.args), storage, *others], self.contract.precision)
        return Standard(row, storage, bool(self.cotangents), self.tolerance, self.contract.subnormals)

    @cached_property
    def wide(self) -> Routine | None:
        """What stands for the true function: the reference, or else the widest kernel that works."""
        return self.reference or next((wide for wide in self.wide_kernels if self._works(wide)), None)

    def _works(self, wide: Routine) -> bool:
        if self.is_kernel(wide):
            return True
        try:
            results = wide(self.args)
        except UsageError:
            raise
        except Exception:
            return False
        floats = [r.dtype for r in results if r is not None and is_inexact(r.dtype)]
        return all(unit_roundoff(dtype) <= unit_roundoff(FLOAT32) for dtype in floats)

    def is_kernel(self, wide: Routine) -> bool:
        """Whether `wide` is the very kernel under test, and so no second opinion."""
        own = {unit_roundoff(arg.dtype) for arg in self.args if arg is not None and is_inexact(arg.dtype)}
        return wide.function is self.kernel.function and own <= {unit_roundoff(wide.precision)}

    def differentiable(self) -> list[int]:
        return [
            k
            for k, arg in enumerate(self.args)
            if arg is not None and is_inexact(arg.dtype) and arg.dtype not in FLOAT8
        ]

    def derived(self, cotangents: Values, wrt: Sequence[int]) -> "Problem":
        """The problem whose kernel is this one's backward."""
        count = len(cotangents)
        kernel = self.kernel.backward(count, wrt)
        if kernel is None:
            needed = "double_backward" if self.cotangents else "backward"
            raise UsageError(
                f"{self.kernel.framework.name} cannot differentiate {self.record.operator}: give a {needed}."
            )
        wide = [
            replace(kernel, precision=w.precision)
            if w.function is self.kernel.function
            else w.backward(count, wrt)
            for w in self.wide_kernels
        ]
        stem = "grad_grad" if self.cotangents else "grad_out"
        order = "second-order " if self.cotangents else ""
        return replace(
            self,
            kernel=kernel,
            args=[*cotangents, *self.args],
            names=[*(stem if count == 1 else f"{stem}[{k}]" for k in range(count)), *self.names],
            layouts=[None] * count + list(self.layouts) if self.layouts else (),
            reference=self.reference and self.reference.backward(count, wrt),
            wide_kernels=[w for w in wide if w],
            result_names=[f"the {order}gradient of {self.names[k]}" for k in wrt],
            result_dtypes=[np.asarray(self.args[k]).dtype for k in wrt],
            result_shapes=[np.asarray(self.args[k]).shape for k in wrt],
            ignored=frozenset(),
            cotangents=count,
            redraw=None,
        )
