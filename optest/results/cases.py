"""One exact set of inputs: in memory, in a file, and as source to paste."""

import hashlib
import json
import re
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ..inputs.padding import Padded
from ..numerics.dtypes import as_dtype, widen
from ..numerics.errors import UsageError

FORMAT, VERSION = "optest-case", 2
MAX_BYTES = 2**32
_PASTED_ELEMENTS = 12
"""More make a wall of digits."""
_TABLES = ("inputs", "attrs", "sizes", "drawn")


@dataclass(frozen=True)
class Choice:
    """Stands for the value at `index` of an attribute's `OneOf`, where a file cannot hold that value.

    For `attrs = {"activation": OneOf(relu, gelu)}`, a case with gelu has `{"activation": Choice(1)}`.
    """

    index: int


@dataclass(frozen=True, eq=False)
class Case:
    """One call of a declared class's op, to run with `cls.replay(case)` or to keep with `case.save(path)`.

    Attributes:
        inputs: By name, as the op takes them but with NumPy arrays; then a module's parameters and buffers.
        attrs: One that is left out has the value that the class declares. See also `Choice`.
        check: "output", "grad" or "double_grad".
        seed: For the cotangents, `prepare` and a random op.
        sizes: For `prepare`, and for a module's constructor.
        drawn: The inputs that `prepare` was given, from which other values are made.

    Example:
        >>> TestSoftmax.replay(Case({"x": np.zeros((1, 33), "float16")}, check="grad"), place="cpu")
    """

    inputs: Mapping[str, Any]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    check: str = "output"
    seed: int = 0
    sizes: Mapping[str, int] = field(default_factory=dict)
    drawn: Mapping[str, Any] = field(default_factory=dict)

    def save(self, path: str | PathLike[str]) -> Path:
        """Write this case as a zip archive with no pickle in it, which later releases will open.

        In version 2 of the format, `0.bin`, `1.bin` and so on hold each array's bytes, row-major and
        little-endian. `case.json` has `format` ("optest-case"), `version`, `check` and `seed`; `inputs`,
        `attrs`, `sizes` and `drawn`, by name; and `arrays`, with a `dtype` and a `shape` for each.

        There `{"array": 0}`, `{"list": [...]}`, `{"tuple": [...]}`, `{"dict": [[key, value], ...]}`,
        `{"padded": [values, where]}` and `{"float": "inf"}` stand for those values. `{"choice": 2}` is the
        third value of a `OneOf`, and -1 the class's own. In version 1, `inputs` is a list of each array's
        `name`, `dtype` and `shape`.

        Raises:
            UsageError: A value is none of these, or the arrays come to more than 4 GiB.
        """
        return _write(Path(path), self._archive())

    def save_in(self, folder: str | PathLike[str], stem: str) -> Path:
        """Save under a name that follows from the contents, so that no other case is overwritten."""
        archive = self._archive()
        digest = hashlib.sha256(archive).hexdigest()[:10]
        return _write(Path(folder, f"{re.sub(r'[^A-Za-z0-9_-]+', '_', stem)[:100]}-{digest}.optest"), archive)

    def _archive(self) -> bytes:
        arrays: list[np.ndarray] = []
        header = {"format": FORMAT, "version": VERSION, "check": self.check, "seed": int(self.seed)}
        for table in _TABLES:
            header[table] = {name: _encode(value, arrays) for name, value in getattr(self, table).items()}
        header["arrays"] = [{"dtype": x.dtype.name, "shape": x.shape} for x in arrays]
        if sum(x.nbytes for x in arrays) > MAX_BYTES:
            raise UsageError(f"This case is over the limit of {MAX_BYTES:,} bytes for a file.")
        members = {"case.json": json.dumps(header, indent=1).encode()}
        members |= {
            f"{k}.bin": x.astype(as_dtype(x.dtype), copy=False).tobytes() for k, x in enumerate(arrays)
        }
        with zipfile.ZipFile(buffer := BytesIO(), "w") as archive:
            for name, data in members.items():
                archive.writestr(zipfile.ZipInfo(name), data)
        return buffer.getvalue()

    def source(self) -> str | None:
        """An expression for this case, if its values are few."""
        plain = not self.drawn and all(isinstance(x, np.ndarray) for x in self.inputs.values())
        if not plain or sum(x.size for x in self.inputs.values()) > _PASTED_ELEMENTS:
            return None
        inputs = "".join(f"        {name!r}: {_array_source(x)},\n" for name, x in self.inputs.items())
        attrs = _literal(dict(self.attrs))
        rest = f"{attrs}, {self.check!r}, seed={self.seed}, sizes={dict(self.sizes)!r}"
        return f"optest.Case({{\n{inputs}    }}, {rest})"


