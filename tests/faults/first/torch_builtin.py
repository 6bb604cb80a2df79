"""PyTorch's own kernels, all right. Where no formula is given, the float64 kernel is the reference."""

import math

import numpy as np
import torch
from torch.nn import functional

from ..corpus import BFLOAT16, FLOAT32, HALF, OUTPUT, builders
from ..makers import (
    complex_normal,
    flags,
    gains,
    heavy_tailed,
    indices,
    log_uniform,
    normal,
    sprinkled,
    uniform,
    weights,
    whole,
)
from . import torch_tools as formula

right, _ = builders("torch")
ROWS = normal(8, 96)
HEADS = (normal(1, 2, 20, 16),) * 3
LOGITS, LABELS = normal(8, 200, scale=3), indices(8, high=200)
WIDE_RANGE = FLOAT32 + BFLOAT16


def own(name, op, *inputs, **options):
    return right(name, op, op, *inputs, gives_reference=False, **options)


def softmax(x):
    return x.softmax(-1)


def layer_norm(x, w, b):
    return functional.layer_norm(x, w.shape, w, b)


def rms_norm(x, w):
    return functional.rms_norm(x, w.shape, w, eps=1e-5)


ELEMENTWISE = [
    *own("exp", torch.exp, normal(700, scale=2)),
    *own("log", torch.log, log_uniform(700, low=1e-3, high=1e4)),
    *own("log1p_small", torch.log1p, normal(700, scale=1e-3)),
    *own("expm1", torch.expm1, normal(700, scale=0.1)),
    *own("tanh", torch.tanh, normal(700, scale=2)),
    *own("sigmoid", torch.sigmoid, normal(700, scale=3)),
    *own("sin_large_angles", torch.sin, uniform(700, low=-3000, high=3000)),
    *own("tan", torch.tan, uniform(700, low=-1.5, high=1.5)),
    *own("erf", torch.erf, ROWS),
    *own("rsqrt", torch.rsqrt, log_uniform(700, low=1e-2, high=1e3)),
    *own("softplus", functional.softplus, normal(700, scale=10)),
    *own("mish", functional.mish, normal(700, scale=2)),
    *own("pow", torch.pow, uniform(500, low=0.2, high=3), normal(500)),
    *own("divide_broadcast", torch.div, ROWS, uniform(96, low=0.1, high=2)),
    *own("atan2", torch.atan2, normal(500), normal(500)),
    *own("remainder", torch.remainder, normal(500, scale=9), normal(500, mean=4, scale=0.5), checks=OUTPUT),
    *own("multiply_heavy_tails", torch.mul, heavy_tailed(500, limit=200), heavy_tailed(500, limit=200)),
    *own("where", torch.where, flags(8, 96), ROWS, normal(96)),
    *own("add_correctly_rounded", torch.add, ROWS, ROWS, checks=OUTPUT, max_ulp=0.5),
    *own("exp_within_an_ulp", torch.exp, normal(700, scale=2), checks=OUTPUT, dtypes=HALF, max_ulp=1),
    *own("exp_overflowing", torch.exp, uniform(700, low=-120, high=120), checks=OUTPUT),
    *own("relu_with_nan", torch.relu, sprinkled(ROWS, np.nan), checks=OUTPUT),
    *right("gelu", functional.gelu, formula.gelu, normal(700, scale=2)),
    *right("silu", functional.silu, formula.silu, normal(700, scale=3)),
]

