"""A declared class's fuzz test."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import hypothesis
from hypothesis import HealthCheck, Phase
from hypothesis.internal.conjecture.providers import AVAILABLE_PROVIDERS, HypothesisProvider
from hypothesis.strategies import SearchStrategy

from ...inputs.recipes import FINITE
from ...inputs.space import Draft
from ...inputs.strategies import drafts
from ...results.records import show_progress
from ...results.settings import Settings, settings
from ..boundary import Outcome
from .runner import Runner

_BACKEND = "optest"


class SeededProvider(HypothesisProvider):
    """Hypothesis's own, but for the constants that it takes from whichever modules happen to be imported."""

    def _maybe_draw_constant(self, *args: Any, **kwargs: Any) -> None:
        return None


AVAILABLE_PROVIDERS.setdefault(_BACKEND, f"{__name__}.SeededProvider")


class _Stop(BaseException):
    """Leaves Hypothesis at once. It would run the case again, and call a race or a first-call fault flaky."""


def fuzz(runner: Runner, seed: int) -> Outcome:
    declaration = runner.declaration
    runner.require_runnable("output")
    checks = ["output"] if declaration["reference"] is not None or declaration["chances"] else []
    if not declaration.no_gradient_reason(runner.dtype):
        checks.append("grad" if declaration["order"] == 1 else "double_grad")
    for check in checks:
        if failure := runner.first(check, seed):
            return failure
    tried: list[None] = []
    results: list[Outcome | Exception] = []

    def search(draft: Draft) -> None:
        show_progress("fuzzing", len(tried), settings.fuzz)
        tried.append(None)
        try:
            for check in checks:
                fair = check == "output" or set(draft.recipes.values()) <= set(FINITE)
                if fair and not results and (attempt := runner.tried(draft, check)).findings:
                    results.append(runner.reduced(draft, check, attempt))
        except Exception as error:
            results.append(error)
        if results:
            raise _Stop

    # Only a run that is longer than usual is worth compiling for every size.
    usual = min(settings.fuzz, Settings.fuzz) if runner.few_shapes else 0
    with suppress(_Stop):
        for count, few_shapes in ((usual, True), (settings.fuzz - usual, False)):
            if count:
                _examples(search, drafts(runner.space, runner.finite, few_shapes), count, seed)
    if results and isinstance(results[0], Exception):
        raise results[0]
    return results[0] if results else runner.conclusion()  # type: ignore[return-value]


def _examples(run: Callable[[Draft], None], strategy: SearchStrategy[Draft], count: int, seed: int) -> None:
    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        backend=_BACKEND,
        database=None,
        deadline=None,
        derandomize=False,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @hypothesis.given(strategy)
    def search(draft: Draft) -> None:
        run(draft)

    search()
