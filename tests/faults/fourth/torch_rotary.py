"""Scaled and partial rotary embeddings in PyTorch."""

import math

import numpy as np
import torch

from ..corpus import FLOAT16, FLOAT32
from ..first.torch_tools import fused, rotate, widen
from ..makers import indices, normal
from .inputs import float32, rotary_table
from .torch_tools import faulty, faulty_backward, right, steps, wide, with_backward

BASE = 1e4
STRETCH = 4
TRAINED_LENGTH = 256
SHORT = (normal(3, 20, 32), indices(20, high=48))
LONG = (normal(3, 20, 32), indices(20, high=400))
TABLES = (normal(3, 18, 40), float32(rotary_table(np.cos, 18, 8)), float32(rotary_table(np.sin, 18, 8)))


def turned_reference(x, positions, rates):
    angles = positions[:, None] * x.new_tensor(rates)
    first, second = x.chunk(2, -1)
    return torch.cat(
        [first * angles.cos() - second * angles.sin(), first * angles.sin() + second * angles.cos()], -1
    )


def plain_rates(x):
    pairs = x.shape[-1] // 2
    return 1 / BASE ** (steps(pairs, x).to(widen(x).dtype) / pairs)


def ramp_ends(pairs):
    """The pairs that turn 32 times and once over the trained length."""
    low, high = (pairs * math.log(TRAINED_LENGTH / (2 * math.pi * turns), BASE) for turns in (32, 1))
    return max(math.floor(low), 0), math.ceil(high)


def yarn_reference(x, positions):
    pairs = x.shape[-1] // 2
    divisors = np.interp(range(pairs), ramp_ends(pairs), (1, 1 / STRETCH))
    rates = [BASE ** (-pair / pairs) * float(divisors[pair]) for pair in range(pairs)]
    return turned_reference(x, positions, rates) * (1 + math.log(STRETCH) / 10)


@fused
def yarn(x, positions, magnitude=None):
    rates = plain_rates(x)
    low, high = ramp_ends(len(rates))
    ramp = ((steps(len(rates), x).to(x.dtype) - low) / (high - low)).clamp(0, 1)
    rates = rates * (1 - ramp) + rates / STRETCH * ramp
    return rotate(x, positions[:, None] * rates) * (magnitude or 0.1 * math.log(STRETCH) + 1)


def banded_reference(x, positions):
    pairs, rates = x.shape[-1] // 2, []
    for pair in range(pairs):
        rate = BASE ** (-pair / pairs)
        kept = min(max((TRAINED_LENGTH * rate / (2 * math.pi) - 1) / 3, 0), 1)
        rates.append(kept * rate + (1 - kept) * rate / STRETCH)
    return turned_reference(x, positions, rates)


def banded(x, positions, blends=True):
    """Long waves are stretched and short ones kept. Only the angles are computed in float32."""
    rates = plain_rates(x)
    waves = 2 * math.pi / rates
    scaled = torch.where(waves > TRAINED_LENGTH, rates / STRETCH, rates)
    if blends:
        smooth = (TRAINED_LENGTH / waves - 1) / (4 - 1)
        is_middle = (waves >= TRAINED_LENGTH / 4) & (waves <= TRAINED_LENGTH)
        scaled = torch.where(is_middle, (1 - smooth) * rates / STRETCH + smooth * rates, scaled)
    return rotate(x, positions[:, None] * scaled)


def partial_reference(x, cos, sin):
    columns = list(x.unbind(-1))
    for pair in range(cos.shape[-1]):
        even, odd = x[..., 2 * pair], x[..., 2 * pair + 1]
        columns[2 * pair] = even * cos[:, pair] - odd * sin[:, pair]
        columns[2 * pair + 1] = even * sin[:, pair] + odd * cos[:, pair]
    return torch.stack(columns, -1)


def pairs_and_rest(x, pairs):
    return x[..., : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2], x[..., 2 * pairs :]


def turn_pairs(x, cos, sin, rest_share=1):
    even, odd, rest = pairs_and_rest(x, cos.shape[-1])
    turned = torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)
    return torch.cat([turned, rest * rest_share], -1)


@wide
def partial_backward(grad, y, x, cos, sin, rest_share=1):
    even, odd, _ = pairs_and_rest(x, cos.shape[-1])
    even_grad, odd_grad, _ = pairs_and_rest(grad, cos.shape[-1])
    return (
        turn_pairs(grad, cos, -sin, rest_share),
        (even_grad * even + odd_grad * odd).sum(0),
        (odd_grad * even - even_grad * odd).sum(0),
    )


partial_rotary = with_backward(fused(turn_pairs), partial_backward)

RIGHT = [
    *right("yarn_rotary", yarn, yarn_reference, *SHORT),
    *right("unfused_banded_rotary", banded, banded_reference, *LONG),
    *right("partial_interleaved_rotary", partial_rotary, partial_reference, *TABLES),
]

WRONG = [
    *faulty("banded_rotary_middle_not_blended", banded, {"blends": False}, banded_reference, *LONG),
    *faulty_backward(
        "partial_rotary_rest_has_no_gradient", partial_rotary, {"rest_share": 0}, partial_reference, *TABLES
    ),
]

SUBTLE = [
    *faulty(
        "yarn_magnitude_to_three_digits",
        yarn,
        {"magnitude": 1.14},
        yarn_reference,
        *SHORT,
        dtypes=FLOAT32 + FLOAT16,
    ),
]

CASES = RIGHT + WRONG + SUBTLE
