"""The function form: checks for a test that already has its arrays."""

import inspect
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..calls.contract import Contract
from ..calls.signatures import Function, Inputs, parameters_of
from ..calls.trees import flatten, outline
from ..checks.close import close_findings
from ..checks.gradient import check_gradients
from ..checks.output import check_outputs
from ..errors import UsageError
from ..frameworks import Array, Device, Framework, framework_of
from ..frameworks.transfers import settled
from ..inputs.exhaustive import every_value
from ..inputs.layouts import Layout, layout_of
from ..numerics.arrays import size_of
from ..numerics.dtypes import as_dtype
from ..numerics.tolerances import Tolerance
from ..results.records import Record
from ..settings import settings
from .boundary import Outcome, conclude, entry_point, outcome_of, seed_for
from .builders import Arguments, Functions

Given = Sequence[Any] | Mapping[str, Any]


@entry_point
def check_output(
    op: Function,
    inputs: Given,
    *,
    reference: Function,
    attrs: Mapping[str, Any] | None = None,
    max_ulp: float | None = None,
    exhaustive: bool = False,
    out_dtype: Any = None,
    contract: Contract | None = None,
    reference_framework: str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    seed: int | None = None,
) -> Record:
    """Check `op(*inputs, **attrs)` against `reference`, which gets float64 copies of the inputs."""
    if reference is None:
        raise UsageError("check_output needs reference=, a function that computes the outputs in float64.")
    subject = Functions(
        op=op,
        reference=reference,
        reference_framework=reference_framework,
        out_dtype=out_dtype,
        contract=contract or Contract(),
        tolerance=Tolerance(rtol, atol, max_ulp=max_ulp),
    )
    given, seed = read_inputs(op, inputs, attrs), _seed(seed)
    arguments = (
        replace(given.arguments, args=every_value(given.arguments.args)) if exhaustive else given.arguments
    )
    record = Record(subject.name, "output", given.device.place, arguments.dtype.name)

    def check() -> Outcome:
        call = subject.call(arguments, given.framework, given.device, record, seed)
        call = replace(
            call, layouts=() if exhaustive else given.layouts, generated=exhaustive, exhaustive=exhaustive
        )
        return outcome_of(call, check_outputs(call), seed)

    return conclude(record, check)


@entry_point
def check_grad(
    op: Function,
    inputs: Given,
    *,
    backward: Function | None = None,
    reference: Function | None = None,
    attrs: Mapping[str, Any] | None = None,
    wrt: Iterable[str | int] | str | int | None = None,
    order: int = 1,
    double_backward: Function | None = None,
    contract: Contract | None = None,
    reference_framework: str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    max_relative_error: float | None = None,
    seed: int | None = None,
) -> Record:
    """Check `backward(grad_out, *inputs, **attrs)`, or the gradient that torch or JAX finds for `op`.

    The true function is `reference` if it is given, and otherwise `op` itself in float64 or float32.
    """
    if order not in (1, 2):
        raise UsageError(f"order={order!r} is not supported: give 1 or 2.")
    subject = Functions(
        op=op,
        backward=backward,
        double_backward=double_backward,
        reference=reference,
        reference_framework=reference_framework,
        contract=contract or Contract(),
        tolerance=Tolerance(rtol, atol, max_relative_error),
    )
    given, seed = read_inputs(op, inputs, attrs), _seed(seed)
    record = Record(
        subject.name, "grad" if order == 1 else "double_grad", given.device.place, given.arguments.dtype.name
    )

    def check() -> Outcome:
        call = subject.call(given.arguments, given.framework, given.device, record, seed)
        call = replace(call.with_results(required=wrt is not None), layouts=given.layouts)
        asked = given.marked if wrt is None else given.arguments.positions(wrt, "wrt")
        varied = [k for k in call.differentiable() if k in asked or (wrt is None and not asked)]
        return outcome_of(call, check_gradients(call, varied, order), seed)

    return conclude(record, check)


