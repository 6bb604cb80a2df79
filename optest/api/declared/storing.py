"""A class's case as a file can hold it, and back."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ...calls.trees import flatten, named_leaves, rebuild
from ...frameworks import framework_of
from ...inputs.padding import Padded
from ...inputs.space import Draft
from ...inputs.tensor import OneOf, Tensor
from ...numerics.arrays import on_host
from ...numerics.errors import UsageError, tolerated
from ...registry.places import Place
from ...results.cases import Case, Choice, is_storable
from ...results.settings import settings
from .declaration import Declaration

_OWN = -1
"""The choice of a value that the class fixes, derives or prepares."""


def saved_lines(declaration: Declaration, case: Case, place: Place, dtype: np.dtype) -> dict[str, str]:
    """Save a failing case. Returns the lines that tell how to run it again."""
    name = declaration.cls.__name__
    with suppress(OSError, UsageError):
        case = stored(declaration, case)
        path = os.path.relpath(case.save_in(settings.case_dir, f"{name}-{case.check}-{dtype}"))
        if (source := case.source()) is None:
            return {"saved": path, "replay": f"{name}.replay({path!r}, place={str(place)!r})"}
        test = (
            f"import numpy as np\nimport optest\n\ndef test_{case.check}_case():\n"
            f"    case = {source}\n    {name}.replay(case, place={str(place)!r})"
        )
        return {"saved": path, "paste": test}
    return {"saved": "The case could not be saved."}


def stored(declaration: Declaration, case: Case) -> Case:
    """With its arrays on the host, and a `Choice` for each value that only the class can supply."""
    rules = declaration.space.rules

    def leaf(name: str, value: Any) -> Any:
        if isinstance(value, Padded):
            return Padded(on_host(value.values), value.where)
        if framework_of(value) and name not in rules.keys() - declaration.space.leaves:
            return on_host(value)
        if is_storable(value):
            return value
        options = _options(declaration, name)
        return Choice(next((k for k, option in enumerate(options) if option is value), _OWN))

    def table(trees: Mapping[str, Any]) -> dict[str, Any]:
        return {n: rebuild(x, [leaf(*pair) for pair in named_leaves(n, x).items()]) for n, x in trees.items()}

    attrs = {name: leaf(name, value) for name, value in case.attrs.items()}
    # An attribute that is left out is the class's, or is worked out again.
    attrs = {name: x for name, x in attrs.items() if not isinstance(x, Choice) or x.index != _OWN}
    return replace(case, inputs=table(case.inputs), attrs=attrs, drawn=table(case.drawn))


def _options(declaration: Declaration, name: str) -> list[Any]:
    """The values that a class lists for a setting: those of its `OneOf`, then those of its named cases."""
    rule = declaration.space.rules.get(name)
    named = [given[name] for given in (declaration["cases"] or {}).values() if name in given]
    return [*(rule.values if isinstance(rule, OneOf) else ()), *named]


def restored(declaration: Declaration, case: Case, prepared: Callable[[Case], Case]) -> Case:
    """`prepared` makes the inputs again, which shows the classes that they nest in."""
    space, declared, owner = declaration.space, declaration["inputs"], declaration.cls.__name__
    grows = declaration["prepare"] or declaration.framework == "torch"
    if set(declared) - set(case.inputs) or (set(case.inputs) - set(declared) and not grows):
        raise UsageError(f"The case has the inputs {list(case.inputs)}, but {owner} takes {list(declared)}.")
    if missing := [name for name in space.attrs if name in space.sampled and name not in case.attrs]:
        raise UsageError(f"The case needs a value for the sampled attribute {missing[0]!r}.")

    def leaf(name: str, value: Any, own: Any) -> Any:
        if not isinstance(value, Choice):
            return value
        if value.index == _OWN:
            return own
        options = _options(declaration, name)
        if not 0 <= value.index < len(options):
            raise UsageError(f"The case takes choice {value.index} for {name}, which {owner} no longer has.")
        return options[value.index]

    def tree(name: str, value: Any, template: Any) -> Any:
        if isinstance(template, Tensor) and isinstance(value, list | float | int):
            return np.asarray(value)
        if len(leaves := flatten(value)) != len(own := flatten(template)):
            return value
        # A file holds a namedtuple or a dataclass as a tuple.
        names = named_leaves(name, template)
        return rebuild(
            template,
            [leaf(n, x, resolved.get(n, like)) for n, x, like in zip(names, leaves, own, strict=True)],
        )

    given = {name: leaf(name, value, None) for name, value in case.attrs.items()}
    resolved = {**space.rules, **given}
    with tolerated():  # A case that was written by hand may have no sizes.
        resolved = space.resolve(Draft(case.sizes, attrs=given))[1]
    case = replace(
        case,
        attrs={name: resolved[name] for name in (*space.attrs, *given)},
        drawn={name: tree(name, value, declared.get(name)) for name, value in case.drawn.items()},
    )
    templates = {**declared, **prepared(replace(case, inputs={})).inputs}
    names = dict.fromkeys([*declared, *case.inputs])
    return replace(case, inputs={name: tree(name, case.inputs[name], templates.get(name)) for name in names})
