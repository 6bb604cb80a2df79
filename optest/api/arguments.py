"""One call's inputs, flattened, whichever form of test they came from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..calls.call import Change, Constraints
from ..calls.signatures import Inputs
from ..calls.trees import flatten, named_leaves, outline, rebuild
from ..frameworks import Array, framework_of
from ..inputs.padding import Padded
from ..numerics.arrays import Values, dtype_of
from ..numerics.dtypes import is_inexact
from ..numerics.errors import UsageError, unknown_name


@dataclass(frozen=True)
class Arguments:
    """With None in `args` for whatever is not an array."""

    inputs: Inputs
    args: Values
    names: Sequence[str]
    attrs: Mapping[str, Any]
    constraints: Constraints = field(default_factory=Constraints)
    state: Mapping[str, str] = field(default_factory=dict)
    """For each parameter and buffer of an op that is a module, the input that it is."""
    constructed_with: frozenset[str] = frozenset()
    """The attributes that a module was made with."""
    is_fresh: bool = False
    """The modules have come straight from their constructors."""
    hosted: frozenset[str] = frozenset()
    """The arrays that are on the host, beside others on a device."""
    restorers: Mapping[int, Callable[[Array], Array]] = field(default_factory=dict)

    @property
    def dtype(self) -> np.dtype:
        """What the check is filed under: the first float type, or else the first type."""
        dtypes = [dtype_of(arg) for arg in self.args if arg is not None]
        return next(filter(is_inexact, dtypes), dtypes[0])

    def positions(self, chosen: Any, keyword: str) -> list[int]:
        """The flat positions of the inputs that `chosen` gives by name or by number."""
        groups = rebuild(self.inputs.nesting, range(len(self.args)))
        known: dict[Any, Any] = dict(zip(self.names, range(len(self.args)), strict=True))
        known |= dict(enumerate(groups)) | dict(zip(self.inputs.names, groups, strict=True))
        found = set()
        for key in [chosen] if isinstance(chosen, str | int | np.integer) else chosen:
            if key not in known:
                raise unknown_name("input", key, dict.fromkeys([*self.inputs.names, *self.names]), keyword)
            found.update(flatten(known[key]))
        return sorted(found)

    def with_fixed(self, names: set[str]) -> "Arguments":
        return replace(self, constraints=replace(self.constraints, fixed=self.constraints.fixed | names))

    def with_place_for(self, name: str) -> "Arguments":
        """With a last input that is filled in later, and passed on request."""
        if name in self.inputs.names:
            raise UsageError(f"An input is named {name}, which a random op's reference needs: rename it.")
        inputs, remade = self.inputs, self.constraints.remade

        def remade_with_place(change: Change) -> Values:
            return [*remade(change), None]  # type: ignore[misc]

        return replace(
            self,
            inputs=replace(
                inputs,
                names=[*inputs.names, name],
                nesting=(*inputs.nesting, None),
                on_request=[*inputs.on_request, name],
            ),
            args=[*self.args, None],
            names=[*self.names, name],
            constraints=replace(self.constraints, remade=remade and remade_with_place),
        )


def gather(
    values: Mapping[str, Any],
    attrs: Mapping[str, Any],
    weights: Mapping[str, Array] = {},
    buffers: Mapping[str, Array] = {},
    by_keyword: bool = False,
) -> Arguments:
    """`values` may nest. `weights` and `buffers` are those of an op that is a module."""
    taken = {*values, *attrs}
    state = {name: f"self.{name}" if name in taken else name for name in (*weights, *buffers)}
    every = {**values, **{state[name]: x for name, x in {**weights, **buffers}.items()}}
    leaves = {name: leaf for whole, tree in every.items() for name, leaf in named_leaves(whole, tree).items()}
    padding = {name: leaf.where for name, leaf in leaves.items() if isinstance(leaf, Padded)}
    plain = [leaf.values if isinstance(leaf, Padded) else leaf for leaf in leaves.values()]
    constants = {k: leaf for k, leaf in enumerate(plain) if not framework_of(leaf)}
    if len(constants) == len(plain):
        raise UsageError(
            "inputs holds no array: give NumPy, CuPy, torch or JAX arrays, as in (np.array(...),)."
        )
    inputs = Inputs(
        list(every),
        outline(tuple(every.values())),
        constants,
        by_keyword,
        list(state.values()),
        [state[name] for name in weights],
    )
    args = [None if k in constants else leaf for k, leaf in enumerate(plain)]
    constraints = Constraints(frozenset(state[name] for name in buffers), padding)
    return Arguments(inputs, args, list(leaves), attrs, constraints, state)
