"""Right model code in PyTorch: unfused, fused, and with hand-written backwards."""

import numpy as np
import torch
from torch.nn import functional

from ..corpus import GRAD, HALF, OUTPUT, builders
from ..makers import fixed_dtype, gains, indices, normal, sprinkled, uniform, weights
from . import torch_tools as formula
from .torch_tools import custom, fused, row_sum

right, _ = builders("torch")
ROWS = normal(8, 96)
HEADS = (normal(2, 20, 16),) * 3


def unfused(name, op, *inputs, **options):
    """Every step rounds to the input's dtype, and the same code in float64 is the reference."""
    return right(f"unfused_{name}", op, op, *inputs, **options)


def llama_rms_norm(x, w):
    wide = x.float()
    return w * (wide * formula.inverse_rms(wide)).to(x.dtype)


def eager_attention(q, k, v):
    logits = formula.hide_future(formula.scores(q, k))
    return logits.softmax(-1, dtype=torch.float32).to(q.dtype) @ v


def add_and_norm(x, residual, w):
    total = x + residual
    return formula.rms_norm(total, w), total


def lstm_cell(gates, cell):
    keep, forget, new, show = gates.chunk(4, -1)
    cell = forget.sigmoid() * cell + keep.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell


def adam_step(weight, grad, mean, square):
    mean, square = 0.9 * mean + 0.1 * grad, 0.999 * square + 0.001 * grad * grad
    return weight - 1e-2 * mean / (square.sqrt() + 1e-8), mean, square


def decayed_scan(decay, x):
    states = [x[:, 0]]
    for step in range(1, x.shape[1]):
        states.append(decay[:, step] * states[-1] + x[:, step])
    return torch.stack(states, 1)


def to_row_range(x):
    return x * (448 / x.abs().amax(-1, keepdim=True))


UNFUSED = [
    *unfused("gelu", formula.gelu, normal(700, scale=2)),
    *unfused("tanh_gelu", formula.tanh_gelu, normal(700, scale=2)),
    *unfused("swiglu", lambda gate, x: formula.silu(gate) * x, ROWS, ROWS),
    *unfused("softmax", formula.softmax, ROWS),
    *unfused("layer_norm", formula.layer_norm, ROWS, gains(96), normal(96)),
    *unfused("relu_of_product", lambda x, w: (x @ w).relu(), normal(16, 32), weights(32, 32)),
    *unfused(
        "relu_of_affine",
        lambda x, w, b: (x @ w + b).relu(),
        normal(32, 32),
        weights(32, 64),
        normal(64),
        at_kinks=True,
    ),
    *unfused(
        "mlp",
        lambda x, up, down: x + functional.gelu(x @ up) @ down,
        normal(8, 16),
        weights(16, 32),
        weights(32, 16),
    ),
    *unfused("causal_attention", formula.causal_attention, *HEADS),
    *unfused(
        "attention_additive_mask",
        lambda q, k, v, mask: (formula.scores(q, k) + mask).softmax(-1) @ v,
        *HEADS,
        sprinkled(normal(20, 20, scale=0.5), -np.inf, 0.5),
    ),
    *unfused("soft_cap", lambda x: 30 * (x / 30).tanh(), normal(700, scale=20)),
    *unfused("lstm_cell", lstm_cell, normal(8, 64), normal(8, 16)),
    *unfused("rotary", formula.rotary, normal(2, 24, 16)),
    *right("llama_rms_norm", llama_rms_norm, formula.rms_norm, ROWS, gains(96), takes_float64=False),
    *right("eager_attention", eager_attention, formula.causal_attention, *HEADS, takes_float64=False),
]

FUSED = [
    *right(
        "rotary_far_positions", fused(formula.rotary), formula.rotary, normal(48, 32), attrs={"start": 2000}
    ),
    *right("online_attention", fused(formula.online_attention), formula.attention, *HEADS),
    *right("add_and_norm", fused(add_and_norm), add_and_norm, ROWS, ROWS, gains(96)),
    *right("decayed_scan", fused(decayed_scan), decayed_scan, uniform(8, 24, low=0.8), normal(8, 24)),
    *right(
        "adam_step",
        fused(adam_step),
        adam_step,
        normal(300),
        normal(300, scale=0.1),
        normal(300, scale=0.1),
        uniform(300, low=1e-3, high=1e-2),
        checks=OUTPUT,
    ),
]

MIXED_DTYPES = [
    *right(
        "rms_norm_float32_weight",
        fused(formula.rms_norm),
        formula.rms_norm,
        ROWS,
        fixed_dtype(gains(96), np.float32),
        dtypes=HALF,
    ),
    *right(
        "float32_loss_of_half_logits",
        lambda x, labels: formula.cross_entropy(x.float(), labels),
        formula.cross_entropy,
        normal(8, 200, scale=3),
        indices(8, high=200),
        dtypes=HALF,
        out_dtype="float32",
        takes_float64=False,
    ),
    *right(
        "int8_weight_matmul",
        lambda x, w, scale: x @ (w.to(x.dtype) * scale),
        lambda x, w, scale: (x @ w.double()) * scale,
        normal(8, 48),
        fixed_dtype(uniform(48, 16, low=-127, high=127), np.int8),
        uniform(16, low=0.005, high=0.02),
    ),
    *right(
        "quantise_rows_e4m3",
        lambda x: to_row_range(x.float()).to(torch.float8_e4m3fn),
        to_row_range,
        ROWS,
        checks=OUTPUT,
        out_dtype="float8_e4m3fn",
    ),
    *right(
        "silu_to_e5m2",
        lambda x: formula.silu(x.float()).to(torch.float8_e5m2),
        formula.silu,
        normal(700, scale=4),
        checks=OUTPUT,
        out_dtype="float8_e5m2",
    ),
]

OWN_BACKWARD = [
    *right(
        "softmax_from_output",
        custom(formula.softmax, lambda g, y, x: y * (g - row_sum(g * y))),
        formula.softmax,
        normal(8, 96, scale=2),
        checks=GRAD,
    ),
    *right(
        "log_softmax_from_output",
        custom(lambda x: x.log_softmax(-1), lambda g, y, x: g - y.exp() * row_sum(g)),
        lambda x: x - x.logsumexp(-1, keepdim=True),
        ROWS,
        checks=GRAD,
    ),
    *right(
        "elu_from_output",
        custom(functional.elu, lambda g, y, x: g * torch.where(x > 0, 1, y + 1)),
        functional.elu,
        normal(700, scale=2),
        checks=GRAD,
        gives_reference=False,
    ),
    *right(
        "layer_norm_function",
        custom(formula.layer_norm, formula.layer_norm_backward),
        formula.layer_norm,
        ROWS,
        gains(96),
        normal(96),
    ),
    *right(
        "cross_entropy_function",
        custom(
            formula.cross_entropy,
            lambda g, y, x, labels: (g[:, None] * (x.softmax(-1) - formula.one_hot(labels, x)), None),
        ),
        formula.cross_entropy,
        normal(8, 200, scale=3),
        indices(8, high=200),
    ),
]

CASES = UNFUSED + FUSED + MIXED_DTYPES + OWN_BACKWARD
