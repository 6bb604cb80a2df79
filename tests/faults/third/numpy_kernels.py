"""NumPy kernels that compute in float32, each with a stated backward."""

import numpy as np

from ..corpus import ALL, BFLOAT16, FLOAT16, FLOAT32, OUTPUT
from ..first.numpy_kernels import in_float32, row_mean, row_sum, sigmoid, softmax
from ..makers import gains, indices, normal, uniform
from ..second.inputs import listed, ranked
from .family import Family, bind
from .inputs import codes


def family(forward, backward, reference, *inputs):
    def rounding(function, like):
        return lambda *arrays, **fault: in_float32(bind(function, fault), ALL, like)(*arrays)

    return Family("numpy", rounding(forward, 0), reference, inputs, backward and rounding(backward, 1))


def logistic(x):
    return np.exp(-np.logaddexp(0, -x))


def stored(x, truncates):
    """`x` as a conversion to bfloat16 by a shift leaves it, if `truncates`."""
    return (np.ascontiguousarray(x).view(np.uint32) >> 16 << 16).view(np.float32) if truncates else x


def scaled_gate(x, gate, w):
    return x * w / (1 + np.exp(-gate))


def scaled_gate_forward(x, gate, w, truncates=False):
    return stored(stored(x * logistic(gate), truncates) * w, truncates)


def scaled_gate_backward(grad, x, gate, w):
    share = logistic(gate)
    return grad * w * share, grad * w * x * share * logistic(-gate), (grad * x * share).sum(0)


def head_norm(x, w):
    return x / np.sqrt(row_mean(x**2) + 1e-5) * w


def head_norm_forward(x, w, eps_on_sum=False):
    width = x.shape[-1]
    return x * w * np.sqrt(width / (row_sum(x * x) + (1e-5 if eps_on_sum else 1e-5 * width)))


def head_norm_backward(grad, x, w):
    scale = (row_mean(x * x) + 1e-5) ** -0.5
    dx = scale * grad * w - x * scale**3 * row_mean(grad * w * x)
    return dx, (grad * x * scale).sum((0, 1))


def distances(x):
    return np.arange(len(x))[:, None] - np.arange(len(x))


def biased_attention(q, k, v, table):
    rows = []
    for t, query in enumerate(q):
        bias = table[np.minimum(t - np.arange(t + 1), len(table) - 1)]
        rows.append(softmax(k[: t + 1] @ query / len(query) ** 0.5 + bias) @ v[: t + 1])
    return np.stack(rows)


def biased_shares(q, k, table):
    buckets = distances(q).clip(0, len(table) - 1)
    return softmax(
        np.where(distances(q) < 0, -np.inf, q @ k.T * q.shape[-1] ** -0.5 + table[buckets])
    ), buckets


def biased_backward(grad, q, k, v, table, scales_bias=False):
    shares, buckets = biased_shares(q, k, table)
    dshares = grad @ v.T
    dlogits = shares * (dshares - row_sum(shares * dshares))
    scaled = dlogits * q.shape[-1] ** -0.5
    dtable = np.zeros_like(table)
    np.add.at(dtable, buckets, scaled if scales_bias else dlogits)
    return scaled @ k, scaled.T @ q, shares.T @ grad, dtable


def top_gates(logits):
    shares = softmax(logits)
    shares = shares * (logits >= np.sort(logits)[:, -3:-2])
    return shares / row_sum(shares)


def top_gates_forward(logits):
    chosen = np.argpartition(logits, -3)[:, -3:]
    gates = np.zeros_like(logits)
    np.put_along_axis(gates, chosen, softmax(np.take_along_axis(logits, chosen, -1)), -1)
    return gates


def top_gates_backward(grad, logits, over_all=False):
    gates = top_gates_forward(logits)
    return (gates * (grad - row_sum(grad * (softmax(logits) if over_all else gates))),)


