"""Norms in PyTorch, fused with a residual, a gate or a rotation."""

import numpy as np
import torch
from torch.nn import functional

from ..corpus import BFLOAT16, FLOAT16, FLOAT32, HALF
from ..first.torch_tools import fused, inverse_rms, row_mean, row_sum, widen
from ..makers import flags, gains, normal, uniform
from ..second.inputs import outlier_channel
from .inputs import float32, rotary_table
from .torch_tools import faulty, faulty_backward, right, rounded, silu_slope, truncated, wide, with_backward

EPS = 1e-6
KEEP = 0.9
GROUP = 32
STREAM = (normal(12, 160), float32(normal(12, 160, scale=3)), gains(160))
DROPPED = (normal(10, 96), outlier_channel(10, 96, 25), gains(96), normal(96), flags(10, 96, share=KEEP))
HEADS = (normal(12, 4, 32, scale=2), gains(32), rotary_table(np.cos, 12, 16), rotary_table(np.sin, 12, 16))
GATED = (normal(10, 4 * GROUP), normal(10, 4 * GROUP, scale=1.5), gains(4 * GROUP))
SQUASHED = (normal(40, 64, scale=2), uniform(1, low=0.4, high=0.8), gains(64), normal(64, scale=0.1))
KEYS = normal(20, 3, 48, scale=0.7)


def unit_rms(x):
    return x / (x.square().mean(-1, keepdim=True) + EPS).sqrt()


def add_norm_reference(x, residual, w):
    return unit_rms(x + residual) * w, x + residual


def add_norm_forward(x, residual, w, sum_as_input=False):
    total = widen(x) + widen(residual)
    if sum_as_input:
        total = rounded(total, x.dtype)
    return (total * inverse_rms(total, EPS) * w).to(x.dtype), total


@wide
def add_norm_backward(grad, stream_grad, y, total, x, residual, w, stream_share=1, saved_as=None):
    scale = rounded(inverse_rms(total, EPS), saved_as or total.dtype)
    unit, scaled = total * scale, grad * w
    dx = scale * (scaled - unit * row_mean(scaled * unit)) + stream_share * stream_grad
    return dx, dx.clone(), (grad * unit).sum(0)


def dropout_norm_reference(x, residual, w, b, is_kept):
    total = torch.where(is_kept, x / KEEP, 0) + residual
    return unit_rms(total - total.mean(-1, keepdim=True)) * w + b, total


@fused
def dropout_norm_forward(x, residual, w, b, is_kept):
    total = x * is_kept * (1 / KEEP) + residual
    return functional.layer_norm(total, w.shape, w, b, EPS), total


@wide
def dropout_norm_backward(grad, stream_grad, y, total, x, residual, w, b, is_kept):
    """The sum is not computed again: the rounded one that the forward returned stands for it."""
    centred = total - row_mean(total)
    scale = inverse_rms(centred, EPS)
    unit, scaled = centred * scale, grad * w
    slope = scale * (scaled - row_mean(scaled) - unit * row_mean(scaled * unit)) + stream_grad
    return slope * is_kept / KEEP, slope, (grad * unit).sum(0), grad.sum(0), None


