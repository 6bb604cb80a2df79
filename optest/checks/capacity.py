"""Refuses a check that cannot fit in memory, and says what would."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from ..calls.call import Call
from ..numerics.arrays import size_of
from ..numerics.errors import UsageError, is_out_of_memory
from ..results.records import progress_hint

_BYTES_PER_ELEMENT = {False: 24, True: 44}
"""Of the inputs, for an output and for a gradient check: the least that their wide copies and runs take."""
_WORTH_ASKING = 2**22
_WORTH_COLLECTING = 2**28
"""A collection takes a tenth of a second. torch leaves an earlier check's arrays in cycles of its own."""


@contextmanager
def within_memory(call: Call, gradient: bool) -> Iterator[None]:
    """Open for the whole of a check."""
    kernel, wide = call.kernel, call.reference or call.kernel
    elements = sum(size_of(arg) for arg in call.args if arg is not None)
    start = f"This check of {call.record.operator} does not fit in the memory of {wide.device.place}"
    if elements >= _WORTH_COLLECTING:
        gc.collect()
    if elements >= _WORTH_ASKING:
        free, each = wide.framework.free_memory(wide.device), _BYTES_PER_ELEMENT[gradient]
        if elements * each > free:
            raise UsageError(
                f"{start}: its {elements:,} input elements need {elements * each / 1e9:.1f} GB or more, and "
                f"{free / 1e9:.1f} GB is free. Up to about {free // each // 2:,} elements would fit."
            )
    travels = elements >= _WORTH_ASKING and kernel.device.place == "cuda" != wide.device.place
    token = progress_hint.set(
        f" on the host (a {kernel.framework.name} reference would be far quicker)" * travels
    )
    try:
        with kernel.framework.computing(kernel.device), wide.framework.computing(wide.device):
            yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise UsageError(
            f"{start}, with {elements:,} input elements and the reference's own arrays in float64. "
            f"Halve a batch size, for about {elements // 2:,} elements, until it fits."
        ) from None
    finally:
        progress_hint.reset(token)
