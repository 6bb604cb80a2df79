"""`autograd.Function`s with a right forward and one fault in the backward, which the name gives."""

import math

import torch
from torch.nn import functional

from ..corpus import FLOAT16, FLOAT32, GRAD, HALF, builders
from ..makers import complex_normal, gains, indices, normal, uniform, whole
from . import torch_tools as formula
from .torch_tools import custom, row_mean, row_sum, running_sum

_, wrong = builders("torch")
ROWS = normal(8, 96)
NORM_INPUTS = (normal(16, 24), gains(24), normal(24))
LOSS_INPUTS = (normal(8, 200, scale=3), indices(8, high=200))


def faulty(name, forward, backward, *inputs, **options):
    return wrong(name, custom(forward, backward), forward, *inputs, checks=GRAD, **options)


def layer_norm_without_mean_term(grad, y, x, w, b):
    dx, dw, db = formula.layer_norm_backward(grad, y, x, w, b)
    return dx + formula.inverse_rms(x - row_mean(x)) * row_mean(grad * w), dw, db


def layer_norm_weight_misses_last_row(grad, y, x, w, b):
    dx, _, db = formula.layer_norm_backward(grad, y, x, w, b)
    return dx, formula.layer_norm_backward(grad[:-1], y, x[:-1], w, b)[1], db


def rms_norm_n_minus_1(grad, y, x, w):
    scale = formula.inverse_rms(x)
    unit = x * scale
    return scale * (grad * w - unit * row_sum(grad * w * unit) / (x.shape[-1] - 1)), (grad * unit).sum(0)


def tanh_gelu_slope(grad, y, x):
    rate = math.sqrt(2 / math.pi)
    inner = torch.tanh(rate * (x + 0.044715 * x**3))
    return grad * (0.5 * (1 + inner) + 0.5 * x * (1 - inner**2) * rate * (1 + 3 * 0.044715 * x**2))


def tanh_gelu_cube_not_tripled(grad, y, x):
    rate = math.sqrt(2 / math.pi)
    inner = torch.tanh(rate * (x + 0.044715 * x**3))
    return grad * (0.5 * (1 + inner) + 0.5 * x * (1 - inner**2) * rate * (1 + 0.044715 * x**2))


def cross_entropy_small_dropped(grad, y, x, labels):
    shares = x.softmax(-1)
    return grad[:, None] * (shares * (shares > 2e-3) - formula.one_hot(labels, x)), None


def smoothed_cross_entropy(x, labels):
    return functional.cross_entropy(x, labels.long(), label_smoothing=0.1, reduction="none")


def smoothing_floor_forgotten(grad, y, x, labels):
    return grad[:, None] * (x.softmax(-1) - 0.9 * formula.one_hot(labels, x)), None


def attention_key_not_scaled(grad, y, q, k, v):
    shares = formula.softmax(formula.scores(q, k))
    logit_grads = shares * (grad @ v.mT - row_sum(grad * y))
    return logit_grads @ k / math.sqrt(q.shape[-1]), logit_grads.mT @ q, shares.mT @ grad


def embedding_repeats_lost(grad, y, table, index):
    owns = formula.one_hot(index, table.T)
    return (owns * (owns.cumsum(0) == 1)).T @ grad, None


