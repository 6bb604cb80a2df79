"""Runs the forward, and chooses what flows back into its outputs."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...calls.call import Call
from ...calls.routine import NewArray
from ...calls.stage import Stage
from ...numerics.arrays import (
    PERIOD,
    Array,
    Values,
    beside,
    blockwise,
    cast,
    dtype_of,
    finite_or,
    namespace,
    repeated,
    sample,
    size_of,
    working_dtype,
)
from ...numerics.dtypes import MINIFLOATS, convert, is_inexact, limits, widen
from ...numerics.errors import Unsupported, UsageError
from ...results.findings import Fault, Finding, Unfair, outside_domain, raised


def forward_outputs(call: Call) -> Values:
    try:
        return Stage(_noting_held_weights(call), call.layouts).run(call.args)
    except (Fault, UsageError):
        raise
    except Exception as error:
        if not call.generated:
            raise
        if call.reference:
            with outside_domain():
                call.reference(call.args)
        raise Fault(raised(error)) from error


def _noting_held_weights(call: Call) -> Call:
    """An output that needs a gradient, though no input does, comes from weights that the op holds itself."""
    kernel = call.kernel

    def function(arrays: Values, new_array: NewArray) -> Values:
        outputs = kernel.function(arrays, new_array)
        if any(kernel.framework.owns(y) and kernel.framework.wants_grad(y) for y in outputs):
            call.record.note(
                "Not checked: the gradients of the weights that the op holds. To check them, pass the module "
                "itself as the op, or the weights as inputs."
            )
        return outputs

    return (
        replace(call, kernel=replace(kernel, function=function)) if kernel.framework.differentiates else call
    )


def cotangents_for(call: Call, outputs: Values, given: Values | None) -> Values:
    """A random one for each float output that is given none."""
    drawn: list[Array] = []
    rng, lost = np.random.default_rng([call.seed, *[call.cotangents] * bool(call.cotangents)]), {}
    for k, output in enumerate(outputs):
        dtype, subject = None if output is None else dtype_of(output), call.results.name(k)
        if dtype is None or not is_inexact(dtype):
            drawn.append(None)
        elif dtype in MINIFLOATS and not any(
            dtype_of(call.args[j]) in MINIFLOATS for j in call.differentiable()
        ):
            raise Unsupported(f"{subject.capitalize()} is {dtype}, which has no gradient.")
        elif given and given[k] is not None:
            if given[k].shape != output.shape:
                raise UsageError(
                    f"The cotangent of {subject} has shape {given[k].shape}: give it {tuple(output.shape)}."
                )
            drawn.append(beside(convert(given[k], dtype), output))
        else:
            drawn.append(_random(output, k not in call.results.ignored, rng))
            xp, finite = namespace(output), _is_finite(output)
            if k not in call.results.ignored:
                lost[k] = ~finite
                drawn[-1] = drawn[-1] if finite.all() else xp.where(finite, drawn[-1], xp.zeros_like(output))
    if all(cotangent is None for cotangent in drawn):
        raise Unsupported(f"{call.record.operator} has no float output, so it has no gradient to check.")
    if any(where.any() for where in lost.values()):
        _account_for(call, outputs, lost)
    return drawn


def _is_finite(array: Array) -> Array:
    return blockwise(lambda block: namespace(block).isfinite(cast(block, working_dtype(block))), array)


def _random(output: Array, wanted: bool, rng: np.random.Generator) -> Array:
    count = min(size_of(output), PERIOD)
    # None is near zero, where it would hide its element.
    values = rng.uniform(0.5, 1, count) * np.copysign(1.0, rng.random(count) - 0.5) * wanted
    if dtype_of(output).kind == "c":
        values = values * np.exp(2j * np.pi * rng.random(count))
    return repeated(beside(convert(values, dtype_of(output)), output), output.shape)


class Leaning(NamedTuple):
    """All that later cotangents need to know of an output."""

    negative: Array
    is_huge: bool
    """A product with a value near the top of the range must not overflow."""


def leaning_of(output: Array, cotangent: Array) -> Leaning | None:
    if cotangent is None or not size_of(cotangent):
        return None
    values = cast(output, working_dtype(output))
    largest = float(finite_or(abs(values), 0).max())
    return Leaning(values.real < 0, largest > float(limits(dtype_of(output)).max) / 8)


def coherent(cotangent: Array, leaning: Leaning | None) -> Array:
    """Of one sign, larger, and leaning on the output: random signs cancel the mean terms of a wide norm."""
    if leaning is None:
        return cotangent
    xp, dtype, work = namespace(cotangent), dtype_of(cotangent), working_dtype(cotangent)
    scale = -1.0 if widen(sample(cotangent, np.zeros(1, int)))[0].real > 0 else 1.0
    scale /= 4 if leaning.is_huge else 1

    def leant(cotangent: Array, negative: Array) -> Array:
        size = abs(cast(cotangent, work)) * scale
        return cast(xp.where(negative, 0.75 * size, 2 * size), dtype)

    return blockwise(leant, cotangent, leaning.negative)


def _account_for(call: Call, outputs: Values, lost: dict[int, Array]) -> None:
    """An output that is not finite gets no cotangent, which must not leave a wrong backward unseen."""
    if call.generated:
        raise Unfair("out of domain")
    wide = call.true_function()
    truth = wide(call.args) if wide else []
    for k, where in lost.items():
        if k < len(truth) and truth[k] is not None and truth[k].shape == where.shape:
            in_range = beside(abs(truth[k]) < float(limits(dtype_of(outputs[k])).max) / 2, where)
            if count := int(namespace(where).count_nonzero(where & in_range)):
                complaint = (
                    f"is NaN or infinite in {count:,} of {size_of(where):,} elements that should be finite"
                )
                raise Fault(Finding("values", call.results.name(k), complaint))
    if all(where.all() for where in lost.values()):
        raise UsageError(
            f"No output of {call.record.operator} is finite at these inputs, so any gradient would pass. "
            "Give inputs that are inside its domain, and small enough not to overflow."
        )
    call.record.note("Not checked: the gradients through outputs that are NaN or infinite.")
