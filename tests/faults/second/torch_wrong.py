"""PyTorch kernels with one fault each, which the name gives."""

import math
from functools import partial

import torch
from torch.nn import functional

from ..corpus import BFLOAT16, FLOAT16, FLOAT32, GRAD, builders
from ..first.torch_tools import fused, hide_future, row_sum, scores, widen
from ..first.torch_wrong_backward import faulty as wrong_backward
from ..first.torch_wrong_forward import faulty as wrong_forward
from ..makers import flags, heavy_tailed, indices, normal, uniform, whole
from . import torch_formulas as formula
from .inputs import every_label, near_levels, outlier_channel, row_scaled
from .torch_right import DECODING, EXPERTS, GROUPED_HEADS, INT4, quantise_int8

_, wrong = builders("torch")


def changed(name, function, change, *inputs, **options):
    """`function` with the keywords of `change`, judged against itself without them."""
    return wrong(name, fused(partial(function, **change)), function, *inputs, **options)


def heads_tiled(q, k, v):
    return formula.windowed_attention(q, k.repeat(1, 2, 1, 1), v.repeat(1, 2, 1, 1))


def capped_after_masking(q, k, v):
    return (30 * (hide_future(scores(q, k)) / 30).tanh()).softmax(-1) @ v


def lse_of_last_block(q, k, v):
    return formula.split_key_attention(q, k, v)[0], scores(q, k[:, 32:]).logsumexp(-1)


def lse_without_gradient(q, k, v):
    y, lse = formula.split_key_attention(q, k, v)
    # Still in the graph, as the second output of an `autograd.Function` is.
    return y, lse.detach() + 0 * lse


def moving_average(x, state_dtype=None):
    state = torch.zeros_like(widen(x[0]))
    for row in widen(x):
        state = (0.998 * widen(state) + 0.002 * row).to(state_dtype or state.dtype)
    return state.to(x.dtype)


def attention_with_saved_lse(grad, y, q, k, v):
    lse = scores(q, k).logsumexp(-1, keepdim=True).bfloat16()
    shares = (scores(q, k) - lse).exp()
    slopes = shares * (grad @ v.mT - row_sum(grad * y)) / math.sqrt(q.shape[-1])
    return slopes @ k, slopes.mT @ q, shares.mT @ grad


def reflect(x):
    return functional.pad(x, (1, 1), mode="reflect")


def unit_rows_with_added_eps(grad, y, x):
    return (grad - y * row_sum(grad * y)) / (x.norm(dim=-1, keepdim=True) + 1e-6)


def third_largest(x):
    return x.topk(3).values[:, -1]


