"""Runs the forward, and chooses what flows back into its outputs."""

from collections.abc import Sequence

import numpy as np

from ..errors import Unsupported, UsageError
from ..numerics.dtypes import FLOAT8, convert, is_inexact, limits, widen
from ..numerics.sensitivity import Values, random_signs
from .findings import Fault, Finding, outside_domain
from .hazards import raised
from .problem import Problem
from .staging import Stage


def backward_problem(problem: Problem, wrt: Sequence[int], cotangents: Values | None) -> Problem:
    """The problem of the backward, with a random cotangent for each output that is given none."""
    outputs = _outputs(problem)
    drawn: list[np.ndarray | None] = []
    for k, output in enumerate(outputs):
        given = cotangents[k] if cotangents else None
        if output is not None and output.dtype in FLOAT8:
            raise Unsupported(f"{problem.subject(k).capitalize()} is {output.dtype}, which has no gradient.")
        if output is None or not is_inexact(output.dtype):
            drawn.append(None)
        elif given is not None:
            if given.shape != output.shape:
                raise UsageError(
                    f"The cotangent of {problem.subject(k)} has shape {given.shape}: give it {output.shape}."
                )
            drawn.append(convert(given, output.dtype))
        else:
            drawn.append(_random(output, k not in problem.ignored, problem.rng))
    if all(cotangent is None for cotangent in drawn):
        raise Unsupported(f"{problem.record.operator} has no float output, so it has no gradient to check.")
    if not problem.generated:
        _require_finite(problem, {k: np.asarray(outputs[k]) for k, c in enumerate(drawn) if c is not None})
    backward = problem.derived(drawn, wrt)
    backward.coherent = [
        None if c is None else _coherent(c, np.asarray(y)) for c, y in zip(drawn, outputs, strict=True)
    ]
    return backward


def _outputs(problem: Problem) -> Values:
    try:
        return Stage(problem, problem.layouts).call(problem.args)
    except (Fault, UsageError):
        raise
    except Exception as error:
        if not problem.generated:
            raise
        if problem.reference:
            with outside_domain():
                problem.reference(problem.args)
        raise Fault(raised(error)) from error


def _random(output: np.ndarray, wanted: bool, rng: np.random.Generator) -> np.ndarray:
    # None is near zero, where it would hide its element.
    values = rng.uniform(0.5, 1, output.shape) * random_signs(rng, output.shape)
    if output.dtype.kind == "c":
        values = values * np.exp(2j * np.pi * rng.random(output.shape))
    return convert(np.where(np.isfinite(output) & wanted, values, 0), output.dtype)


def _coherent(cotangent: np.ndarray, output: np.ndarray) -> np.ndarray:
    """Of one sign, larger, and leaning on the output: random signs cancel the mean terms of a wide norm."""
    values = widen(cotangent)
    leaning = np.where(widen(output).real < 0, 0.75, 2.0) * np.abs(values)
    # Its product with a value near the top of the range must not overflow.
    if np.abs(widen(output)).max(where=np.isfinite(output), initial=0) > float(limits(output.dtype).max) / 8:
        leaning = leaning / 4
    return convert(
        np.asarray(leaning * (-1 if values.size and values.flat[0].real > 0 else 1)), cotangent.dtype
    )


def _require_finite(problem: Problem, outputs: dict[int, np.ndarray]) -> None:
    """An output that is not finite gets no cotangent, which must not leave a wrong backward unseen."""
    lost = {k: ~np.isfinite(output) for k, output in outputs.items() if k not in problem.ignored}
    if not any(where.any() for where in lost.values()):
        return
    truth = problem.wide(problem.args) if problem.wide else []
    for k, where in lost.items():
        if k < len(truth) and np.asarray(truth[k]).shape == where.shape:
            in_range = np.abs(np.asarray(truth[k])) < float(limits(outputs[k].dtype).max) / 2
            if count := np.count_nonzero(where & in_range):
                complaint = (
                    f"is NaN or infinite in {count:,} of {where.size:,} elements that should be finite"
                )
                raise Fault(Finding("values", problem.subject(k), complaint))
    if all(where.all() for where in lost.values()):
        raise UsageError(
            f"No output of {problem.record.operator} is finite at these inputs, so any gradient would pass. "
            "Give inputs that are inside its domain, and small enough not to overflow."
        )
    problem.record.note("Not checked: the gradients through outputs that are NaN or infinite.")
