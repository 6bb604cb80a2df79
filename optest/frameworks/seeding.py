"""Seeds the global generators of the libraries that are loaded, and puts them back afterwards."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

from .base import Device
from .locks import borrowing


@contextmanager
def seeded(seed: int, device: Device) -> Iterator[None]:
    with borrowing, ExitStack() as stack:
        stack.callback(rewinder(device))
        random.seed(seed)
        np.random.seed(seed)
        for generator in _torch_generators(device):
            generator.manual_seed(seed)
        if device.place == "cuda" and (cupy := sys.modules.get("cupy")):
            stack.enter_context(_cupy_seeded(cupy, seed))
        yield


def rewinder(device: Device) -> Callable[[], None]:
    """A function that puts the generators of Python, NumPy and torch back to where they are now."""
    steps = [partial(random.setstate, random.getstate()), partial(np.random.set_state, np.random.get_state())]
    steps += [partial(generator.set_state, generator.get_state()) for generator in _torch_generators(device)]

    def rewind() -> None:
        for step in steps:
            step()

    return rewind


def _torch_generators(device: Device) -> list[Any]:
    if (torch := sys.modules.get("torch")) is None:
        return []
    on_gpu = device.place == "cuda" and torch.cuda.is_initialized()
    return [torch.default_generator, *([torch.cuda.default_generators[device.number]] if on_gpu else [])]


@contextmanager
def _cupy_seeded(cupy: object, seed: int) -> Iterator[None]:
    generators = cupy.random  # type: ignore[attr-defined]
    try:
        before = generators.get_random_state()
    except (ImportError, RuntimeError):  # cuRAND is not installed, so no kernel draws from it.
        yield
        return
    generators.set_random_state(generators.RandomState(seed))
    try:
        yield
    finally:
        generators.set_random_state(before)
