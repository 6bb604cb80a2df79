"""A convolution's forward, backward and double backward, from the three products that a back end computes."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from optest import UsageError

from ..cuda.capture import capture_safe
from .geometry import Array, Geometry, check_like, conv_geometry

Shortcut = Callable[..., dict[str, Array] | None]
"""From input, filter and any grad_out, to the results by role."""


class Products(Protocol):
    """What a back end computes. It is given only geometries that are not empty."""

    arrays: Any
    """NumPy or CuPy."""

    def output(self, geometry: Geometry, input: Array, filter: Array) -> Array: ...

    def input_grad(self, geometry: Geometry, grad_out: Array, filter: Array) -> Array: ...

    def filter_grad(self, geometry: Geometry, grad_out: Array, input: Array, filter: Array) -> Array:
        """Only the layout of `filter` matters."""

    def shortcut(
        self, geometry: Geometry, arrays: Sequence[Array], results: dict[str, Array]
    ) -> Shortcut | None:
        """A quicker way to results like these, which it has just computed, for later arrays like these."""


class ConvKernel:
    """The kernel of one operator on one back end, which `load` gives on first use."""

    def __init__(self, op_type: str, load: Callable[[], Products]) -> None:
        self.op_type, self._load = op_type, load

    @cached_property
    def backend(self) -> Products:
        return self._load()

    def forward(self, input: Array, filter: Array, **attrs: Any) -> Array:
        return self.output(conv_geometry(self.op_type, input, filter, attrs), input, filter)

    def backward(
        self,
        grad_out: Array,
        input: Array,
        filter: Array,
        *,
        needs_grad: Sequence[bool] = (True, True),
        **attrs: Any,
    ) -> tuple[Array, Array]:
        geometry = conv_geometry(self.op_type, input, filter, attrs)
        return self.grads(geometry, input, filter, grad_out, needs_grad)

    def double_backward(
        self, grad_grads: Sequence[Array], grad_out: Array, input: Array, filter: Array, **attrs: Any
    ) -> tuple[Array, Array, Array]:
        geometry = conv_geometry(self.op_type, input, filter, attrs)
        return self.double_grads(geometry, input, filter, grad_out, *grad_grads)

    def output(self, geometry: Geometry, input: Array, filter: Array) -> Array:
        with capture_safe(input):
            return self._output(geometry, self._gated(geometry, input, input), filter)

    def shortcut(
        self, geometry: Geometry, arrays: Sequence[Array], results: dict[str, Array]
    ) -> Shortcut | None:
        if geometry.is_empty or geometry.fuse_relu:
            return None
        return self.backend.shortcut(geometry, arrays, results)

    def grads(
        self, geometry: Geometry, input: Array, filter: Array, grad_out: Array, needs_grad: Sequence[bool]
    ) -> tuple[Array, Array]:
        check_pair(self.op_type, "needs_grad", needs_grad)
        self._check_grad_out(geometry, grad_out)
        grad_input = grad_filter = None
        with capture_safe(input):
            if needs_grad[0]:
                grad_input = self._gated(geometry, self._input_grad(geometry, grad_out, filter), input)
            if needs_grad[1]:
                gated = self._gated(geometry, input, input)
                grad_filter = self._filter_grad(geometry, grad_out, gated, filter)
        return grad_input, grad_filter

    def double_grads(
        self, geometry: Geometry, input: Array, filter: Array, grad_out: Array, *grad_grads: Array
    ) -> tuple[Array, Array, Array]:
        """The gradients for (grad_out, input, filter). A cotangent of None counts as zeros."""
        self._check_grad_out(geometry, grad_out)
        for index, (given, like) in enumerate(zip(grad_grads, (input, filter), strict=True)):
            if given is not None:
                check_like(self.op_type, f"grad_grads[{index}]", given, like.shape, like.dtype)
        of_input, of_filter = grad_grads
        terms = []
        with capture_safe(input):
            if of_input is None:
                grad_filter = self._zeros(filter.shape, filter)
            else:
                of_input = self._gated(geometry, of_input, input)
                terms.append(self._output(geometry, of_input, filter))
                grad_filter = self._filter_grad(geometry, grad_out, of_input, filter)
            if of_filter is None:
                grad_input = self._zeros(input.shape, input)
            else:
                terms.append(self.output(geometry, input, of_filter))
                grad_input = self._gated(geometry, self._input_grad(geometry, grad_out, of_filter), input)
            with np.errstate(all="ignore"):
                total = sum(terms[1:], terms[0]) if terms else self._zeros(grad_out.shape, grad_out)
        return total, grad_input, grad_filter

    def _output(self, geometry: Geometry, input: Array, filter: Array) -> Array:
        if geometry.is_empty:
            return self._zeros(geometry.stored(geometry.output_shape), input)
        return self.backend.output(geometry, input, filter)

    def _input_grad(self, geometry: Geometry, grad_out: Array, filter: Array) -> Array:
        if geometry.is_empty:
            return self._zeros(geometry.stored(geometry.input_shape), filter)
        return self.backend.input_grad(geometry, grad_out, filter)

    def _filter_grad(self, geometry: Geometry, grad_out: Array, input: Array, filter: Array) -> Array:
        if geometry.is_empty:
            return self._zeros(filter.shape, filter)
        return self.backend.filter_grad(geometry, grad_out, input, filter)

    def _gated(self, geometry: Geometry, values: Array, input: Array) -> Array:
        """`values` where a fused relu lets `input` through. A NaN gets through."""
        if not geometry.fuse_relu:
            return values
        # As bits, because CuPy's `where` turns bfloat16 into float32.
        bits = values.view(f"u{values.itemsize}")
        with np.errstate(invalid="ignore"):
            return (bits * ~(input <= self._zeros((), input))).view(values.dtype)

    def _zeros(self, shape: tuple[int, ...], like: Array) -> Array:
        return self.backend.arrays.zeros(shape, like.dtype)

    def _check_grad_out(self, geometry: Geometry, grad_out: Array) -> None:
        check_like(self.op_type, "grad_out", grad_out, geometry.stored(geometry.output_shape), geometry.dtype)


def check_pair(op_type: str, name: str, value: Any) -> None:
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        found = f"has {len(value)}" if isinstance(value, tuple | list) else f"is a {type(value).__name__}"
        raise UsageError(f"{op_type} needs {name} to hold two items, for input and filter, but it {found}.")
