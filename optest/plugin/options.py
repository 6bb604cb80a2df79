"""The --optest- options, and the same keys in pytest's configuration file."""

import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import pytest

from ..results.settings import Settings

REPORT_SUFFIXES = (".json", ".html")
SANITIZERS = ("memcheck", "racecheck", "initcheck", "synccheck")


@dataclass(frozen=True)
class Options:
    """What the run was asked for. Relative paths start at pytest's root directory."""

    places: tuple[str, ...] | None = None
    dtypes: tuple[str, ...] | None = None
    seed: int = Settings.seed
    fuzz: int = Settings.fuzz
    huge: bool = Settings.huge
    case_dir: str = Settings.case_dir
    require: tuple[str, ...] = ()
    isolate: bool = False
    sanitize: str | None = None
    timeout: float = 300.0
    report: tuple[str, ...] = ()
    given: bool = False
    """Whether any option was set, which shows that the suite uses optest before it is collected."""

    def allows(self, place: str | None, dtype: str | None) -> bool:
        """Whether both are among those chosen. None stands for one that is not known."""
        pairs = (place, self.places), (dtype, self.dtypes)
        return all(name is None or chosen is None or name in chosen for name, chosen in pairs)


# Each option's type in the configuration file, its placeholder and its help.
_OPTIONS: dict[str, tuple[Literal["args", "linelist", "int", "float", "bool", "string"], str, str]] = {
    "places": ("args", "NAMES", "run only on these places, such as cpu,cuda"),
    "dtypes": ("args", "NAMES", "run only in these dtypes, such as float32,bfloat16"),
    "seed": ("int", "N", f"mixed with each test's id to give its data (default: {Options.seed})"),
    "fuzz": ("int", "N", f"examples that each fuzz test tries (default: {Options.fuzz})"),
    "huge": ("bool", "", "also run the cases past 2^31 elements"),
    "case_dir": ("string", "DIR", f"where failing generated cases are saved (default: {Options.case_dir})"),
    "require": ("args", "NAMES", "fail the run if no check ran on one of these places or libraries"),
    "isolate": ("bool", "", "run tests in a worker process, so that a crash or hang fails only its own test"),
    "sanitize": ("string", "TOOL", f"isolate tests under compute-sanitizer: {', '.join(SANITIZERS)}"),
    "timeout": (
        "float",
        "SECONDS",
        f"stop an isolated test after this long without progress (default: {Options.timeout:g}; 0: never)",
    ),
    "report": ("linelist", "PATH", "write a report to this .json or .html file; may be repeated"),
}


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("optest", "numerical operator tests")
    for name, (kind, placeholder, text) in _OPTIONS.items():
        if kind == "bool":
            group.addoption(_flag(name), action="store_true", default=None, help=text)
        else:
            action = "append" if kind in ("args", "linelist") else "store"
            group.addoption(_flag(name), action=action, metavar=placeholder, help=text)
        parser.addini(f"optest_{name}", text, type=kind, default=None)


def read_options(config: pytest.Config) -> Options:
    """The command line's values, then the configuration file's, checked as far as can be without imports."""
    _refuse_own_section(config)
    values = {}
    for name in _OPTIONS:
        value = config.getoption(_flag(name))
        typed = value is not None
        try:
            value = value if typed else config.getini(f"optest_{name}")
            if value is not None:
                values[name] = _parse(name, value, config, typed)
        except (TypeError, ValueError, pytest.UsageError) as error:
            raise pytest.UsageError(f"{_flag(name) if typed else f'optest_{name}'}: {error}") from None
    if values.get("sanitize"):
        values["isolate"] = True
    options = Options(**values, given=bool(values))
    if config.getoption("--optest-timeout") is not None and not options.isolate:
        raise pytest.UsageError("--optest-timeout needs --optest-isolate: only a worker can be stopped.")
    # With optest_isolate=false, someone has turned it off for the moment, as to use a debugger.
    if values.get("timeout") and "isolate" not in values:
        raise pytest.UsageError("optest_timeout needs optest_isolate = true: only a worker can be stopped.")
    return options


