"""cast, between any two dtypes, rounded once and bit for bit the same on the CPU and on CUDA."""

from functools import cache, lru_cache
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from optest import REQUIRED, ArraySpec, Contract, UsageError, as_dtype, register_kernel, register_operator

from ..cuda.arrays import Array, check_cotangent, check_one_place, is_cupy
from .numpy_kernel import convert

if TYPE_CHECKING:
    from ..cuda.engine import ElementwiseKernel

__all__ = ["cast", "cast_grad"]

DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
)
CODES = {
    **dict(enumerate(("bool", "int16", "int32", "int64", "float16", "float32", "float64"))),
    **dict(enumerate(("uint8", "int8", "bfloat16", "complex64", "complex128"), start=20)),
}


def cast(x: Array, out_dtype: Any, *, in_dtype: Any = None) -> Array:
    """A new array of `x` in `out_dtype`, which is a dtype, its name or its code.

    Floats round to nearest even. To an integer they truncate and stop at the ends of its range, and NaN gives
    0. Integers wrap. Complex to real drops the imaginary part. `in_dtype`, if given, must be that of `x`.
    """
    if is_cupy(x):
        return cuda_kernel()(x, out_dtypes=(_checked(x, out_dtype, in_dtype),))
    check_one_place("cast", x=x)
    return convert(np.asarray(x), _checked(x, out_dtype, in_dtype))


def cast_grad(grad_out: Array, x: Array, out_dtype: Any = None, *, in_dtype: Any = None) -> Array | None:
    """`grad_out` in the dtype of `x`. None if either side of the cast is an integer or bool."""
    check_one_place("cast", grad_out=grad_out, x=x)
    dtype = _checked(x, grad_out.dtype if out_dtype is None else out_dtype, in_dtype)
    check_cotangent("cast", grad_out, x.shape)
    return None if x.dtype.kind in "biu" or dtype.kind in "biu" else cast(grad_out, x.dtype)


@cache
def cuda_kernel() -> "ElementwiseKernel":
    from ..cuda.engine import ElementwiseKernel

    return ElementwiseKernel("cast", ["x"], ["with_plain_nan(convert<Out<0>>(x))"])


def _checked(x: Array, out_dtype: Any, in_dtype: Any) -> np.dtype:
    if not x.dtype.isnative:
        raise UsageError(f"cast needs x in this machine's byte order, but its dtype is {x.dtype}.")
    actual = _dtype("x", x.dtype)
    if in_dtype is not None and (stated := _dtype("in_dtype", in_dtype)) != actual:
        raise UsageError(f"cast got in_dtype={in_dtype!r}, which is {stated}, but x is {actual}.")
    return _dtype("out_dtype", out_dtype)


def _dtype(argument: str, value: Any) -> np.dtype:
    try:
        return _look_up(value)
    except (KeyError, TypeError, UsageError):
        raise UsageError(
            f"cast cannot take {value!r} for {argument}. Use one of {', '.join(DTYPES)}, "
            f"or one of the codes {', '.join(map(str, CODES))}."
        ) from None


@lru_cache(typed=True)
def _look_up(value: Any) -> np.dtype:
    return as_dtype(
        CODES[int(value)] if isinstance(value, Integral) and not isinstance(value, bool) else value
    )


def _infer(x: Array, *, in_dtype: Any, out_dtype: Any) -> list[ArraySpec]:
    return [ArraySpec(x.shape, _checked(x, out_dtype, in_dtype))]


def _widen_attrs(attrs: dict[str, Any], dtype: np.dtype) -> dict[str, Any]:
    """A float or complex output takes the precision of `dtype`."""
    out_dtype = _dtype("out_dtype", attrs["out_dtype"])
    if out_dtype.kind not in "biu" and dtype.kind not in "biu":
        real = np.zeros((), dtype).real.dtype
        out_dtype = np.dtype("c16" if real == np.float64 else "c8") if out_dtype.kind == "c" else real
    return {**attrs, "in_dtype": None, "out_dtype": out_dtype}


register_operator(
    "cast",
    inputs=["X"],
    outputs=["Out"],
    attrs={"in_dtype": None, "out_dtype": REQUIRED},
    infer=_infer,
    widen_attrs=_widen_attrs,
)
for _place in ("cpu", "cuda"):
    register_kernel(
        "cast",
        place=_place,
        dtypes=DTYPES,
        forward=cast,
        backward=lambda grad_out, x, **attrs: (cast_grad(grad_out, x, **attrs),),
        contract=Contract(deterministic=True, subnormals=True),
    )
