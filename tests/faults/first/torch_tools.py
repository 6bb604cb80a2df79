"""What the PyTorch cases share: ways to build a kernel, and textbook formulas."""

import math

import torch


def widen(x):
    return x.to(torch.promote_types(x.dtype, torch.float32)) if x.is_floating_point() else x


def fused(function):
    """Load, compute in float32 or wider, and round once on the way out, as a fused kernel does."""

    def kernel(*inputs, **attrs):
        result = function(*map(widen, inputs), **attrs)
        if isinstance(result, tuple):
            return tuple(part.to(inputs[0].dtype) for part in result)
        return result.to(inputs[0].dtype)

    return kernel


def custom(forward, backward):
    """A fused `autograd.Function`. `backward(grad, y, *inputs)` gets the rounded output as `y`."""

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            y = fused(forward)(*inputs)
            ctx.save_for_backward(y, *inputs)
            return y

        @staticmethod
        def backward(ctx, grad):
            y, *inputs = ctx.saved_tensors
            grads = backward(widen(grad), widen(y), *map(widen, inputs))
            grads = grads if isinstance(grads, tuple) else (grads,)
            return tuple(g if g is None else g.to(x.dtype) for g, x in zip(grads, inputs, strict=True))

    return lambda *inputs: Kernel.apply(*inputs)


def row_sum(x):
    return x.sum(-1, keepdim=True)


def row_mean(x):
    return x.mean(-1, keepdim=True)


def softmax(x):
    powers = (x - x.amax(-1, keepdim=True).detach()).exp()
    return powers / row_sum(powers)


def inverse_rms(x, eps=1e-5):
    return (row_mean(x * x) + eps).rsqrt()


def rms_norm(x, w):
    return x * inverse_rms(x) * w


def layer_norm(x, w, b):
    return rms_norm(x - row_mean(x), w) + b


def layer_norm_backward(grad, y, x, w, b):
    centred = x - row_mean(x)
    scale = inverse_rms(centred)
    unit, scaled = centred * scale, grad * w
    return (
        scale * (scaled - row_mean(scaled) - unit * row_mean(scaled * unit)),
        (grad * unit).sum(0),
        grad.sum(0),
    )


def gelu(x):
    return 0.5 * x * (1 + torch.erf(x / math.sqrt(2)))


def tanh_gelu(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def silu(x):
    return x * x.sigmoid()


def one_hot(labels, like):
    return (labels[:, None] == torch.arange(like.shape[-1], device=like.device)).to(like.dtype)


def cross_entropy(logits, labels):
    return logits.logsumexp(-1) - logits.gather(-1, labels.long()[:, None])[:, 0]


def scores(q, k):
    return q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1])


def hide_future(logits, first_hidden=1):
    future = torch.ones(logits.shape[-2:], dtype=torch.bool, device=logits.device).triu(first_hidden)
    return logits.masked_fill(future, -math.inf)


def attention(q, k, v):
    return softmax(scores(q, k)) @ v


def causal_attention(q, k, v):
    return softmax(hide_future(scores(q, k))) @ v


def online_attention(q, k, v, block=8, rescale=True):
    """Attention over blocks of keys with a running maximum."""
    top = torch.full_like(q[..., :1], -math.inf)
    total, result = torch.zeros_like(top), torch.zeros_like(q)
    for keys, values in zip(k.split(block, -2), v.split(block, -2), strict=True):
        logits = scores(q, keys)
        new_top = torch.maximum(top, logits.amax(-1, keepdim=True)).detach()
        decay, powers = (top - new_top).exp(), (logits - new_top).exp()
        total = total * decay + row_sum(powers)
        result = (result * decay if rescale else result) + powers @ values
        top = new_top
    return result / total


def rotary_angles(x, dtype, start=0):
    length, width = x.shape[-2:]
    rates = 10000.0 ** (-torch.arange(0, width, 2, dtype=dtype, device=x.device) / width)
    return torch.arange(start, start + length, device=x.device).to(dtype)[:, None] * rates


def rotate(x, angles):
    first, second = x.chunk(2, -1)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def rotary(x, start=0):
    return rotate(x, rotary_angles(x, widen(x).dtype, start))


def running_sum(parts, dtype):
    """Add the parts one by one in an accumulator of `dtype`."""
    total = torch.zeros_like(parts[0], dtype=dtype)
    for part in parts:
        total = (total + part).to(dtype)
    return total
