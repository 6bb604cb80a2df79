"""Right PyTorch kernels: the library's own, and model code both fused and unfused."""

from functools import partial

import numpy as np
import torch
from torch.nn import functional

from ..corpus import BFLOAT16, FLOAT32, OUTPUT, builders
from ..first.torch_builtin import own
from ..first.torch_tools import causal_attention, custom, fused
from ..makers import fixed_dtype, flags, gains, heavy_tailed, indices, normal, uniform, weights, whole
from . import torch_formulas as formula
from .inputs import every_label, near_levels, outlier_channel, ranked

right, _ = builders("torch")
GROUPED_HEADS = (normal(1, 4, 6, 16), normal(1, 2, 20, 16), normal(1, 2, 20, 16))
DECODING = (normal(2, 3, 16), normal(2, 41, 16), normal(2, 41, 16))
EXPERTS = (normal(12, 8), ranked(12, 4), normal(4, 8, 8, scale=0.35))
INT4 = (normal(5, 64), fixed_dtype(indices(32, 12, high=256), np.uint8), uniform(4, 12, low=0.01, high=0.03))


def unfused(name, op, *inputs, **options):
    return right(name, op, op, *inputs, **options)


def in_one_kernel(name, op, *inputs, **options):
    return right(name, fused(op), op, *inputs, **options)


def windowed_sdpa(q, k, v):
    return functional.scaled_dot_product_attention(q, k, v, formula.window_mask(q, k, 12), enable_gqa=True)


def ctc_loss(logits, labels):
    return functional.ctc_loss(logits.log_softmax(-1), labels.long() + 1, (20, 17, 12), (5, 4, 3), 0, "none")


def gaussian_process_fit(factor, y):
    lower = torch.linalg.cholesky(factor @ factor.T + 0.5 * torch.ones_like(factor[0]).diag())
    return torch.cholesky_solve(y, lower), lower.diagonal().log().sum()


def quantise_int8(x):
    step = x.abs().amax(-1, keepdim=True) / 127
    return (x / step).round().to(torch.int8)


BUILT_IN = [
    *own(
        "conv_transpose_strided",
        partial(functional.conv_transpose2d, stride=2, padding=1, output_padding=1, groups=2),
        normal(1, 4, 5, 5),
        normal(4, 3, 3, 3, scale=0.3),
        tf32_on_gpu=True,
    ),
    *own("adaptive_pool_uneven", partial(functional.adaptive_avg_pool2d, output_size=3), normal(2, 3, 7, 10)),
    *own(
        "grid_sample",
        partial(functional.grid_sample, mode="bicubic", align_corners=False),
        normal(1, 2, 9, 9),
        uniform(1, 6, 6, 2, low=-1.1, high=1.1),
        dtypes=FLOAT32,
    ),
    *own("ctc_loss", ctc_loss, normal(20, 3, 7), indices(3, 5, high=6), dtypes=FLOAT32),
    *own(
        "cholesky_and_log_determinant", gaussian_process_fit, weights(10, 10), normal(10, 2), dtypes=FLOAT32
    ),
    *own("matrix_exp", torch.linalg.matrix_exp, normal(3, 6, 6, scale=0.6), dtypes=FLOAT32),
    *own("log_sigmoid_heavy_tails", functional.logsigmoid, heavy_tailed(600)),
    *own("hypot_huge", torch.hypot, *(normal(300, scale=1e24),) * 2, dtypes=FLOAT32 + BFLOAT16),
    *own("lgamma_around_its_roots", torch.lgamma, uniform(400, low=0.1, high=6)),
    *own("prelu_at_zeros", functional.prelu, whole(4, 6, 15), uniform(6, high=0.4), at_kinks=True),
    *own("running_maximum_ties", lambda x: x.cummax(-1).values, whole(12, 9), at_kinks=True),
    *own("class_weighted_loss", formula.class_weighted_loss, normal(24, 12, scale=2), every_label(24, 12)),
    *right(
        "windowed_grouped_sdpa",
        windowed_sdpa,
        formula.windowed_attention,
        *GROUPED_HEADS,
        aligned_on_gpu=True,
    ),
]

UNFUSED = [
    *unfused("alibi_attention", formula.alibi_attention, *(normal(4, 14, 8),) * 3),
    *unfused("mixture_of_experts", formula.mixture_of_experts, *EXPERTS),
    *unfused("focal_loss", formula.focal_loss, normal(10, 40, scale=2, mean=-2), flags(10, 40, share=0.1)),
    *unfused("modulated_norm", formula.modulated_norm, normal(2, 6, 40), *(normal(2, 40, scale=0.3),) * 2),
    *unfused("gru_cell", formula.gru_cell, normal(6, 12), normal(6, 12, scale=0.5), *(weights(12, 36),) * 2),
    *unfused("int4_matmul", formula.int4_matmul, *INT4),
]

FUSED = [
    *right("split_key_attention", fused(formula.split_key_attention), formula.attention_and_lse, *DECODING),
    *right("chunked_retention", fused(formula.chunked_retention), formula.retention, *(normal(24, 8),) * 3),
    *in_one_kernel("contrastive_loss", formula.contrastive_loss, normal(12, 24), normal(12, 24)),
    *in_one_kernel("sinkhorn", formula.sinkhorn, uniform(12, 12, high=2)),
    *in_one_kernel(
        "downsample_antialiased",
        partial(functional.interpolate, size=(5, 6), mode="bicubic", antialias=True),
        uniform(1, 2, 13, 16, high=255),
    ),
    *right(
        "flash_attention_rounded_operands",
        lambda q, k, v: formula.FlashAttention.apply(q, k, v),
        causal_attention,
        *(normal(2, 19, 16),) * 3,
    ),
    *right(
        "offset_rms_norm_from_output",
        custom(formula.offset_rms_norm, formula.offset_rms_norm_backward),
        formula.offset_rms_norm,
        outlier_channel(8, 64, size=60),
        normal(64, scale=0.1),
    ),
    *right(
        "quantise_int8",
        lambda x: quantise_int8(x.float()),
        quantise_int8,
        near_levels(8, 40),
        checks=OUTPUT,
        out_dtype="int8",
    ),
    *in_one_kernel(
        "clip_by_global_norm_small",
        lambda a, b: tuple(g * 1e-4 / torch.cat([a.flatten(), b]).norm().clamp(min=1e-4) for g in (a, b)),
        normal(8, 20, scale=2e-5),
        lambda rng: 1e-4 * gains(20)(rng),
    ),
]

CASES = BUILT_IN + UNFUSED + FUSED
