"""The elementwise operators, and the engine on which their CUDA kernels are built."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from optest import Contract, register_kernel, register_operator

from ..cuda.arrays import Array
from .dispatch import COMPLEX, REAL, Elementwise

if TYPE_CHECKING:
    from ..cuda.engine import ElementwiseKernel

__all__ = [
    "ElementwiseKernel",
    "elementwise_add",
    "elementwise_add_grad",
    "elementwise_div",
    "elementwise_div_grad",
    "elementwise_fmax",
    "elementwise_fmax_grad",
    "elementwise_fmin",
    "elementwise_fmin_grad",
    "elementwise_heaviside",
    "elementwise_heaviside_grad",
    "elementwise_max",
    "elementwise_max_grad",
    "elementwise_min",
    "elementwise_min_grad",
    "elementwise_mod",
    "elementwise_mod_grad",
    "elementwise_mul",
    "elementwise_mul_grad",
    "elementwise_pow",
    "elementwise_pow_grad",
    "elementwise_sub",
    "elementwise_sub_grad",
    "relu",
    "relu_grad",
]

OPERATORS: dict[str, Elementwise] = {}
_Function = Callable[..., Any]


class _Forward(Protocol):
    def __call__(self, x: Array, y: Array, axis: int = -1) -> Array: ...


class _Backward(Protocol):
    def __call__(
        self,
        grad_out: Array,
        x: Array,
        y: Array,
        axis: int = -1,
        *,
        needs_grad: Sequence[bool] = (True, True),
    ) -> tuple[Array | None, ...]: ...


def _register(operator: Elementwise, slots: list[str], forward: _Function, backward: _Function) -> None:
    op_type, attrs = operator.op_type, {"axis": -1} if len(slots) > 1 else {}
    OPERATORS[op_type] = operator
    register_operator(op_type, inputs=slots, outputs=["Out"], attrs=attrs, infer=operator.infer)
    contract = Contract(deterministic=True, subnormals=True)
    for place in ("cpu", "cuda"):
        register_kernel(
            op_type,
            place=place,
            dtypes=operator.dtypes,
            forward=forward,
            backward=backward,
            contract=contract,
        )


def _binary(name: str, meaning: str, dtypes: Sequence[str] = REAL) -> tuple[_Forward, _Backward]:
    operator = Elementwise(f"elementwise_{name}", dtypes)

    def forward(x: Array, y: Array, axis: int = -1) -> Array:
        return operator.forward((x, y), axis)

    def backward(
        grad_out: Array, x: Array, y: Array, axis: int = -1, *, needs_grad: Sequence[bool] = (True, True)
    ) -> tuple[Array | None, ...]:
        return operator.backward(grad_out, (x, y), axis, needs_grad)

    forward.__doc__ = f"{meaning} The operand of lower rank starts at `axis`; -1 broadcasts as NumPy does."
    backward.__doc__ = f"The gradients of x and y for `{operator.op_type}`, summed over broadcast axes."
    for function, public_name in ((forward, operator.op_type), (backward, f"{operator.op_type}_grad")):
        function.__name__ = function.__qualname__ = public_name
    _register(operator, ["X", "Y"], forward, backward)
    return forward, backward


elementwise_add, elementwise_add_grad = _binary("add", "x + y.", REAL + COMPLEX)
elementwise_sub, elementwise_sub_grad = _binary("sub", "x - y.", REAL + COMPLEX)
elementwise_mul, elementwise_mul_grad = _binary("mul", "x * y.", REAL + COMPLEX)
elementwise_div, elementwise_div_grad = _binary("div", "x / y; integers truncate.", REAL + COMPLEX)
elementwise_pow, elementwise_pow_grad = _binary("pow", "x to the power y.")
elementwise_mod, elementwise_mod_grad = _binary("mod", "The remainder of x / y, with the sign of y.")
elementwise_max, elementwise_max_grad = _binary("max", "The larger of x and y; NaN propagates.")
elementwise_min, elementwise_min_grad = _binary("min", "The smaller of x and y; NaN propagates.")
elementwise_fmax, elementwise_fmax_grad = _binary("fmax", "The larger of x and y; NaN is passed over.")
elementwise_fmin, elementwise_fmin_grad = _binary("fmin", "The smaller of x and y; NaN is passed over.")
elementwise_heaviside, elementwise_heaviside_grad = _binary("heaviside", "0, y, 1 for x below, at, above 0.")

_RELU = Elementwise("relu", REAL)


def relu(x: Array) -> Array:
    """max(x, 0). A NaN stays a NaN."""
    return _RELU.forward((x,), -1)


def relu_grad(grad_out: Array, x: Array) -> Array:
    """Zero where x is zero or negative, and `grad_out` elsewhere."""
    return _RELU.backward(grad_out, (x,), -1, (True,))[0]


_register(_RELU, ["X"], relu, lambda grad_out, x: (relu_grad(grad_out, x),))


def __getattr__(name: str) -> Any:
    # Registering the operators does not need the engine, so it loads on first use.
    if name != "ElementwiseKernel":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ..cuda.engine import ElementwiseKernel

    return ElementwiseKernel
