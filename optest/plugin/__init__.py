"""The pytest plugin. pytest loads it in every suite, so the rest is imported only when it is needed."""

import os
from collections.abc import Generator

import pytest

from . import cuda, markers
from .options import add_options, read_options
from .results import Results
from .runner import Runner


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests() -> None:
    # A conftest.py may start CUDA, after which a worker can no longer choose its GPU.
    if turn := os.environ.pop(cuda.TURN_VARIABLE, None):
        cuda.take_turn(int(turn))


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, object, object]:
    # A wrapper, because xdist reads -n in this hook.
    if not hasattr(config, "workerinput") and read_options(config).isolate:
        from .isolation import ask_for_workers

        ask_for_workers(config)
    return (yield)


def pytest_configure(config: pytest.Config) -> None:
    markers.register(config)
    if hasattr(config, "workerinput"):
        # A controller that lacks optest sends no options and expects no results.
        if "optest" in config.workerinput:
            from .workers import start_worker

            start_worker(config)
        return
    options = read_options(config)
    results = Results(config, options)
    config.pluginmanager.register(results, "optest-results")
    if getattr(config.option, "dist", "no") != "no" and config.option.tx and not config.option.collectonly:
        from .workers import Controller

        config.pluginmanager.register(Controller(config, options, results), "optest-controller")
    else:
        runner = Runner(config, options, results.receive, results.wants_host, results.progress.enabled)
        config.pluginmanager.register(runner, "optest-runner")
