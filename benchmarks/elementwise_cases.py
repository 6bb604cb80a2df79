"""What benchmarks/elementwise.py times, and the target of each case as a multiple of its floor."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import cupy
import torch

import optest_ops

Shape = tuple[int, ...]
SHAPES = [(1000, 130, 17), (1000, 100, 10, 10), (1000, 100, 200), (100, 1000, 25, 40)]
LARGE, ODD, SQUARE = SHAPES[-1], (1001, 999, 101), (10_000, 10_000)
PEER_NAMES = {
    # In torch, and in CuPy.
    "add": ("add", "add"),
    "sub": ("sub", "subtract"),
    "mul": ("mul", "multiply"),
    "div": ("div", "divide"),
    "pow": ("pow", "power"),
    "mod": ("remainder", "mod"),
    "max": ("maximum", "maximum"),
    "min": ("minimum", "minimum"),
    "fmax": ("fmax", "fmax"),
    "fmin": ("fmin", "fmin"),
    "heaviside": ("heaviside", "heaviside"),
}
BROADCASTS = {
    "outer": (LARGE, (25, 40)),
    "inner": (LARGE, (100, 1000, 1, 1)),
    "middle": (LARGE, (100, 1, 25, 40)),
    "outer and inner": (LARGE, (1000, 1, 1)),
}
ODD_BROADCASTS = {
    "scalar": (LARGE, ()),
    "short rows": (LARGE, (40,)),
    "short inner": (LARGE, (100, 1000, 25, 1)),
    "odd outer": (ODD, (101,)),
    "odd inner": (ODD, (1001, 999, 1)),
    "odd middle": (ODD, (1001, 1, 101)),
    "rows of 77": ((1_300_001, 77), (1_300_001, 1)),
    "3 channels": ((128, 512, 512, 3), (3,)),
}
UNTUNED_BROADCASTS = {
    "pixels": ((96, 640, 480, 3), (96, 640, 480, 1)),
    "bias 13x13": ((600, 1000, 13, 13), (1000, 1, 1)),
    "rows of 23": ((4_300_001, 23), (4_300_001, 1)),
    "rows of 211": ((470_003, 211), (470_003, 1)),
    "columns of 1537": ((65_003, 1537), (1537,)),
    "heads of 61": ((911, 1801, 61), (911, 1, 61)),
}
"""No tiling was timed on these while the planner's prices were set."""
OTHER_BROADCASTS = {
    "both sides": ((10_000, 1), (1, 10_000)),
    "small": (SHAPES[0], (130, 1)),
    "medium": (SHAPES[2], (100, 1)),
}
FUSED = optest_ops.ElementwiseKernel("fused", ["x", "y", "z"], ["x + y * z", "x / z"])


class Input(NamedTuple):
    shape: Shape
    dtype: str = "float16"
    layout: str = "dense"
    """Or "transposed", or "offset" by one element."""
    positive: bool = False


class Case(NamedTuple):
    name: str
    inputs: list[Input]
    ours: Callable[..., Any]
    in_torch: Callable[..., Any]
    in_cupy: Callable[..., Any]
    """These two are the forward, even in the case of a backward."""
    target: float | None = None
    backward: bool = False
    """`ours` takes a cotangent before the inputs."""


def operator(
    name: str, label: str, *inputs: Input, target: float | None = None, backward: bool = False
) -> Case:
    if name == "relu":
        peers = torch.relu, lambda x: cupy.maximum(x, 0)
    else:
        peers = getattr(torch, PEER_NAMES[name][0]), getattr(cupy, PEER_NAMES[name][1])
    suffix = "_grad" * backward
    ours = getattr(optest_ops, ("relu" if name == "relu" else f"elementwise_{name}") + suffix)
    operands = [inputs[0]._replace(positive=name == "pow"), *inputs[1:]]
    return Case(f"{name}{suffix} {label}".strip(), operands, ours, *peers, target, backward)


def cast(source: str, dtype: str, target: float | None = None) -> Case:
    torch_dtype = getattr(torch, dtype)
    peers = lambda x: x.to(torch_dtype), lambda x: x.astype(dtype)
    ours = partial(optest_ops.cast, out_dtype=dtype)
    return Case(f"cast {source} to {dtype}", [Input(LARGE, source)], ours, *peers, target)


def unfused(x: Any, y: Any, z: Any) -> tuple[Any, Any]:
    return x + y * z, x / z


def cases() -> Iterator[Case]:
    large = Input(LARGE)
    for backward, targets in (
        (False, {"fmax": 1.05, "mod": 1.05, "heaviside": 1.05, "pow": 1.1}),
        (True, {"pow": 1.25, "mod": 1.25, "fmax": 1.25}),
    ):
        for name in PEER_NAMES:
            yield operator(name, "", large, large, target=targets.get(name), backward=backward)
        yield operator("relu", "", large, backward=backward)
    odd = ODD_BROADCASTS | UNTUNED_BROADCASTS
    for backward, target in ((False, 1.2), (True, 1.4)):
        for label, shapes in (BROADCASTS | odd | OTHER_BROADCASTS).items():
            limit = None if label in OTHER_BROADCASTS else target
            yield operator("fmax", f"broadcast {label}", *map(Input, shapes), target=limit, backward=backward)
    for dtype, label in product(("bfloat16", "float32", "float64"), ("odd outer", "odd inner", "3 channels")):
        inputs = [Input(shape, dtype) for shape in odd[label]]
        yield operator("fmax", f"broadcast {label} {dtype}", *inputs, target=1.4, backward=True)
    inputs = [large, Input((25, 40)), Input((1000, 1, 1))]
    yield Case("two outputs, broadcast", inputs, FUSED, unfused, unfused, 1.1)
    yield cast("float16", "bfloat16", 1.15)
    yield cast("int8", "float16", 1.15)
    yield cast("float32", "float8_e4m3fn")
    yield cast("float32", "int64")
    for shape in (*SHAPES[:-1], ODD):
        yield operator("fmax", str(list(shape)), Input(shape), Input(shape))
    transposed = Input(SQUARE, layout="transposed")
    yield operator("fmax", "misaligned", Input(LARGE, layout="offset"), large)
    yield operator("fmax", "both transposed", transposed, transposed)
    for backward in (False, True):
        yield operator("fmax", "one transposed", Input(SQUARE), transposed, target=1.15, backward=backward)
    for shape in ((8192, 12_288), (10_007, 9973)):
        inputs = [Input(shape), Input(shape, layout="transposed")]
        yield operator("fmax", f"one transposed {list(shape)}", *inputs, target=1.15)
    for dtype in ("bfloat16", "float32"):
        for name in ("pow", "mod"):
            yield operator(name, dtype, Input(LARGE, dtype), Input(LARGE, dtype))
