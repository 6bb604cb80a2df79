"""Token, distillation and preference losses."""

import math

import torch
from torch.nn import functional

from ..corpus import FLOAT16, FLOAT32
from ..first.torch_tools import fused, one_hot, row_sum
from ..makers import indices, normal, uniform
from .inputs import IGNORED, around, labels, spans
from .torch_tools import family, hand_written, rounded

CHUNK = 16
Z_WEIGHT = 1e-4
MIX = 0.3
CLIP = 0.2
KL_WEIGHT = 0.04


def token_losses(logits, targets, **options):
    return functional.cross_entropy(logits, targets.long(), reduction="none", **options)


def picked(x, targets):
    return x.gather(-1, targets.long().clamp(min=0)[..., None])[..., 0]


def linear_forward(kept, hidden, head, targets, means_of_chunks=False):
    sums, counts = [], []
    for rows, wanted in zip(hidden.split(CHUNK), targets.split(CHUNK), strict=True):
        logits = rounded(rows @ head.T, kept.dtype)
        sums.append(torch.where(wanted == IGNORED, 0, logits.logsumexp(-1) - picked(logits, wanted)).sum())
        counts.append((wanted != IGNORED).sum())
    sums, counts = torch.stack(sums), torch.stack(counts)
    kept.count = counts.sum()
    return (sums / counts).mean() if means_of_chunks else sums.sum() / kept.count


def linear_backward(kept, grad, hidden, head, targets, takes_tail=True):
    dhidden, dhead = [], torch.zeros_like(head)
    for rows, wanted in zip(hidden.split(CHUNK), targets.split(CHUNK), strict=True):
        logits = rounded(rows @ head.T, kept.dtype)
        dlogits = (logits.softmax(-1) - one_hot(wanted, logits)) * (wanted != IGNORED)[:, None]
        dlogits = rounded(dlogits, kept.dtype)
        dhidden.append(dlogits @ head)
        if takes_tail or len(rows) == CHUNK:
            dhead = dhead + dlogits.T @ rows
    return torch.cat(dhidden) * (grad / kept.count), dhead * (grad / kept.count), None


def z_loss(logits, targets):
    return token_losses(logits, targets) + Z_WEIGHT * logits.logsumexp(-1) ** 2 * (targets != IGNORED)


def online_forward(kept, logits, targets):
    top, total = torch.full_like(logits[:, :1], -math.inf), 0
    for block in logits.split(1024, -1):
        new_top = torch.maximum(top, block.amax(-1, keepdim=True))
        top, total = new_top, total * (top - new_top).exp() + row_sum((block - new_top).exp())
    kept.lse = top + total.log()
    lse = kept.lse[:, 0]
    return torch.where(targets == IGNORED, 0, lse - picked(logits, targets) + Z_WEIGHT * lse * lse)


def online_backward(kept, grad, logits, targets, skips_ignored=True):
    slope = (logits - kept.lse).exp() * (1 + 2 * Z_WEIGHT * kept.lse) - one_hot(targets, logits)
    if skips_ignored:
        grad = grad.masked_fill(targets == IGNORED, 0)
    return grad[:, None] * slope, None


def next_token_forward(kept, logits, ids):
    kept.lse = logits[:-1].logsumexp(-1, keepdim=True)
    return (kept.lse[:, 0] - picked(logits[:-1], ids[1:])).mean()


def next_token_backward(kept, grad, logits, ids, counts_last=False):
    slope = (logits[:-1] - kept.lse).exp() - one_hot(ids[1:], logits)
    return functional.pad(slope, (0, 0, 0, 1)) * (grad / len(logits if counts_last else slope)), None


def sharded_smoothed_loss(logits, targets):
    """Soft-capped logits in four shards, each of which gives a maximum and three sums."""
    capped = 30 * (logits / 30).tanh()
    shards, hits = capped.chunk(4, -1), one_hot(targets, logits).chunk(4, -1)
    top = torch.stack([shard.amax(-1, keepdim=True) for shard in shards]).amax(0).detach()
    total = sum((shard - top).exp().sum(-1) for shard in shards)
    target = sum(((shard - top) * hit).sum(-1) for shard, hit in zip(shards, hits, strict=True))
    mean = sum((shard - top).sum(-1) for shard in shards) / logits.shape[-1]
    return total.log() - 0.9 * target - 0.1 * mean


def divergence(p, q):
    return (p * (p / q).log()).sum(-1)


def jensen_shannon(student, teacher):
    q, p = student.softmax(-1), teacher.softmax(-1)
    blend = MIX * p + (1 - MIX) * q
    return MIX * divergence(p, blend) + (1 - MIX) * divergence(q, blend)


def blend_forward(kept, student, teacher):
    logs = student.log_softmax(-1), teacher.log_softmax(-1)
    blend = torch.logaddexp(logs[0] + math.log(1 - MIX), logs[1] + math.log(MIX))
    kept.sides = [(log.exp(), log - blend) for log in logs]
    first, second = ((shares * gaps).sum(-1) for shares, gaps in kept.sides)
    return (1 - MIX) * first + MIX * second


def blend_backward(kept, grad, student, teacher, mix=MIX):
    first, second = (grad[:, None] * shares * (gaps - row_sum(shares * gaps)) for shares, gaps in kept.sides)
    return (1 - mix) * first, mix * second


def reverse_divergence(student, teacher, floor=0):
    log_q = (student / 2).log_softmax(-1)
    log_p = ((teacher / 2).softmax(-1) + floor).log() if floor else (teacher / 2).log_softmax(-1)
    return 4 * (log_q.exp() * (log_q - log_p)).sum(-1)


