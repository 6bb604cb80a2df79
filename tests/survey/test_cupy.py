"""CuPy's operators. It has no autodiff, so only outputs are checked."""

import pytest

from optest import Contract

from .declaring import Fault, declare

cupy = pytest.importorskip("cupy")
ndimage = pytest.importorskip("cupyx.scipy.ndimage")
special = pytest.importorskip("cupyx.scipy.special")


def index_add(x, index, rows):
    total = x.copy()
    cupy.add.at(total, index, rows)
    return total


KERNELS = {
    **{
        name: getattr(cupy, name)
        for name in (
            *("exp", "expm1", "log", "log1p", "sqrt", "sin", "tanh", "sinc", "abs", "sign", "round"),
            *("multiply", "divide", "maximum", "remainder", "hypot", "logaddexp", "power"),
            *("sum", "mean", "var", "matmul", "dot", "cumsum", "sort"),
        )
    },
    "asinh": cupy.arcsinh,
    "acos": cupy.arccos,
    "atan2": cupy.arctan2,
    "clip": lambda x: cupy.clip(x, -1, 0.5),
    "erf": special.erf,
    "sigmoid": special.expit,
    "std": lambda x: x.std(-1, ddof=1),
    "prod": lambda x: x.prod(-1),
    "max": lambda x: x.max(-1),
    "argmax": lambda x: x.argmax(-1),
    "norm": lambda x: cupy.linalg.norm(x, axis=-1),
    "logsumexp": lambda x: special.logsumexp(x, -1),
    "softmax": lambda x: special.softmax(x, -1),
    "log_softmax": lambda x: special.log_softmax(x, -1),
    "huber": lambda x, y: special.huber(1, x - y),
    "cumprod": lambda x: x.cumprod(-1),
    "median": lambda x: cupy.median(x, -1),
    "max_pool": lambda x: ndimage.maximum_filter(x, (1, 1, 3, 3))[:, :, 1:-1:2, 1:-1:2],
    "avg_pool": lambda x: ndimage.uniform_filter(x, (1, 1, 3, 3))[:, :, 1:-1:2, 1:-1:2],
    "take": lambda x, index: cupy.take(x, index, 0),
    "index_add": index_add,
    "where": lambda x, y, mask: cupy.where(mask, x, y),
}
FLOAT32_ONLY = {"dtypes": ["float32"]}
# SciPy, whose filters these follow, leaves their results for NaN undefined.
FILTER = {**FLOAT32_ONLY, "contract": Contract(finite=True)}
MEMBERS = {
    # These ufuncs have no half-precision loop.
    **dict.fromkeys(["erf", "sigmoid", "huber"], FLOAT32_ONLY),
    **dict.fromkeys(["max_pool", "avg_pool"], FILTER),
    "index_add": {"dtypes": ["float32", "float16"]},
    # CuPy raises for these in bfloat16.
    **{name: {"dtypes": ["float32", "float16"]} for name in ("sort", "median", "cumsum", "cumprod")},
}
FAULTS = [
    Fault(
        "argmax", "output-*", "With NaN at 1 and 12 of 24 elements it gives 12, where NumPy gives the first."
    ),
    Fault("sinc", "output-*", "sinc(nan) is 1."),
    Fault(
        "remainder",
        "output-*",
        "0.98 % inf is NaN, and in float32 0.974620879 % -9.07769106e-07 is positive.",
    ),
    Fault("dot", "output-*-float16", "It overflows inside: 24 terms near 3e4 whose sum is 49,448 give inf."),
    Fault("norm", "output-*-float16", "Its squares overflow: a norm of 271 gives inf."),
    Fault("var", "output-*-float16", "Its squares overflow: a variance of 4,923 gives inf."),
    Fault("std", "output-*-float16", "Its squares overflow: a deviation of 67 gives inf."),
    Fault("index_add", "output-*-float16", "add.at accumulates in float16."),
]

declare(globals(), "cupy", KERNELS, MEMBERS, FAULTS)
