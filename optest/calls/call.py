"""Everything that a verdict depends on, whichever of the three forms the test was written in."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ..inputs.layouts import Layout
from ..numerics.arrays import Values, dtype_of
from ..numerics.dtypes import BFLOAT16, FLOAT32, MINIFLOATS, is_inexact, unit_roundoff
from ..numerics.errors import UsageError
from ..numerics.tolerances import Standard, Tolerance, coarsest, step_error
from ..results.records import Record
from .contract import Contract
from .routine import Routine
from .trees import whole_name

Change = Callable[[Values], Values]
LATER_MARGIN = 2
"""At other values: a stale value is far out, and a near miss would be a second chance of bad luck."""


@dataclass(frozen=True)
class Results:
    """What is known of the kernel's results beforehand, from an operator's inference or from the caller."""

    names: Sequence[str] = ()
    dtypes: Sequence[np.dtype | None] = ()
    shapes: Sequence[tuple[int, ...]] = ()
    ignored: frozenset[int] = frozenset()
    """Those whose values are not judged."""
    label: Callable[[int], str] = "output {}".format
    """Names a result once the kernel has run, where there are no `names`."""
    true_label: Callable[[int], str] = "output {}".format
    """The same for the reference."""
    keys: Sequence[str] = ()
    """Of gradients: the names by which a tolerance or a precision is given for each."""

    def name(self, k: int) -> str:
        return self.names[k] if self.names else self.label(k)

    def dtype(self, k: int) -> np.dtype | None:
        return self.dtypes[k] if k < len(self.dtypes) else None


@dataclass(frozen=True)
class Constraints:
    """What other values of the inputs must respect. Inputs go by name, which a backward's arguments keep."""

    fixed: frozenset[str] = frozenset()
    """Neither changed nor differentiated, as a module's buffers are."""
    padding: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Flags for the elements that the kernel must not read."""
    weights: frozenset[str] = frozenset()
    """A module's parameters."""
    state: frozenset[str] = frozenset()
    """Those and its buffers."""
    remade: Callable[[Change], Values] | None = None
    """Where the inputs were made from drawn values: the inputs again, once those are changed."""


class Chance(NamedTuple):
    """Of a random op. Its last argument is then what it draws, for the reference."""

    drawing: Callable[[int], Routine]
    """For a seed: the function that gives the kernel's own draws."""
    chances: Routine


