"""Which submodules of an op and of its reference stand for each other."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, repeat
from typing import Any, NamedTuple

from ...calls.modules import ModuleFunction, pairing, state_of
from ...calls.trees import flatten, map_leaves, rebuild
from ...frameworks import framework_of
from ...frameworks.torch_modules import Slots, submodules_by_name, takes_hooks
from ...numerics.arrays import dtype_of, widened
from ...numerics.dtypes import is_inexact
from ...numerics.errors import UsageError


class Pair(NamedTuple):
    op: Any
    reference: Any


def paired_layers(op: Any, reference: Any) -> dict[str, Pair]:
    """Those with one name and the same weights. Where one side fuses several, only their parent has both."""
    theirs, whole = submodules_by_name(reference), _counterparts(op, reference)
    pairs = {name: Pair(own, theirs[name]) for name, own in submodules_by_name(op).items() if name in theirs}
    pairs = {name: pair for name, pair in pairs.items() if takes_hooks(pair.op) and _agrees(pair, whole)}
    # A call does not show by which of its names a shared layer was reached.
    first = {id(pair.op): name for name, pair in reversed(pairs.items())}
    return {name: pair for name, pair in pairs.items() if first[id(pair.op)] == name}


@contextmanager
def swapped(pair: Pair, dtypes: Sequence[Any]) -> Iterator[None]:
    """Meanwhile the op's layer gives the true results, rounded to the `dtypes` of its own."""
    paired, own = pairing(pair.reference, *state_of(pair.op), {}), Slots(pair.op)

    def true_forward(*args: Any, **kwargs: Any) -> Any:
        names = [f"input {k}" for k in range(len(args))]
        truth = ModuleFunction(
            pair.reference, {k: f"self.{v}" for k, v in paired.items()}, names, is_op=False
        )
        state = {f"self.{name}": x for name, x in own.read().items() if name in paired.values()}
        args, kwargs = map_leaves(_wide, (args, kwargs | state))
        with truth.scope():
            leaves = flatten(returned := truth(*args, **kwargs))
        # Where the two give other numbers of results, any of its types will do.
        targets = chain(dtypes, repeat(next(filter(None, dtypes))))
        pairs = zip(leaves, targets, strict=False)
        return rebuild(returned, [y.to(dtype) if dtype and hasattr(y, "to") else y for y, dtype in pairs])

    with own.borrowed([]):
        vars(pair.op)["forward"] = true_forward
        yield


def _wide(value: Any) -> Any:
    return widened(value) if framework_of(value) and is_inexact(dtype_of(value)) else value


def _counterparts(op: Any, reference: Any) -> dict[int, int]:
    """For each of the reference's parameters, the op's, by identity."""
    (weights, buffers), theirs = state_of(op), state_of(reference)[0]
    paired = pairing(reference, weights, buffers, {})
    return {id(x): id(weights.get(paired.get(name, ""))) for name, x in theirs.items()}


def _agrees(pair: Pair, whole: Mapping[int, int]) -> bool:
    try:
        own = _counterparts(*pair)
    except UsageError:
        return False
    return len(own) == len(state_of(pair.op)[0]) and all(whole[key] == own[key] for key in own)
