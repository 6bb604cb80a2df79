"""JAX's operators, compiled, and their gradients by its autodiff. The faults are those of 0.10 on the CPU."""

import pytest

from .declaring import Fault, declare
from .operators import EPS, TOP

jax = pytest.importorskip("jax")
jnp, lax, nn = jax.numpy, jax.lax, jax.nn


def pool(x, start, combine):
    return lax.reduce_window(x, start, combine, (1, 1, 3, 3), (1, 1, 2, 2), "VALID")


KERNELS = {
    **{
        name: getattr(jnp, name)
        for name in (
            *("exp", "expm1", "log", "log1p", "sqrt", "sin", "tanh", "asinh", "acos", "sinc", "abs", "sign"),
            *("round", "multiply", "divide", "maximum", "remainder", "atan2", "hypot", "logaddexp", "power"),
            *("sum", "mean", "var", "cumsum", "sort"),
        )
    },
    **{
        name: getattr(nn, name)
        for name in ("relu", "elu", "sigmoid", "log_sigmoid", "softplus", "silu", "softmax", "log_softmax")
    },
    "rsqrt": lax.rsqrt,
    "erf": lax.erf,
    "clip": lambda x: jnp.clip(x, -1, 0.5),
    "gelu": lambda x: nn.gelu(x, approximate=False),
    "hardswish": nn.hard_swish,
    "std": lambda x: x.std(-1, ddof=1),
    "prod": lambda x: x.prod(-1),
    "max": lambda x: x.max(-1),
    "argmax": lambda x: x.argmax(-1),
    "norm": lambda x: jnp.linalg.norm(x, axis=-1),
    "logsumexp": lambda x: nn.logsumexp(x, -1),
    "standardize": lambda x: nn.standardize(x, epsilon=EPS),
    # On a GPU the default for float32 is TF32.
    "matmul": lambda a, b: jnp.matmul(a, b, precision="highest"),
    "dot": lambda x, y: jnp.dot(x, y, precision="highest"),
    "cumprod": lambda x: x.cumprod(-1),
    "cummax": lambda x: lax.cummax(x, 1),
    "logcumsumexp": lambda x: lax.cumlogsumexp(x, 1),
    "median": lambda x: jnp.median(x, -1),
    "top_k": lambda x: lax.top_k(x, TOP)[0],
    "max_pool": lambda x: pool(x, -jnp.inf, lax.max),
    "avg_pool": lambda x: (pool(x.astype("float32"), 0.0, lax.add) / 9).astype(x.dtype),
    "take": lambda x, index: x[index],
    "index_add": lambda x, index, rows: x.at[index].add(rows),
    "where": lambda x, y, mask: jnp.where(mask, x, y),
}
WITH_AXIS = ("sum", "mean", "var", "cumsum")
COMPILED = {
    name: jax.jit(kernel, static_argnames=["axis"] if name in WITH_AXIS else [])
    for name, kernel in KERNELS.items()
}
HALF_GRAD = "grad-cpu-*16"
FLOAT16_GRAD = "grad-cpu-float16"
FAULTS = [
    Fault("sinc", "grad-*", "Cancellation: in float32 the slope at 1e-4 is -1.4e-3, not -3.3e-4."),
    Fault("sinc", "output-cpu-float16", "Overflow inside: sinc(30000) is NaN."),
    Fault("sinc", "output-cpu-bfloat16", "sinc(-213) is 0.0014, not 0."),
    Fault("expm1", "output-cpu-float16", "A lasting error of under a step: expm1(0.0013227) is its input."),
    Fault("hypot", "output-cpu-*float16", "A lasting error of a step: it drops a leg a tenth of the other."),
    Fault("atan2", "output-cpu-float32 output-cpu-bfloat16", "atan2(1e-38, 1e-38) is NaN."),
    Fault("power", "grad-*", "The slope in x at (0, 0) is NaN, although x ** 0 is constant."),
    Fault("std", "grad-*", "The gradient at [1, 1] is NaN, which is no subgradient."),
    Fault("norm", "grad-*", "The gradient at [0, 0] is NaN, which is no subgradient."),
    Fault("standardize", "*", "Cancellation: float32 [10000, 10001] gives [-158, 158], not [-1, 1]."),
    Fault("std", "output-cpu-float16", "Overflow inside: std([300, -300]) is inf."),
    Fault("norm", "output-cpu-float16", "Overflow inside: norm([300, 400]) is inf."),
    Fault("asinh", FLOAT16_GRAD, "Overflow inside: the slope at 256 is 0, not 0.0039."),
    Fault("atan2", FLOAT16_GRAD, "Overflow inside: the slope in x at (1, 256) is 0, not 0.0039."),
    Fault("divide", FLOAT16_GRAD, "Overflow inside: the slope in y at (0.002, 0.002) is -inf, not -500."),
    Fault(
        "divide",
        "output-cpu-float16",
        "A broadcast divisor is inverted: [0.25, 0.25] / 5e-6 is inf.",
        rare=True,
    ),
    Fault(
        "power",
        "output-cpu-float32",
        "A subnormal base is neither kept nor flushed: 1e-39 ** 0.1.",
        rare=True,
    ),
    Fault("hypot", FLOAT16_GRAD, "Overflow inside: the gradient at (0.001, 0.003) is NaN."),
    Fault("softmax", FLOAT16_GRAD, "Underflow inside: the sum's gradient at 8,192 zeros is 1/8192, not 0."),
    Fault(
        "rsqrt",
        FLOAT16_GRAD,
        "Overflow inside: the slope at 6.1e-4 is -inf, not -33,200.",
        rare=True,
        inputs={"x": [6.1e-4] * 16},
    ),
    Fault(
        "logcumsumexp",
        HALF_GRAD,
        "In bfloat16 the last output's gradient at [256, 256] is [1, 1], not halves.",
    ),
    Fault("take", HALF_GRAD, "Narrow accumulator: in bfloat16, a row taken 512 times has a gradient of 256."),
    Fault("index_add", "output-cpu-*16", "Narrow accumulator: in bfloat16, 512 rows of ones add up to 256."),
]
BROADCAST_SUM = (
    "Narrow accumulator: in bfloat16, cotangents [256] + [1] * 31 give a broadcast y 256, not 287."
)
FAULTS += [
    Fault(name, HALF_GRAD, BROADCAST_SUM, rare=True)
    for name in ("multiply", "divide", "maximum", "remainder", "atan2", "hypot", "logaddexp", "where")
]

declare(globals(), "jax", COMPILED, faults=FAULTS)
