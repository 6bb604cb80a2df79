"""A declared class's modules: made from sizes where they need them, and given generated weights."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from ...calls.modules import pairing, state_of
from ...calls.signatures import parameters_of
from ...frameworks import Array, Device
from ...frameworks.seeding import seeded
from ...frameworks.torch_modules import is_module_class, is_saved, module_of
from ...frameworks.transfers import settled
from ...inputs.space import Fill, filled
from ...numerics.arrays import cast, dtype_of
from ...numerics.dtypes import convert, is_inexact, with_precision
from ...numerics.errors import UsageError
from ..arguments import gather


class Made(NamedTuple):
    function: Any
    arguments: frozenset[str] = frozenset()
    """The sizes and attributes that it was made from."""


def made(declared: Any, known: Mapping[str, Any], inputs: Collection[str]) -> Made:
    """`declared` itself, unless it is a module's class, or makes a module from sizes and attributes."""
    if declared is None or module_of(declared) is not None:
        return Made(declared)
    parameters = {
        n: p for n, p in parameters_of(declared).items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    }
    given = {name: known[name] for name in parameters if name in known}
    unmet = [name for name, p in parameters.items() if p.default is p.empty and name not in known]
    if is_module_class(declared):
        if unmet:
            raise UsageError(
                f"{declared.__name__} needs {unmet[0]}, which is no size or attribute. Name one so, or give "
                f"a function of your sizes: lambda {', '.join(known)}: {declared.__name__}(...)."
            )
        with seeded(0, Device("cpu")):
            return Made(declared(**given), frozenset(given))
    takes_arrays = len(parameters) != len(parameters_of(declared)) or set(parameters) & set(inputs)
    # A built-in function may have no signature to read.
    if unmet or takes_arrays or not (given or (not parameters and hasattr(declared, "__code__"))):
        return Made(declared)
    try:
        with seeded(0, Device("cpu")):
            module = declared(**given)
    except (TypeError, AttributeError):
        # A kernel whose parameters happen to be named like sizes, given numbers.
        if len(parameters) >= len(inputs):
            return Made(declared)
        raise
    return Made(declared) if module_of(module) is None else Made(module, frozenset(given))


def generated_state(
    module: Any, dtype: np.dtype, seed: int, fill: Fill, seen: Collection[str]
) -> dict[str, Array]:
    """Its tensors in `dtype`. Those that the reference sees are random: ones and zeros hide faults."""
    (parameters, buffers), state = state_of(module), {}
    for k, (name, own) in enumerate({**parameters, **buffers}.items()):
        target, shape = (
            with_precision(dtype_of(own), dtype) if is_inexact(dtype) else dtype_of(own),
            tuple(own.shape),
        )
        if (
            name in seen
            and name in buffers
            and is_inexact(target)
            and is_saved(module, name)
            and _is_blank(own)
        ):
            # Running statistics. A variance must stay positive.
            values = np.random.default_rng([seed, k]).uniform(-0.5, 0.5, shape)
            state[name] = convert(np.asarray(values + float(own.flatten()[0])), target)
        elif name in seen and name in parameters and is_inexact(target):
            # A matrix keeps the size of what it multiplies, or a deep module would saturate.
            scale, rng = (
                1 / math.sqrt(max(1, math.prod(shape[1:]))),
                np.random.default_rng([seed, k, len(shape)]),
            )

            def draw(shape: tuple[int, ...]) -> np.ndarray:
                return convert(np.asarray(rng.standard_normal(shape) * scale), target)  # noqa: B023

            state[name] = filled(name, draw, shape, fill)
        else:
            state[name] = cast(settled(own), target, copy=True)
    return state


def _is_blank(buffer: Array) -> bool:
    return buffer.numel() > 1 and bool((buffer == 0).all() or (buffer == 1).all())


def seen_by(
    reference: Any, module: Any, inputs: Mapping[str, Any], attrs: Mapping[str, Any]
) -> Collection[str]:
    """The tensors of `module` that `reference` is given. It may hold the others itself."""
    weights, buffers = state_of(module)
    if reference is None:
        return [*weights, *buffers]
    if module_of(reference) is not None:
        return set(pairing(reference, weights, buffers, {}).values())
    arguments = gather(
        {name: x for name, x in inputs.items() if name not in weights}, attrs, weights, buffers
    )
    asked = arguments.inputs.requests(reference, 0, attrs).values()
    return [name for name, own in arguments.state.items() if own in asked]
