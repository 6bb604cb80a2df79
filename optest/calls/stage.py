"""One watched call of a kernel: its arguments laid out and fenced, and inspected afterwards."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from time import perf_counter
from weakref import WeakValueDictionary

import numpy as np

from ..frameworks import Array
from ..frameworks.gate import Gate
from ..frameworks.transfers import handed_to, settled
from ..inputs.layouts import Layout, dense
from ..inputs.padding import poisoned
from ..numerics.arrays import Values, beside, cast, dtype_of, namespace, same_bits, size_of, words
from ..numerics.dtypes import is_inexact
from ..results.findings import Fault, Finding
from ..results.settings import settings
from .call import Call
from .memory import NAN_GUARD, Arena, Slab, zeros
from .routine import Flat, NewArray
from .trees import whole_name

_SMALL_GRAPH = 1 << 24
"""Bytes of inputs, below which the memory of one graph is worth keeping for the next."""
_allocates_nothing: WeakValueDictionary[tuple[int, bool], Call] = WeakValueDictionary()
"""The calls whose kernel was seen to ask for no memory: by identity, and whether the inputs were dense."""


class Stage:
    """A place in memory for each argument. Its runs raise `Fault` if the kernel writes where it must not."""

    def __init__(self, call: Call, layouts: Sequence[Layout | None] = ()) -> None:
        self.call, self.kernel = call, call.kernel
        self.framework, self.device = self.kernel.framework, self.kernel.device
        self.fenced = call.contract.fenced and not settings.sanitize and self.framework.has_views
        self.seconds = 0.0
        """How long the latest run took."""
        self.slabs: dict[int, Slab] = {}
        self.buffers: list[tuple[tuple[int, ...], np.dtype]] = []
        """The shape and dtype of each that the kernel was given to write into, in its usual call."""
        self.dense = True
        for k, arg in enumerate(call.args):
            framework, device = self.kernel.home(k - len(call.args))
            if arg is not None and framework.can_view(dtype_of(arg)):
                usual = dense(tuple(arg.shape))
                layout = (layouts and layouts[k]) or usual
                self.slabs[k] = Slab(framework, device, arg, layout, may_grow=self._is_in_place(k))
                self.dense &= layout.strides == usual.strides

    def run(self, args: Values, guard: int = NAN_GUARD, function: Flat | None = None) -> Values:
        """`function` is the kernel's own, called in another way."""
        word, started = guard if self.fenced else 0, perf_counter()
        with self.kernel.active(args):
            twins = self._twins if args is self.call.args else ()
            args = self._with_padding(args, word) if word and self.call.constraints.padding else args
            images = {k: slab.load(args[k], word) for k, slab in self.slabs.items()}
            arrays = [
                self.slabs[k].array() if k in self.slabs else self._copy(args, k) for k in range(len(args))
            ]
            for k, j in twins:
                arrays[k] = arrays[j]
            with fenced_allocations(self.call, self.dense) as new_array:
                kernel = replace(self.kernel, function=function) if function else self.kernel
                returned = kernel.run(arrays, new_array if function else self._listing(new_array))
            # Copies, because the kernel may hand the same memory to its next caller.
            results = [settled(result, copy=True) for result in returned]
            for k, arg in enumerate(args):
                if arg is not None:
                    self._inspect(k, arg, arrays[k], images.get(k), word)
        self.kernel.result_sizes.add(sum(size_of(y) for y in results if y is not None))
        self.seconds = perf_counter() - started
        return results

    def run_on_side_stream(self, args: Values, delay: float) -> tuple[Values, bool] | None:
        """The inputs arrive late, on another stream: a kernel that does not queue there reads rubbish.

        Returns the results, and whether the inputs had to be let through before the kernel returned.
        """
        with self.kernel.active(args):
            stream = self.framework.side_stream(self.device, delay)
            if stream is None or not self.slabs:
                return None
            sources, late = [], [slab for slab in self.slabs.values() if slab.device == self.device]
            for k, slab in self.slabs.items():
                slab.load(args[k], NAN_GUARD)
            for slab in late:
                sources.append(slab.memory)
                # Zeros for integers, which may be indices.
                slab.memory = self.framework.filled(
                    slab.size, NAN_GUARD * is_inexact(slab.dtype), self.device
                )
            arrays = [
                self.slabs[k].array() if k in self.slabs else self._copy(args, k) for k in range(len(args))
            ]
            with stream as gate:
                for slab, source in zip(late, sources, strict=True):
                    self.framework.overwrite(slab.memory, source)
                returned = self.kernel.run(arrays, partial(zeros, self.framework, self.device))
                early = isinstance(gate, Gate) and not gate.open_last()
                return [settled(result, copy=True) for result in returned], early

    def run_in_graph(self, captured: Values, replayed: Values) -> Sequence[Values]:
        """The results of two replays on `replayed`, of a graph that was captured on other values."""
        with self.kernel.active(replayed):
            for k, slab in self.slabs.items():
                slab.load((captured if slab.device == self.device else replayed)[k], NAN_GUARD)
            arrays = [
                self.slabs[k].array() if k in self.slabs else self._copy(replayed, k)
                for k in range(len(replayed))
            ]
            small = sum(slab.size for slab in self.slabs.values()) < _SMALL_GRAPH
            run, replays = partial(self.kernel.run, arrays, self.kernel.zeros), []
            with self.framework.modes.graph(self.device.number, run, small) as (results, replay):
                for _ in range(2):
                    for k, slab in self.slabs.items():
                        slab.load(replayed[k], NAN_GUARD)
                    replay()
                    replays.append([settled(result, copy=True) for result in results])
            return replays

    @cached_property
    def _twins(self) -> list[tuple[int, int]]:
        """Where the caller has passed one array twice: a position, and the one whose memory it gets."""
        owners: dict[tuple[int, Layout], int] = {}
        for k in sorted(self.slabs, key=self._is_in_place):
            owners[id(self.call.args[k]), self.slabs[k].layout] = k
        pairs = ((k, owners[id(self.call.args[k]), slab.layout]) for k, slab in self.slabs.items())
        return [(k, j) for k, j in pairs if k != j and not self._is_in_place(k)]

    def _listing(self, new_array: NewArray) -> NewArray:
        self.buffers = []

        def listed(shape: tuple[int, ...], dtype: np.dtype) -> Array:
            if self.framework.can_view(dtype):
                self.buffers.append((shape, dtype))
            return new_array(shape, dtype)

        return listed

    def _is_in_place(self, k: int) -> bool:
        return whole_name(self.call.names[k]) in self.call.contract.in_place

    def _with_padding(self, args: Values, word: int) -> Values:
        padding = self.call.constraints.padding
        return [
            poisoned(x, padding[n], word) if n in padding else x
            for n, x in zip(self.call.names, args, strict=True)
        ]

    def _copy(self, args: Values, k: int) -> Array:
        arg, home = args[k], self.kernel.home(k - len(args))
        return None if arg is None else handed_to(*home, cast(arg, dtype_of(arg), copy=True))

    def _inspect(self, k: int, before: Array, array: Array, image: Array, word: int) -> None:
        name = self.call.names[k]
        whole = whole_name(name)
        declared, after = self._is_in_place(k), None
        if k in self.slabs:
            after, strayed = self.slabs[k].damage(image, word)
            if strayed and self.fenced:
                raise Fault(Finding("out of bounds", "the kernel", f"wrote to the memory around {name}"))
        elif not declared:
            try:
                after = settled(array, copy=True)
            except RuntimeError:
                remedy = f"If that is on purpose, declare Contract(in_place={name!r})."
                raise Fault(
                    Finding("overwritten", name, "was donated to the kernel", remedy=remedy)
                ) from None
        if after is not None and not declared and not same_bits(before, after):
            count = int(namespace(before).count_nonzero(words(before) != words(beside(after, before))))
            complaint = f"was overwritten by the kernel, in {count or 'some'} of {size_of(before)} elements"
            remedy = f"If it works in place on purpose, declare Contract(in_place={whole!r})."
            raise Fault(Finding("overwritten", name, complaint, remedy=remedy))


@contextmanager
def fenced_allocations(call: Call, dense_inputs: bool = True) -> Iterator[NewArray]:
    """Poison and fence what the kernel allocates meanwhile, and the buffers that it is given.

    Where that is intrusive, a kernel that asks for no memory is watched once on dense inputs and once on
    others. Its other calls take the very paths that its users get.
    """
    kernel = call.kernel
    if not call.contract.fenced or not kernel.framework.has_views or settings.sanitize:
        yield kernel.zeros
        return
    arena, key = Arena(kernel.framework, kernel.device), (id(call), dense_inputs)
    watched = key not in _allocates_nothing
    with kernel.framework.intercept_allocations(kernel.device, arena.intercept) if watched else nullcontext():
        yield lambda shape, dtype: (arena.new_array if kernel.framework.can_view(dtype) else kernel.zeros)(
            shape, dtype
        )
    # Calls that are compared bit for bit must all take one path.
    if kernel.framework.interception_is_intrusive and not (arena.intercepted or call.contract.deterministic):
        _allocates_nothing[key] = call
    for where in arena.breaches():
        raise Fault(Finding("out of bounds", "the kernel", f"wrote {where}"))
