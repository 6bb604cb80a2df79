"""A random op: the reference gets the kernel's own draws, and the draws are held to their chances."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

import numpy as np

from ..calls.call import Call
from ..calls.stage import Stage
from ..calls.trees import whole_name
from ..inputs.layouts import LAYOUTS, Layout
from ..numerics.arrays import Array, Values, dtype_of, on_host, same_bits, size_of
from ..numerics.dtypes import widen
from ..numerics.errors import UsageError, tolerated
from ..numerics.frequencies import FALSE_ALARMS, Surprise, unlikely
from ..numerics.tolerances import coarsest, step_error
from ..results.findings import Fault, Finding, Unfair, outside_domain, raised

_WORK = 2**24
"""Input elements over all the seeds of one case."""
_FEWEST_SEEDS, _LATER_SEEDS, _MOST_SEEDS = 2, 8, 256
"""The most go to a typical case. In the others, their many elements stand in."""
_COUNTED = 2**22
"""Chances, or draws over all seeds, past which only the first rows are counted."""
_TOTAL_SLACK = 2**-6
"""How far from 1 the chances of all outcomes may add up to, having come from rounded probabilities."""
_COMPLAINTS = {
    "outcome": "outcome {last} comes up in",
    "likely": "the likelier outcomes come up in",
    "seeds": "two seeds give the same draw in",
    "element": "at {element}, outcome {last} comes up in",
}


def with_draws(call: Call) -> Call:
    """With the draws that its last argument is waiting for. Raises `Fault` if a seed does not fix them."""
    if call.chance is None or call.args[-1] is not None:
        return call
    _chances(call)  # The kernel is not asked to draw from what is no distribution.
    try:
        first, second = (_drawn(call, call.args, call.seed, call.layouts) for _ in range(2))
    except (Fault, UsageError):
        raise
    except Exception as error:
        if not call.generated:
            raise
        raise Fault(raised(error)) from error
    if not same_bits(first, second):
        remedy = "Draw from a parameter named seed, or from the global generator of NumPy, CuPy or torch."
        raise Fault(
            Finding("unrepeatable", "the draws", "differ between two calls with one seed", remedy=remedy)
        )
    return replace(call, args=[*call.args[:-1], first])


def with_own_draws(call: Call, args: Values, layouts: Sequence[Layout | None]) -> Values:
    """`args` end with the forward's arguments, and so do `layouts`."""
    forward = call.origin
    count = len(forward.args)
    return [*args[:-1], _drawn(forward, args[-count:], call.seed, layouts[-count:])]


def frequency_findings(call: Call) -> list[Finding]:
    if call.chance is None or not size_of(draws := call.args[-1]):
        return []
    chances = _by_outcome(_chances(call), draws)
    elements = sum(size_of(x) for x in call.args if x is not None)
    most = _MOST_SEEDS if call.typical else _LATER_SEEDS if call.thorough else _FEWEST_SEEDS
    seeds = int(np.clip(_WORK // elements, _FEWEST_SEEDS, most)) // 2 * 2
    per_row = math.prod(draws.shape[1:]) * max(seeds, chances.shape[-1])
    rows = (slice(max(2, _COUNTED // per_row)),) if draws.ndim else ()
    slack = step_error(coarsest(call.float_dtypes(), call.contract.precision_of(0) or "float32"))
    for circumstance, layouts in (_layouts(call) if call.typical else {"": call.layouts}).items():
        found = np.array(
            [on_host(_drawn(call, call.args, call.seed + 1 + k, layouts)[rows]) for k in range(seeds)]
        )
        if not 0 <= found.min() <= found.max() < chances.shape[-1]:
            complaint = (
                f"range from {found.min()} to {found.max()}, but there are {chances.shape[-1]} outcomes"
            )
            return [Finding("frequencies", "the draws", complaint, circumstance=circumstance)]
        if surprise := unlikely(
            found.astype(np.int64), np.ascontiguousarray(chances[rows]), slack, found.dtype == bool
        ):
            return [replace(_finding(surprise), circumstance=circumstance)]
    return []


def _layouts(call: Call) -> dict[str, Sequence[Layout | None]]:
    """Draws are their own reference, so only their frequencies show that a sampler ignores strides."""
    layouts: dict[str, Sequence[Layout | None]] = {"": call.layouts}
    if not (call.contract.contiguous or call.contract.alignment):
        transposed = [None if x is None else LAYOUTS["transposed"](tuple(x.shape)) for x in call.args]
        with tolerated():
            _drawn(call, call.args, call.seed, transposed)
            layouts["with its inputs transposed"] = transposed
    return layouts


def _drawn(forward: Call, args: Values, seed: int, layouts: Sequence[Layout | None]) -> Array:
    assert forward.chance
    args = [*args[:-1], None]
    # It may fill its copies with ones, which keeps their layout.
    contract = replace(forward.contract, in_place=tuple(map(whole_name, forward.names)))
    results = Stage(
        replace(forward, kernel=forward.chance.drawing(seed), args=args, contract=contract), layouts
    ).run(args)
    if len(results) != 1 or results[0] is None or dtype_of(results[0]).kind not in "biu":
        raise UsageError(
            f"{forward.record.operator} has chances, so it needs one array of draws: bools, or the numbers "
            "of outcomes. Give draws(*inputs, **attrs), which gets them from the kernel."
        )
    return results[0]


def _chances(call: Call) -> np.ndarray:
    assert call.chance
    with outside_domain() if call.generated else nullcontext():
        (values,) = call.chance.chances([*call.args[:-1], None])
    chances = widen(on_host(values)) * 1.0
    if not ((chances >= 0) & (chances <= 1 + _TOTAL_SLACK)).all():
        raise Unfair("out of domain") if call.generated else UsageError("chances must lie between 0 and 1.")
    return chances


def _by_outcome(chances: np.ndarray, draws: Array) -> np.ndarray:
    if dtype_of(draws).kind == "b":
        chances = np.stack([1 - chances, chances], -1).clip(0, 1)
    totals = chances.sum(-1, keepdims=True) if chances.ndim else np.array(np.nan)
    if not (abs(totals - 1) <= _TOTAL_SLACK).all():
        raise UsageError("chances must add up to 1 along a last axis, which has one for each outcome.")
    try:
        return np.broadcast_to(chances / totals, (*draws.shape, chances.shape[-1]))
    except ValueError:
        raise UsageError(
            f"chances gives {list(chances.shape[:-1])} distributions, which do not broadcast to the draws' "
            f"shape, {list(draws.shape)}."
        ) from None


def _finding(surprise: Surprise) -> Finding:
    kind, index, share, chance, trials = surprise
    start = _COMPLAINTS.get(kind, f"elements {kind} are equal in")
    start = start.format(last=index[-1] if index else "", element=list(index[:-1]))
    complaint = (
        f"are not as random as they should be: {start} {share:.2%} of {trials:,} trials, not {chance:.2%}"
    )
    remedy = f"Right draws are this far out less often than {FALSE_ALARMS:g}."
    return Finding("frequencies", "the draws", complaint, remedy=remedy)
