"""The module-level names that PaddlePaddle's operator tests use."""

import unittest
from collections.abc import Callable
from typing import Any, TypeVar

from ...errors import UsageError
from ...registry.places import Place

Class = TypeVar("Class", bound=type)

EXECUTOR_KEYWORDS = (
    "check_dygraph",
    "check_eager",
    "check_pir",
    "check_pir_onednn",
    "check_prim",
    "check_prim_pir",
    "only_check_prim",
    "check_cinn",
    "check_auto_parallel",
    "check_symbol_infer",
    "inplace_atol",
)
"""They choose among Paddle's executors, and mean nothing here."""


def CPUPlace() -> Place:
    return Place("cpu")


def CUDAPlace(index: int = 0) -> Place:
    return Place("cuda", index)


def OneDNNPlace() -> Place:
    return Place("onednn")


def skip_check_grad_ci(reason: str) -> Callable[[Class], Class]:
    """Mark a class as having no gradient check on purpose. The report gives the reason."""
    if not isinstance(reason, str) or not reason.strip():
        raise UsageError('skip_check_grad_ci needs a reason: write @skip_check_grad_ci(reason="...").')

    def mark(cls: Any) -> Any:
        cls.no_need_check_grad, cls.no_grad_reason = True, reason
        return cls

    return mark


class OpTestTool:
    @staticmethod
    def skip_if(condition: object, reason: str) -> Callable[[Any], Any]:
        return unittest.skipIf(condition, reason)
