"""JAX kernels. Each dtype costs a compilation, so most list two."""

from functools import cache, partial

import jax
import jax.numpy as jnp

from ..corpus import BFLOAT16, FLOAT16, FLOAT32, HALF, OUTPUT
from ..first.jax_kernels import custom, fused, matmul, widen
from ..makers import flags, gains, indices, normal, uniform, weights
from ..second.inputs import ranked
from .family import Family

USUAL = FLOAT32 + BFLOAT16
CAPACITY = 5


def family(build, reference, *inputs):
    """`build(**fault)` gives the compiled kernel."""
    build = cache(build)
    return Family("jax", lambda *arrays, **fault: build(**fault)(*arrays), jax.jit(reference), inputs)


def one_rounding(function):
    return lambda **fault: fused(partial(function, **fault))


def as_written(function):
    return lambda **fault: jax.jit(partial(function, **fault))


def with_vjp(forward, backward):
    return lambda **fault: custom(forward, partial(backward, **fault))


def wide_product(a, b):
    return matmul(widen(a), widen(b))


def row_sum(x):
    return x.sum(-1, keepdims=True)


def unit_rms(x):
    return x / jnp.sqrt((x**2).mean(-1, keepdims=True) + 1e-6)


def normed_attention(q, k, v, w):
    logits = matmul(unit_rms(q) * w, unit_rms(k).T) / q.shape[-1] ** 0.5
    return matmul(jax.nn.softmax(jnp.where(jnp.tri(len(q), dtype=bool), logits, -jnp.inf)), v)


def normed_attention_kernel(q, k, v, w):
    q, k = (unit_rms(widen(q)) * widen(w)).astype(v.dtype), unit_rms(widen(k)).astype(v.dtype)
    logits = wide_product(q, k.T) * q.shape[-1] ** -0.5
    shares = jax.nn.softmax(logits, where=jnp.tri(len(q), dtype=bool))
    return wide_product(shares.astype(v.dtype), v).astype(v.dtype)


def selective_scan(x, step, log_rate, b, c):
    """Each output as a sum over all earlier inputs."""
    step = jnp.logaddexp(step, 0)
    elapsed = jnp.cumsum(step, 0)
    is_past = jnp.tri(len(x), dtype=bool)[..., None]
    gaps = jnp.where(is_past, elapsed[:, None] - elapsed, 0)
    decays = jnp.exp(-gaps[..., None] * jnp.exp(log_rate)) * is_past[..., None]
    return jnp.einsum("tsdn,sd,sn,tn->td", decays, step * x, b, c, precision="highest")


def selective_scan_kernel(x, step, log_rate, b, c, activates_input_step=True):
    def advance(state, token):
        x, raw, b, c = token
        step = jax.nn.softplus(raw)
        gain = step if activates_input_step else raw
        state = state * jnp.exp(-step[:, None] * jnp.exp(log_rate)) + (gain * x)[:, None] * b
        return state, (state * c).sum(-1)

    return jax.lax.scan(advance, jnp.zeros_like(log_rate), (x, step, b, c))[1]


def gated_unit(x, log_decay, restarts):
    def advance(state, token):
        x, log_decay, restart = token
        decay = jnp.exp(log_decay)
        state = jnp.where(restart, x, decay * state + jnp.sqrt(1 - decay**2) * x)
        return state, state

    return jax.lax.scan(advance, jnp.zeros_like(x[0]), (x, log_decay, restarts))[1]


def gated_unit_kernel(x, log_decay, restarts, tracks_gain=True):
    gain = jnp.where(restarts, 1, jnp.sqrt(-jnp.expm1(2 * log_decay)))
    steps = (
        jnp.where(restarts, 0, jnp.exp(log_decay)),
        x * (gain if tracks_gain else jax.lax.stop_gradient(gain)),
    )
    return jax.lax.associative_scan(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), steps)[1]


def kernel_attention(q, k, v):
    q, k = (jnp.where(x > 0, x + 1, jnp.exp(jnp.minimum(x, 0))) for x in (q, k))
    weights = jnp.tril(matmul(q, k.T))
    return matmul(weights, v) / row_sum(weights)


def running_kernel_attention(q, k, v, total_dtype=None):
    q, k = jax.nn.elu(q) + 1, jax.nn.elu(k) + 1

    def add(total, key):
        total = (total + key).astype(total.dtype)
        return total, total

    totals = jax.lax.scan(add, jnp.zeros_like(k[0], total_dtype), k)[1]
    states = jnp.cumsum(k[:, :, None] * v[:, None], 0)
    return (q[:, :, None] * states).sum(1) / row_sum(q * totals)