def _write(path: Path, archive: bytes) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(archive)
    return path


def load_case(path: str | PathLike[str]) -> Case:
    """Read the case that a failure or `Case.save` wrote. Nothing in the file is run.

    Raises:
        UsageError: The file is missing, damaged, over 4 GiB unpacked, or from a later release.

    Example:
        >>> x = load_case(".optest/cases/TestSoftmax-output-float16-3f2a9c01de.optest").inputs["x"]
    """
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise UsageError(f"{path} unpacks to more than the limit of {MAX_BYTES:,} bytes for a case.")
            header = json.loads(archive.read("case.json"))
            if header["format"] != FORMAT:
                raise ValueError(f"its format is {header['format']!r}")
            if header["version"] not in range(1, VERSION + 1):
                raise UsageError(
                    f"{path} has case format {header['version']!r}, not {VERSION}: upgrade optest."
                )
            header = _from_version_1(header) if header["version"] == 1 else header
            arrays = [
                np.frombuffer(archive.read(f"{k}.bin"), as_dtype(entry["dtype"]))
                .reshape(entry["shape"])
                .copy()
                for k, entry in enumerate(header["arrays"])
            ]
            tables = {t: {name: _decode(value, arrays) for name, value in header[t].items()} for t in _TABLES}
            if int(header["seed"]) < 0:
                raise ValueError("its seed is negative")
            return Case(check=header["check"], seed=int(header["seed"]), **tables)
    except OSError as error:
        raise UsageError(f"The case {path} cannot be read: {error.strerror}.") from None
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        LookupError,
        NotImplementedError,
        RuntimeError,
        TypeError,
        ValueError,
        AttributeError,
    ) as error:
        raise UsageError(f"{path} is not a saved optest case, or is cut off or damaged ({error}).") from None


def _from_version_1(header: dict[str, Any]) -> dict[str, Any]:
    """There each input was one array."""
    inputs = {entry["name"]: {"array": k} for k, entry in enumerate(header["inputs"])}
    return header | {"arrays": header["inputs"], "inputs": inputs, "sizes": {}, "drawn": {}}


def is_storable(value: Any) -> bool:
    """Whether a setting comes back from a file as it was."""
    if isinstance(value, list | tuple):
        return type(value) in (list, tuple) and all(map(is_storable, value))
    return value is None or type(value) in (bool, int, float, str, Choice) or isinstance(value, np.integer)


def _encode(value: Any, arrays: list[np.ndarray]) -> Any:
    """Its arrays are added to `arrays`."""
    if isinstance(value, np.ndarray | np.floating):
        arrays.append(np.asarray(value))
        return {"array": len(arrays) - 1}
    if isinstance(value, Choice):
        return {"choice": value.index}
    if isinstance(value, Padded):
        return {"padded": [_encode(value.values, arrays), _encode(value.where, arrays)]}
    if isinstance(value, dict):
        return {"dict": [[_encode(key, arrays), _encode(item, arrays)] for key, item in value.items()]}
    if is_dataclass(value) and not isinstance(value, type):
        value = tuple(getattr(value, member.name) for member in fields(value))
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [_encode(item, arrays) for item in value]}
    if not is_storable(value):
        raise UsageError(
            f"A case cannot store the value {value!r}: use NumPy arrays, numbers, text, lists and dicts."
        )
    value = int(value) if isinstance(value, np.integer) else value
    return {"float": repr(value)} if isinstance(value, float) and not np.isfinite(value) else value


def _decode(stored: Any, arrays: list[np.ndarray]) -> Any:
    if not isinstance(stored, dict):
        return stored
    ((kind, value),) = stored.items()
    if kind == "dict":
        return {_decode(key, arrays): _decode(item, arrays) for key, item in value}
    if kind in ("list", "tuple", "padded"):
        items = [_decode(item, arrays) for item in value]
        return Padded(*items) if kind == "padded" else tuple(items) if kind == "tuple" else items
    return arrays[value] if kind == "array" else {"choice": Choice, "float": float}[kind](value)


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
