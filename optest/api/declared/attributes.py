"""The attributes that a declared class may have. One that looks like them and would do nothing is refused."""

import inspect
from collections.abc import Iterator
from difflib import get_close_matches
from types import CodeType
from typing import Any

from ...calls.contract import Contract
from ...numerics.errors import UsageError

FUNCTIONS = ("op", "backward", "double_backward", "reference", "prepare", "canonical", "draws", "chances")
DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(
        [*FUNCTIONS, "op_type", "inputs", "attrs", "sizes", "cases", "wrt", "places", "contract"]
    ),
    **dict.fromkeys(["framework", "reference_framework", "out_dtype", "max_ulp", "rtol", "atol"]),
    "dtypes": ["float32"],
    "order": 1,
    "exhaustive": False,
    "huge": False,
}
_KNOWN = (*DEFAULTS, "no_need_check_grad")
_OTHER_NAMES = {
    **dict.fromkeys(["kernel", "forward", "fn", "func", "function", "operator", "module"], "op"),
    **dict.fromkeys(["ref", "ref_fn", "reference_fn", "golden", "expected", "oracle"], "reference"),
    **dict.fromkeys(["grad", "vjp", "bwd"], "backward"),
    **dict.fromkeys(["inputs_to_check", "no_grad", "no_grad_set", "requires_grad"], "wrt"),
    **dict.fromkeys(["place", "device", "devices"], "places"),
    **dict.fromkeys(["shape", "shapes", "size"], "sizes"),
    **dict.fromkeys(["max_relative_error", "tol", "tolerance"], "rtol"),
    "dtype": "dtypes",
    "input": "inputs",
    "kwargs": "attrs",
}
_MISSPELT = 0.86
"""The likeness from which a name is taken for one of ours: one letter out in about seven."""
_ONLY_FOR_FUNCTIONS = (
    "backward",
    "double_backward",
    "canonical",
    "draws",
    "chances",
    "out_dtype",
    "framework",
)


def member(cls: Any, name: str) -> Any:
    # Statically, so that a plain function does not become a method.
    return inspect.getattr_static(cls, name, DEFAULTS[name])


def require_meaningful(cls: Any) -> None:
    members = _members(cls)
    for name, value in unread_members(cls).items():
        if name in _KNOWN or name.startswith(("_", "test")):
            continue
        start = f"{cls.__name__} declares {name}, which does nothing"
        if name in vars(Contract()):
            raise UsageError(f"{start}: write contract = Contract({name}=...).")
        if name == "seed":
            raise UsageError(f"{start}: a test's seed follows from its id and --optest-seed.")
        near = _OTHER_NAMES.get(name) or _misspelt(name, members)
        # Beside the real one, it is a helper that went into it.
        if near and not (near in members and _goes_into(value, members[near])):
            raise UsageError(f"{start}. Did you mean {near!r}? If it is your own, start its name with _.")
    _require_used(cls)


def unread_members(cls: Any) -> dict[str, Any]:
    """What the user's classes set, and none of their methods reads."""
    members = _members(cls)
    read = {name for value in members.values() for name in _names_in(value)}
    return {name: value for name, value in members.items() if name not in read and value is not None}


def _owners(cls: Any) -> list[type]:
    return [b for b in cls.__mro__ if not b.__module__.startswith(("optest.", "unittest.", "builtins"))]


def _members(cls: Any) -> dict[str, Any]:
    return {name: value for owner in reversed(_owners(cls)) for name, value in vars(owner).items()}


def _misspelt(name: str, members: dict[str, Any]) -> str | None:
    # Two letters that change places make a short name too unlike its own for `_MISSPELT`.
    swapped = (name[:k] + name[k + 1] + name[k] + name[k + 2 :] for k in range(len(name) - 1))
    near = [*(own for own in swapped if own in _KNOWN), *get_close_matches(name, _KNOWN, 1, _MISSPELT)]
    # So does the wrong letter doubled, or a capital.
    letters = len(name), set(name[0].lower() + name[1:])
    near += [own for own in _KNOWN if own not in members and (len(own), set(own)) == letters]
    return next(iter(near), None)


def _require_used(cls: Any) -> None:
    owners = _owners(cls)

    def depth(name: str) -> int:
        return next((k for k, owner in enumerate(owners) if vars(owner).get(name) is not None), len(owners))

    start = f"{cls.__name__} declares"
    for name in ("wrt", "order") if cls.no_need_check_grad else ():
        if member(cls, name) != DEFAULTS[name] and depth(name) <= depth("no_need_check_grad"):
            raise UsageError(f"{start} {name} beside no_need_check_grad, so it does nothing: keep one.")
    if member(cls, "op") is None:
        for name in _ONLY_FOR_FUNCTIONS:
            if member(cls, name) is not None:
                raise UsageError(
                    f"{start} {name}, but a registered operator has its own: use op, not op_type."
                )
    elif member(cls, "op_type") is not None and depth("op_type") < depth("op"):
        raise UsageError(f"{start} op_type, but would test the op of its parent: set op = None.")
    if (
        member(cls, "double_backward") is not None
        and member(cls, "order") == 1
        and depth("order") > depth("double_backward")
    ):
        raise UsageError(f"{start} double_backward, which would not be called: set order = 2.")


def _goes_into(value: Any, real: Any) -> bool:
    inside = real.values() if isinstance(real, dict) else real if isinstance(real, list | tuple) else [real]
    # A dict, or a function beside a function, may have been taken apart or wrapped.
    return any(value is x or value is real for x in inside) or isinstance(value, dict | tuple)


def _names_in(value: Any) -> Iterator[str]:
    """The attributes that a method reads."""
    code = (
        value if isinstance(value, CodeType) else getattr(getattr(value, "__func__", value), "__code__", None)
    )
    if isinstance(value, property):
        yield from _names_in(value.fget)
    if isinstance(code, CodeType):
        yield from code.co_names
        for constant in code.co_consts:
            yield from _names_in(constant) if isinstance(constant, CodeType) else ()
