"""What each surveyed operator takes and means: the part of a declaration that no library changes."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special

from optest import OneOf, Size, Tensor

EPS = 1e-5
TOP = 3
ROWS = Tensor("rows", "cols")
COLUMN = Tensor("cols")
PARTNER = Tensor("rows", "cols", broadcast=True)
IMAGES = Tensor("batch", 2, "height", "width")
SOME_COLUMNS = {"cols": Size(low=1)}
ONE_WINDOW = {"height": Size(low=3), "width": Size(low=3)}


def operator(reference, inputs, **members):
    return {"reference": reference, "inputs": inputs, **members}


def unary(reference, **domain):
    return operator(reference, {"x": Tensor("n", **domain)})


def binary(reference):
    return operator(reference, {"x": ROWS, "y": PARTNER})


def rowwise(reference, **members):
    return operator(reference, {"x": ROWS}, **members)


def reduction(reference, **members):
    return rowwise(reference, attrs={"axis": OneOf(0, 1)}, **members)


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def log_softmax(x):
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def logsumexp(x):
    top = x.max(-1)
    return top + np.log(np.exp(x - top[:, None]).sum(-1))


def standardize(x, axis=-1):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + EPS)


def huber(x, y):
    distance = np.abs(x - y)
    return np.where(distance < 1, distance**2 / 2, distance - 0.5)


def windows(x):
    """3x3 windows, 2 apart."""
    return sliding_window_view(x, (3, 3), (2, 3))[:, :, ::2, ::2]


def index_add(x, index, rows):
    total = x.copy()
    np.add.at(total, index, rows)
    return total


def attention(q, k, v):
    return softmax(q @ k.T / np.sqrt(q.shape[-1])) @ v


ELEMENTWISE = {
    "exp": unary(lambda x: np.exp(x)),
    "expm1": unary(lambda x: np.expm1(x)),
    "log": unary(lambda x: np.log(x), low=0),
    "log1p": unary(lambda x: np.log1p(x), low=-1),
    "sqrt": unary(lambda x: np.sqrt(x), low=0),
    "rsqrt": unary(lambda x: 1 / np.sqrt(x), low=0),
    "sin": unary(lambda x: np.sin(x)),
    "tanh": unary(lambda x: np.tanh(x)),
    "asinh": unary(lambda x: np.arcsinh(x)),
    "acos": unary(lambda x: np.arccos(x), low=-1, high=1),
    "erf": unary(lambda x: special.erf(x)),
    "sinc": unary(lambda x: np.sinc(x)),
    "abs": unary(lambda x: np.abs(x)),
    "sign": unary(lambda x: np.sign(x)),
    "round": unary(lambda x: np.round(x)),
    "clip": unary(lambda x: np.clip(x, -1, 0.5)),
    "multiply": binary(lambda x, y: x * y),
    "divide": binary(lambda x, y: x / y),
    "maximum": binary(lambda x, y: np.maximum(x, y)),
    "remainder": binary(lambda x, y: x % y),
    "atan2": binary(lambda x, y: np.arctan2(x, y)),
    "hypot": binary(lambda x, y: np.hypot(x, y)),
    "logaddexp": binary(lambda x, y: np.logaddexp(x, y)),
    "power": operator(lambda x, y: x**y, {"x": Tensor("n", low=0), "y": Tensor("n")}),
}
ACTIVATIONS = {
    "relu": unary(lambda x: np.maximum(x, 0)),
    "elu": unary(lambda x: np.where(x > 0, x, np.expm1(x))),
    "sigmoid": unary(lambda x: 1 / (1 + np.exp(-x))),
    "log_sigmoid": unary(lambda x: -np.logaddexp(0, -x)),
    "softplus": unary(lambda x: np.logaddexp(0, x)),
    "silu": unary(lambda x: x / (1 + np.exp(-x))),
    "gelu": unary(lambda x: x / 2 * (1 + special.erf(x / np.sqrt(2)))),
    "hardswish": unary(lambda x: x * np.clip(x + 3, 0, 6) / 6),
}
REDUCTIONS = {
    "sum": reduction(lambda x, axis: x.sum(axis)),
    "mean": reduction(lambda x, axis: x.mean(axis)),
    "var": reduction(lambda x, axis: x.var(axis)),
    "std": rowwise(lambda x: x.std(-1, ddof=1), sizes={"cols": Size(low=2)}),
    "prod": rowwise(lambda x: x.prod(-1)),
    "max": rowwise(lambda x: x.max(-1), sizes=SOME_COLUMNS),
    "argmax": rowwise(lambda x: x.argmax(-1), sizes=SOME_COLUMNS),
    "norm": rowwise(lambda x: np.sqrt((x * x).sum(-1))),
    "logsumexp": rowwise(logsumexp),
}
NORMS = {
    "softmax": rowwise(softmax),
    "log_softmax": rowwise(log_softmax),
    "standardize": rowwise(lambda x: standardize(x)),
    "layer_norm": operator(lambda x, w, b: standardize(x) * w + b, {"x": ROWS, "w": COLUMN, "b": COLUMN}),
    "rms_norm": operator(
        lambda x, w: x / np.sqrt((x * x).mean(-1, keepdims=True) + EPS) * w, {"x": ROWS, "w": COLUMN}
    ),
    "batch_norm": operator(
        lambda x, w, b: standardize(x, 0) * w + b,
        {"x": ROWS, "w": COLUMN, "b": COLUMN},
        sizes={"rows": Size(low=2), **SOME_COLUMNS},
    ),
}
LOSSES = {
    "mse": operator(lambda x, y: ((x - y) ** 2).mean(), {"x": ROWS, "y": ROWS}),
    "huber": operator(huber, {"x": Tensor("n"), "y": Tensor("n")}),
    "cross_entropy": operator(
        lambda x, label: -log_softmax(x)[np.arange(len(x)), label],
        {"x": ROWS, "label": Tensor("rows", low=0, high="cols", dtype="int32")},
    ),
    "binary_cross_entropy": operator(
        lambda x, p: p * np.logaddexp(0, -x) + (1 - p) * np.logaddexp(0, x),
        {"x": Tensor("n"), "p": Tensor("n", low=0, high=1)},
    ),
}
PRODUCTS = {
    "matmul": operator(lambda a, b: a @ b, {"a": Tensor("m", "k"), "b": Tensor("k", "n")}),
    "dot": operator(lambda x, y: (x * y).sum(), {"x": Tensor("n"), "y": Tensor("n")}),
    "attention": operator(
        attention, {"q": Tensor("queries", 8), "k": Tensor("keys", 8), "v": Tensor("keys", 8)}
    ),
}
SCANS = {
    "cumsum": reduction(lambda x, axis: x.cumsum(axis)),
    "cumprod": rowwise(lambda x: x.cumprod(-1)),
    "cummax": rowwise(lambda x: np.maximum.accumulate(x, -1)),
    "logcumsumexp": rowwise(lambda x: np.logaddexp.accumulate(x, -1)),
}
ORDERINGS = {
    "sort": rowwise(lambda x: np.sort(x)),
    "median": rowwise(lambda x: np.median(x, -1), sizes=SOME_COLUMNS),
    "top_k": rowwise(lambda x: np.sort(x)[:, ::-1][:, :TOP], sizes={"cols": Size(low=TOP)}),
}
POOLS = {
    "max_pool": operator(lambda x: windows(x).max((-2, -1)), {"x": IMAGES}, sizes=ONE_WINDOW),
    "avg_pool": operator(lambda x: windows(x).mean((-2, -1)), {"x": IMAGES}, sizes=ONE_WINDOW),
}
INDEX = Tensor("picks", low=0, high="rows", dtype="int32")
INDEXING = {
    "take": operator(lambda x, index: x[index], {"x": ROWS, "index": INDEX}),
    "index_add": operator(index_add, {"x": ROWS, "index": INDEX, "rows": Tensor("picks", "cols")}),
    "where": operator(
        lambda x, y, mask: np.where(mask, x, y),
        {"x": ROWS, "y": PARTNER, "mask": Tensor("rows", "cols", dtype="bool")},
    ),
}
OPERATORS = (
    ELEMENTWISE | ACTIVATIONS | REDUCTIONS | NORMS | LOSSES | PRODUCTS | SCANS | ORDERINGS | POOLS | INDEXING
)
