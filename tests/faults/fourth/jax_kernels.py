"""Pieces of language models in JAX, some with a `custom_vjp`."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from ..corpus import FLOAT16, FLOAT32, GRAD, OUTPUT, builders
from ..first.jax_kernels import widen
from ..makers import indices, normal, uniform
from ..second.inputs import ranked
from .inputs import clear_of, float32

right_case, wrong_case = builders("jax")
# The default on a GPU is TF32.
einsum = partial(jnp.einsum, precision="highest")

MODEL_WIDTH = 3072
LIMIT, STEEPNESS = 7, 1.702
SECTIONS = (4, 6, 6)
CAPACITY = 6
BRANCH = (normal(10, 72, scale=4), normal(10, 72), normal(72, scale=0.3))
PREFILL = (normal(2, 8, 16), normal(2, 29, 16), normal(2, 29, 16))
RESETS = (normal(32, 12), uniform(32, 12, low=-0.3, high=-0.002), lambda rng: np.arange(32) % 11 == 0)
RECEPTANCE = (normal(20, 12, scale=2), normal(20, 12), uniform(12, low=0.05, high=1.5), normal(12))
LOOKUP = (normal(30, 48, scale=0.03), indices(40, high=30))
PATCHES = (normal(2, 14, 32), indices(3, 14, high=12))
GATES = (clear_of(normal(16, 80, scale=3.5), LIMIT, 0.3),) * 2
SHUT_GATES = (normal(16, 80, scale=0.7, mean=-3.5), normal(16, 80))
ANSWERS = (uniform(2, 6, 160, low=-3, high=-0.01), lambda rng: rng.integers(70, 110, (2, 6), dtype=np.int32))
DISPATCH = (normal(24, 12), ranked(24, 4), normal(4, 12, 10, scale=0.3))
FACTORED = (
    normal(24, 40, scale=0.02),
    float32(uniform(24, low=1e-4, high=4e-4)),
    float32(uniform(40, low=1e-4, high=4e-4)),
)


def right(name, kernel, reference, *inputs, **options):
    return right_case(name, jax.jit(kernel), jax.jit(reference), *inputs, **options)


def faulty(name, kernel, change, reference, *inputs, **options):
    """`kernel` with the keywords of `change`, which hold its one fault."""
    return wrong_case(name, jax.jit(partial(kernel, **change)), jax.jit(reference), *inputs, **options)


faulty_backward = partial(faulty, checks=GRAD)


def fused(function):
    return lambda *inputs, **change: function(*map(widen, inputs), **change).astype(inputs[0].dtype)


def with_backward(forward, backward):
    """A `custom_vjp`. It calls `backward(grad, *inputs)` on wide values, with the kernel's keywords."""

    def kernel(*inputs, **change):
        def pull_back(saved, grad):
            pairs = zip(backward(widen(grad), *map(widen, saved), **change), saved, strict=True)
            return tuple(g if g is None else g.astype(x.dtype) for g, x in pairs)

        function = jax.custom_vjp(lambda *arrays: forward(*arrays))
        function.defvjp(lambda *arrays: (forward(*arrays), arrays), pull_back)
        return function(*inputs)

    return kernel


def post_norm_reference(branch, stream, w):
    return stream + branch / jnp.sqrt((branch**2).mean(-1, keepdims=True) + 1e-6) * (1 + w)


def post_norm_forward(branch, stream, w):
    x = widen(branch)
    normed = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * (1 + widen(w))
    return stream + normed.astype(stream.dtype)


def post_norm_backward(grad, branch, stream, w, offset=1):
    scale = jax.lax.rsqrt((branch * branch).mean(-1, keepdims=True) + 1e-6)
    unit, scaled = branch * scale, grad * (offset + w)
    return scale * (scaled - unit * (scaled * unit).mean(-1, keepdims=True)), grad, (grad * unit).sum(0)


