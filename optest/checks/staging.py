"""One watched call of a kernel: its arguments laid out and fenced, and inspected afterwards."""

from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np

from ..frameworks import Array
from ..inputs.layouts import Layout, dense
from ..numerics.dtypes import is_inexact, same_bits, widen
from ..numerics.sensitivity import Values
from .findings import Fault, Finding
from .memory import NAN_GUARD, Arena, Slab
from .problem import Problem


class Stage:
    """A place in memory for each argument. Its calls raise `Fault` if the kernel writes where it must not."""

    def __init__(self, problem: Problem, layouts: Sequence[Layout | None] = ()) -> None:
        self.problem, self.kernel = problem, problem.kernel
        self.framework, self.device = self.kernel.framework, self.kernel.device
        self.fenced = problem.contract.fenced and self.framework.has_views
        self.slabs = {
            k: Slab(self.framework, self.device, arg, (layouts and layouts[k]) or dense(arg.shape))
            for k, arg in enumerate(problem.args)
            if arg is not None and self.framework.has_views
        }

    def call(self, args: Values, guard: int = NAN_GUARD) -> Values:
        with self.kernel.active(args):
            arrays = self._load(args, guard)
            arena = Arena(self.framework, self.device)
            watch = self.framework.intercept_allocations(self.device, arena.allocate)
            with watch if self.fenced else nullcontext():
                results = self.kernel.run(arrays, arena.new_array if self.fenced else self.kernel.zeros)
            self.problem.result_size = sum(result.size for result in results if result is not None)
            for where in arena.breaches():
                raise Fault(Finding("out of bounds", "the kernel", f"wrote {where}"))
            for k, arg in enumerate(args):
                if arg is not None:
                    self._inspect(k, arg, arrays[k])
        return results

    def call_on_side_stream(self, args: Values, delay: float) -> Values | None:
        """The inputs arrive late, on another stream: a kernel that does not queue there reads rubbish."""
        with self.kernel.active(args):
            stream = self.framework.side_stream(self.device, delay)
            if stream is None or not self.slabs:
                return None
            self._load(args, NAN_GUARD)
            sources = [slab.memory for slab in self.slabs.values()]
            for slab in self.slabs.values():
                # Zeros for integers, which may be indices.
                rubbish = NAN_GUARD if is_inexact(slab.dtype) else 0
                slab.memory = self.framework.filled(slab.size, rubbish, self.device)
            with stream:
                for slab, source in zip(self.slabs.values(), sources, strict=True):
                    self.framework.overwrite(slab.memory, source)
                arrays = [self.slabs[k].array() if k in self.slabs else None for k in range(len(args))]
                return self.kernel.run(arrays, self.kernel.zeros)

    def _load(self, args: Values, guard: int) -> list[Array]:
        arrays: list[Array] = [None] * len(args)
        for k, arg in enumerate(args):
            if arg is not None and k in self.slabs:
                self.slabs[k].load(arg, guard if self.fenced else 0)
                arrays[k] = self.slabs[k].array()
            elif arg is not None:
                arrays[k] = self.framework.from_numpy(np.array(arg, order="C"), self.device)
        return arrays

    def _inspect(self, k: int, before: np.ndarray, array: Array) -> None:
        name = self.problem.names[k]
        declared = name.partition("[")[0] in self.problem.contract.in_place
        after = None
        if k in self.slabs:
            after, strayed = self.slabs[k].damage()
            if strayed and self.fenced:
                raise Fault(Finding("out of bounds", "the kernel", f"wrote to the memory around {name}"))
        elif not declared:
            try:
                after = self.framework.to_numpy(array)
            except RuntimeError:
                remedy = f"If that is on purpose, declare Contract(in_place={name!r})."
                raise Fault(
                    Finding("overwritten", name, "was donated to the kernel", remedy=remedy)
                ) from None
        if after is not None and not declared and not same_bits(before, after):
            count = np.count_nonzero((widen(before) != widen(after)) & (before == before)) or "some"
            complaint = f"was overwritten by the kernel, in {count} of {before.size} elements"
            remedy = (
                f"If it works in place on purpose, declare Contract(in_place={name.partition('[')[0]!r})."
            )
            raise Fault(Finding("overwritten", name, complaint, remedy=remedy))
