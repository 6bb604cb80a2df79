"""Where a reference can be trusted on inputs that optest made."""

from collections.abc import Callable

import numpy as np

from ..calls.call import Call
from ..numerics.arrays import Array, Values, beside, dtype_of, namespace, widened
from ..numerics.dtypes import is_inexact


def where_it_binds(call: Call, expected: Values, run: Callable[[Values], Values]) -> list[Array]:
    """Flags for each result. `run` gives the reference's results for other arguments, or None for each."""
    binding = [None if e is None else namespace(e).isfinite(e) for e in expected]
    if all(flags is None or flags.all() for flags in binding):
        return binding
    floats = {k: widened(x) for k, x in enumerate(call.args) if x is not None and is_inexact(dtype_of(x))}

    def extend(change: Callable[[Array], Array], holds: Callable[..., Array]) -> None:
        others = run([change(floats[k]) if k in floats else x for k, x in enumerate(call.args)])
        for k, (own, other) in enumerate(zip(expected, others, strict=True)):
            if own is not None and other is not None:
                binding[k] = binding[k] | holds(namespace(own), own, other)

    def tamed(x: Array) -> Array:
        return namespace(x).where(namespace(x).isinf(x), x, x / (1 + abs(x)))

    if any(namespace(x).isnan(x).any() for x in floats.values()):
        # It passes an input's NaN on.
        extend(
            lambda x: namespace(x).where(x != x, 0.5, x),
            lambda xp, own, other: xp.isnan(own) & xp.isfinite(other),
        )
    if any(e is not None and namespace(e).isinf(e).any() for e in expected):
        # A mask, log(0) or an infinite input is as infinite for small values. A formula's overflow is not.
        extend(tamed, lambda xp, own, other: xp.isinf(own) & (own == other))
    if call.exhaustive and floats:
        (x,) = floats.values()
        extend(
            tamed,
            lambda xp, own, other: (
                xp.isnan(own) & xp.isnan(other) & (own.shape == x.shape and xp.isfinite(beside(x, own)))
            ),
        )
    return binding


def judged_elements(call: Call, binding: Array, actual: Array, expected: Array) -> Array:
    """Those of the `binding` elements that the kernel can be held to."""
    xp, dtype = namespace(expected), dtype_of(actual)
    if dtype.kind in "iu" and dtype_of(expected).kind in "iuf":
        return (
            binding
            & (expected * 1.0 >= float(np.iinfo(dtype).min))
            & (expected * 1.0 <= float(np.iinfo(dtype).max))
        )
    if call.exhaustive or not is_inexact(dtype) or not xp.isinf(expected).any():
        return binding
    # Beside an infinite input NaN will do for an infinity, as inf - inf makes it in a logsumexp.
    if any(x is not None and namespace(x).isinf(widened(x)).any() for x in call.args):
        return binding & ~(xp.isinf(expected) & xp.isnan(widened(actual)))
    return binding