def prefill_reference(q, k, v):
    """The queries are the last tokens of the cache."""
    powers = jnp.exp(einsum("hqd,hkd->hqk", q, k) / math.sqrt(q.shape[-1]))
    powers = powers * np.tri(k.shape[1], dtype=bool)[-q.shape[1] :]
    return einsum("hqk,hkd->hqd", powers / powers.sum(-1, keepdims=True), v)


def prefill(q, k, v, counts_cache=True):
    product = partial(einsum, preferred_element_type=widen(q).dtype)
    positions = jnp.arange(q.shape[1]) + (k.shape[1] - q.shape[1]) * counts_cache
    logits = product("hqd,hkd->hqk", q, k) * q.shape[-1] ** -0.5
    shares = jax.nn.softmax(jnp.where(jnp.arange(k.shape[1]) <= positions[:, None], logits, -1e30))
    return product("hqk,hkd->hqd", shares.astype(v.dtype), v).astype(q.dtype)


def gated_unit_reference(x, log_decay, is_start):
    def step(state, row):
        value, decay, starts = row
        state = jnp.where(starts, 0, decay * state) + jnp.sqrt(1 - decay**2) * value
        return state, state

    return jax.lax.scan(step, jnp.zeros_like(x[0]), (x, jnp.exp(log_decay), is_start))[1]


def linear_scan(decays, pushes, reverse=False):
    def join(early, late):
        return early[0] * late[0], early[1] * late[0] + late[1]

    return jax.lax.associative_scan(join, (decays, pushes), reverse=reverse)[1]


def gated_unit_states(x, log_decay, is_start):
    decays, intake = jnp.exp(log_decay) * ~is_start[:, None], jnp.sqrt(-jnp.expm1(2 * log_decay))
    return decays, intake, linear_scan(decays, intake * x)


@fused
def gated_unit_forward(x, log_decay, is_start):
    return gated_unit_states(x, log_decay, is_start)[2]


def gated_unit_backward(grad, x, log_decay, is_start, stops_at_starts=True):
    decays, intake, states = gated_unit_states(x, log_decay, is_start)
    pulls = linear_scan(
        jnp.roll(decays if stops_at_starts else jnp.exp(log_decay), -1, 0), grad, reverse=True
    )
    before = jnp.pad(states[:-1], ((1, 0), (0, 0)))
    return pulls * intake, pulls * (decays * before - x * jnp.exp(2 * log_decay) / intake), None


def weighted_values_reference(k, v, fade, bonus):
    age = (np.arange(len(k))[:, None] - np.arange(len(k)))[..., None]
    powers = jnp.exp(k + jnp.where(age == 0, bonus, -fade * np.maximum(age - 1, 0))) * (age >= 0)
    return (powers * v).sum(1) / powers.sum(1)


@fused
def weighted_values(k, v, fade, bonus, carried=lambda total: total):
    """The recurrence of RWKV, with a running maximum."""

    def step(state, row):
        (moment, total, top), (key, value) = state, row
        peak = jax.lax.stop_gradient(jnp.maximum(top, key + bonus))
        past, now = jnp.exp(top - peak), jnp.exp(key + bonus - peak)
        y = (past * moment + now * value) / (past * total + now)
        peak = jax.lax.stop_gradient(jnp.maximum(top - fade, key))
        past, now = jnp.exp(top - fade - peak), jnp.exp(key - peak)
        return (past * moment + now * value, carried(past * total + now), peak), y

    zeros = jnp.zeros_like(fade)
    return jax.lax.scan(step, (zeros, zeros, zeros - 1e30), (k, v))[1]


def embedding_reference(table, tokens):
    return math.sqrt(MODEL_WIDTH) * einsum(
        "tv,vd->td", jax.nn.one_hot(tokens, len(table), dtype=table.dtype), table
    )


@fused
def embedding(table, tokens, scale_as=None):
    """One shard of the columns of a wide model's embedding."""
    return table[tokens] * jnp.asarray(MODEL_WIDTH**0.5, scale_as or table.dtype).astype(table.dtype)


