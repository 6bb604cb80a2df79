"""Measures a gradient from the forward alone, moving one element of every independent part at once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .differences import Forward, Slopes, exact_displacement, inward, one_sided_slopes, roughness
from .structure import Structure

Progress = Callable[[int, int], None]


class Bounds(NamedTuple):
    """What each of some elements' gradient may be. It may be anything where there is no derivative."""

    indices: np.ndarray
    low: np.ndarray
    high: np.ndarray
    noise: np.ndarray
    """The uncertainty of `low` and `high`, which they do not include."""


@dataclass(frozen=True)
class Prober:
    """For the sum of `cotangent * forward(x)`. Every array but `x` is flat."""

    forward: Forward
    x: np.ndarray
    base: np.ndarray
    cotangent: np.ndarray
    structure: Structure
    steps: np.ndarray
    """Each element's displacement, toward zero."""
    noise: np.ndarray
    """Each output's rounding error."""

    def part_noise(self) -> np.ndarray:
        """Each output's own rounding, and that of a factor which they share."""
        terms, total = self.cotangent * self.noise, self.structure.sum_by_part
        return 4 * np.sqrt(total(terms**2)) + 2 * np.abs(total(np.where(self.base < 0, -terms, terms)))

    def tainted(self) -> np.ndarray:
        """The elements that may reach an output that is not finite."""
        flags = np.zeros(self.x.size, bool)
        flags[self.structure.members] = self.structure.sum_by_part(1.0 * ~np.isfinite(self.base))[:, None] > 0
        return flags

    def along(self, indices: np.ndarray, shifts: np.ndarray) -> np.ndarray:
        """Each part's central difference, with these elements moved by these amounts."""
        slopes = one_sided_slopes(self._line(self.x, indices, shifts), self.base)
        return self.structure.sum_by_part(self.cotangent * (slopes.left + slopes.right)) / 2

    @np.errstate(all="ignore")
    def measure(self, columns: np.ndarray, floor: float | None = None) -> Bounds:
        """A column holds an element of each part, or -1. With `floor`, jumps and poles are looked for too."""
        pieces, noise = [], self.part_noise()
        for column in columns:
            used = column >= 0
            indices = column[used]
            steps = self.steps[indices]
            line = self._line(self.x, indices, steps)
            slopes = one_sided_slopes(line, self.base)
            low, high = map(self.structure.sum_by_part, slopes.range_of(self.cotangent, self.noise))
            if floor is not None:
                unit = np.zeros(len(column))
                unit[used] = floor * np.abs(steps)
                slack = self._slack(line, slopes, indices, noise, unit)
                low, high = low - slack, high + slack
            ends = np.where(steps == 0, 0, np.stack([low[used], high[used]]) / steps)
            errors = np.where(steps == 0, 0, noise[used] / np.abs(steps))
            pieces.append((indices, ends.min(0), ends.max(0), errors))
        return Bounds(*map(np.concatenate, zip(*pieces, strict=True)))

    def _slack(
        self,
        line: Callable[[float], np.ndarray],
        near: Slopes,
        indices: np.ndarray,
        noise: np.ndarray,
        unit: np.ndarray,
    ) -> np.ndarray:
        """How far each part's range must be widened: without limit where it has no one-sided derivatives."""

        def total(terms: np.ndarray) -> np.ndarray:
            return self.structure.sum_by_part(np.abs(self.cotangent) * terms)

        twice = one_sided_slopes(lambda distance: line(2 * distance), self.base)
        sides = (near.left, twice.left - near.left), (near.right, twice.right - near.right)
        # At a jump or a pole, the first stretch is steeper than the second.
        steeper = sum(total(np.maximum(0, 0.98 * np.abs(first) - np.abs(second))) for first, second in sides)
        singular = steeper > 2 * noise + 1e-3 * total(np.abs(near.left) + np.abs(near.right))
        singular |= total(near.undefined * 1.0) > 0
        singular |= total(self._between_ties(indices)) > 2 * noise + unit * 2**-17
        singular |= total(roughness(line, self.base, near, self.noise)) > 0.1 * total(np.abs(near.right))
        bend = total(near.one_sided * np.abs(sides[1][1] - sides[1][0]))
        # At the edge of the domain a slope may converge too slowly for any step, as that of x ** 1.1 does.
        singular |= bend > 2 * noise + 1e-3 * total(np.abs(near.right))
        truncation = total(np.abs((twice.left + twice.right) / 4 - (near.left + near.right) / 2))
        return np.where(singular, np.inf, 3 * bend + truncation)

    def _between_ties(self, indices: np.ndarray) -> np.ndarray:
        """Slopes that neither side shows: the middle one of three equal values may be the median."""
        flat = self.x.reshape(-1)
        tied = np.isin(flat, flat[indices])
        tied[indices] = False
        if not tied.any():
            return np.zeros_like(self.base)
        apart = (flat + tied * self.steps * np.linspace(0.5, 1, flat.size)).reshape(self.x.shape)
        line = self._line(apart, indices, self.steps[indices])
        before, start, end, after = map(line, (-3, -2, 2, 3))
        secant, outer = (end - start) / 4, (start - before, after - end)
        excess = np.abs(secant - np.clip(secant, np.minimum(*outer), np.maximum(*outer)))
        return np.nan_to_num(excess * (excess > 2**-8 * np.abs(secant)), posinf=0)

    def _line(
        self, start: np.ndarray, indices: np.ndarray, shifts: np.ndarray
    ) -> Callable[[float], np.ndarray]:
        def outputs_at(distance: float) -> np.ndarray:
            point = np.array(start, order="C")
            point.reshape(-1)[indices] += distance * shifts
            return self.forward(point)

        return outputs_at


def probe_steps(x: np.ndarray, sizes: np.ndarray, dtype: np.dtype, rng: np.random.Generator) -> np.ndarray:
    return exact_displacement(x, inward(x, sizes, rng, least=0.6), dtype).reshape(-1)


def as_columns(structure: Structure, priority: np.ndarray, most: int) -> np.ndarray:
    """Up to `most` columns of the elements with a positive priority, the highest of each part first."""
    members = structure.members
    ranks = priority[members]
    width = min(most, int(np.count_nonzero(ranks > 0, axis=1).max(initial=0)))
    if width < members.shape[1]:
        best = np.argpartition(-ranks, width, axis=1)[:, :width]
        members, ranks = np.take_along_axis(members, best, 1), np.take_along_axis(ranks, best, 1)
    return np.where(ranks > 0, members, -1).T
