"""Makes a test class's siblings: another dtype, library, layout or padding."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from ..numerics.dtypes import as_dtype
from ..numerics.errors import Unsupported, UsageError
from ..registry.operators import get_operator
from ..registry.places import Place, as_place, require_place, selectors
from .explicit.slots import map_arrays, rounded_to, stored_dtype
from .explicit.stated import Stated
from .op_test import OpTest, Where

Test = TypeVar("Test", bound=OpTest)


def create_test_class(
    parent: type[Test],
    suffix: str,
    *,
    dtype: Any = None,
    places: Sequence[Place | str] | None = None,
    attrs: Mapping[str, Any] | None = None,
    channel_last: bool = False,
    padding_algorithm: str | None = None,
    grad_check: bool = True,
) -> type[Test]:
    """Add `<Parent>_<suffix>` to the caller's module, and return it: the parent's tests, with these changes.

    An explicit parent's `setUp` runs in its own dtype and layout. Its arrays are converted afterwards, and
    the originals are kept in `inputs_fp32`.

    Args:
        parent: An explicit or a declared class.
        suffix: For the new class's name.
        dtype: For the float inputs. A cast keeps its `out_dtype`.
        places: In place of the parent's, and of any that its tests name.
        attrs: Added to the parent's. They must leave its `outputs` true.
        channel_last: Moves the first input and the outputs to NHWC.
        padding_algorithm: Set on the test before `setUp` and after its `init_paddings`. The parent should
            compute its outputs from it and put it in `attrs`. If not, the wide kernel's are expected.
        grad_check: False skips the gradient checks.

    Raises:
        UsageError: `parent` is no `OpTest`, or is declared and would get a layout or a padding.

    Example:
        >>> create_test_class(TestConv, "OneDNN", dtype="bfloat16", attrs={"use_mkldnn": True})
    """
    if not (isinstance(parent, type) and issubclass(parent, OpTest)):
        raise UsageError(f"A class factory takes a subclass of OpTest, not {parent!r}.")
    target, added = None if dtype is None else as_dtype(dtype), dict(attrs or {})
    members: dict[str, Any] = {
        "places": places or parent.places,
        "dtype": parent.dtype if target is None else target,
    }
    if hasattr(parent, "_declaration"):
        if channel_last or padding_algorithm:
            raise UsageError(f"{parent.__name__} is declared: state layouts and paddings in its attrs.")
        members = {"places": members["places"], "attrs": {**(getattr(parent, "attrs", None) or {}), **added}}
        members |= {} if target is None else {"dtypes": [target.name]}
    else:
        members["setUp"] = _set_up(parent, target, added, channel_last, padding_algorithm)
        members |= _hooks(parent, added, padding_algorithm) | ({"_candidates": _own_places} if places else {})
    if not grad_check:
        reason = "The class was made with grad_check=False."
        members |= {
            "no_need_check_grad": True,
            "no_grad_reason": reason,
            "check_grad_with_place": _no_gradients,
        }
    frame = sys._getframe()
    while frame.f_globals is globals() and frame.f_back:
        frame = frame.f_back
    name = f"{parent.__name__}_{suffix}"
    made = type(name, (parent,), members | {"__module__": frame.f_globals.get("__name__")})
    frame.f_globals[name] = made
    return made


def _no_gradients(test: OpTest, *args: Any, **kwargs: Any) -> None:
    raise Unsupported(test.no_grad_reason)


def _own_places(test: OpTest, stated: Stated, place: Where) -> list[Place]:
    """The class's places win over one that the parent's test names."""
    kinds = [as_place(own).name for own in test.places or ()]
    return OpTest._candidates(test, stated, place if place and as_place(place).name in kinds else None)


def _hooks(parent: Any, attrs: Mapping[str, Any], padding_algorithm: str | None) -> dict[str, Any]:
    def init_kernel_type(test: Any) -> None:
        parent.init_kernel_type(test)
        vars(test).update({name: value for name, value in attrs.items() if name in selectors()})

    def init_paddings(test: Any) -> None:
        parent.init_paddings(test)
        test.padding_algorithm = padding_algorithm

    hooks = [init_kernel_type, *([init_paddings] if padding_algorithm else [])]
    return {hook.__name__: hook for hook in hooks if hasattr(parent, hook.__name__)}


def _set_up(
    parent: type[OpTest],
    dtype: np.dtype | None,
    attrs: Mapping[str, Any],
    channel_last: bool,
    padding: str | None,
) -> Callable[[Any], None]:
    def setUp(test: Any) -> None:
        # The parent makes its data and its expected values in its own dtype, so that neither is rounded.
        test.dtype = parent.dtype
        if padding:
            test.padding_algorithm = padding
        parent.setUp(test)
        if test.places:
            _require_any(test.places)
        test.attrs = {**(getattr(test, "attrs", None) or {}), **attrs}
        vars(test).update({name: value for name, value in attrs.items() if name in selectors()})
        if padding and test.attrs.get("padding_algorithm") != padding:
            test.attrs["padding_algorithm"], test._outputs_apply = padding, False
        if channel_last and test.attrs.get("data_format") != "NHWC":
            _move_channels_last(test)
        if dtype is not None:
            _convert_inputs(test, dtype)

    return setUp


def _require_any(places: Sequence[Place | str]) -> None:
    reasons = []
    for place in places:
        try:
            require_place(place)
        except Unsupported as reason:
            reasons.append(str(reason))
    if len(reasons) == len(places):
        raise Unsupported(" ".join(reasons))


def _move_channels_last(test: Any) -> None:
    def moved(array: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(np.moveaxis(array, 1, -1)) if np.ndim(array) > 2 else array

    first = get_operator(test.op_type).inputs[0].name
    for name in ("inputs", "inputs_fp32"):
        if first in (slots := getattr(test, name) or {}):
            setattr(test, name, {**slots, **map_arrays({first: slots[first]}, moved)})
    test.outputs = map_arrays(test.outputs or {}, moved)
    test.data_format = test.attrs["data_format"] = "NHWC"


def _convert_inputs(test: Any, dtype: np.dtype) -> None:
    test.inputs_fp32 = {**test.inputs, **(test.inputs_fp32 or {})}
    test.inputs = rounded_to(test.inputs_fp32, dtype, test.uint16_is_bfloat16)
    if "in_dtype" in test.attrs and (operator := get_operator(test.op_type)).widen_attrs:
        # Only the operator knows how this attribute spells a dtype. The output keeps the parent's.
        test.attrs["in_dtype"] = operator.widen_attrs(operator.kernel_attrs(test.attrs), dtype)["in_dtype"]
    test.dtype = stored_dtype(dtype, test.uint16_is_bfloat16).type


_CUDNN: dict[str, Any] = {"places": ["cuda"], "attrs": {"use_cudnn": True}}


def create_test_fp16_class(parent: type[Test], grad_check: bool = True) -> type[Test]:
    """Add `<Parent>_FP16`: its tests in float16. See `create_test_class`."""
    return create_test_class(parent, "FP16", dtype="float16", grad_check=grad_check)


def create_test_bf16_class(parent: type[Test], grad_check: bool = True) -> type[Test]:
    """Add `<Parent>_BF16`: its tests in bfloat16. See `create_test_class`."""
    return create_test_class(parent, "BF16", dtype="bfloat16", grad_check=grad_check)


def create_test_cudnn_class(parent: type[Test], grad_check: bool = True) -> type[Test]:
    """Add `<Parent>_CUDNN`: its tests on cuDNN. See `create_test_class`."""
    return create_test_class(parent, "CUDNN", grad_check=grad_check, **_CUDNN)


def create_test_cudnn_fp16_class(parent: type[Test], grad_check: bool = True) -> type[Test]:
    """Add `<Parent>_CUDNNFp16`: its tests in float16 on cuDNN. See `create_test_class`."""
    return create_test_class(parent, "CUDNNFp16", dtype="float16", grad_check=grad_check, **_CUDNN)


def create_test_cudnn_bf16_class(parent: type[Test], grad_check: bool = True) -> type[Test]:
    """Add `<Parent>_CUDNNBF16`: its tests in bfloat16 on cuDNN. See `create_test_class`."""
    return create_test_class(parent, "CUDNNBF16", dtype="bfloat16", grad_check=grad_check, **_CUDNN)


def create_test_channel_last_class(parent: type[Test], grad_check: bool = True) -> type[Test]:
    """Add `<Parent>_ChannelLast`: its tests in NHWC. See `create_test_class`."""
    return create_test_class(parent, "ChannelLast", channel_last=True, grad_check=grad_check)


def create_test_cudnn_channel_last_class(parent: type[Test], grad_check: bool = True) -> type[Test]:
    """Add `<Parent>_CudnnChannelLast`: its tests in NHWC on cuDNN. See `create_test_class`."""
    return create_test_class(parent, "CudnnChannelLast", channel_last=True, grad_check=grad_check, **_CUDNN)


def create_test_cudnn_channel_last_fp16_class(parent: type[Test], grad_check: bool = True) -> type[Test]:
    """Add `<Parent>_CudnnChannelLastFp16`: its tests in float16 and NHWC on cuDNN.

    See `create_test_class`.
    """
    return create_test_class(
        parent, "CudnnChannelLastFp16", dtype="float16", channel_last=True, grad_check=grad_check, **_CUDNN
    )


def create_test_padding_SAME_class(parent: type[Test], grad_check: bool = True) -> type[Test]:
    """Add `<Parent>_PaddingSAMEOp`: its tests with SAME padding. See `create_test_class`."""
    return create_test_class(parent, "PaddingSAMEOp", padding_algorithm="SAME", grad_check=grad_check)


def create_test_padding_VALID_class(parent: type[Test], grad_check: bool = True) -> type[Test]:
    """Add `<Parent>_PaddingVALIDOp`: its tests with VALID padding. See `create_test_class`."""
    return create_test_class(parent, "PaddingVALIDOp", padding_algorithm="VALID", grad_check=grad_check)


def create_test_cudnn_padding_SAME_class(parent: type[Test], grad_check: bool = True) -> type[Test]:
    """Add `<Parent>_CudnnPaddingSAMEOp`: its tests with SAME padding on cuDNN. See `create_test_class`."""
    return create_test_class(
        parent, "CudnnPaddingSAMEOp", padding_algorithm="SAME", grad_check=grad_check, **_CUDNN
    )


def create_test_cudnn_padding_VALID_class(parent: type[Test], grad_check: bool = True) -> type[Test]:
    """Add `<Parent>_CudnnPaddingVALIDOp`: its tests with VALID padding on cuDNN. See `create_test_class`."""
    return create_test_class(
        parent, "CudnnPaddingVALIDOp", padding_algorithm="VALID", grad_check=grad_check, **_CUDNN
    )
