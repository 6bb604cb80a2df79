"""Elements that tie may share a gradient in any way, but what they get must add up."""

import operator
from collections.abc import Sequence
from functools import partial

import numpy as np

from ...numerics.arrays import Array, beside, finite_or, namespace, norm
from ...numerics.differences import slopes_between, step_sizes
from ...numerics.limits import WORST
from ...results.findings import Finding
from .probes import Probes

_BATCHES, _SHORTER = 4, 509


def tie_finding(subjects: Sequence[str], values: np.ndarray, stated: float, wanted: str) -> Finding:
    complaint = (
        f"is no subgradient at ties: with the elements equal to {', '.join(f'{v:.6g}' for v in values[:4])}"
        f"{' and others' if values.size > 4 else ''} moved together, it gives a slope of "
        f"{stated:.5g} where the forward has {wanted}"
    )
    remedy = "Tied elements may share the gradient in any way, but the shares must add up to the whole."
    return Finding("subgradient", " and ".join(subjects), complaint, remedy=remedy)


def probed_tie_findings(
    inputs: Sequence[Probes],
    subjects: Sequence[str],
    gradients: Sequence[Array],
    spreads: Sequence[Array],
    values: np.ndarray,
) -> list[Finding]:
    """Move the elements with these `values` together. They stay tied, so the forward has a derivative."""
    loss, first = inputs[0].loss, min(inputs, key=lambda probes: probes.ray.step)
    base, cotangent = loss.base, loss.cotangent
    noise = first.noise_of(base)
    # Zero is a kink of its own for so many functions that its wide range would hide the others' errors.
    batches = [values[values == 0], *(values[values != 0][start::_BATCHES] for start in range(_BATCHES))]
    for batch in filter(np.size, batches):
        moves = [
            namespace(p.x).isin(p.x, beside(batch, p.x))
            * step_sizes(p.x, first.ray.step, first.ray.typical)
            * (1 - 2 * (p.x > 0))
            for p in inputs
        ]
        makers = {p.k: partial(operator.getitem, moves, j) for j, p in enumerate(inputs)}
        ranges = []
        for scale in (1, 1 / _SHORTER):
            behind, ahead = (loss.outputs(loss.moved(makers, side * scale)) for side in (-1, 1))
            slopes = slopes_between(behind, base, ahead, noise)
            ranges.append(
                (
                    float(cotangent @ slopes.middle) / scale,
                    float(abs(cotangent) @ slopes.half) / scale,
                )
            )
        (middle, half), (closer, closer_half) = ranges
        # A jump or a pole shows as a difference between the two steps, which then excuses everything.
        slack = 4 * (abs(middle - closer) + abs(half - closer_half)) + 4 * norm(cotangent * noise)
        if slopes.undefined is not None and slopes.undefined.any():
            continue
        stated = sum(float(finite_or(g * d, 0).sum()) for g, d in zip(gradients, moves, strict=True))
        rounding = WORST * sum(norm(finite_or(s * d, 0)) for s, d in zip(spreads, moves, strict=True))
        if abs(stated - middle) > half + slack + rounding:
            low, high = (middle - half) / first.ray.step, (middle + half) / first.ray.step
            wanted = f"{low:.5g}" + (f" to {high:.5g}" if half > rounding else "")
            names = [subject for subject, move in zip(subjects, moves, strict=True) if move.any()]
            return [tie_finding(names, batch, stated / first.ray.step, wanted)]
    return []
