"""Times the elementwise operators and cast on a GPU, against the memory floor and their peers.

    python benchmarks/elementwise.py [--match TEXT] [--peers eager compile cupy]

The floor is the bytes of a case's inputs and outputs over the measured copy bandwidth. Data is float16
unless a case says otherwise. A dash stands for a peer that lacks the operation.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import cupy
import numpy as np
import torch
from elementwise_cases import FUSED, SHAPES, Case, Input, cases, operator
from gpu_timing import card, copy_bytes_per_microsecond, device_microseconds, host_microseconds

import optest
import optest_ops

PEERS = ("eager", "compile", "cupy")
HALF_SPEEDUP_TARGET = 1.9
BEYOND_CACHE_BYTES = 200e6
Call = Callable[[], Any]


def tensor(spec: Input) -> torch.Tensor:
    offset = int(spec.layout == "offset")
    values = torch.randn(prod(spec.shape) + offset, device="cuda") * (30 if spec.dtype == "int8" else 1)
    values = (values.abs() if spec.positive else values).to(getattr(torch, spec.dtype))[offset:]
    return values.view(spec.shape[::-1]).T if spec.layout == "transposed" else values.view(spec.shape)


def shared_with_cupy(source: torch.Tensor) -> cupy.ndarray:
    memory = cupy.cuda.UnownedMemory(source.data_ptr(), source.nbytes, source)
    strides = tuple(stride * source.itemsize for stride in source.stride())
    return cupy.ndarray(
        tuple(source.shape), optest.as_dtype(source.dtype), cupy.cuda.MemoryPointer(memory, 0), strides
    )


def input_sets(case: Case) -> list[list[torch.Tensor]]:
    """Enough copies of the inputs that none is still in the cache when its turn comes again."""
    specs = case.inputs
    if case.backward:
        specs = [Input(np.broadcast_shapes(*(spec.shape for spec in specs)), specs[0].dtype), *specs]
    first = list(map(tensor, specs))
    copies = min(int(BEYOND_CACHE_BYTES / sum(array.nbytes for array in first)), 48)
    return [first, *(list(map(tensor, specs)) for _ in range(copies))]


def our_calls(case: Case, sets: list[list[torch.Tensor]]) -> list[Call]:
    return [partial(case.ours, *map(shared_with_cupy, tensors)) for tensors in sets]


def peer_calls(peer: str, case: Case, sets: list[list[torch.Tensor]]) -> list[Call]:
    in_torch = case.in_torch

    def forward(*tensors: torch.Tensor) -> Any:
        return in_torch(*tensors)

    def backward(grad_out: torch.Tensor, *tensors: torch.Tensor) -> Any:
        return torch.func.vjp(forward, *tensors)[1](grad_out)

    def autograd(grad_out: torch.Tensor, *tensors: torch.Tensor) -> Call:
        leaves = [array.detach().requires_grad_() for array in tensors]
        return partial(torch.autograd.grad, forward(*leaves), leaves, grad_out, retain_graph=True)

    if peer == "cupy":
        return [partial(case.in_cupy, *map(shared_with_cupy, tensors)) for tensors in sets]
    if peer == "eager":
        return [autograd(*tensors) if case.backward else partial(forward, *tensors) for tensors in sets]
    torch.compiler.reset()
    compiled = torch.compile(backward if case.backward else forward, dynamic=False, fullgraph=True)
    return [partial(compiled, *tensors) for tensors in sets]


def peer_time(peer: str, case: Case, sets: list[list[torch.Tensor]]) -> float | None:
    if peer == "cupy" and case.backward:
        return None
    try:
        return device_microseconds(peer_calls(peer, case, sets), repeats=3)
    except (RuntimeError, TypeError, ValueError) as error:
        print(f"{peer} cannot run {case.name}: {str(error).splitlines()[0]}", file=sys.stderr)
        return None


def bytes_moved(case: Case, tensors: list[torch.Tensor], results: Any) -> int:
    """What must be read and written. Some gradients do not depend on every input."""
    unread = {"add_grad": (1, 2), "sub_grad": (1, 2), "heaviside_grad": (2,)}.get(case.name, ())
    read = sum(array.nbytes for position, array in enumerate(tensors) if position not in unread)
    return read + sum(result.nbytes for result in (results if isinstance(results, tuple) else [results]))


def verdict(met: bool, target: float | None) -> str:
    return "" if target is None else f"{target:g} {'met' if met else 'MISSED'}"


def row(*cells: object) -> None:
    texts = ("-" if c is None else f"{c:.1f}" if isinstance(c, float) else str(c) for c in cells)
    print("| " + " | ".join(texts) + " |", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    row(*["---"] * len(cells))


def against_floor(chosen: list[Case], peers: list[str]) -> None:
    bandwidth = copy_bytes_per_microsecond()
    print(f"\nThe copy bandwidth is {bandwidth / 1e6:.2f} TB/s.")
    header("Case", "floor", "optest", *peers, "over floor", "over fastest peer", "target")
    for case in chosen:
        sets = input_sets(case)
        calls = our_calls(case, sets)
        floor, ours = bytes_moved(case, sets[0], calls[0]()) / bandwidth, device_microseconds(calls)
        others = [peer_time(peer, case, sets) for peer in peers]
        fastest = min(filter(None, others), default=None)
        ratios = f"{ours / floor:.2f}", fastest and f"{ours / fastest:.2f}"
        row(
            case.name, floor, ours, *others, *ratios, verdict(ours <= floor * (case.target or 0), case.target)
        )


def half_against_single() -> None:
    header("float32 time / float16 time", *(str(list(shape)) for shape in SHAPES), "target, largest shape")
    for name in ("pow", "mod", "fmin", "fmax", "heaviside"):
        times = []
        for shape in SHAPES:
            pair = [operator(name, "", *[Input(shape, dtype)] * 2) for dtype in ("float32", "float16")]
            times.append([device_microseconds(our_calls(case, input_sets(case))) for case in pair])
        cells = (f"{single:.1f} / {half:.1f} = {single / half:.2f}" for single, half in times)
        row(name, *cells, verdict(times[-1][0] >= HALF_SPEEDUP_TARGET * times[-1][1], HALF_SPEEDUP_TARGET))


def host_cost() -> None:
    tensors = [tensor(Input(shape)) for shape in ((4, 8), (8,))]
    x, y = map(shared_with_cupy, tensors)
    ours = {
        "fmax": lambda: optest_ops.elementwise_fmax(x, x),
        "fmax_grad, broadcast": lambda: optest_ops.elementwise_fmax_grad(x, x, y),
        "two outputs": lambda: FUSED(x, y, y),
        "cast": lambda: optest_ops.cast(x, "bfloat16"),
    }
    peers = {"cupy.fmax": lambda: cupy.fmax(x, x), "torch.fmax": lambda: torch.fmax(*tensors)}
    header("Tiny call", "host", "over torch.fmax")
    costs = host_microseconds(ours | peers)
    for name, cost in costs.items():
        row(name, cost, f"{cost / costs['torch.fmax']:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--match", default="", help="time only the cases whose names hold this text")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    options = parser.parse_args()
    torch.manual_seed(0)
    print(f"{card()}. Times are in microseconds.")
    if not options.match:
        host_cost()
        half_against_single()
    against_floor([case for case in cases() if options.match in case.name], options.peers)


if __name__ == "__main__":
    main()
