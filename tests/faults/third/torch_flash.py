"""Blocked attention with a backward from the saved log-sum-exp. Arrays are (heads, tokens, width)."""

import math
from functools import partial

import torch

from ..corpus import FLOAT16, FLOAT32, HALF
from ..first.torch_tools import row_sum
from ..makers import flags, normal
from .torch_tools import family, hand_written, rounded, steps

BLOCK = 16
KEPT_SHARE = 0.9


def attention(q, k, v, keep=None, causal=True, window=None, cap=None, alibi=False):
    """The last query lines up with the last key."""
    heads, rows, columns = len(q), q.shape[1], k.shape[1]
    results = []
    for head in range(heads):
        shared = head * len(k) // heads
        logits = q[head] @ k[shared].T / math.sqrt(q.shape[-1])
        age = (steps(rows, q)[:, None] + columns - rows - steps(columns, q)).to(q.dtype)
        if cap:
            logits = cap * torch.tanh(logits / cap)
        if alibi:
            logits = logits - age * 2 ** (-8 * (head + 1) / heads)
        if causal:
            logits = torch.where((age >= 0) & (age < (window or columns)), logits, -math.inf)
        shares = logits.softmax(-1)
        results.append((shares if keep is None else shares * keep[head] / KEPT_SHARE) @ v[shared])
    return torch.stack(results)


def tiles(q, k, v, scale, shift, causal, window, cap, alibi):
    """For each block of keys: its slice, keys, values, masked logits and the slope of the cap."""
    k, v = (x.repeat_interleave(len(q) // len(k), 0) for x in (k, v))
    slopes = torch.exp2(-8 * (steps(len(q), q) + 1).to(q.dtype) / len(q))[:, None, None]
    for start in range(0, k.shape[1], BLOCK):
        at = slice(start, start + BLOCK)
        logits, slope = q @ k[:, at].mT * scale, 1
        age = steps(q.shape[1], q)[:, None] + shift - steps(k.shape[1], q)[at]
        if cap:
            squashed = (logits / cap).tanh()
            logits, slope = cap * squashed, 1 - squashed * squashed
        if alibi:
            logits = logits - slopes * age
        if causal:
            logits = logits.masked_fill(age < 0, -math.inf)
        if window:
            logits = logits.masked_fill(age >= window, -math.inf)
        yield at, k[:, at], v[:, at], logits, slope


def forward(
    kept, q, k, v, keep=None, causal=True, window=None, cap=None, alibi=False, scale=None, top_left=False
):
    kept.layout = {
        "scale": scale or q.shape[-1] ** -0.5,
        "shift": 0 if top_left else k.shape[1] - q.shape[1],
        "causal": causal,
        "window": window,
        "cap": cap,
        "alibi": alibi,
    }
    top = torch.full_like(q[..., :1], -math.inf)
    total, result = 0, 0
    for at, _, values, logits, _ in tiles(q, k, v, **kept.layout):
        new_top = torch.maximum(top, logits.amax(-1, keepdim=True))
        base = new_top.masked_fill(new_top == -math.inf, 0)
        decay, powers = (top - base).exp(), (logits - base).exp()
        total, top = total * decay + row_sum(powers), new_top
        if keep is not None:
            powers = powers * keep[..., at]
        result = result * decay + rounded(powers, kept.dtype) @ values
    kept.lse = top + total.log()
    return result / (total if keep is None else total * KEPT_SHARE)


def backward(
    kept,
    grad,
    q,
    k,
    v,
    keep=None,
    sums_group=True,
    cap_slope=True,
    narrow_dq=False,
    remembers_window=True,
    drops_again=True,
):
    layout = kept.layout if remembers_window else kept.layout | {"window": None}
    delta, dq, dk, dv = row_sum(grad * kept.y), 0, [], []
    for at, keys, values, logits, slope in tiles(q, k, v, **layout):
        shares = (logits - kept.lse).exp()
        survival = 1 if keep is None else keep[..., at].to(q.dtype) / KEPT_SHARE
        dshares = grad @ values.mT * (survival if drops_again else 1)
        dlogits = rounded(shares * (dshares - delta) * (slope if cap_slope else 1), kept.dtype)
        dv.append(rounded(shares * survival, kept.dtype).mT @ grad)
        dk.append(dlogits.mT @ q * layout["scale"])
        dq = dq + dlogits @ keys * layout["scale"]
        if narrow_dq:
            dq = rounded(dq, kept.dtype)
    groups = (torch.cat(parts, 1).unflatten(0, (len(k), -1)) for parts in (dk, dv))
    grads = (dq, *(group.sum(1) if sums_group else group[:, -1] for group in groups))
    return grads if keep is None else (*grads, None)


def flash(*inputs, **layout):
    return family(partial(hand_written(forward, backward), **layout), partial(attention, **layout), *inputs)


def heads(count, shared, rows, columns, width, scale=1.0):
    return (
        normal(count, rows, width, scale=scale),
        normal(shared, columns, width, scale=scale),
        normal(shared, columns, width),
    )


GROUPED = flash(*heads(4, 2, 40, 40, 32))
CAPPED = flash(*heads(2, 2, 36, 36, 16, scale=1.5), cap=50.0)
PREFILL = flash(*heads(2, 1, 20, 56, 16), window=24)
DROPOUT = flash(*heads(2, 2, 24, 24, 16), flags(2, 24, 24, share=KEPT_SHARE))
LONG = flash(*heads(1, 1, 12, 4096, 8), causal=False)

RIGHT = [
    *GROUPED.right("flash_causal_grouped"),
    *CAPPED.on(*heads(2, 2, 36, 36, 16, scale=2.5)).right("flash_soft_capped"),
    *PREFILL.right("flash_windowed_prefill_with_cache"),
    *flash(*heads(4, 1, 33, 33, 24), flags(4, 33, 33, share=KEPT_SHARE), alibi=True).right(
        "flash_alibi_with_dropout"
    ),
    *LONG.right("flash_long_keys"),
]

PLAIN = [
    PREFILL.wrong_output("flash_causal_mask_aligned_top_left", {"top_left": True}),
    GROUPED.wrong_grad("flash_shared_head_gradient_overwritten", {"sums_group": False}),
    PREFILL.wrong_grad("flash_backward_ignores_window", {"remembers_window": False}),
    DROPOUT.wrong_grad("flash_backward_skips_dropout_mask", {"drops_again": False}),
]

SUBTLE = [
    flash(*heads(2, 1, 24, 24, 128)).wrong_output(
        "flash_scale_of_two_digits", {"scale": 0.088}, dtypes=FLOAT32 + FLOAT16
    ),
    CAPPED.wrong_grad("flash_backward_omits_cap_slope", {"cap_slope": False}, dtypes=FLOAT32 + FLOAT16),
    LONG.wrong_grad("flash_query_gradient_accumulated_in_half", {"narrow_dq": True}, dtypes=HALF),
]

CASES = RIGHT + PLAIN + SUBTLE
