"""Where a reference can be trusted on inputs that optest made."""

from collections.abc import Callable

import numpy as np

from ..numerics.dtypes import is_inexact, widen
from ..numerics.sensitivity import Values
from .problem import Problem


@np.errstate(all="ignore")
def where_it_binds(problem: Problem, expected: Values, run: Callable[[Values], Values]) -> list[np.ndarray]:
    """Flags for each result. `run` gives the reference's results for other arguments, or None for each."""
    binding = [np.asarray(e is not None and np.isfinite(e)) for e in expected]
    if all(flags.all() for flags in binding):
        return binding
    floats = {k: widen(x) for k, x in enumerate(problem.args) if x is not None and is_inexact(x.dtype)}

    def extend(change: Callable[[np.ndarray], np.ndarray], holds: Callable[..., np.ndarray]) -> None:
        others = run(
            [np.asarray(change(floats[k])) if k in floats else x for k, x in enumerate(problem.args)]
        )
        for k, (own, other) in enumerate(zip(expected, others, strict=True)):
            if own is not None and other is not None:
                binding[k] = binding[k] | holds(own, other)

    def tamed(x: np.ndarray) -> np.ndarray:
        return np.where(np.isinf(x), x, x / (1 + np.abs(x)))

    if any(np.isnan(x).any() for x in floats.values()):
        # It passes an input's NaN on.
        extend(lambda x: np.where(np.isnan(x), 0.5, x), lambda own, other: np.isnan(own) & np.isfinite(other))
    if any(e is not None and np.isinf(e).any() for e in expected):
        # A mask, log(0) or an infinite input is as infinite for small values. A formula's overflow is not.
        extend(tamed, lambda own, other: np.isinf(own) & (own == other))
    if problem.exhaustive and floats:
        finite = np.isfinite(next(iter(floats.values())))
        extend(
            tamed, lambda own, other: np.isnan(own) & np.isnan(other) & (own.shape == finite.shape and finite)
        )
    return binding


def judged_elements(
    problem: Problem, binding: np.ndarray, actual: np.ndarray, expected: np.ndarray
) -> np.ndarray:
    """Those of the `binding` elements that the kernel can be held to."""
    if actual.dtype.kind in "iu" and expected.dtype.kind in "iuf":
        return binding & (expected >= np.iinfo(actual.dtype).min) & (expected <= np.iinfo(actual.dtype).max)
    unsettled = np.isinf(expected) & np.isnan(actual) & (not problem.exhaustive)
    # Beside an infinite input NaN will do for an infinity, as inf - inf makes it in a logsumexp.
    if unsettled.any() and any(arg is not None and np.isinf(arg).any() for arg in problem.args):
        return binding & ~unsettled
    return binding
