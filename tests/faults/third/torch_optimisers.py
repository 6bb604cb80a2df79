"""Optimiser steps that return their new state."""

import math

import torch

from ..corpus import BFLOAT16, FLOAT32, OUTPUT
from ..first.torch_tools import fused
from ..makers import log_uniform, normal
from .torch_tools import family

RATE, DECAY, STEP = 3e-3, 0.1, 20


def adamw(p, grad, mean, square):
    mean, square = 0.9 * mean + 0.1 * grad, 0.99 * square + 0.01 * grad**2
    direction = mean / (1 - 0.9**STEP) / ((square / (1 - 0.99**STEP)).sqrt() + 1e-8)
    return p - RATE * (direction + DECAY * p), mean, square


def folded_adamw(p, grad, mean, square, rescales_eps=True):
    """Both bias corrections are folded into the step size, so the epsilon has to be scaled too."""
    mean, square = mean.lerp(grad, 0.1), (square * 0.99).addcmul(grad, grad, value=0.01)
    root = math.sqrt(1 - 0.99**STEP)
    divisor = square.sqrt() + (1e-8 * root if rescales_eps else 1e-8)
    return (p * (1 - RATE * DECAY)).addcdiv(mean, divisor, value=-RATE * root / (1 - 0.9**STEP)), mean, square


def adafactor(grad, rows, columns):
    rows, columns = 0.8 * rows + 0.2 * (grad**2).mean(1), 0.8 * columns + 0.2 * (grad**2).mean(0)
    update = grad / (torch.outer(rows, columns) / rows.mean()).sqrt()
    return update / (update**2).mean().sqrt().clamp(min=1), rows, columns


def factored_adafactor(grad, rows, columns, clips_by_rms=True):
    squares = grad * grad
    rows, columns = rows.lerp(squares.mean(1), 0.2), columns.lerp(squares.mean(0), 0.2)
    update = grad * (rows / rows.mean()).rsqrt()[:, None] * columns.rsqrt()
    size = update.norm() / math.sqrt(update.numel() if clips_by_rms else len(update))
    return update / size.clamp(min=1), rows, columns


ADAMW = family(
    fused(folded_adamw),
    adamw,
    normal(3000, scale=0.02),
    normal(3000, scale=0.05),
    normal(3000, scale=0.02),
    log_uniform(3000, low=1e-4, high=1e-2),
)
ADAFACTOR = family(
    fused(factored_adafactor),
    adafactor,
    normal(40, 56, scale=0.1),
    log_uniform(40, low=1e-3, high=1e-2),
    log_uniform(56, low=1e-3, high=1e-2),
)

RIGHT = [
    *ADAMW.right("adamw_folded_corrections", checks=OUTPUT),
    *ADAFACTOR.right("adafactor_update", checks=OUTPUT),
]

PLAIN = [ADAFACTOR.wrong_output("adafactor_rms_divides_by_row_count", {"clips_by_rms": False})]

SUBTLE = [
    ADAMW.on(
        normal(3000, scale=1e-3),
        normal(3000, scale=1e-6),
        normal(3000, scale=5e-7),
        log_uniform(3000, low=1e-13, high=1e-11),
    ).wrong_output("adamw_eps_before_bias_correction", {"rescales_eps": False}, dtypes=FLOAT32 + BFLOAT16)
]

CASES = RIGHT + PLAIN + SUBTLE
