"""Tells NumPy arrays from CuPy arrays, without importing CuPy."""

import sys
from typing import Any

import numpy as np

from optest import UsageError

Array = Any


def is_cupy(value: object) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(value, cupy.ndarray)


def check_one_place(op_type: str, **arrays: object) -> None:
    """All must be NumPy arrays, or all CuPy arrays."""
    values = arrays.values()
    if not (all(map(is_cupy, values)) or all(isinstance(value, np.ndarray | np.generic) for value in values)):
        found = " and ".join(f"{name} is of type {type_name(array)}" for name, array in arrays.items())
        raise UsageError(f"{op_type} takes either NumPy arrays or CuPy arrays, but {found}.")


def check_cotangent(op_type: str, grad_out: Array, shape: tuple[int, ...]) -> None:
    if grad_out.shape != shape:
        raise UsageError(f"{op_type} needs grad_out to have shape {shape}, but it has {grad_out.shape}.")


def type_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
