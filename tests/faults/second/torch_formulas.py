"""Model code in PyTorch. The defaults are right; a keyword lets a wrong case change one step."""

import math

import torch
from torch.nn import functional

from ..first.torch_tools import hide_future, inverse_rms, row_mean, row_sum, scores, widen


def count(length, like):
    return torch.arange(length, device=like.device)


def distances(q, k):
    """How far each key lies behind each query, when the queries are the last of the sequence."""
    return count(k.shape[-2], q)[-q.shape[-2] :, None] - count(k.shape[-2], q)


def window_mask(q, k, window):
    return (distances(q, k) >= 0) & (distances(q, k) < window)


def windowed_attention(q, k, v, window=12):
    k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    return scores(q, k).masked_fill(~window_mask(q, k, window), -math.inf).softmax(-1) @ v


def alibi_attention(q, k, v, first_head=1):
    slopes = 2.0 ** (-8 * (count(len(q), q) + first_head).to(widen(q).dtype) / len(q))
    bias = (slopes[:, None, None] * distances(q, k)).to(q.dtype)
    return hide_future(scores(q, k) - bias).softmax(-1) @ v


def capped_attention(q, k, v):
    return hide_future(30 * (scores(q, k) / 30).tanh()).softmax(-1) @ v


def attention_and_lse(q, k, v):
    return scores(q, k).softmax(-1) @ v, scores(q, k).logsumexp(-1)


def split_key_attention(q, k, v, weigh=lambda lse: lse.softmax(0)):
    """Decoding: each block of keys is attended to alone, and the results are merged."""
    parts = [attention_and_lse(q, *block) for block in zip(k.split(16, -2), v.split(16, -2), strict=True)]
    results, lse = map(torch.stack, zip(*parts, strict=True))
    return (weigh(lse)[..., None] * results).sum(0), lse.logsumexp(0)


def retention(q, k, v, decay=0.97):
    behind = distances(q, k).to(q.dtype)
    return (scores(q, k) * (decay**behind).tril()) @ v


def chunked_retention(q, k, v, decay=0.97, state_steps=8):
    steps = count(8, q).to(q.dtype)[:, None]
    state, results = q.new_zeros(q.shape[-1], v.shape[-1]), []
    for queries, keys, values in zip(q.split(8), k.split(8), v.split(8), strict=True):
        carried = (queries * decay ** (steps + 1)) @ state / math.sqrt(q.shape[-1])
        results.append(retention(queries, keys, values, decay) + carried)
        state = state * decay**state_steps + (keys * decay ** (7 - steps)).T @ values
    return torch.cat(results)


def mixture_of_experts(x, router, experts, normalise=lambda top: top / row_sum(top)):
    top, chosen = router.softmax(-1).topk(2)
    hidden = functional.silu(torch.einsum("td,tkde->tke", x, experts[chosen]))
    return (normalise(top)[..., None] * hidden).sum(1)


def contrastive_loss(a, b):
    logits = functional.normalize(a) @ functional.normalize(b).T / 0.07
    return -(logits.log_softmax(0).diagonal().mean() + logits.log_softmax(1).diagonal().mean()) / 2


def focal_loss(x, is_positive, weigh=lambda miss: miss**2):
    margin = torch.where(is_positive, x, -x)
    return -weigh((-margin).sigmoid()) * functional.logsigmoid(margin)


def loss_with_z_term(logits, labels, z_of=lambda lse: lse):
    lse = logits.logsumexp(-1)
    return lse - logits.gather(-1, labels.long()[:, None])[:, 0] + 1e-4 * z_of(lse) ** 2


def class_weighted_loss(logits, labels, reduction="mean"):
    weight = (1 + count(logits.shape[-1], logits) / 64).to(logits.dtype)
    return functional.cross_entropy(logits, labels.long(), weight, ignore_index=0, reduction=reduction)


def modulated_norm(x, scale, shift):
    return functional.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale[:, None]) + shift[:, None]


def offset_rms_norm(x, w):
    return x * inverse_rms(x) * (1 + w)


def offset_rms_norm_backward(grad, y, x, w):
    """Recovers the normalised input from the rounded output, so that the input need not be kept."""
    unit, scaled = y / (1 + w), grad * (1 + w)
    return inverse_rms(x) * (scaled - unit * row_mean(scaled * unit)), (grad * unit).sum(0)


def gru_cell(x, hidden, w, u):
    (reset_x, keep_x, new_x), (reset_h, keep_h, new_h) = (x @ w).chunk(3, -1), (hidden @ u).chunk(3, -1)
    new = (new_x + (reset_x + reset_h).sigmoid() * new_h).tanh()
    return torch.lerp(new, hidden, (keep_x + keep_h).sigmoid())


def dropout_add(x, residual, keep, scale=1 / 0.9):
    return residual + x * keep * scale


def int4_matmul(x, packed, scales, group_of=lambda row: row // 16):
    levels = torch.stack([packed & 15, packed >> 4], 1).flatten(0, 1).to(x.dtype) - 8
    return x @ (levels * scales[group_of(count(len(levels), x))])


def sinkhorn(cost):
    plan = -cost / 0.25
    for _ in range(6):
        plan = plan.log_softmax(0).log_softmax(1)
    return plan.exp()


def merged_variance(x, between=1):
    """The variance of each row from those of its blocks."""
    variances, means = torch.var_mean(x.unflatten(-1, (-1, 32)), -1, correction=0)
    return variances.mean(-1) + between * means.var(-1, correction=0)


class FlashAttention(torch.autograd.Function):
    """Causal. Sums are float32, and each matrix product takes operands rounded to the input's dtype."""

    @staticmethod
    def forward(ctx, q, k, v):
        logits = hide_future(scores(widen(q), widen(k)))
        powers = (logits - logits.amax(-1, keepdim=True)).exp()
        y = (widen(powers.to(q.dtype)) @ widen(v) / row_sum(powers)).to(q.dtype)
        ctx.save_for_backward(q, k, v, y, logits.logsumexp(-1, keepdim=True))
        return y

    @staticmethod
    def backward(ctx, grad):
        dtype = grad.dtype
        grad, q, k, v, y, lse = map(widen, (grad, *ctx.saved_tensors))
        shares = (hide_future(scores(q, k)) - lse).exp()
        slopes = widen((shares * (grad @ v.mT - row_sum(grad * y))).to(dtype)) / math.sqrt(q.shape[-1])
        return tuple(g.to(dtype) for g in (slopes @ k, slopes.mT @ q, widen(shares.to(dtype)).mT @ grad))
