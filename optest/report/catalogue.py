"""The registry as a Markdown page: each operator's kernels, slots and attributes."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product

from ..numerics.dtypes import DTYPES, is_inexact
from ..registry.operators import REQUIRED, Kernel, Operator, Slot
from .digest import LETTERS, group, in_order
from .model import Subject

_INTRODUCTION = """\
# Operators

Every installed operator, as the registry has it. `python -m optest.plugin operators` prints this page.
It lists your own operators too, once an entry point registers them."""
_KERNELS = """\
## Kernels

A kernel is chosen by its place, its library and the dtype of its first input. `O` says that it computes
the outputs, `G` the gradients and `G2` the second-order gradients. A check with no kernel is skipped, as is
one that this machine cannot run."""
_SLOTS = """\
## Slots and attributes

Kernels take the inputs in this order. An attribute with no value shown has no default."""


def render_catalogue(operators: Iterable[Operator]) -> str:
    listed = sorted(operators, key=lambda operator: operator.op_type)
    return "\n\n".join([_INTRODUCTION, _KERNELS, _kernels(listed), _SLOTS, _slots(listed)])


def checks_of(operator: Operator) -> Iterator[Subject]:
    for kernel in operator.kernels:
        passes = {"output": kernel.forward, "grad": kernel.backward, "double_grad": kernel.double_backward}
        for dtype, (check, function) in product(kernel.dtypes, passes.items()):
            if function and (check == "output" or is_inexact(dtype)):
                yield Subject(operator.op_type, check, kernel.place, kernel.library, dtype.name)


def _kernels(operators: Sequence[Operator]) -> str:
    rows = []
    for kernels, alike in group(operators, _kernel_rows).items():
        rows += [[_names(alike) if number == 0 else "", *row] for number, row in enumerate(kernels)]
    return _table(["Operators", "Places", "Dtypes", "Limits"], rows)


def _kernel_rows(operator: Operator) -> tuple[tuple[str, ...], ...]:
    """Places whose kernels are alike share a row."""
    places = group(operator.kernels, lambda k: Subject("", "", k.place, k.library, "").where)
    alike = group(sorted(places), lambda where: _describe(replace(operator, kernels=places[where])))
    return tuple((_text(", ".join(names)), *cells) for cells, names in alike.items())


def _describe(operator: Operator) -> tuple[str, str]:
    """The dtypes and the limits of all its kernels."""
    letters = {
        dtype: " ".join(LETTERS[check.check] for check in alike)
        for dtype, alike in group(checks_of(operator), lambda check: check.dtype).items()
    }
    passes = group(in_order(letters, DTYPES), letters.__getitem__)
    limits = dict.fromkeys(limit for kernel in operator.kernels for limit in _limits_of(kernel))
    return "; ".join(f"{kinds}: {', '.join(dtypes)}" for kinds, dtypes in passes.items()), _text(
        "; ".join(limits)
    )


def _limits_of(kernel: Kernel) -> list[str]:
    limits = [
        f"{', '.join(dtype.name for dtype in dtypes)}: version {'.'.join(map(str, version))} or {side}"
        for side, versions in (("later", kernel.min_version), ("earlier", kernel.max_version))
        for version, dtypes in group(versions, versions.__getitem__).items()
    ]
    contract = ", ".join(f"{name}={value!r}" for name, value in kernel.contract.declared().items())
    return limits + [f"Contract({contract})"] * bool(contract)


def _slots(operators: Sequence[Operator]) -> str:
    def cells(operator: Operator) -> tuple[str, ...]:
        return (
            ", ".join(map(_slot, operator.inputs)),
            ", ".join(map(_slot, operator.outputs)),
            ", ".join(_code(k if v is REQUIRED else f"{k}={v!r}") for k, v in operator.attrs.items()),
        )

    rows = [[_names(alike), *shared] for shared, alike in group(operators, cells).items()]
    return _table(["Operators", "Inputs", "Outputs", "Attributes"], rows)


def _names(operators: Iterable[Operator]) -> str:
    return ", ".join(_code(operator.op_type) for operator in operators)


def _slot(slot: Slot) -> str:
    kinds = ", ".join(["optional"] * slot.optional + ["a list"] * slot.many)
    return _code(slot.name) + (f" ({kinds})" if kinds else "")


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])


def _code(text: str) -> str:
    text = " ".join(text.split()).replace("|", r"\|")
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"`{text}`" if fence == "`" else f"{fence} {text} {fence}"


def _text(text: str) -> str:
    return re.sub(r"[\\`*|<&\[]", r"\\\g<0>", " ".join(text.split()))
