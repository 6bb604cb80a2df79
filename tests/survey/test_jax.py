"""JAX's operators, compiled, and their gradients by its autodiff."""

import pytest

from .declaring import declare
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
    "avg_pool": lambda x: pool(x, 0.0, lax.add) / 9,
    "take": lambda x, index: x[index],
    "index_add": lambda x, index, rows: x.at[index].add(rows),
    "where": lambda x, y, mask: jnp.where(mask, x, y),
}
WITH_AXIS = ("sum", "mean", "var", "cumsum")
COMPILED = {
    name: jax.jit(kernel, static_argnames=["axis"] if name in WITH_AXIS else [])
    for name, kernel in KERNELS.items()
}
FAULTS = []

declare(globals(), "jax", COMPILED, faults=FAULTS)
