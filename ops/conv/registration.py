"""Registers the two operators, their kernels, and the libraries that those need."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from optest import ArraySpec, Contract, register_kernel, register_library, register_operator

from .geometry import ATTRS, DTYPES, Array, conv_geometry
from .kernel import ConvKernel, Products
from .libraries import cublas_version, cudnn_version, load_cudnn_dependencies
from .unfolded import Unfolded

KERNELS: dict[tuple[str, str | None], ConvKernel] = {}
"""By operator and library."""
# Engines differ in whether they multiply the zeros of padding and strides, so in where a NaN shows.
_FINITE = Contract(finite=True)


def _load_cudnn() -> Products:
    load_cudnn_dependencies()
    from .cudnn_products import CudnnProducts

    return CudnnProducts()


def _infer(op_type: str, input: Array, filter: Array, **attrs: Any) -> list[ArraySpec]:
    geometry = conv_geometry(op_type, input, filter, attrs)
    return [ArraySpec(geometry.stored(geometry.output_shape), geometry.dtype)]


def _add_kernel(
    op_type: str, load: Callable[[], Products], library: str | None = None, **options: Any
) -> None:
    kernel = KERNELS[op_type, library] = ConvKernel(op_type, load)
    register_kernel(
        op_type,
        dtypes=DTYPES,
        forward=kernel.forward,
        backward=kernel.backward,
        double_backward=kernel.double_backward,
        library=library,
        **options,
    )


register_library("cudnn", place="cuda", version=cudnn_version, selected_by="use_cudnn")
register_library("cublas", place="cuda", version=cublas_version)

for _name in ("conv2d", "depthwise_conv2d"):
    register_operator(
        _name, inputs=["Input", "Filter"], outputs=["Output"], attrs=ATTRS, infer=partial(_infer, _name)
    )
    _add_kernel(_name, lambda: Unfolded(np), place="cpu")
    # cuDNN comes first, so it is the default on CUDA; use_cudnn=False leaves the other.
    _add_kernel(_name, _load_cudnn, "cudnn", place="cuda", min_version={"bfloat16": (8, 1)}, contract=_FINITE)
    _add_kernel(_name, lambda: Unfolded(import_module("cupy")), "cublas", place="cuda")
