"""Training and sampling steps in NumPy. They compute in float32 and state their backward."""

from functools import partial

import numpy as np

from ..corpus import ALL, FLOAT16, FLOAT32, GRAD, OUTPUT, builders
from ..first.numpy_kernels import row_mean, row_sum, sigmoid, softmax
from ..makers import flags, normal, uniform
from ..second.inputs import ranked, row_scaled
from .inputs import around

right_case, wrong_case = builders("numpy")

DISCOUNT, TRACE = 0.99, 0.95
REACH = 0.2
EPS = 1e-6
REWARDS = uniform(5, 48)
EPISODES = (normal(4, 120, scale=0.3), normal(4, 121), flags(4, 120, share=0.04))
GUESSES = np.linspace(-1, 1, 90)
CRITIC = (
    around(GUESSES, -0.5, -0.1, 0.1, 0.5, jitter=0.04),
    around(GUESSES, 0, jitter=0.01),
    around(GUESSES, -1.2, 1.2, jitter=0.3),
)
PREFERENCES = (normal(2, 24, scale=6, mean=-60),) * 2
SEEN = (lambda rng: ranked(6, 60, gap=0.15)(rng) - 3, flags(6, 60, share=0.3))
LAYER = (normal(20, 30, scale=0.5), normal(20, 30, scale=0.01), uniform(20, 30, low=5e-5, high=2e-4))
CLIPPED = (row_scaled(8, 24, 1e-3, 1), normal(8, 24, scale=0.35))
SHIFTED = (normal(2, 10, 12), uniform(12))
HEAD = (normal(12, 8),) * 3
POLYNOMIAL = (normal(5, 40, scale=0.15), uniform(3, low=0.2, high=0.5))


def in_float32(function):
    """Load as float32 and round each result once, to the dtype of the first argument."""

    def kernel(*arrays, **change):
        dtype = arrays[0].dtype
        if dtype.name not in ALL:
            raise TypeError(f"This kernel takes {', '.join(ALL)}, not {dtype}.")
        result = function(*(x if x.dtype.kind in "iub" else x.astype(np.float32) for x in arrays), **change)
        if isinstance(result, tuple):
            return tuple(part.astype(dtype) for part in result)
        return result.astype(dtype)

    return kernel


def right(name, forward, backward, reference, *inputs):
    checks = OUTPUT + GRAD if backward else OUTPUT
    return right_case(
        name, forward, reference, *inputs, backward=backward, checks=checks, takes_float64=False
    )


def faulty(name, forward, change, reference, *inputs, **options):
    """`forward` with the keywords of `change`, which hold its one fault."""
    return wrong_case(name, partial(forward, **change), reference, *inputs, takes_float64=False, **options)


def faulty_backward(name, forward, backward, change, reference, *inputs, **options):
    options |= {"backward": partial(backward, **change), "checks": GRAD, "takes_float64": False}
    return wrong_case(name, forward, reference, *inputs, **options)


def group_advantages_reference(rewards):
    return (rewards - rewards.mean(-1, keepdims=True)) / (rewards.std(-1, ddof=1, keepdims=True) + 1e-4)


@in_float32
def group_advantages(rewards, lost_degrees=1):
    centred = rewards - row_mean(rewards)
    return centred / (np.sqrt(row_sum(centred * centred) / (rewards.shape[-1] - lost_degrees)) + 1e-4)


def traced_advantages_reference(rewards, values, is_last):
    surprises = rewards + DISCOUNT * np.where(is_last, 0, values[:, 1:]) - values[:, :-1]
    episodes = is_last.cumsum(-1) - is_last
    ahead = np.arange(rewards.shape[-1]) - np.arange(rewards.shape[-1])[:, None]
    counts = (ahead >= 0) & (episodes[..., None] == episodes[:, None])
    return (counts * (DISCOUNT * TRACE) ** abs(ahead) * surprises[:, None]).sum(-1)


@in_float32
def traced_advantages(rewards, values, is_last, trace_ends=True):
    result, running = np.empty_like(rewards), np.zeros_like(rewards[:, 0])
    for at in reversed(range(rewards.shape[-1])):
        goes_on = ~is_last[:, at]
        surprise = rewards[:, at] + DISCOUNT * values[:, at + 1] * goes_on - values[:, at]
        result[:, at] = running = surprise + DISCOUNT * TRACE * running * (goes_on if trace_ends else 1)
    return result