@dataclass(frozen=True)
class Call:
    kernel: Routine
    args: Values
    """In the kernel's own dtypes."""
    names: Sequence[str]
    seed: int
    attrs: Mapping[str, Any] = field(default_factory=dict)
    """For messages: the routines have them bound."""
    layouts: Sequence[Layout | None] = ()
    """Of the caller's arrays, which the first call keeps."""
    reference: Routine | None = None
    wide_kernels: Sequence[Routine] = ()
    """The operator itself in wider types, best first."""
    registered: bool = False
    """The operator claims to have those. Otherwise they may not work."""
    contract: Contract = field(default_factory=Contract)
    tolerance: Tolerance = field(default_factory=Tolerance)
    results: Results = field(default_factory=Results)
    cotangents: int = 0
    """How many of `args` are cotangents. If any is, the kernel is a backward."""
    generated: bool = False
    """optest chose the values, so it gives no verdict where they are unfair."""
    exhaustive: bool = False
    thorough: bool = True
    """False leaves out the hazards that a call like this one has been through."""
    typical: bool = True
    """False also leaves out those that depend on neither values nor sizes."""
    margin: float = 1
    """Times its limits, that a result may be out."""
    trains: bool = True
    """False for an op that is declared to be forward-only."""
    hurried: bool = False
    """It is there to show a gross fault, so it gets one call and no search for small errors."""
    constraints: Constraints = field(default_factory=Constraints)
    chance: Chance | None = None
    forward: "Call | None" = None
    """Of a backward, whose results are the gradients of that call's arguments `wrt`."""
    wrt: Sequence[int] = ()

    @property
    def record(self) -> Record:
        return self.kernel.record

    def rng(self, purpose: str) -> np.random.Generator:
        """One for each purpose, so that no draw depends on which others were needed."""
        return np.random.default_rng([self.seed, zlib.crc32(purpose.encode())])

    @property
    def origin(self) -> "Call":
        """The forward, whose arguments are the last of this call's."""
        return self.forward.origin if self.forward else self

    def tolerance_of(self, k: int) -> Tolerance:
        return self.tolerance.of(self.results.keys[k] if self.results.keys else k)

    def with_args(self, args: Values) -> "Call":
        """The same call at other values, of optest's choosing."""
        return replace(self, args=args, generated=True, margin=LATER_MARGIN)

    def with_results(self, **known: Any) -> "Call":
        return replace(self, results=replace(self.results, **known))

    def float_dtypes(self, count: int | None = None) -> list[np.dtype]:
        """Of the first `count` arguments, or all: those to compute in. float8 is only stored."""
        dtypes = [dtype_of(arg) for arg in self.args[:count] if arg is not None]
        return [dtype for dtype in dtypes if is_inexact(dtype) and dtype not in MINIFLOATS]

    def standard(self, k: int, storage: np.dtype, *others: np.dtype) -> Standard:
        """A result is held to its own dtype. A backward may reuse outputs, which its cotangents stand for."""
        if storage in MINIFLOATS:
            own = self.float_dtypes() or [BFLOAT16]
        else:
            own = [storage if is_inexact(storage) else FLOAT32]
        dtypes = [
            *own,
            *(dtype for dtype in others if dtype not in MINIFLOATS),
            *self.float_dtypes(self.cotangents),
        ]
        precision = coarsest(dtypes, self.contract.precision_of(k))
        return Standard(
            storage, precision, self.tolerance_of(k), self.contract.subnormals, bool(self.cotangents)
        )

    def true_function(self) -> Routine | None:
        """The reference, or else the widest form of the kernel that works."""
        return self.reference or next(filter(self._works, self.wide_kernels), None)

    def _works(self, wide: Routine) -> bool:
        if self.registered or self.is_kernel(wide):
            return True
        try:
            results = wide(self.args)
        except UsageError:
            raise
        except Exception:
            return False
        return all(unit_roundoff(dtype_of(y)) <= unit_roundoff(FLOAT32) for y in results if y is not None)

    def is_kernel(self, wide: Routine) -> bool:
        """Whether `wide` is the very kernel under test, and so no second opinion."""
        own = {unit_roundoff(dtype_of(arg)) for arg in self.args if arg is not None} - {0}
        return wide.function is self.kernel.function and own <= {unit_roundoff(wide.precision)}

    def differentiable(self) -> list[int]:
        named = enumerate(zip(self.names, self.args, strict=True))
        floats = ((k, name) for k, (name, x) in named if x is not None and is_inexact(dtype_of(x)))
        return [k for k, name in floats if name not in self.constraints.fixed]

    def backward(self, cotangents: Values, wrt: Sequence[int]) -> "Call":
        """The call whose kernel is this one's backward."""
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
        results = Results(
            [f"the {order}gradient of {self.names[k]}" for k in wrt],
            # A gradient needs more range than float8 has, and is mostly given a wider type.
            [None if dtype_of(self.args[k]) in MINIFLOATS else dtype_of(self.args[k]) for k in wrt],
            [tuple(self.args[k].shape) for k in wrt],
            keys=[whole_name(self.names[k]) for k in wrt],
        )
        return replace(
            self,
            contract=self._backward_contract(count, wrt),
            kernel=kernel,
            args=[*cotangents, *self.args],
            names=[*(stem if count == 1 else f"{stem}[{k}]" for k in range(count)), *self.names],
            layouts=[None] * count + list(self.layouts) if self.layouts else (),
            reference=self.reference and self.reference.backward(count, wrt, must_link=not self.cotangents),
            wide_kernels=[w for w in wide if w],
            results=results,
            cotangents=count,
            forward=self,
            wrt=wrt,
        )

    def _backward_contract(self, outputs: int, wrt: Sequence[int]) -> Contract:
        """With precisions by the gradients' positions. Each gradient shares those of the outputs."""
        declared = self.contract.precision
        if not isinstance(declared, Mapping):
            return self.contract
        keys = {j: [*range(outputs), whole_name(self.names[k])] for j, k in enumerate(wrt)}
        found = {j: [declared[key] for key in own if key in declared] for j, own in keys.items()}
        by_position: dict[int | str, str] = {
            j: max(names, key=step_error) for j, names in found.items() if names
        }
        return replace(
            self.contract,
            precision={**{n: p for n, p in declared.items() if isinstance(n, str)}, **by_position},
        )