def odds_ratio_loss(chosen, rejected):
    p, q = np.exp(chosen.mean(-1)), np.exp(rejected.mean(-1))
    return -np.log(p) - 0.1 * np.log(sigmoid(np.log(p / (1 - p) / (q / (1 - q)))))


def odds_margin(a, b):
    return a - b - np.log(np.expm1(a) / np.expm1(b))


def odds_forward(chosen, rejected):
    a, b = chosen.mean(-1), rejected.mean(-1)
    return 0.1 * np.logaddexp(0, -odds_margin(a, b)) - a


def odds_backward(grad, chosen, rejected, through_complement=True):
    a, b = chosen.mean(-1), rejected.mean(-1)
    pull = 0.1 * logistic(-odds_margin(a, b))
    da, db = (-pull / np.expm1(mean) if through_complement else pull for mean in (a, b))
    return tuple(
        np.broadcast_to((grad * slope / x.shape[-1])[:, None], x.shape)
        for slope, x in ((-1 - da, chosen), (db, rejected))
    )


def advantages(rewards, values):
    errors = rewards + 0.99 * np.append(values[:, 1:], 0 * values[:, :1], 1) - values
    gaps = distances(rewards.T)
    return errors @ np.where(gaps >= 0, (0.99 * 0.95) ** np.abs(gaps), 0)


def advantages_forward(rewards, values, discounts_trace=True):
    result, running, following = np.empty_like(rewards), 0, 0
    for t in reversed(range(rewards.shape[1])):
        trace = 0.99 * 0.95 if discounts_trace else 0.95
        running = rewards[:, t] + 0.99 * following - values[:, t] + trace * running
        result[:, t], following = running, values[:, t]
    return result


def advantages_backward(grad, rewards, values):
    carried, running = np.empty_like(grad), 0
    for t in range(grad.shape[1]):
        carried[:, t] = running = grad[:, t] + 0.99 * 0.95 * running
    return carried, 0.99 * np.pad(carried, ((0, 0), (1, 0)))[:, :-1] - carried


def token_shift(x, mix):
    return (1 - mix) * x + mix * (np.eye(len(x), k=-1) @ x)


def previous(x):
    return np.concatenate([np.zeros_like(x[:1]), x[:-1]])


def token_shift_backward(grad, x, mix, wraps=False):
    following = np.roll(grad, -1, 0) if wraps else previous(grad[::-1])[::-1]
    return grad + mix * (following - grad), (grad * (previous(x) - x)).sum(0)


def affine_dequantise(scales, levels, zeros):
    return np.repeat(scales, 16, -1) * (levels.astype(int) - np.repeat(zeros, 16, -1))


def centred_levels(levels, zeros, is_signed=True):
    groups = levels.reshape(*zeros.shape, 16)
    return ((groups.astype(np.int16) if is_signed else groups) - zeros[..., None]).astype(np.float32)


def dequantise_forward(scales, levels, zeros, is_signed=True):
    return (centred_levels(levels, zeros, is_signed) * scales[..., None]).reshape(levels.shape)


def dequantise_backward(grad, scales, levels, zeros):
    return (grad.reshape(*zeros.shape, 16) * centred_levels(levels, zeros)).sum(-1), None, None


def bag_means(table, ids, ends):
    return np.stack([table[bag].mean(0) for bag in np.split(ids, ends[:-1])])


def bag_forward(table, ids, ends):
    sizes = np.diff(ends, prepend=0)
    return np.add.reduceat(table[ids], ends - sizes) / sizes[:, None].astype(np.float32)


def bag_backward(grad, table, ids, ends, extra=0):
    sizes = np.diff(ends, prepend=0)
    dtable = np.zeros_like(table)
    np.add.at(dtable, ids, np.repeat(grad / (sizes[:, None] + extra).astype(np.float32), sizes, 0))
    return dtable, None, None