REDUCTIONS = [
    *own("sum_long", torch.sum, normal(100_000)),
    *own("mean_long_one_sign", torch.mean, uniform(4, 8192), attrs={"dim": -1}),
    *own("sum_columns", torch.sum, normal(2048, 5), attrs={"dim": 0}),
    *own("sum_heavy_tails", torch.sum, heavy_tailed(8, 200), attrs={"dim": -1}),
    *own("dot", torch.dot, normal(4096), normal(4096)),
    *own("cumsum", torch.cumsum, normal(2, 512), attrs={"dim": -1}),
    *own("cumprod", torch.cumprod, normal(8, 24, mean=1, scale=0.1), attrs={"dim": -1}),
    *own("logcumsumexp", torch.logcumsumexp, normal(4, 48), attrs={"dim": -1}, dtypes=FLOAT32),
    *own("logsumexp", torch.logsumexp, ROWS, attrs={"dim": -1}),
    *own("var_mean_offset", torch.var_mean, normal(8, 96, mean=20), attrs={"dim": -1}),
    *own("vector_norm", torch.linalg.vector_norm, ROWS, attrs={"dim": -1}),
    *right("softmax", softmax, formula.softmax, normal(8, 96, scale=2)),
    *right("softmax_wide", softmax, formula.softmax, normal(2, 8192)),
    *right("softmax_peaked", softmax, formula.softmax, normal(16, 64, scale=10)),
    *right("softmax_masked", softmax, formula.softmax, sprinkled(ROWS, -np.inf, 0.4)),
    *own("log_softmax", torch.log_softmax, LOGITS, attrs={"dim": -1}),
]

TIES = [
    *own("relu_at_zeros", torch.relu, whole(8, 33), at_kinks=True),
    *own("abs_at_zeros", torch.abs, whole(8, 33), at_kinks=True),
    *own("amax_ties", torch.amax, whole(8, 33), attrs={"dim": -1}, at_kinks=True),
    *own("max_picks_one_tie", lambda x: x.max(-1).values, whole(8, 33), at_kinks=True),
    *own("maximum_ties", torch.maximum, whole(8, 33), whole(8, 33), at_kinks=True),
    *own("clamp_at_bounds", torch.clamp, whole(8, 33), attrs={"min": -1, "max": 1}, at_kinks=True),
    *own("prod_with_zeros", torch.prod, whole(24, 4), attrs={"dim": -1}),
    *own("sort", lambda x: x.sort(dim=-1, stable=True).values, normal(4, 64), at_kinks=True),
    *own("max_pool", functional.max_pool2d, normal(2, 3, 10, 10), attrs={"kernel_size": 2}, at_kinks=True),
    *own("max_with_indices", lambda x: tuple(x.max(-1)), ROWS, checks=OUTPUT),
]

NORMS = [
    *right("layer_norm", layer_norm, formula.layer_norm, ROWS, gains(96), normal(96)),
    *right("layer_norm_narrow", layer_norm, formula.layer_norm, normal(64, 4), gains(4), normal(4)),
    *right(
        "layer_norm_offset", layer_norm, formula.layer_norm, normal(8, 96, mean=30), gains(96), normal(96)
    ),
    *right("layer_norm_outliers", layer_norm, formula.layer_norm, heavy_tailed(8, 96), gains(96), normal(96)),
    *right("rms_norm_small", rms_norm, formula.rms_norm, normal(8, 96, scale=1e-3), gains(96)),
    *right(
        "rms_norm_huge", rms_norm, formula.rms_norm, normal(8, 96, scale=1e9), gains(96), dtypes=WIDE_RANGE
    ),
    *own(
        "group_norm", lambda x, w, b: functional.group_norm(x, 2, w, b), normal(2, 6, 40), gains(6), normal(6)
    ),
    *own(
        "batch_norm",
        lambda x, w, b: functional.batch_norm(x, None, None, w, b, training=True),
        normal(8, 6, 16),
        gains(6),
        normal(6),
    ),
    *own("normalize", functional.normalize, ROWS),
    *own("cosine_similarity", functional.cosine_similarity, ROWS, ROWS),
]

