"""Takes the call of a plain function to its kernel.

A convolution can take a GPU 15 microseconds, so a call like an earlier one skips the checks.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from optest import UsageError, get_operator

from .geometry import Array, Geometry, attrs_key, conv_geometry
from .kernel import ConvKernel, Shortcut
from .registration import KERNELS

_NAMES = ("input", "filter", "grad_out", "grad_grads[0]", "grad_grads[1]")
_HOST = -1
_CALLS_KEPT = 4096
CHECKED_CALLS: dict[tuple[Any, ...], tuple[ConvKernel, Geometry]] = {}
SHORTCUTS: dict[tuple[Any, ...], Shortcut | None] = {}


def products(
    op_type: str, arrays: tuple[Array, ...], attrs: dict[str, Any], needs_grad: Sequence[bool] | None = None
) -> dict[str, Array]:
    """By role: the output of (input, filter), or the needed gradients for (input, filter, grad_out)."""
    fields = [op_type, attrs_key(attrs if needs_grad is None else (attrs, needs_grad))]
    try:
        for array in arrays:
            fields += type(array), array.shape, array.strides, array.dtype
        shortcut = SHORTCUTS.get(key := tuple(fields))
    except (AttributeError, TypeError):
        # These are not arrays, as `dispatch` will say.
        shortcut = None
    if shortcut and (results := shortcut(*arrays)) is not None:
        return results
    if len(SHORTCUTS) >= _CALLS_KEPT:
        SHORTCUTS.clear()
    results, SHORTCUTS[key] = dispatch(op_type, _results_and_shortcut, attrs, arrays, needs_grad)
    return results


def _results_and_shortcut(kernel: ConvKernel, geometry: Geometry, *call: Any) -> tuple[dict[str, Array], Any]:
    arrays = call[:-1]
    if len(arrays) == 2:
        results = {"output": kernel.output(geometry, *arrays)}
    else:
        grads = zip(("input", "filter"), kernel.grads(geometry, *call), strict=True)
        results = {role: grad for role, grad in grads if grad is not None}
    return results, kernel.shortcut(geometry, arrays, results)


def dispatch(
    op_type: str, method: Callable[..., Any], attrs: dict[str, Any], arrays: tuple[Array, ...], *options: Any
) -> Any:
    """Call a method of the right kernel, on the device of the arrays, which are in the order of `_NAMES`."""
    cupy = sys.modules.get("cupy")
    device = _common_device(op_type, arrays, cupy.ndarray if cupy else ())
    input, filter = arrays[0], arrays[1]
    key = (op_type, device, input.shape, input.dtype, filter.shape, filter.dtype, attrs_key(attrs))
    checked = CHECKED_CALLS.get(key)
    if checked is None:
        if len(CHECKED_CALLS) >= _CALLS_KEPT:
            CHECKED_CALLS.clear()
        checked = CHECKED_CALLS[key] = _check(op_type, _place(device), input, filter, attrs)
    kernel, geometry = checked
    if cupy and device != _HOST and device != cupy.cuda.runtime.getDevice():
        with input.device:
            return method(kernel, geometry, *arrays, *options)
    return method(kernel, geometry, *arrays, *options)


def _check(
    op_type: str, place: str, input: Array, filter: Array, attrs: dict[str, Any]
) -> tuple[ConvKernel, Geometry]:
    use_cudnn = attrs.pop("use_cudnn", True)
    if not isinstance(use_cudnn, bool):
        raise UsageError(f"{op_type} needs use_cudnn to be True or False, but got use_cudnn={use_cudnn!r}.")
    geometry = conv_geometry(op_type, input, filter, attrs)
    # The registry makes the choice, so that its version limits hold here too.
    library = get_operator(op_type).kernel(place, geometry.dtype, {"use_cudnn": use_cudnn}).library
    return KERNELS[op_type, library], geometry


def _common_device(op_type: str, arrays: tuple[Array, ...], device_array: Any) -> int:
    first = _HOST
    for index, array in enumerate(arrays):
        if isinstance(array, device_array):
            device = array.data.device_id
        elif isinstance(array, np.ndarray):
            device = _HOST
        elif array is None and _NAMES[index].startswith("grad_grads"):
            continue
        else:
            kind = f"{type(array).__module__}.{type(array).__qualname__}".removeprefix("builtins.")
            raise UsageError(
                f"{op_type} needs {_NAMES[index]} to be a NumPy or CuPy array, but its type is {kind}."
            )
        if index == 0:
            first = device
        elif device != first:
            raise UsageError(
                f"{op_type} needs all its arrays in one place, but input is on {_place(first)} "
                f"and {_NAMES[index]} is on {_place(device)}."
            )
    return first


def _place(device: int) -> str:
    return "cpu" if device == _HOST else f"cuda:{device}"
