"""Registers the two operators, their kernels, and the libraries that those need."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from optest import ArraySpec, Contract, Unsupported, register_kernel, register_library, register_operator

from .geometry import ATTRS, DTYPES, Array, conv_geometry
from .kernel import ConvKernel, Products
from .unfolded import Unfolded

KERNELS: dict[tuple[str, str | None], ConvKernel] = {}
"""By operator and library."""
# Engines differ in whether they multiply the zeros of padding and strides, so in where a NaN shows.
_FINITE = Contract(finite=True)
_INSTALL = "Install optest[cuda13] or optest[cuda12]."


def cudnn_version() -> tuple[int, ...]:
    """The version of the cuDNN library that the frontend has loaded."""
    try:
        number = import_module("cudnn").backend_version()
    except (ImportError, OSError, RuntimeError) as error:
        raise Unsupported(f"cuDNN cannot be loaded ({error}). {_INSTALL}") from None
    # cuDNN 9 gave the minor version a second digit: 8.9.7 is 8907 and 9.19.0 is 91900.
    major, rest = divmod(number, 10000 if number >= 90000 else 1000)
    return major, *divmod(rest, 100)


def _cublas_version() -> tuple[int, ...]:
    cuda = import_module("cupy").cuda
    try:
        number = cuda.cublas.getVersion(cuda.Device().cublas_handle)
    except (ImportError, RuntimeError) as error:
        raise Unsupported(f"cuBLAS cannot be loaded ({error}). {_INSTALL}") from None
    major, rest = divmod(number, 10000)
    return major, *divmod(rest, 100)


def _load_cudnn() -> Products:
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
register_library("cublas", place="cuda", version=_cublas_version)

for _name in ("conv2d", "depthwise_conv2d"):
    register_operator(
        _name, inputs=["Input", "Filter"], outputs=["Output"], attrs=ATTRS, infer=partial(_infer, _name)
    )
    _add_kernel(_name, lambda: Unfolded(np), place="cpu")
    # cuDNN comes first, so it is the default on CUDA; use_cudnn=False leaves the other.
    _add_kernel(_name, _load_cudnn, "cudnn", place="cuda", min_version={"bfloat16": (8, 1)}, contract=_FINITE)
    _add_kernel(_name, lambda: Unfolded(import_module("cupy")), "cublas", place="cuda")
