"""Brings the kernel's outputs and the reference's to one form, where several answers are right."""

from collections.abc import Callable, Sequence
from typing import Any

from ..frameworks import Array, framework_of
from ..frameworks.transfers import handed_to, settled
from ..numerics.arrays import cast, dtype_of, widened
from ..numerics.dtypes import BFLOAT16, MINIFLOATS, is_inexact, unit_roundoff, with_precision
from ..numerics.errors import is_out_of_memory
from ..results.findings import Fault, Finding, mismatch, one_line
from .forward import Forward
from .signatures import Function, parameters_of
from .trees import flatten, map_leaves

Form = Callable[[Any, Sequence[Array]], Any]


def reference_form(canonical: Function, reference: Forward) -> Form:
    def form(outputs: Any, arrays: Sequence[Array]) -> Any:
        return reference.inputs.call(canonical, "canonical", [outputs], arrays, reference.attrs)

    alone = [p.kind != p.VAR_POSITIONAL for p in parameters_of(canonical).values()] == [True]
    return (lambda outputs, _: canonical(outputs)) if alone else form


def kernel_form(canonical: Function, reference: Forward, stated: Sequence[Any]) -> Form:
    """It runs on wide copies in the reference's framework, so that it adds no error of its own.

    Each result then takes the float type of the output in its position, or else the coarsest of the call.
    `stated` has the dtype that each output must have, or None.
    """
    form, framework, device = reference_form(canonical, reference), reference.framework, reference.device

    def wide(array: Any) -> Any:
        if not framework_of(array):
            return array
        return (
            widened(array) if framework.owns(array) else handed_to(framework, device, widened(settled(array)))
        )

    def in_kernel_dtypes(outputs: Any, arrays: Sequence[Array]) -> Any:
        for k, (output, dtype) in enumerate(zip(flatten(outputs), stated, strict=False)):
            if dtype is not None and output is not None and dtype_of(output) != dtype:
                raise Fault(mismatch("dtype", f"output {k}", dtype_of(output), dtype))
        own = [_float_type(y) for y in flatten(outputs)]
        known = [dtype for dtype in (*own, *map(_float_type, arrays)) if dtype is not None]
        coarsest = max((d for d in known if d not in MINIFLOATS), key=unit_roundoff, default=BFLOAT16)
        given = map_leaves(wide, outputs)
        try:
            results = form(given, [wide(x) for x in arrays])
        except (IndexError, RuntimeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            complaint = f"make canonical raise {one_line(error)}"
            raise Fault(Finding("values", "the kernel's outputs", complaint, cause=error)) from error
        pairs = zip(own, flatten(given), strict=True) if len(own) == len(flatten(results)) else iter(())

        def narrow(result: Any) -> Any:
            dtype, before = next(pairs, (None, None))
            if _float_type(result) is None:
                return result
            # A code times its scale does not fit the code's type.
            fits = dtype not in MINIFLOATS or result is before
            return cast(
                result, with_precision(dtype_of(result), dtype if dtype is not None and fits else coarsest)
            )

        return map_leaves(narrow, results)

    return in_kernel_dtypes


def _float_type(value: Any) -> Any:
    return dtype_of(value) if framework_of(value) and is_inexact(dtype_of(value)) else None