def head_norm_reference(q, w, cos, sin):
    first, second = (unit_rms(q) * w).chunk(2, -1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


def head_norm(q, w, cos, sin, axes=(-1,)):
    x = widen(q)
    x = w * (x * (x.pow(2).mean(axes, keepdim=True) + EPS).rsqrt()).to(q.dtype)
    half = x.shape[-1] // 2
    turned = torch.cat([-x[..., half:], x[..., :half]], -1)
    return x * torch.cat([cos, cos], -1)[:, None] + turned * torch.cat([sin, sin], -1)[:, None]


def gated_norm_reference(x, gate, w):
    return torch.cat([unit_rms(part) for part in (x * gate / (1 + (-gate).exp())).split(GROUP, -1)], -1) * w


def grouped(x):
    return x.unflatten(-1, (-1, GROUP))


@fused
def gated_norm_forward(x, gate, w, gate_first=True):
    before, after = (functional.silu(gate), 1) if gate_first else (1, functional.silu(gate))
    groups = grouped(x * before)
    return (groups * inverse_rms(groups, EPS)).flatten(-2) * w * after


@wide
def gated_norm_backward(grad, y, x, gate, w, count=GROUP):
    groups, scaled = grouped(x * functional.silu(gate)), grouped(grad * w)
    scale = inverse_rms(groups, EPS)
    unit = groups * scale
    slope = (scale * (scaled - unit * row_sum(scaled * unit) / count)).flatten(-2)
    return slope * functional.silu(gate), slope * x * silu_slope(gate), (grad * unit.flatten(-2)).sum(0)


def dynamic_tanh_reference(x, rate, w, b):
    return w * (rate * x).tanh() + b


@fused
def dynamic_tanh_forward(x, rate, w, b):
    return torch.addcmul(b, w, (x * rate).tanh())


@wide
def dynamic_tanh_backward(grad, y, x, rate, w, b, blocks=slice(None)):
    squashed = (x * rate).tanh()
    slope = grad * w * (1 - squashed * squashed)
    partial_sums = torch.stack([block.sum() for block in (slope * x).split(16)])
    return slope * rate, partial_sums[blocks].sum(0, keepdim=True), (grad * squashed).sum(0), grad.sum(0)


def key_norm_reference(k):
    return k / (k.square().sum(-1, keepdim=True) + EPS).sqrt()


@fused
def key_norm_forward(k):
    return k * (row_sum(k * k) + EPS).rsqrt()


@wide
def key_norm_backward(grad, y, k, kept_bits=None):
    dk = (grad - y * row_sum(grad * y)) * (row_sum(k * k) + EPS).rsqrt()
    return truncated(dk, kept_bits) if kept_bits else dk


add_norm = with_backward(add_norm_forward, add_norm_backward)
dropout_norm = with_backward(dropout_norm_forward, dropout_norm_backward)
gated_norm = with_backward(gated_norm_forward, gated_norm_backward)
dynamic_tanh = with_backward(dynamic_tanh_forward, dynamic_tanh_backward)
key_norm = with_backward(key_norm_forward, key_norm_backward)

RIGHT = [
    *right("add_rms_norm_float32_stream", add_norm, add_norm_reference, *STREAM),
    *right("dropout_add_layer_norm_from_rounded_sum", dropout_norm, dropout_norm_reference, *DROPPED),
    *right("unfused_qk_norm_and_rotary", head_norm, head_norm_reference, *HEADS),
    *right("gated_group_rms_norm", gated_norm, gated_norm_reference, *GATED),
    *right("dynamic_tanh", dynamic_tanh, dynamic_tanh_reference, *SQUASHED),
    *right("key_l2_norm_from_output", key_norm, key_norm_reference, KEYS),
]

WRONG = [
    *faulty("qk_norm_spans_all_heads", head_norm, {"axes": (-2, -1)}, head_norm_reference, *HEADS),
    *faulty(
        "gate_applied_after_norm", gated_norm_forward, {"gate_first": False}, gated_norm_reference, *GATED
    ),
    *faulty_backward(
        "add_norm_stream_gradient_lost", add_norm, {"stream_share": 0}, add_norm_reference, *STREAM
    ),
    *faulty_backward(
        "dynamic_tanh_rate_from_last_block",
        dynamic_tanh,
        {"blocks": slice(-1, None)},
        dynamic_tanh_reference,
        *SQUASHED,
    ),
]

SUBTLE = [
    *faulty(
        "float32_stream_added_in_half",
        add_norm_forward,
        {"sum_as_input": True},
        add_norm_reference,
        *STREAM,
        dtypes=HALF,
    ),
    *faulty_backward(
        "add_norm_rstd_saved_in_bfloat16",
        add_norm,
        {"saved_as": torch.bfloat16},
        add_norm_reference,
        *STREAM,
        dtypes=FLOAT32 + FLOAT16,
    ),
    *faulty_backward(
        "gated_norm_projection_n_minus_1",
        gated_norm,
        {"count": GROUP - 1},
        gated_norm_reference,
        *GATED,
    ),
    *faulty_backward(
        "key_norm_gradient_truncated", key_norm, {"kept_bits": 7}, key_norm_reference, KEYS, dtypes=BFLOAT16
    ),
]

CASES = RIGHT + WRONG + SUBTLE
