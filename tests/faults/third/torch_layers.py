"""Rotary embeddings, gated units, embeddings and adapters."""

import math

import torch
from torch.nn import functional

from ..corpus import FLOAT32, HALF
from ..first.torch_tools import fused, gelu, one_hot, silu, widen
from ..makers import indices, normal, weights
from .inputs import clear_of, counting, frequent_tokens
from .torch_tools import family, hand_written, rounded, steps

MAGNITUDE = 1 + 0.1 * math.log(4)
LIMIT = 7.0
ADAPTER_SCALE = 2.0


def plain_rates(width):
    return [10000 ** (-pair / width) for pair in range(0, width, 2)]


def stretched_rates(width):
    """Slow pairs are slowed four times more, fast ones left alone, and those between blended."""
    blends = [min(max((64 * rate / math.tau - 1) / 3, 0), 1) for rate in plain_rates(width)]
    return [rate * (blend + (1 - blend) / 4) for rate, blend in zip(plain_rates(width), blends, strict=True)]


def turn_pairs(x, positions, rates, interleaved):
    """One plane rotation for each rate. Channels beyond the pairs pass through."""
    columns = list(x.unbind(-1))
    for pair, rate in enumerate(rates):
        i, j = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + len(rates))
        angle = positions.to(x.dtype) * rate
        columns[i] = x[..., i] * angle.cos() - x[..., j] * angle.sin()
        columns[j] = x[..., i] * angle.sin() + x[..., j] * angle.cos()
    return torch.stack(columns, -1)


