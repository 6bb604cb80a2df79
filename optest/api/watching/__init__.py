"""Checks a kernel on the calls that a running program makes."""

from collections.abc import Callable
from functools import update_wrapper
from os import PathLike
from types import MethodType
from typing import Any, Literal, TypeVar, cast

from ...calls.contract import Contract
from ...calls.signatures import Function
from ...frameworks.torch_modules import module_of, with_forward
from ...numerics.errors import UsageError, unknown_name
from ..boundary import entry_point
from ..builders import Functions
from ..real.storing import DISK_BYTES
from .checker import Checker
from .gate import gated

Op = TypeVar("Op", bound=Callable[..., Any])


@entry_point
def watch(
    op: Op,
    *,
    reference: Function,
    contract: Contract | None = None,
    rate: float = 0.0,
    on_failure: Literal["raise", "log"] = "raise",
    signatures: str | PathLike[str] | None = None,
    disk_bytes: int = DISK_BYTES,
) -> Op:
    """Return something that behaves as `op` does, and checks its real calls against `reference`.

    The first call with each signature (shapes, strides, dtypes and settings) is checked on copies of its
    arrays, and so is its torch backward, on the real cotangent. The outputs and gradients that the program
    got are judged too, and are what they would have been, as is its random state. Nothing is checked
    in compiled code or in a graph capture.

    Args:
        op: A function, or a `torch.nn.Module`. For a module, the result is one that shares all its state.
        reference: Takes the same arguments, in float64, as for `check_output`.
        contract: What the kernel does on purpose, such as working in place.
        rate: The share of the later calls to check too, from 0 to 1.
        on_failure: "raise", or "log" to report to the logger "optest" and go on.
        signatures: A text file that gains a line for each signature, with no data. A declared class can
            take it as its `cases`.
        disk_bytes: The most that saved calls may take up in the folder of cases. 0 saves none.

    Raises:
        KernelError: From a call that is wrong or cuts a gradient, or from a wrong `backward()`.
        UsageError: An argument is wrong, or `reference` does not fit a call.

    Example:
        >>> model.norm = watch(model.norm, reference=torch.nn.RMSNorm(4096), rate=0.001)
    """
    if reference is None:
        raise UsageError("watch needs reference=, a function or a module that computes the outputs.")
    subject = Functions(op=op, reference=reference, contract=contract or Contract())
    if not isinstance(rate, int | float) or not 0 <= rate <= 1:
        raise UsageError(f"rate={rate!r} is not a share of the calls: give a number from 0 to 1.")
    if on_failure not in ("raise", "log"):
        raise unknown_name("on_failure", on_failure, ("raise", "log"), "watch")
    if not isinstance(disk_bytes, int) or disk_bytes < 0:
        raise UsageError(f"disk_bytes={disk_bytes!r} is not a size: give a whole number, 0 or more.")
    if not isinstance(signatures, str | PathLike | None):
        raise UsageError(f"signatures={signatures!r} is not a path: name a file for watch to write.")
    is_module = module_of(op) is op
    # A module's own hooks run round its forward, and must not see the calls that a check makes.
    function = cast(Any, op).forward if is_module else op
    checker = Checker(function, subject, on_failure == "raise", signatures, disk_bytes)
    watched = update_wrapper(gated(function, checker, rate), function, updated=())
    if isinstance(op, MethodType) and checker.module is not None:
        return cast(Op, _as_method(op, watched))
    return cast(Op, with_forward(op, watched) if is_module else watched)


def _as_method(method: MethodType, watched: Function) -> Function:
    """For `m.forward = watch(m.forward, ...)`. A copy of the module must compute with its own weights."""
    module, function = method.__self__, method.__func__

    def call(own: Any, /, *args: Any, **kwargs: Any) -> Any:
        return watched(*args, **kwargs) if own is module else function(own, *args, **kwargs)

    return MethodType(update_wrapper(call, function, updated=()), module)
