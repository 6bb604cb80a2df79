"""The file of a watch's signatures: a line of JSON for each, with no data."""

import json
import re
from collections import Counter
from os import PathLike
from pathlib import Path
from typing import Any

from ...calls.trees import flatten, whole_name
from ...numerics.arrays import dtype_of
from ...numerics.errors import UsageError
from ...results.cases import is_storable
from ..real.snapshot import Snapshot

_MOST_VALUES = 8
"""In one setting, as in a shape or a padding. More are data, such as a prompt's tokens."""


class SignatureFile:
    """It keeps the lines of earlier runs, and of other processes."""

    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path).absolute()
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.touch()
        except OSError as error:
            raise UsageError(f"The signatures cannot be written to {path}: {error.strerror}.") from None

    def add(self, snapshot: Snapshot) -> None:
        line = json.dumps(_signature(snapshot), default=int)
        if line not in self.path.read_text().splitlines():
            with self.path.open("a") as file:
                file.write(line + "\n")


def _is_text(value: Any) -> bool:
    """As opposed to the name of a mode."""
    return isinstance(value, str) and not re.fullmatch(r"[\w.-]{0,32}", value)


def _signature(snapshot: Snapshot) -> dict[str, Any]:
    arguments, arrays = snapshot.read.arguments, dict[str, dict[str, Any]]()
    for name, x, layout in zip(arguments.names, arguments.args, snapshot.read.layouts, strict=True):
        if x is not None:
            arrays[name] = {"dtype": dtype_of(x).name, "shape": list(x.shape)}
            arrays[name] |= {"strides": list(layout.strides), "offset": layout.offset} if layout else {}
    settings = {arguments.names[k]: x for k, x in arguments.inputs.constants.items()} | dict(arguments.attrs)
    counts = Counter(whole_name(name) for name, x in settings.items() for _ in flatten(x))
    plain = {
        name: x
        for name, x in settings.items()
        if is_storable(x) and counts[whole_name(name)] <= _MOST_VALUES and not any(map(_is_text, flatten(x)))
    }
    weights = {name: arrays.pop(name) for name in arguments.state.values()}
    return {"arrays": arrays, "weights": weights, "settings": plain}
