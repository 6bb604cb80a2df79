"""Times conv2d's forward and both gradients beside PyTorch, on ResNet-50 and MobileNet layers. Needs a GPU.

Both sides get the same memory and may search for their fastest plan; neither may use TF32. A time is that
of one call among many made back to back, so it is the host's or the device's, whichever is slower.
"""

import argparse
from collections.abc import Callable, Iterator
from itertools import product
from statistics import geometric_mean, median
from typing import Any, NamedTuple

import cupy
import torch

import optest
import optest_ops

PASSES = ("forward", "input grad", "filter grad")
TARGET = 1.1
ROUNDS, CALLS = 5, 12


class Layer(NamedTuple):
    size: int
    ins: int
    outs: int
    window: int
    stride: int = 1
    groups: int = 1

    def __str__(self) -> str:
        kind = " depthwise" if self.groups > 1 else ""
        return f"{self.window}x{self.window}/{self.stride}{kind} {self.ins}>{self.outs} at {self.size}"


NETWORKS = {
    "resnet50": [
        Layer(224, 3, 64, 7, 2),
        Layer(56, 64, 64, 3),
        Layer(56, 64, 256, 1),
        Layer(56, 128, 128, 3, 2),
        Layer(56, 256, 512, 1, 2),
        Layer(28, 512, 128, 1),
        Layer(14, 256, 256, 3),
        Layer(14, 256, 1024, 1),
        Layer(7, 512, 512, 3),
        Layer(7, 2048, 512, 1),
    ],
    "mobilenet_v2": [
        Layer(224, 3, 32, 3, 2),
        Layer(112, 32, 32, 3, 1, 32),
        Layer(112, 96, 96, 3, 2, 96),
        Layer(56, 24, 144, 1),
        Layer(28, 192, 192, 3, 1, 192),
        Layer(14, 576, 96, 1),
        Layer(14, 576, 576, 3, 2, 576),
        Layer(7, 960, 960, 3, 1, 960),
    ],
}


class Row(NamedTuple):
    case: str
    ours: float
    peer: float
    our_error: float
    peer_error: float

    @property
    def ratio(self) -> float:
        return self.ours / self.peer

    @property
    def equally_precise(self) -> bool:
        """False where PyTorch chose a plan that rounds its partial sums, or a Winograd or FFT one."""
        return self.peer_error <= 3 * self.our_error

    def __str__(self) -> str:
        return (
            f"{self.case:<58} {self.ours:9.1f} {self.peer:9.1f} {self.ratio:6.2f}"
            f" {self.our_error:9.1e} {self.peer_error:9.1e}{'' if self.equally_precise else ' *'}"
        )


def measure(layer: Layer, batch: int, dtype: str, layout: str) -> Iterator[Row]:
    tensors = _tensors(layer, batch, dtype, layout)
    with torch.backends.cudnn.flags(enabled=True, benchmark=False):
        truths = [
            call() for call in _peer_calls(layer, *(tensor.double().contiguous() for tensor in tensors))
        ]
    calls = zip(
        PASSES, _our_calls(layer, layout, *tensors), _peer_calls(layer, *tensors), truths, strict=True
    )
    for name, ours, peer, truth in calls:
        result = _to_torch(ours(), dtype)
        if layout == "NHWC" and name != "filter grad":
            result = result.permute(0, 3, 1, 2)
        errors = [float((found.double() - truth).norm() / truth.norm()) for found in (result, peer())]
        rounds = [(_microseconds(ours), _microseconds(peer)) for _ in range(ROUNDS)]
        yield Row(
            f"{layer!s:<31} {dtype:<8} {layout} {name}", *map(median, zip(*rounds, strict=True)), *errors
        )


