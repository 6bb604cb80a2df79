"""A declared class's fuzz test."""

from contextlib import suppress

import hypothesis
from hypothesis import HealthCheck, Phase

from ...inputs.recipes import FINITE
from ...inputs.space import Draft
from ...inputs.strategies import drafts
from ...results.records import show_progress
from ...settings import settings
from ..boundary import Outcome
from .runner import Runner


class _Stop(BaseException):
    """Leaves Hypothesis at once. It would run the case again, and call a race or a first-call fault flaky."""


def fuzz(runner: Runner, seed: int) -> Outcome:
    declaration = runner.declaration
    runner.require_runnable("output")
    checks = ["output"] if declaration["reference"] is not None else []
    if not declaration.no_gradient_reason(runner.dtype):
        checks.append("grad" if declaration["order"] == 1 else "double_grad")
    tried: list[None] = []
    results: list[Outcome | Exception] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=settings.fuzz,
        database=None,
        deadline=None,
        derandomize=False,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @hypothesis.given(drafts(runner.space, finite=runner.finite))
    def search(draft: Draft) -> None:
        show_progress("fuzzing", len(tried), settings.fuzz)
        tried.append(None)
        try:
            for check in checks:
                fair = check == "output" or set(draft.recipes.values()) <= set(FINITE)
                if (
                    fair
                    and not results
                    and (attempt := runner.count(runner.attempt_draft(draft, check))).findings
                ):
                    results.append(runner.reduced(draft, check, attempt))
        except Exception as error:
            results.append(error)
        if results:
            raise _Stop

    with suppress(_Stop):
        search()
    if results and isinstance(results[0], Exception):
        raise results[0]
    return results[0] if results else runner.conclusion()  # type: ignore[return-value]