FORWARD = [
    *changed("window_one_too_wide", formula.windowed_attention, {"window": 13}, *GROUPED_HEADS),
    *wrong_forward("grouped_heads_tiled", heads_tiled, formula.windowed_attention, *GROUPED_HEADS),
    *changed("alibi_slopes_from_zero", formula.alibi_attention, {"first_head": 0}, *(normal(8, 8, 8),) * 3),
    *wrong_forward(
        "cap_applied_after_mask",
        capped_after_masking,
        formula.capped_attention,
        normal(8, 10, 8, mean=3.5),
        normal(8, 10, 8, mean=-3.5),
        normal(8, 10, 8),
    ),
    *wrong_forward(
        "splits_merged_in_base_two",
        partial(formula.split_key_attention, weigh=lambda lse: (lse * math.log(2)).softmax(0)),
        formula.attention_and_lse,
        *DECODING,
    ),
    *wrong_forward("lse_of_last_block_only", lse_of_last_block, formula.attention_and_lse, *DECODING),
    *wrong_forward(
        "chunk_state_decays_one_step_short",
        partial(formula.chunked_retention, state_steps=7),
        formula.retention,
        *(normal(48, 8),) * 3,
    ),
    *changed(
        "experts_not_renormalised", formula.mixture_of_experts, {"normalise": lambda top: top}, *EXPERTS
    ),
    *changed(
        "int4_group_ends_a_row_late",
        formula.int4_matmul,
        {"group_of": lambda row: (row - 1).relu() // 16},
        *INT4,
    ),
    *changed("variance_merge_ignores_means", formula.merged_variance, {"between": 0}, normal(16, 256)),
    *changed(
        "dropout_scaled_by_one_plus_p",
        formula.dropout_add,
        {"scale": 1.1},
        normal(8, 64),
        normal(8, 64),
        flags(8, 64, share=0.9),
        dtypes=FLOAT32 + FLOAT16,
    ),
    *wrong_forward(
        "weighted_loss_divided_by_count",
        lambda x, labels: formula.class_weighted_loss(x, labels, "sum") / (labels != 0).sum(),
        formula.class_weighted_loss,
        normal(24, 12, scale=2),
        every_label(24, 12),
    ),
    *wrong_forward(
        "resize_aligns_corners",
        partial(functional.interpolate, size=31, mode="linear", align_corners=True),
        partial(functional.interpolate, size=31, mode="linear"),
        normal(2, 3, 30),
    ),
    *wrong_forward(
        "hypot_squares_underflow",
        lambda a, b: (a * a + b * b).sqrt(),
        torch.hypot,
        *(row_scaled(8, 24, 1e-25, 1e-19),) * 2,
        dtypes=FLOAT32 + BFLOAT16,
    ),
    *wrong(
        "quantise_by_adding_a_half",
        lambda x: (x.float() * 127 / x.abs().amax(-1, keepdim=True) + 0.5).to(torch.int8),
        quantise_int8,
        near_levels(8, 40),
        out_dtype="int8",
    ),
    *wrong(
        "moving_average_kept_in_half",
        lambda x: moving_average(x, x.dtype),
        moving_average,
        uniform(400, 8, low=0.5, high=1.5),
        dtypes=BFLOAT16,
    ),
    *wrong_forward(
        "activations_clamped_to_float16_range",
        lambda gate, x: (functional.silu(gate) * x).clamp(-65504, 65504),
        lambda gate, x: functional.silu(gate) * x,
        *(outlier_channel(16, 48, size=300),) * 2,
        dtypes=FLOAT32 + BFLOAT16,
    ),
]

BACKWARD = [
    *changed(
        "focal_weight_detached",
        formula.focal_loss,
        {"weigh": lambda miss: miss.detach() ** 2},
        normal(10, 40, scale=2, mean=-2),
        flags(10, 40, share=0.1),
        checks=GRAD,
    ),
    *changed(
        "z_term_has_no_gradient",
        formula.loss_with_z_term,
        {"z_of": torch.detach},
        normal(8, 50, scale=2, mean=20),
        indices(8, high=50),
        checks=GRAD,
        dtypes=FLOAT32 + FLOAT16,
    ),
    *changed(
        "router_total_detached",
        formula.mixture_of_experts,
        {"normalise": lambda top: top / row_sum(top).detach()},
        *EXPERTS,
        checks=GRAD,
    ),
    *wrong(
        "lse_cotangent_ignored",
        fused(lse_without_gradient),
        formula.attention_and_lse,
        *DECODING,
        checks=GRAD,
    ),
    *wrong_backward(
        "lse_saved_in_bfloat16",
        lambda q, k, v: formula.attention_and_lse(q, k, v)[0],
        attention_with_saved_lse,
        *(normal(2, 16, 16, scale=1.5),) * 3,
        dtypes=FLOAT32 + FLOAT16,
    ),
    *wrong_backward(
        "reflected_edges_not_folded_back",
        reflect,
        lambda g, y, x: g[:, 1:-1],
        normal(4, 200),
        gives_reference=False,
    ),
    *wrong_backward(
        "unit_rows_eps_added_in_backward",
        functional.normalize,
        unit_rows_with_added_eps,
        row_scaled(12, 16, 2e-6, 1),
        dtypes=FLOAT32 + BFLOAT16,
    ),
    *wrong_backward(
        "soft_cap_slope_clamped",
        lambda x: 30 * (x / 30).tanh(),
        lambda g, y, x: g * (x.abs() < 30),
        heavy_tailed(600),
    ),
    *wrong_backward(
        "third_largest_credits_every_tie",
        third_largest,
        lambda g, y, x: g[:, None] * (x == y[:, None]),
        whole(12, 10, low=-6, high=6),
        at_kinks=True,
    ),
]

CASES = FORWARD + BACKWARD
