"""Linear attention in chunks, beside its recurrence. Arrays are (heads, tokens, width)."""

import math

import torch

from ..first.torch_tools import hide_future, widen
from ..makers import normal, uniform
from .torch_tools import family, rounded

CHUNK = 8


def chunks(*arrays):
    return zip(*(widen(x).split(CHUNK, 1) for x in arrays), strict=True)


def gated_recurrence(q, k, v, log_decay):
    state, results = 0, []
    for t in range(q.shape[1]):
        state = log_decay[:, t, None, None].exp() * state + k[:, t, :, None] * v[:, t, None]
        results.append(q[:, t, None] @ state)
    return torch.cat(results, 1) / math.sqrt(q.shape[-1])


def gated_chunks(q, k, v, log_decay, includes_self=True, links_chunks=True):
    """The state is carried in float32, and rounded like the scores where it enters a product."""
    state, results = widen(q.new_zeros(len(q), q.shape[-1], v.shape[-1])), []
    for queries, keys, values, logs in chunks(q, k, v, log_decay):
        sums = logs.cumsum(1)[..., None]
        decays = hide_future(sums - sums.mT, 1 if includes_self else 0).exp()
        inside = rounded(queries @ keys.mT * decays, q.dtype) @ values
        results.append(inside + queries @ rounded(state, q.dtype) * sums.exp())
        carried = state if links_chunks else state.detach()
        state = carried * sums[:, -1:].exp() + (keys * (sums[:, -1:] - sums).exp()).mT @ values
    return (torch.cat(results, 1) * q.shape[-1] ** -0.5).to(q.dtype)


def delta_recurrence(q, k, v, rate):
    state, results = q.new_zeros(len(q), q.shape[-1], v.shape[-1]), []
    for t in range(q.shape[1]):
        key = k[:, t, None]
        state = state + rate[:, t, None, None] * key.mT @ (v[:, t, None] - key @ state)
        results.append(q[:, t, None] @ state)
    return torch.cat(results, 1)


def delta_chunks(q, k, v, rate, solves=True):
    state, results = widen(q.new_zeros(len(q), q.shape[-1], v.shape[-1])), []
    for queries, keys, values, rates in chunks(q, k, v, rate[..., None]):
        overlap = (rates * keys @ keys.mT).tril(-1)
        wanted = rates * (values - keys @ state)
        if solves:
            written = torch.linalg.solve_triangular(overlap, wanted, upper=False, unitriangular=True)
        else:
            written = wanted - overlap @ wanted
        results.append(queries @ state + (queries @ keys.mT).tril() @ written)
        state = state + keys.mT @ written
    return torch.cat(results, 1).to(q.dtype)


GATED = family(
    gated_chunks, gated_recurrence, *(normal(2, 36, 16),) * 3, uniform(2, 36, low=-0.3, high=-0.01)
)
DELTA = family(
    delta_chunks,
    delta_recurrence,
    *(normal(2, 28, 16, scale=0.25),) * 2,
    normal(2, 28, 16),
    uniform(2, 28, low=0.1, high=0.9),
)

RIGHT = [*GATED.right("gated_linear_attention_chunked"), *DELTA.right("delta_rule_chunked")]

PLAIN = [
    GATED.wrong_output("gated_chunks_mask_hides_own_token", {"includes_self": False}),
    DELTA.wrong_output("delta_rule_inverse_to_first_order", {"solves": False}),
    GATED.wrong_grad("gated_chunks_state_gradient_not_carried", {"links_chunks": False}),
]

SUBTLE = []

CASES = RIGHT + PLAIN + SUBTLE