def swiglu_mlp(x, gate, up, down):
    gate = matmul(x, gate)
    return matmul(gate / (1 + jnp.exp(-gate)) * matmul(x, up), down)


def rematerialised_mlp(x, gate, up, down):
    def dense(a, b):
        return wide_product(a, b).astype(x.dtype)

    hidden = jax.checkpoint(lambda x, gate, up: jax.nn.silu(dense(x, gate)) * dense(x, up))
    return dense(hidden(x, gate, up), down)


def switch_layer(x, logits, experts):
    chosen = logits.argmax(-1)
    is_admitted = row_sum(jnp.tril(chosen[:, None] == chosen)) <= CAPACITY
    gate = jax.nn.softmax(logits).max(-1, keepdims=True)
    return is_admitted * gate * matmul(x[:, None], experts[chosen])[:, 0]


def dispatched_switch_layer(x, logits, experts, first_slot=0):
    is_chosen = jax.nn.one_hot(logits.argmax(-1), len(experts), dtype=jnp.int32)
    slots = jnp.cumsum(is_chosen, 0) - 1 + first_slot
    dispatch = jax.nn.one_hot(slots, CAPACITY, dtype=x.dtype) * is_chosen[..., None]
    contract = partial(jnp.einsum, precision="highest")
    results = matmul(contract("tec,td->ecd", dispatch, x), experts)
    return contract("tec,ech->th", dispatch * jax.nn.softmax(logits)[..., None], results)


def lamb(p, direction):
    update = direction + 0.1 * p
    return p - 0.02 * update * jnp.sqrt((p**2).sum() / (update**2).sum())


def lamb_kernel(p, direction, decay_in_norm=True):
    update = direction + 0.1 * p
    trust = jnp.linalg.norm(p) / jnp.linalg.norm(update if decay_in_norm else direction)
    return p - 0.02 * trust * update


def pairwise_sigmoid_loss(a, b, bias):
    signs = 2 * jnp.eye(len(a), dtype=a.dtype) - 1
    return jnp.logaddexp(0, -signs * (4 * matmul(a, b.T) + bias)).sum(-1)


def pairwise_forward(a, b, bias):
    logits = 4 * matmul(a, b.T) + bias
    return jax.nn.softplus(jnp.where(jnp.eye(len(a), dtype=bool), -logits, logits)).sum(-1)


def pairwise_backward(grad, y, a, b, bias, transposes=True):
    logits = 4 * matmul(a, b.T) + bias
    is_pair = jnp.eye(len(a), dtype=bool)
    slope = grad[:, None] * jnp.where(is_pair, -jax.nn.sigmoid(-logits), jax.nn.sigmoid(logits))
    return 4 * matmul(slope, b), 4 * matmul(slope.T if transposes else slope, a), slope.sum().reshape(1)


def tied_logits(table, ids):
    return 30 * jnp.tanh(
        matmul(unit_rms(matmul(jax.nn.one_hot(ids, len(table), dtype=table.dtype), table)), table.T) / 30
    )


def tied_logits_kernel(table, ids, tracks_lookup=True):
    rows = (table if tracks_lookup else jax.lax.stop_gradient(table))[ids]
    rows = rows * jax.lax.rsqrt((rows * rows).mean(-1, keepdims=True) + 1e-6)
    return 30 * jnp.tanh(matmul(rows, table.T) * (1 / 30))


def cubic_gelu(x):
    return 0.5 * x * (1 + jnp.tanh((2 / jnp.pi) ** 0.5 * (x + 0.044715 * x**3)))


def bias_gelu_forward(x, bias):
    return jax.nn.gelu(x + bias)


def bias_gelu_backward(grad, y, x, bias, rate=(2 / jnp.pi) ** 0.5):
    x = x + bias
    inner = 2 * rate * x * (1 + 0.044715 * x * x)
    share = jax.nn.sigmoid(inner)
    dx = grad * share * (1 + 2 * rate * x * jax.nn.sigmoid(-inner) * (1 + 0.134145 * x * x))
    return dx, dx.sum(0)


def centred_norm_forward(x, w):
    return unit_rms(x - x.mean(-1, keepdims=True)) * w


def centred_norm_backward(grad, y, x, w, lost=0):
    centred = x - x.mean(-1, keepdims=True)
    scale = jax.lax.rsqrt(row_sum(centred * centred) / (x.shape[-1] - lost) + 1e-6)
    unit, scaled = centred * scale, grad * w
    correction = (row_sum(scaled) + unit * row_sum(scaled * unit)) / x.shape[-1]
    return scale * (scaled - correction), (grad * unit).sum(0)


