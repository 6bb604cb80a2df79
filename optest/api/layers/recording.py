"""Runs a model once, and keeps what each paired layer was given, forward and backward."""

from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from ...calls.call import Call
from ...calls.routine import Flat, NewArray
from ...calls.trees import flatten, named_leaves, whole_name
from ...checks.gradient.cotangents import cotangents_for
from ...frameworks import Array, framework_of
from ...frameworks.seeding import seeded
from ...frameworks.torch_programs import (
    after_backward,
    in_backward,
    needs_grad,
    nodes_made,
    tracks_gradients,
    uncompiled,
)
from ...frameworks.transfers import settled
from ...numerics.arrays import Values, same_bits
from ...numerics.errors import tolerated
from ...results.findings import Fault
from ..real.bound import Bound
from ..real.snapshot import Snapshot, by_name
from .pairs import Pair

EARLY_CALLS = 16
"""Of one layer, that are always judged. A recurrent cell has thousands."""
_MOST_CALLS = 256
"""Of one layer, that are kept in memory in case a parent fails."""


@dataclass(eq=False)
class LayerCall:
    name: str
    snapshot: Snapshot | None = None
    """None where the call cannot be judged by itself: it takes or gives no array, or is one too many."""
    inner: list["LayerCall"] = field(default_factory=list)
    """The calls that it made."""
    is_late: bool = False
    """It comes after the layer's early calls."""
    is_tracked: bool = False
    """Gradients were on, as they are not in the first run of a reentrant checkpoint."""
    nodes: range = range(0)
    """The numbers of the backward's steps that it made, with those of its layers."""
    dtypes: list[Any] = field(default_factory=list)
    """Of its outputs."""
    cuts_gradient: bool = False
    """Some input needs a gradient, and no output does."""
    owes_gradient: bool = False
    """It does so with gradients on, and the reference's layer gets a cotangent."""
    live: dict[str, Array] = field(default_factory=dict)
    """The very arrays that it was given, while the model runs."""


class Recording:
    def __init__(self, pairs: Mapping[str, Pair], bound: Bound) -> None:
        self._begin()
        call = bound.call
        call = replace(
            call, kernel=replace(call.kernel, function=partial(self._forward, call.kernel.function))
        )
        # Hooks would make compiled code compile again, or be missed by it.
        with uncompiled(), call.kernel.framework.computing(call.kernel.device), ExitStack() as stack:
            stack.enter_context(seeded(call.seed % 2**32, call.kernel.device))
            run, args, backward = call.kernel, call.args, None
            if bound.wrt is not None:
                # After a forward that went wrong there may be no backward, and the outputs will show why.
                with suppress(Fault):
                    backward = call.backward(cotangents_for(call, run(args), None), bound.wrt)
                    run, args = backward.kernel, backward.args
            for name, pair in pairs.items():
                # Round the module's own hooks, which are part of what is judged.
                enter, leave = partial(self._enter, name), self._leave
                stack.enter_context(pair.op.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
                stack.enter_context(pair.op.register_forward_hook(leave, always_call=True))
            run(args)
            # Only now, since a backward may overwrite what its forward saved.
            for layer in self._all:
                _note_overwritten(layer)
        self.calls = self._open[0].inner
        if cutting := [layer for layer in self._all if layer.owes_gradient]:
            reached = _reached(pairs, backward) if backward else set()
            for layer in cutting:
                layer.owes_gradient = layer.name in reached

    def _begin(self) -> None:
        self._open, self._all, self.counts = [LayerCall("")], list[LayerCall](), Counter[str]()

    def _forward(self, function: Flat, arrays: Values, new_array: NewArray) -> Values:
        """Only the last counts: the backward of a reentrant checkpoint takes a second try."""
        self._begin()
        return function(arrays, new_array)

    def _enter(self, name: str, module: Any, args: Any, kwargs: Any) -> None:
        inputs = by_name(module, args, kwargs)[0]
        leaves = {n: x for whole, tree in inputs.items() for n, x in named_leaves(whole, tree).items()}
        arrays = {n: x for n, x in leaves.items() if framework_of(x)}
        if in_backward():  # A checkpointed layer runs again there.
            layer = self._untracked(name, arrays) if tracks_gradients() else None
            is_kept = layer is not None
        else:
            self.counts[name] += 1
            layer = LayerCall(name, is_late=self.counts[name] > EARLY_CALLS, nodes=range(nodes_made(), 0))
            self._open[-1].inner.append(layer)
            if is_kept := bool(arrays) and self.counts[name] <= _MOST_CALLS:
                self._all.append(layer)
        self._open.append(layer or LayerCall(name))
        if layer and is_kept:
            layer.snapshot, layer.live = Snapshot.before(module, args, kwargs, copy_weights=False), arrays
            layer.is_tracked = tracks_gradients()

    def _untracked(self, name: str, arrays: Mapping[str, Array]) -> LayerCall | None:
        """The call that a reentrant checkpoint now repeats, this time for its backward."""
        calls = (x for x in reversed(self._all) if x.name == name and x.snapshot and not x.is_tracked)
        return next((x for x in calls if x.live.keys() == arrays.keys() and not _differing(x, arrays)), None)

    def _leave(self, module: Any, args: Any, returned: Any) -> None:
        layer, outputs = self._open.pop(), flatten(returned)
        if not in_backward():
            layer.nodes = range(layer.nodes.start, nodes_made())
        if layer.snapshot is None or not any(map(framework_of, outputs)):
            layer.snapshot = None
            return
        absent, layer.dtypes = [y is None for y in outputs], [getattr(y, "dtype", None) for y in outputs]
        layer.snapshot = layer.snapshot.returning(outputs).with_terms(layer=layer.name, absent=absent)
        layer.cuts_gradient = bool(layer.snapshot.read.marked) and not any(map(needs_grad, outputs))
        layer.owes_gradient = layer.cuts_gradient and layer.is_tracked
        after_backward(outputs, partial(_keep_cotangents, layer))


def _reached(pairs: Mapping[str, Pair], backward: Call) -> set[str]:
    """The reference's layers that its backward goes through."""
    reached = set[str]()

    def leave(name: str, module: Any, args: Any, returned: Any) -> None:
        after_backward(flatten(returned), lambda _: reached.add(name))

    with ExitStack() as stack, tolerated():
        for name, pair in pairs.items():
            stack.enter_context(pair.reference.register_forward_hook(partial(leave, name)))
        assert backward.reference
        backward.reference(backward.args)
    return reached


def _keep_cotangents(layer: LayerCall, cotangents: Values) -> None:
    assert layer.snapshot
    layer.snapshot = replace(layer.snapshot, cotangents=cotangents)


def _note_overwritten(layer: LayerCall) -> None:
    live, layer.live = layer.live, {}
    if layer.snapshot:
        layer.snapshot = layer.snapshot.with_terms(overwritten=sorted(_differing(layer, live)))


def _differing(layer: LayerCall, arrays: Mapping[str, Array]) -> set[str]:
    """The inputs for which `arrays` has other values than the call was given."""
    assert layer.snapshot
    arguments = layer.snapshot.read.arguments
    before = dict(zip(arguments.names, arguments.args, strict=True))
    return {whole_name(name) for name, x in arrays.items() if not same_bits(before[name], settled(x))}
