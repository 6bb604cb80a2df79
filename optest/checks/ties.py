"""Elements that tie may share a gradient in any way, but what they get must add up."""

from collections.abc import Sequence

import numpy as np

from ..numerics.blocks import norm
from ..numerics.differences import one_sided_slopes, roughness, step_sizes
from .findings import Finding
from .input_gradient import InputGradient

_BATCHES = 4


@np.errstate(all="ignore")
def tie_finding(gradients: Sequence[InputGradient]) -> Finding | None:
    """Move equal values together, in all the inputs. They stay tied, so the forward has a derivative."""
    if gradients[0].hidden_terms().is_scaled:
        return None
    values = np.unique(np.concatenate([g.partial.x[g.kinked] for g in gradients]))
    values = values[np.isfinite(values)]
    # Zero is a kink of its own for so many functions that its wide range would hide the others' errors.
    batches = [values[values == 0], *(values[values != 0][start::_BATCHES] for start in range(_BATCHES))]
    return next(filter(None, (_probe(gradients, batch) for batch in batches if batch.size)), None)


def _probe(gradients: Sequence[InputGradient], values: np.ndarray) -> Finding | None:
    first = gradients[0]
    loss, ray = first.partial.loss, min((g.partial.ray for g in gradients), key=lambda ray: ray.step)
    moves = [
        np.isin(x, values) * step_sizes(x, ray.step, ray.typical) * np.where(x > 0, -1, 1)
        for x in (g.partial.x for g in gradients)
    ]

    def outputs_at(distance: float) -> np.ndarray:
        return loss.outputs(
            {g.partial.k: g.partial.x + distance * d for g, d in zip(gradients, moves, strict=True)}
        )

    near = one_sided_slopes(outputs_at, loss.base)
    twice = one_sided_slopes(lambda distance: outputs_at(2 * distance), loss.base)
    low, high = (float(end.sum()) for end in near.range_of(loss.cotangent, first.partial.noise))
    # A jump or a pole shows as a difference between the two stretches, which then excuses everything.
    bend = np.abs(twice.left - 2 * near.left) + np.abs(twice.right - 2 * near.right)
    rough = roughness(outputs_at, loss.base, near, first.partial.noise)
    if near.undefined.any() or np.any(rough > 0.1 * (np.abs(near.left) + np.abs(near.right))):
        return None
    slack = 2 * float(np.abs(loss.cotangent) @ bend) + 4 * norm(loss.cotangent * first.partial.noise)
    stated = rounding = 0.0
    for gradient, move in zip(gradients, moves, strict=True):
        finite = np.isfinite(gradient.actual)
        terms = (np.where(finite, gradient.actual, gradient.expected) * move)[move != 0]
        # What has been accepted as rounding in a smooth element is no fault of the ties.
        slack += float(
            np.abs((gradient.actual - gradient.expected) * move).sum(where=finite & ~gradient.kinked)
        )
        stated += float(terms.sum())
        rounding += 2 * gradient.standard.limits.relative * (norm(terms) + gradient.floor * norm(move) / 4)
    if not (stated < low - slack - rounding or stated > high + slack + rounding):
        return None
    subjects = " and ".join(g.subject for g, move in zip(gradients, moves, strict=True) if move.any())
    wanted = f"{low / ray.step:.5g}" + (f" to {high / ray.step:.5g}" if high - low > rounding else "")
    complaint = (
        f"is no subgradient at ties: with the elements equal to {', '.join(f'{v:.6g}' for v in values[:4])}"
        f"{' and others' if values.size > 4 else ''} moved together, it gives a slope of "
        f"{stated / ray.step:.5g} where the forward has {wanted}"
    )
    remedy = "Tied elements may share the gradient in any way, but the shares must add up to the whole."
    return Finding("subgradient", subjects, complaint, remedy=remedy)
