"""Operators, and their kernels by place, library and dtype."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..calls.contract import Contract
from ..frameworks.extensions import load_extensions
from ..numerics.dtypes import as_dtype
from ..numerics.errors import Unsupported, UsageError, unknown_name
from .places import LIBRARIES, Place, Version, as_place, place_kind, require_place, selected_place, selectors

Function = Callable[..., Any]
REQUIRED: Any = type("Required", (), {"__repr__": lambda self: "REQUIRED"})()
"""In `register_operator(attrs=...)`, the default of an attribute that every test must give."""


class ArraySpec(NamedTuple):
    """The shape and dtype of one output, as an operator's `infer` returns them.

    For example, `infer=lambda x: [ArraySpec(x.shape, x.dtype)]`.
    """

    shape: tuple[int, ...]
    dtype: Any


@dataclass(frozen=True)
class Slot:
    """An input or output of `register_operator`, where a plain name does not say enough.

    Attributes:
        name: Its key in a test's `inputs` or `outputs`.
        optional: A test may leave it out, and the kernel then gets None.
        many: It holds a list of arrays.
    """

    name: str
    optional: bool = False
    many: bool = False


@dataclass(frozen=True)
class Kernel:
    place: str
    library: str | None
    dtypes: tuple[np.dtype, ...]
    forward: Function
    backward: Function | None
    double_backward: Function | None
    min_version: Mapping[np.dtype, Version]
    max_version: Mapping[np.dtype, Version]
    contract: Contract


@dataclass(frozen=True, eq=False)
class Operator:
    op_type: str
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    attrs: Mapping[str, Any]
    infer: Function
    widen_attrs: Callable[[dict[str, Any], np.dtype], dict[str, Any]] | None
    kernels: list[Kernel] = field(default_factory=list)

    def kernel_attrs(self, attrs: Mapping[str, Any]) -> dict[str, Any]:
        """The attributes as kernels take them: defaults filled in, selectors left out."""
        if not set(attrs) <= {*self.attrs, *selectors()}:
            load_extensions()
        ignored = selectors()
        for name in attrs:
            if name not in self.attrs and name not in ignored:
                raise unknown_name("attribute", name, [*self.attrs, *sorted(ignored)], self.op_type)
        full = {name: attrs.get(name, default) for name, default in self.attrs.items()}
        for name, value in full.items():
            if value is REQUIRED:
                raise UsageError(f"{self.op_type} needs the attribute {name!r}: add it to attrs.")
        return full

    def places(self, attrs: Mapping[str, Any], wanted: Iterable[Place | str] | None = None) -> list[Place]:
        """Where a test with these attributes belongs, whether or not this machine can run it there."""
        if isinstance(wanted, str | Place):
            raise UsageError(f"places={wanted!r} must be a list: write [{str(wanted)!r}].")
        if wanted is None:
            selected = selected_place(Place("cpu"), attrs)
            kinds = dict.fromkeys(k.place for k in self.kernels if not place_kind(k.place).selected_by)
            return [selected] if selected.name != "cpu" or not kinds else [Place(kind) for kind in kinds]
        return [selected_place(as_place(place), attrs) for place in wanted]

    def kernel(self, place: Place | str, dtype: Any, attrs: Mapping[str, Any] | None = None) -> Kernel:
        """The kernel that runs here, or `Unsupported` with the reason that none can.

        `dtype` is that of the first input. Only the selectors among `attrs` matter.
        """
        place, dtype = as_place(place), as_dtype(dtype)
        candidates = [k for k in self.kernels if k.place == place.name and dtype in k.dtypes]
        if not candidates:
            raise Unsupported(f"{self.op_type} has no {dtype} kernel on {place.name}.")
        for library in LIBRARIES.values():
            wanted = (attrs or {}).get(library.selected_by or "")
            if library.place == place.name and wanted is not None:
                candidates = [k for k in candidates if (k.library == library.name) == bool(wanted)]
                if not candidates:
                    raise Unsupported(
                        f"{self.op_type} has no {dtype} kernel on {place.name} "
                        f"for {library.selected_by}={wanted}."
                    )
        require_place(place)
        # A library is the default only where the place has no kernel of its own.
        kernel = min(candidates, key=lambda k: k.library is not None)
        if kernel.library:
            self._require_version(kernel, kernel.library, dtype)
        return kernel

    def _require_version(self, kernel: Kernel, library: str, dtype: np.dtype) -> None:
        found = LIBRARIES[library].version()
        lowest, highest = kernel.min_version.get(dtype), kernel.max_version.get(dtype)
        if lowest and found < lowest:
            needed = f"{_dotted(lowest)} or later"
        elif highest and found[: len(highest)] > highest:
            needed = f"{_dotted(highest)} or earlier"
        else:
            return
        raise Unsupported(
            f"{self.op_type} in {dtype} needs {library} {needed}, but {_dotted(found)} is loaded."
        )


_OPERATORS: dict[str, Operator] = {}


def register_operator(
    op_type: str,
    *,
    inputs: Sequence[str | Slot],
    outputs: Sequence[str | Slot],
    infer: Function,
    attrs: Mapping[str, Any] | None = None,
    widen_attrs: Callable[[dict[str, Any], np.dtype], dict[str, Any]] | None = None,
) -> Operator:
    """Describe an operator, which tests then name as their `op_type`. `register_kernel` gives it kernels.

    Args:
        op_type: Its name.
        inputs, outputs: Names or `Slot`s, in the order that kernels take and return them.
        infer: `infer(*inputs, **attrs)` gets NumPy arrays, and returns an `ArraySpec` for each output. It
            raises `UsageError` for arguments that the operator refuses.
        attrs: Each attribute's default, or `REQUIRED`. Any other name in a test is an error.
        widen_attrs: Only where attributes name dtypes, as cast's do: `widen_attrs(attrs, dtype)` gives the
            attributes for a run in `dtype`.

    Raises:
        UsageError: The name is taken.

    Example:
        >>> like_x = lambda x: [ArraySpec(x.shape, x.dtype)]
        >>> register_operator("neg", inputs=["X"], outputs=["Out"], infer=like_x)
    """
    if op_type in _OPERATORS:
        raise UsageError(
            f"The operator {op_type!r} is already registered. Choose another name, "
            "or add to it with optest.register_kernel."
        )
    operator = Operator(op_type, _slots(inputs), _slots(outputs), dict(attrs or {}), infer, widen_attrs)
    _OPERATORS[op_type] = operator
    return operator


def register_kernel(
    op_type: str,
    *,
    place: str,
    dtypes: Iterable[Any],
    forward: Function,
    backward: Function | None = None,
    double_backward: Function | None = None,
    library: str | None = None,
    min_version: Version | Mapping[Any, Version] | None = None,
    max_version: Version | Mapping[Any, Version] | None = None,
    contract: Contract | None = None,
) -> Kernel:
    """Add a kernel to a registered operator, for some dtypes on one place.

    Args:
        op_type: The operator. Installed extensions are searched for it.
        place: A registered place, whose arrays the kernel takes.
        dtypes: A kernel is chosen by the dtype of its first input.
        forward: `forward(*inputs, **attrs)` returns an array or a tuple. With a required parameter `out`, it
            gets buffers to write into.
        backward: `backward(grad_out, *inputs, **attrs)` returns a gradient or None for each input. It may
            name `needs_grad` (a flag for each input), `out` (the forward's outputs) and `saved` (the values
            of a returned `Saved`). With a required parameter `grads`, it gets buffers.
        double_backward: `double_backward(grad_grads, grad_out, *inputs, **attrs)` returns the gradients of
            `grad_out` and of each input.
        library: A registered library that the kernel needs.
        min_version, max_version: Limits on that library: a tuple, or a dict of them by dtype.
        contract: What the kernel does on purpose.

    Raises:
        UsageError: A name is unknown, or one of these dtypes has such a kernel already.

    Example:
        >>> register_kernel("neg", place="cpu", dtypes=["float64", "float32"], forward=lambda x: -x)
    """
    operator = get_operator(op_type)
    if library is not None and library not in LIBRARIES:
        raise unknown_name("library", library, LIBRARIES)
    if library is None and (min_version or max_version):
        raise UsageError(f"A version limit on a kernel of {op_type} needs library=, to say what it limits.")
    types = tuple(as_dtype(dtype) for dtype in dtypes)
    for other in operator.kernels:
        if (other.place, other.library) == (place, library) and set(other.dtypes) & set(types):
            raise UsageError(f"{op_type} already has a kernel for these dtypes on {library or place}.")
    limits = _by_dtype(min_version, types), _by_dtype(max_version, types)
    functions = forward, backward, double_backward
    kernel = Kernel(as_place(place).name, library, types, *functions, *limits, contract or Contract())
    operator.kernels.append(kernel)
    return kernel


def get_operator(op_type: str) -> Operator:
    """The registered operator of that name. Installed extensions are searched if it is not yet known.

    It has the arguments of `register_operator` as attributes, and a list of its `kernels`.

    Raises:
        UsageError: There is none.
    """
    if op_type not in _OPERATORS:
        load_extensions()
    if op_type not in _OPERATORS:
        raise unknown_name("operator", op_type, sorted(_OPERATORS))
    return _OPERATORS[op_type]


def operators() -> list[Operator]:
    """Every operator that is registered or installed, each as `get_operator` returns it."""
    load_extensions()
    return list(_OPERATORS.values())


def _slots(slots: Sequence[str | Slot]) -> tuple[Slot, ...]:
    return tuple(Slot(slot) if isinstance(slot, str) else slot for slot in slots)


def _by_dtype(
    limit: Version | Mapping[Any, Version] | None, dtypes: Sequence[np.dtype]
) -> dict[np.dtype, Version]:
    if isinstance(limit, Mapping):
        return {as_dtype(dtype): version for dtype, version in limit.items()}
    return dict.fromkeys(dtypes, limit) if limit else {}


def _dotted(version: Version) -> str:
    return ".".join(map(str, version))
