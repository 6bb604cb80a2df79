"""Keeps what a call allocates for as long as a CUDA graph that captured the call can run.

A graph replays addresses. Memory that went back to the pool after the capture would soon belong to another
array, and each launch would overwrite that array. So the graph holds every allocation of the call: scratch
memory, copies, and the results too, since a caller may drop one or only pass it on.
"""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from .arrays import Array, is_cupy

_NO_CAPTURE = nullcontext()


def is_capturing(device: int = -1) -> bool:
    """Whether the current stream of `device` is being captured. -1 is the current device, and is slower."""
    stream = sys.modules["cupy"].cuda.get_current_stream(device)
    # The null stream cannot be captured, which spares most calls a question to the driver.
    return stream.ptr != 0 and stream.is_capturing()


def capture_safe(operand: Array) -> AbstractContextManager[None]:
    """The context for work on `operand`, a NumPy or CuPy array. Outside a capture it does nothing."""
    return allocations_held() if is_cupy(operand) and is_capturing() else _NO_CAPTURE


@contextmanager
def allocations_held() -> Iterator[None]:
    """The graph being captured holds all that this thread allocates, CuPy's own temporaries included."""
    cuda = sys.modules["cupy"].cuda
    allocate = cuda.get_allocator()

    def allocate_and_hold(nbytes: int) -> Any:
        pointer = allocate(nbytes)
        # A stream-ordered allocation is a node of the graph, which needs its free to be captured as well.
        if not isinstance(pointer.mem, cuda.MemoryAsync):
            hold(pointer)
        return pointer

    with cuda.using_allocator(allocate_and_hold):
        yield


def hold(resource: object) -> None:
    """Keep `resource` alive until the graph being captured on the current stream is destroyed."""
    from .graph_lifetime import resources_of_capture

    cuda = sys.modules["cupy"].cuda
    resources_of_capture(cuda.get_current_stream().ptr).append(resource)
