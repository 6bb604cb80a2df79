"""The signatures that a watch wrote, as a declared class's named cases."""

import json
import sys
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ...calls.call import Call
from ...calls.trees import whole_name
from ...inputs.layouts import Layout
from ...inputs.space import Space
from ...inputs.tensor import OneOf, Tensor
from ...numerics.errors import UsageError
from .attributes import member


class SeenCase(dict[str, Any]):
    """Sizes and attributes, as any named case has, and the layouts that went with them."""

    def __init__(self) -> None:
        self.layouts: dict[tuple[str, tuple[int, ...]], Layout] = {}
        """By an input's name and shape."""


def named_cases(cls: Any, space: Space, dtypes: Sequence[np.dtype]) -> Any:
    """The class's `cases`. A path, which starts from the class's own file, is read."""
    cases = member(cls, "cases")
    if not isinstance(cases, str | PathLike):
        return cases
    path = Path(getattr(sys.modules.get(cls.__module__), "__file__", None) or ".").parent / cases
    try:
        lines = {k: line for k, line in enumerate(path.read_text().splitlines(), 1) if line.strip()}
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"{cls.__name__}.cases names {path}, which cannot be read ({error}).") from None
    if not lines:
        raise UsageError(f"{cls.__name__}.cases names {path}, which holds no signature.")
    found = {}
    for number, line in lines.items():
        start = f"Line {number} of {path}"
        try:
            case = _case(json.loads(line), cls, space, dtypes)
        except UsageError as error:
            raise UsageError(f"{start} does not fit {cls.__name__}: {error}") from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise UsageError(f"{start} is not a signature that optest.watch wrote ({error!r}).") from None
        # A test keeps its id when other lines come and go.
        sizes = "x".join(str(case[name]) for name in space.size_names if name in case)
        found[f"{sizes or 'seen'}.{zlib.crc32(repr((case, case.layouts)).encode()):08x}"] = case
    return found


def laid_out(call: Call, case: Mapping[str, Any]) -> Call:
    """With the layouts of a case that has any, for the inputs that still have their shapes."""
    if not isinstance(case, SeenCase):
        return call
    named = zip(call.names, call.args, strict=True)
    return replace(
        call, layouts=[None if x is None else case.layouts.get((n, tuple(x.shape))) for n, x in named]
    )


def _case(signature: Mapping[str, Any], cls: Any, space: Space, dtypes: Sequence[np.dtype]) -> SeenCase:
    # What has no name, as the arguments of an autograd function's `apply`, goes by position.
    by_position = {f"input_{k}": name for k, name in enumerate([*cls.inputs, *space.attrs])}

    def declared(table: str) -> dict[str, Any]:
        wholes = ((whole_name(name), name, x) for name, x in signature[table].items())
        return {by_position.get(whole, whole) + name[len(whole) :]: x for whole, name, x in wholes}

    case, arrays, weights = SeenCase(), declared("arrays"), declared("weights")
    for name, array in (arrays | {name: x for name, x in weights.items() if name in space.tensors}).items():
        _add_array(case, name, array, space, [dtype.name for dtype in dtypes])
    for name, value in declared("settings").items():
        if name in space.rules:
            case[name] = _with_tuples(value)
        elif value is not None:
            raise UsageError(f"it has {name}={value!r}, so declare {name} in attrs.")
    for name in space.tensors.keys() - arrays.keys() - weights.keys():
        if name not in space.rules:
            raise UsageError(f"it has no array {name}. Its arrays are {', '.join(arrays)}.")
        case[name] = None
    return case


def _add_array(case: SeenCase, name: str, array: Mapping[str, Any], space: Space, dtypes: list[str]) -> None:
    if name not in space.tensors:
        raise UsageError(f"it has an array {name}, but the inputs are {', '.join(space.tensors)}.")
    shape, leaf = tuple(array["shape"]), space.leaves[name]
    options = [x for x in (leaf.values if isinstance(leaf, OneOf) else [leaf]) if isinstance(x, Tensor)]
    tensor = next((x for x in options if len(x.dims) == len(shape)), options[0])
    if len(shape) > len(tensor.dims) or (len(shape) < len(tensor.dims) and not tensor.broadcast):
        raise UsageError(f"{name} has shape {list(shape)}, but is declared as {tensor!r}.")
    if array["dtype"] not in (dtypes if tensor.dtype is None else [tensor.dtype.name]):
        raise UsageError(f"{name} is {array['dtype']}, so add that to dtypes, or give it to the Tensor.")
    if isinstance(leaf, OneOf):
        case[name] = tensor
    for dim, size in zip(reversed(tensor.dims), reversed(shape), strict=False):
        if tensor.broadcast and size == 1:
            continue
        if (wanted := case.setdefault(dim, size) if isinstance(dim, str) else dim) != size:
            raise UsageError(f"{name} has shape {list(shape)}, where {tensor!r} needs a size of {wanted}.")
    if "strides" in array and not _overlaps(shape, array["strides"]):
        case.layouts[name, shape] = Layout(tuple(map(int, array["strides"])), int(array["offset"]))


def _overlaps(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Such a layout, as that of an expanded array, cannot hold generated values."""
    reach = 0
    for stride, size in sorted((abs(s), n) for s, n in zip(strides, shape, strict=True) if n > 1):
        if stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