def sectioned_reference(x, positions):
    pairs = sum(SECTIONS)
    angles = positions[np.repeat(range(3), SECTIONS)].T * 1e4 ** (-np.arange(pairs) / pairs)
    turned = (x[..., :pairs] + 1j * x[..., pairs:]) * jnp.exp(1j * angles)
    return jnp.concatenate([turned.real, turned.imag], -1)


def turn_sections(x, positions, sign=1):
    """Time, height and width each turn their own section of the pairs."""
    first, second = jnp.split(x, 2, -1)
    rates = jnp.split(
        jnp.asarray(1e4 ** -np.linspace(0, 1, sum(SECTIONS), endpoint=False), x.dtype),
        np.cumsum(SECTIONS)[:-1],
    )
    angles = jnp.concatenate([axis[:, None] * part for axis, part in zip(positions, rates, strict=True)], -1)
    cos, sin = jnp.cos(angles), sign * jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def sectioned_backward(grad, x, positions, axes=(0, 1, 2)):
    return turn_sections(grad, positions[np.array(axes)], sign=-1), None


def clamped_gate_reference(gate, x):
    gate = jnp.where(gate > LIMIT, LIMIT, gate)
    return gate / (1 + jnp.exp(-STEEPNESS * gate)) * (jnp.where(abs(x) > LIMIT, LIMIT * jnp.sign(x), x) + 1)


@fused
def clamped_gate_forward(gate, x):
    gate = jnp.minimum(gate, LIMIT)
    return gate * jax.nn.sigmoid(STEEPNESS * gate) * (jnp.clip(x, -LIMIT, LIMIT) + 1)


def clamped_gate_backward(grad, gate, x, steepness=STEEPNESS):
    held = jnp.minimum(gate, LIMIT)
    share = jax.nn.sigmoid(steepness * held)
    slope = share * (1 + steepness * held * (1 - share)) * (gate < LIMIT)
    return grad * slope * (jnp.clip(x, -LIMIT, LIMIT) + 1), grad * held * share * (abs(x) < LIMIT)


def margin_loss_reference(log_shares, lengths):
    chosen, rejected = log_shares.mean(-1, where=np.arange(log_shares.shape[-1]) < lengths[..., None])
    return jnp.log(1 + jnp.exp(1.4 - 2.5 * (chosen - rejected)))


@fused
def margin_loss(log_shares, lengths, uncounted=0):
    """A preference loss on rewards that are normalised by length."""
    sums = jnp.where(jnp.arange(log_shares.shape[-1]) < lengths[..., None], log_shares, 0).sum(-1)
    rewards = 2.5 * sums / (lengths - uncounted).astype(sums.dtype)
    return -jax.nn.log_sigmoid(rewards[0] - rewards[1] - 1.4)


def switch_reference(x, logits, w):
    experts = logits.argmax(-1)
    earlier = ((experts[:, None] == experts) & np.tri(len(x), k=-1, dtype=bool)).sum(-1)
    gates = jnp.exp(logits.max(-1)) / jnp.exp(logits).sum(-1) * (earlier < CAPACITY)
    return gates[:, None] * einsum("td,tdf->tf", x, w[experts])


def switch(x, logits, w, first_place=0):
    """Tokens go to their best expert until it is full, by products with one-hot masks."""
    is_chosen = jax.nn.one_hot(logits.argmax(-1), len(w), dtype=jnp.int32)
    places = is_chosen.cumsum(0) - 1 + first_place
    dispatch = jax.nn.one_hot(places, CAPACITY, dtype=jnp.int32) * is_chosen[..., None]
    gates = (jax.nn.softmax(widen(logits))[..., None] * dispatch).astype(x.dtype)
    results = einsum("ecd,edf->ecf", einsum("tec,td->ecd", dispatch.astype(x.dtype), x), w)
    return einsum("tec,ecf->tf", gates, results)


def factored_reference(grad, rows, columns):
    rows, columns = 0.9 * rows + 0.1 * (grad**2).mean(1), 0.9 * columns + 0.1 * (grad**2).mean(0)
    update = grad / jnp.sqrt(jnp.outer(rows, columns) / rows.mean())
    return update / jnp.maximum(1, jnp.sqrt((update**2).mean())), rows, columns