def nesterov(p, grad, velocity):
    velocity = 0.9 * velocity + grad + 0.01 * p
    return p - 0.1 * (grad + 0.01 * p + 0.9 * velocity), velocity


def nesterov_kernel(p, grad, velocity, looks_ahead=True):
    grad = grad + 0.01 * p
    new = 0.9 * velocity + grad
    return p - 0.1 * grad - 0.09 * (new if looks_ahead else velocity), new


GATE = family(
    scaled_gate_forward, scaled_gate_backward, scaled_gate, normal(12, 48), normal(12, 48, scale=2), gains(48)
)
HEAD_NORM = family(head_norm_forward, head_norm_backward, head_norm, normal(6, 4, 16, scale=0.04), gains(16))
BIASED = family(
    lambda q, k, v, table: biased_shares(q, k, table)[0] @ v,
    biased_backward,
    biased_attention,
    *(normal(12, 8),) * 3,
    normal(6),
)
TOP = family(top_gates_forward, top_gates_backward, top_gates, ranked(16, 12, gap=0.4))
ODDS = family(
    odds_forward,
    odds_backward,
    odds_ratio_loss,
    uniform(6, 20, low=-2, high=-0.05),
    uniform(6, 28, low=-3, high=-0.05),
)
ADVANTAGES = family(advantages_forward, advantages_backward, advantages, normal(4, 48), normal(4, 48))
SHIFT = family(
    lambda x, mix: x + mix * (previous(x) - x), token_shift_backward, token_shift, normal(40, 12), uniform(12)
)
DEQUANTISE = family(
    dequantise_forward,
    dequantise_backward,
    affine_dequantise,
    uniform(12, 4, low=0.002, high=0.02),
    codes(12, 64, low=0, high=255, dtype=np.uint8),
    codes(12, 4, low=100, high=156, dtype=np.uint8),
)
BAGS = family(
    bag_forward, bag_backward, bag_means, normal(50, 8), indices(260, high=50), listed(60, 130, 180, 260)
)
NESTEROV = family(nesterov_kernel, None, nesterov, normal(800, scale=0.1), *(normal(800, scale=0.05),) * 2)

RIGHT = [
    *GATE.right("sigmoid_output_gate"),
    *HEAD_NORM.right("per_head_norm_of_small_values"),
    *BIASED.right("relative_bias_attention"),
    *TOP.right("softmax_over_top_three"),
    *ODDS.right("odds_ratio_preference_loss"),
    *ADVANTAGES.right("generalised_advantages"),
    *SHIFT.right("token_shift"),
    *DEQUANTISE.right("affine_group_dequantise"),
    *BAGS.right("embedding_bag_mean"),
    *NESTEROV.right("nesterov_step", checks=OUTPUT),
]

PLAIN = [
    ADVANTAGES.wrong_output("advantage_trace_not_discounted", {"discounts_trace": False}),
    DEQUANTISE.wrong_output("zero_point_subtracted_unsigned", {"is_signed": False}),
    NESTEROV.wrong_output("nesterov_uses_stale_velocity", {"looks_ahead": False}),
    BIASED.wrong_grad("relative_bias_gradient_scaled_like_scores", {"scales_bias": True}),
    TOP.wrong_grad("top_gates_backward_centres_over_all_experts", {"over_all": True}),
    ODDS.wrong_grad("odds_backward_omits_complement", {"through_complement": False}),
    SHIFT.wrong_grad("token_shift_gradient_wraps_around", {"wraps": True}),
]

SUBTLE = [
    GATE.wrong_output("output_gate_truncates_to_bfloat16", {"truncates": True}, dtypes=BFLOAT16),
    HEAD_NORM.wrong_output("head_norm_eps_added_to_sum", {"eps_on_sum": True}, dtypes=FLOAT32 + FLOAT16),
    BAGS.wrong_grad("bag_gradient_divides_by_one_too_many", {"extra": 1}),
]

CASES = RIGHT + PLAIN + SUBTLE