def critic_reference(values, old, returns):
    return np.maximum((values - returns) ** 2, (np.clip(values, old - REACH, old + REACH) - returns) ** 2) / 2


def critic_misses(values, old, returns):
    free, held = values - returns, old + np.clip(values - old, -REACH, REACH) - returns
    is_held = (abs(values - old) > REACH) & (abs(held) > abs(free))
    return np.where(is_held, held, free), is_held


@in_float32
def critic(values, old, returns):
    return 0.5 * critic_misses(values, old, returns)[0] ** 2


@in_float32
def critic_backward(grad, values, old, returns, clip_blocks=True):
    miss, is_held = critic_misses(values, old, returns)
    return grad * miss * ~(is_held & clip_blocks), grad * miss * is_held, -grad * miss


def identity_preference_reference(policy, anchor):
    return ((policy[0] - policy[1]) - (anchor[0] - anchor[1]) - 1 / (2 * 0.1)) ** 2


def preference_gap(policy, anchor):
    chosen, rejected = policy - anchor
    return chosen - rejected - 5


@in_float32
def identity_preference(policy, anchor):
    return np.square(preference_gap(policy, anchor))


@in_float32
def identity_preference_backward(grad, policy, anchor, rejected_sign=-1):
    slope = 2 * grad * preference_gap(policy, anchor)
    return np.stack([slope, rejected_sign * slope]), np.stack([-slope, slope])


def penalised_reference(logits, was_seen):
    """A penalty on repetition, and then a floor at a share of the likeliest token."""
    shares = softmax(logits * 1.3 ** (-np.sign(logits) * was_seen))
    kept = shares * (shares >= 0.002 * shares.max(-1, keepdims=True))
    return kept / row_sum(kept)


@in_float32
def penalised(logits, was_seen, minds_sign=True):
    logits = np.where(was_seen, np.where((logits < 0) & minds_sign, logits * 1.3, logits / 1.3), logits)
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    powers[powers < 0.002] = 0
    return powers / row_sum(powers)


def trusted_step_reference(w, mean, square):
    update = mean / (np.sqrt(square) + EPS) + 0.2 * w
    return -0.01 * np.linalg.norm(w) / np.linalg.norm(update) * update


@in_float32
def trusted_step(w, mean, square, ratio_sees_decay=True):
    """The step of LAMB, from corrected moments."""
    adaptive = mean / (np.sqrt(square) + EPS)
    update = adaptive + 0.2 * w
    measured = update if ratio_sees_decay else adaptive
    return update * (-0.01 * np.sqrt((w * w).sum() / (measured * measured).sum()))


def unit_clip_reference(grad, w):
    limits, sizes = 0.1 * np.maximum(np.linalg.norm(w, axis=-1), 1e-3), np.linalg.norm(grad, axis=-1)
    return grad * np.minimum(1, limits / sizes)[:, None]


@in_float32
def unit_clip(grad, w, axis=-1):
    """Each row of a gradient is clipped to a share of the norm of its weights."""
    limits = 0.1 * np.sqrt(np.maximum(row_sum(w * w), 1e-6))
    sizes = np.sqrt((grad * grad).sum(axis, keepdims=True))
    return np.where(sizes > limits, grad * (limits / np.maximum(sizes, 1e-12)), grad)


def token_shift_reference(x, mix):
    return (1 - mix) * x + mix * (np.eye(x.shape[1], k=-1, dtype=x.dtype) @ x)


def shifted(x, by, wraps=False):
    moved = np.roll(x, by, 1)
    if not wraps:
        moved[:, 0 if by > 0 else -1] = 0
    return moved


@in_float32
def token_shift(x, mix):
    return x + (shifted(x, 1) - x) * mix


@in_float32
def token_shift_backward(grad, x, mix, wraps=False):
    return grad + (shifted(grad, -1, wraps) - grad) * mix, (grad * (shifted(x, 1) - x)).sum((0, 1))


def sigmoid_attention_reference(q, k, v):
    powers = np.exp(q @ k.T / np.sqrt(q.shape[-1]))
    return np.tril(powers / (len(k) + powers)) @ v


def sigmoid_shares(q, k):
    return sigmoid(q @ k.T * q.shape[-1] ** -0.5 - np.log(np.float32(len(k))))


@in_float32
def sigmoid_attention(q, k, v):
    return np.tril(sigmoid_shares(q, k)) @ v


