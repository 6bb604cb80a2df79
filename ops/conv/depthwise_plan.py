"""A plan of our own for the filter gradient of a depthwise convolution.

cuDNN's quick plans for it sum in float16, and it has no quick one for NCHW.
"""

from math import prod
from pathlib import Path

import cupy

from ..cuda.compiler import load_kernel
from ..cuda.launching import bind
from .geometry import Geometry
from .problem import Problem

_SOURCE = Path(__file__).with_name("depthwise.cu").read_text()
_ITEMS = {"float32": "float", "float16": "Half", "bfloat16": "Bfloat"}
_BITS = {2: "unsigned short", 4: "unsigned", 8: "uint2"}
_THREADS = 256
# Of one thread. They fit in its registers, and those of a block in 48 KB of shared memory.
_MOST_SUMS = 45
_LONGEST_STRIP = 8


class DepthwisePlan:
    name = "depthwise filter gradient"

    @staticmethod
    def fits(problem: Problem) -> bool:
        geometry = problem.geometry
        return (
            problem.result == "filter"
            and geometry.filter_shape[:2] == (geometry.groups, 1)
            and geometry.dtype.name in _ITEMS
            and prod(geometry.filter_shape[2:]) <= _MOST_SUMS
            and geometry.dilations == (1, 1)
            and max(geometry.strides) <= 2
            # Indices have 32 bits, with room to spare for the padding.
            and max(prod(geometry.input_shape), prod(geometry.output_shape)) < 1 << 29
        )

    def __init__(self, problem: Problem) -> None:
        sizes = depthwise_sizes(problem.geometry, cupy.cuda.Device().attributes["MultiProcessorCount"])
        source, elements = depthwise_source(problem.geometry, sizes), prod(problem.shape("filter"))
        self._partials_bytes = 4 * elements * sizes["SPLITS"]
        grid = sizes["CHANNELS"] // (sizes["LANES"] * sizes["PACK"]), sizes["SPLITS"]
        self._partial_sums = bind(load_kernel(source, "partial_sums"), grid, sizes["THREADS"], 3)
        self._total_sums = bind(
            load_kernel(source, "total_sums"), (-(-32 * elements // _THREADS),), _THREADS, 2
        )

    def run(self, handle: int, first: int, second: int, result: int) -> None:
        partials, stream = cupy.cuda.alloc(self._partials_bytes), cupy.cuda.get_current_stream().ptr
        self._partial_sums(stream, (first, second, partials.ptr))
        self._total_sums(stream, (partials.ptr, result))


def depthwise_sizes(geometry: Geometry, multiprocessors: int) -> dict[str, int]:
    """The constants of depthwise.cu."""
    batch, channels, height, width = geometry.output_shape
    pack = lanes = 1
    if geometry.channels_last:
        widest = min(8 // geometry.dtype.itemsize, _MOST_SUMS // prod(geometry.filter_shape[2:]))
        pack = next(size for size in (4, 2, 1) if size <= widest and channels % size == 0)
        lanes = next(size for size in range(32, 0, -1) if channels // pack % size == 0)
    strips, slots, resident = -(-height // _LONGEST_STRIP), _THREADS // lanes, 2 if pack > 1 else 3
    # One wave of blocks, unless there is too little work for it.
    splits = min(
        resident * multiprocessors // (channels // (lanes * pack)), -(-batch * strips * width // slots)
    )
    pairs = {
        ("IN_HEIGHT", "IN_WIDTH"): geometry.input_shape[2:],
        ("OUT_HEIGHT", "OUT_WIDTH"): (height, width),
        ("TAP_ROWS", "TAP_COLUMNS"): geometry.filter_shape[2:],
        ("ROW_STEP", "COLUMN_STEP"): geometry.strides,
        ("PAD_TOP", "PAD_LEFT"): geometry.pad_before,
    }
    return {
        **{name: size for names, sizes in pairs.items() for name, size in zip(names, sizes, strict=True)},
        "BATCH": batch,
        "CHANNELS": channels,
        "CHANNELS_LAST": int(geometry.channels_last),
        "PACK": pack,
        "LANES": lanes,
        "THREADS": slots * lanes,
        "RESIDENT": resident,
        "STRIP": -(-height // strips),
        "SPLITS": max(splits, 1),
    }


def depthwise_source(geometry: Geometry, sizes: dict[str, int]) -> str:
    types = {"ITEM": _ITEMS[geometry.dtype.name], "BITS": _BITS[sizes["PACK"] * geometry.dtype.itemsize]}
    return "".join(f"#define {name} {value}\n" for name, value in {**types, **sizes}.items()) + _SOURCE
