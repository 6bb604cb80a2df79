"""What one call's backward takes and gives in a program's own graph. torch is not imported here.

A hook on an input would see the sum over all its uses. So hooks go on the nodes that the call has made,
which leaves the graph, and the bits of the program's gradients, as they are.
"""

import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from .base import Array
from .torch_programs import needs_grad, nodes_made, viewer

Edge = tuple[int, int]
"""A node's identity, and which of its gradients. To keep the node would keep the graph for ever."""


class Flow(NamedTuple):
    cotangents: Sequence[Array]
    """What the rest of the program sent to each output, or None."""
    gradients: Mapping[int, Array]
    """What came of those, or None, for each input that the backward was asked for."""
    mixed: Sequence[int] = ()
    """The inputs that are left out, since their gradient went some other way too."""


class Tap:
    def __init__(self, inputs: Mapping[int, Array]) -> None:
        """Made before the call. `inputs` need gradients, and no two are one tensor."""
        self._before = {k: (x, x._version, *_edge_of(x)) for k, x in inputs.items()}
        self._inputs = {(id(node), slot): k for k, (_, _, node, slot) in self._before.items()}
        self._first_node = nodes_made()
        self._outlets: dict[Edge, tuple[int, Callable[[Array], Array]]] = {}
        self._linked, self._bypassed = set[Edge](), set[Edge]()
        self._handles: list[Any] = []
        self._start(None, 0)

    def attach(self, outputs: Sequence[Any]) -> None:
        """Right after the call."""
        made = range(self._first_node, nodes_made())
        ends = {k: y for k, y in enumerate(outputs) if needs_grad(y) and y.grad_fn}
        own = self._reached([(y.grad_fn, y.output_nr) for y in ends.values()], made)
        edges = [edge for node in own for edge in node.next_functions if edge[0]]
        self._linked = {(id(node), slot) for node, slot in edges}
        # As through a weight that autocast converted in an earlier call.
        older = self._reached([edge for edge in edges if edge[0] not in own], None)
        self._bypassed = {(id(node), slot) for old in older for node, slot in old.next_functions}
        for k, y in ends.items():
            if y.grad_fn in own:
                self._add_outlets(k, y, own)
        for node in own:
            self._handles.append(node.register_prehook(partial(self._enter, id(node))))
            self._handles.append(node.register_hook(partial(self._leave, id(node), _edges_from(node))))
        for x, version, node, slot in self._before.values():
            if node is None or (x._base is not None and x._version != version):
                self._bypassed.add((id(node), slot))  # An overwritten view's gradient goes to its base.
            else:
                hook = partial(_note_inner_backward, weakref.ref(self), (id(node), slot))
                self._handles.append(node.register_prehook(hook))
        # A leaf's node, and the hook on it, last only while something holds it.
        self._leaves = [node for x, _, node, _ in self._before.values() if x.is_leaf]
        self._before = {}
        self._start(None, len(outputs))
        self._detach = weakref.finalize(self, _remove, self._handles)

    def flow(self) -> Flow:
        """Once a backward through the call is over."""
        self._detach()
        self._leaves.clear()
        mixed = self._mixed | self._bypassed
        gradients = {
            k: self._sent.get(edge)
            for edge, k in self._inputs.items()
            if edge not in mixed and (edge in self._wanted or edge not in self._linked)
        }
        flow = Flow(self._cotangents, gradients, [k for edge, k in self._inputs.items() if edge in mixed])
        self._start(None, 0)
        return flow

    def _start(self, task: int | None, outputs: int) -> None:
        self._task, self._running = task, dict[int, bool]()
        """For each node that is running, whether all that it got came through the outputs."""
        self._cotangents: list[Array] = [None] * outputs
        self._sent, self._mixed, self._wanted = dict[Edge, Array](), set[Edge](), set[Edge]()

    def _reached(self, edges: list[tuple[Any, int]], numbers: range | None) -> set[Any]:
        """The nodes behind `edges`. With `numbers`, only those that the call has made."""
        nodes, pending = set(), [edge for edge in edges if (id(edge[0]), edge[1]) not in self._inputs]
        while pending:
            node, _ = pending.pop()
            if node and node not in nodes and (numbers is None or node._sequence_nr() in numbers):
                nodes.add(node)
                pending += node.next_functions
        return nodes

    def _add_outlets(self, k: int, y: Array, own: set[Any]) -> None:
        if y._backward_hooks:  # The op's own, which hides what the program sent.
            return
        self._outlets.setdefault((id(y.grad_fn), y.output_nr), (k, lambda cotangent: cotangent))
        # The cotangent of a view that is later changed in place goes to its base.
        base = y._base
        if base is not None and base.grad_fn in own and not base._backward_hooks and _is_all_of(y, base):
            self._outlets.setdefault((id(base.grad_fn), base.output_nr), (k, viewer(y)))

    def _enter(self, node: int, arrived: Sequence[Array]) -> None:
        if (task := sys.modules["torch"]._C._current_graph_task_id()) != self._task:
            self._start(task, len(self._cotangents))
        is_pure = True
        with self._harmless():
            for slot, total in enumerate(arrived):
                outside = _beyond(total, self._sent.pop(edge := (node, slot), None))
                if outside is not None and edge in self._outlets:
                    k, part_of = self._outlets[edge]
                    self._cotangents[k] = _sum(self._cotangents[k], part_of(outside))
                elif outside is not None:  # The program uses a value from inside, such as a side loss.
                    self._mixed.add(edge)
                is_pure &= edge not in self._mixed
        self._running[node] = is_pure

    def _leave(self, node: int, edges: Sequence[Edge | None], gradients: Sequence[Array], _: Any) -> None:
        is_pure = self._running.pop(node, False)
        with self._harmless():
            following = sys.modules["torch"]._C._current_autograd_node().next_functions
            for edge, gradient, (target, _) in zip(edges, gradients, following, strict=True):
                if edge and not is_pure:
                    self._mixed.add(edge)
                if edge and gradient is not None:
                    self._sent[edge] = _sum(self._sent.get(edge), gradient)
                if edge in self._inputs and _is_wanted(target):
                    self._wanted.add(edge)

    @contextmanager
    def _harmless(self) -> Iterator[None]:
        """Gradients that cannot be compared, as batched ones, must not stop the program's backward."""
        try:
            yield
        except Exception:
            self._mixed.update(self._inputs)


