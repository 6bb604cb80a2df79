"""Losses over a vocabulary, and for reinforcement learning and preferences, in PyTorch."""

import math

import numpy as np
import torch
from torch.nn import functional

from ..corpus import FLOAT16, FLOAT32, HALF
from ..first.torch_tools import cross_entropy, fused, one_hot, row_sum, softmax, widen
from ..makers import flags, indices, normal, uniform
from ..second.inputs import listed
from .inputs import around, partly_void
from .torch_tools import faulty, faulty_backward, right, rounded, wide, with_backward

IGNORED = -100
CAP = 30
SHARD = 64
LOW, HIGH, KL_WEIGHT = 0.8, 1.28, 0.004
MIX = 0.3
TOKENS = (normal(96, 32), normal(150, 32, scale=0.3), partly_void(indices(96, high=150), IGNORED, 7))
MANY_TOKENS = (normal(768, 12), normal(24, 12, scale=0.4), partly_void(indices(768, high=24), IGNORED, 7))
VOCABULARY = (normal(3, 9000, scale=3), indices(3, high=9000))
SHARDED = (normal(10, 4 * SHARD, scale=1.2), listed(3, 64, 250, 127, 0, 77, 192, 140, 255, 31))
CENTRES = -np.linspace(0.7, 3, 6 * 40).reshape(6, 40)
ROLLOUTS = (
    around(CENTRES, -0.5, -0.1, 0, 0, 0.1, 0.5, jitter=0.03),
    around(CENTRES, 0, jitter=0.01),
    around(CENTRES, 0, jitter=0.6),
    around(np.array([1.0, -1, 0.7, -0.6, 1.4, -1.3]), 0, jitter=0.2),
    flags(6, 40, share=0.8),
)
TWO_MODELS = (normal(8, 300, scale=2),) * 2
PAIRS = (
    uniform(12, 30, low=-1.2, high=-0.01),
    uniform(12, 30, low=-2, high=-0.01),
    *(flags(12, 30, share=0.7),) * 2,
)


def linear_loss_reference(hidden, w, labels):
    is_scored = labels != IGNORED
    return cross_entropy(hidden[is_scored] @ w.T, labels[is_scored]).mean()


def linear_loss_forward(hidden, w, labels, chunk=32):
    total = sum(
        functional.cross_entropy(widen(rows @ w.T), targets.long(), reduction="sum", ignore_index=IGNORED)
        for rows, targets in zip(hidden.split(chunk), labels.split(chunk), strict=True)
    )
    return (total / (labels != IGNORED).sum()).to(hidden.dtype)


