"""Attention of one new token to a cache, in PyTorch."""

import math

import numpy as np
import torch

from ..corpus import FLOAT16, FLOAT32, OUTPUT
from ..first.torch_tools import attention, fused, row_sum, softmax, widen
from ..makers import fixed_dtype, normal, uniform, whole
from ..second.inputs import listed
from .inputs import float32, shuffled
from .torch_tools import faulty, faulty_backward, right, rounded, steps, wide, with_backward

PAGED = (normal(3, 4, 16), normal(12, 16, 16), normal(12, 16, 16), shuffled(3, 4), listed(37, 64, 9))
LONG_CACHE = (normal(6, 16, scale=1.5), normal(1031, 16), normal(1031, 16, mean=0.05))
LATENT = (normal(4, 16), normal(4, 8), normal(70, 32), normal(70, 8), *(normal(4, 32, 16, scale=0.18),) * 2)
CODES = fixed_dtype(whole(2, 48, 32, low=-127, high=127), np.int8)
STEPS = float32(uniform(2, 48, low=0.01, high=0.04))
INT8_CACHE = (normal(2, 4, 32), CODES, CODES, STEPS, STEPS)
STATES = (normal(24, 32), float32(normal(24, scale=2, mean=5))) * 2


def paged_reference(q, k_pages, v_pages, table, lengths):
    rows = []
    for heads, pages, length in zip(q, table.long(), lengths.tolist(), strict=True):
        rows.append(
            attention(heads, k_pages[pages].flatten(0, 1)[:length], v_pages[pages].flatten(0, 1)[:length])
        )
    return torch.stack(rows)


def paged(q, k_pages, v_pages, table, lengths, is_filled=torch.lt):
    size = k_pages.shape[1]
    query = widen(q) * (math.log2(math.e) / math.sqrt(q.shape[-1]))
    top = torch.full_like(query[..., :1], -math.inf)
    total, result = torch.zeros_like(top), torch.zeros_like(query)
    for at, pages in enumerate(table.long().unbind(1)):
        is_seen = is_filled(at * size + steps(size, q), lengths[:, None, None])
        logits = (query @ widen(k_pages[pages]).mT).masked_fill(~is_seen, -math.inf)
        new_top = torch.maximum(top, logits.amax(-1, keepdim=True))
        decay, powers = (top - new_top).exp2(), (logits - new_top).exp2()
        total = total * decay + row_sum(powers)
        result = result * decay + rounded(powers, q.dtype) @ widen(v_pages[pages])
        top = new_top
    return (result / total).to(q.dtype)


def split_decode(q, k, v, to_whole=math.ceil, splits=8):
    """Each split stores its result in the input's type, and its logsumexp in float32."""
    size = to_whole(len(k) / splits)
    parts, sums = [], []
    for start in range(0, splits * size, size):
        logits = widen(q) @ widen(k[start : start + size]).T * q.shape[-1] ** -0.5
        parts.append(rounded(logits.softmax(-1) @ widen(v[start : start + size]), q.dtype))
        sums.append(logits.logsumexp(-1, keepdim=True))
    return (torch.stack(sums).softmax(0) * torch.stack(parts)).sum(0).to(q.dtype)


def latent_reference(q, q_turned, latents, k_turned, k_up, v_up):
    keys = torch.cat([latents @ k_up, k_turned.expand(len(q), -1, -1)], -1)
    return attention(torch.cat([q, q_turned], -1)[:, None], keys, latents @ v_up)[:, 0]


def latent(q, q_turned, latents, k_turned, k_up, v_up, scales_by_latent=False):
    """The keys are never expanded: their projection is absorbed into the query."""
    absorbed = torch.cat([torch.einsum("hd,hcd->hc", q, k_up), q_turned], -1)
    width = absorbed.shape[-1] if scales_by_latent else q.shape[-1] + q_turned.shape[-1]
    logits = widen(absorbed) @ widen(torch.cat([latents, k_turned], -1)).T * width**-0.5
    return torch.einsum("hc,hcd->hd", logits.softmax(-1).to(q.dtype) @ latents, v_up)


def int8_cache_reference(q, k, v, k_steps, v_steps):
    return attention(q, k * k_steps[..., None], v * v_steps[..., None])


@fused
def int8_cache(q, k, v, k_steps, v_steps, steps_as=None):
    k_steps, v_steps = (rounded(x, steps_as or x.dtype)[:, None] for x in (k_steps, v_steps))
    logits = q @ k.to(q.dtype).mT * (k_steps * q.shape[-1] ** -0.5)
    return (logits.softmax(-1) * v_steps) @ v.to(q.dtype)


def merge_reference(first, first_lse, second, second_lse):
    sums = torch.stack([first_lse, second_lse], -1)
    shares = softmax(sums)
    return shares[:, :1] * first + shares[:, 1:] * second, sums.logsumexp(-1)


def merge_forward(first, first_lse, second, second_lse):
    share = (second_lse - first_lse).sigmoid()[:, None]
    merged = widen(first) - share * (widen(first) - widen(second))
    return merged.to(first.dtype), torch.logaddexp(first_lse, second_lse)


@wide
def merge_backward(grad, lse_grad, y, lse, first, first_lse, second, second_lse, shares_move=True):
    first_share, second_share = (first_lse - lse).exp(), (second_lse - lse).exp()
    shift = first_share * second_share * (grad * (first - second)).sum(-1) * shares_move
    return (
        grad * first_share[:, None],
        lse_grad * first_share + shift,
        grad * second_share[:, None],
        lse_grad * second_share - shift,
    )


merge = with_backward(merge_forward, merge_backward)

RIGHT = [
    *right("paged_decode", paged, paged_reference, *PAGED, checks=OUTPUT),
    *right("split_decode_half_partials", split_decode, attention, *LONG_CACHE, checks=OUTPUT),
    *right("absorbed_latent_attention", latent, latent_reference, *LATENT),
    *right("int8_cache_decode", int8_cache, int8_cache_reference, *INT8_CACHE, checks=OUTPUT),
    *right("merge_attention_states", merge, merge_reference, *STATES),
]

WRONG = [
    *faulty("paged_decode_reads_a_stale_slot", paged, {"is_filled": torch.le}, paged_reference, *PAGED),
    *faulty("split_size_rounded_down", split_decode, {"to_whole": math.floor}, attention, *LONG_CACHE),
    *faulty(
        "latent_scale_from_absorbed_width", latent, {"scales_by_latent": True}, latent_reference, *LATENT
    ),
    *faulty_backward(
        "merge_shares_taken_as_constant", merge, {"shares_move": False}, merge_reference, *STATES
    ),
]

SUBTLE = [
    *faulty(
        "cache_scales_read_as_bfloat16",
        int8_cache,
        {"steps_as": torch.bfloat16},
        int8_cache_reference,
        *INT8_CACHE,
        dtypes=FLOAT32 + FLOAT16,
    ),
]

CASES = RIGHT + WRONG + SUBTLE