def _note_inner_backward(reference: "weakref.ref[Tap]", edge: Edge, _: Any) -> None:
    """A reentrant checkpoint reaches its weights by a backward of its own."""
    if (tap := reference()) and tap._running:
        tap._mixed.add(edge)


def _edge_of(x: Array) -> tuple[Any, int]:
    return (x.grad_fn, x.output_nr) if x.grad_fn else x.view_as(x).grad_fn.next_functions[0]


def _edges_from(node: Any) -> list[Edge | None]:
    return [target and (id(target), slot) for target, slot in node.next_functions]


def _is_all_of(view: Array, base: Array) -> bool:
    is_plain = view.dtype == base.dtype and not view.is_conj() and all(view.stride())
    return bool(is_plain and view.numel() == base.numel())


def _is_wanted(node: Any) -> bool:
    """`torch.autograd.grad` leaves out the paths to other inputs, or some of them."""
    try:
        return bool(sys.modules["torch"]._C._will_engine_execute_node(node))
    except RuntimeError:  # It is a leaf whose gradient is to be returned.
        return True


def _sum(earlier: Array, gradient: Array) -> Array:
    """As autograd adds them, but in a copy: a backward may overwrite its cotangent."""
    gradient = gradient.detach().to_dense()
    return gradient.clone() if earlier is None else earlier + gradient


def _beyond(total: Array, sent: Array) -> Array:
    """The part of `total` that is not `sent`, or None."""
    if total is None or sent is None:
        return total
    total = total.detach().to_dense()
    same = (total == sent) | (total.isnan() & sent.isnan())
    return None if same.all() else (total - sent).masked_fill(same, 0)


def _remove(handles: Sequence[Any]) -> None:
    for handle in handles:
        handle.remove()