@in_float32
def sigmoid_attention_backward(grad, q, k, v, lowest_hidden=1):
    shares = np.tril(sigmoid_shares(q, k), lowest_hidden - 1)
    slopes = shares * (1 - shares) * (grad @ v.T) * q.shape[-1] ** -0.5
    return slopes @ k, slopes.T @ q, shares.T @ grad


def polynomial_norm_reference(x, w):
    return sum(w[at] * x ** (at + 1) / np.sqrt(row_mean(x ** (2 * at + 2)) + EPS) for at in range(3))


def normed_powers(x, eps_outside=False):
    powers = np.stack([x, x * x, x * x * x])
    squares = row_mean(powers * powers)
    scales = 1 / (np.sqrt(squares) + EPS if eps_outside else np.sqrt(squares + EPS))
    return powers * scales, scales


@in_float32
def polynomial_norm(x, w):
    return (w[:, None, None] * normed_powers(x)[0]).sum(0)


@in_float32
def polynomial_norm_backward(grad, x, w, eps_outside=False):
    units, scales = normed_powers(x, eps_outside)
    first, second, third = w[:, None, None] * scales * (grad - units * row_mean(grad * units))
    return first + x * (2 * second + 3 * x * third), (grad * units).sum((1, 2))


RIGHT = [
    *right("group_relative_advantages", group_advantages, None, group_advantages_reference, REWARDS),
    *right("generalised_advantages", traced_advantages, None, traced_advantages_reference, *EPISODES),
    *right("clipped_value_loss", critic, critic_backward, critic_reference, *CRITIC),
    *right(
        "identity_preference_loss",
        identity_preference,
        identity_preference_backward,
        identity_preference_reference,
        *PREFERENCES,
    ),
    *right("repetition_penalty_and_min_p", penalised, None, penalised_reference, *SEEN),
    *right("lamb_step", trusted_step, None, trusted_step_reference, *LAYER),
    *right("adaptive_gradient_clipping", unit_clip, None, unit_clip_reference, *CLIPPED),
    *right("token_shift", token_shift, token_shift_backward, token_shift_reference, *SHIFTED),
    *right(
        "sigmoid_attention", sigmoid_attention, sigmoid_attention_backward, sigmoid_attention_reference, *HEAD
    ),
    *right(
        "polynomial_norm", polynomial_norm, polynomial_norm_backward, polynomial_norm_reference, *POLYNOMIAL
    ),
]

WRONG = [
    *faulty(
        "advantage_trace_crosses_episodes",
        traced_advantages,
        {"trace_ends": False},
        traced_advantages_reference,
        *EPISODES,
    ),
    *faulty("penalty_divides_negative_logits", penalised, {"minds_sign": False}, penalised_reference, *SEEN),
    *faulty_backward(
        "value_gradient_passes_the_clip",
        critic,
        critic_backward,
        {"clip_blocks": False},
        critic_reference,
        *CRITIC,
    ),
    *faulty_backward(
        "rejected_answer_pushed_up",
        identity_preference,
        identity_preference_backward,
        {"rejected_sign": 1},
        identity_preference_reference,
        *PREFERENCES,
    ),
    *faulty_backward(
        "token_shift_gradient_wraps_round",
        token_shift,
        token_shift_backward,
        {"wraps": True},
        token_shift_reference,
        *SHIFTED,
    ),
    *faulty_backward(
        "sigmoid_attention_gradient_hides_diagonal",
        sigmoid_attention,
        sigmoid_attention_backward,
        {"lowest_hidden": 0},
        sigmoid_attention_reference,
        *HEAD,
    ),
    *faulty("clipping_norm_spans_all_rows", unit_clip, {"axis": None}, unit_clip_reference, *CLIPPED),
]

SUBTLE = [
    *faulty(
        "group_deviation_n_for_n_minus_1",
        group_advantages,
        {"lost_degrees": 0},
        group_advantages_reference,
        REWARDS,
    ),
    *faulty(
        "lamb_ratio_leaves_out_decay",
        trusted_step,
        {"ratio_sees_decay": False},
        trusted_step_reference,
        *LAYER,
        dtypes=FLOAT32 + FLOAT16,
    ),
    *faulty_backward(
        "polynomial_norm_gradient_eps_outside_root",
        polynomial_norm,
        polynomial_norm_backward,
        {"eps_outside": True},
        polynomial_norm_reference,
        *POLYNOMIAL,
        dtypes=FLOAT32 + FLOAT16,
    ),
]

CASES = RIGHT + WRONG + SUBTLE
