"""What a kernel does on purpose."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from ..numerics.errors import UsageError, unknown_name

HAZARDS = (
    *("repeat", "changed inputs", "sign of zero", "training", "layout", "buffer layout", "alias", "batch"),
    *("some gradients", "backward twice", "two forwards", "forward mode", "vmap", "autocast"),
    *("schema", "stream", "graph", "every config", "launch limits"),
)
_MOST_ALIGNMENT = 256
"""Bytes. A GPU's allocator promises no more."""

Names = Any
"""An input's name or position, or a tuple of them. It is kept as a tuple."""
_STRICTER = ("subnormals", "random", "may_alias", "batch_invariant", "autocast", "every_config")


@dataclass(frozen=True, kw_only=True)
class Contract:
    """What a kernel does on purpose, or promises: `Contract(in_place="x", contiguous=True)`.

    Give it to a check as `contract`, or declare it in a class. Each field turns one check off, or makes it
    stricter, and everything else stays checked. A report lists the fields that loosen a check.
    """

    in_place: Names = ()
    """Inputs that the kernel overwrites, by name or position; "grad_out" is the cotangent.

    What it leaves in one is judged by what the reference leaves in its own copy, if that changes it too.
    """
    precision: str | Mapping[int | str, str] | None = None
    """A coarser precision used inside: "tf32", "float16", "bfloat16", "float32", or "inputs" for theirs.

    A dict gives it for some results: an output by its position, and a gradient by its input's name.
    """
    contiguous: bool = False
    """The kernel takes only dense, aligned, row-major arrays."""
    alignment: int = 0
    """In bytes: the kernel takes only arrays whose address, and every stride but 1, is a multiple of this."""
    random: bool = False
    """The kernel draws random numbers. Each call gets one seed, in `seed` and in the global generators."""
    deterministic: bool | None = None
    """True: a repeat must agree bit for bit. False: repeats are not compared. None: within tolerance."""
    stateful: bool = False
    """The kernel keeps something from its first call (packed weights), so it gets no changed inputs."""
    default_stream: bool = False
    """The kernel ignores the caller's stream."""
    fenced: bool = True
    """False leaves the kernel's memory unpoisoned and unfenced."""
    subnormals: bool = False
    """float32 and bfloat16 subnormals are kept, where a kernel may otherwise flush them to zero."""
    finite: bool = False
    """The kernel takes only finite values, so no NaN or infinity is generated."""

    may_alias: Names = ()
    """Inputs that may also be passed as `out`. "grad_out" may be passed among a backward's `grads`."""
    batch_invariant: Names = ()
    """Inputs whose first axis is a batch. A row's outputs have the same bits in a batch of any size."""
    autocast: bool = False
    """It works on float32 inputs under `torch.autocast`, with its backward outside."""
    every_config: bool = False
    """Each configuration of each Triton autotuner is right, and not just the one that wins on this card."""
    skip: str | tuple[str, ...] = ()
    """Hazards to leave out, by the names that their findings give."""

    def __post_init__(self) -> None:
        for name in ("in_place", "may_alias", "batch_invariant", "skip"):
            given = getattr(self, name)
            object.__setattr__(self, name, (given,) if isinstance(given, str | int) else tuple(given))
        for name in set(self.skip) - set(HAZARDS):
            raise unknown_name("hazard", name, HAZARDS, "Contract(skip=)")
        if self.alignment not in (0, *(2**power for power in range(_MOST_ALIGNMENT.bit_length()))):
            raise UsageError(
                f"Contract has alignment={self.alignment!r}: give a power of two up to {_MOST_ALIGNMENT}."
            )

    def precision_of(self, result: int | str) -> str | None:
        return self.precision.get(result) if isinstance(self.precision, Mapping) else self.precision

    def declared(self) -> dict[str, object]:
        """The fields that differ from their defaults."""
        return {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}

    def loosened(self) -> list[str]:
        """Those that turn a check off, or widen it."""
        stricter = (*_STRICTER, *["deterministic"] * bool(self.deterministic))
        return [f"{name}={value!r}" for name, value in self.declared().items() if name not in stricter]

    def __or__(self, other: "Contract") -> "Contract":
        return replace(self, **other.declared())  # type: ignore[arg-type]
