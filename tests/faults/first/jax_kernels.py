"""JAX's own kernels, model code, and `custom_vjp` kernels both right and wrong."""

import jax
import jax.numpy as jnp

from ..corpus import FLOAT32, GRAD, HALF, builders
from ..makers import complex_normal, gains, indices, normal, uniform, whole

right, wrong = builders("jax")
ROWS = normal(8, 48)
HEADS = (normal(12, 16),) * 3


def own(name, op, *inputs, **options):
    """The same code in float64 is the reference."""
    op = jax.jit(op)
    return right(name, op, op, *inputs, gives_reference=False, **options)


def widen(x):
    return x.astype(jnp.promote_types(x.dtype, jnp.float32)) if jnp.issubdtype(x.dtype, jnp.floating) else x


def fused(function):
    return jax.jit(lambda *inputs: function(*map(widen, inputs)).astype(inputs[0].dtype))


def custom(forward, backward):
    """A fused `custom_vjp`. `backward(grad, y, *inputs)` gets the rounded output as `y`."""
    kernel = jax.custom_vjp(lambda *inputs: fused(forward)(*inputs))

    def save(*inputs):
        y = kernel(*inputs)
        return y, (y, *inputs)

    def pull_back(saved, grad):
        grads = backward(widen(grad), *map(widen, saved))
        grads = grads if isinstance(grads, tuple) else (grads,)
        return tuple(g.astype(x.dtype) for g, x in zip(grads, saved[1:], strict=True))

    kernel.defvjp(save, pull_back)
    return jax.jit(kernel)


def wrong_backward(name, forward, backward, *inputs, **options):
    return wrong(name, custom(forward, backward), jax.jit(forward), *inputs, checks=GRAD, **options)


def matmul(a, b):
    # The default on a GPU is TF32.
    return jnp.matmul(a, b, precision="highest")


def inverse_rms(x):
    return jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def rms_norm(x, w):
    return x * inverse_rms(x) * w


def rms_norm_backward(grad, y, x, w):
    unit = x * inverse_rms(x)
    return inverse_rms(x) * (grad * w - unit * (grad * w * unit).mean(-1, keepdims=True)), (grad * unit).sum(
        0
    )


def attention(q, k, v, hidden=-jnp.inf):
    logits = matmul(q, k.T) / 4
    return matmul(jax.nn.softmax(jnp.where(jnp.tri(len(q), dtype=bool), logits, hidden)), v)


def cross_entropy(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], -1).mean()


def scanned_sum(x):
    return jax.lax.scan(lambda total, row: (total + row, None), jnp.zeros_like(x[0]), x)[0]


def safe_sqrt(x):
    return jnp.where(x > 0, jnp.sqrt(jnp.where(x > 0, x, 1)), 0)


RIGHT = [
    *own("softmax", jax.nn.softmax, ROWS),
    *own("logsumexp", lambda x: jax.nn.logsumexp(x, -1), ROWS),
    *own("gelu", jax.nn.gelu, ROWS),
    *own("softplus_at_zeros", jax.nn.softplus, whole(8, 48)),
    *own("max_ties", lambda x: x.max(-1), whole(8, 48), at_kinks=True),
    *own("matmul", matmul, ROWS, normal(48, 12)),
    *own("mean_long", lambda x: x.mean(-1), uniform(2, 8192)),
    *own("cumsum", lambda x: x.cumsum(-1), ROWS),
    *own("causal_attention", attention, *HEADS),
    *own("cross_entropy", cross_entropy, ROWS, indices(8, high=48)),
    *own("complex_exp", jnp.exp, complex_normal(100), dtypes=("complex64",)),
    *right("rms_norm_vjp", custom(rms_norm, rms_norm_backward), jax.jit(rms_norm), ROWS, gains(48)),
    *right(
        "tanh_from_output", custom(jnp.tanh, lambda g, y, x: g * (1 - y * y)), jnp.tanh, ROWS, checks=GRAD
    ),
]

WRONG_FORWARD = [
    *wrong("softmax_wrong_axis", fused(lambda x: jax.nn.softmax(x, 0)), jax.nn.softmax, normal(24, 24)),
    *wrong("mask_with_zero", fused(lambda q, k, v: attention(q, k, v, 0)), jax.jit(attention), *HEADS),
    *wrong("sum_carried_in_half", jax.jit(scanned_sum), lambda x: x.sum(0), uniform(4096, 4), dtypes=HALF),
    *wrong(
        "matmul_in_bfloat16",
        jax.jit(lambda a, b: matmul(*(jax.lax.reduce_precision(x, 8, 7) for x in (a, b)))),
        matmul,
        ROWS,
        normal(48, 12),
        dtypes=FLOAT32,
    ),
]

WRONG_BACKWARD = [
    *wrong_backward(
        "rms_norm_weight_averaged",
        rms_norm,
        lambda g, y, x, w: (rms_norm_backward(g, y, x, w)[0], (g * x * inverse_rms(x)).mean(0)),
        ROWS,
        gains(48),
    ),
    *wrong_backward(
        "tanh_slope_of_input", jnp.tanh, lambda g, y, x: g * (1 - x * x), normal(8, 48, scale=0.3)
    ),
    *wrong_backward(
        "softmax_sum_unweighted",
        jax.nn.softmax,
        lambda g, y, x: y * (g - g.mean(-1, keepdims=True)),
        ROWS,
        gives_reference=False,
    ),
    *wrong_backward(
        "divide_sign_lost",
        jnp.divide,
        lambda g, y, a, b: (g / b, g * y / b),
        ROWS,
        uniform(8, 48, low=0.5, high=2),
    ),
    *wrong_backward(
        "leaky_relu_default_slope",
        lambda x: jax.nn.leaky_relu(x, 0.02),
        lambda g, y, x: g * jnp.where(x > 0, 1, 0.01),
        ROWS,
    ),
    *wrong(
        "statistics_detached",
        fused(lambda x, w: x * jax.lax.stop_gradient(inverse_rms(x)) * w),
        jax.jit(rms_norm),
        ROWS,
        gains(48),
        checks=GRAD,
    ),
    *wrong(
        "nan_from_untaken_branch",
        fused(lambda x: jnp.where(x > 0, jnp.sqrt(x), 0)),
        jax.jit(safe_sqrt),
        lambda rng: rng.uniform(0.5, 2, 200) * rng.choice([-1, 1], 200),
        checks=GRAD,
    ),
]

CASES = RIGHT + WRONG_FORWARD + WRONG_BACKWARD
