"""JAX's own kernels and model code, right and wrong. Each dtype costs a compilation, so most list few."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from ..corpus import BFLOAT16, FLOAT16, FLOAT32, GRAD, builders
from ..first.jax_kernels import fused, own, wrong_backward
from ..makers import normal, uniform, weights, whole
from .inputs import every_label, listed

right, wrong = builders("jax")
PADDED_HEADS = (*(normal(2, 10, 2, 8),) * 3, listed(10, 6))
RECURRENCE = (uniform(16, 8, low=0.7), normal(16, 8))
IMAGE_AND_FILTER = (normal(1, 8, 8, 3), normal(3, 3, 3, 4, scale=0.2))
NODES = np.arange(60, dtype=np.int32) % 9
EDGES = (normal(60, scale=2), every_label(60, 9))


def changed(name, function, change, *inputs, **options):
    return wrong(name, fused(partial(function, **change)), jax.jit(function), *inputs, **options)


def padded_attention(q, k, v, lengths):
    logits = jnp.einsum("bqhd,bkhd->bhqk", q, k) / 8**0.5
    is_token = jnp.arange(k.shape[1]) < lengths[:, None, None, None]
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(jnp.where(is_token, logits, -jnp.inf)), v)


def parallel_recurrence(decay, x):
    return jax.lax.associative_scan(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (decay, x))[1]


def recurrence(decay, x):
    return jax.lax.scan(lambda state, step: (state * step[0] + step[1],) * 2, 0 * x[0], (decay, x))[1]


def recurrence_backward_unshifted(grad, y, decay, x):
    carried = recurrence(decay[::-1], grad[::-1])[::-1]
    return carried * jnp.concatenate([0 * y[:1], y[:-1]]), carried


def strided_conv(x, w, padding="SAME"):
    return jax.lax.conv_general_dilated(x, w, (2, 2), padding, dimension_numbers=("NHWC", "HWIO", "NHWC"))


def edge_softmax(x, node, eps=0):
    powers = jnp.exp(x - jax.lax.stop_gradient(x.max()))
    return powers / (jax.ops.segment_sum(powers, node, 9)[node] + eps)


def overlapping_max_pool(x):
    return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3), (1, 2), "SAME")


def gaussian_kl(mean, log_variance):
    return 0.5 * (mean**2 + jnp.exp(log_variance) - 1 - log_variance).sum(-1)


def preference_loss(chosen, rejected):
    return -jax.nn.log_sigmoid(0.1 * (chosen.sum(-1) - rejected.sum(-1)))


def orthogonalise(x, cubic=4.7750):
    """The Newton-Schulz steps of the Muon optimiser."""
    x = x / jnp.linalg.norm(x)
    product = partial(jnp.matmul, precision="highest")
    for _ in range(3):
        gram = product(x, x.T)
        x = 3.4445 * x + product(2.0315 * product(gram, gram) - cubic * gram, x)
    return x


RIGHT = [
    *right(
        "padded_attention",
        jax.jit(
            lambda q, k, v, lengths: jax.nn.dot_product_attention(q, k, v, key_value_seq_lengths=lengths)
        ),
        jax.jit(padded_attention),
        *PADDED_HEADS,
        dtypes=FLOAT32 + BFLOAT16,
        tf32_on_gpu=True,
        takes_float64=False,
    ),
    *right(
        "parallel_recurrence", jax.jit(parallel_recurrence), jax.jit(recurrence), *RECURRENCE, dtypes=BFLOAT16
    ),
    *own("strided_conv", strided_conv, *IMAGE_AND_FILTER, tf32_on_gpu=True),
    *right("edge_softmax", fused(edge_softmax), jax.jit(edge_softmax), *EDGES, dtypes=FLOAT32 + FLOAT16),
    *own("overlapping_max_pool_ties", overlapping_max_pool, whole(6, 17), dtypes=BFLOAT16, at_kinks=True),
    *own("gaussian_kl", gaussian_kl, normal(8, 24), normal(8, 24, scale=0.5), dtypes=FLOAT16 + BFLOAT16),
    *own("orthogonalise", orthogonalise, normal(6, 14, scale=1e-3), dtypes=FLOAT32),
    *right(
        "preference_loss",
        fused(preference_loss),
        jax.jit(preference_loss),
        *(uniform(12, 40, low=-6, high=0),) * 2,
        dtypes=FLOAT32 + BFLOAT16,
    ),
]

WRONG = [
    *changed(
        "same_padding_on_the_wrong_side",
        strided_conv,
        {"padding": ((1, 0), (1, 0))},
        *IMAGE_AND_FILTER,
        tf32_on_gpu=True,
    ),
    *changed(
        "edge_softmax_eps_after_global_maximum",
        edge_softmax,
        {"eps": 1e-6},
        lambda rng: rng.normal(-2.0 * NODES),
        lambda rng: NODES,
    ),
    *changed(
        "orthogonalise_constant_mistyped",
        orthogonalise,
        {"cubic": 4.7570},
        weights(6, 14),
        dtypes=FLOAT32 + FLOAT16,
    ),
    *wrong(
        "sequence_sums_kept_in_bfloat16",
        jax.jit(
            lambda a, b: fused(preference_loss)(
                *(jax.lax.reduce_precision(x.sum(-1, keepdims=True), 8, 7) for x in (a, b))
            )
        ),
        jax.jit(preference_loss),
        *(uniform(12, 200, low=-6, high=0),) * 2,
    ),
    *wrong_backward(
        "recurrence_decay_not_shifted",
        recurrence,
        recurrence_backward_unshifted,
        uniform(16, 8, low=0.9),
        normal(16, 8),
    ),
    *wrong(
        "norm_of_zero_row_has_nan_gradient",
        fused(lambda x: x / jnp.maximum(jnp.linalg.norm(x, axis=-1, keepdims=True), 1)),
        jax.jit(lambda x: x * jax.lax.rsqrt(jnp.maximum((x * x).sum(-1, keepdims=True), 1))),
        lambda rng: rng.normal(size=(6, 16)) * [[1], [1], [1], [1], [1], [0]],
        dtypes=FLOAT32,
        checks=GRAD,
    ),
]

CASES = RIGHT + WRONG
