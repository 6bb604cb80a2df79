"""The operators in CUDA: a C++ expression for the value, and one for each gradient. `g` is grad_out."""

from importlib.resources import files
from typing import NamedTuple

from ..cuda.engine import ElementwiseKernel

_ARITHMETIC = files(__package__).joinpath("arithmetic.cuh").read_text(encoding="utf-8")


class Kernels(NamedTuple):
    forward: ElementwiseKernel
    backward: ElementwiseKernel


KERNELS: dict[str, Kernels] = {}
COUNT_ZEROS = ElementwiseKernel("count_zeros", ["y", "total"], ["y == 0"], sum_to=["total"])


def _define(op_type: str, value: str, *gradients: str, setup: str = "", preamble: str = "") -> None:
    inputs = ["x", "y"][: len(gradients)]
    KERNELS[op_type] = Kernels(
        ElementwiseKernel(op_type, inputs, [value], setup=setup, preamble=preamble),
        ElementwiseKernel(
            f"{op_type}_grad", ["g", *inputs], gradients, setup=setup, preamble=preamble, sum_to=inputs
        ),
    )


_define("elementwise_add", "x + y", "g", "g")
_define("elementwise_sub", "x - y", "g", "-g")
_define("elementwise_mul", "x * y", "g * conj(y)", "g * conj(x)")
_define(
    "elementwise_div",
    "divide(x, y)",
    "divide(g, conj(y))",
    "divide_by_divisor(g, x, y)",
    preamble=_ARITHMETIC,
)
_define(
    "elementwise_pow",
    "power(x, y)",
    "y == 0 ? 0 : g * power_by_base(x, y)",
    "x == 0 && y >= 0 ? 0 : g * power_by_exponent(x, y)",
    preamble=_ARITHMETIC,
)
_define("elementwise_mod", "modulo(x, y)", "g", "-g * floor_quotient(x, y)", preamble=_ARITHMETIC)
for _name, _loses in (("max", "<"), ("min", ">")):
    _define(
        f"elementwise_{_name}",
        f"x {_loses} y || y != y ? y : x",
        f"x {_loses} y ? 0 : x == y ? g / 2 : g",
        f"y {_loses} x ? 0 : x == y ? g / 2 : g",
    )
    _define(
        f"elementwise_f{_name}",
        "takes_x ? x : y",
        "takes_x ? g : 0",
        "takes_x ? 0 : g",
        setup=f"const bool takes_x = y {_loses}= x || y != y;",
    )
_define("elementwise_heaviside", "x == 0 ? y : x != x ? x : T(x > 0)", "T(0)", "x == 0 ? g : 0")
_define("relu", "x <= 0 ? 0 : x", "x <= 0 ? 0 : g")
