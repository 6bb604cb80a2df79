"""Normalisation layers."""

import torch
from torch.nn import functional

from ..corpus import HALF
from ..first.torch_tools import fused, row_mean, row_sum, widen
from ..makers import gains, normal, uniform
from .torch_tools import family, hand_written, rounded

EPS = 1e-6


def unit_rms(x):
    return x / (row_mean(x**2) + EPS).sqrt()


def layer_norm(x, w, b):
    return unit_rms(x - row_mean(x)) * w + b


def rms_forward(kept, x, w, offset=0):
    kept.scale = (row_mean(x * x) + EPS).rsqrt()
    return rounded(x * kept.scale, kept.dtype) * (w + offset)


def rms_backward(kept, grad, x, w, offset=0, keeps_offset=True, accumulates=True):
    """Each program takes four rows and leaves one partial sum for the weight."""
    unit = x * kept.scale
    scaled = grad * (w + offset if keeps_offset else w)
    terms = (grad * rounded(unit, kept.dtype)).split(4)
    partial_sums = torch.stack([rows.sum(0) if accumulates else rows[-1] for rows in terms])
    return kept.scale * (scaled - unit * row_mean(scaled * unit)), partial_sums.sum(0)


rms_kernel = hand_written(rms_forward, rms_backward)


def merged_layer_norm(x, w, b, counts_padding=False):
    """The moments of blocks of 128, merged pairwise."""
    count, mean, squares = 0, 0, 0
    for block in x.split(128, -1):
        size, centre = block.shape[-1], row_mean(block)
        gap, total = centre - mean, count + size
        squares = squares + row_sum((block - centre) ** 2) + gap**2 * (count * size / total)
        mean, count = mean + gap * (size / total), total
    if counts_padding:
        count += -count % 128
    return (x - mean) * (squares / count + EPS).rsqrt() * w + b


def layer_forward(kept, x, w, b):
    variance, kept.mean = torch.var_mean(x, -1, correction=0, keepdim=True)
    kept.scale = (variance + EPS).rsqrt()
    return (x - kept.mean) * kept.scale * w + b


def layer_gradients(grad, unit, scale, w):
    scaled = grad * w
    dx = scale * (scaled - row_mean(scaled) - unit * row_mean(scaled * unit))
    return dx, (grad * unit).sum(0), grad.sum(0)


def layer_backward(kept, grad, x, w, b, narrow_mean=False):
    mean = rounded(kept.mean, kept.dtype) if narrow_mean else kept.mean
    return layer_gradients(grad, (x - mean) * kept.scale, kept.scale, w)


def layer_backward_from_output(kept, grad, x, w, b):
    divisor = torch.copysign(w.abs().clamp(min=EPS), w)
    return layer_gradients(grad, (kept.y - b) / divisor, kept.scale, w)


def gated_norm(x, gate, w):
    return torch.cat([unit_rms(part) for part in (x * gate * gate.sigmoid()).chunk(4, -1)], -1) * w


def gated_norm_kernel(x, gate, w, gate_first=True):
    gate = functional.silu(gate)
    groups = (x * gate if gate_first else x).unflatten(-1, (4, -1))
    y = (groups * (row_mean(groups * groups) + EPS).rsqrt()).flatten(-2) * w
    return y if gate_first else y * gate


def l2_forward(kept, x):
    kept.scale = (row_sum(x * x) + EPS).rsqrt()
    return x * kept.scale


def l2_backward(kept, grad, x):
    return (kept.scale * (grad - kept.y * row_sum(grad * kept.y)),)


def post_norm_residual(stream, branch, w):
    wide = widen(branch)
    return stream + (wide * (row_mean(wide * wide) + EPS).rsqrt() * (1 + widen(w))).to(stream.dtype)


def dynamic_tanh(x, rate, w, b):
    return w * torch.tanh(rate * x) + b


RMS = family(rms_kernel, lambda x, w: unit_rms(x) * w, normal(30, 192, scale=3), gains(192))
OFFSET_RMS = family(
    lambda x, w, **fault: rms_kernel(x, w, offset=1, **fault),
    lambda x, w: unit_rms(x) * (1 + w),
    normal(12, 96),
    normal(96, scale=0.3),
)
MERGED = family(fused(merged_layer_norm), layer_norm, normal(4, 3000, mean=2), gains(3000), normal(3000))
LAYER = family(
    hand_written(layer_forward, layer_backward), layer_norm, normal(24, 128, mean=20), gains(128), normal(128)
)
GATED = family(fused(gated_norm_kernel), gated_norm, normal(10, 128), normal(10, 128), gains(128))

RIGHT = [
    *RMS.right("rms_norm_saved_scale_partial_sums"),
    *MERGED.right("layer_norm_merged_blocks"),
    *GATED.right("gated_group_rms_norm"),
    *family(
        hand_written(layer_forward, layer_backward_from_output),
        layer_norm,
        normal(24, 160, scale=2, mean=0.5),
        uniform(160, low=0.6, high=1.4),
        normal(160, scale=0.1),
    ).right("layer_norm_backward_from_output"),
    *family(
        hand_written(l2_forward, l2_backward), lambda x: x / (row_sum(x**2) + EPS).sqrt(), normal(4, 20, 32)
    ).right("key_l2_norm_from_output"),
    *family(
        post_norm_residual,
        lambda stream, branch, w: stream + unit_rms(branch) * (1 + w),
        normal(12, 96, scale=2),
        normal(12, 96, scale=40),
        normal(96, scale=0.3),
    ).right("post_norm_residual_unfused"),
    *family(
        dynamic_tanh,
        lambda x, rate, w, b: w * (2 * (2 * rate * x).sigmoid() - 1) + b,
        normal(24, 64, scale=2),
        uniform(1, low=0.4, high=0.8),
        gains(64),
        normal(64, scale=0.1),
    ).right("dynamic_tanh_unfused"),
]

PLAIN = [
    GATED.wrong_output("gated_norm_gates_after_normalising", {"gate_first": False}),
    OFFSET_RMS.wrong_grad("offset_rms_norm_backward_forgets_the_one", {"keeps_offset": False}),
    RMS.wrong_grad("rms_norm_weight_partial_sum_overwritten", {"accumulates": False}),
]

SUBTLE = [
    MERGED.on(normal(6, 1000), gains(1000), normal(1000, scale=0.1)).wrong_output(
        "layer_norm_variance_over_padded_width", {"counts_padding": True}
    ),
    LAYER.wrong_grad("layer_norm_mean_saved_in_half", {"narrow_mean": True}, dtypes=HALF),
]

CASES = RIGHT + PLAIN + SUBTLE
