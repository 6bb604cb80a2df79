"""PyTorch's kernel for each surveyed operator."""

import numpy as np
import pytest

from .operators import EPS, TOP

torch = pytest.importorskip("torch")
F = torch.nn.functional

KERNELS = {
    **{
        name: getattr(torch, name)
        for name in (
            *("exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "sin", "tanh", "asinh", "acos", "erf", "sinc"),
            *("abs", "sign", "round", "multiply", "divide", "maximum", "remainder", "atan2", "hypot"),
            *("logaddexp", "sigmoid", "sum", "mean", "matmul", "dot", "cumsum"),
        )
    },
    **{name: getattr(F, name) for name in ("relu", "elu", "softplus", "silu", "gelu", "hardswish")},
    "clip": lambda x: x.clamp(-1, 0.5),
    "power": torch.pow,
    "log_sigmoid": F.logsigmoid,
    "var": lambda x, axis: x.var(axis, correction=0),
    "std": lambda x: x.std(-1),
    "prod": lambda x: x.prod(-1),
    "max": lambda x: x.amax(-1),
    "argmax": lambda x: x.argmax(-1),
    "norm": lambda x: torch.linalg.vector_norm(x, dim=-1),
    "logsumexp": lambda x: x.logsumexp(-1),
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "layer_norm": lambda x, w, b: F.layer_norm(x, w.shape, w, b, EPS),
    "rms_norm": lambda x, w: F.rms_norm(x, w.shape, w, EPS),
    "batch_norm": lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True, eps=EPS),
    "mse": lambda x, y: F.mse_loss(x, y),
    "huber": lambda x, y: F.huber_loss(x, y, reduction="none"),
    "cross_entropy": lambda x, label: F.cross_entropy(x, label.long(), reduction="none"),
    "binary_cross_entropy": lambda x, p: F.binary_cross_entropy_with_logits(x, p, reduction="none"),
    "attention": lambda q, k, v: F.scaled_dot_product_attention(q[None, None], k[None, None], v[None, None])[
        0, 0
    ],
    "cumprod": lambda x: x.cumprod(-1),
    "cummax": lambda x: x.cummax(-1).values,
    "logcumsumexp": lambda x: x.logcumsumexp(-1),
    "sort": lambda x: x.sort().values,
    "median": lambda x: x.median(-1).values,
    "top_k": lambda x: x.topk(TOP).values,
    "max_pool": lambda x: F.max_pool2d(x, 3, 2),
    "avg_pool": lambda x: F.avg_pool2d(x, 3, 2),
    "take": lambda x, index: x.index_select(0, index),
    "index_add": lambda x, index, rows: x.index_add(0, index, rows),
    "where": lambda x, y, mask: torch.where(mask, x, y),
}
MEMBERS = {
    # Of two middle values, torch.median documents that it takes the lower.
    "median": {"reference": lambda x: np.quantile(x, 0.5, axis=-1, method="lower")},
}
