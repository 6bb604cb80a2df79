"""One of the three products of a convolution, with the layout of its arrays in memory."""

from functools import lru_cache
from math import prod
from typing import NamedTuple

from .geometry import Geometry, Shape

ROLES = ("input", "filter", "output")
_OPERANDS = {"output": ("input", "filter"), "input": ("output", "filter"), "filter": ("input", "output")}


class Problem(NamedTuple):
    """Everything that affects a plan on one device. All three arrays are dense and aligned to 16 bytes."""

    result: str
    """The role that is computed: "output", or "input" or "filter" for its gradient."""
    geometry: Geometry
    filter_channels_last: bool

    def __str__(self) -> str:
        geometry = self.geometry
        result = "output" if self.result == "output" else f"gradient of {self.result}"
        return (
            f"the {result} for {geometry.dtype} input of shape {geometry.stored(geometry.input_shape)} and "
            f"filter of shape {geometry.filter_shape}, with strides={geometry.strides}, "
            f"paddings={geometry.pad_before}, dilations={geometry.dilations} and groups={geometry.groups}"
        )

    @property
    def roles(self) -> tuple[str, str, str]:
        """The two operands in the order that cuDNN takes them, and the result."""
        return *_OPERANDS[self.result], self.result

    @property
    def multiplications(self) -> int:
        return prod(self.geometry.output_shape) * prod(self.geometry.filter_shape[1:])

    @property
    def terms(self) -> int:
        """How many products, at most, are summed into one element of the result."""
        outs, _, *window = self.geometry.filter_shape
        if self.result == "input":
            return outs // self.geometry.groups * prod(window)
        return self.multiplications // prod(self.shape(self.result))

    def shape(self, role: str) -> Shape:
        return getattr(self.geometry, f"{role}_shape")

    def strides(self, role: str) -> Shape:
        """In elements, in NCHW order."""
        _, channels, height, width = self.shape(role)
        inner = (1, width * channels, channels) if self.is_channels_last(role) else (height * width, width, 1)
        return channels * height * width, *inner

    def is_channels_last(self, role: str) -> bool:
        return self.filter_channels_last if role == "filter" else self.geometry.channels_last

    def all_channels_last(self) -> "Problem":
        return Problem(self.result, self.geometry._replace(channels_last=True), True)


@lru_cache(maxsize=4096)
def evenly_padded(geometry: Geometry) -> tuple[Geometry, tuple[slice, ...]]:
    """The same convolution with equal padding on both sides, and where the input lies in its larger input.

    The rest of the larger input is zeros.
    """
    pads, sizes, inside = [], [], []
    for axis in range(2):
        size, before, after = (
            geometry.input_shape[2 + axis],
            geometry.pad_before[axis],
            geometry.pad_after[axis],
        )
        spare = size + before + after - (geometry.filter_shape[2 + axis] - 1) * geometry.dilations[axis] - 1
        if spare // geometry.strides[axis] == (spare + before - after) // geometry.strides[axis]:
            # No window starts or stops fitting, so the difference needs no zeros.
            after = before
        pad = min(before, after)
        pads.append(pad)
        sizes.append(size + before + after - 2 * pad)
        inside.append(slice(before - pad, before - pad + size))
    padding = pads[0], pads[1]
    even = geometry._replace(
        input_shape=(*geometry.input_shape[:2], *sizes), pad_before=padding, pad_after=padding
    )
    return even, (slice(None), *inside) if geometry.channels_last else (slice(None), slice(None), *inside)