def linear_loss_backward(grad, y, hidden, w, labels, total_as_weight=False):
    """The logits are made again a chunk at a time, and the small common factor is applied last."""
    chunk = max(len(w) // 4, 1)
    dw, dhidden = torch.zeros_like(widen(w)), []
    for rows, targets in zip(hidden.split(chunk), labels.split(chunk), strict=True):
        logits = widen(rows @ w.T)
        slopes = rounded(
            (logits.softmax(-1) - one_hot(targets, logits)) * (targets != IGNORED)[:, None], w.dtype
        )
        dhidden.append(slopes @ widen(w))
        dw = rounded(dw + slopes.T @ widen(rows), w.dtype if total_as_weight else dw.dtype)
    scale = widen(grad) / (labels != IGNORED).sum()
    return torch.cat(dhidden) * scale, dw * scale, None


def token_statistics_reference(logits, labels):
    shares = softmax(logits)
    return -cross_entropy(logits, labels), -(shares * shares.log()).sum(-1)


def token_statistics(logits, labels, block=2048):
    """The log probability of each label and the entropy, in one pass and returned in float32."""
    logits = widen(logits)
    top = torch.full_like(logits[:, :1], -math.inf)
    total, moment = torch.zeros_like(top), torch.zeros_like(top)
    for tile in logits.split(block, -1):
        new_top = torch.maximum(top, tile.amax(-1, keepdim=True)).detach()
        decay, powers = (top - new_top).exp(), (tile - new_top).exp()
        total, moment, top = total * decay + row_sum(powers), moment * decay + row_sum(powers * tile), new_top
    lse = top + total.log()
    return (logits.gather(-1, labels.long()[:, None]) - lse)[:, 0], (lse - moment / total)[:, 0]


def capped_loss_reference(logits, labels):
    return cross_entropy(CAP * (logits / CAP).tanh(), labels)


@fused
def sharded_loss_forward(logits, labels, is_from_start=torch.ge):
    shards = ((logits * (1 / CAP)).tanh() * CAP).split(SHARD, -1)
    top = torch.stack([shard.amax(-1) for shard in shards]).amax(0)[:, None]
    total = picked = 0
    for rank, shard in enumerate(shards):
        local, shifted = labels.long() - rank * SHARD, shard - top
        is_here = is_from_start(local, 0) & (local < SHARD)
        picked = picked + shifted.gather(-1, local.clamp(0, SHARD - 1)[:, None])[:, 0] * is_here
        total = total + shifted.exp().sum(-1)
    return total.log() - picked


@wide
def sharded_loss_backward(grad, y, logits, labels, cap_bends=True):
    squashed = (logits * (1 / CAP)).tanh()
    slopes = ((squashed * CAP).softmax(-1) - one_hot(labels, logits)) * grad[:, None]
    return slopes * (1 - squashed * squashed * cap_bends), None


def policy_loss_reference(new, old, anchor, advantages, is_scored):
    ratio, advantages = new.exp() / old.exp(), advantages[:, None]
    gain = torch.minimum(ratio * advantages, ratio.clamp(LOW, HIGH) * advantages)
    divergence = anchor.exp() / new.exp() - (anchor - new) - 1
    return ((KL_WEIGHT * divergence - gain) * is_scored).sum(-1) / is_scored.sum(-1)


def bounded_ratio(new, old, advantages):
    ratio = (new - old).exp()
    return ratio, torch.where(advantages[:, None] > 0, ratio.clamp(max=HIGH), ratio.clamp(min=LOW))


@fused
def policy_loss_forward(new, old, anchor, advantages, is_scored):
    gap = anchor - new
    losses = KL_WEIGHT * (gap.expm1() - gap) - bounded_ratio(new, old, advantages)[1] * advantages[:, None]
    return torch.where(is_scored, losses, 0).sum(-1) / is_scored.sum(-1).clamp(min=1)


@wide
def policy_loss_backward(grad, y, new, old, anchor, advantages, is_scored, two_sided=False, kl_share=1):
    ratio, bounded = bounded_ratio(new, old, advantages)
    is_free = (ratio > LOW) & (ratio < HIGH) if two_sided else ratio == bounded
    scale = grad[:, None] * is_scored / row_sum(is_scored).clamp(min=1)
    gain = scale * advantages[:, None] * ratio * is_free
    pull = scale * KL_WEIGHT * (anchor - new).expm1()
    return -gain - kl_share * pull, gain, pull, -(scale * bounded).sum(-1), None


def jensen_shannon_reference(student, teacher):
    student, teacher = softmax(student), softmax(teacher)
    mixture = MIX * teacher + (1 - MIX) * student
    return (MIX * teacher * (teacher / mixture).log() + (1 - MIX) * student * (student / mixture).log()).sum(
        -1
    )


def shares_and_excesses(student, teacher):
    student, teacher = student.log_softmax(-1), teacher.log_softmax(-1)
    mixture = torch.logaddexp(student + math.log(1 - MIX), teacher + math.log(MIX))
    return (student.exp(), (1 - MIX) * (student - mixture)), (teacher.exp(), MIX * (teacher - mixture))


@fused
def jensen_shannon_forward(student, teacher):
    return sum(shares * excess for shares, excess in shares_and_excesses(student, teacher)).sum(-1)


@wide
def jensen_shannon_backward(grad, y, student, teacher, through_log_softmax=True):
    return tuple(
        grad[:, None] * shares * (excess - row_sum(shares * excess) * through_log_softmax)
        for shares, excess in shares_and_excesses(student, teacher)
    )


def odds_ratio_reference(chosen, rejected, is_chosen, is_rejected):
    good = ((chosen * is_chosen).sum(-1) / is_chosen.sum(-1)).exp()
    bad = ((rejected * is_rejected).sum(-1) / is_rejected.sum(-1)).exp()
    return -good.log() + 0.1 * (1 + (bad / (1 - bad)) / (good / (1 - good))).log()


def odds_ratio(chosen, rejected, is_chosen, is_rejected):
    good = chosen.masked_fill(~is_chosen, 0).sum(-1) / is_chosen.sum(-1)
    bad = rejected.masked_fill(~is_rejected, 0).sum(-1) / is_rejected.sum(-1)
    log_odds = (good - bad) - ((-good.expm1()).log() - (-bad.expm1()).log())
    return -good - 0.1 * functional.logsigmoid(log_odds)


linear_loss = with_backward(linear_loss_forward, linear_loss_backward)
sharded_loss = with_backward(sharded_loss_forward, sharded_loss_backward)
policy_loss = with_backward(policy_loss_forward, policy_loss_backward)
jensen_shannon = with_backward(jensen_shannon_forward, jensen_shannon_backward)

RIGHT = [
    *right("fused_linear_cross_entropy", linear_loss, linear_loss_reference, *TOKENS),
    *right("online_log_probability_and_entropy", token_statistics, token_statistics_reference, *VOCABULARY),
    *right("sharded_capped_cross_entropy", sharded_loss, capped_loss_reference, *SHARDED),
    *right("clipped_policy_loss", policy_loss, policy_loss_reference, *ROLLOUTS),
    *right("jensen_shannon_distillation", jensen_shannon, jensen_shannon_reference, *TWO_MODELS),
    *right("unfused_odds_ratio_loss", odds_ratio, odds_ratio_reference, *PAIRS),
]

WRONG = [
    *faulty(
        "shard_misses_its_first_label",
        sharded_loss_forward,
        {"is_from_start": torch.gt},
        capped_loss_reference,
        *SHARDED,
    ),
    *faulty_backward(
        "policy_gradient_clipped_on_both_sides",
        policy_loss,
        {"two_sided": True},
        policy_loss_reference,
        *ROLLOUTS,
    ),
    *faulty_backward(
        "jensen_shannon_skips_log_softmax_slope",
        jensen_shannon,
        {"through_log_softmax": False},
        jensen_shannon_reference,
        *TWO_MODELS,
    ),
]

SUBTLE = [
    *faulty_backward(
        "linear_loss_weight_chunks_added_in_half",
        linear_loss,
        {"total_as_weight": True},
        linear_loss_reference,
        *MANY_TOKENS,
        dtypes=HALF,
    ),
    *faulty_backward(
        "capped_loss_slope_taken_as_one",
        sharded_loss,
        {"cap_bends": False},
        capped_loss_reference,
        *SHARDED,
        dtypes=FLOAT32 + FLOAT16,
    ),
    *faulty_backward(
        "policy_gradient_drops_kl_term", policy_loss, {"kl_share": 0}, policy_loss_reference, *ROLLOUTS
    ),
]

CASES = RIGHT + WRONG + SUBTLE
