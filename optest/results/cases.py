"""One exact set of inputs: in memory, in a file, and as source to paste."""

import hashlib
import json
import re
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import UsageError
from ..numerics.dtypes import as_dtype, widen

FORMAT, VERSION = "optest-case", 1
MAX_BYTES = 2**32
_PASTED_ELEMENTS = 96


@dataclass(frozen=True)
class Choice:
    """Stands for the value at `index` of an attribute's `OneOf`, where a file cannot hold that value."""

    index: int


@dataclass(frozen=True, eq=False)
class Case:
    inputs: Mapping[str, np.ndarray]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    """An attribute that is left out has the value that the class declares."""
    check: str = "output"
    """"output", "grad" or "double_grad"."""
    seed: int = 0
    """For the cotangents."""

    def save(self, path: str | PathLike[str]) -> Path:
        """Write a zip archive of `case.json` and each input's bytes, little-endian and row-major."""
        target = Path(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(self._archive())
        return target

    def save_in(self, folder: str | PathLike[str], stem: str) -> Path:
        """Save under a name that follows from the contents, so that no other case is overwritten."""
        digest = hashlib.sha256(self._archive()).hexdigest()[:10]
        return self.save(Path(folder, f"{re.sub(r'[^A-Za-z0-9_-]+', '_', stem)[:100]}-{digest}.optest"))

    def _archive(self) -> bytes:
        inputs = [{"name": name, "dtype": x.dtype.name, "shape": x.shape} for name, x in self.inputs.items()]
        attrs = {name: _encode(value) for name, value in self.attrs.items()}
        header = {"format": FORMAT, "version": VERSION, "check": self.check, "seed": self.seed}
        members = {"case.json": json.dumps(header | {"inputs": inputs, "attrs": attrs}, indent=1).encode()}
        members |= {f"{k}.bin": x.tobytes() for k, x in enumerate(self.inputs.values())}
        with zipfile.ZipFile(buffer := BytesIO(), "w") as archive:
            for name, data in members.items():
                archive.writestr(zipfile.ZipInfo(name), data)
        return buffer.getvalue()

    def source(self, path: Path | None) -> str:
        """An expression for this case: the values themselves if they are few, or else the file."""
        if path and sum(x.size for x in self.inputs.values()) > _PASTED_ELEMENTS:
            return repr(str(path))
        inputs = "".join(f"        {name!r}: {_array_source(x)},\n" for name, x in self.inputs.items())
        attrs = _literal(dict(self.attrs))
        return f"optest.Case({{\n{inputs}    }}, {attrs}, {self.check!r}, seed={self.seed})"


def load_case(path: str | PathLike[str]) -> Case:
    """Read a saved case. Nothing in the file is run."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise UsageError(f"{path} unpacks to more than the limit of {MAX_BYTES:,} bytes for a case.")
            header = json.loads(archive.read("case.json"))
            if header["format"] != FORMAT:
                raise ValueError(f"its format is {header['format']!r}")
            if header["version"] != VERSION:
                raise UsageError(
                    f"{path} has case format {header['version']!r}, not {VERSION}: upgrade optest."
                )
            inputs = {
                entry["name"]: np.frombuffer(archive.read(f"{k}.bin"), as_dtype(entry["dtype"]))
                .reshape(entry["shape"])
                .copy()
                for k, entry in enumerate(header["inputs"])
            }
            attrs = {name: _decode(value) for name, value in header["attrs"].items()}
            return Case(inputs, attrs, header["check"], int(header["seed"]))
    except OSError as error:
        raise UsageError(f"The case {path} cannot be read: {error.strerror}.") from None
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        KeyError,
        TypeError,
        ValueError,
        AttributeError,
    ) as error:
        raise UsageError(f"{path} is not a saved optest case, or is cut off or damaged ({error}).") from None


def is_storable(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return type(value) in (list, tuple) and all(map(is_storable, value))
    return value is None or type(value) in (bool, int, float, str, Choice)


def _encode(value: Any) -> Any:
    if not is_storable(value):
        raise UsageError(
            f"A case cannot store the attribute value {value!r}: use numbers, text, lists and tuples."
        )
    if isinstance(value, Choice):
        return {"choice": value.index}
    if isinstance(value, list | tuple):
        return {type(value).__name__: list(map(_encode, value))}
    return {"float": repr(value)} if isinstance(value, float) and not np.isfinite(value) else value


def _decode(stored: Any) -> Any:
    if not isinstance(stored, dict):
        return stored
    ((kind, value),) = stored.items()
    if kind in ("list", "tuple"):
        return {"list": list, "tuple": tuple}[kind](map(_decode, value))
    return {"choice": Choice, "float": float}[kind](value)


def _array_source(array: np.ndarray) -> str:
    values = f"np.array({_literal(widen(array).tolist())}, optest.as_dtype({array.dtype.name!r}))"
    return values if array.size else f"{values}.reshape({array.shape})"


def _literal(value: Any) -> str:
    """Source that gives `value` back, infinities and NaN included."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, tuple):
        return f"({''.join(_literal(item) + ', ' for item in value)})"
    if isinstance(value, complex):
        return f"complex({_literal(value.real)}, {_literal(value.imag)})"
    if isinstance(value, float) and not np.isfinite(value):
        return repr(value).replace("nan", "np.nan").replace("inf", "np.inf")
    return f"optest.{value!r}" if isinstance(value, Choice) else repr(value)
