"""Times the oneDNN kernels beside PyTorch on the CPU, with equal threads.

    python benchmarks/onednn.py [--threads 1] [--dtype float32] [--seconds 0.5] [fc] [conv2d] [chain]

Both sides start from row-major arrays and end with row-major arrays, so every conversion is timed.
"""

import argparse
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

Call = Callable[[], Any]
Row = tuple[str, Call, dict[str, Call]]
"""A case's name, our call, and its rivals by name."""

# Rows, depth, width.
FC_CASES = [
    (1, 1024, 1024),
    (8, 64, 32),
    (32, 784, 256),
    (64, 1024, 1024),
    (100, 333, 1001),
    (128, 4096, 1000),
    (512, 1024, 1024),
    (2048, 768, 768),
]
# Input shape, output channels, window, stride, groups.
CONV_CASES = [
    ((2, 8, 16, 16), 8, 3, 1, 1),
    ((1, 64, 56, 56), 64, 3, 1, 1),
    ((8, 3, 112, 112), 64, 7, 2, 1),
    ((8, 64, 56, 56), 64, 3, 1, 1),
    ((8, 256, 14, 14), 256, 3, 1, 1),
    ((8, 256, 28, 28), 64, 1, 1, 1),
    ((8, 128, 28, 28), 256, 1, 2, 1),
    ((8, 96, 28, 28), 96, 3, 1, 96),
    ((5, 19, 37, 41), 23, 3, 2, 1),
]
# Input shape, channels of the 3x3 convolution, width of the fc.
CHAIN_CASES = [
    ((8, 8, 16, 16), 16, 10),
    ((128, 1, 28, 28), 16, 10),
    ((32, 3, 32, 32), 32, 10),
    ((64, 32, 14, 14), 64, 64),
]