def _tensors(layer: Layer, batch: int, dtype: str, layout: str) -> list[torch.Tensor]:
    """grad_out, input and filter, each in the layout's order in memory."""
    size = -(-layer.size // layer.stride)
    shapes = [
        (batch, layer.outs, size, size),
        (batch, layer.ins, layer.size, layer.size),
        (layer.outs, layer.ins // layer.groups, layer.window, layer.window),
    ]
    order = torch.channels_last if layout == "NHWC" else torch.contiguous_format
    kind = {"dtype": getattr(torch, dtype), "device": "cuda", "memory_format": order}
    return [torch.empty(shape, **kind).normal_() for shape in shapes]


def _our_calls(layer: Layer, layout: str, *tensors: torch.Tensor) -> list[Callable[[], Any]]:
    grad_out, input, filter = map(_to_cupy, tensors)
    if layout == "NHWC":
        grad_out, input = grad_out.transpose(0, 2, 3, 1), input.transpose(0, 2, 3, 1)
    attrs = {
        "strides": [layer.stride] * 2,
        "paddings": [layer.window // 2] * 2,
        "groups": layer.groups,
        "data_format": layout,
    }
    conv, grad = optest_ops.conv2d, optest_ops.conv2d_grad
    return [
        lambda: conv(input, filter, **attrs),
        lambda: grad(grad_out, input, filter, needs_grad=(True, False), **attrs)[0],
        lambda: grad(grad_out, input, filter, needs_grad=(False, True), **attrs)[1],
    ]


def _peer_calls(layer: Layer, grad_out: Any, input: Any, filter: Any) -> list[Callable[[], Any]]:
    steps = [layer.stride] * 2, [layer.window // 2] * 2, [1, 1]
    backward = torch.ops.aten.convolution_backward.default
    arguments = (grad_out, input, filter, None, *steps, False, [0, 0], layer.groups)
    return [
        lambda: torch.conv2d(input, filter, None, *steps, layer.groups),
        lambda: backward(*arguments, [True, False, False])[0],
        lambda: backward(*arguments, [False, True, False])[1],
    ]


# bfloat16 crosses between the libraries as bits, so every dtype does.
def _to_cupy(tensor: torch.Tensor) -> Any:
    bits = tensor.view(getattr(torch, f"int{8 * tensor.itemsize}"))
    return cupy.from_dlpack(bits).view(optest.as_dtype(str(tensor.dtype).removeprefix("torch.")))


def _to_torch(array: Any, dtype: str) -> torch.Tensor:
    return torch.from_dlpack(array.view(f"i{array.itemsize}")).view(getattr(torch, dtype))


def _microseconds(call: Callable[[], Any]) -> float:
    start, end = cupy.cuda.Event(), cupy.cuda.Event()
    call()
    start.record()
    for _ in range(CALLS):
        call()
    end.record()
    end.synchronize()
    return cupy.cuda.get_elapsed_time(start, end) * 1000 / CALLS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=64)
    choices = {
        "networks": list(NETWORKS),
        "dtypes": ["bfloat16", "float16", "float32"],
        "layouts": ["NCHW", "NHWC"],
    }
    for name, values in choices.items():
        parser.add_argument(f"--{name}", nargs="+", choices=values, default=values)
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False

    versions = f"cuDNN {torch.backends.cudnn.version()}, PyTorch {torch.__version__}"
    print(f"{torch.cuda.get_device_name()}, {versions}, batch {options.batch}")
    print(f"{'microseconds; error against float64':<58}    optest     torch  ratio    optest     torch")
    rows = []
    for network, dtype, layout in product(options.networks, options.dtypes, options.layouts):
        for layer in NETWORKS[network]:
            for row in measure(layer, options.batch, dtype, layout):
                print(row, flush=True)
                rows.append(row)
    summarize(rows)


def summarize(rows: list[Row]) -> None:
    for title, equal in (("Equal precision", True), ("* PyTorch's error is over 3 times ours", False)):
        if chosen := [row for row in rows if row.equally_precise == equal]:
            mean, slow = (
                geometric_mean(row.ratio for row in chosen),
                sum(row.ratio > TARGET for row in chosen),
            )
            print(
                f"\n{title}: {len(chosen)} rows, geometric mean {mean:.2f}, {slow} over {TARGET}. The worst:"
            )
            print(max(chosen, key=lambda row: row.ratio))


if __name__ == "__main__":
    main()