def factored(grad, rows, columns, size_of=jnp.mean):
    """The update of Adafactor, clipped by its root mean square, and the new moments."""
    wide = widen(grad)
    rows, columns = (
        rows + 0.1 * ((wide * wide).mean(1) - rows),
        columns + 0.1 * ((wide * wide).mean(0) - columns),
    )
    update = wide * jax.lax.rsqrt(rows / rows.mean())[:, None] * jax.lax.rsqrt(columns)
    return (
        (update * jnp.minimum(1, jax.lax.rsqrt(size_of(update * update)))).astype(grad.dtype),
        rows,
        columns,
    )


post_norm = with_backward(post_norm_forward, post_norm_backward)
gated_unit = with_backward(gated_unit_forward, gated_unit_backward)
sectioned = with_backward(fused(turn_sections), sectioned_backward)
clamped_gate = with_backward(clamped_gate_forward, clamped_gate_backward)

RIGHT = [
    *right("post_norm_and_add", post_norm, post_norm_reference, *BRANCH),
    *right("chunked_prefill_attention", prefill, prefill_reference, *PREFILL),
    *right("gated_recurrent_unit_with_resets", gated_unit, gated_unit_reference, *RESETS),
    *right("rwkv_weighted_values", weighted_values, weighted_values_reference, *RECEPTANCE),
    *right("scaled_embedding", embedding, embedding_reference, *LOOKUP),
    *right("multimodal_rotary", sectioned, sectioned_reference, *PATCHES),
    *right("clamped_swiglu", clamped_gate, clamped_gate_reference, *GATES),
    *right("length_normalised_preference", margin_loss, margin_loss_reference, *ANSWERS),
    *right("switch_dispatch_with_capacity", switch, switch_reference, *DISPATCH),
    *right("adafactor_update", factored, factored_reference, *FACTORED, checks=OUTPUT),
]

WRONG = [
    *faulty("prefill_mask_ignores_the_cache", prefill, {"counts_cache": False}, prefill_reference, *PREFILL),
    *faulty("expert_places_counted_from_one", switch, {"first_place": 1}, switch_reference, *DISPATCH),
    *faulty(
        "adafactor_clipped_by_norm_not_rms", factored, {"size_of": jnp.sum}, factored_reference, *FACTORED
    ),
    *faulty_backward(
        "post_norm_gradient_forgets_offset", post_norm, {"offset": 0}, post_norm_reference, *BRANCH
    ),
    *faulty_backward(
        "recurrent_gradient_crosses_resets",
        gated_unit,
        {"stops_at_starts": False},
        gated_unit_reference,
        *RESETS,
    ),
    *faulty_backward(
        "rwkv_denominator_detached",
        weighted_values,
        {"carried": jax.lax.stop_gradient},
        weighted_values_reference,
        *RECEPTANCE,
    ),
    *faulty_backward(
        "multimodal_gradient_swaps_height_and_width",
        sectioned,
        {"axes": (0, 2, 1)},
        sectioned_reference,
        *PATCHES,
    ),
]

SUBTLE = [
    *faulty(
        "embedding_scale_rounded_to_bfloat16",
        embedding,
        {"scale_as": jnp.bfloat16},
        embedding_reference,
        *LOOKUP,
        dtypes=FLOAT32 + FLOAT16,
    ),
    *faulty(
        "preference_length_one_short",
        margin_loss,
        {"uncounted": 1},
        margin_loss_reference,
        *ANSWERS,
        dtypes=FLOAT32 + FLOAT16,
    ),
    *faulty_backward(
        "swiglu_gradient_steepness_to_two_digits",
        clamped_gate,
        {"steepness": 1.7},
        clamped_gate_reference,
        *SHUT_GATES,
        dtypes=FLOAT32 + FLOAT16,
    ),
]

CASES = RIGHT + WRONG + SUBTLE