def preference_loss(policy, frozen, ids, is_reply):
    """The first half of the sequences is preferred to the second."""
    ratios = picked((policy.softmax(-1) / frozen.softmax(-1)).log()[:, :-1], ids[:, 1:])
    chosen, rejected = torch.where(is_reply[:, 1:], ratios, 0).sum(-1).chunk(2)
    return -(0.1 * (chosen - rejected)).sigmoid().log()


def preference_kernel(policy, frozen, ids, is_reply, shifts_mask=True):
    mask = is_reply[:, 1:] if shifts_mask else is_reply[:, :-1]
    ours, theirs = (
        ((picked(x[:, :-1], ids[:, 1:]) - x[:, :-1].logsumexp(-1)) * mask).sum(-1).chunk(2)
        for x in (policy, frozen)
    )
    return -functional.logsigmoid(0.1 * ((ours[0] - ours[1]) - (theirs[0] - theirs[1])))


def clipped_policy_loss(new, old, frozen, advantage):
    ratio = new.exp() / old.exp()
    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
    return (KL_WEIGHT * (frozen.exp() / new.exp() - (frozen - new) - 1) - gain).mean(-1)


def policy_forward(kept, new, old, frozen, advantage):
    kept.ratio, kept.drift = (new - old).exp(), (frozen - new).expm1()
    kept.used = torch.where(advantage > 0, kept.ratio.clamp(max=1 + CLIP), kept.ratio.clamp(min=1 - CLIP))
    return (KL_WEIGHT * (kept.drift - (frozen - new)) - kept.used * advantage).mean(-1)


def policy_backward(kept, grad, new, old, frozen, advantage, one_sided=True):
    grad = grad[:, None] / new.shape[-1]
    is_free = kept.used == kept.ratio if one_sided else (kept.ratio - 1).abs() <= CLIP
    push, pull = grad * advantage * kept.ratio * is_free, grad * KL_WEIGHT * kept.drift
    return -push - pull, push, pull, -row_sum(grad * kept.used)


LINEAR = family(
    hand_written(linear_forward, linear_backward),
    lambda hidden, head, targets: functional.cross_entropy(hidden @ head.T, targets.long()),
    normal(53, 32),
    normal(200, 32, scale=0.4),
    labels(53, 200, ignored=range(14)),
)
ONLINE = family(
    hand_written(online_forward, online_backward, torch.float32),
    z_loss,
    normal(5, 8000, scale=2.5),
    labels(5, 8000, ignored=[3]),
)
BLEND = family(hand_written(blend_forward, blend_backward), jensen_shannon, *(normal(8, 300, scale=2),) * 2)
REVERSE = family(
    fused(reverse_divergence),
    lambda student, teacher: 4 * divergence((student / 2).softmax(-1), (teacher / 2).softmax(-1)),
    *(normal(8, 1000, scale=3),) * 2,
)
PREFERENCE = family(
    fused(preference_kernel),
    preference_loss,
    *(normal(6, 12, 40, scale=1.5),) * 2,
    indices(6, 12, high=40),
    spans(12, (3, 12), (5, 10), (2, 9), (3, 8), (5, 12), (2, 11)),
)
POLICY = family(
    hand_written(policy_forward, policy_backward),
    clipped_policy_loss,
    around(8, 40, centres=(-1.9, -1.55, -1.5, -1.45, -1.1), spread=0.03),
    uniform(8, 40, low=-1.53, high=-1.47),
    uniform(8, 40, low=-2, high=-1),
    normal(8, 1),
)

RIGHT = [
    *LINEAR.right("chunked_linear_cross_entropy"),
    *ONLINE.right("online_cross_entropy_with_z_loss", out_dtype="float32"),
    *BLEND.right("generalised_jensen_shannon"),
    *REVERSE.right("reverse_divergence_with_temperature"),
    *PREFERENCE.right("preference_loss_from_logits"),
    *POLICY.right("clipped_policy_loss"),
    *family(
        fused(sharded_smoothed_loss),
        lambda logits, targets: token_losses(30 * (logits / 30).tanh(), targets, label_smoothing=0.1),
        normal(10, 512, scale=6),
        labels(10, 512),
    ).right("sharded_capped_smoothed_cross_entropy"),
]

PLAIN = [
    LINEAR.on(*LINEAR.inputs[:2], labels(53, 200, ignored=range(15))).wrong_output(
        "chunked_loss_averages_chunk_means", {"means_of_chunks": True}, dtypes=FLOAT32 + FLOAT16
    ),
    PREFERENCE.wrong_output("preference_mask_not_shifted", {"shifts_mask": False}),
    LINEAR.wrong_grad("chunked_loss_head_gradient_misses_tail", {"takes_tail": False}),
    ONLINE.on(normal(12, 300, scale=2), labels(12, 300, ignored=[0, 1, 2, 7, 8])).wrong_grad(
        "ignored_tokens_get_gradient", {"skips_ignored": False}, out_dtype="float32"
    ),
    BLEND.wrong_grad("jensen_shannon_backward_swaps_weights", {"mix": 1 - MIX}),
    POLICY.wrong_grad("policy_clip_mask_ignores_advantage_sign", {"one_sided": False}),
]

SUBTLE = [
    REVERSE.wrong_output("divergence_adds_eps_inside_log", {"floor": 1e-6}, dtypes=FLOAT32 + FLOAT16),
    family(
        hand_written(next_token_forward, next_token_backward),
        lambda logits, ids: token_losses(logits[:-1], ids[1:]).mean(),
        normal(80, 48),
        labels(80, 48),
    ).wrong_grad("next_token_gradient_counts_last_position", {"counts_last": True}),
]

CASES = RIGHT + PLAIN + SUBTLE