def one_sign_flipped(grad, y, x):
    result = (grad * x.cos()).flatten()
    result[len(result) // 3] *= -1
    return result.reshape(x.shape)


class BiasSummedInHalf(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bias):
        return x + bias

    @staticmethod
    def backward(ctx, grad):
        return grad, running_sum(grad.unbind(), grad.dtype)


FORMULAS = [
    *faulty("layer_norm_without_mean_term", formula.layer_norm, layer_norm_without_mean_term, *NORM_INPUTS),
    *faulty("rms_norm_n_minus_1", formula.rms_norm, rms_norm_n_minus_1, normal(32, 8), gains(8)),
    *faulty(
        "softmax_diagonal_only", formula.softmax, lambda g, y, x: g * y * (1 - y), ROWS, gives_reference=False
    ),
    *faulty("tanh_gelu_slope_for_erf", formula.gelu, tanh_gelu_slope, normal(700, scale=2), dtypes=FLOAT32),
    *faulty("gelu_cube_not_tripled", formula.tanh_gelu, tanh_gelu_cube_not_tripled, normal(700, scale=2)),
    *faulty("silu_one_term", formula.silu, lambda g, y, x: g * x.sigmoid(), ROWS, gives_reference=False),
    *faulty(
        "exp2_rough_constant",
        torch.exp2,
        lambda g, y, x: g * y * 0.69,
        ROWS,
        dtypes=FLOAT32 + FLOAT16,
        gives_reference=False,
    ),
    *faulty("cross_entropy_small_dropped", formula.cross_entropy, cross_entropy_small_dropped, *LOSS_INPUTS),
    *faulty("smoothing_floor_forgotten", smoothed_cross_entropy, smoothing_floor_forgotten, *LOSS_INPUTS),
    *faulty(
        "attention_key_not_scaled", formula.attention, attention_key_not_scaled, *(normal(2, 12, 16),) * 3
    ),
    *faulty(
        "matmul_weight_transposed",
        torch.matmul,
        lambda g, y, a, b: (g @ b.T, g.T @ a),
        normal(12, 16),
        normal(16, 16),
        gives_reference=False,
    ),
    *faulty(
        "rotary_not_inverted",
        formula.rotary,
        lambda g, y, x: formula.rotary(g),
        normal(2, 24, 16),
    ),
    *faulty("cumsum_not_reversed", lambda x: x.cumsum(-1), lambda g, y, x: g.cumsum(-1), ROWS),
    *faulty(
        "embedding_repeats_lost",
        lambda table, index: table[index],
        embedding_repeats_lost,
        normal(30, 16),
        indices(32, high=30),
    ),
    *faulty(
        "complex_not_conjugated",
        torch.mul,
        lambda g, y, a, b: (g * b, g * a),
        complex_normal(100),
        complex_normal(100),
        dtypes=("complex64",),
    ),
]

COTANGENTS = [
    *faulty(
        "loss_assumes_unit_cotangent",
        lambda x, target: ((x - target) ** 2).sum(),
        lambda g, y, x, target: (2 * (x - target), 2 * (target - x)),
        normal(200),
        normal(200),
    ),
    *faulty(
        "first_cotangent_for_all_rows",
        lambda x: x.logsumexp(-1),
        lambda g, y, x: g[0] * x.softmax(-1),
        ROWS,
        gives_reference=False,
    ),
]

TAILS = [
    *faulty(
        "layer_norm_weight_misses_last_row",
        formula.layer_norm,
        layer_norm_weight_misses_last_row,
        normal(65, 16),
        gains(16),
        normal(16),
    ),
    *faulty(
        "one_sign_flipped", torch.sin, one_sign_flipped, uniform(32, 1024, low=-1), gives_reference=False
    ),
]

TIES = [
    *faulty(
        "max_gives_every_tie_all",
        lambda x: x.amax(-1),
        lambda g, y, x: g[:, None] * (x == y[:, None]),
        whole(8, 33),
        at_kinks=True,
    ),
    *faulty(
        "maximum_gives_ties_nothing",
        torch.maximum,
        lambda g, y, a, b: (g * (a > b), g * (b > a)),
        whole(8, 33),
        whole(8, 33),
        at_kinks=True,
    ),
    *faulty(
        "softplus_zero_at_zero",
        functional.softplus,
        lambda g, y, x: g * x.sigmoid() * (x != 0),
        whole(8, 33),
    ),
    *faulty("prod_divides_by_zero", lambda x: x.prod(-1), lambda g, y, x: (g * y)[:, None] / x, whole(24, 4)),
    *faulty("abs_nan_at_zero", torch.abs, lambda g, y, x: g * x / y, whole(8, 33), at_kinks=True),
    *faulty(
        "relu6_open_above",
        functional.relu6,
        lambda g, y, x: g * (x > 0),
        normal(700, scale=3),
        at_kinks=True,
    ),
]

PRECISION = [
    *wrong(
        "bias_summed_in_half",
        lambda x, bias: BiasSummedInHalf.apply(x, bias),
        torch.add,
        normal(2048, 8),
        normal(8),
        checks=GRAD,
        dtypes=HALF,
    ),
    *faulty(
        "input_saved_in_bfloat16",
        torch.sin,
        lambda g, y, x: g * x.bfloat16().to(x.dtype).cos(),
        normal(700, scale=3),
        dtypes=FLOAT32 + FLOAT16,
    ),
    *faulty(
        "sigmoid_slope_overflows",
        torch.sigmoid,
        lambda g, y, x: g * (-x).exp() / (1 + (-x).exp()) ** 2,
        normal(700, scale=50),
    ),
]

CASES = FORMULAS + COTANGENTS + TAILS + TIES + PRECISION
