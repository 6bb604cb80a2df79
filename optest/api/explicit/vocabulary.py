"""The module-level names that PaddlePaddle's operator tests use."""

import unittest
from collections.abc import Callable
from functools import wraps
from typing import Any, TypedDict, TypeVar

from ...numerics.errors import UsageError
from ...registry.places import Place

Class = TypeVar("Class", bound=type)


class Executors(TypedDict, total=False):
    """These keywords choose among Paddle's executors, and mean nothing here."""

    check_dygraph: bool
    check_eager: bool
    check_pir: bool
    check_pir_onednn: bool
    check_prim: bool
    check_prim_pir: bool
    only_check_prim: bool
    check_cinn: bool
    check_auto_parallel: bool
    check_symbol_infer: bool
    inplace_atol: float | None


EXECUTOR_KEYWORDS = tuple(Executors.__annotations__)


class _PlaceClass(type):
    """Lets `isinstance(place, CUDAPlace)` hold for any place of that kind, however it was made."""

    kind: str

    def __instancecheck__(cls, place: object) -> bool:
        return isinstance(place, Place) and place.name == cls.kind


class CPUPlace(Place, metaclass=_PlaceClass):
    """The CPU, with NumPy's arrays. Equal to `Place("cpu")`."""

    kind = "cpu"

    def __init__(self) -> None:
        super().__init__(self.kind)


class CUDAPlace(Place, metaclass=_PlaceClass):
    """The GPU of that index, with CuPy's arrays. Equal to `Place("cuda", index)`."""

    kind = "cuda"

    def __init__(self, index: int = 0) -> None:
        super().__init__(self.kind, index)


class OneDNNPlace(Place, metaclass=_PlaceClass):
    """The CPU, with oneDNN's arrays. Equal to `Place("onednn")`."""

    kind = "onednn"

    def __init__(self) -> None:
        super().__init__(self.kind)


def skip_check_grad_ci(reason: str) -> Callable[[Class], Class]:
    """Mark a class as having no gradient check on purpose. The report gives the reason.

    For example, `@skip_check_grad_ci(reason="It is used only in inference.")`.
    """
    if not isinstance(reason, str) or not reason.strip():
        raise UsageError('skip_check_grad_ci needs a reason: write @skip_check_grad_ci(reason="...").')

    def mark(cls: Any) -> Any:
        cls.no_need_check_grad, cls.no_grad_reason = True, reason
        return cls

    return mark


class OpTestTool:
    """Decorators for a test class or one of its methods."""

    @staticmethod
    def skip_if(condition: object, reason: str) -> Callable[[Any], Any]:
        """Skip it where `condition` is true."""
        return unittest.skipIf(condition, reason)

    @staticmethod
    def skip_if_not_cpu() -> Callable[[Any], Any]:
        """Keep the checks to the CPU. Paddle skips such a test where it has a GPU; here it always runs."""
        return _on_cpu_only

    @staticmethod
    def skip_if_not_cpu_bf16() -> Callable[[Any], Any]:
        """As `skip_if_not_cpu`. A kernel that lacks bfloat16 on this processor is skipped in any case."""
        return _on_cpu_only


def _on_cpu_only(target: Any) -> Any:
    if isinstance(target, type):
        target._cpu_only = True  # type: ignore[attr-defined]
        return target

    @wraps(target)
    def method(test: Any, *args: Any, **kwargs: Any) -> Any:
        test._cpu_only = True
        return target(test, *args, **kwargs)

    return method
