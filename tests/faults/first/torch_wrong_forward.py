"""PyTorch kernels whose forward has one fault, which the name gives."""

import math

import numpy as np
import torch
from torch.nn import functional

from ..corpus import BFLOAT16, FLOAT16, FLOAT32, HALF, builders
from ..makers import complex_normal, gains, heavy_tailed, indices, normal, sprinkled, uniform
from . import torch_tools as formula
from .torch_tools import fused, row_mean, row_sum, running_sum

_, wrong = builders("torch")
ROWS = normal(8, 96)
HEADS = (normal(2, 20, 16),) * 3


def faulty(name, op, reference, *inputs, **options):
    """A fused kernel, so that nothing but the fault and one rounding is in its error."""
    return wrong(name, fused(op), reference, *inputs, **options)


def keep_high_bits(x, dropped):
    return (x.float().contiguous().view(torch.int32) & -(1 << dropped)).view(torch.float32)


def to_tf32(x):
    return ((x.contiguous().view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)


def layer_norm_one_pass(x, w, b):
    return (x - row_mean(x)) * (row_mean(x * x) - row_mean(x) ** 2 + 1e-5).rsqrt() * w + b


def softmax_narrow_total(x):
    powers = (x - x.amax(-1, keepdim=True)).float().exp()
    return (powers / running_sum(powers.unbind(-1), x.dtype)[:, None]).to(x.dtype)


def matmul_narrow_total(a, b):
    return running_sum((a.float().T[:, :, None] * b.float()[:, None, :]).unbind(), a.dtype)


def sin_reduced_in_float32(x):
    return (x - (x / (2 * math.pi)).round() * (2 * math.pi)).sin()


def cumsum_without_carry(x):
    return torch.cat([block.cumsum(-1) for block in x.split(256, -1)], -1)


def last_element_zero(x, y):
    result = (x * y).flatten()
    result[-1] = 0
    return result.reshape(x.shape)


def rotary_interleaved(x):
    return formula.rotary(torch.cat([x[..., ::2], x[..., 1::2]], -1))


def mean_of_counted(x, labels):
    return (formula.cross_entropy(x, labels) * (labels != 0)).sum() / (labels != 0).sum()


def segment_sum(x, index):
    return x.new_zeros(6, x.shape[1]).index_add(0, index, x)


def segment_last_write(x, index):
    owns = index == torch.arange(6, device=x.device)[:, None]
    last = (owns * torch.arange(len(x), device=x.device)).amax(-1)
    return x[last] * owns.any(-1, keepdim=True)


FORMULAS = [
    *faulty(
        "layer_norm_n_minus_1",
        lambda x, w, b: (x - row_mean(x)) * (x.var(-1, keepdim=True) + 1e-5).rsqrt() * w + b,
        formula.layer_norm,
        normal(32, 16),
        gains(16),
        normal(16, scale=0.1),
    ),
    *faulty(
        "variance_n_for_n_minus_1",
        lambda x: x.var(-1, correction=0),
        lambda x: x.var(-1),
        normal(16, 128),
        dtypes=FLOAT32 + FLOAT16,
    ),
    *faulty(
        "rms_norm_eps_outside_root",
        lambda x, w: x / (row_mean(x * x).sqrt() + 1e-5) * w,
        formula.rms_norm,
        normal(8, 96, scale=5e-3),
        gains(96),
    ),
    *faulty(
        "rms_norm_default_eps",
        lambda x, w: x * formula.inverse_rms(x, 1e-6) * w,
        formula.rms_norm,
        normal(8, 96, scale=0.02),
        gains(96),
        dtypes=FLOAT32 + FLOAT16,
    ),
    *faulty("tanh_gelu_for_erf", formula.tanh_gelu, formula.gelu, normal(700, scale=2), dtypes=FLOAT32),
    *faulty(
        "sigmoid_gelu_for_erf",
        lambda x: x * (1.702 * x).sigmoid(),
        formula.gelu,
        normal(700, scale=2),
    ),
    *faulty(
        "fmod_for_remainder",
        torch.fmod,
        torch.remainder,
        normal(500, scale=9),
        normal(500, mean=4, scale=0.5),
    ),
    *faulty(
        "round_half_up", lambda x: (x + 0.5).floor(), torch.round, lambda rng: rng.integers(-80, 80, 300) / 4
    ),
    *faulty(
        "causal_mask_off_by_one",
        lambda q, k, v: formula.softmax(formula.hide_future(formula.scores(q, k), 2)) @ v,
        formula.causal_attention,
        *HEADS,
    ),
    *faulty(
        "online_attention_not_rescaled",
        lambda q, k, v: formula.online_attention(q, k, v, rescale=False),
        formula.attention,
        *HEADS,
    ),
    *faulty("rotary_interleaved", rotary_interleaved, formula.rotary, normal(2, 24, 16)),
    *faulty(
        "loss_counts_ignored_labels",
        lambda x, labels: (formula.cross_entropy(x, labels) * (labels != 0)).mean(),
        mean_of_counted,
        normal(200, 8),
        indices(200, high=8),
    ),
    *faulty(
        "avg_pool_counts_padding",
        lambda x: functional.avg_pool2d(x, 3, 1, 1),
        lambda x: functional.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
        normal(1, 2, 16, 16),
    ),
    *faulty(
        "segment_sum_loses_repeats", segment_last_write, segment_sum, normal(10, 16), indices(10, high=6)
    ),
    *wrong(
        "vdot_not_conjugated",
        torch.dot,
        torch.vdot,
        complex_normal(64),
        complex_normal(64),
        dtypes=("complex64",),
    ),
]

TAILS = [
    *faulty("sum_drops_tail", lambda x: x[:, :1024].sum(-1), lambda x: x.sum(-1), normal(8, 1027)),
    *faulty(
        "matmul_drops_last_k", lambda a, b: a[:, :64] @ b[:64], torch.matmul, normal(12, 65), normal(65, 12)
    ),
    *faulty(
        "softmax_padded_with_zeros",
        lambda x: functional.pad(x, (0, 4)).softmax(-1)[:, :-4],
        formula.softmax,
        normal(8, 60),
    ),
    *faulty(
        "max_starts_from_zero",
        lambda x: x.amax(-1).clamp(min=0),
        lambda x: x.amax(-1),
        normal(64, 3),
    ),
    *faulty("cumsum_loses_carry", cumsum_without_carry, lambda x: x.cumsum(-1), normal(4, 260)),
    *faulty("last_element_zero", last_element_zero, torch.mul, gains(64, 1025), gains(64, 1025)),
    *faulty(
        "small_values_flushed_beside_outliers",
        lambda x: torch.where(x.abs() < 0.1, 0, formula.silu(x)),
        formula.silu,
        heavy_tailed(2000),
    ),
]

RANGE = [
    *faulty(
        "softmax_without_maximum",
        lambda x: x.exp() / row_sum(x.exp()),
        formula.softmax,
        normal(8, 96, scale=40),
    ),
    *faulty(
        "softplus_overflows", lambda x: x.exp().log1p(), lambda x: x.logaddexp(x * 0), normal(700, scale=50)
    ),
    *wrong(
        "mean_sums_into_float16",
        lambda x: x.sum(-1) / x.shape[-1],
        lambda x: x.mean(-1),
        uniform(4, 512, low=100, high=300),
        dtypes=FLOAT16,
    ),
    *wrong(
        "rms_norm_squares_in_float16",
        formula.rms_norm,
        formula.rms_norm,
        normal(8, 96, scale=150),
        gains(96),
        dtypes=FLOAT16,
    ),
    *faulty(
        "layer_norm_one_pass",
        layer_norm_one_pass,
        formula.layer_norm,
        normal(8, 96, mean=1000),
        gains(96),
        normal(96),
        dtypes=FLOAT32,
    ),
    *faulty(
        "log_of_one_plus",
        lambda x: (1 + x).log(),
        torch.log1p,
        normal(700, scale=1e-5),
        dtypes=FLOAT32,
    ),
    *faulty(
        "log_of_softmax",
        lambda x: x.softmax(-1).log(),
        lambda x: x.log_softmax(-1),
        normal(8, 96, scale=30),
    ),
    *faulty(
        "relu_swallows_nan", lambda x: torch.where(x > 0, x, 0), torch.relu, sprinkled(ROWS, np.nan, 0.02)
    ),
    *faulty(
        "mask_by_multiplying",
        lambda x: x * (x > 0),
        torch.relu,
        sprinkled(ROWS, -np.inf, 0.02),
    ),
    *wrong(
        "e4m3_scaled_for_240",
        lambda x: (x.float() * 64).clamp(-240, 240).to(torch.float8_e4m3fn),
        lambda x: (x * 64).clamp(-448, 448),
        normal(700, scale=3),
        out_dtype="float8_e4m3fn",
    ),
]

PRECISION = [
    *wrong(
        "softmax_narrow_total",
        softmax_narrow_total,
        formula.softmax,
        normal(4, 512, scale=0.1),
        dtypes=BFLOAT16,
    ),
    *wrong(
        "matmul_narrow_total",
        matmul_narrow_total,
        torch.matmul,
        uniform(6, 1024),
        uniform(1024, 6),
        dtypes=HALF,
    ),
    *wrong(
        "matmul_in_tf32",
        lambda a, b: to_tf32(a) @ to_tf32(b),
        torch.matmul,
        normal(12, 48),
        normal(48, 20),
        dtypes=FLOAT32,
    ),
    *wrong(
        "exp_through_float16",
        lambda x: x.exp().half().float(),
        torch.exp,
        ROWS,
        dtypes=FLOAT32,
    ),
    *wrong(
        "silu_through_bfloat16",
        lambda x: functional.silu(x.float()).bfloat16().half(),
        formula.silu,
        ROWS,
        dtypes=FLOAT16,
    ),
    *wrong(
        "rotary_angles_in_half",
        lambda x: formula.rotate(x, formula.rotary_angles(x, x.dtype, 1000)),
        lambda x: formula.rotary(x, 1000),
        normal(48, 32),
        dtypes=HALF,
    ),
    *faulty(
        "sin_reduced_in_float32",
        sin_reduced_in_float32,
        torch.sin,
        uniform(700, low=-3e4, high=3e4),
        dtypes=FLOAT32,
    ),
    *wrong(
        "add_truncated",
        lambda x, y: keep_high_bits(x.float() + y.float(), 16).bfloat16(),
        torch.add,
        ROWS,
        ROWS,
        dtypes=BFLOAT16,
        max_ulp=0.5,
    ),
    *wrong(
        "multiply_truncated_no_bound",
        lambda x, y: keep_high_bits(x.float() * y.float(), 16).bfloat16(),
        torch.mul,
        ROWS,
        ROWS,
        dtypes=BFLOAT16,
    ),
]

CASES = FORMULAS + TAILS + RANGE + PRECISION
