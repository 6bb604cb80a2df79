"""Hand-written NumPy kernels that compute in float32, with nothing but a forward as their reference."""

from functools import partial

import numpy as np

from ..corpus import ALL, BFLOAT16, FLOAT16, FLOAT32, GRAD, HALF, OUTPUT, builders
from ..makers import gains, heavy_tailed, indices, normal, uniform, weights, whole

right_case, wrong_case = builders("numpy")
ROWS = normal(8, 48)
LOSS_INPUTS = (normal(8, 100, scale=2), indices(8, high=100))


def in_float32(function, dtypes, like=0):
    """A kernel that takes only `dtypes`, and rounds its results to the dtype of argument `like`."""

    def kernel(*arrays):
        dtype = arrays[like].dtype
        if dtype.name not in dtypes:
            raise TypeError(f"This kernel takes {', '.join(dtypes)}, not {dtype}.")
        result = function(*(x if x.dtype.kind in "iub" else x.astype(np.float32) for x in arrays))
        if isinstance(result, tuple):
            return tuple(part if part is None else np.asarray(part).astype(dtype) for part in result)
        return np.asarray(result).astype(dtype)

    return kernel


def hand_written(build, name, forward, backward, *inputs, reference=None, dtypes=ALL, **options):
    return build(
        name,
        in_float32(forward, dtypes),
        reference or forward,
        *inputs,
        backward=backward and in_float32(backward, dtypes, like=1),
        dtypes=dtypes,
        takes_float64=False,
        **options,
    )


right = partial(hand_written, right_case)
wrong_backward = partial(hand_written, wrong_case, checks=GRAD)


def wrong_forward(name, forward, reference, *inputs, **options):
    return hand_written(wrong_case, name, forward, None, *inputs, reference=reference, **options)


def row_sum(x):
    return x.sum(-1, keepdims=True)


def row_mean(x):
    return x.mean(-1, keepdims=True)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / row_sum(powers)


def softmax_backward(grad, x):
    return (softmax(x) * (grad - row_sum(grad * softmax(x))),)


def rms_norm(x, w):
    return x / np.sqrt(row_mean(x * x) + 1e-5) * w


def rms_norm_backward(grad, x, w, eps=1e-5, rows=slice(None)):
    scale = 1 / np.sqrt(row_mean(x * x) + eps)
    unit = x * scale
    return scale * (grad * w - unit * row_mean(grad * w * unit)), (grad * unit)[rows].sum(0)


def swiglu(gate, x):
    return gate * sigmoid(gate) * x


def swiglu_backward(grad, gate, x):
    share = sigmoid(gate)
    return grad * x * share * (1 + gate * (1 - share)), grad * gate * share


def cross_entropy(logits, labels):
    return -np.log(softmax(logits)[np.arange(len(labels)), labels])


def cross_entropy_backward(grad, logits, labels, columns=None):
    slopes = softmax(logits) - (labels[:, None] == np.arange(logits.shape[1]))
    slopes[:, columns or logits.shape[1] :] = 0
    return grad[:, None] * slopes, None


def attention(q, k, v):
    return causal_shares(q, k) @ v


def causal_shares(q, k):
    return softmax(np.where(np.tri(len(q), dtype=bool), q @ k.T / 4, -np.inf))


def attention_backward(grad, q, k, v):
    shares = causal_shares(q, k)
    logit_grads = shares * (grad @ v.T - row_sum(grad * (shares @ v))) / 4
    return logit_grads @ k, logit_grads.T @ q, shares.T @ grad


def relu_of_product(x, w):
    return np.maximum(x @ w, 0)


def relu_of_product_backward(grad, x, w):
    passed = grad * (x @ w > 0)
    return passed @ w.T, x.T @ passed


def causal_conv(x, taps):
    return np.convolve(x, taps)[: len(x)]


def causal_conv_backward(grad, x, taps, flip=False):
    padded = np.pad(grad, (0, len(taps) - 1))
    return np.correlate(padded, taps[::-1] if flip else taps), np.correlate(padded, x)


def embedding_backward(grad, table, index):
    result = np.zeros_like(table)
    np.add.at(result, index, grad)
    return result, None


def embedding_backward_buffered(grad, table, index):
    result = np.zeros_like(table)
    result[index] += grad
    return result, None


def max_backward(grad, x):
    return (grad[:, None] * (x.argmax(-1)[:, None] == np.arange(x.shape[1])),)


def one_slope_doubled(grad, x):
    result = (grad * (1 - np.tanh(x) ** 2)).ravel()
    result[-7] *= 2
    return (result.reshape(x.shape),)


def exp_short_series(x):
    powers = np.round(x / np.float32(np.log(2)))
    rest = x - powers * np.float32(np.log(2))
    return np.exp2(powers) * (1 + rest + rest**2 / 2 + rest**3 / 6)


def sigmoid_from_output(grad, x, *, out):
    y = out.astype(np.float32)
    return ((grad.astype(np.float32) * y * (1 - y)).astype(x.dtype),)


