"""torch's backward, and the hand-written rules that it would use."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointFunction

from .base import Array
from .modes import Function


def vjp(
    function: Function, inputs: Sequence[Array], cotangents: Sequence[Array], twice: bool = False
) -> list[Array]:
    # Arguments that are in a graph already belong to a second-order check, which needs it to go on.
    nested = any(array is not None and array.requires_grad for array in (*inputs, *cotangents))
    leaves = [array if array.requires_grad else array.detach().requires_grad_() for array in inputs]
    with torch.enable_grad():
        pairs = zip(function(*leaves), cotangents, strict=True)
        linked = [(out, c) for out, c in pairs if c is not None and getattr(out, "requires_grad", False)]
        if not linked:
            return [None] * len(leaves)
        outputs, seeds = zip(*linked, strict=True)
        if twice:
            root = _Seeded.apply([seed.clone() for seed in seeds], *outputs)
            torch.autograd.grad(root, leaves, allow_unused=True, retain_graph=True)
        root = _Seeded.apply(seeds, *outputs)
        try:
            return list(torch.autograd.grad(root, leaves, allow_unused=True, create_graph=nested))
        except RuntimeError as error:
            if nested or twice or "use_reentrant" not in str(error):
                raise
        # A reentrant checkpoint takes only this call.
        pairs = zip(function(*leaves), cotangents, strict=True)
        torch.autograd.backward(
            *zip(*((y, c) for y, c in pairs if c is not None and y.requires_grad), strict=True)
        )
        return [leaf.grad for leaf in leaves]


def custom_rules(function: Function, inputs: Sequence[Array]) -> set[Any]:
    with torch.enable_grad():
        outputs = function(*(x.detach().requires_grad_() for x in inputs))
    written = (
        n
        for n in _nodes(outputs)
        if isinstance(n, torch.autograd.function.BackwardCFunction) or "CppNode" in n.name()
    )
    return {type(node) if "CppNode" not in node.name() else node.name() for node in written}


def _nodes(outputs: Sequence[Array]) -> set[Any]:
    pending, nodes = [getattr(y, "grad_fn", None) for y in outputs], set()
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            if is_checkpoint(type(node)):
                pending += [getattr(y, "grad_fn", None) for y in _recomputed(node)]
    return nodes


def is_checkpoint(rule: Any) -> bool:
    """A reentrant one, which hides the rules inside it and has no derivative of its own."""
    return getattr(rule, "_forward_cls", None) is CheckpointFunction


def _recomputed(node: Any) -> Sequence[Any]:
    saved = dict(zip(node.tensor_indices, node.saved_tensors, strict=True))
    with torch.enable_grad():
        outputs = node.run_function(*(saved.get(k, x) for k, x in enumerate(node.inputs)))
    return outputs if isinstance(outputs, tuple | list) else [outputs]


class _Seeded(torch.autograd.Function):
    """A scalar whose backward gives the cotangents. Passed directly, they make torch import SymPy."""

    @staticmethod
    def forward(ctx: Any, cotangents: Sequence[Array], *outputs: Array) -> Array:
        ctx.cotangents = cotangents
        return torch.zeros((), device=outputs[0].device)

    @staticmethod
    def backward(ctx: Any, _: Array) -> tuple[Array, ...]:
        return None, *ctx.cotangents
