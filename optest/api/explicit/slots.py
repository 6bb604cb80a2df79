"""Reads the slots of an explicit test: a dict of arrays, or of lists of (name, array)."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ...calls.signatures import Inputs
from ...numerics.dtypes import BFLOAT16, MINIFLOATS, as_dtype, convert, is_inexact
from ...numerics.errors import UsageError, unknown_name
from ...registry.operators import Operator, Slot
from ..arguments import Arguments


def has_lod(value: Any) -> bool:
    """Whether this is Paddle's `(array, lod)`, where lod lists the lengths of sequences at each level."""
    match value:
        case tuple([np.ndarray(), [*levels]]):
            return all(np.ndim(level) == 1 for level in levels)
    return False


def as_array(value: Any, label: str, bfloat16_bits: bool) -> np.ndarray:
    value = value[0] if has_lod(value) else value
    if not isinstance(value, np.ndarray | np.generic | int | float | complex):
        raise UsageError(
            f"{label} is a {type(value).__name__}, but must be a NumPy array: write np.array(...). "
            "A slot with several arrays takes a list of (name, array)."
        )
    array = np.asarray(value, order="C")
    return array.view(BFLOAT16 if bfloat16_bits and array.dtype == np.uint16 else as_dtype(array.dtype))


def stored_dtype(dtype: np.dtype, bfloat16_bits: bool) -> np.dtype:
    """How a test holds values of `dtype`, which for bfloat16 is usually as bits."""
    return np.dtype(np.uint16) if bfloat16_bits and dtype == BFLOAT16 else dtype


def members(value: Any) -> list[tuple[str, Any]] | None:
    """The (name, array) pairs of a slot that holds a list of them."""
    paired = isinstance(value, list | tuple) and all(
        isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str) for pair in value
    )
    return list(value) if paired else None


def map_arrays(slots: Mapping[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    def changed(value: Any) -> Any:
        return (change(value[0]), value[1]) if has_lod(value) else change(value)

    return {
        slot: changed(value) if (pairs := members(value)) is None else [(n, changed(x)) for n, x in pairs]
        for slot, value in slots.items()
    }


def _entries(groups: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    """The named values of each dict of slots. What is no dict is left for `read_slots` to refuse."""
    for slots in groups:
        for slot, value in slots.items() if isinstance(slots, Mapping) else ():
            yield from members(value) or [(slot, value)]


def slots_with_lod(*groups: Any) -> list[str]:
    return [name for name, value in _entries(groups) if has_lod(value)]


def holds_dtype(dtype: np.dtype, bfloat16_bits: bool, *groups: Any) -> bool:
    """Whether an array in one of these dicts of slots has `dtype`."""
    stored = stored_dtype(dtype, bfloat16_bits)
    arrays = (value[0] if has_lod(value) else value for _, value in _entries(groups))
    return any(isinstance(x, np.ndarray | np.generic) and x.dtype in (dtype, stored) for x in arrays)


def rounded_to(slots: Mapping[str, Any], dtype: np.dtype, bfloat16_bits: bool) -> dict[str, Any]:
    """The slots with their real floats in `dtype`. float8 is only ever stored, and stays."""

    def rounded(array: Any) -> Any:
        if not isinstance(array, np.ndarray | np.generic):
            return array
        values = np.asarray(array)
        values = values.view(BFLOAT16) if values.dtype == np.uint16 and bfloat16_bits else values
        if not is_inexact(values.dtype) or values.dtype.kind == "c" or values.dtype in MINIFLOATS:
            return array
        return convert(values, dtype).view(stored_dtype(dtype, bfloat16_bits))

    return map_arrays(slots, rounded)


def read_slots(
    operator: Operator, kind: str, given: Any, bfloat16_bits: bool
) -> list[list[tuple[str, np.ndarray | None]]]:
    """For each of the operator's inputs or outputs (`kind`), its named arrays."""
    slots: Sequence[Slot] = getattr(operator, f"{kind}s")
    if not isinstance(given, Mapping):
        example = f'{{"{slots[0].name}": array}}'
        raise UsageError(
            f"Set self.{kind}s in setUp to a dict such as {example}; it is {type(given).__name__}."
        )
    for name in given:
        if name not in [slot.name for slot in slots]:
            raise unknown_name(f"{kind} slot", name, [slot.name for slot in slots], operator.op_type)
    read: list[list[tuple[str, np.ndarray | None]]] = []
    for slot in slots:
        value = given.get(slot.name)
        pairs = [] if value is None else members(value)
        pairs = [(slot.name, value)] if pairs is None else pairs
        if not pairs and kind == "input" and not slot.optional:
            raise UsageError(f"{operator.op_type} needs the input {slot.name!r}: add it to inputs.")
        if len(pairs) > 1 and not slot.many:
            raise UsageError(
                f"The {kind} {slot.name} of {operator.op_type} takes one array, not {len(pairs)}."
            )
        read.append([(name, as_array(x, f"The {kind} {name}", bfloat16_bits)) for name, x in pairs])
    return read


def read_arguments(operator: Operator, inputs: Any, attrs: Any, bfloat16_bits: bool) -> Arguments:
    if not isinstance(attrs or {}, Mapping):
        raise UsageError(f"attrs is a {type(attrs).__name__}, but must be a dict.")
    operator.kernel_attrs(attrs or {})
    slots = list(zip(operator.inputs, read_slots(operator, "input", inputs, bfloat16_bits), strict=True))
    nesting = tuple([None] * len(pairs) if slot.many and pairs else None for slot, pairs in slots)
    flat = [pair for slot, pairs in slots for pair in pairs or [(slot.name, None)]]
    layout = Inputs([slot.name for slot in operator.inputs], nesting)
    return Arguments(layout, [array for _, array in flat], [name for name, _ in flat], attrs or {})


class Outputs:
    """A test's stated outputs, in step with the `count` arrays that the kernel returns."""

    def __init__(self, operator: Operator, given: Any, dtypes: Sequence[np.dtype | None]) -> None:
        self.operator = operator
        self.keys: list[set[str]] = []
        self.values: list[np.ndarray | None] = []
        for slot, pairs in zip(operator.outputs, read_slots(operator, "output", given, False), strict=True):
            count = len(dtypes) - len(operator.outputs) + 1 if slot.many else 1
            if pairs and len(pairs) != count:
                raise UsageError(
                    f"The output {slot.name} has {count} array(s), but the test gives {len(pairs)}."
                )
            for name, array in pairs or [(slot.name, None)] * count:
                is_bits = (
                    array is not None and array.dtype == np.uint16 and dtypes[len(self.values)] != np.uint16
                )
                self.keys.append({slot.name, name})
                self.values.append(array.view(BFLOAT16) if array is not None and is_bits else array)

    def positions(self, names: str | Iterable[str] | None) -> list[int]:
        found = []
        for name in [names] if isinstance(names, str) else names or ():
            matches = [k for k, keys in enumerate(self.keys) if name in keys]
            if not matches:
                raise unknown_name("output", name, sorted(set().union(*self.keys)), self.operator.op_type)
            found += matches
        return found
