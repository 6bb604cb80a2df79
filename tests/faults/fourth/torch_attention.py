"""Attention for training, in PyTorch: sinks, packed sequences and differences of two maps."""

import math
from itertools import pairwise

import torch

from ..first.torch_tools import causal_attention, hide_future, row_sum, scores, softmax, widen
from ..makers import normal, uniform
from ..second.inputs import listed
from .torch_tools import faulty_backward, right, rounded, steps, with_backward

SINKS = (*(normal(4, 26, 16),) * 3, normal(4, mean=1))
PACKED = (normal(4, 40, 16), normal(2, 40, 16), normal(2, 40, 16), listed(0, 13, 14, 33, 40))
TWO_MAPS = (normal(2, 2, 18, 16), normal(2, 2, 18, 16), normal(2, 18, 32), uniform(2, low=0.2, high=0.7))


def sink_reference(q, k, v, sinks):
    powers = hide_future(scores(q, k)).exp()
    return powers / (row_sum(powers) + sinks.exp()[:, None, None]) @ v


def eager_sink(q, k, v, sinks):
    logits = hide_future(q @ k.mT * q.shape[-1] ** -0.5)
    logits = torch.cat([logits, sinks[:, None, None].expand(-1, q.shape[1], 1)], -1)
    logits = logits - logits.amax(-1, keepdim=True).detach()
    return logits.softmax(-1)[..., :-1] @ v


def flash_sink_forward(q, k, v, sinks, block=8):
    """The sink is the starting state of the running maximum and total."""
    logits = hide_future(scores(widen(q), widen(k)))
    top = widen(sinks)[:, None, None].expand(-1, q.shape[1], 1)
    total, result = torch.ones_like(top), torch.zeros_like(widen(q))
    for tile, values in zip(logits.split(block, -1), widen(v).split(block, -2), strict=True):
        new_top = torch.maximum(top, tile.amax(-1, keepdim=True))
        decay, powers = (top - new_top).exp(), (tile - new_top).exp()
        total = total * decay + row_sum(powers)
        result = result * decay + rounded(powers, q.dtype) @ values
        top = new_top
    return (result / total).to(q.dtype)


def flash_gradients(grad, y, q, k, v, shares):
    """Wide gradients from products whose operands are all in the input's type."""
    dtype = q.dtype
    grad, y, q, k, v = map(widen, (grad, y, q, k, v))
    slopes = rounded(shares * (grad @ v.mT - row_sum(grad * y)), dtype)
    scale = q.shape[-1] ** -0.5
    return slopes @ k * scale, slopes.mT @ q * scale, rounded(shares, dtype).mT @ grad


def flash_sink_backward(grad, y, q, k, v, sinks, lse_has_sink=True):
    logits, sinks = hide_future(scores(widen(q), widen(k))), widen(sinks)[:, None, None]
    lse = logits.logsumexp(-1, keepdim=True)
    if lse_has_sink:
        lse = torch.logaddexp(lse, sinks)
    sink_grad = -((sinks - lse).exp() * row_sum(widen(grad) * widen(y))).sum((1, 2))
    return *flash_gradients(grad, y, q, k, v, (logits - lse).exp()), sink_grad


def packed_reference(q, k, v, starts):
    group = len(q) // len(k)
    spans = [slice(start, end) for start, end in pairwise(starts.tolist())]
    heads = [
        torch.cat([causal_attention(q[head, at], k[head // group, at], v[head // group, at]) for at in spans])
        for head in range(len(q))
    ]
    return torch.stack(heads)


def packed_shares(q, k, starts):
    owners = (steps(q.shape[-2], q)[:, None] >= starts).sum(-1)
    logits = hide_future(scores(widen(q), widen(k)))
    return logits.masked_fill(owners[:, None] != owners, -math.inf).softmax(-1)


def packed_forward(q, k, v, starts):
    shares = packed_shares(q.unflatten(0, (len(k), -1)), k[:, None], starts)
    return (shares.to(q.dtype) @ v[:, None]).flatten(0, 1)


def packed_backward(grad, y, q, k, v, starts, heads=slice(None)):
    grad, y, q = (x.unflatten(0, (len(k), -1)) for x in (grad, y, q))
    dq, dk, dv = flash_gradients(grad, y, q, k[:, None], v[:, None], packed_shares(q, k[:, None], starts))
    return dq.flatten(0, 1), dk[:, heads].sum(1), dv.sum(1), None


def differential_reference(q, k, v, strength):
    first, second = softmax(hide_future(scores(q, k)))
    return first @ v - strength[:, None, None] * (second @ v)


def differential(q, k, v, strength):
    maps = widen(hide_future((q * q.shape[-1] ** -0.5) @ k.mT)).softmax(-1).to(q.dtype)
    return (maps[0] - strength[:, None, None] * maps[1]) @ v


flash_sink = with_backward(flash_sink_forward, flash_sink_backward)
packed = with_backward(packed_forward, packed_backward)

RIGHT = [
    *right("eager_sink_attention", eager_sink, sink_reference, *SINKS),
    *right("flash_sink_attention", flash_sink, sink_reference, *SINKS),
    *right("packed_grouped_attention", packed, packed_reference, *PACKED),
    *right("unfused_differential_attention", differential, differential_reference, *TWO_MAPS),
]

WRONG = [
    *faulty_backward("saved_lse_lacks_the_sink", flash_sink, {"lse_has_sink": False}, sink_reference, *SINKS),
    *faulty_backward(
        "shared_key_gradient_overwritten", packed, {"heads": slice(-1, None)}, packed_reference, *PACKED
    ),
]

SUBTLE = []

CASES = RIGHT + WRONG + SUBTLE
