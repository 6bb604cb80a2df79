"""Hand-written NumPy kernels, most of them for half types only, with a forward as their only reference."""

from functools import partial

import numpy as np

from ..corpus import BFLOAT16, FLOAT16, FLOAT32, GRAD, HALF, OUTPUT
from ..first.numpy_kernels import right, row_mean, row_sum, sigmoid, softmax, wrong_backward, wrong_forward
from ..makers import flags, gains, heavy_tailed, normal, sprinkled, uniform, whole
from .inputs import listed, row_scaled

GROUPS = (normal(3, 4, 10, mean=2), gains(4, 1))
LOGITS = (normal(6, 30, scale=2),) * 2
PERIODIC = (normal(4, 40, scale=2), uniform(4, 1, low=0.5, high=2))
SEQUENCES = (normal(4, 40, 3), listed(40, 33, 17, 38))
TABLE = (normal(12), lambda rng: rng.integers(0, 11, 50) + rng.uniform(0.1, 0.9, 50))


def standardise_groups(x):
    groups = x.reshape(len(x), 2, -1)
    centred = groups - row_mean(groups)
    scale = 1 / np.sqrt(row_mean(centred**2) + 1e-5)
    return centred * scale, scale


def group_norm(x, w):
    return standardise_groups(x)[0].reshape(x.shape) * w


def group_norm_backward(grad, x, w, weight_last=False):
    unit, scale = standardise_groups(x)
    scaled = (grad if weight_last else grad * w).reshape(unit.shape)
    dx = (scale * (scaled - row_mean(scaled) - unit * row_mean(scaled * unit))).reshape(x.shape)
    return dx * w if weight_last else dx, row_sum(grad * unit.reshape(x.shape)).sum(0)


def log_ratio(student, teacher):
    return np.log(softmax(teacher / 2) / softmax(student / 2))


def distillation(student, teacher):
    return 4 * (softmax(teacher / 2) * log_ratio(student, teacher)).sum(-1)


def distillation_backward(grad, student, teacher):
    target, ratio, scale = softmax(teacher / 2), log_ratio(student, teacher), 2 * grad[:, None]
    return scale * (softmax(student / 2) - target), scale * target * (ratio - row_sum(target * ratio))


def snake(x, rate):
    return x + np.sin(rate * x) ** 2 / rate


def snake_backward(grad, x, rate, quotient_term=1):
    wave = np.sin(2 * rate * x)
    slope = x * wave / rate - quotient_term * (np.sin(rate * x) / rate) ** 2
    return grad * (1 + wave), row_sum(grad * slope)


def token_shares(x, lengths, extra=0):
    is_token = np.arange(x.shape[1]) < lengths[:, None] + extra
    return (is_token / lengths[:, None]).astype(x.dtype)[..., None]


def mean_pool(x, lengths):
    return (x * token_shares(x, lengths)).sum(1)


def mean_pool_backward(grad, x, lengths, extra=0):
    return grad[:, None] * token_shares(x, lengths, extra), None


def look_up(table, position):
    return np.interp(position, np.arange(len(table)), table)


def look_up_backward(grad, table, position):
    below = position.astype(int)
    shares = np.maximum(1 - np.abs(position[:, None] - np.arange(len(table), dtype=table.dtype)), 0)
    return grad @ shares, grad * (table[below + 1] - table[below])


def entropy(x):
    shares = softmax(x)
    return -(shares * np.log(np.where(shares > 0, shares, 1))).sum(-1)


def entropy_backward(grad, x):
    shares = softmax(x)
    return (-grad[:, None] * shares * (np.log(np.where(shares > 0, shares, 1)) + entropy(x)[:, None]),)


def cosine(a, b):
    return (a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)


def cosine_backward(grad, a, b):
    def slope(x, other):
        length = np.linalg.norm(x, axis=-1, keepdims=True)
        unit = other / np.linalg.norm(other, axis=-1, keepdims=True)
        return grad[:, None] * (unit - cosine(a, b)[:, None] * x / length) / length

    return slope(a, b), slope(b, a)


def hinge(x, is_positive):
    return np.maximum(1 - np.where(is_positive, x, -x), 0).mean(-1)


def hinge_backward(grad, x, is_positive):
    sign = np.where(is_positive, 1, -1)
    return -grad[:, None] * sign * (sign * x < 1) / x.shape[-1], None


def squared_relu_gate(gate, x):
    return np.maximum(gate, 0) ** 2 * x


