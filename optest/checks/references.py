"""A reference that cannot say what is right is the test's fault, and not the kernel's."""

import numpy as np

from ..calls.call import Call
from ..numerics.arrays import Values, namespace, sample, size_of, widened
from ..numerics.errors import UsageError, tolerated
from .changes import changed_inputs

ALL_EMPTY = "Not checked: any value, since every result is empty."
_FAR = 2.0**-8
"""A rounding for which changed values move as far as they ever do."""


def require_something(call: Call, expected: Values) -> None:
    """For the caller's own arrays. A declared class counts such cases instead."""
    present = [values for values in expected if values is not None]
    if not present:
        raise UsageError(
            f"The reference of {call.record.operator} returns no array, so nothing would be compared."
        )
    if call.generated:
        return
    filled = [values for values in present if size_of(values)]
    if not filled:
        call.record.note(ALL_EMPTY)
    # The sample spares a pass over results that are plainly not all NaN.
    elif all(np.isnan(widened(sample(y))).all() and namespace(y).isnan(y).all() for y in filled) and all(
        x is None or namespace(x).isfinite(widened(x)).all() for x in call.args
    ):
        raise UsageError(
            f"The reference of {call.record.operator} is NaN throughout on these finite inputs, so no value "
            "would be compared. Give inputs that are inside its domain."
        )


def require_responsive(call: Call) -> None:
    """Refuse one that stays as it was on other values, while the kernel moves."""
    if call.reference is None:
        return
    stays = moves = False
    with tolerated():
        others = changed_inputs(call, _FAR, 1)
        before, after = (
            [y if y is None else sample(y) for y in call.reference(args)] for args in (call.args, others)
        )
        stays = all(map(_same, before, after)) and any(map(_has_fractions, before))
        if stays:
            before, after = (
                [y if y is None else sample(y) for y in call.kernel(args)] for args in (call.args, others)
            )
            moves = not all(map(_same, before, after))
    if stays and moves:
        raise UsageError(
            f"The reference of {call.record.operator} ignores its arguments: on other values it returns "
            "the same, and the op does not. Compute it from the arrays that it is given, "
            "or compare with a value that you have already by optest.assert_close(actual, expected)."
        )


def _same(first: np.ndarray | None, second: np.ndarray | None) -> bool:
    return first is second if first is None or second is None else first.tobytes() == second.tobytes()


def _has_fractions(values: np.ndarray | None) -> bool:
    """Signs, masks and indices rightly stay as they were."""
    return values is not None and values.dtype.kind in "fc" and bool((values != np.round(values)).any())
