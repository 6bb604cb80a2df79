"""Tests a gradient a group of elements at a time, to choose the few that are worth measuring singly."""

import math
from typing import NamedTuple

import numpy as np

from .probing import Prober, Progress
from .sensitivity import random_signs

_SINGLES = 48
"""A part with no more elements than this has each measured singly."""
_SAMPLE, _LEAF, _ROUNDS = 16, 4, 6


class Screening(NamedTuple):
    chosen: np.ndarray
    """Flat flags: the suspects, and a sample of the rest."""
    group_size: int
    unexplained: np.ndarray
    """Flat flags: the rest of the groups that were out by more than rounding, as those with kinks are."""


def group_size(aggregate_limit: float) -> int:
    """As many elements as can share a probe before their rounding hides an error of a tenth in one."""
    return int(np.clip(0.25 / aggregate_limit, 32, 2**40))


@np.errstate(all="ignore")
def screen_groups(
    prober: Prober,
    gradient: np.ndarray,
    floor: float,
    aggregate_limit: float,
    most_groups: int,
    rng: np.random.Generator,
    progress: Progress,
) -> Screening:
    members = prober.structure.members
    width = members.shape[1]
    if width <= min(_SINGLES, most_groups):
        return Screening(np.ones(gradient.size, bool), 1, np.zeros(gradient.size, bool))
    chosen = ~np.isfinite(gradient) | (prober.steps == 0) & (gradient != 0)
    values = np.where(chosen, 0, gradient)
    shifts = np.where(chosen, 0, prober.steps)
    # Random signs keep like errors from cancelling. The extremes may lie on the edge of the domain.
    inner = np.abs(prober.x).reshape(-1)
    shifts = shifts * np.where((inner == 0) | (inner == inner.max()), 1, random_signs(rng, shifts.shape))
    # Like magnitudes share a group, so that large entries do not drown small ones.
    ordered = np.take_along_axis(members, np.argsort(np.abs(values)[members], axis=1), 1)
    size = max(group_size(aggregate_limit) if floor else width, math.ceil(width / most_groups))
    starts, noise = np.arange(0, width, size), prober.part_noise()

    def score(first: np.ndarray, count: int, active: np.ndarray) -> np.ndarray:
        """For a run of each part's ordered elements: the discrepancy, over what rounding explains."""
        positions = first[:, None] + np.arange(count)
        indices = np.take_along_axis(ordered, np.minimum(positions, width - 1), 1)
        used = (positions < width) & active[:, None]
        moves = shifts[indices] * used
        stated = (values[indices] * moves).sum(1)
        rounding = np.sqrt(((np.maximum(np.abs(values[indices]), floor) * moves) ** 2).sum(1))
        gap = np.abs(prober.along(indices[used], moves[used]) - stated)
        return np.where(
            gap == 0, 0, np.nan_to_num(gap / (1.5 * aggregate_limit * rounding + noise), nan=np.inf)
        )

    everyone = np.ones(len(members), bool)
    scores = np.zeros((len(members), len(starts)))
    for group, start in enumerate(starts):
        progress(group, len(starts))
        scores[:, group] = score(np.full(len(members), start), min(size, width), everyone)
    doubtful = scores > 1
    # Where most groups are out, the sample shows why as well as a search would.
    widespread = len(starts) > 1 and doubtful.mean() > 0.9
    for _ in range(_ROUNDS if most_groups > _ROUNDS and not widespread else 1):
        worst, active = scores.argmax(1), scores.max(1) > 1
        if not active.any():
            break
        scores[np.arange(len(members)), worst] = 0
        first, count = starts[worst], min(size, width)
        while count > _LEAF:
            count = math.ceil(count / 2)
            first = first + count * (score(first + count, count, active) > score(first, count, active))
        positions = np.minimum(first[:, None] + np.arange(count), width - 1)
        chosen[np.take_along_axis(ordered, positions, 1)[active]] = True
    chosen[ordered[:, np.linspace(0, width - 1, min(_SAMPLE, most_groups)).astype(int)]] = True
    unexplained = np.zeros(gradient.size, bool)
    unexplained[ordered] = doubtful[:, np.arange(width) // size]
    return Screening(chosen, min(size, width), unexplained & ~chosen)
