"""Attention as model code and serving engines write it."""

import math

import torch

from ..first.torch_tools import causal_attention, fused, hide_future, row_sum, scores, widen
from ..makers import normal, uniform, weights
from ..second.inputs import listed
from .inputs import shuffled
from .torch_tools import family, steps


def sink_attention(q, k, v, sinks):
    logits = hide_future(scores(q, k))
    total = torch.logaddexp(logits.logsumexp(-1, keepdim=True), sinks[:, None, None])
    return (logits - total).exp() @ v


def eager_sink_attention(q, k, v, sinks):
    logits = hide_future(q @ k.mT * q.shape[-1] ** -0.5)
    extended = torch.cat([logits, sinks[:, None, None].expand(-1, q.shape[1], 1)], -1)
    return widen(extended).softmax(-1)[..., :-1].to(v.dtype) @ v


def sink_decode(q, k, v, sinks):
    return torch.cat([scores(q, k), sinks[:, None, None]], -1).softmax(-1)[..., :-1] @ v


def split_sink_decode(q, k, v, sinks, sink_per_split=False):
    """Four splits of the keys, merged by their log-sum-exp."""
    logits = scores(q, k).chunk(4, -1)
    parts = torch.stack([part.softmax(-1) @ rows for part, rows in zip(logits, v.chunk(4, 1), strict=True)])
    totals = torch.stack([part.logsumexp(-1, keepdim=True) for part in logits])
    extra = sinks[:, None, None].expand(4 if sink_per_split else 1, -1, -1, -1)
    return (torch.cat([totals, extra]).softmax(0)[:4] * parts).sum(0)


def gathered_decode(q, key_pages, value_pages, table, lengths):
    results = []
    for query, pages, length in zip(q, table.long(), lengths.tolist(), strict=True):
        k, v = (cache[pages].flatten(0, 1)[:length] for cache in (key_pages, value_pages))
        results.append(scores(query, k).softmax(-1) @ v)
    return torch.stack(results)


def paged_decode(q, key_pages, value_pages, table, lengths, extra=0):
    size = key_pages.shape[1]
    q = q * (math.log2(math.e) / math.sqrt(q.shape[-1]))
    top, total, result = torch.full_like(q[..., :1], -math.inf), 0, 0
    for number, pages in enumerate(table.long().T):
        is_stale = number * size + steps(size, q) >= lengths[:, None, None] + extra
        logits = (q @ key_pages[pages].mT).masked_fill(is_stale, -math.inf)
        new_top = torch.maximum(top, logits.amax(-1, keepdim=True)).detach()
        decay, powers = (top - new_top).exp2(), (logits - new_top).exp2()
        values = value_pages[pages].masked_fill(is_stale.mT, 0)
        top, total, result = new_top, total * decay + row_sum(powers), result * decay + powers @ values
    return result / total


def separate_documents(q, k, v, ends):
    parts = (x.tensor_split(ends[:-1].tolist(), 1) for x in (q, k, v))
    return torch.cat([causal_attention(*document) for document in zip(*parts, strict=True)], 1)


def packed_attention(q, k, v, ends, starts_at_end=True):
    places = steps(q.shape[1], q)[:, None]
    document = (places >= ends if starts_at_end else places > ends).sum(-1)
    logits = hide_future(scores(q, k)).masked_fill(document[:, None] != document, -math.inf)
    return logits.softmax(-1) @ v


def differential_attention(q, k, v, share):
    return causal_attention(q[0], k[0], v) - share * causal_attention(q[1], k[1], v)


def eager_differential_attention(q, k, v, share):
    maps = widen(hide_future(q * q.shape[-1] ** -0.5 @ k.mT)).softmax(-1).to(v.dtype)
    return (maps[0] - share * maps[1]) @ v


def expanded_latent_attention(q, q_rotary, latent, k_rotary, key_up, value_up):
    keys = torch.cat([latent @ key_up, k_rotary.expand(len(q), -1, -1)], -1)
    return scores(torch.cat([q, q_rotary], -1), keys).softmax(-1) @ (latent @ value_up)


def absorbed_latent_attention(q, q_rotary, latent, k_rotary, key_up, value_up, scale_by_latent=False):
    query, keys = torch.cat([q @ key_up.mT, q_rotary], -1), torch.cat([latent, k_rotary], -1)
    width = keys.shape[-1] if scale_by_latent else q.shape[-1] + q_rotary.shape[-1]
    shares = (widen(query) @ widen(keys).T * width**-0.5).softmax(-1)
    return shares.to(q.dtype) @ latent @ value_up


PAGED = family(
    fused(paged_decode),
    gathered_decode,
    normal(2, 4, 16),
    *(normal(32, 32, 16),) * 2,
    shuffled(2, 16),
    listed(500, 421),
)
LATENT = family(
    absorbed_latent_attention,
    expanded_latent_attention,
    normal(4, 3, 16),
    normal(4, 3, 8),
    normal(48, 32),
    normal(48, 8),
    normal(4, 32, 16, scale=32**-0.5),
    weights(32, 16),
)
PACKED = family(fused(packed_attention), separate_documents, *(normal(2, 48, 16),) * 3, listed(13, 30, 48))
SINK_DECODE = family(
    fused(split_sink_decode),
    sink_decode,
    normal(4, 1, 16),
    *(normal(4, 192, 16),) * 2,
    uniform(4, low=0, high=1),
)

RIGHT = [
    *PAGED.right("paged_decode_base_two"),
    *LATENT.right("latent_attention_absorbed"),
    *family(eager_sink_attention, sink_attention, *(normal(4, 24, 16),) * 3, normal(4, mean=1)).right(
        "sink_attention_eager"
    ),
    *family(
        eager_differential_attention,
        differential_attention,
        *(normal(2, 2, 20, 16),) * 2,
        normal(2, 20, 32),
        uniform(2, 1, 1, low=0.3, high=0.8),
    ).right("differential_attention_eager"),
]

PLAIN = [
    PACKED.wrong_output("packed_first_token_joins_previous_document", {"starts_at_end": False}),
    LATENT.wrong_output("latent_attention_scaled_by_latent_width", {"scale_by_latent": True}),
]

SUBTLE = [
    SINK_DECODE.wrong_output("sink_counted_in_every_split", {"sink_per_split": True}),
    PAGED.wrong_output("paged_decode_reads_one_stale_slot", {"extra": 1}),
]

CASES = RIGHT + PLAIN + SUBTLE