SELECTIVE = family(
    one_rounding(selective_scan_kernel),
    selective_scan,
    normal(24, 8),
    normal(24, 8, mean=-2),
    uniform(8, 4, high=2),
    *(normal(24, 4),) * 2,
)
GATED_UNIT = family(
    one_rounding(gated_unit_kernel),
    gated_unit,
    normal(32, 16),
    uniform(32, 16, low=-0.5, high=-0.02),
    flags(32, 1, share=0.1),
)
RUNNING = family(one_rounding(running_kernel_attention), kernel_attention, *(normal(320, 8),) * 3)
SWITCH = family(
    one_rounding(dispatched_switch_layer),
    switch_layer,
    normal(24, 16),
    ranked(24, 4),
    normal(4, 16, 16, scale=0.25),
)
LAMB = family(one_rounding(lamb_kernel), lamb, normal(40, 48), normal(40, 48, scale=0.1))
PAIRWISE = family(
    with_vjp(pairwise_forward, pairwise_backward),
    pairwise_sigmoid_loss,
    *(normal(16, 32, scale=0.25),) * 2,
    uniform(1, low=-4, high=-2),
)
TIED = family(one_rounding(tied_logits_kernel), tied_logits, normal(60, 24, scale=0.6), indices(20, high=60))
BIAS_GELU = family(
    with_vjp(bias_gelu_forward, bias_gelu_backward),
    lambda x, bias: cubic_gelu(x + bias),
    normal(24, 96, scale=1.5),
    normal(96, scale=0.3),
)
CENTRED = family(
    with_vjp(centred_norm_forward, centred_norm_backward), centred_norm_forward, normal(20, 192), gains(192)
)
NORMED = family(as_written(normed_attention_kernel), normed_attention, *(normal(24, 32),) * 3, gains(32))
MLP = family(
    as_written(rematerialised_mlp), swiglu_mlp, normal(12, 32), *(weights(32, 80),) * 2, weights(80, 32)
)

RIGHT = [
    *NORMED.right("query_key_normed_attention", dtypes=HALF),
    *MLP.right("rematerialised_swiglu_mlp", dtypes=USUAL),
    *SELECTIVE.right("selective_scan", dtypes=USUAL),
    *GATED_UNIT.right("gated_recurrent_unit_with_restarts", dtypes=USUAL),
    *RUNNING.right("normalised_linear_attention", dtypes=FLOAT32 + FLOAT16),
    *SWITCH.right("switch_layer_with_capacity", dtypes=USUAL),
    *LAMB.right("lamb_step", checks=OUTPUT),
    *PAIRWISE.right("pairwise_sigmoid_loss", dtypes=USUAL),
    *TIED.right("tied_embedding_capped_logits", dtypes=USUAL),
    *BIAS_GELU.right("bias_gelu_vjp"),
]

PLAIN = [
    SELECTIVE.wrong_output(
        "scan_input_uses_step_before_softplus", {"activates_input_step": False}, dtypes=USUAL
    ),
    SWITCH.wrong_output("switch_slots_counted_from_one", {"first_slot": 1}, dtypes=USUAL),
    LAMB.on(normal(40, 48), normal(40, 48, scale=0.02)).wrong_output(
        "lamb_trust_ratio_omits_decay", {"decay_in_norm": False}
    ),
    family(
        one_rounding(
            lambda x, cubic=0.044715: 0.5 * x * (1 + jnp.tanh((2 / jnp.pi) ** 0.5 * (x + cubic * x**3)))
        ),
        cubic_gelu,
        normal(2000, scale=1.5),
    ).wrong_output("gelu_cubic_constant_loses_a_zero", {"cubic": 0.44715}),
    GATED_UNIT.wrong_grad("recurrent_unit_gain_has_no_gradient", {"tracks_gain": False}, dtypes=USUAL),
    PAIRWISE.wrong_grad("pairwise_loss_slope_not_transposed", {"transposes": False}, dtypes=USUAL),
    TIED.wrong_grad("tied_embedding_gradient_from_head_only", {"tracks_lookup": False}, dtypes=USUAL),
]

SUBTLE = [
    RUNNING.on(*(normal(128, 8),) * 3).wrong_output(
        "linear_attention_key_total_in_bfloat16", {"total_dtype": "bfloat16"}, dtypes=FLOAT32 + FLOAT16
    ),
    BIAS_GELU.on(normal(24, 96), normal(96, scale=0.3, mean=-1.5)).wrong_grad(
        "bias_gelu_backward_rate_of_one_digit", {"rate": 0.8}, dtypes=FLOAT32 + FLOAT16
    ),
    CENTRED.wrong_grad("norm_backward_recomputes_unbiased_variance", {"lost": 1}, dtypes=FLOAT32 + FLOAT16),
]

CASES = RIGHT + PLAIN + SUBTLE
