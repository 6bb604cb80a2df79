"""The words of a declaration."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..numerics.dtypes import as_dtype
from ..numerics.errors import UsageError

Bound = float | str | Callable[..., float] | None


class Tensor:
    """An input whose sizes are numbers or names, and whose values lie from `low` to `high`.

    A bound may be a size's name, or a function of sizes. Integers stay below `high`, so that
    `high="vocab"` gives indices. Without `dtype`, the input takes the dtype under test. With `broadcast`,
    some cases shrink some of its axes to 1, or drop leading ones. With `place="cpu"` it stays on the
    host beside a GPU's inputs.
    """

    def __init__(
        self,
        *dims: int | str,
        low: Bound = None,
        high: Bound = None,
        dtype: Any = None,
        broadcast: bool = False,
        place: str | None = None,
    ) -> None:
        if place not in (None, "cpu"):
            raise UsageError(f'Tensor has place={place!r}. Only "cpu" may differ from the place under test.')
        for dim in dims:
            if not isinstance(dim, int | str) or (isinstance(dim, int) and dim < 0):
                raise UsageError(f'{dim!r} is not a size: write each one apart, as in Tensor("rows", 8).')
        if isinstance(low, int | float) and isinstance(high, int | float) and not low <= high:
            raise UsageError(f"Tensor has low={low} above high={high}.")
        self.dims, self.low, self.high, self.broadcast = dims, low, high, broadcast
        self.dtype = None if dtype is None else as_dtype(dtype)
        self.place = place

    def __repr__(self) -> str:
        options = {
            name: x for name, x in vars(self).items() if name != "dims" and x is not None and x is not False
        }
        shown = (f"{name}={x.name if name == 'dtype' else x!r}" for name, x in options.items())
        return f"Tensor({', '.join([*map(repr, self.dims), *shown])})"


@dataclass(frozen=True)
class Size:
    """The values that a named size may take: `sizes = {"cols": Size(8, 4096, multiple_of=8)}`.

    Both bounds are included. A size that is not declared may be anything, 0 too.
    """

    low: int = 0
    high: int | None = None
    multiple_of: int = 1

    def __post_init__(self) -> None:
        if self.low < 0 or self.multiple_of < 1 or self.nearest(self.low) < self.low:
            raise UsageError(f"{self} allows no size: check its bounds and multiple.")

    def nearest(self, wanted: int) -> int:
        step = self.multiple_of
        size = -(-max(wanted, self.low) // step) * step
        return size if self.high is None else min(size, self.high // step * step)


class OneOf:
    """An attribute, size or input that takes each of these values in turn.

    `OneOf(Tensor("n"), None)` is an optional input.
    """

    def __init__(self, *values: Any) -> None:
        if not values:
            raise UsageError("OneOf needs values: write OneOf(1, 2).")
        self.values = values

    def nearest(self, wanted: int) -> int:
        return min(self.values, key=lambda value: (abs(value - wanted), value))


@dataclass(frozen=True)
class Between:
    """An attribute drawn from `low` to `high`, both included: whole numbers if both are.

    For example, `attrs = {"slope": Between(0.0, 0.5)}`.
    """

    low: float
    high: float

    def __post_init__(self) -> None:
        if not -float("inf") < self.low <= self.high < float("inf"):
            raise UsageError(f"{self} needs finite bounds, the lower first.")