def timings(calls: list[Call], seconds: float) -> list[float]:
    """The time of each call. They take turns, so that other load on the machine hits all alike."""
    # One thread's CPU time leaves out the time that it waits for a core. Several threads spin as they wait.
    clock = time.process_time if options.threads == 1 else time.perf_counter
    samples: list[list[float]] = [[] for _ in calls]
    deadline = time.perf_counter() + seconds * len(calls)
    while len(samples[0]) < 21 or time.perf_counter() < deadline:
        for call, times in zip(calls, samples, strict=True):
            # The first run of a turn refills the caches that the rival has just used.
            for _ in range(3):
                start = clock()
                call()
                times.append(clock() - start)
    # The lowest decile and not the minimum, because a virtual machine's CPU clock can skip part of a run.
    return [sorted(times)[len(times) // 10] for times in samples]


def draw(*shapes: tuple[int, ...]) -> tuple[list[Any], list[Any]]:
    """The same random values as NumPy arrays and as tensors."""
    values = [generator.standard_normal(shape, np.float32) for shape in shapes]
    tensors = [torch.tensor(array, dtype=getattr(torch, options.dtype)) for array in values]
    return [array.astype(as_dtype(options.dtype)) for array in values], tensors


def plain(arrays: tuple[Any, ...]) -> list[Any]:
    return [array.to_numpy() for array in arrays]


def fc_rows(rows: int, depth: int, width: int) -> Iterator[Row]:
    (x, w, b, g), (tx, tw, tb, tg) = draw((rows, depth), (depth, width), (width,), (rows, width))
    # PyTorch gets the better of our layout of the weights and its own.
    own = tw.T.contiguous()
    name = f"fc {rows}x{depth}x{width}"
    yield (
        f"{name} forward",
        lambda: onednn.fc(x, w, b).to_numpy(),
        {"addmm": lambda: torch.addmm(tb, tx, tw), "linear": lambda: functional.linear(tx, own, tb)},
    )
    yield (
        f"{name} backward",
        lambda: plain(onednn.fc_grad(g, x, w, b)),
        {
            "addmm": lambda: (tg @ tw.T, tx.T @ tg, tg.sum(0)),
            "linear": lambda: (tg @ own, tg.T @ tx, tg.sum(0)),
        },
    )


def conv_rows(shape: tuple[int, ...], channels: int, window: int, stride: int, groups: int) -> Iterator[Row]:
    strides, paddings = [stride] * 2, [window // 2] * 2
    attrs = {"strides": strides, "paddings": paddings, "groups": groups}
    (x, w), (tx, tw) = draw(shape, (channels, shape[1] // groups, window, window))
    [g], [tg] = draw(onednn.conv2d(x, w, **attrs).shape)
    name = f"conv2d {'x'.join(map(str, shape))} to {channels}, {window}x{window}/{stride}"
    name += f", {groups} groups" * (groups > 1)
    yield (
        f"{name} forward",
        lambda: onednn.conv2d(x, w, **attrs).to_numpy(),
        {"conv2d": lambda: functional.conv2d(tx, tw, None, strides, paddings, 1, groups)},
    )
    arguments = tg, tx, tw, None, strides, paddings, [1, 1], False, [0, 0], groups, [True, True, False]
    yield (
        f"{name} backward",
        lambda: plain(onednn.conv2d_grad(g, x, w, **attrs)),
        {"convolution_backward": lambda: torch.ops.aten.convolution_backward(*arguments)},
    )


def chain_rows(shape: tuple[int, ...], channels: int, width: int) -> Iterator[Row]:
    batch, depth = shape[0], channels * shape[2] * shape[3]
    (x, f, w, g), (*leaves, tg) = draw(shape, (channels, shape[1], 3, 3), (depth, width), (batch, width))
    tx, tf, tw = (leaf.requires_grad_() for leaf in leaves)

    def step(between: Callable[[Any], Any]) -> list[Any]:
        features = between(onednn.conv2d(x, f, paddings=[1, 1]))
        active = between(onednn.relu(features))
        result = onednn.fc(active, w)
        grad_active, grad_w, _ = onednn.fc_grad(g, active, w)
        grad_features = between(onednn.relu_grad(between(grad_active), features))
        return plain((result, grad_w, *onednn.conv2d_grad(grad_features, x, f, paddings=[1, 1])))

    def torch_step() -> Any:
        return torch.autograd.grad(functional.conv2d(tx, tf, padding=1).relu().flatten(1) @ tw, leaves, tg)

    name = f"chain {'x'.join(map(str, shape))} to {channels} to {width}, both ways"
    converting = {"converting at every step": lambda: step(onednn.OneDNNArray.to_numpy)}
    for rivals in (converting, {"autograd": torch_step}):
        yield name, lambda: step(lambda array: array), rivals


SUITES: dict[str, tuple[Any, list[Any]]] = {
    "fc": (fc_rows, FC_CASES),
    "conv2d": (conv_rows, CONV_CASES),
    "chain": (chain_rows, CHAIN_CASES),
}


def main() -> None:
    print(
        f"oneDNN {'.'.join(map(str, onednn.version()))}, PyTorch {torch.__version__}, "
        f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} thread(s), {options.dtype}\n"
    )
    print("| Case | oneDNN, us | Rival, us | Ratio | Fastest rival |\n|---|--:|--:|--:|---|")
    for suite in options.suites or SUITES:
        make_rows, cases = SUITES[suite]
        for name, call, rivals in (row for case in cases for row in make_rows(*case)):
            ours, *others = timings([call, *rivals.values()], options.seconds)
            theirs, rival = min(zip(others, rivals, strict=True))
            print(
                f"| {name} | {ours * 1e6:.0f} | {theirs * 1e6:.0f} | {ours / theirs:.2f} | {rival} |",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--seconds", type=float, default=0.5, help="the least time spent on each call")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"There is no suite {unknown.pop()!r}. Choose from: {', '.join(SUITES)}.")
    # Each library reads these once, as it loads.
    for variable in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ[variable] = str(options.threads)

    import numpy as np
    import torch
    from torch.nn import functional

    from optest import as_dtype
    from optest_ops import onednn

    generator = np.random.default_rng(0)
    main()