def partial_rotary(x, positions, rates_of_whole_head=False, narrow_rates=False):
    """Half of each head turns, with float32 angles and products in the input's dtype."""
    turned, passed = x.chunk(2, -1)
    width = turned.shape[-1]
    exponents = steps(width // 2, x).to(widen(x).dtype) * 2 / (x.shape[-1] if rates_of_whole_head else width)
    rates = 1 / 10000**exponents
    angles = (positions[:, None] * (rounded(rates, x.dtype) if narrow_rates else rates)).repeat(1, 2)
    first, second = turned.chunk(2, -1)
    swapped = torch.cat([-second, first], -1)
    return torch.cat([turned * angles.cos().to(x.dtype) + swapped * angles.sin().to(x.dtype), passed], -1)


def times_phase(x, phase):
    pairs = torch.complex(x[..., ::2], x[..., 1::2])
    return torch.view_as_real(pairs * phase.to(pairs.dtype)).flatten(-2)


def stretched_forward(kept, x, positions):
    rates = torch.tensor(stretched_rates(x.shape[-1]), dtype=torch.float64, device=x.device)
    angles = positions[:, None] * rates
    kept.phase = torch.complex(angles.cos(), angles.sin())
    return times_phase(x, MAGNITUDE * kept.phase)


def stretched_backward(kept, grad, x, positions, magnitude=MAGNITUDE):
    return times_phase(grad, magnitude * kept.phase.conj()), None


def geglu_forward(kept, packed):
    gate, up = packed.chunk(2, -1)
    return rounded(functional.gelu(gate), kept.dtype) * up


def geglu_backward(kept, grad, packed, peak=math.tau**-0.5):
    gate, up = packed.chunk(2, -1)
    below = 0.5 * torch.erfc(-gate * 0.5**0.5)
    slope = below + gate * peak * torch.exp(-0.5 * gate * gate)
    return (torch.cat([grad * up * slope, grad * rounded(gate * below, kept.dtype)], -1),)


def clamped_swiglu(gate, up):
    gate = torch.where(gate > LIMIT, LIMIT, gate)
    return silu(1.702 * gate) / 1.702 * (torch.where(up.abs() > LIMIT, LIMIT * up.sign(), up) + 1)


def eager_clamped_swiglu(gate, up):
    gate = gate.clamp(max=LIMIT)
    return (up.clamp(-LIMIT, LIMIT) + 1) * (gate * torch.sigmoid(gate * 1.702))


def clamped_backward(kept, grad, gate, up, masks_below=True):
    capped = gate.clamp(max=LIMIT)
    share = (1.702 * capped).sigmoid()
    slope = share * (1 + 1.702 * capped * (1 - share)) * (gate <= LIMIT)
    is_inside = (up.abs() if masks_below else up) <= LIMIT
    return grad * slope * (up.clamp(-LIMIT, LIMIT) + 1), grad * capped * share * is_inside


def embed(table, places, ids):
    return (one_hot(ids.flatten(), table.T) @ table).unflatten(0, ids.shape) * table.shape[1] ** 0.5 + places


def embed_forward(kept, table, places, ids):
    return table[ids.long()] * table.shape[1] ** 0.5 + places


def embed_backward(kept, grad, table, places, ids, scales=True):
    dtable = torch.zeros_like(table).index_put((ids.long(),), grad, accumulate=True)
    return dtable * (table.shape[1] ** 0.5 if scales else 1), grad.sum(0), None


def short_convolution(x, taps, bias):
    padded = functional.pad(x, (0, 0, len(taps) - 1, 0))
    return silu(torch.einsum("btcw,wc->btc", padded.unfold(1, len(taps), 1), taps) + bias)


def shifted_convolution(x, taps, bias):
    total = bias
    for lag, tap in enumerate(taps.flip(0)):
        total = total + functional.pad(x, (0, 0, lag, 0))[:, : x.shape[1]] * tap
    return functional.silu(total)


def adapted(x, w, down, up):
    return x @ (w + ADAPTER_SCALE * down @ up)


def adapter_forward(kept, x, w, down, up):
    kept.inner = rounded(x @ down, kept.dtype)
    return rounded(x @ w, kept.dtype) + ADAPTER_SCALE * kept.inner @ up


def adapter_backward(kept, grad, x, w, down, up, through_adapter=True):
    dinner = rounded(ADAPTER_SCALE * grad @ up.T, kept.dtype)
    dx = rounded(grad @ w.T, kept.dtype) + (dinner @ down.T if through_adapter else 0)
    return dx, x.T @ grad, x.T @ dinner, ADAPTER_SCALE * kept.inner.T @ grad


PARTIAL = family(
    partial_rotary,
    lambda x, positions: turn_pairs(x, positions, plain_rates(x.shape[-1] // 2), False),
    normal(2, 48, 32),
    counting(48),
)
STRETCHED = family(
    hand_written(stretched_forward, stretched_backward),
    lambda x, positions: MAGNITUDE * turn_pairs(x, positions, stretched_rates(x.shape[-1]), True),
    normal(3, 20, 16),
    indices(20, high=30000),
)
GEGLU = family(
    hand_written(geglu_forward, geglu_backward),
    lambda packed: gelu(packed.chunk(2, -1)[0]) * packed.chunk(2, -1)[1],
    normal(16, 256, scale=1.5),
)
CLAMPED = (clear_of(normal(16, 128, scale=2.6), -LIMIT, LIMIT, margin=0.1),) * 2
EMBEDDING = family(
    hand_written(embed_forward, embed_backward),
    embed,
    normal(80, 24, scale=0.05),
    normal(64, 24, scale=0.05),
    frequent_tokens(6, 64, vocabulary=80),
)
ADAPTER = family(
    hand_written(adapter_forward, adapter_backward),
    adapted,
    normal(20, 64),
    weights(64, 48),
    weights(64, 8),
    normal(8, 48, scale=0.03),
)

RIGHT = [
    *PARTIAL.right("partial_rotary_unfused"),
    *STRETCHED.right("stretched_rotary_complex"),
    *GEGLU.right("packed_geglu"),
    *EMBEDDING.right("scaled_token_and_position_embedding"),
    *ADAPTER.right("low_rank_adapter"),
    *family(eager_clamped_swiglu, clamped_swiglu, *CLAMPED).right("clamped_swiglu_unfused"),
    *family(
        fused(shifted_convolution), short_convolution, normal(2, 40, 24), weights(4, 24), normal(24)
    ).right("short_convolution_silu"),
    *family(
        lambda x, up, down: functional.relu(x @ up).square() @ down,
        lambda x, up, down: ((x @ up + (x @ up).abs()) / 2) ** 2 @ down,
        normal(12, 32),
        weights(32, 128),
        weights(128, 32),
    ).right("squared_relu_mlp_unfused"),
]

PLAIN = [
    PARTIAL.wrong_output("partial_rotary_rates_of_whole_head", {"rates_of_whole_head": True}),
    STRETCHED.wrong_grad("stretched_rotary_backward_omits_magnitude", {"magnitude": 1}),
    EMBEDDING.wrong_grad("embedding_backward_omits_scale", {"scales": False}),
    ADAPTER.wrong_grad("adapter_input_gradient_from_base_only", {"through_adapter": False}),
]

SUBTLE = [
    PARTIAL.on(normal(2, 128, 64), counting(128, start=256)).wrong_output(
        "rotary_rates_cast_with_the_model", {"narrow_rates": True}, dtypes=HALF
    ),
    GEGLU.wrong_grad("geglu_density_constant_of_five_digits", {"peak": 0.39894}, dtypes=FLOAT32),
    family(
        hand_written(lambda kept, gate, up: eager_clamped_swiglu(gate, up), clamped_backward),
        clamped_swiglu,
        *CLAMPED,
    ).wrong_grad("clamped_swiglu_lower_clamp_passes_gradient", {"masks_below": False}),
]

CASES = RIGHT + PLAIN + SUBTLE
