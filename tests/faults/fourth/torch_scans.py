"""Delta rules, state-space scans and short convolutions in PyTorch."""

import math

import torch
from torch.nn import functional

from ..corpus import HALF, OUTPUT
from ..first.torch_tools import fused, hide_future, silu, widen
from ..makers import gains, normal, uniform
from .inputs import float32, unit_rows
from .torch_tools import faulty, faulty_backward, right, rounded, silu_slope, wide, with_backward

DELTA = (
    normal(2, 27, 12),
    unit_rows(2, 27, 12),
    normal(2, 27, 8),
    uniform(2, 27, low=-0.2, high=-0.01),
    uniform(2, 27, low=0.1, high=0.9),
)
DELTA_STEP = (
    normal(4, 16),
    unit_rows(4, 16),
    normal(4, 24),
    uniform(4, low=-0.5, high=-0.05),
    uniform(4, low=0.2, high=0.9),
    float32(normal(4, 16, 24)),
)
SELECTIVE = (
    normal(24, 10),
    normal(24, 10, mean=-1.5),
    float32(uniform(10, 6, low=-4, high=-0.3)),
    normal(24, 6),
    normal(24, 6),
    gains(10),
)
DUAL = (normal(2, 96, 8), uniform(2, 96, low=-0.9, high=-0.02), normal(96, 8), normal(96, 8))
CHANNEL_GATES = (normal(28, 12), normal(28, 12), normal(28, 10), uniform(28, 12, low=-0.4, high=-0.01))
CONV = (normal(2, 12, 30), normal(2, 12, 3), normal(12, 4, scale=0.5), normal(12, scale=0.2))


def delta_step_reference(q, k, v, log_decay, rate, state):
    k, rate = k[..., None], rate[:, None, None]
    state = log_decay.exp()[:, None, None] * (state - rate * k @ (k.mT @ state)) + rate * k @ v[:, None]
    return (q[:, None] @ state)[:, 0] / math.sqrt(q.shape[-1]), state


def delta_reference(q, k, v, log_decay, rate):
    state, rows = q.new_zeros(len(q), q.shape[-1], v.shape[-1]), []
    for at in range(q.shape[1]):
        row, state = delta_step_reference(q[:, at], k[:, at], v[:, at], log_decay[:, at], rate[:, at], state)
        rows.append(row)
    return torch.stack(rows, 1)


def delta_step(q, k, v, log_decay, rate, state, recalls_after_decay=True):
    dtype = q.dtype
    q, k, v, log_decay, rate = map(widen, (q, k, v, log_decay, rate))
    decayed = state * log_decay.exp()[:, None, None]
    recalled = ((decayed if recalls_after_decay else state) * k[..., None]).sum(1)
    state = decayed + k[..., None] * ((v - recalled) * rate[:, None])[:, None]
    return (state * (q * q.shape[-1] ** -0.5)[..., None]).sum(1).to(dtype), state


def decays_between(totals):
    """From a column of running sums of log decays, what is left at each step of each earlier one."""
    return hide_future(totals - totals.mT).exp()


@fused
def chunked_delta(q, k, v, log_decay, rate, carried=lambda state: state, chunk=8):
    state, rows = q.new_zeros(len(q), q.shape[-1], v.shape[-1]), []
    parts = (
        x.split(chunk, 1) for x in (q * q.shape[-1] ** -0.5, k, v, log_decay[..., None], rate[..., None])
    )
    for queries, keys, values, logs, rates in zip(*parts, strict=True):
        totals = logs.cumsum(1)
        decays = decays_between(totals)
        overlaps = (rates * (keys @ keys.mT) * decays).tril(-1)
        errors = rates * (values - totals.exp() * keys @ state)
        writes = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)
        rows.append(totals.exp() * queries @ state + (queries @ keys.mT * decays) @ writes)
        state = carried(totals[:, -1:].exp() * state + (keys * (totals[:, -1:] - totals).exp()).mT @ writes)
    return torch.cat(rows, 1)


def selective_reference(x, raw_step, a, b, c, skip):
    state, rows = torch.zeros_like(a), []
    for at in range(len(x)):
        step = raw_step[at, :, None].exp().log1p()
        state = (step * a).exp() * state + step * x[at, :, None] * b[at]
        rows.append(state @ c[at] + skip * x[at])
    return torch.stack(rows)


def doubling_scan(decays, pushes):
    reach = 1
    while reach < len(pushes):
        pushes = torch.cat([pushes[:reach], pushes[reach:] + decays[reach:] * pushes[:-reach]])
        decays = torch.cat([decays[:reach], decays[reach:] * decays[:-reach]])
        reach *= 2
    return pushes


def selective_states(x, raw_step, a, b):
    step = functional.softplus(raw_step)[..., None]
    decays, pushes = (step * a).exp(), step * x[..., None] * b[:, None]
    return step, decays, doubling_scan(decays, pushes)


@fused
def selective_forward(x, raw_step, a, b, c, skip):
    return (selective_states(x, raw_step, a, b)[2] * c[:, None]).sum(-1) + skip * x


@wide
def selective_backward(grad, y, x, raw_step, a, b, c, skip, step_slope=torch.sigmoid):
    step, decays, states = selective_states(x, raw_step, a, b)
    pulls = doubling_scan(decays.roll(-1, 0).flip(0), (grad[..., None] * c[:, None]).flip(0)).flip(0)
    through_decay = pulls * decays * torch.cat([torch.zeros_like(states[:1]), states[:-1]])
    through_push = (pulls * b[:, None]).sum(-1)
    return (
        through_push * step[..., 0] + grad * skip,
        ((through_decay * a).sum(-1) + through_push * x) * step_slope(raw_step),
        (through_decay * step).sum(0),
        (pulls * step * x[..., None]).sum(1),
        (states * grad[..., None]).sum(1),
        (grad * x).sum(0),
    )


