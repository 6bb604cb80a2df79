"""Convolution as matrix products over unfolded windows, on NumPy or CuPy arrays."""

from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np

from .geometry import Array, Geometry

# Windows are unfolded a few images at a time, so that they stay near the cache and memory stays bounded.
_CHUNK_ELEMENTS = 1 << 21


class Unfolded:
    """The three products, in the array library `arrays`. Half types accumulate in float32."""

    def __init__(self, arrays: Any) -> None:
        self.arrays = arrays

    @np.errstate(all="ignore")
    def output(self, geometry: Geometry, input: Array, filter: Array) -> Array:
        result = self.arrays.empty(geometry.stored(geometry.output_shape), geometry.dtype)
        matrices = self._filter_matrices(geometry, filter)
        for images in _chunks(geometry):
            product = matrices @ self._unfold(geometry, input[images])
            _channels_first(geometry, result[images])[...] = product.reshape(-1, *geometry.output_shape[1:])
        return result

    @np.errstate(all="ignore")
    def input_grad(self, geometry: Geometry, grad_out: Array, filter: Array) -> Array:
        result = self.arrays.empty(geometry.stored(geometry.input_shape), geometry.dtype)
        matrices = self._filter_matrices(geometry, filter).swapaxes(1, 2)
        for images in _chunks(geometry):
            columns = matrices @ self._grad_matrices(geometry, grad_out[images])
            _channels_first(geometry, result[images])[...] = self._fold(geometry, columns)
        return result

    @np.errstate(all="ignore")
    def filter_grad(self, geometry: Geometry, grad_out: Array, input: Array, filter: Array) -> Array:
        total = self.arrays.zeros(geometry.filter_shape, _accumulator(geometry))
        for images in _chunks(geometry):
            columns = self._unfold(geometry, input[images]).swapaxes(2, 3)
            total += (self._grad_matrices(geometry, grad_out[images]) @ columns).sum(0).reshape(total.shape)
        return total.astype(geometry.dtype, copy=False)

    def shortcut(self, geometry: Geometry, arrays: object, results: object) -> None:
        return None

    def _filter_matrices(self, geometry: Geometry, filter: Array) -> Array:
        """[group, output channel, window element]"""
        wide = filter.astype(_accumulator(geometry), order="C")
        return wide.reshape(geometry.groups, -1, prod(geometry.filter_shape[1:]))

    def _grad_matrices(self, geometry: Geometry, grad_out: Array) -> Array:
        """[image, group, output channel, pixel]"""
        wide = _channels_first(geometry, grad_out).astype(_accumulator(geometry), order="C")
        return wide.reshape(len(wide), geometry.groups, -1, prod(geometry.output_shape[2:]))

    def _unfold(self, geometry: Geometry, input: Array) -> Array:
        """[image, group, window element, pixel]"""
        padded, inside = self._padded_zeros(geometry, len(input))
        inside[...] = _channels_first(geometry, input)
        *outer, row, column = padded.strides
        steps = [
            step * size
            for pair in (geometry.dilations, geometry.strides)
            for step, size in zip(pair, (row, column), strict=True)
        ]
        shape = (*padded.shape[:2], *geometry.filter_shape[2:], *geometry.output_shape[2:])
        windows = self.arrays.lib.stride_tricks.as_strided(padded, shape, (*outer, *steps))
        dense = self.arrays.ascontiguousarray(windows)
        return dense.reshape(len(input), geometry.groups, -1, prod(geometry.output_shape[2:]))

    def _fold(self, geometry: Geometry, columns: Array) -> Array:
        """The adjoint of `_unfold`: each window is added back where it came from."""
        padded, inside = self._padded_zeros(geometry, len(columns))
        window, (height, width) = geometry.filter_shape[2:], geometry.output_shape[2:]
        taps = columns.reshape(*padded.shape[:2], *window, height, width)
        for row, column in np.ndindex(*window):
            shifted = padded[:, :, row * geometry.dilations[0] :, column * geometry.dilations[1] :]
            strided = shifted[:, :, :: geometry.strides[0], :: geometry.strides[1]]
            strided[:, :, :height, :width] += taps[:, :, row, column]
        return inside

    def _padded_zeros(self, geometry: Geometry, images: int) -> tuple[Array, Array]:
        """Zeros for some padded images, and the view of them that leaves the padding out."""
        _, channels, height, width = geometry.input_shape
        (top, left), (bottom, right) = geometry.pad_before, geometry.pad_after
        shape = (images, channels, top + height + bottom, left + width + right)
        padded = self.arrays.zeros(shape, _accumulator(geometry))
        return padded, padded[:, :, top : top + height, left : left + width]


def _chunks(geometry: Geometry) -> Iterator[slice]:
    batch, channels = geometry.input_shape[:2]
    unfolded = channels * prod(geometry.filter_shape[2:]) * prod(geometry.output_shape[2:])
    step = max(1, _CHUNK_ELEMENTS // max(unfolded, prod(geometry.filter_shape)))
    return (slice(start, start + step) for start in range(0, batch, step))


def _accumulator(geometry: Geometry) -> Any:
    return np.float64 if geometry.dtype == np.float64 else np.float32


def _channels_first(geometry: Geometry, array: Array) -> Array:
    return array.transpose(0, 3, 1, 2) if geometry.channels_last else array