def name_error(options: Options) -> str | None:
    """What is wrong with the names in `options`. Call it after collection, which may register places."""
    from ..frameworks.extensions import load_extensions
    from ..numerics.dtypes import DTYPES
    from ..numerics.errors import UsageError, unknown_name
    from ..registry.places import LIBRARIES, PLACES

    if {*(options.places or ()), *options.require} - PLACES.keys():
        load_extensions()
    kinds: dict[str, tuple[str, list[str]]] = {
        "places": ("place", [*PLACES]),
        "dtypes": ("dtype", [*DTYPES]),
        "require": ("place or library", [*(PLACES | LIBRARIES)]),
    }
    for option, (kind, known) in kinds.items():
        for name in getattr(options, option) or ():
            if name not in known:
                error: UsageError = unknown_name(kind, name, known)
                return f"{_flag(option)}: {error}"
    for name in options.require:
        place = name if name in PLACES else LIBRARIES[name].place
        if not options.allows(place, None):
            return f"--optest-require={name} cannot be met: add {place} to --optest-places."
    return None


def seconds(value: Any) -> float:
    return _number(value, float, 0, "a number of seconds")


def _refuse_own_section(config: pytest.Config) -> None:
    path = config.rootpath / "pyproject.toml"
    if path.is_file() and re.search(rb"(?m)^[ \t]*\[[ \t]*tool\.optest[ \t]*[].]", path.read_bytes()):
        raise pytest.UsageError(
            f"optest does not read [tool.optest] in {path}. Its options are pytest's keys: "
            "write them under [tool.pytest.ini_options] with a prefix, as in optest_fuzz = 100."
        )


def _flag(name: str) -> str:
    return f"--optest-{name.replace('_', '-')}"


def _parse(name: str, value: Any, config: pytest.Config, typed: bool) -> Any:
    match name:
        case "places" | "dtypes" | "require":
            names = tuple(dict.fromkeys(" ".join(value).replace(",", " ").split()))
            if typed and not names:
                # An unset shell variable must not turn a requirement off.
                raise ValueError("Give at least one name.")
            return names or getattr(Options, name)
        case "seed":
            return _number(value, int, 0, "a whole number")
        case "fuzz":
            return _number(value, int, 1, "a whole number")
        case "timeout":
            return seconds(value)
        case "sanitize":
            # An empty key turns it off again.
            if value not in SANITIZERS and (typed or value):
                raise ValueError(f"Give one of {', '.join(SANITIZERS)}, not {value!r}.")
            return value or None
        case "case_dir":
            return _from_root(value, config, typed)
        case "report":
            return tuple(_report_path(path, config, typed) for path in value)
    return value


def _number(value: Any, kind: Callable[[Any], float], lowest: int, words: str) -> Any:
    try:
        number = kind(value)
    except (TypeError, ValueError):
        number = math.nan
    if not lowest <= number < math.inf:
        raise ValueError(f"Give {words}, {lowest} or more, not {value!r}.")
    return number


def _from_root(path: str, config: pytest.Config, typed: bool) -> str:
    if not path:
        raise ValueError("Give a path.")
    path = os.path.expanduser(path)
    if typed and not os.path.isabs(path):
        return os.path.relpath(config.invocation_params.dir / path, config.rootpath)
    return path


def _report_path(path: str, config: pytest.Config, typed: bool) -> str:
    if not path.lower().endswith(REPORT_SUFFIXES):
        raise ValueError(f"The name {path!r} must end in .json or .html, which chooses the format.")
    located = _from_root(path, config, typed)
    target = config.rootpath / located
    # Found now, a bad path costs nothing; found at the end, it costs the run.
    if target.is_dir() or any(folder.is_file() for folder in target.parents):
        raise ValueError(f"No file can be written at {path!r}: it is a folder, or lies under a file.")
    return located