@entry_point
def assert_close(
    actual: Any,
    expected: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    max_ulp: float | None = None,
) -> Record:
    """Compare two arrays, or two tuples of them, by the limits of their coarser dtype."""
    tolerance, found, wanted = Tolerance(rtol, atol, max_ulp=max_ulp), flatten(actual), flatten(expected)
    for keyword, whole, leaves in (("actual", actual, found), ("expected", expected, wanted)):
        scalar = isinstance(whole, int | float | complex)
        if not leaves or not (scalar or all(map(framework_of, leaves))):
            raise UsageError(
                f"assert_close takes arrays, but {keyword} is a {type(whole).__name__}: write np.array(...)."
            )
    found, wanted = ([x if framework_of(x) else np.asarray(x) for x in side] for side in (found, wanted))
    place = _owner(found[0]).device_of(found[0]).place
    record = Record("assert_close", "close", place, as_dtype(found[0].dtype).name)
    return conclude(record, lambda: Outcome(close_findings(found, wanted, tolerance, record)))


class _Read(NamedTuple):
    arguments: Arguments
    framework: Framework
    device: Device
    layouts: list[Layout | None]
    marked: list[int]
    """The arrays that the caller has marked as needing a gradient."""


def read_inputs(op: Function, inputs: Given, attrs: Mapping[str, Any] | None) -> _Read:
    if not isinstance(inputs, tuple | list | Mapping):
        raise UsageError(
            f"inputs is a {type(inputs).__name__}, but must be a tuple or a dict: write (x,) for one array."
        )
    if not isinstance(attrs or {}, Mapping):
        raise UsageError(f"attrs is a {type(attrs).__name__}, but must be a dict of keyword arguments.")
    by_keyword = isinstance(inputs, Mapping)
    values = tuple(inputs.values() if isinstance(inputs, Mapping) else inputs)
    names = list(inputs) if by_keyword else _positional_names(op, len(values))
    leaves = flatten(values)
    flat_names: list[str] = []
    for name, value in zip(names, values, strict=True):
        nested = isinstance(value, tuple | list)
        if isinstance(value, Mapping) and any(map(framework_of, value.values())):
            raise UsageError(
                f"The input {name} is a dict of arrays: pass each as an input, or all as a list."
            )
        if nested and not all(leaf is None or framework_of(leaf) for leaf in flatten(value)):
            raise UsageError(
                f"The input {name} is a {type(value).__name__}, not an array. "
                "Write np.array(...) for data, or pass it in attrs if it is a setting."
            )
        flat_names += [f"{name}[{k}]" for k in range(len(flatten(value)))] if nested else [name]
    arrays = {k: leaf for k, leaf in enumerate(leaves) if framework_of(leaf)}
    if not arrays:
        raise UsageError(
            "inputs holds no array: give NumPy, CuPy, torch or JAX arrays, as in (np.array(...),)."
        )
    homes = {(_owner(array), _owner(array).device_of(array)) for array in arrays.values()}
    if len(homes) > 1:
        listed = " and ".join(
            sorted(f"{owner.name} on {device.place}:{device.number}" for owner, device in homes)
        )
        raise UsageError(f"inputs mixes {listed}. Put all the arrays in one place, or pass some in attrs.")
    ((framework, device),) = homes
    with framework.computing(device):
        # A copy, in case the kernel reaches the caller's arrays some other way.
        args = [settled(leaf, copy=True) if k in arrays else None for k, leaf in enumerate(leaves)]
    constants = {k: leaf for k, leaf in enumerate(leaves) if k not in arrays}
    arguments = Arguments(
        Inputs(names, outline(values), constants, by_keyword), args, flat_names, attrs or {}
    )
    layouts = [_layout(framework, arrays[k], arg) if arg is not None else None for k, arg in enumerate(args)]
    return _Read(
        arguments, framework, device, layouts, [k for k, x in arrays.items() if framework.wants_grad(x)]
    )


def _owner(array: Array) -> Framework:
    owner = framework_of(array)
    assert owner
    return owner


def _layout(framework: Framework, array: Array, values: Array) -> Layout | None:
    layout = layout_of(*framework.layout(array), values.itemsize) if framework.has_views else None
    # A thin slice of a huge array is not worth that much memory.
    return layout if layout and np.ptp(layout.extent(values.shape)) <= 8 * size_of(values) + 2**20 else None


def _positional_names(op: Function, count: int) -> list[str]:
    kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    names = [name for name, parameter in parameters_of(op).items() if parameter.kind in kinds]
    return [names[k] if k < len(names) else f"input {k}" for k in range(count)]


def _seed(seed: int | None) -> int:
    if seed is None:
        return seed_for(os.path.basename((settings.node_id or "").replace("::", " ")))
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise UsageError(f"seed={seed!r} is not a seed: give a whole number, 0 or more.")
    return seed
