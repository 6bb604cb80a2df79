"""Expert routing and combination, and low-rank adapters, in PyTorch."""

import math
from itertools import pairwise

import torch
from torch.nn import functional

from ..corpus import OUTPUT
from ..first.torch_tools import fused, row_sum, softmax, widen
from ..makers import gains, normal, uniform, weights
from ..second.inputs import listed, ranked
from .inputs import float32, partly_void, shuffled, with_favourite
from .torch_tools import faulty, faulty_backward, right, steps, wide, with_backward

RANK, ALPHA = 8, 4
ROUTER = (normal(20, 32), float32(normal(32, scale=0.05)))
SLOTS = (normal(64, 40), uniform(16, 4, low=0.05, high=0.5), partly_void(shuffled(16, 4), -1, 13))
SORTED = (normal(45, 24), normal(5, 24, 20, scale=0.2), listed(0, 17, 17, 20, 38, 45))
ROUTER_LOGITS = with_favourite(ranked(36, 8))
ADAPTED = (normal(20, 48), weights(48, 40), weights(48, RANK), normal(RANK, 40, scale=0.1))
BARELY_ADAPTED = (*ADAPTED[:3], normal(RANK, 40, scale=0.004))


def ranks(x):
    return (x[..., None, :] > x[..., None]).sum(-1)


def router_reference(logits, bias):
    """The best four experts of the best two groups of eight. The bias only chooses."""
    affinity = 1 / (1 + (-logits).exp())
    groups = (affinity + bias).unflatten(-1, (-1, 8))
    is_open = ranks((groups * (ranks(groups) < 2)).sum(-1)) < 2
    gates = affinity * (ranks(torch.where(is_open[..., None], groups, -math.inf).flatten(1)) < 4)
    return 2.5 * gates / row_sum(gates)


@fused
def router(logits, bias, gates_have_bias=False):
    affinity = logits.sigmoid()
    biased = affinity + bias
    merits = biased.unflatten(-1, (-1, 8)).topk(2).values.sum(-1)
    is_shut = torch.ones_like(merits).scatter(1, merits.topk(2).indices, 0).bool().repeat_interleave(8, 1)
    chosen = biased.masked_fill(is_shut, -math.inf).topk(4).indices
    gates = (biased if gates_have_bias else affinity).gather(1, chosen)
    return torch.zeros_like(logits).scatter(1, chosen, gates * (2.5 / row_sum(gates)))


def balance_reference(logits):
    load = (ranks(logits) < 2).to(logits.dtype).mean(0)
    return logits.shape[-1] * (load * softmax(logits).mean(0)).sum()


@fused
def balance(logits, counted=2):
    tokens, experts = logits.shape
    counts = (logits.topk(2).indices[:, :counted, None] == steps(experts, logits)).sum((0, 1))
    return (logits.softmax(-1).sum(0) * counts).sum() * (2 * experts / (counted * tokens * tokens))


def combine_reference(rows, gates, slots):
    """A slot of -1 is a token that its expert had no room for."""
    return (gates[..., None] * (slots[..., None] == steps(len(rows), rows))).sum(1) @ rows


@fused
def combine_forward(rows, gates, slots):
    return (rows[slots.long()] * (gates * (slots >= 0))[..., None]).sum(1)


@wide
def combine_backward(grad, y, rows, gates, slots, gates_are_masked=True):
    pushes = (grad[:, None] * (gates * (slots >= 0))[..., None]).flatten(0, 1)
    drows = torch.zeros_like(rows).index_add(0, slots.flatten().clamp(min=0), pushes)
    dgates = (rows[slots.long()] * grad[:, None]).sum(-1)
    return drows, dgates * (slots >= 0) if gates_are_masked else dgates, None


def grouped_reference(x, w, starts):
    owners = (steps(len(x), x)[:, None] >= starts[1:]).sum(-1)
    return (x[..., None] * w[owners]).sum(1)


def grouped_forward(x, w, starts):
    return torch.cat([x[start:end] @ w[at] for at, (start, end) in enumerate(pairwise(starts.tolist()))])


def grouped_backward(grad, y, x, w, starts, clears_tile=True):
    tiles = []
    for start, end in pairwise(starts.tolist()):
        is_stale = tiles and start == end and not clears_tile
        tiles.append(tiles[-1] if is_stale else x[start:end].T @ grad[start:end])
    return grouped_forward(grad, w.mT, starts), torch.stack(tiles), None


def adapter_reference(x, w, down, up):
    """The rank-stabilised scale."""
    return x @ (w + ALPHA / math.sqrt(RANK) * down @ up)


def adapter_forward(x, w, down, up, power=0.5):
    return torch.addmm(x @ w, x @ down, up, alpha=ALPHA / RANK**power)


def adapter_backward(grad, y, x, w, down, up, input_sees_adapter=True):
    scale = ALPHA / RANK**0.5
    narrow, dx = grad @ up.T * scale, grad @ w.T
    if input_sees_adapter:
        dx = torch.addmm(dx, narrow, down.T)
    return dx, x.T @ grad, x.T @ narrow, (x @ down).T @ grad * scale


def decomposed_reference(x, w, down, up, magnitude):
    merged = w + down @ up
    return x @ (magnitude * merged / merged.square().sum(0).sqrt())


def decomposed(x, w, down, up, magnitude):
    lengths = torch.linalg.vector_norm(widen(w + down @ up), dim=0)
    return (magnitude / lengths).to(x.dtype) * (x @ w + functional.linear(x @ down, up.T))


combine = with_backward(combine_forward, combine_backward)
grouped = with_backward(grouped_forward, grouped_backward)
adapter = with_backward(adapter_forward, adapter_backward)

RIGHT = [
    *right("group_limited_sigmoid_router", router, router_reference, *ROUTER, checks=OUTPUT),
    *right("load_balance_loss", balance, balance_reference, ROUTER_LOGITS),
    *right("combine_with_dropped_tokens", combine, combine_reference, *SLOTS),
    *right("grouped_matmul_with_idle_expert", grouped, grouped_reference, *SORTED),
    *right("lora_linear_in_half", adapter, adapter_reference, *ADAPTED),
    *right("unfused_dora_linear", decomposed, decomposed_reference, *ADAPTED, gains(40)),
]

WRONG = [
    *faulty("router_bias_leaks_into_gates", router, {"gates_have_bias": True}, router_reference, *ROUTER),
    *faulty("balance_counts_first_choice_only", balance, {"counted": 1}, balance_reference, ROUTER_LOGITS),
    *faulty("lora_scale_lacks_its_root", adapter_forward, {"power": 1}, adapter_reference, *ADAPTED),
    *faulty_backward(
        "dropped_token_gate_has_gradient", combine, {"gates_are_masked": False}, combine_reference, *SLOTS
    ),
    *faulty_backward(
        "idle_expert_gradient_is_stale", grouped, {"clears_tile": False}, grouped_reference, *SORTED
    ),
]

SUBTLE = [
    *faulty_backward(
        "lora_input_gradient_skips_adapter",
        adapter,
        {"input_sees_adapter": False},
        adapter_reference,
        *BARELY_ADAPTED,
    ),
]

CASES = RIGHT + WRONG + SUBTLE