LOSSES = [
    *right(
        "cross_entropy",
        lambda x, labels: functional.cross_entropy(x, labels.long()),
        lambda x, labels: formula.cross_entropy(x, labels).mean(),
        LOGITS,
        LABELS,
    ),
    *own(
        "cross_entropy_smoothed",
        lambda x, labels: functional.cross_entropy(x, labels.long(), label_smoothing=0.1, reduction="none"),
        LOGITS,
        LABELS,
    ),
    *own(
        "bce_with_logits", functional.binary_cross_entropy_with_logits, normal(8, 64, scale=3), uniform(8, 64)
    ),
    *own("mse_loss", functional.mse_loss, ROWS, ROWS),
    *own("huber_loss", functional.huber_loss, ROWS, ROWS, attrs={"reduction": "none"}),
    *own(
        "kl_div",
        lambda x, y: functional.kl_div(x.log_softmax(-1), y.softmax(-1), reduction="batchmean"),
        normal(8, 40),
        normal(8, 40),
    ),
]

PRODUCTS = [
    *own("matmul", torch.matmul, normal(12, 48), normal(48, 20)),
    *own("matmul_long", torch.matmul, normal(4, 4096), normal(4096, 4)),
    *own(
        "matmul_tiny", torch.matmul, normal(8, 32, scale=1e-12), normal(32, 8, scale=1e-12), dtypes=WIDE_RANGE
    ),
    *own(
        "matmul_huge", torch.matmul, normal(8, 32, scale=1e12), normal(32, 8, scale=1e12), dtypes=WIDE_RANGE
    ),
    *own("linear", functional.linear, normal(12, 32), weights(32, 32), normal(32)),
    *own(
        "conv2d",
        functional.conv2d,
        normal(2, 4, 8, 8),
        normal(6, 4, 3, 3, scale=0.2),
        normal(6),
        attrs={"padding": 1},
        tf32_on_gpu=True,
    ),
    *own(
        "conv1d_depthwise",
        functional.conv1d,
        normal(2, 6, 40),
        normal(6, 1, 4),
        attrs={"groups": 6},
        tf32_on_gpu=True,
    ),
    *own(
        "solve",
        lambda a, b: torch.linalg.solve(a @ a.T + a.new_ones(8).diag(), b),
        normal(8, 8),
        normal(8, 3),
        dtypes=FLOAT32,
    ),
    *right("sdpa", functional.scaled_dot_product_attention, formula.attention, *HEADS, aligned_on_gpu=True),
    *right(
        "sdpa_causal",
        lambda q, k, v: functional.scaled_dot_product_attention(q, k, v, is_causal=True),
        formula.causal_attention,
        *HEADS,
        aligned_on_gpu=True,
    ),
]

MOVES = [
    *own("embedding", functional.embedding, indices(40, high=12), normal(12, 16)),
    *own("gather", lambda x, index: x.gather(1, index.long()), normal(8, 20), indices(8, 30, high=20)),
    *own("avg_pool", functional.avg_pool2d, normal(2, 3, 9, 9), attrs={"kernel_size": 3, "stride": 2}),
    *own(
        "upsample", functional.interpolate, normal(1, 2, 7, 7), attrs={"scale_factor": 2, "mode": "bilinear"}
    ),
    *own("pad_with_infinity", lambda x: functional.pad(x, (1, 2), value=-math.inf), ROWS, checks=OUTPUT),
]

COMPLEX = [
    *own("complex_multiply", torch.mul, complex_normal(200), complex_normal(200), dtypes=("complex64",)),
    *own("complex_matmul", torch.matmul, complex_normal(6, 20), complex_normal(20, 7), dtypes=("complex64",)),
    *own("complex_abs", torch.abs, complex_normal(200), dtypes=("complex64",), out_dtype="float32"),
    *own("fft", torch.fft.fft, complex_normal(2, 100), dtypes=("complex64",)),
    *own("rfft", torch.fft.rfft, normal(2, 128), dtypes=FLOAT32, out_dtype="complex64"),
]

CASES = ELEMENTWISE + REDUCTIONS + TIES + NORMS + LOSSES + PRODUCTS + MOVES + COMPLEX
