"""Ways to build the PyTorch kernels and cases of this batch."""

from functools import partial

import torch

from ..corpus import GRAD, builders
from ..direct import as_tuple
from ..first.torch_tools import widen

right, wrong = builders("torch")


def faulty(name, kernel, change, reference, *inputs, **options):
    """`kernel` with the keywords of `change`, which hold its one fault."""
    return wrong(name, partial(kernel, **change), reference, *inputs, **options)


faulty_backward = partial(faulty, checks=GRAD)


def wide(function):
    """Load every argument as float32 or wider, and leave the results so."""
    return lambda *arrays, **change: function(*map(widen, arrays), **change)


def rounded(x, dtype):
    """A wide value as it is after a trip through `dtype`."""
    return x.to(dtype).to(x.dtype)


def truncated(x, kept_bits):
    """A float32 with only the first `kept_bits` of its fraction."""
    return (x.float().contiguous().view(torch.int32) & -(1 << (23 - kept_bits))).view(torch.float32)


def steps(count, like):
    return torch.arange(count, device=like.device)


def silu_slope(x):
    share = x.sigmoid()
    return share * (1 + x * (1 - share))


def with_backward(forward, backward):
    """An `autograd.Function`. It calls `backward(*grads, *outputs, *inputs)` with the kernel's keywords."""

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, change, *inputs):
            result = forward(*inputs)
            ctx.change = change
            ctx.save_for_backward(*as_tuple(result), *inputs)
            return result

        @staticmethod
        def backward(ctx, *grads):
            saved = ctx.saved_tensors
            results = as_tuple(backward(*grads, *saved, **ctx.change))
            pairs = zip(results, saved[len(grads) :], strict=True)
            return None, *(g if g is None else g.to(x.dtype) for g, x in pairs)

    return lambda *inputs, **change: Kernel.apply(change, *inputs)
