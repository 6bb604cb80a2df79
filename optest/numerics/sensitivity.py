"""How far results move when their inputs do: the conditioning of a problem, found without knowing it."""

from collections.abc import Callable, Sequence

import numpy as np

from .dtypes import is_inexact, widen

Values = Sequence[np.ndarray | None]


def random_signs(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return np.copysign(1.0, rng.random(shape) - 0.5)


def jitter_direction(values: np.ndarray, reach: float, rng: np.random.Generator) -> np.ndarray:
    """A movement as large as each finite element, in a random direction, to be scaled by at most `reach`."""
    wide = np.where(np.isfinite(values), widen(values), 0)
    signs: np.ndarray = random_signs(rng, wide.shape)
    if wide.dtype.kind == "c":
        signs = (signs + 1j * random_signs(rng, wide.shape)) / np.sqrt(2)
    elif np.abs(wide).max(initial=0) <= 1:
        # Probabilities and cosines must not pass 1.
        signs = np.where(np.abs(wide) * (1 + reach) > 1, -rng.uniform(0, 2, wide.shape), signs)
    return wide * signs


def moved(args: Values, directions: Values, distance: float) -> list[np.ndarray | None]:
    return [
        arg if arg is None or direction is None else np.asarray(widen(arg) + distance * direction)
        for arg, direction in zip(args, directions, strict=True)
    ]


class Movement:
    """The root mean square movement of each result, over the samples so far."""

    def __init__(self, base: Values) -> None:
        self._base = [None if b is None or not is_inexact(b.dtype) else widen(b) for b in base]
        self._norms = [None if b is None else np.zeros(b.shape) for b in self._base]
        self.count, self.samples = len(base), 0

    @np.errstate(all="ignore")
    def add_slope(self, results_at: Callable[[float], Values], distance: float) -> None:
        """Add the slope along one ray. Of two stretches the flatter counts, for a jump is not sensitivity."""
        near, far = results_at(distance), results_at(2 * distance)
        self._add(lambda k, base: np.minimum(_gap(near[k], base), _gap(far[k], near[k])) / distance)

    @np.errstate(all="ignore")
    def add_secants(self, results_at: Callable[[float], Values], distance: float) -> None:
        """Add the larger movement of the two ends of a line, jumps included."""
        ahead, behind = results_at(distance), results_at(-distance)
        self._add(lambda k, base: np.fmax(_gap(ahead[k], base), _gap(behind[k], base)) / distance)

    def _add(self, movement: Callable[[int, np.ndarray], np.ndarray]) -> None:
        self.samples += 1
        for k, (base, total) in enumerate(zip(self._base, self._norms, strict=True)):
            if base is not None and total is not None:
                step = movement(k, base)
                np.hypot(total, np.where(np.isfinite(step), step, 0), out=total)

    def of(self, k: int) -> np.ndarray | None:
        total = self._norms[k]
        return None if total is None or not self.samples else np.asarray(total / np.sqrt(self.samples))


def _gap(first: np.ndarray | None, second: np.ndarray | None) -> np.ndarray:
    if first is None or second is None or first.shape != second.shape:
        return np.zeros(())  # The result's very shape depends on the values.
    return np.abs(widen(first) - widen(second))