RIGHT = [
    *right("softmax", softmax, softmax_backward, ROWS),
    *right("rms_norm", rms_norm, rms_norm_backward, ROWS, gains(48)),
    *right("rms_norm_half_only", rms_norm, rms_norm_backward, heavy_tailed(4, 256), gains(256), dtypes=HALF),
    *right("swiglu_bfloat16_only", swiglu, swiglu_backward, ROWS, ROWS, dtypes=BFLOAT16),
    *right("cross_entropy", cross_entropy, cross_entropy_backward, *LOSS_INPUTS),
    *right("causal_attention", attention, attention_backward, *(normal(8, 16),) * 3),
    *right("matmul", np.matmul, lambda g, a, b: (g @ b.T, a.T @ g), normal(6, 24), normal(24, 10)),
    *right("relu_of_product", relu_of_product, relu_of_product_backward, normal(8, 16), weights(16, 16)),
    *right("causal_conv", causal_conv, causal_conv_backward, normal(200), normal(5)),
    *right(
        "embedding",
        lambda table, index: table[index],
        embedding_backward,
        normal(12, 8),
        indices(40, high=12),
    ),
    *right("max_ties", lambda x: x.max(-1), max_backward, whole(8, 12), at_kinks=True),
    *right("cumsum", np.cumsum, lambda g, x: (g[::-1].cumsum()[::-1],), normal(300)),
    *right("bias_add", np.add, lambda g, x, b: (g, g.sum(0)), normal(256, 8), normal(8), dtypes=HALF),
    *right(
        "sqrt_tiny",
        np.sqrt,
        lambda g, x: (g / (2 * np.sqrt(x)),),
        uniform(300, low=1e-20, high=1e-18),
        dtypes=FLOAT32 + BFLOAT16,
    ),
    *right(
        "sum_in_order",
        lambda x: x.cumsum(-1)[:, -1],
        None,
        uniform(4, 4096),
        reference=lambda x: x.sum(-1),
        checks=OUTPUT,
    ),
    *right_case(
        "sigmoid_from_output",
        in_float32(sigmoid, ALL),
        sigmoid,
        normal(8, 48, scale=2),
        backward=sigmoid_from_output,
        takes_float64=False,
    ),
]

WRONG = [
    *wrong_forward("exp_short_series", exp_short_series, np.exp, ROWS, dtypes=FLOAT32),
    *wrong_forward(
        "mean_over_padded_width",
        lambda x: x.sum(-1) / 64,
        lambda x: x.mean(-1),
        uniform(16, 62),
    ),
    *wrong_forward(
        "tanh_by_exponentials",
        lambda x: (np.exp(2 * x) - 1) / (np.exp(2 * x) + 1),
        np.tanh,
        normal(8, 48, scale=1e-5),
        dtypes=FLOAT32,
    ),
    *wrong_backward(
        "rms_norm_backward_without_eps",
        rms_norm,
        partial(rms_norm_backward, eps=0),
        normal(8, 48, scale=5e-3),
        gains(48),
    ),
    *wrong_backward(
        "rms_norm_weight_skips_first_row",
        rms_norm,
        partial(rms_norm_backward, rows=slice(1, None)),
        normal(32, 48),
        gains(48),
        dtypes=HALF,
    ),
    *wrong_backward(
        "swiglu_gradients_swapped",
        swiglu,
        lambda g, gate, x: swiglu_backward(g, gate, x)[::-1],
        ROWS,
        ROWS,
        dtypes=BFLOAT16,
    ),
    *wrong_backward(
        "cross_entropy_tail_columns_zero",
        cross_entropy,
        partial(cross_entropy_backward, columns=96),
        *LOSS_INPUTS,
    ),
    *wrong_backward(
        "conv_taps_flipped", causal_conv, partial(causal_conv_backward, flip=True), normal(200), normal(5)
    ),
    *wrong_backward(
        "embedding_buffered_add",
        lambda table, index: table[index],
        embedding_backward_buffered,
        normal(12, 8),
        indices(14, high=12),
    ),
    *wrong_backward("one_slope_doubled", np.tanh, one_slope_doubled, uniform(16, 512, low=-1), dtypes=HALF),
    *wrong_backward(
        "mean_slope_n_minus_1",
        lambda x: x.mean(-1),
        lambda g, x: (np.repeat(g[:, None] / 31, 32, 1),),
        normal(16, 32),
    ),
    *wrong_backward(
        "relu_mask_from_input",
        relu_of_product,
        lambda g, x, w: ((g * (x > 0)) @ w.T, x.T @ (g * (x > 0))),
        normal(8, 16),
        weights(16, 16),
    ),
    *wrong_backward(
        "log_slope_with_eps",
        np.log,
        lambda g, x: (g / (x + 1e-4),),
        uniform(300, low=5e-3, high=1),
        dtypes=FLOAT32 + FLOAT16,
    ),
]

CASES = RIGHT + WRONG
