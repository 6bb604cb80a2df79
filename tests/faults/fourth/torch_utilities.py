"""What surrounds a model, in PyTorch: block quantisation, an optimiser step and a sampling filter."""

import math

import numpy as np
import torch

from ..corpus import OUTPUT
from ..first.torch_tools import fused, row_sum, softmax, widen
from ..makers import fixed_dtype, indices, normal, uniform
from ..second.inputs import outlier_channel, ranked
from .inputs import float32
from .torch_tools import faulty, right, steps, truncated

BLOCK = 32
E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
RATE, FIRST, SECOND, EPS, DECAY, STEP = 1e-3, 0.9, 0.999, 1e-6, 0.1, 20
ACTIVATIONS = outlier_channel(12, 4 * BLOCK, size=40)
FOUR_BIT = (
    normal(6, 4 * BLOCK),
    fixed_dtype(indices(20, 2 * BLOCK, high=256), np.uint8),
    lambda rng: rng.integers(120, 126, (20, 4), dtype=np.uint8),
)
YOUNG_WEIGHTS = (
    normal(900, scale=4e-4),
    normal(900, scale=4e-4),
    float32(normal(900, scale=3e-4)),
    float32(uniform(900, low=1e-9, high=6e-9)),
)
NEXT_TOKEN = ranked(8, 96, gap=0.15)


def block_codes_reference(x):
    return torch.cat([448 * block / block.abs().amax(-1, keepdim=True) for block in x.split(BLOCK, -1)], -1)


def block_codes(x, kept_bits=None):
    blocks = widen(x).unflatten(-1, (-1, BLOCK))
    scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
    codes = (blocks / scales).clamp(-448, 448).flatten(-2)
    return (truncated(codes, kept_bits) if kept_bits else codes).to(torch.float8_e4m3fn)


def four_bit_reference(x, packed, exponents):
    """A byte holds two E2M1 values, the earlier in its low half, and a block shares a power of two."""
    columns = steps(x.shape[-1], x)
    codes = packed.long()[:, columns // 2] // 16 ** (columns % 2) % 16
    fraction, power = (codes % 2).to(x.dtype) / 2, (codes // 2 % 4).to(x.dtype)
    values = torch.where(power == 0, fraction, (1 + fraction) * 2 ** (power - 1)) * (1 - 2 * (codes // 8))
    return x @ (values * 2 ** (exponents.to(x.dtype) - 127)[:, columns // BLOCK]).T


def four_bit(x, packed, exponents, shifts=(0, 4)):
    table = x.new_tensor([*E2M1, *(-value for value in E2M1)])
    codes = torch.stack([(packed >> shift) & 15 for shift in shifts], -1).flatten(-2)
    scales = (exponents.float() - 127).exp2().to(x.dtype)
    return x @ (table[codes.long()] * scales.repeat_interleave(BLOCK, -1)).T


def adamw_reference(w, grad, mean, square):
    mean, square = FIRST * mean + (1 - FIRST) * grad, SECOND * square + (1 - SECOND) * grad**2
    update = mean / (1 - FIRST**STEP) / ((square / (1 - SECOND**STEP)).sqrt() + EPS)
    return w - RATE * (update + DECAY * w), mean, square


def adamw(w, grad, mean, square, eps_before_correction=False):
    grad = widen(grad)
    mean, square = mean + (1 - FIRST) * (grad - mean), (square * SECOND).addcmul(grad, grad, value=1 - SECOND)
    correction = math.sqrt(1 - SECOND**STEP)
    root = (square.sqrt() + EPS) / correction if eps_before_correction else square.sqrt() / correction + EPS
    moved = (widen(w) * (1 - RATE * DECAY)).addcdiv(mean, root, value=-RATE / (1 - FIRST**STEP))
    return moved.to(w.dtype), mean, square


def nucleus_reference(logits):
    shares = softmax(logits / 0.8)
    mass_above = (shares[:, None] * (logits[:, None] > logits[..., None])).sum(-1)
    kept = shares * (mass_above < 0.98)
    return kept / row_sum(kept)


@fused
def nucleus(logits, keeps_crossing=True):
    ordered, order = (logits * 1.25).sort(descending=True)
    shares = ordered.softmax(-1)
    mass = shares.cumsum(-1) - shares * keeps_crossing
    return torch.zeros_like(logits).scatter(
        1, order, ordered.masked_fill(mass >= 0.98, -math.inf).softmax(-1)
    )


TO_FLOAT8 = {"checks": OUTPUT, "out_dtype": "float8_e4m3fn", "takes_float64": False}

RIGHT = [
    *right("block_quantise_e4m3", block_codes, block_codes_reference, ACTIVATIONS, **TO_FLOAT8),
    *right("mxfp4_weight_matmul", four_bit, four_bit_reference, *FOUR_BIT),
    *right("adamw_float32_moments", adamw, adamw_reference, *YOUNG_WEIGHTS, checks=OUTPUT),
    *right("nucleus_filter", nucleus, nucleus_reference, NEXT_TOKEN, checks=OUTPUT),
]

WRONG = [
    *faulty("mxfp4_nibbles_swapped", four_bit, {"shifts": (4, 0)}, four_bit_reference, *FOUR_BIT),
]

SUBTLE = [
    *faulty(
        "block_codes_truncated",
        block_codes,
        {"kept_bits": 3},
        block_codes_reference,
        ACTIVATIONS,
        **TO_FLOAT8,
    ),
    *faulty(
        "adamw_eps_before_bias_correction",
        adamw,
        {"eps_before_correction": True},
        adamw_reference,
        *YOUNG_WEIGHTS,
    ),
    *faulty(
        "nucleus_drops_the_crossing_token", nucleus, {"keeps_crossing": False}, nucleus_reference, NEXT_TOKEN
    ),
]

CASES = RIGHT + WRONG + SUBTLE
