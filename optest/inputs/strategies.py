"""Hypothesis strategies for the parts of an input. Each shrinks toward small and ordinary."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from hypothesis import assume, strategies as st
from hypothesis.extra import numpy as extra

from ..numerics.dtypes import DTYPES, as_dtype, convert, is_inexact, limits, widen
from ..numerics.errors import UsageError
from .layouts import LAYOUTS, Layout, dense
from .plan import FEW_SIZES
from .recipes import FINITE, NONFINITE, RECIPES, TIED
from .space import Draft, Space
from .tensor import Between, OneOf

Shape = tuple[int, ...]
_ELEMENTS = 2**15
_SCALES = set(FINITE) - {"normal", "one sign", "all negative", "whole domain", "domain edges", *TIED}


def dtypes(names: Sequence[Any] | None = None) -> st.SearchStrategy[np.dtype]:
    """Any dtype that optest knows, or any of `names`."""
    return st.sampled_from([as_dtype(name) for name in names or DTYPES])


def sizes(low: int = 0, high: int = 4200) -> st.SearchStrategy[int]:
    """Mostly small sizes and those beside a power of two."""
    edges = sorted({2**power + step for power in range(2, 32) for step in (-1, 0, 1)} | {low, high})
    near_edges = st.sampled_from([size for size in edges if low <= size <= high])
    return st.one_of(st.integers(low, min(high, low + 9)), near_edges, st.integers(low, high))


@st.composite
def shapes(draw: st.DrawFn, min_dims: int = 0, max_dims: int = 4, max_elements: int = 4200) -> Shape:
    """Shapes of `min_dims` to `max_dims` axes, empty ones included, with at most `max_elements`."""
    shape: list[int] = []
    for _ in range(draw(st.integers(min_dims, max_dims))):
        shape.append(draw(sizes(0, max_elements // math.prod(max(size, 1) for size in shape))))
    return tuple(draw(st.permutations(shape)))


def broadcastable_shapes(
    count: int = 2, max_dims: int = 4, max_side: int = 9
) -> st.SearchStrategy[tuple[Shape, ...]]:
    """`count` shapes that broadcast together."""
    found = extra.mutually_broadcastable_shapes(
        num_shapes=count, max_dims=max_dims, min_side=0, max_side=max_side
    )
    return found.map(lambda shapes: shapes.input_shapes)


@st.composite
def arrays(
    draw: st.DrawFn,
    dtype: Any,
    shape: Any = None,
    *,
    low: float | None = None,
    high: float | None = None,
    finite: bool = False,
) -> np.ndarray:
    """NumPy arrays of any dtype. `dtype` and `shape` may be strategies; both bounds are included.

    Unbounded floats include NaN and infinities, unless `finite`.
    """
    kind = as_dtype(draw(dtype) if isinstance(dtype, st.SearchStrategy) else dtype)
    shape = shapes() if shape is None else shape
    if not is_inexact(kind):
        bounds: dict[str, Any] = {"min_value": low, "max_value": high}
        return draw(extra.arrays(kind, shape, elements={k: v for k, v in bounds.items() if v is not None}))
    special = not finite and low is None and high is None
    if kind.kind == "c":
        return draw(extra.arrays(kind, shape, elements={"allow_nan": special, "allow_infinity": special}))
    largest = float(limits(kind).max)
    ends = max(-largest, -math.inf if low is None else low), min(largest, math.inf if high is None else high)
    if not ends[0] <= ends[1]:
        raise UsageError(f"No {kind} value lies between low={low} and high={high}.")
    # Drawn as float64, which Hypothesis shrinks to round numbers, and then rounded.
    elements = st.floats(*ends).filter(
        lambda value: ends[0] <= widen(convert(np.array(value), kind)) <= ends[1]
    )
    if special:
        elements |= st.sampled_from(
            [math.inf, -math.inf, math.nan, -0.0, float(limits(kind).smallest_subnormal)]
        )
    return convert(draw(extra.arrays(float, shape, elements=elements)), kind)


def layouts(shape: Shape) -> st.SearchStrategy[Layout]:
    """Dense, transposed, stepped, padded, channels-last or offset. `layout.holding(array)` applies one."""
    return st.sampled_from([dense(shape), *(lay_out(shape) for lay_out in LAYOUTS.values())])


def attrs(declared: Mapping[str, Any]) -> st.SearchStrategy[dict[str, Any]]:
    """A dict like `declared`, with a value drawn for each `OneOf`, `Between` and strategy."""
    return st.fixed_dictionaries({name: _attr(rule) for name, rule in declared.items()})


def _attr(rule: Any) -> st.SearchStrategy[Any]:
    if isinstance(rule, OneOf):
        return st.sampled_from(rule.values)
    if isinstance(rule, Between):
        if isinstance(rule.low, int) and isinstance(rule.high, int):
            return st.integers(rule.low, rule.high)
        # On a grid: a kernel may take its attributes in float32, where 1e-300 is 0.
        return st.integers(0, 2**12).map(
            lambda step: min(rule.high, rule.low + (rule.high - rule.low) * step / 2**12)
        )
    return rule if isinstance(rule, st.SearchStrategy) else st.just(rule)


@st.composite
def drafts(draw: st.DrawFn, space: Space, finite: bool, few_shapes: bool = False) -> Draft:
    names = [name for name in RECIPES if not (finite and name in NONFINITE)]
    recipes = {name: draw(st.just("normal") | st.sampled_from(names)) for name in space.tensors}
    # Two extreme scales at once can take an honest intermediate out of range.
    for name in [name for name, recipe in recipes.items() if recipe in _SCALES][1:]:
        recipes[name] = "normal"
    # The sum of thousands of equal terms drifts in any type.
    longest = 513 if set(recipes.values()) & set(TIED) else 4200
    chosen: dict[str, int] = {}
    for name in draw(st.permutations(list(space.free))):
        rule, room = space.free[name], _ELEMENTS // math.prod(max(size, 1) for size in chosen.values())
        most = max(1, min(longest, room))
        wanted = st.sampled_from([n for n in FEW_SIZES if 0 < n <= most]) if few_shapes else sizes(1, most)
        wanted = st.sampled_from(rule.values) if isinstance(rule, OneOf) else wanted
        chosen[name] = rule.nearest(0 if draw(st.integers(0, 15)) == 13 else draw(wanted))
    collapsed = {
        name: tuple(draw(st.booleans()) for _ in tensor.dims)
        for name, tensor in space.tensors.items()
        if tensor.broadcast
    }
    ordinary = {name: recipe for name, recipe in recipes.items() if recipe != "normal"}
    free = {name: chosen[name] for name in space.free}
    draft = Draft(free, ordinary, draw(attrs(space.sampled)), collapsed, draw(st.integers(0, 2**31 - 1)))
    least = Draft({name: rule.nearest(2) for name, rule in space.free.items()}, attrs=draft.attrs)
    assume(0 <= space.elements(draft) <= max(2 * _ELEMENTS, 8 * space.elements(least)))
    return replace(draft, thorough=not few_shapes)