def squared_relu_gate_backward(grad, gate, x):
    return 2 * grad * np.maximum(gate, 0) * x, grad * np.maximum(gate, 0) ** 2


def softplus(x):
    return np.logaddexp(x, 0)


def rsqrt_one_newton_step(x):
    guess = (0x5F3759DF - (x.view(np.int32) >> 1)).view(np.float32)
    return guess * (1.5 - 0.5 * x * guess * guess)


def quick_gelu(x):
    return x * sigmoid(1.702 * x)


def quick_gelu_slope_of_silu(grad, x):
    share = sigmoid(1.702 * x)
    return (grad * share * (1 + x * (1 - share)),)


def pairwise_distances(x):
    return np.linalg.norm(x[:, None] - x, axis=-1)


def distances_from_products(x):
    return np.sqrt(np.maximum(row_sum(x * x) + row_sum(x * x).T - 2 * x @ x.T, 0))


RIGHT = [
    *right("group_norm", group_norm, group_norm_backward, *GROUPS, dtypes=HALF),
    *right("distillation", distillation, distillation_backward, *LOGITS, dtypes=HALF),
    *right("snake", snake, snake_backward, *PERIODIC),
    *right("mean_pool", mean_pool, mean_pool_backward, *SEQUENCES, dtypes=HALF),
    *right("interpolated_table", look_up, look_up_backward, *TABLE, dtypes=HALF),
    *right(
        "entropy_masked",
        entropy,
        entropy_backward,
        sprinkled(normal(6, 30, scale=2), -np.inf, 0.3),
        checks=OUTPUT,
    ),
    *right(
        "entropy_masked", entropy, entropy_backward, sprinkled(normal(6, 30, scale=2), -1e4, 0.3), checks=GRAD
    ),
    *right(
        "cosine_mixed_scales",
        cosine,
        cosine_backward,
        row_scaled(8, 16, 1e-2, 1e2),
        normal(8, 16, scale=1e-12),
        dtypes=BFLOAT16,
    ),
    *right(
        "hinge_at_the_margin", hinge, hinge_backward, whole(6, 20), flags(6, 20), dtypes=HALF, at_kinks=True
    ),
    *right(
        "squared_relu_gate",
        squared_relu_gate,
        squared_relu_gate_backward,
        *(heavy_tailed(6, 40, limit=30),) * 2,
        dtypes=HALF,
    ),
]

WRONG = [
    *wrong_forward(
        "rsqrt_one_newton_step",
        rsqrt_one_newton_step,
        lambda x: x**-0.5,
        uniform(400, low=0.1, high=9),
        dtypes=FLOAT32 + FLOAT16,
    ),
    *wrong_forward(
        "softplus_linear_too_early",
        lambda x: np.where(x > 3, x, softplus(x)),
        softplus,
        normal(600, scale=2),
        dtypes=FLOAT32 + FLOAT16,
    ),
    *wrong_forward(
        "distances_from_products",
        distances_from_products,
        pairwise_distances,
        normal(12, 3, mean=300),
        dtypes=FLOAT32,
    ),
    *wrong_forward(
        "entropy_of_masked_is_nan",
        lambda x: -(softmax(x) * np.log(softmax(x))).sum(-1),
        entropy,
        sprinkled(normal(6, 30), -np.inf, 0.05),
    ),
    *wrong_backward(
        "group_norm_weight_applied_last",
        group_norm,
        partial(group_norm_backward, weight_last=True),
        normal(8, 4, 4, mean=2),
        GROUPS[1],
        dtypes=HALF,
    ),
    *wrong_backward(
        "snake_rate_misses_a_term", snake, partial(snake_backward, quotient_term=0), *PERIODIC, dtypes=HALF
    ),
    *wrong_backward(
        "mean_pool_leaks_into_padding",
        mean_pool,
        partial(mean_pool_backward, extra=1),
        *SEQUENCES,
        dtypes=HALF,
    ),
    *wrong_backward(
        "quick_gelu_inner_rate_lost",
        quick_gelu,
        quick_gelu_slope_of_silu,
        normal(300, scale=0.2),
        dtypes=HALF,
    ),
    *wrong_backward(
        "distillation_gradient_staged_in_float16",
        lambda a, b: 1e-6 * distillation(a, b),
        lambda g, a, b: tuple(part.astype(np.float16) for part in distillation_backward(1e-6 * g, a, b)),
        *LOGITS,
        dtypes=FLOAT32 + BFLOAT16,
    ),
]

CASES = RIGHT + WRONG
