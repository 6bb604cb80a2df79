"""A hand-written backward, and its own backward, as functions of flat lists of arrays."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from ..frameworks import Array, framework_of
from ..frameworks.transfers import settled
from ..numerics.arrays import widened
from ..numerics.dtypes import as_dtype, is_inexact
from ..numerics.errors import UsageError
from ..results.findings import Fault, Finding
from .forward import Forward
from .routine import Derive, Flat, NewArray, Way
from .signatures import Function, name_of
from .trees import flatten, rebuild


class Backwards:
    def __init__(
        self, forward: Forward, first: Function | None, second: Function | None, overwrites: bool
    ) -> None:
        """`overwrites` says that the forward may write into its inputs."""
        self.forward, self.inputs, self.first, self.second = forward, forward.inputs, first, second
        self._overwrites = overwrites
        self._varied: Sequence[int] = ()

    @property
    def stated(self) -> tuple[Derive | None, ...]:
        return self.first and self._first_order, self.second and self._second_order

    def _first_order(self, outputs: int, wrt: Sequence[int], way: Way) -> Flat:
        function, forward, count = self.first, self.forward, len(self.inputs.passed)
        assert function
        wants = {name for name in ("needs_grad", "out", "saved") if self.inputs.asks(function, name, 1)}
        needs_buffers = self.inputs.asks(function, "grads", 1, required=True)

        def backward(arrays: Sequence[Array], new_array: NewArray) -> list[Array]:
            inputs, keywords = arrays[outputs:], forward.keywords(function, 1, arrays[outputs:])
            if wants & {"out", "saved"} or way.between or outputs != len(flatten(forward.outputs)):
                spare = [x * 1 if self._overwrites and x is not None else x for x in inputs]
                saved = forward.run(spare, new_array)[0]
                keywords |= {n: x for n, x in (("out", saved.outputs), ("saved", saved.values)) if n in wants}
            if way.between:
                way.between()
            if way.twice:
                pull([x if x is None else x * 1 for x in arrays[:outputs]], inputs, dict(keywords), new_array)
            return pull(arrays[:outputs], inputs, keywords, new_array)

        def pull(
            cotangents: Sequence[Array],
            inputs: Sequence[Array],
            keywords: dict[str, Any],
            new_array: NewArray,
        ) -> list[Array]:
            if "needs_grad" in wants:
                needed = rebuild(self.inputs.nesting, [k in wrt for k in range(len(inputs))])
                keywords["needs_grad"] = tuple(any(flatten(flags)) for flags in needed[:count])
            if needs_buffers:
                floats = [x is not None and is_inexact(as_dtype(x.dtype)) for x in inputs]
                buffers = [
                    new_array(tuple(x.shape), as_dtype(x.dtype)) if f else None
                    for x, f in zip(inputs, floats, strict=True)
                ]
                keywords["grads"] = rebuild(self.inputs.nesting, buffers)[:count]
            grad_out = rebuild(forward.outputs, cotangents)
            with self._watching(keywords.get("out") if "out" in wants else None):
                returned = self.inputs.call(
                    function, "backward", [grad_out], forward.restored(inputs), keywords
                )
            if returned is None and not needs_buffers:
                raise UsageError(
                    f"The backward {name_of(function)} returned None: return a gradient for each input."
                )
            grads = self._gradients(
                keywords["grads"] if needs_buffers else returned, "backward", function, ()
            )
            return [grads[k] for k in wrt]

        self._varied = self._varied or wrt  # The check's own backward is made first.
        return backward

    @contextmanager
    def _watching(self, outputs: Any) -> Iterator[None]:
        """The forward's outputs belong to its caller. They are copied where they lie, with no wait."""
        owned = [y for y in flatten(outputs) if (owner := framework_of(y)) and owner.has_views]
        kept = [(y, y * 1) for y in owned if hasattr(y, "__mul__") and as_dtype(y.dtype).kind != "c"]
        yield
        if not self._overwrites and any(_differ(settled(y), settled(copy)) for y, copy in kept):
            remedy = "If that is on purpose, hand the backward a copy in optest.Saved."
            raise Fault(
                Finding(
                    "overwritten", "the forward's output", "was overwritten by the backward", remedy=remedy
                )
            )

    def _second_order(self, outputs: int, wrt: Sequence[int], way: Way) -> Flat:
        function, varied, forward = self.second, self._varied, self.forward
        assert function

        def double_backward(arrays: Sequence[Array], new_array: NewArray) -> list[Array]:
            count = len(flatten(forward.outputs))
            given, inputs = dict(zip(varied, arrays[:outputs], strict=True)), arrays[outputs + count :]
            grad_grads = rebuild(self.inputs.nesting, [given.get(k) for k in range(len(inputs))])
            lead = [grad_grads[: len(self.inputs.passed)], rebuild(forward.outputs, arrays[outputs:][:count])]
            returned = self.inputs.call(
                function, "double_backward", lead, inputs, forward.keywords(function, 2, inputs)
            )
            grads = self._gradients(returned, "double_backward", function, (forward.outputs,))
            return [grads[k] for k in wrt]

        return double_backward

    def _gradients(
        self, returned: Any, role: str, function: Function, leading: tuple[Any, ...]
    ) -> list[Array]:
        """One for each flattened argument."""
        inputs, lead = self.inputs, ["grad_out"] if leading else []
        owed, names = [*lead, *inputs.passed, *inputs.weights], [*lead, *inputs.names]
        if isinstance(returned, Mapping) and set(returned) <= set(owed):
            returned = [returned.get(name) for name in owed]
        grads = list(returned) if isinstance(returned, tuple | list) else [returned]
        if len(grads) != len(owed):
            raise UsageError(
                f"The {role} {name_of(function)} returned {len(grads)} gradient(s) "
                f"for {len(owed)} input(s). Return a tuple with one for each of ({', '.join(owed)}), "
                "and None for any that has none."
            )
        flat: list[Array] = []
        by_name = dict(zip(owed, grads, strict=True))
        for name, nest in zip(names, (*leading, *inputs.nesting), strict=True):
            count, grad = len(flatten(nest)), by_name.get(name)
            leaves = [None] * count if grad is None else self.forward.arrays(grad, role, function)
            if len(leaves) != count:
                raise UsageError(
                    f"The {role} {name_of(function)} gave {len(leaves)} array(s) for {name}, not {count}."
                )
            flat.extend(leaves)
        return flat


def _differ(first: Array, second: Array) -> bool:
    first, second = widened(first), widened(second)
    return bool(((first != second) & ((first == first) | (second == second))).any())