def dual_reference(x, log_decay, b, c):
    state, rows = x.new_zeros(len(x), x.shape[-1], b.shape[-1]), []
    for at in range(len(b)):
        state = log_decay[:, at, None, None].exp() * state + x[:, at, :, None] * b[at]
        rows.append(state @ c[at])
    return torch.stack(rows, 1)


def chunked_dual(x, log_decay, b, c, totals_as_input=False, chunk=32):
    """The state is carried in float32, and every operand of a product is in the input's type."""
    dtype = x.dtype
    x, log_decay, b, c = map(widen, (x, log_decay[..., None], b, c))
    state, rows = x.new_zeros(len(x), b.shape[-1], x.shape[-1]), []
    for values, logs, keys, queries in zip(*(y.split(chunk, -2) for y in (x, log_decay, b, c)), strict=True):
        totals = rounded(logs.cumsum(1), dtype if totals_as_input else logs.dtype)
        within = rounded(queries @ keys.T * decays_between(totals), dtype) @ values
        rows.append(within + totals.exp() * (queries @ rounded(state, dtype)))
        state = (
            totals[:, -1:].exp() * state + rounded(keys * (totals[:, -1:] - totals).exp(), dtype).mT @ values
        )
    return torch.cat(rows, 1).to(dtype)


def channel_gated_reference(q, k, v, log_decay):
    state, rows = q.new_zeros(q.shape[-1], v.shape[-1]), []
    for at in range(len(q)):
        state = log_decay[at, :, None].exp() * state + k[at].outer(v[at])
        rows.append(q[at] @ state)
    return torch.stack(rows)


@fused
def channel_gated(q, k, v, log_decay, chunk=8):
    state, rows = q.new_zeros(q.shape[-1], v.shape[-1]), []
    for queries, keys, values, logs in zip(*(x.split(chunk) for x in (q, k, v, log_decay)), strict=True):
        totals = logs.cumsum(0)
        decayed = queries * totals.exp()
        rows.append(decayed @ state + (decayed @ (keys * (-totals).exp()).T).tril() @ values)
        state = totals[-1, :, None].exp() * state + (keys * (totals[-1] - totals).exp()).T @ values
    return torch.cat(rows)


def conv_reference(x, history, taps, bias):
    line, length = torch.cat([history, x], -1), x.shape[-1]
    terms = (line[..., at : at + length] * taps[:, at, None] for at in range(taps.shape[-1]))
    return silu(sum(terms) + bias[:, None])


def windows_and_sums(x, history, taps, bias):
    windows = torch.cat([history, x], -1).unfold(-1, taps.shape[-1], 1)
    return windows, (windows * taps[:, None]).sum(-1) + bias[:, None]


@fused
def conv_forward(x, history, taps, bias, newest_first=False):
    return functional.silu(windows_and_sums(x, history.flip(-1) if newest_first else history, taps, bias)[1])


@wide
def conv_backward(grad, y, x, history, taps, bias, taps_see_history=True):
    windows, sums = windows_and_sums(x, history, taps, bias)
    if not taps_see_history:
        windows, _ = windows_and_sums(x, torch.zeros_like(history), taps, bias)
    slope, reach = grad * silu_slope(sums), history.shape[-1]
    line = (functional.pad(slope, (reach, reach)).unfold(-1, reach + 1, 1) * taps.flip(-1)[:, None]).sum(-1)
    return line[..., reach:], line[..., :reach], (windows * slope[..., None]).sum((0, 2)), slope.sum((0, 2))


selective = with_backward(selective_forward, selective_backward)
conv = with_backward(conv_forward, conv_backward)

RIGHT = [
    *right("chunked_gated_delta_rule", chunked_delta, delta_reference, *DELTA),
    *right("gated_delta_decode_step", delta_step, delta_step_reference, *DELTA_STEP, checks=OUTPUT),
    *right("selective_scan", selective, selective_reference, *SELECTIVE),
    *right("state_space_dual_rounded_operands", chunked_dual, dual_reference, *DUAL),
    *right("chunked_gated_linear_attention", channel_gated, channel_gated_reference, *CHANNEL_GATES),
    *right("short_conv_with_history", conv, conv_reference, *CONV),
]

WRONG = [
    *faulty(
        "delta_step_recalls_before_decay",
        delta_step,
        {"recalls_after_decay": False},
        delta_step_reference,
        *DELTA_STEP,
    ),
    *faulty("conv_history_reversed", conv_forward, {"newest_first": True}, conv_reference, *CONV),
    *faulty_backward(
        "delta_state_gradient_stops_at_chunks",
        chunked_delta,
        {"carried": torch.detach},
        delta_reference,
        *DELTA,
    ),
    *faulty_backward(
        "selective_step_misses_softplus_slope",
        selective,
        {"step_slope": torch.ones_like},
        selective_reference,
        *SELECTIVE,
    ),
    *faulty_backward(
        "conv_tap_gradient_ignores_history", conv, {"taps_see_history": False}, conv_reference, *CONV
    ),
]

SUBTLE = [
    *faulty(
        "decay_totals_stored_in_half",
        chunked_dual,
        {"totals_as_input": True},
        dual_reference,
        *DUAL,
        dtypes=HALF,
    ),
]

CASES = RIGHT + WRONG + SUBTLE
