"""Products with quantised weights."""

import numpy as np
import torch

from ..first.torch_tools import fused
from ..makers import log_uniform, normal, uniform
from .inputs import codes
from .torch_tools import family, steps

E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def decoded_product(x, scales, packed):
    """Two four-bit floats in each byte, the low half first, and one scale for each 32."""
    number = packed.long()
    bits = torch.stack([number % 16, number // 16], -1).flatten(-2)
    sign, exponent, fraction = (field.to(x.dtype) for field in (bits // 8, bits // 2 % 4, bits % 2))
    size = torch.where(exponent > 0, 2 ** (exponent - 1) * (1 + fraction / 2), fraction / 2)
    return x @ ((1 - 2 * sign) * size * scales[:, steps(bits.shape[1], x) // 32]).T


def looked_up_product(x, scales, packed, low_first=True):
    table = torch.tensor([*E2M1, *(-size for size in E2M1)], dtype=x.dtype, device=x.device)
    halves = (packed & 15, packed >> 4) if low_first else (packed >> 4, packed & 15)
    blocks = table[torch.stack(halves, -1).long()].reshape(*scales.shape, 32)
    return x @ (blocks * scales[..., None]).flatten(1).T


def dequantised_product(row_peaks, column_peaks, bias, a, b):
    return (a * (row_peaks / 127)) @ (b * (column_peaks / 127)) + bias


def integer_product(row_peaks, column_peaks, bias, a, b, levels=127):
    """The sums are whole numbers below 2**24, which float32 holds exactly."""
    sums = a.to(bias.dtype) @ b.to(bias.dtype)
    return sums * (row_peaks / levels) * (column_peaks / levels) + bias


FOUR_BIT = family(
    looked_up_product,
    decoded_product,
    normal(6, 256),
    log_uniform(24, 8, low=0.005, high=0.05),
    codes(24, 128, low=0, high=255, dtype=np.uint8),
)
EIGHT_BIT = family(
    fused(integer_product),
    dequantised_product,
    uniform(12, 1, low=2, high=6),
    uniform(32, low=0.05, high=0.2),
    normal(32, scale=0.1),
    codes(12, 256, low=-127, high=127, dtype=np.int8),
    codes(256, 32, low=-127, high=127, dtype=np.int8),
)

RIGHT = [*FOUR_BIT.right("four_bit_float_matmul"), *EIGHT_BIT.right("int8_matmul_scaled_epilogue")]
PLAIN = [FOUR_BIT.wrong_output("four_bit_halves_unpacked_high_first", {"low_first": False})]
SUBTLE = [EIGHT_BIT.wrong_output("int8_epilogue_divides_by_128", {"levels": 128})]

CASES = RIGHT + PLAIN + SUBTLE
