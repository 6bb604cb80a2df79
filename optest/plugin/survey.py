"""What the process that runs tests has: devices, libraries and registered kernels."""

import platform
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from ..frameworks import get_framework
from ..frameworks.extensions import load_extensions
from ..numerics.errors import Unsupported
from ..registry.operators import operators
from ..registry.places import LIBRARIES, PLACES, PlaceKind
from ..report.catalogue import checks_of
from ..report.model import Host, Subject
from .options import Options

_PACKAGES = ("numpy", "ml_dtypes", "cupy", "torch", "triton", "jax")


def describe_host(options: Options) -> Host:
    """The chosen places and their libraries. Those not chosen are not loaded."""
    # A broken extension is reported where the kernels are listed.
    with suppress(Exception):
        load_extensions()
    host = Host(platform.node())
    for name, place in PLACES.items():
        if options.allows(name, None) and (devices := _probe(partial(_devices, place), name, host)):
            host.devices[name] = sorted(map(str, devices))
    host.versions["python"] = platform.python_version()
    for name in _PACKAGES:
        if version := getattr(sys.modules.get(name), "__version__", None):
            host.versions[name] = str(version)
    for name, library in LIBRARIES.items():
        if library.place in host.devices and (version := _probe(library.version, name, host)):
            host.versions[name] = ".".join(map(str, version))
    return host


def registered_checks(options: Options) -> list[Subject]:
    """Every check that the registered kernels call for, in the chosen places and dtypes."""
    subjects = (subject for operator in operators() for subject in checks_of(operator))
    return [subject for subject in subjects if options.allows(subject.place, subject.dtype)]


def _devices(place: PlaceKind) -> Sequence[str]:
    try:
        return place.devices()
    except Unsupported:
        # A suite of torch or JAX kernels reaches the GPU without CuPy.
        for name in filter(sys.modules.get, ("torch", "jax")):
            if place.name in (framework := get_framework(name)).places:
                with suppress(Unsupported):
                    return framework.devices(place.name)
        raise


def _probe(find: Callable[[], Any], name: str, host: Host) -> Any:
    try:
        return find()
    except Exception as error:
        # A broken driver must fail the tests that need it, and not the header.
        host.missing[name] = str(error) if isinstance(error, Unsupported) else repr(error)
        return None
