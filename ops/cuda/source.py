"""The CUDA source of one instantiation: a functor, its operands' dtypes and a kernel structure."""

from collections.abc import Iterable
from enum import Enum
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import numpy as np

THREADS, TILE_THREADS = 128, 256
"""In a block of flat.cuh, and at most in one of tiled.cuh."""
UNROLL = 2
"""Packs for each thread of flat.cuh. One leaves broadcasts short of loads in flight; four gain nothing."""
PACK_BYTES = 16
MIN_RANK = 6
"""Geometries have room for this many merged dimensions. A call with more compiles a roomier kernel."""

C_TYPES = {
    "bool": "Bool",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned",
    "uint64": "unsigned long long",
    "float8_e4m3fn": "Float8E4M3",
    "float8_e5m2": "Float8E5M2",
    "float16": "Float16",
    "bfloat16": "BFloat16",
    "float32": "float",
    "float64": "double",
    "complex64": "Complex<float>",
    "complex128": "Complex<double>",
}


class Structure(Enum):
    """A way to walk the operands: its files, the switch that it sets there, and its most threads."""

    DENSE = (("flat.cuh",), "STRIDED = false", THREADS)
    STRIDED = (("flat.cuh",), "STRIDED = true", THREADS)
    TILED = (("tile.cuh", "tiled.cuh"), "SUMS = false", TILE_THREADS)
    SUMMING = (("tile.cuh", "tiled.cuh"), "SUMS = true", TILE_THREADS)


class Functor(NamedTuple):
    """What is computed for each element. `ElementwiseKernel` describes the fields."""

    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    setup: str = ""
    preamble: str = ""


class Instantiation(NamedTuple):
    functor: Functor
    dtypes: tuple[np.dtype, ...]
    """Of the inputs, then of the outputs."""
    structure: Structure
    rank: int = MIN_RANK
    accesses: tuple[int, ...] = ()
    """Of each operand, for a kernel that is compiled for them. Otherwise its geometry tells it."""

    @property
    def entry(self) -> str:
        """The kernel's name, as profilers show it."""
        return f"{self.functor.name}_{self.structure.name.lower()}"

    def source(self) -> str:
        functor, (parts, switch, threads) = self.functor, self.structure.value
        accesses = ", ".join(map(str, self.accesses or [-1] * len(self.dtypes)))
        pointers = [f"data{i}" for i in range(len(self.dtypes))]
        stored = (
            f"template <> struct StoredAs<{i}> {{ using type = {C_TYPES[dtype.name]}; }};"
            for i, dtype in enumerate(self.dtypes)
        )
        return f"""{included("instructions.cuh")}
{included("numbers.cuh")}
template <int i> struct Number {{ static constexpr int value = i; }};
template <int operand> struct StoredAs;
{_lines(stored)}
template <int operand> using Stored = typename StoredAs<operand>::type;
{_functor_source(functor)}
namespace engine {{
constexpr int INPUTS = {len(functor.inputs)}, OUTPUTS = {len(functor.outputs)}, RANK = {self.rank};
constexpr int ACCESSES[] = {{{accesses}}};
constexpr int THREADS = {threads}, PACK = {pack_length(self.dtypes)}, UNROLL = {UNROLL};
constexpr bool {switch};
{included("packs.cuh")}
{_lines(map(included, parts))}
}}
extern "C" __global__ void __launch_bounds__({threads})
{self.entry}(char* {", char* ".join(pointers)}, const __grid_constant__ engine::Geometry geometry) {{
  char* const data[] = {{{", ".join(pointers)}}};
  engine::run(data, geometry);
}}
"""


def pack_length(dtypes: tuple[np.dtype, ...]) -> int:
    """How many elements a thread handles at once."""
    return PACK_BYTES // max(dtype.itemsize for dtype in dtypes)


def working_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype in which `dtype` is computed and summed."""
    return np.dtype(np.float32) if "float" in dtype.name and dtype.itemsize < 4 else dtype


def _functor_source(functor: Functor) -> str:
    # Each `#line` makes the compiler's errors name the argument that they are in.
    first_output = len(functor.inputs)
    reads = (
        f"  const auto {name} = widen(engine_read(Number<{i}>()));" for i, name in enumerate(functor.inputs)
    )
    writes = (
        f'#line 1 "outputs[{i}]"\n  engine_write(Number<{first_output + i}>(), ({expression}\n));'
        for i, expression in enumerate(functor.outputs)
    )
    return f"""template <int i> using In = Stored<i>;
template <int i> using Out = Stored<{first_output} + i>;
#line 1 "preamble"
{functor.preamble}
#line 1 "inputs"
template <class Read, class Write> INLINE void functor(Read engine_read, Write engine_write) {{
  using T = Working<In<0>>;
{_lines(reads)}
#line 1 "setup"
{functor.setup}
{_lines(writes)}
}}"""


def _lines(lines: Iterable[str]) -> str:
    return "\n".join(lines)


@cache
def included(file: str) -> str:
    return f'#line 1 "{file}"\n' + files(__package__).joinpath(file).read_text(encoding="utf-8")
