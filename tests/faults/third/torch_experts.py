"""Routers and mixtures of experts."""

import torch
from torch.nn import functional

from ..first.torch_tools import fused, row_sum, silu, widen
from ..makers import normal, uniform
from ..second.inputs import ranked
from .inputs import choices
from .torch_tools import family, hand_written


def balanced_gates(logits, bias):
    """The bias only chooses the two experts. It is a buffer, and so a constant here."""
    shares = logits.sigmoid()
    biased = shares + bias
    is_chosen = (biased[..., None, :] > biased[..., None]).sum(-1) < 2
    return 2.5 * shares * is_chosen / row_sum(shares * is_chosen)


def balanced_router(logits, bias, gathers_biased=False):
    shares = logits.sigmoid()
    biased, chosen = (shares + bias).topk(2)
    gates = biased if gathers_biased else shares.gather(-1, chosen)
    return torch.zeros_like(shares).scatter(-1, chosen, gates * (2.5 / row_sum(gates)))


def with_bias(router):
    def routed(logits, **fault):
        bias = torch.linspace(-1, 1, logits.shape[-1], dtype=logits.dtype, device=logits.device) / 32
        return router(logits, bias, **fault)

    return routed


def dense_experts(x, gates, gate_up, down, chosen):
    gate, up = torch.einsum("td,tkdh->tkh", x, gate_up[chosen.long()]).chunk(2, -1)
    return torch.einsum("tk,tkh,tkhd->td", gates, silu(gate) * up, down[chosen.long()])


def sorted_experts(x, gates, gate_up, down, chosen):
    """Tokens sorted by expert, a pair of products for each, and a float32 sum on the way back."""
    order = chosen.flatten().argsort(stable=True)
    counts = chosen.flatten().long().bincount(minlength=len(down)).tolist()
    groups = x[:, None].expand(-1, chosen.shape[1], -1).flatten(0, 1)[order].split(counts)
    results = []
    for rows, first, second in zip(groups, gate_up, down, strict=True):
        gate, up = (rows @ first).chunk(2, -1)
        results.append(functional.silu(gate) * up @ second)
    restored = torch.cat(results)[order.argsort()].unflatten(0, chosen.shape)
    return (widen(restored) * widen(gates)[..., None]).sum(1).to(x.dtype)


def balance_loss(logits, chosen):
    experts = logits.shape[-1]
    loads = [(chosen == expert).to(logits.dtype).mean() for expert in range(experts)]
    return experts * sum(load * logits.softmax(-1)[:, expert].mean() for expert, load in enumerate(loads))


def balance_forward(kept, logits, chosen):
    experts = logits.shape[-1]
    kept.shares = logits.softmax(-1)
    counts = chosen.flatten().long().bincount(minlength=experts).to(logits.dtype)
    kept.weights = counts * (experts / chosen.numel() / len(logits))
    return (kept.shares.sum(0) * kept.weights).sum()


def balance_backward(kept, grad, logits, chosen, centres=True):
    centre = row_sum(kept.shares * kept.weights) if centres else 0
    return grad * kept.shares * (kept.weights - centre), None


ROUTER = family(fused(with_bias(balanced_router)), with_bias(balanced_gates), ranked(24, 8, gap=0.6))
BALANCE = family(
    hand_written(balance_forward, balance_backward), balance_loss, normal(48, 8), choices(48, 8, 2)
)

RIGHT = [
    *ROUTER.right("sigmoid_router_with_choice_bias"),
    *BALANCE.right("load_balance_loss"),
    *family(
        sorted_experts,
        dense_experts,
        normal(28, 24),
        uniform(28, 2, low=0.2, high=0.8),
        normal(4, 24, 64, scale=0.2),
        normal(4, 32, 24, scale=0.2),
        choices(28, 4, 2),
    ).right("experts_sorted_and_grouped"),
]

PLAIN = [
    ROUTER.wrong_output("router_bias_leaks_into_gates", {"gathers_biased": True}),
    BALANCE.wrong_grad("balance_loss_softmax_gradient_not_centred", {"centres": False}),
]

SUBTLE = []

CASES = RIGHT + PLAIN + SUBTLE
